"""The command `hypothesis`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from mixlens.cli import options

File = Annotated[Path, Argument(metavar="FILE.toml", help="The hypotheses.")]
Reference = Annotated[
    Path | None, Option(metavar="FILE", help="The counterfactuals, or where means come from.")
]

_STATUS = {"supported": 0, "refuted": 1, "inconclusive": 3}
_SHOWN = ["verdict", "effect_name", "effect", "effect_low", "effect_high", "became_true", "ceased"]


def hypothesis(
    path: options.Source,
    file: File,
    config: options.Config = None,
    tokens: options.Tokens = None,
    labels: options.Labels = None,
    answers: options.Answers = None,
    reference: Reference = None,
    positions: options.Positions = None,
    pad_token: options.PadToken = None,
    ablation: options.Ablation = None,
    task: options.TaskFile = None,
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
    """Test the circuit hypotheses in FILE.toml.

    The exit status is 0 if all are supported at the last checkpoint of each run, 1 if one is refuted
    there, 3 if none is refuted and one is inconclusive, and 2 for bad input.
    """
    from mixlens.cli import printing
    from mixlens.cli.sources import open_source, print_and_save, read_inputs
    from mixlens.interp.circuits.hypotheses.pooling import across_seeds
    from mixlens.interp.inputs.token_files import read_tokens
    from mixlens.interp.results.axes import seed_axes
    from mixlens.interp.results.tables import table
    from mixlens.interp.results.timeline import finished_only, last_checkpoint, last_step
    from mixlens.interp.stats.verdicts import all_of
    from mixlens.studies.hypotheses import Checks, read_hypotheses

    stated, claims = read_hypotheses(file)
    flags: dict[str, Any] = {
        "ablation": ablation,
        "positions": positions,
        "n_sequences": n_sequences,
    }
    flags |= {"checkpoints": checkpoints, "seed": seed}
    analysis = Checks(**stated.model_dump() | {k: v for k, v in flags.items() if v is not None})
    inputs: dict[str, Any] = {
        "hypotheses": claims,
        "pad_token": pad_token,
        "batch_size": batch_size,
    }
    inputs |= read_inputs(labels, answers, reference)
    data = tokens and read_tokens(tokens)
    opened = open_source(path, task, config, trust)
    result = opened.measure(analysis, data, device=device, scheduler=scheduler, **inputs)

    last = last_checkpoint(finished_only(result), "status")
    if "step" in result.dims:
        last = last.assign_coords(step=last_step(result, "status"))
    rows = table(last, "verdict")
    shown = [*last["verdict"].dims, "step", *_SHOWN, "circuit", "reason"]
    steps = {name: "Int64" for name in ("step", "became_true", "ceased") if name in rows}
    summary = rows[[name for name in shown if name in rows]].astype(steps)
    summary = summary.astype(dict.fromkeys(steps, object)).fillna(dict.fromkeys(steps, ""))
    print_and_save("hypothesis", analysis, result, out, as_json, lambda _: summary)
    if not as_json and any(result.sizes[axis] > 1 for axis in seed_axes(result["verdict"])):
        print("\nAcross seeds:")
        printing.print_table(
            table(across_seeds(last.drop_vars("step", errors="ignore")), "verdict")
        )
    # A run that failed or stopped short has no verdict, and mustn't pass for support.
    failed = "run_status" in result and not result["run_status"].isin(["finished", "missing"]).all()
    verdicts = [word or "inconclusive" for word in rows["verdict"]]
    raise Exit(_STATUS[all_of([*verdicts, *["inconclusive"] * bool(failed)])])
