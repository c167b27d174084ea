"""Intervals, fits and verdicts, on plain arrays."""
