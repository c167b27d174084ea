"""A command as a process of its own: what it imports, and its output under another locale."""

import os
import subprocess
import sys
import tomllib

import pytest

import mixlens as ml

HEAVY = [
    "matplotlib",
    "scipy.stats",
    "scipy.optimize",
    "sklearn",
    "transformer_lens",
    "transformers",
    "huggingface_hub",
    "torch._dynamo",
    "mixlens.claims.judging",
    "mixlens.interp.analyses.decomposition",
    "mixlens.interp.circuits.discovery",
]
WINDOWS = {
    "PYTHONIOENCODING": "cp1252",
    "LC_ALL": "C",
    "PYTHONUTF8": "0",
    "PYTHONCOERCECLOCALE": "0",
}


def process(*arguments, env=None):
    words = [sys.executable, *map(str, arguments)]
    return subprocess.run(words, capture_output=True, check=True, env=os.environ | (env or {}))


@pytest.mark.slow
def test_a_knockout_imports_only_what_it_runs(tmp_path):
    run = ml.train(ml.MarkovMixture(length=8), tmp_path, steps=1)
    code = "import sys, mixlens.cli as c; c.run(sys.argv[1:]); print(*sys.modules, file=sys.stderr)"
    done = process("-c", code, "knockout", run.path / "step_000001.safetensors")
    assert done.stdout.startswith(b"The largest changes in loss")
    assert set(HEAVY) & set(done.stderr.decode().split()) == set()


@pytest.mark.slow
def test_help_survives_a_pipe_that_lacks_its_characters():
    page = process("-m", "mixlens", "kl", "--help", env=WINDOWS).stdout.decode("cp1252")
    assert "‖" in ml.kl.__doc__.partition("\n\n")[0]
    assert "||" in page


@pytest.mark.slow
def test_a_study_is_in_utf_8_whatever_the_locale(tmp_path):
    study = 'description = "β − é"\n[task]\nlength = 8\n[train]\nsteps = 1\n[analyses.kl]\n'
    (tmp_path / "s.toml").write_text(study, encoding="utf-8")
    command = ["-m", "mixlens", "study", tmp_path / "s.toml", "--out", tmp_path / "out"]
    printed = process(*command, "--dry-run", env=WINDOWS).stdout
    assert tomllib.loads(printed.decode("utf-8"))["description"] == "β − é"
    process(*command, env=WINDOWS)
    for name in ("study.toml", "report.html"):
        assert "β − é" in (tmp_path / "out" / name).read_text(encoding="utf-8")
