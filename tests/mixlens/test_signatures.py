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
from mixlens.interp.inputs.options import Seed
from mixlens.interp.inputs.positions import Positions
from mixlens.interp.results import make_result
from mixlens.signatures import Count, descriptions, parameters, plain_type, require_valid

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


def test_descriptions_are_read_from_the_docstring():
    def function(a, b, _private=0, **more):
        """Summary.

        Args:
            b: its own: with a colon,
                on two lines.
            **more: the rest.

        Returns:
            c: no parameter.
        """

    assert list(parameters(function)) == ["a", "b", "more"]
    assert descriptions(function) == {
        "b": "its own: with a colon, on two lines.",
        "more": "the rest.",
    }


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


def test_options_are_recorded_but_data_is_not():
    settings = ml.provenance(measure([[1, 2]], how=abs, positions=slice(1, 3)))["settings"]
    assert settings == {"size": 2, "how": "abs", "positions": "1:3", "seed": "exactly 0"}
    settings = ml.provenance(measure(size=np.int64(3), positions=torch.tensor([0, 2])))["settings"]
    assert (settings["size"], settings["positions"]) == (3, [0, 2])


def test_an_analysis_keeps_its_signature_and_refuses_other_options():
    assert inspect.signature(measure) == inspect.signature(measure.__wrapped__)
    assert measure.__doc__ == measure.__wrapped__.__doc__
    with pytest.raises(ml.MixlensError, match="did you mean seed"):
        measure(sed=1)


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
