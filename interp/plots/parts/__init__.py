"""Plots of what is inside a model: its heads, circuits and activations."""
