"""Naming a predictor's algorithm without being given candidates."""
