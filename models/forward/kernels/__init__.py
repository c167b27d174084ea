"""Attention and dense layers in C, each with an equivalent in torch."""
