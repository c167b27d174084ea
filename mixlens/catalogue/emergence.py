"""The summary of `emergence`."""

import xarray as xr

from mixlens.catalogue.sentences import of_each_run
from mixlens.catalogue.summary import Summary
from mixlens.claims.judging import evidence_of
from mixlens.interp.tables import table


def emergence_summary(result: xr.Dataset) -> Summary:
    def clause(run: xr.Dataset) -> str:
        loss, score = evidence_of(run, "ood_loss"), evidence_of(run, "induction")
        words = f"OOD loss {loss:.2f}, induction score {score:.2f}"
        if unused := int(run["unused_tokens"].max()):
            words += (
                f", {100 * float(run['outside'].mean()):.2g}% of the mass on {unused} unused tokens"
            )
        return words

    heading = "In-context learning on unseen components"
    text = of_each_run(result, "ood_loss", heading, clause, pool_seeds=True)
    return Summary(text, table(result.drop_dims("published_step", errors="ignore"), "ood_loss"))
