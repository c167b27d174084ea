"""Analyses of any predictor. Nothing here knows the command line."""

import lazy_loader

__getattr__, _, _ = lazy_loader.attach(__name__, submodules=["circuits", "plots"])
