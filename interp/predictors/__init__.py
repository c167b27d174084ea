"""Calling a predictor, and scoring what it returns."""
