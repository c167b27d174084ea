"""Mixture tasks and their closed-form mechanisms. Nothing here knows a transformer."""
