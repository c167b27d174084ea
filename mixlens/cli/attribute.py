"""The command `attribute`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from mixlens.cli import options

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

Space = Annotated[str | None, Option(metavar="logit|probability", help="Where to fit.")]
Shapley = Annotated[bool, Option("--shapley", help="Also share the credit among redundant heads.")]


def _wide(result: "xr.Dataset") -> "pd.DataFrame":
    """A row for each head and MLP, and a column for each mechanism."""
    from mixlens.interp.results.joining import by_part
    from mixlens.interp.results.tables import table

    columns = by_part(result, "weight_change").to_dataset("mechanism")
    for name in result["mechanism"].values if "shapley" in result else ():
        columns[f"shapley {name}"] = by_part(result, "shapley").sel(mechanism=name, drop=True)
    for name in ("r2_after", "poor_fit", "ood_kl_change"):
        columns[name] = by_part(result, name)
    frame = table(columns.transpose(..., "part"), "r2_after").dropna(subset="r2_after")
    return frame[
        [*(d for d in columns["r2_after"].dims if d != "part"), "part", *columns.data_vars]
    ]


def attribute(
    path: options.Source,
    task: options.TaskFile = None,
    config: options.Config = None,
    ablation: options.Ablation = None,
    space: Space = None,
    shapley: Shapley = False,
    positions: options.Positions = None,
    mechanism: options.Mechanisms = None,
    n_sequences: options.Sequences = None,
    checkpoints: options.Checkpoints = None,
    seed: options.Seed = None,
    device: options.Device = None,
    scheduler: options.Scheduler = None,
    trust: options.Trust = False,
    out: options.Out = None,
    as_json: options.Json = False,
) -> None:
    """Knock out each head and MLP, and report how each mechanism's weight changes."""
    from mixlens.cli.sources import named_imports, open_source, print_and_save
    from mixlens.studies.analyses.decomposition import Attribution

    opened = open_source(path, task, config, trust)
    flags = {
        "ablation": ablation,
        "space": space,
        "shapley": shapley or None,
        "positions": positions,
    }
    sizes = {"n_sequences": n_sequences, "checkpoints": checkpoints, "seed": seed}
    analysis = opened.analysis(
        Attribution, "attribution", extra=named_imports(mechanism), **flags, **sizes
    )
    result = opened.measure(analysis, device=device, scheduler=scheduler)
    print_and_save("attribution", analysis, result, out, as_json, _wide)
