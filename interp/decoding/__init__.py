"""Generating tokens with any predictor."""
