"""Building, training, running and storing transformers. Nothing here knows an analysis."""
