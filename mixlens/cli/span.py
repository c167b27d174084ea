"""The command `span`."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from mixlens.cli import options
from mixlens.errors import MixlensError

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

Length = Annotated[
    list[int] | None, Option(metavar="N", help="Of the prompts; by default 100. May be repeated.")
]
ProfileOnly = Annotated[
    bool, Option("--profile", help="Only the causal profile, by distance. --tokens implies it.")
]


def span(
    path: options.Source,
    task: options.TaskFile = None,
    config: options.Config = None,
    length: Length = None,
    parts: options.Parts = None,
    ablation: options.Ablation = None,
    profile: ProfileOnly = False,
    tokens: options.Tokens = None,
    pad_token: options.PadToken = None,
    n_sequences: options.Sequences = None,
    checkpoints: options.Checkpoints = None,
    seed: options.Seed = None,
    device: options.Device = None,
    scheduler: options.Scheduler = None,
    trust: options.Trust = False,
    out: options.Out = None,
    as_json: options.Json = False,
) -> None:
    """Fit a temperature and a window, and say which explains the model, also without --parts."""
    from mixlens.cli.sources import open_source, print_and_save
    from mixlens.interp.inputs.token_files import read_tokens
    from mixlens.interp.results.tables import table
    from mixlens.studies.analyses.span import Profile, Span

    opened = open_source(path, task, config, trust)
    flags: dict[str, Any] = {"knockouts": parts or None, "ablation": ablation, "seed": seed}
    flags |= {"n_sequences": n_sequences, "checkpoints": checkpoints}
    where: dict[str, Any] = {"device": device, "scheduler": scheduler}
    if tokens or profile:
        if len(length or []) > 1:
            raise MixlensError("the causal profile alone takes one --length")
        alone = opened.analysis(Profile, "profile", length=length[0] if length else None, **flags)
        result = opened.measure(alone, tokens and read_tokens(tokens), pad_token=pad_token, **where)
        return print_and_save("profile", alone, result, out, as_json)
    analysis = opened.analysis(Span, "span", length=length or None, **flags)

    def summary(result: "xr.Dataset") -> "pd.DataFrame":
        fits = [f"{name}{end}" for name in ("temperature", "span") for end in ("", "_low", "_high")]
        shown = ["span_is_lower_bound", "r2_tempered", "r2_windowed", "explanation"]
        dims = dict.fromkeys([*result["span"].dims, "length"])
        return table(result, "span")[[*dims, *fits, *shown, "beyond_training"]]

    print_and_save("span", analysis, opened.measure(analysis, **where), out, as_json, summary)
