"""The study of causes, and the limit `only` that it puts on its analyses."""

import pytest

import mixlens as ml
from tests.planning import plan_study


@pytest.mark.slow
def test_the_study_judges_each_claim_and_draws_its_figure(cli, tmp_path):
    small = {"steps": 4, "first_checkpoint": 2, "length": 12, "d_model": 8, "n_heads": 2}
    small |= {"n_chains": 3, "sweep.seed": [0, 1], "analyses.interchange.steps": 2}
    small |= {"analyses.grafts.early": 2, "analyses.grafts.draws": 2}
    small |= {
        f"analyses.{name}.n_sequences": 8 for name in ("clamps", "interchange", "grafts", "causes")
    }
    only = {"training": "plain", "step": [2, "last"]}
    small |= {"analyses.clamps.only": only, "analyses.grafts.only": only}
    done = ml.run_study("markov-circuits", tmp_path, overrides=small, jobs=1, progress=False)
    assert (done.failures, len({finding.claim for finding in done.findings})) == ([], 6)
    assert tmp_path / "figures/circuits.png" in done.figures
    clamps = done.results["clamps"]
    assert (clamps["training"].values.tolist(), clamps["step"].values.tolist()) == (
        ["plain"],
        [2, 4],
    )
    assert done.results["causes"].sizes["training"] == 5
    assert cli("clamp-layers", tmp_path, "--checkpoints", 1).status == 0


@pytest.mark.parametrize(
    ("only", "message"),
    [
        ({"sead": 0}, "a key of analyses.loss.only"),
        ({"seed": 2}, "seed = 2, but the sweep doesn't"),
        ({"seed": []}, "is empty"),
        ({"step": [3, "last"]}, "step 3, which isn't saved"),
        ("last", "analyses.loss.only"),
    ],
)
def test_a_limit_that_the_study_lacks_is_refused_before_training(only, message):
    study = {"task": {"length": 8}, "train": {"steps": 2}, "sweep": {"seed": [0, 1]}}
    with pytest.raises(ml.MixlensError, match=message):
        plan_study(study | {"analyses": {"loss": {"only": only}}})
