"""Mixtures of Markov chains, and their mechanisms."""
