"""Which algorithm a predictor runs, and which parts carry it."""
