"""The command `knockout`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from mixlens.cli import options

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

Metric = Annotated[
    str | None,
    Option(metavar="loss|kl|kl_truth|accuracy|logit_diff", help="By default loss."),
]
Reference = Annotated[
    Path | None, Option(metavar="FILE", help="Where means and donors come from; else the tokens.")
]
At = Annotated[str | None, Option(metavar="A:B", help="Where the knockout acts; else everywhere.")]
Top = Annotated[
    int, Option(metavar="N", min=0, help="List instead the N prompts that each part moves most.")
]


def knockout(
    path: options.Source,
    config: options.Config = None,
    tokens: options.Tokens = None,
    labels: options.Labels = None,
    positions: options.Positions = None,
    pad_token: options.PadToken = None,
    ablation: options.Ablation = None,
    metric: Metric = None,
    parts: options.Parts = None,
    at: At = None,
    answers: options.Answers = None,
    reference: Reference = None,
    task: options.TaskFile = None,
    draws: options.Draws = None,
    top_prompts: Top = 0,
    n_sequences: options.Sequences = None,
    checkpoints: options.Checkpoints = None,
    batch_size: options.BatchSize = None,
    seed: options.Seed = None,
    device: options.Device = None,
    scheduler: options.Scheduler = None,
    trust: options.Trust = False,
    out: options.Out = None,
    as_json: options.Json = False,
) -> None:
    """Knock out each head, or the given parts, and report how the metric changes.

    Without --tokens, the model's task is sampled.
    """
    from mixlens.cli.sources import open_source, print_and_save, read_inputs
    from mixlens.interp.inputs.token_files import read_tokens
    from mixlens.interp.results.tables import table
    from mixlens.studies.analyses.knockouts import Knockout

    inputs: dict[str, Any] = {"pad_token": pad_token, "batch_size": batch_size}
    inputs |= read_inputs(labels, answers, reference)
    data = tokens and read_tokens(tokens)
    opened = open_source(path, task, config, trust)
    flags = {"ablation": ablation, "metric": metric, "positions": positions, "at": at}
    sizes = {"draws": draws, "n_sequences": n_sequences, "seed": seed, "checkpoints": checkpoints}
    analysis = opened.analysis(Knockout, "knockout", parts=parts or None, **flags, **sizes)
    result = opened.measure(analysis, data, device=device, scheduler=scheduler, **inputs)

    def summary(result: "xr.Dataset") -> "pd.DataFrame":
        hidden = ["baseline_low", "baseline_high", "warnings", "status", "run_status"]
        return table(result.drop_vars(hidden, errors="ignore"), "effect")

    rows = _top_prompts(result, top_prompts) if top_prompts else None
    print_and_save("knockout", analysis, result, out, as_json, summary, rows)


def _top_prompts(result: "xr.Dataset", count: int) -> "pd.DataFrame":
    frame = result["effect_by_prompt"].to_dataframe().dropna().reset_index()
    parts = list(result["effect"].dims)
    frame = frame.sort_values("effect_by_prompt", key=abs, ascending=False, kind="stable")
    return frame.groupby(parts).head(count).sort_values(parts, kind="stable")
