"""The summary of `interchange`."""

import xarray as xr

from mixlens.catalogue.sentences import estimate, number, of_each_run, setting
from mixlens.catalogue.summary import Summary
from mixlens.interp.axes import last_checkpoint
from mixlens.interp.tables import table

_SHOWN = ["verdict", "score", "score_low", "score_high", "score_random", "score_own", "cost"]


def interchange_summary(result: xr.Dataset) -> Summary:
    def clause(run: xr.Dataset) -> str:
        depth = ""
        if "after" in run.dims:
            run = run.sel(after=run["score"].idxmax("after").item())
            depth = f" after {run['after'].item()}"
        rank = int(run["basis"].notnull().any("d_model").sum())
        return (
            f"{run['verdict'].item()}{depth}. The swap scores {estimate(run, 'score')} at rank "
            f"{rank}, and a random subspace {number(run['score_random'].item())}. Removing it "
            f"costs {estimate(run, 'cost')} nats"
        )

    variable = setting(result, "variable", "the variable")
    named = variable if variable.startswith("the ") else f"the {variable}"
    where = ", at the best depth" if result.sizes.get("after", 1) > 1 else ""
    text = of_each_run(result, "score", f"Whether a subspace carries {named}{where}", clause)
    text += (
        "\n(A score of 1 is a perfect swap, and 0 is the best prediction that ignores the donor.)"
    )
    last = last_checkpoint(result, "score")
    return Summary(text, table(last, "score")[[*last["score"].dims, *_SHOWN]])
