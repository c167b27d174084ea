"""The decomposition in which in-context learning has tempered retrieval as a rival."""

from typing import Any

import xarray as xr

from mixlens.interp.analyses.decomposition import decompose
from mixlens.interp.declaring import analysis
from mixlens.interp.inputs.batches import Data
from mixlens.interp.lift import Source
from mixlens.signatures import Positive
from mixlens.tasks.task import Task


@analysis(options_of=decompose)
def decompose_with_tempered(
    predictor: Source,
    task: Task | None = None,
    data: Data | None = None,
    *,
    tempered: Positive | None = 4.0,
    **options: Any,
) -> xr.Dataset:
    """Decompose with tempered Bayes as a rival to in-context learning."""
    return decompose(predictor, task, data, tempered=tempered, **options)
