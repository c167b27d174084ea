"""The command `specialization`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from mixlens.cli import options

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

Ablation = Annotated[
    str | None, Option(metavar="noise|zero|mean|resample", help="What replaces a part.")
]
Score = Annotated[
    str | None,
    Option(metavar="grammar|kl", help="By default grammar where the task has one, and else kl."),
]
Component = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="A component to score, by name or index. May be repeated."),
]
Margin = Annotated[
    float | None, Option(metavar="X", help="The least index of a specialist; by default 0.1.")
]
_MOST_COLUMNS = 10


def specialization(
    path: options.Source,
    config: options.Config = None,
    task: options.TaskFile = None,
    parts: options.Parts = None,
    ablation: Ablation = None,
    score: Score = None,
    component: Component = None,
    positions: options.Positions = None,
    draws: options.Draws = None,
    margin: Margin = None,
    n_sequences: options.Sequences = None,
    checkpoints: options.Checkpoints = None,
    seed: options.Seed = None,
    device: options.Device = None,
    scheduler: options.Scheduler = None,
    trust: options.Trust = False,
    out: options.Out = None,
    as_json: options.Json = False,
) -> None:
    """Knock out each head, and report which components of the task it serves.

    The table has a column for each component's score. --out draws the barycentric plot.
    """
    from mixlens.cli.sources import open_source, print_and_save
    from mixlens.studies.analyses.dyck import Specialization

    opened = open_source(path, task, config, trust)
    flags = {"ablation": ablation, "score": score, "positions": positions, "margin": margin}
    sizes = {"draws": draws, "n_sequences": n_sequences, "seed": seed, "checkpoints": checkpoints}
    lists = {"parts": parts or None, "components": component or None}
    analysis = opened.analysis(Specialization, "specialization", **flags, **sizes, **lists)
    result = opened.measure(analysis, device=device, scheduler=scheduler)
    print_and_save("specialization", analysis, result, out, as_json, _summary)


def _summary(result: "xr.Dataset") -> "pd.DataFrame":
    from mixlens.interp.results.tables import table

    names = result["component"].values.tolist() * (result.sizes["component"] <= _MOST_COLUMNS)
    scores = {f"score {name}": result["score"].sel(component=name, drop=True) for name in names}
    shown = ["total", "specialization", "null", "p_value", "serves"]
    frame = table(result[shown].assign(scores), "total").dropna(subset="total")
    return frame[[*result["total"].dims, *scores, *shown]]
