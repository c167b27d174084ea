"""Training and every analysis give on a GPU what they give on the CPU, and leave a model where it is."""

import inspect
import runpy
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch

import mixlens as ml
from mixlens.models.training.stack import Training
from mixlens.models.training.trainer import Trainer
from tests import simulated_device

JOBS = runpy.run_path(Path(__file__).parents[2] / "benchmarks/jobs.py")
TASKS = {
    "markov": ml.MarkovMixture(3, 3, length=12),
    "coins": ml.CoinMixture(max_flips=12),
    "dyck": ml.DyckMixture(["()[]", "(){}", "[]{}"], max_brackets=12),
    "hidden markov": ml.HiddenMarkovMixture.mess3(length=8),
    "urns": ml.UrnMixture(3, 3, length=8),
    "regression": ml.RegressionMixture(3),
}
CASES = [
    *(
        (
            name,
            "coins"
            if name in JOBS["ON_COINS"]
            else "dyck"
            if name in JOBS["ON_DYCK"]
            else "markov",
        )
        for name in JOBS["ENTRIES"]
    ),
    *((name, kind) for name in ("decomposition", "knockout") for kind in list(TASKS)[1:]),
]
SMALL = {"n_sequences": 20, "fit_steps": 100}
LEAST = {"prior": {"n_sequences": 200}, "grafts": {"draws": 2}}
pytestmark = pytest.mark.slow


@pytest.fixture(params=[simulated_device.NAME, pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def computing_on(device):
    return simulated_device.second_device() if device == simulated_device.NAME else nullcontext()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    recipe = {"model": {"d_model": 8, "n_heads": 2}, "steps": 30, "first_checkpoint": 15}
    folder = tmp_path_factory.mktemp("runs")
    return {
        kind: ml.train(task, folder / kind, **recipe).at([15, 30]) for kind, task in TASKS.items()
    }


def analysed(name, source, task):
    entry = JOBS["ENTRIES"][name]
    taken = inspect.signature(entry.function).parameters
    options = {key: value for key, value in (entry.defaults | SMALL).items() if key in taken}
    options |= LEAST.get(name, {})
    wanted = [] if isinstance(source, ml.Series) else [k for k in ("task", "data") if k in taken]
    data = dict.fromkeys(wanted[:1], task)
    return entry.function(model=source, **options, **data, **JOBS["required_options"](name))


def assert_same_numbers(result, expected):
    assert set(result) == set(expected)
    for name, values in expected.items():
        if values.dtype.kind == "f" and not name.endswith(("_low", "_high")):
            np.testing.assert_allclose(result[name], values, atol=5e-3, rtol=0.02, err_msg=name)


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_an_analysis_gives_the_results_of_the_cpu(runs, name, kind, device):
    run = runs[kind] if name in JOBS["ON_A_RUN"] else runs[kind].at([30])
    expected = analysed(name, run, run.task)
    with computing_on(device), ml.computing(device=device):
        assert_same_numbers(analysed(name, run, run.task), expected)


@pytest.mark.parametrize("name", ["decomposition", "knockout", "patterns", "patch", "screen"])
def test_a_users_model_stays_on_its_device(runs, name, device):
    model, task = runs["markov"].load(30), TASKS["markov"]
    expected = analysed(name, model, task)
    with computing_on(device):
        assert_same_numbers(analysed(name, model.to(device), task), expected)
    assert {weight.device.type for weight in model.parameters()} == {device}


@pytest.mark.parametrize("stream", ["host", "device"])
@pytest.mark.parametrize("kind", TASKS)
def test_training_gives_the_losses_of_the_cpu(kind, stream, device):
    def losses(where):
        recipe = ml.TrainConfig(steps=3, batch_size=4, optimizer="muon", stream=stream)
        recipe = recipe.model_copy(update={"device": where})
        trainer = Trainer([Training(TASKS[kind], ml.ModelConfig(d_model=8), recipe)])
        return torch.cat([trainer.step(step).cpu() for step in (1, 2, 3)])

    expected = losses("cpu")
    with computing_on(device):
        torch.testing.assert_close(losses(device), expected, atol=1e-3, rtol=1e-3)
