"""Running an analysis of one model over a series or a sweep."""
