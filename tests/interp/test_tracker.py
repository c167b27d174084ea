import random
import re

import numpy as np
import pytest
import torch
import xarray as xr
from torch import nn

import mixlens as ml

TASK = ml.MarkovMixture(4, 3, length=8)
QUICK = {"n_sequences": 20, "controls": False}
pytestmark = pytest.mark.filterwarnings("ignore::mixlens.MixlensWarning")


class Noisy(nn.Sequential):
    """Has dropout and batch statistics, and draws from every global generator."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Embedding(3, 8), nn.Dropout(), nn.BatchNorm1d(8), nn.Linear(8, 3))

    def forward(self, tokens):
        torch.rand(1), random.random(), np.random.rand()
        return super().forward(tokens.flatten()).view(*tokens.shape, 3)


def train(after_backward, steps):
    model, batch = Noisy(), TASK.sample(4)
    random.seed(0), np.random.seed(0)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for step in steps:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch.tokens).mT, batch.targets).backward()
        after_backward(model, step)
        optimizer.step()
    return model, (random.random(), np.random.rand(), torch.rand(1).item())


def test_tracking_changes_nothing_and_equals_decompose(tmp_path):
    tracked, draws = train(tracker := ml.Tracker(TASK, tmp_path, **QUICK), range(12))
    plain, plain_draws = train(lambda model, step: None, range(12))
    assert draws == plain_draws
    assert all(module.training for module in tracked.modules())
    torch.testing.assert_close(tracked.state_dict(), plain.state_dict(), atol=0, rtol=0)
    tracker.measure(tracked, 12)
    result, expected = tracker.result(), ml.decompose(plain, TASK, **QUICK)
    assert result["step"].values.tolist() == [0, 10, 12]
    xr.testing.assert_equal(result.sel(step=12, drop=True)[list(expected)], expected)
    assert ml.provenance(result)["settings"] == ml.provenance(expected)["settings"]


@pytest.mark.parametrize(
    ("steps", "measured"),
    [
        (range(1001), [0, 10, 32, 100, 316, 1000]),
        (range(1, 400, 30), [1, 31, 61, 121, 331]),
        ([10, 10, 11], [10]),
        ([np.int64(1), torch.tensor([10]), torch.tensor(11.0), 32.0], [1, 10, 32]),
    ],
)
def test_it_measures_at_log_spaced_steps_or_the_first_call_after(tmp_path, steps, measured):
    logged = []
    tracker = ml.Tracker(TASK, tmp_path, log=logged.append, per_decade=2, **QUICK)
    for step in steps:
        tracker(TASK.bayes, step)
    assert [numbers["step"] for numbers in logged] == measured
    assert {type(numbers["step"]) for numbers in logged} == {int}
    assert logged[0]["weight/BLBA"] == pytest.approx(1, abs=1e-3)


def test_a_logger_with_a_parameter_for_the_step_gets_it_there(tmp_path):
    logged = {}
    log = lambda numbers, step=None: logged.update({step: numbers})  # noqa: E731
    ml.Tracker(TASK, tmp_path, log=log, **QUICK)(TASK.bayes, 100)
    assert "step" not in logged[100]


def test_a_module_may_return_more_than_its_logits(tmp_path):
    class WithLoss(Noisy):
        def forward(self, tokens):
            return super().forward(tokens), None

    (tracker := ml.Tracker(TASK, tmp_path, **QUICK))(WithLoss(), 0)
    assert tracker.result()["id_kl"].item() == ml.decompose(Noisy(), TASK, **QUICK)["id_kl"].item()
    with pytest.raises(ml.MixlensError, match="returned tuple"):  # either could be the logits
        ml.loss(lambda tokens: (TASK.bayes(tokens),) * 2, TASK)


def test_a_restart_goes_on_and_mixes_no_histories(tmp_path):
    def leaders(name, steps):
        tracker = ml.Tracker(TASK, tmp_path, per_decade=1, **QUICK)
        for step in steps:
            tracker(TASK.mechanisms()[name], step)
        return tracker.result()["leader"].to_series().to_dict()

    assert leaders("BLBA", range(50)) == {0: "BLBA", 10: "BLBA"}
    assert leaders("BICL", range(40, 101)) == {0: "BLBA", 10: "BLBA", 100: "BICL"}
    assert leaders("UICL", range(5, 11)) == {0: "BLBA", 10: "UICL"}
    assert len(list(tmp_path.glob("tracked/run/earlier/1/*.nc"))) == 2


def test_a_loop_from_1_that_starts_again_keeps_nothing_of_the_first_model(tmp_path):
    for name in ("BLBA", "UICL"):
        ml.Tracker(TASK, tmp_path, **QUICK)(TASK.mechanisms()[name], 1)
    assert ml.load_tracked(tmp_path)["leader"].to_series().to_dict() == {1: "UICL"}


def test_runs_may_have_their_own_prompts_and_any_axes(tmp_path):
    for size in torch.tensor([10, 2]):
        data = TASK.sample(40, seed=int(size)).tokens
        ml.Tracker(TASK, tmp_path, axes={"net/size": size}, data=data, **QUICK)(TASK.bayes, 0)
    ml.save_result(ml.load_tracked(tmp_path), tmp_path / "all.nc")
    assert ml.load_result(tmp_path / "all.nc")["net_size"].values.tolist() == [2, 10]


def test_what_cant_be_joined_is_refused(tmp_path):
    tracker = ml.Tracker(TASK, tmp_path, axes={"n": 4}, **QUICK)
    tracker(TASK.bayes, 5)
    for refused, cause in [
        (lambda: tracker(TASK.bayes, 4), "went back"),
        (lambda: ml.Tracker(ml.MarkovMixture(), tmp_path, axes={"n": 4}, **QUICK), "another task"),
        (lambda: ml.Tracker(TASK, tmp_path, axes={"n": 5}), "controls = False"),
        (lambda: ml.Tracker(TASK, tmp_path, axes={"m": 4}, **QUICK), "give each the same"),
        (lambda: ml.Tracker(TASK, tmp_path, spaces="logit"), "space"),
        (lambda: ml.Tracker(TASK, tmp_path / "b", **QUICK)(lambda tokens: tokens, 0), "must map"),
    ]:
        with pytest.raises(ml.MixlensError, match=cause):
            refused()


def test_a_model_that_diverges_doesnt_stop_the_loop(tmp_path):
    tracker = ml.Tracker(TASK, tmp_path, **QUICK)
    tracker(TASK.bayes, 0)
    with pytest.warns(ml.MixlensWarning, match="step 10"):
        tracker(lambda tokens: TASK.bayes(tokens) * torch.nan, 10)
    result = tracker.result()
    assert result["r2"].isnull().values.tolist() == [False, True]
    assert result["status"].values[1].startswith("failed")


def test_a_damaged_measurement_is_named(tmp_path):
    (tracker := ml.Tracker(TASK, tmp_path, **QUICK))(TASK.bayes, 0)
    file = tmp_path / "tracked/run/step_000000.nc"
    file.write_bytes(file.read_bytes()[:900])
    with pytest.raises(ml.MixlensError, match="is damaged"):
        tracker.result()


def test_a_stored_folder_of_trackers_opens(root):
    result = ml.load_tracked(root / "tests/fixtures/tracked")
    assert result["leader"].to_series().to_dict() == {(4, 0): "BLBA"}


@pytest.mark.slow
def test_the_manuals_example_ends_in_a_figure_a_table_and_a_report(
    root, tmp_path, monkeypatch, capsys, compile_latex
):
    code = re.search(r"```python\n(.*?)```", (root / "docs/your-loop.md").read_text(), re.S)[1]
    assert len(code.splitlines()) <= 40
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    compile_latex(capsys.readouterr().out)
    assert (tmp_path / "phases.pdf").read_bytes().startswith(b"%PDF")
    last = ml.load_tracked("out").isel(step=-1)["weight"].sel(mechanism="retrieval")
    assert last.sel(n=3).min() > last.sel(n=48).max()
    page = ml.write_report("out").read_text()
    assert "counting" in page
    assert str(tmp_path) not in page
    assert (tmp_path / "out/figures/phase_diagram.png").is_file()
