"""Which algorithm does a transformer run, when did it take it up, and which heads carry it?

The public names are listed in `__init__.pyi` and load on first use, so that the command line can
answer `--help` without importing torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
