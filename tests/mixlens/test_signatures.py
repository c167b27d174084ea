"""One declaration gives an option its check, its description and its provenance."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Literal

import numpy as np
import pytest
import torch
from annotated_types import Ge, Gt, Le, Lt

import mixlens as ml
from mixlens.interp.declaring import analysis
from mixlens.interp.inputs.batches import Data
from mixlens.interp.inputs.options import DESCRIPTIONS, Seed
from mixlens.interp.inputs.positions import Positions
from mixlens.interp.results import make_result
from mixlens.signatures import (
    Count,
    descriptions,
    documented,
    parameters,
    plain_type,
    require_valid,
)

Small = Annotated[int, Ge(2), Le(5)]
Open = Annotated[float, Gt(0), Lt(1)]
Choice = Literal["mean", "zero"] | Callable[[int], int]


@pytest.mark.parametrize(
    ("annotation", "good", "bad"),
    [
        (Small, [2, 5, np.int64(3), torch.tensor(4)], [1, 6, 2.0, True, "3", None]),
        (Small | None, [None, 2], [1]),
        (Open, [0.5, np.float32(0.5), torch.tensor(0.5)], [0, 1, float("nan"), "0.5", [0.5], None]),
        (float, [-3, 2.5], [True, float("nan")]),
        (bool, [True, 0, np.True_], ["false", 2]),
        (Choice, ["mean", abs], ["Mean", None, 0]),
    ],
)
def test_a_value_is_checked_against_its_annotation(annotation, good, bad):
    for value in good:
        require_valid("option", value, annotation)
    for value in bad:
        with pytest.raises(ml.MixlensError, match=r"^option "):
            require_valid("option", value, annotation)


@pytest.mark.parametrize(
    ("annotation", "plain"),
    [
        (Small | None, Small | None),
        (Choice, Literal["mean", "zero"]),
        (Sequence[Small] | slice, list[Small]),
        (tuple[float, float], list[float]),
        (Mapping[str, str], dict[str, str]),
        (Mapping[str, Callable[[int], int]] | None, None),
        (torch.Tensor | None, None),
    ],
)
def test_the_plain_type_is_what_a_settings_file_can_hold(annotation, plain):
    assert plain_type(annotation) == plain


def test_shared_descriptions_complete_a_docstring_in_the_signatures_order():
    @documented({"a": "shared a.", "b": "shared b.", "unused": "left out."})
    def function(a, b, _private=0):
        """Summary.

        Args:
            b: its own,
                on two lines.

        Returns:
            Nothing.
        """

    assert list(parameters(function)) == ["a", "b"]
    assert descriptions(function) == {"a": "shared a.", "b": "its own, on two lines."}
    assert function.__doc__ == (
        "Summary.\n\nArgs:\n    a: shared a.\n    b: its own, on two lines.\n\nReturns:\n    Nothing."
    )


@analysis()
def measure(
    data: Data | None = None,
    *,
    size: Count = 2,
    how: Choice = "mean",
    positions: Positions = None,
    seed: Seed = 0,
):
    """Measure.

    Args:
        size: how large.
    """
    return make_result("measure", {"size": size}, settings={"seed": f"exactly {seed}"})


@analysis(options_of=measure, without=["how"])
def forwarded(data: Data | None = None, *, size: Count = 7, **options):
    """Measure again."""
    return make_result("forwarded", {"names": " ".join(options), "size": size})


def test_options_are_recorded_but_data_is_not():
    settings = ml.provenance(measure([[1, 2]], how=abs, positions=slice(1, 3)))["settings"]
    assert settings == {"size": 2, "how": "abs", "positions": "1:3", "seed": "exactly 0"}
    settings = ml.provenance(measure(size=np.int64(3), positions=torch.tensor([0, 2])))["settings"]
    assert (settings["size"], settings["positions"]) == (3, [0, 2])


def test_options_of_another_function_join_the_signature():
    assert list(inspect.signature(forwarded).parameters) == ["data", "size", "positions", "seed"]
    assert (forwarded()["names"], forwarded()["size"]) == ("positions seed", 7)
    assert descriptions(forwarded)["size"] == "how large."
    assert descriptions(forwarded)["seed"] == DESCRIPTIONS["seed"]
    for options, message in [({"sed": 1}, "did you mean seed"), ({"how": 1}, "can't be 'how'")]:
        with pytest.raises(ml.MixlensError, match=message):
            forwarded(**options)


def never_called(tokens):
    raise AssertionError("a bad option must be refused before the predictor runs")


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (ml.attention_span, {"ablation": "counterfactual"}),
        (ml.attention_span, {"n_distances": 1}),
        (ml.causal_profile, {"length": 1}),
        (ml.decompose_by_context, {"space": "logits"}),
        (ml.decompose, {"n_sequences": 1}),
        (ml.kl, {"reference": "Bayes"}),
        (ml.loss, {"n_sequences": 10**9}),
        (ml.response_curve, {"draws": 10**9}),
    ],
)
def test_an_analysis_refuses_a_bad_option_by_its_name(function, options):
    with pytest.raises(ml.MixlensError, match=f"^{next(iter(options))} "):
        function(never_called, ml.CoinMixture(), **options)


def test_markov_test_records_all_its_options():
    task, options = (
        ml.CoinMixture(),
        {"length": 5, "stay": [0.6, 0.7], "n_sequences": 12, "seed": 3},
    )
    settings = ml.provenance(ml.markov_test(task.bayes, task, **options))["settings"]
    assert {name: settings[name] for name in options} == options
