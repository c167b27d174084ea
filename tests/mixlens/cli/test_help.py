"""What `mixlens --help` and `mixlens commands` show, and how a wrong command line is refused."""

import re
import subprocess
import sys

import pytest

import mixlens as ml
import mixlens.cli
from mixlens.catalogue.analyses import ANALYSES
from mixlens.catalogue.entry import Entry
from mixlens.cli import QUESTIONS
from mixlens.cli.commands import analysis_command, command_entries

MAIN = "study train inspect report identify decompose knockout hypothesis compare"


def listed(page):
    return re.findall(r"^  ([a-z][a-z-]*)  ", page, re.M)


def test_help_shows_the_main_commands_and_how_to_list_the_rest(cli):
    page = cli().out
    assert page == cli("--help").out == cli("-h").out
    assert listed(page) == MAIN.split()
    assert page.index("mixlens study markov") < page.index("mixlens commands")


def test_help_needs_no_torch():
    commands = ["study", "train", "inspect", "report", "compare"]
    pages = [["--help"], *([command, "--help"] for command in commands)]
    code = f"import sys, mixlens.cli as c; [*map(c.run, {pages})]; sys.exit('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0
    assert all(f"Usage: mixlens {command}" in done.stdout for command in commands)


def test_every_command_is_listed_once_and_has_its_help(cli):
    names = listed(cli("commands").out)
    grouped = " ".join(QUESTIONS.values()).split()
    assert names[: len(grouped)] == grouped
    assert sorted(names) == sorted({*command_entries(), *MAIN.split()})
    for name in names:
        done = cli(name, "--help")
        assert (done.status, done.out.split()[:3]) == (0, ["Usage:", "mixlens", name])


def test_a_new_entry_is_a_command(cli, monkeypatch):
    monkeypatch.setitem(ANALYSES, "own_loss", Entry("own_loss", lambda: ml.loss, "Loss"))
    assert listed(cli("commands").out.partition("Others:")[2]) == ["own-loss"]
    assert "--n-sequences N" in cli("own-loss", "--help").out


def test_every_flag_is_described():
    commands = {name: analysis_command(name, entry) for name, entry in command_entries().items()}
    commands |= mixlens.cli._MIXLENS.commands
    flags = [(name, flag) for name, command in commands.items() for flag in command.params]
    options = [(name, flag) for name, flag in flags if flag.param_type_name == "option"]
    assert [(name, flag.name) for name, flag in options if not flag.help] == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["knockot", "run"], "did you mean knockout"),
        (["knockout"], "Missing argument 'PATH'"),
        (["knockout", "run", "--ablaton", "zero"], "--ablation"),
        (["knockout", "run", "--ablation", "zeros"], "ablation can't be 'zeros'"),
        (["study", "markov", "--jobs", "many"], "--jobs.*'many'"),
        (["--verbose"], "No such option"),
    ],
)
def test_a_wrong_command_line_is_refused_in_one_line(cli, words, message):
    done = cli(*words)
    assert (done.status, done.out) == (2, "")
    assert re.fullmatch(f"error: .*{message}.*\n", done.err)
