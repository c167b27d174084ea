import gc
import json
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import matplotlib
import pytest
import torch
from hypothesis import HealthCheck, settings

import mixlens as ml
from mixlens import cli as command_line
from mixlens.catalogue.figures import files
from mixlens.models.lens import empty_model, filled, has_hooked_transformer, parameters_of
from mixlens.models.lens_config import LensConfig
from tests.figure_faults import figure_faults

ROOT = Path(__file__).resolve().parent.parent

matplotlib.use("agg")
settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    if item.get_closest_marker("hooked_transformer") and not has_hooked_transformer():
        pytest.skip("TransformerLens 4 has no HookedTransformer")
    if item.get_closest_marker("bridge") and has_hooked_transformer():
        pytest.skip("mixlens builds bridges only on TransformerLens 4")


def pytest_collection_finish():
    gc.freeze()  # or each collection walks all that torch has imported


@pytest.fixture(autouse=True)
def close_figures():
    yield
    from matplotlib import pyplot

    pyplot.close("all")


@pytest.fixture
def compile_latex(tmp_path):
    if not shutil.which("pdflatex") and not os.environ.get("MIXLENS_REQUIRE_LATEX"):
        pytest.skip("pdflatex isn't installed")

    def run(body):
        start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
        (tmp_path / "paper.tex").write_text(rf"{start}{body}\end{{document}}", encoding="utf-8")
        command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace")
        assert done.returncode == 0, done.stdout

    return run


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def real():
    folder = ROOT.parent / "shared" / "real"
    if not folder.is_dir():
        pytest.skip("other people's checkpoints aren't part of this repository")
    return folder


@pytest.fixture(scope="session")
def random_model():
    """Makes a TransformerLens model in which every parameter, biases and gains too, matters."""

    def make(seed=0, **fields):
        base = {"n_layers": 2, "d_model": 16, "n_heads": 2, "d_head": 4, "d_mlp": 24}
        cfg = LensConfig(**base | {"n_ctx": 40, "d_vocab": 7, "act_fn": "relu"} | fields)
        try:
            model = empty_model(vars(cfg))
        except ml.MixlensError as error:
            if "TransformerLens 4 can't build" not in str(error):
                raise
            pytest.skip(str(error))
        generator, weights = torch.Generator().manual_seed(seed), {}
        for name, value in parameters_of(model).items():
            mean = float(name.endswith(".w"))
            weights[name] = value.new_empty(value.shape).normal_(mean, 0.3, generator=generator)
            if cfg.gated_mlp and ".mlp.b_" in name and not has_hooked_transformer():
                weights[name].zero_()  # a bridge's gated MLP has no biases
        return filled(model, cfg, weights)

    return make


@pytest.fixture(scope="session")
def tiny_study(tmp_path_factory):
    """The built-in Markov study, shrunk to seconds."""
    overrides = {
        "train.steps": 30,
        "task.length": 16,
        "model.d_model": 16,
        "sweep.n_chains": [1, 8],
        "sweep.seed": [0],
        "analyses.decomposition.n_sequences": 40,
        "analyses.context.n_sequences": 40,
        "analyses.statistics": False,
        "analyses.prior": False,
        "analyses.attribution.describe": "none",
    }
    out = tmp_path_factory.mktemp("study")
    return ml.run_study("markov", out, overrides=overrides, jobs=1, progress=False)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command in this process. A slow machine adds no lines of progress."""
    monkeypatch.setattr("mixlens.bars.FIRST_LINE", 3600)

    def run(*arguments):
        capsys.readouterr()
        status = command_line.run([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err, json=lambda: json.loads(out))

    return run


@pytest.fixture(scope="session")
def text_faults():
    return figure_faults


@pytest.fixture
def legible_figures(monkeypatch):
    """Holds each figure that a study or a command writes in this test to `figure_faults`."""
    problems, lay_out = [], files._lay_out

    def checked(figure):
        lay_out(figure)
        problems.extend(figure_faults(figure))

    monkeypatch.setattr(files, "_lay_out", checked)
    yield
    assert problems == []
