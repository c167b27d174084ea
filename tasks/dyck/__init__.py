"""Mixtures of Dyck languages: their grammars, samplers and Bayes predictors."""
