"""The error of means and donors, positions that few prompts reach, few prompts, and matched noise."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mixlens as ml
from mixlens.interp.calling import Chunk
from mixlens.interp.groups import Groups, Intervals
from mixlens.interp.inputs.parts import Part
from mixlens.interp.interventions.cutting import Removal
from mixlens.interp.interventions.experiment import Experiment
from mixlens.interp.interventions.prompts import AblationOptions
from mixlens.interp.verdicts import Criterion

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
        fitted = ml.attribute(model, TASK, describe="none", n_sequences=20)
        kept = ml.circuits.faithfulness("0.* mlp0", model, TASK, **small)
        claims = [ml.circuits.Implements("mlp0", "BICL"), ml.circuits.Faithful("0.* mlp0")]
        checked = ml.circuits.check(claims, model, TASK, **small)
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


def measured_with_and_without(monkeypatch, analyse, names):
    """The same values, in intervals that are wider for the error of the means."""
    wide = analyse()
    monkeypatch.setattr(Experiment, "repeats", (False,))
    narrow = analyse()
    for name in names:
        np.testing.assert_allclose(wide[name], narrow[name])
        low, high = (wide[name + end] - narrow[name + end] for end in ("_low", "_high"))
        assert low.max() <= 0 <= high.min()
        assert (high - low).sum() > 0


@pytest.mark.parametrize("ablation", ["mean", "resample"])
@pytest.mark.parametrize(
    ("analyse", "options", "names"),
    [
        (ml.specialization, {"parts": "mlp0", "components": [0, 1]}, ["score", "total"]),
        (ml.causal_profile, {"knockouts": "mlp0", "length": 3}, ["influence"]),
        (ml.attention_span, {"knockouts": "mlp0", "length": 4}, ["rmse_bayes", "influence"]),
    ],
)
def test_analyses_under_knockouts_include_it(model, monkeypatch, analyse, options, names, ablation):
    run = partial(analyse, model, TASK, ablation=ablation, draws=1, n_sequences=20, **options)
    measured_with_and_without(monkeypatch, run, names)


def test_response_curves_include_it(random_model, monkeypatch):
    options = {"length": 4, "biases": [0.2, 0.9], "knockouts": "mlp0", "n_sequences": 20}
    run = partial(ml.response_curve, random_model(d_vocab=5), ml.CoinMixture(), **options)
    measured_with_and_without(monkeypatch, run, ["p_heads", "error", "advantage"])


@pytest.mark.parametrize(
    ("claim", "criterion"),
    [
        (ml.circuits.Independence("mlp1"), "dependence"),
        (ml.circuits.Equivalence("*.* mlp0"), "imbalance of signs"),
    ],
)
def test_dependence_and_signs_include_it(model, monkeypatch, claim, criterion):
    def run():
        result = ml.check(claim, model, TASK, reference=TASK.sample(8, seed=5), n_sequences=200)
        return result.sel(criterion=criterion)

    measured_with_and_without(monkeypatch, run, ["value"])


def test_a_hypothesis_of_ones_own_includes_it_however_it_computes(model):
    @dataclass(frozen=True)
    class Harmful(ml.circuits.Hypothesis):
        def criteria(self, circuit, trial):
            scores = trial.without(circuit).score
            yield Criterion("by operators", trial.mean(scores), above=0)
            yield Criterion("in a loop", trial.mean(np.array([*map(float, scores)])), above=0)

    result = ml.check(Harmful("mlp0"), model, TASK, reference=TASK.sample(8, seed=5))
    for name in ("value", "value_low", "value_high"):
        assert result[name][0].item() == pytest.approx(result[name][1].item())


def test_a_hypothesis_that_measures_other_things_when_run_again_is_refused(model):
    seen = []

    class Fickle(ml.circuits.Hypothesis):
        def criteria(self, circuit, trial):
            seen.append(trial.without(circuit).kl)
            if len(seen) > 1:
                trial.mean(trial.intact.score)
            yield Criterion("KL", trial.mean(seen[-1]), above=0)

    with pytest.raises(ml.MixlensError, match="measured other things"):
        ml.check(Fickle("mlp0"), model, TASK, n_sequences=20)


def test_a_choice_from_a_grid_covers_the_error_of_a_mean():
    """Each prompt's best candidate is the mean of a reference, whose true value is 0."""
    grid, covered = np.linspace(-1, 1, 201), []
    for seed in range(100):
        reference, groups = np.random.default_rng(seed).normal(size=64), Groups(8, seed)
        labels, whole, groups = groups.of(range(64)), reference.mean(), groups.with_shrinking()
        own = np.array([reference[labels == label].mean() for label in labels])
        means = np.full(64, whole), whole + (own - whole) / groups.shrunk_by
        errors = [(grid - each[:, None]) ** 2 for each in means]
        best = Intervals(groups, seed).choice(lambda mean: grid[mean.argmin(axis=1)], errors)
        assert best.high - best.low < 1.5
        covered.append(best.low <= 0 <= best.high)
    assert sum(covered) >= 90


@pytest.mark.slow
def test_specialization_covers_the_score_of_a_large_sample(model):
    def score(n, seed):
        options = {"parts": "mlp0", "components": [0, 1], "n_sequences": n, "seed": seed}
        return ml.specialization(model, TASK, **options).sel(part="mlp0")

    truth, results = score(6000, 99)["score"], [score(300, seed) for seed in range(20)]
    covered = sum((each["score_low"] <= truth) & (truth <= each["score_high"]) for each in results)
    assert covered.min() >= 17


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


def test_copies_of_a_prompt_count_once_in_a_reference(model):
    tokens = TASK.sample(4).tokens
    assert "only 4 of the 8 sequences" in said(ml.knockout(model, tokens.repeat(8, 1)))
    with pytest.raises(ml.MixlensError, match="only 2 differ"):
        ml.knockout(model, tokens[:2].repeat(15, 1))
    assert ml.knockout(model, tokens[:2], reference=TASK)["effect"].notnull().all()


def test_matched_noise_ignores_the_scale(random_model):
    model, small = random_model(d_vocab=4), random_model(d_vocab=4)
    with torch.no_grad():  # the same function, with a z that is 100 times smaller
        attention = small.blocks[0].attn
        attention.W_V[1] /= 100
        attention.b_V[1] /= 100
        attention.W_O[1] *= 100
    run = lambda m, **options: ml.ablate(m, TASK, "0.1", n_sequences=20, **options)  # noqa: E731
    first, second = (run(m, ablation="matched_noise")["effect"].item() for m in (model, small))
    assert first == pytest.approx(second, abs=1e-5)


def test_matched_noise_has_the_references_mean_and_spread(model):
    batch = TASK.sample(2000)
    knocked = ml.Knockout("mlp0", ablation="matched_noise").apply(model, batch)
    noise = knocked.replacements.values(Chunk.whole(batch.tokens))(Part(0).site)
    own = model.run_with_cache(batch.tokens)[1][MLP]
    assert ((noise.mean(dim=0) - own.mean(dim=0)).abs() < 0.12 * own.std(dim=0) + 1e-5).all()
    torch.testing.assert_close(noise.std(dim=0), own.std(dim=0), rtol=0.1, atol=1e-4)


def test_a_response_on_few_prompts_allows_for_rare_ones():
    def jumps_after_tails(tokens):  # P(heads) is ½ after heads, and 0.9 after tails
        logits = torch.zeros(*tokens.shape, 5)
        logits[..., 4] = np.log(9) * (tokens == 3)
        return logits

    options = {"length": 4, "biases": [0.85], "n_sequences": 10}
    task, truth = ml.CoinMixture(max_flips=8), 0.85 * 0.5 + 0.15 * 0.9
    results = [ml.response_curve(jumps_after_tails, task, seed=s, **options) for s in range(20)]
    assert any(each["p_heads"].item() == 0.5 for each in results)
    assert all(
        each["p_heads_low"].item() <= truth <= each["p_heads_high"].item() for each in results
    )


def test_a_slight_knockout_isnt_repeated_and_still_covers_a_small_reference(random_model):
    model, options = random_model(d_vocab=4), {"metric": first_logit, "n_sequences": 200}
    with torch.no_grad():
        model.blocks[1].mlp.W_out.mul_(0.01)
    chosen = AblationOptions(**options).prompts(TASK, None, "loss")
    removals = [Removal([Part(1)]), Removal([Part(0)]), Removal([Part(0)], at=8)]
    experiment = Experiment(model, chosen.options, chosen.reference, removals)
    changes = experiment.effects(chosen.batch, chosen.scoring, removals, experiment.repeats)[1]
    assert (changes[:, 0] != changes[:, 1]).sum(dim=0)[:, 0].tolist() == [0, 14 * 5, 14 * 5]

    truth = ml.ablate(model, TASK, "mlp1", metric=first_logit, n_sequences=3000)["effect"]
    references = (TASK.sample(16, seed=100 + seed) for seed in range(20))
    results = [ml.ablate(model, TASK, "mlp1", reference=each, **options) for each in references]
    assert sum(r["effect_low"] <= truth <= r["effect_high"] for r in results) >= 17


@pytest.mark.parametrize("as_group", [False, True])
def test_a_slight_knockout_of_prompts_that_vary_less_than_the_reference(random_model, as_group):
    model = random_model(d_vocab=4)
    with torch.no_grad():
        model.blocks[1].mlp.W_out.mul_(0.01)
    alike, results = TASK.sample(1, seed=0).tokens.expand(20, -1), []
    for seed in range(1, 13):
        others, options = TASK.sample(60, seed=seed).tokens, {"metric": first_logit, "seed": seed}
        if as_group:
            prompts, groups = torch.cat([alike, others]), [0] * 20 + [1] * 60
            results.append(
                ml.ablate(model, prompts, "mlp1", groups=groups, **options).isel(group=0)
            )
        else:
            results.append(ml.ablate(model, alike, "mlp1", reference=others, **options))
    name = "effect_by_group" if as_group else "effect"
    truth = np.mean([each[name] for each in results])
    assert sum(r[f"{name}_low"] <= truth <= r[f"{name}_high"] for r in results) >= 10
