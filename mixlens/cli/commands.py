"""A command for each analysis. Three of them do a little more than run it."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from mixlens.cli import options
from mixlens.cli.flags import Command
from mixlens.errors import MixlensError
from mixlens.signatures import parameters

_EXIT_STATUS = {"supported": 0, "refuted": 1, "inconclusive": 3}
_IN_THE_FILE = ("hypothesis", "circuit")
_HypothesisFile = Annotated[Path, Argument(metavar="FILE.toml", help="The hypotheses.")]
_TopPrompts = Annotated[
    int, Option(metavar="N", min=0, help="List instead the N prompts that each part moves most.")
]


def _common(
    *,
    path: options.Source,
    task: options.TaskFile = None,
    config: options.Config = None,
    trust: options.Trust = False,
    device: options.Device = None,
    jobs: options.Workers = None,
    scheduler: options.Scheduler = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """The flags that every analysis has."""


def _reading(*, column: options.Column = None) -> None:
    """The flag of every analysis that reads a file of prompts."""


def _plain(name: str, flags: Mapping[str, Any]) -> None:
    from mixlens.cli.analysing import analyse

    analyse(name, flags).print_and_save(flags["as_json"])


def _knockout(name: str, flags: Mapping[str, Any], *, top_prompts: _TopPrompts = 0) -> None:
    from mixlens.cli.analysing import analyse

    done, rows = analyse(name, flags), None
    if top_prompts:
        parts = list(done.result["effect"].dims)
        rows = done.result["effect_by_prompt"].to_dataframe().dropna().reset_index()
        rows = rows.sort_values("effect_by_prompt", key=abs, ascending=False, kind="stable")
        rows = rows.groupby(parts).head(top_prompts).sort_values(parts, kind="stable")
    done.print_and_save(flags["as_json"], rows)


def _span(
    name: str,
    flags: Mapping[str, Any],
    *,
    profile: Annotated[
        bool, Option("--profile", help="Run the command profile instead. --tokens implies it.")
    ] = False,
    tokens: Annotated[str | None, Option(metavar="FILE", help="Prompts for the profile.")] = None,
    pad_token: Annotated[str | None, Option(metavar="N", help="Their padding token.")] = None,
) -> None:
    if not (tokens or profile):
        return _plain(name, flags)
    if len(flags["length"] or []) > 1:
        raise MixlensError("the causal profile alone takes one --length")
    prompts = {"data": tokens and [tokens], "pad_token": pad_token and [pad_token]}
    _plain("profile", {**flags, **prompts})


def _hypothesis(name: str, flags: Mapping[str, Any], *, file: _HypothesisFile) -> None:
    """The exit status is 0 if all are supported at the last checkpoint of each run, 1 if one is
    refuted there, 3 if none is refuted and one is inconclusive, and 2 for bad input."""
    from mixlens.catalogue.hypotheses import final_verdicts, read_hypotheses
    from mixlens.cli.analysing import analyse
    from mixlens.cli.tables import table_text
    from mixlens.interp.axes import seed_axes
    from mixlens.interp.circuits import across_seeds
    from mixlens.interp.tables import table
    from mixlens.interp.verdicts import all_of

    done = analyse(name, flags, read_hypotheses(file))
    done.print_and_save(flags["as_json"])
    result, last = done.result, final_verdicts(done.result).drop_vars("step", errors="ignore")
    if not flags["as_json"] and any(last.sizes[axis] > 1 for axis in seed_axes(last["verdict"])):
        print("\nAcross seeds:")
        together = across_seeds(last)
        print(table_text(table(together, "verdict"), list(together.coords)))
    # A run that failed or stopped short has no verdict, and mustn't pass for support.
    failed = "run_status" in result and not result["run_status"].isin(["finished", "missing"]).all()
    verdicts = [*table(last, "verdict")["verdict"], *["inconclusive"] * bool(failed)]
    raise Exit(_EXIT_STATUS[all_of(verdicts)])


_BODIES: dict[str, Callable[..., None]] = {
    "knockout": _knockout,
    "span": _span,
    "hypothesis": _hypothesis,
}


def as_function(command: Command) -> Callable[..., None]:
    """The command as a function whose signature and docstring typer reads."""
    body: Callable[..., None] = _BODIES.get(command["analysis"], _plain)
    own = {name: p for name, p in parameters(body).items() if p.kind is p.KEYWORD_ONLY}

    def run(**flags: Any) -> None:
        body(command["analysis"], flags, **{name: flags[name] for name in own})

    path, *common = parameters(_common).values()
    derived = [p for p in _parameters(command) if not ("file" in own and p.name in _IN_THE_FILE)]
    reads_files = "data" in command["flags"] or "tokens" in own
    reading = parameters(_reading).values() if reads_files else []
    declared = [path, *derived, *own.values(), *reading, *common]
    run.__signature__ = inspect.Signature(declared)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in declared}
    more = inspect.getdoc(body) or "In a study's folder, options default to the study's own."
    run.__doc__ = f"{command['about']}\n\n{more}"
    return run


def _parameters(command: Command) -> Iterator[inspect.Parameter]:
    """Values stay text here. The analysis's own settings check them."""
    for name, flag in command["flags"].items():
        kind = list[str] | None if flag["metavar"] else bool | None
        option = Option(*flag["spellings"], metavar=flag["metavar"] or None, help=flag["help"])
        yield inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option]
        )
