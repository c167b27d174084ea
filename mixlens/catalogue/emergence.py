"""The summary of `emergence`."""

import xarray as xr

from mixlens.catalogue.sentences import estimate, of_each_run
from mixlens.catalogue.summary import Summary
from mixlens.interp.tables import table


def emergence_summary(result: xr.Dataset) -> Summary:
    def clause(run: xr.Dataset) -> str:
        words = (
            f"OOD loss {estimate(run, 'ood_loss')}, induction score {estimate(run, 'induction')}"
        )
        if unused := int(run["unused_tokens"].max()):
            words += f", {float(run['outside'].mean()):.2%} of the mass on {unused} unused tokens"
        return words

    heading = "In-context learning on unseen components"
    text = of_each_run(result, "ood_loss", heading, clause, pool_seeds=True)
    return Summary(text, table(result.drop_dims("published_step", errors="ignore"), "ood_loss"))
