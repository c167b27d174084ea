"""The option that says how the claim about grafts is judged."""

from collections.abc import Iterable

import xarray as xr

from mixlens.catalogue.sentences import setting
from mixlens.claims.causes import graft_findings
from mixlens.claims.judging import Finding
from mixlens.interp.results import with_settings
from mixlens.signatures import NonNegative


def with_early(result: xr.Dataset, *, early: NonNegative | None = None) -> xr.Dataset:
    """Record the step at which the claim about grafts is to be judged.

    Args:
        early: in a study, judge whether the last MLP of this step brings BICL back.
    """
    return with_settings(result, {"early": early})


def graft_claims(result: xr.Dataset) -> Iterable[Finding]:
    return graft_findings(result, early=setting(result, "early"))
