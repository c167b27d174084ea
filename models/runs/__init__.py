"""Runs on disk: one run's folder, a series of checkpoints, a sweep of runs."""
