"""The commands that decompose."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from mixlens.cli import options

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

Space = Annotated[str | None, Option(metavar="logit|probability|both", help="Where to fit.")]
Tempered = Annotated[
    float | None, Option(metavar="T", help="Add Bayes at this temperature, as a control.")
]


def _wide(result: "xr.Dataset") -> "pd.DataFrame":
    """A column for each mechanism's weight."""
    from mixlens.interp.results.tables import table

    weights = result["weight"].to_dataset("mechanism")
    shown = [*weights.data_vars, "leader", "r2", "ood_kl", "predicted_ood_kl"]
    frame = table(result.drop_dims("mechanism").merge(weights, compat="override"), "r2")
    return frame[[*dict.fromkeys([*result["r2"].dims, "space"]), *shown]]


def decompose(
    path: options.Source,
    task: options.TaskFile = None,
    config: options.Config = None,
    trust: options.Trust = False,
    space: Space = None,
    positions: options.Positions = None,
    tempered: Tempered = None,
    mechanism: options.Mechanisms = None,
    n_sequences: options.Sequences = None,
    checkpoints: options.Checkpoints = None,
    seed: options.Seed = None,
    device: options.Device = None,
    scheduler: options.Scheduler = None,
    out: options.Out = None,
    as_json: options.Json = False,
) -> None:
    """Fit each checkpoint as a blend of the task's mechanisms, by default in both spaces.

    In a study's folder, options default to the study's own.
    """
    from mixlens.cli.sources import named_imports, open_source, print_and_save
    from mixlens.studies.analyses.decomposition import Decomposition

    opened = open_source(path, task, config, trust)
    flags = {
        "space": space,
        "positions": positions,
        "tempered": tempered,
        "checkpoints": checkpoints,
    }
    analysis = opened.analysis(
        Decomposition,
        "decomposition",
        n_sequences=n_sequences,
        seed=seed,
        extra=named_imports(mechanism),
        **flags,
    )
    result = opened.measure(analysis, device=device, scheduler=scheduler)
    print_and_save("decomposition", analysis, result, out, as_json, _wide)
