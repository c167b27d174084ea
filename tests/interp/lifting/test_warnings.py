"""A warning is kept in the result, and raised in Python once."""

import shutil
import warnings

import pytest

import mixlens as ml
from mixlens.errors import split_warnings
from mixlens.interp.declaring import analysis
from mixlens.interp.lift import lift
from mixlens.interp.results import make_result


@analysis()
def doubtful(predictor):
    def prepare(_):
        warnings.warn("while preparing", ml.MixlensWarning, stacklevel=1)

        def analyse(_):
            for _ in range(2):
                warnings.warn("raised", ml.MixlensWarning, stacklevel=1)
            return make_result("doubtful", {"value": 1.0}, warnings=["recorded", "raised"])

        return analyse

    return lift(predictor, prepare)


@analysis()
def nested(predictor):
    doubtful(predictor)
    return doubtful(predictor)


@pytest.mark.parametrize("function", [doubtful, nested])
@pytest.mark.parametrize("over", ["predictor", "series", "sweep"])
def test_each_warning_is_kept_and_raised_once(function, over, tiny_study):
    sweep = tiny_study.sweep
    source = {"predictor": abs, "series": sweep.series(n_chains=8), "sweep": sweep}[over]
    with pytest.warns(ml.MixlensWarning) as caught:
        result = function(source)
    expected = ["raised", "recorded", "while preparing"]
    assert sorted(str(each.message).split(", ")[-1] for each in caught) == expected
    assert all(sorted(split_warnings(cell)) == expected for cell in result["warnings"].values.flat)


def test_a_warning_points_at_the_users_line_and_a_sound_call_has_none():
    task = ml.MarkovMixture(4, 3, length=8)
    with pytest.warns(ml.MixlensWarning, match="5 sequences") as caught:
        ml.loss(task.bayes, task, n_sequences=5)
    assert [each.filename for each in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        assert ml.loss(task.bayes, task)["warnings"] == ""


def test_a_damaged_checkpoint_is_named(tiny_study, tmp_path):
    folder = shutil.copytree(tiny_study.sweep.series(n_chains=8).path, tmp_path / "run")
    (folder / "step_000030.safetensors").write_bytes(b"cut")
    with pytest.warns(ml.MixlensWarning, match="step_000030"):
        ml.loss(ml.open_series(folder), n_sequences=20)
