# ruff: noqa: TID251
from . import circuits as circuits
from . import lengths as lengths
from . import plots as plots
