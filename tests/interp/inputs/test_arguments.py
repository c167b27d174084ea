"""Devices, limits, and arguments that could be read in two ways."""

from dataclasses import replace

import pytest
import torch
import xarray as xr

import mixlens as ml
from mixlens.interp.calling import Chunk
from mixlens.interp.inputs.batches import as_batch
from mixlens.interp.scoring import scoring

TASK = ml.MarkovMixture(n_chains=2, n_states=7, length=8)
TOKENS = TASK.sample(3).tokens


class Elsewhere(torch.Tensor):
    """Like a tensor on a GPU, it can't be read until it is moved to the CPU."""

    def cpu(self):
        return self.as_subclass(torch.Tensor)

    def numpy(self):
        raise TypeError("this tensor is on another device")


@pytest.mark.parametrize(
    "move",
    [lambda x: x.as_subclass(Elsewhere), pytest.param(torch.Tensor.cuda, marks=pytest.mark.gpu)],
)
def test_batch_on_another_device(random_model, move):
    model, batch = random_model(), TASK.sample(4)
    moved = replace(batch, **{k: move(v) for k, v in vars(batch).items() if torch.is_tensor(v)})
    for analysis in (ml.loss, ml.kl, ml.knockout, ml.pattern_scores):
        xr.testing.assert_equal(analysis(model, moved), analysis(model, batch))


@pytest.mark.parametrize(
    "analysis", [ml.loss, ml.kl, ml.knockout, ml.pattern_scores, ml.circuits.logit_attribution]
)
def test_autocast_changes_nothing(random_model, analysis):
    with torch.autocast("cpu"):
        result = analysis(random_model(), TASK, n_sequences=4)
    xr.testing.assert_equal(result, analysis(random_model(), TASK, n_sequences=4))


@pytest.mark.parametrize("analysis", [ml.knockout, ml.causal_profile, ml.circuits.discover])
def test_too_many_draws_are_refused(random_model, analysis):
    with pytest.raises(ml.MixlensError, match="past the limit"):
        analysis(random_model(), TOKENS, draws=10**9)


def test_all_but(random_model):
    model = random_model()
    for left_out in ("0.1", "mlp0", "0.1 mlp1"):
        circuit = ml.Circuit(f"all but {left_out}", model=model)
        assert circuit == ml.Circuit.full(model) - left_out
        without = ml.Knockout(left_out, ablation="zero").apply(model)(TOKENS)
        torch.testing.assert_close(circuit.apply(model, ablation="zero")(TOKENS), without)
        kept = ml.Circuit().apply(model, ablation="zero", keep=f"all but {left_out}")
        torch.testing.assert_close(kept(TOKENS), without)
    with pytest.raises(ml.MixlensError, match="not edges"):
        ml.Circuit("all but 0.1 0.0->logits", model=model)
    with pytest.raises(ml.MixlensError, match="every other head"):
        ml.ablate(model, TOKENS, "all but mlp0")
    with pytest.raises(ml.MixlensError, match="can't be joined"):
        ml.Knockout(["all but 0.1", "1.0"])


def test_flat_positions_never_mean_one_for_each_prompt(random_model):
    model = random_model()
    with pytest.raises(ml.MixlensError, match="as many entries as there are prompts"):
        ml.loss(model, TOKENS, positions=[4, 5, 6])
    shared = ml.loss(model, TOKENS, positions=[4, 5])
    assert shared["loss"] == ml.loss(model, TOKENS, positions="4:6")["loss"]
    for repeated in ([4, 4, 6], torch.tensor([4, 4, 6])):
        with pytest.raises(ml.MixlensError, match=r"write \[\[4\], \[4\]"):
            ml.loss(model, TOKENS, positions=repeated)
        with pytest.raises(ml.MixlensError, match="repeats an index"):
            ml.Knockout("0.1", ablation="zero", at=repeated).apply(model)(TOKENS)


def test_custom_pattern_sees_whole_prompts(random_model):
    model, prompts, seen = random_model(), [[1, 2, 3, 4, 5], [6, 5, 4, 3]], []

    def previous(tokens):
        seen.extend(tokens.tolist())
        return torch.ones(tokens.shape[1] - 1).diag(-1)

    own = ml.pattern_scores(model, prompts, patterns={"own": previous}, positions=":3")
    built_in = ml.pattern_scores(model, prompts, patterns="previous_token", positions=":3")
    assert sorted(seen) == prompts
    assert (own["score"].values == built_in["score"].values).all()


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (lambda tokens: tokens > 0, "the shape"),
        (lambda tokens: tokens[:, 99], "it failed"),
        (lambda tokens: torch.full((1, 8, 8), 0.5), "other values"),
    ],
)
def test_bad_pattern_is_named(random_model, pattern, message):
    with pytest.raises(ml.MixlensError, match=f"pattern 'own' must map .*{message}"):
        ml.pattern_scores(random_model(), TOKENS, patterns={"own": pattern})


@pytest.mark.parametrize(("metric", "chance"), [("logit_diff", 0), ("prob_diff", 2 / 7)])
def test_chance_of_sets(metric, chance):
    scored = scoring(metric, as_batch(TOKENS), ":", [([0, 1, 2], 3)])
    zeros = torch.zeros(TOKENS.numel(), 7)
    values = scored.for_chunk(Chunk.whole(TOKENS), zeros)(zeros)
    assert values.tolist() == pytest.approx([chance] * len(zeros))
