"""Running one analysis for a study or a command: thinned, cached, and on the right device."""

from typing import Any

import xarray as xr

from mixlens.interp.lifting.cache import Cache
from mixlens.interp.lifting.computing import adjusted, current, on_device
from mixlens.models.runs.series import Series
from mixlens.models.runs.sweep import Sweep
from mixlens.studies.analyses.analysis import StudyAnalysis


def measure(analysis: StudyAnalysis, source: Any, data: Any = None, **inputs: Any) -> xr.Dataset:
    """`data` and `inputs` are what a command read from the user's files."""
    if not isinstance(source, Series | Sweep):
        return analysis.measure(on_device(source, current.get().device), data, **inputs)
    if analysis.checkpoints is not None:
        source = source.thinned(analysis.checkpoints)
    plain = data is None and all(value is None for value in inputs.values())
    settings = type(analysis).__qualname__, analysis.options()
    with adjusted(cache=Cache(*settings) if plain and analysis.is_plain_data() else None):
        return analysis.measure(source, data, **inputs)
