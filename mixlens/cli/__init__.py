"""The command line. Commands import what they need when they run, so `--help` needs no torch."""

import os
import sys
import warnings

import typer

from mixlens.cli import commands, compare, flags, inspect, overview, report, study
from mixlens.errors import MixlensError, MixlensWarning
from mixlens.memory import explaining_memory

_HELP = ["-h", "--help"]
_FIXED = (study.study, study.train, inspect.inspect, report.report, compare.compare)
_PHASE_DIAGRAM = (
    "Decompose every checkpoint of a sweep or a series; with --out, draw the phase diagram."
)
_LESS_MEMORY = "give fewer prompts or --n-sequences, a smaller --batch-size, or fewer --jobs"


def _app(arguments: list[str]) -> typer.Typer:
    app = typer.Typer(
        cls=overview.GroupedCommands,
        help=overview.START,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": _HELP, "max_content_width": 100},
    )
    for function in _FIXED:
        app.command()(function)
    quick = set(arguments) & set(_HELP) or arguments[0] in [f.__name__ for f in _FIXED]
    analyses = flags.saved_commands() if quick else flags.derived_commands()
    analyses["phase-diagram"] = analyses["decompose"] | {"about": _PHASE_DIAGRAM}
    for name, command in analyses.items():
        app.command(name)(commands.as_function(command))
    return app


def run(arguments: list[str]) -> int:
    """Run a command and return its exit status."""
    try:
        with warnings.catch_warnings(), explaining_memory("this command", _LESS_MEMORY):
            warnings.simplefilter("default", MixlensWarning)
            warnings.showwarning = lambda text, *_, **__: print(f"warning: {text}", file=sys.stderr)
            arguments = arguments or ["--help"]
            status = _app(arguments)(arguments, prog_name="mixlens", standalone_mode=False)
        return int(status or 0)
    except MixlensError as error:
        message = str(error)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except Exception as error:
        # Where usage errors come from depends on typer's version; all have this method.
        if not hasattr(error, "format_message"):
            raise
        message = f"{error.format_message().rstrip('.')}: see --help"
    print("error:", " ".join(message.split()), file=sys.stderr)
    return 2


def main() -> None:
    sys.exit(run(sys.argv[1:]))
