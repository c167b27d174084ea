"""The figures of each entry of the catalogue: which plots, in which panels.

The modules that `__init__.pyi` lists load on first use.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
