"""Which algorithm does a transformer run, when did it take it up, and which heads carry it?

The public names are listed in `__init__.pyi` and load on first use, so that the command line can
answer `--help` without importing torch.
"""

from pathlib import Path as _Path

import lazy_loader

# In a clone, tasks/, models/ and interp/ lie beside this package. A wheel has them inside it.
if not _Path(__path__[0], "tasks").is_dir():
    __path__.append(str(_Path(__path__[0]).parent))

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
