"""The analyses. Each takes a predictor, a series or a sweep, and returns a dataset."""
