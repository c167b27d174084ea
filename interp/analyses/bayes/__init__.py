"""How a predictor departs from Bayesian inference."""
