"""The command line: which commands there are, what `--help` says, and how errors are printed.

`study` and `train` are in study.py, `inspect` in inspect.py, and `report` and `compare` in
results.py. Every other command is an entry of the catalogue, which commands.py turns into one.
Whatever would load torch is imported only when a command needs it, so that `--help` is quick.
"""

import codecs
import gc
import io
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import click

from mixlens.cli import inspect, results, study
from mixlens.errors import MixlensError, MixlensWarning, require_choice
from mixlens.memory import explaining_memory

_HELP = """\
Which algorithm does a transformer run, when did it take it up, and which heads carry it?

\b
Start here:
  mixlens study markov       train six small models and analyse them, in minutes
  mixlens identify RUN       then ask which algorithm one of them runs, with
                             out/markov/runs/n_chains=32,seed=0 as RUN
  mixlens inspect model.pt   see how a checkpoint of your own is read
  mixlens COMMAND --help     list a command's options
  mixlens commands           list all commands, by the question that they answer
"""
MAIN_COMMANDS = {
    "study": "Train a sweep, analyse it, draw the figures and print the findings",
    "train": "Train without analysing",
    "inspect": "Show a checkpoint's architecture, steps and task",
    "report": "Write one offline page with a folder's findings, figures and data",
    "identify": "Say which algorithm a model runs, and on what evidence",
    "decompose": "Fit a model as a blend of the task's mechanisms",
    "knockout": "Knock out each head, and report how the metric changes",
    "hypothesis": "Test circuit hypotheses",
    "compare": "Test how a result differs between the values of an axis",
}
QUESTIONS = {
    "Train, and report": "study train report compare inspect",
    "Which algorithm, and when in training": (
        "identify decompose phase-diagram statistics-used implicit-prior context context-phases "
        "control residuals markov-probes emergence"
    ),
    "How well it predicts": "loss kl grammar",
    "Which heads and neurons matter": "knockout screen attribute specialization best-specialization",
    "Circuits": "hypothesis discover faithfulness patch path-patch logit-attribution",
    "Causal tests": "graft-sweep clamp-layers interchange causes",
    "Inside the model": (
        "attention patterns probe task-vectors qk-table ov-table composition decompose-logits"
    ),
    "Whether it is Bayesian": "response span profile markov-test behaviour sharing",
}
"""The headings of `mixlens commands`. A command that isn't named here is listed under "Others"."""
_LESS_MEMORY = "give fewer prompts or --n-sequences, a smaller --batch-size, or fewer --jobs"
_IN_ASCII = {"−": "-", "‖": "||", "≥": ">=", "≤": "<=", "→": "->", "√": "sqrt", "Σ": "sum"}


def main() -> None:
    codecs.register_error("spelled", _spelled)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="spelled")
    status = run(sys.argv[1:])
    gc.freeze()  # or Python takes half a second to collect torch's objects as it ends
    sys.exit(status)


def _spelled(error: UnicodeError) -> tuple[str, int]:
    """For a stream that lacks a character, as a pipe on Windows does: its ASCII, or its escape."""
    assert isinstance(error, UnicodeEncodeError)
    text = error.object[error.start : error.end].translate(str.maketrans(_IN_ASCII))
    return text.encode("ascii", "backslashreplace").decode(), error.end


def run(arguments: list[str]) -> int:
    """Run a command and return its exit status. An error is one line on stderr, and status 2."""
    try:
        with warnings.catch_warnings(), explaining_memory("this command", _LESS_MEMORY):
            warnings.simplefilter("default", MixlensWarning)
            warnings.showwarning = lambda text, *_, **__: print(f"warning: {text}", file=sys.stderr)
            with _MIXLENS.make_context("mixlens", list(arguments) or ["--help"]) as context:
                return int(_MIXLENS.invoke(context) or 0)
    except click.exceptions.Exit as done:  # after --help
        return done.exit_code
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except click.ClickException as error:
        message = f"{error.format_message().rstrip('.')}: see --help"
    except MixlensError as error:
        message = str(error)
    print("error:", " ".join(message.split()), file=sys.stderr)
    return 2


@click.command("commands")
def list_commands() -> None:
    """List all commands, by the question that they answer."""
    from mixlens.cli.commands import command_entries

    about = {name: entry.heading for name, entry in command_entries().items()} | MAIN_COMMANDS
    groups = {question: names.split() for question, names in QUESTIONS.items()}
    grouped = {name for names in groups.values() for name in names}
    groups["Others"] = [name for name in about if name not in grouped]
    page, width = click.HelpFormatter(max_width=100), max(map(len, about))
    for question, names in groups.items():
        if names:
            with page.section(question):
                page.write_dl([(name.ljust(width), about[name]) for name in names])
    print(page.getvalue(), end="")


@contextmanager
def _importing() -> Iterator[None]:
    """Keep the garbage collector away from what is imported, or it takes a sixth of a command."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class _Mixlens(click.Group):
    """Builds an analysis's command only when it is asked for, and lists only the main commands."""

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in self.commands or cmd_name.startswith("-"):
            return self.commands.get(cmd_name)
        with _importing():
            from mixlens.cli.commands import analysis_command, command_entries

            entries = command_entries()
            require_choice("the command", cmd_name, [*self.commands, *entries])
            return analysis_command(cmd_name, entries[cmd_name])

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Main commands"):
            formatter.write_dl(list(MAIN_COMMANDS.items()))


_MIXLENS = _Mixlens(
    "mixlens",
    commands=[
        study.study,
        study.train,
        inspect.inspect,
        results.report,
        results.compare,
        list_commands,
    ],
    help=_HELP,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
