"""The summary of `screen`."""

import xarray as xr

from mixlens.catalogue.sentences import largest, number, of_each_run, setting
from mixlens.catalogue.summary import Summary
from mixlens.interp.tables import table

_MOST_ESTIMATES = 20


def screen_summary(result: xr.Dataset) -> Summary:
    confirmed = bool(result["effect"].notnull().any())
    main = "effect" if confirmed else "estimate"

    def clause(run: xr.Dataset) -> str:
        if not confirmed:
            return largest(run, "estimate")
        words = f"{largest(run, 'effect')}, from {number(run['baseline'].item())} when intact"
        rest = abs(run["estimate"].values[run["effect"].isnull().values])
        if rest.size:
            words += (
                f"; the other {rest.size:,} parts have only estimates, up to {number(rest.max())}"
            )
        return words

    metric, ablation = setting(result, "metric", "the metric"), setting(result, "ablation", "an")
    kind = "confirmed" if confirmed else "estimated, and unconfirmed,"
    heading = f"The largest {kind} changes in {metric} under {ablation} ablation"
    names = ["effect", "effect_low", "effect_high", "estimate"] if confirmed else ["estimate"]
    rows = table(result[names], main).dropna(subset=main)
    rows = rows.sort_values(main, key=abs, ascending=False)
    runs = [dim for dim in result[main].dims if dim != "part"]
    if not confirmed:
        rows = (rows.groupby(runs) if runs else rows).head(_MOST_ESTIMATES)
    return Summary(
        of_each_run(result, main, heading, clause), rows.sort_values(runs, kind="stable")
    )
