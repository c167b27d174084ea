"""The command `probe`."""

from typing import Annotated

from typer import Option

from mixlens.cli import options

Target = Annotated[
    str | None, Option(metavar="posterior|belief", help="By default the belief state, if any.")
]


def probe(
    path: options.Source,
    task: options.TaskFile = None,
    config: options.Config = None,
    target: Target = None,
    positions: options.Positions = None,
    n_sequences: options.Sequences = None,
    checkpoints: options.Checkpoints = None,
    seed: options.Seed = None,
    device: options.Device = None,
    scheduler: options.Scheduler = None,
    trust: options.Trust = False,
    out: options.Out = None,
    as_json: options.Json = False,
) -> None:
    """Read the task's posterior or belief state off the residual stream, with a linear probe."""
    from mixlens.cli.sources import open_source, print_and_save
    from mixlens.studies.analyses.probes import Probe

    opened = open_source(path, task, config, trust)
    flags = {"target": target, "positions": positions, "n_sequences": n_sequences}
    analysis = opened.analysis(Probe, "probe", checkpoints=checkpoints, seed=seed, **flags)
    result = opened.measure(analysis, device=device, scheduler=scheduler)
    print_and_save("probe", analysis, result, out, as_json)
