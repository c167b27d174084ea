"""The error of means and donors, positions that few prompts reach, few prompts, and noise's scale."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mixlens as ml
from mixlens.interp.inputs.parts import Part
from mixlens.interp.interventions.experiment import Experiment
from mixlens.interp.predictors.calling import Chunk
from mixlens.interp.stats.verdicts import Criterion

TASK = ml.MarkovMixture(4, 4, length=10)
MLP = "blocks.0.hook_mlp_out"


@pytest.fixture(scope="module")
def model(random_model):
    return random_model(d_vocab=4)


def first_logit(logits, targets):
    """Linear in the replacement, roughly, so that the error of the means is most of the error."""
    return logits[:, 0]


def said(result):
    return " ".join(map(str, result["warnings"].values.flat))


@pytest.mark.parametrize("ablation", ["mean", "resample", "matched_noise"])
def test_intervals_cover_the_error_of_a_small_reference(model, ablation):
    def effect(n, size, seed):
        options = {"ablation": ablation, "metric": first_logit, "draws": 1, "seed": seed}
        reference = TASK.sample(size, seed=1000 + seed)
        return ml.ablate(model, TASK, "mlp0", reference=reference, n_sequences=n, **options)

    truth = effect(3000, 3000, 99)["effect"].item()
    results = [effect(200, 16, seed) for seed in range(20)]
    assert sum(r["effect_low"].item() <= truth <= r["effect_high"].item() for r in results) >= 17


def test_attribution_faithfulness_and_hypotheses_include_the_means(model, monkeypatch):
    def widths():
        small = {"reference": TASK.sample(8, seed=5), "n_sequences": 300}
        fitted = ml.attribute(model, TASK, n_sequences=20)
        kept = ml.circuits.faithfulness("0.* mlp0", model, TASK, **small)
        claims = [ml.circuits.Implements("mlp0", "BICL"), ml.circuits.Faithful("0.* mlp0")]
        checked = ml.circuits.check(claims, model, TASK, **small)
        assert "leave out" not in said(kept) + said(checked)
        pairs = (fitted, "ood_kl_change"), (kept, "score"), (kept, "kl"), (checked, "value")
        return [
            (r[k].fillna(0).values, (r[f"{k}_high"] - r[f"{k}_low"]).clip(max=9).sum())
            for r, k in pairs
        ]

    included = widths()
    monkeypatch.setattr(Experiment, "repeats", (False,))
    for (value, wide), (same, narrow) in zip(included, widths(), strict=True):
        np.testing.assert_allclose(value, same)
        assert wide > narrow


def test_what_holds_the_means_fixed_says_so(model):
    @dataclass(frozen=True)
    class Looped(ml.circuits.Hypothesis):
        def criteria(self, circuit, trial):
            yield Criterion("kl", trial.mean(np.array(trial.without(circuit).kl)), above=0)

    mean = {"ablation": "mean", "n_sequences": 20}
    for result in (
        ml.circuits.check(Looped("0.0"), model, TASK, **mean),
        ml.circuits.check(ml.circuits.Specializes("0.0", 0, n_sequences=20), model, TASK, **mean),
        ml.specialization(model, TASK, parts="0.0", components=[0, 1], **mean),
        ml.causal_profile(model, TASK, knockouts="0.0", **mean),
        ml.attention_span(model, TASK, length=6, knockouts="0.0", n_distances=0, **mean),
    ):
        assert said(result).count("leave out") == result["warnings"].size


def test_the_longest_prompt_is_not_its_own_mean(model):
    generator = torch.Generator().manual_seed(0)
    prompts = [torch.randint(4, (length,), generator=generator) for length in range(3, 23)]
    options = {"ablation": "mean", "positions": -1, "metric": "kl"}
    result = ml.ablate(model, [each.tolist() for each in prompts], "mlp0", **options)
    outputs = [model.run_with_cache(each[None])[1][MLP][0] for each in prompts]
    means = []
    for place in range(22):
        reaching = [each[place] for each in outputs if len(each) > place]
        borrowed = [each[min(place, len(each) - 1)] for each in outputs[-16:]]
        means.append(torch.stack(max(reaching, borrowed, key=len)).mean(dim=0))
    before = model(prompts[-1][None])[0, -1].log_softmax(-1)
    with model.hooks([(MLP, lambda _, hook: torch.stack(means)[None])]):
        after = model(prompts[-1][None])[0, -1].log_softmax(-1)
    expected = F.kl_div(after, before, log_target=True, reduction="sum").item()
    assert expected > 1e-4
    assert result["effect_by_prompt"][0, -1].item() == pytest.approx(expected, abs=1e-5)
    assert "late positions, from 7 on" in said(result)


@pytest.mark.parametrize("n", [3, 5, 10, 20])
def test_few_prompts_are_warned_of_once(model, n):
    for result in (
        ml.knockout(model, TASK.sample(n), ablation="zero"),
        ml.loss(model, TASK.sample(n).tokens),
        ml.decompose(model, TASK, n_sequences=n),
    ):
        assert said(result).count(f"{n} sequences is too few") == (n < 20)


def test_noise_off_the_scale_is_warned_of_and_matched_noise_ignores_the_scale(random_model):
    model, small = random_model(d_vocab=4), random_model(d_vocab=4)
    with torch.no_grad():  # the same function, with a z that is 100 times smaller
        attention = small.blocks[0].attn
        attention.W_V[1] /= 100
        attention.b_V[1] /= 100
        attention.W_O[1] *= 100
    run = lambda m, **options: ml.ablate(m, TASK, "0.1", n_sequences=20, **options)  # noqa: E731
    assert said(run(model)) == ""
    assert "outputs of 0.1," in said(run(small))
    with pytest.warns(ml.MixlensWarning, match="matched_noise"):
        ml.Knockout("0.1").apply(small)
    first, second = (run(m, ablation="matched_noise")["effect"].item() for m in (model, small))
    assert first == pytest.approx(second, abs=1e-5)


def test_matched_noise_has_the_references_mean_and_spread(model):
    batch = TASK.sample(2000)
    knocked = ml.Knockout("mlp0", ablation="matched_noise").apply(model, batch)
    noise = knocked.replacements.values(Chunk.whole(batch.tokens))(Part(0).site)
    own = model.run_with_cache(batch.tokens)[1][MLP]
    assert ((noise.mean(dim=0) - own.mean(dim=0)).abs() < 0.12 * own.std(dim=0) + 1e-5).all()
    torch.testing.assert_close(noise.std(dim=0), own.std(dim=0), rtol=0.1, atol=1e-4)
