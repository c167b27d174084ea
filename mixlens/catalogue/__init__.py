"""What makes an analysis a table of a study, a command and a section of the report.

The modules that `__init__.pyi` lists load on first use.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
