"""Changing what a model computes, without changing the model."""
