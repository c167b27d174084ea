import numpy as np
import pytest
import torch

import mixlens as ml
from mixlens.interp import circuits
from mixlens.interp.calling import Caller
from mixlens.interp.circuits.ranking import attributions
from mixlens.interp.interventions.prompts import AblationOptions
from tests.both_versions import with_every_hook

TOKENS, OTHERS = torch.randint(7, (2, 9, 6), generator=torch.Generator().manual_seed(0))
ANSWERS = [2, 5]


def difference(logits):
    return (logits[:, -1, 2] - logits[:, -1, 5]).mean().item()


@pytest.mark.parametrize("direction", ["noising", "denoising"])
def test_patching_by_head_and_position_matches_hooks(random_model, direction):
    model = random_model()
    run, donor = (TOKENS, OTHERS) if direction == "noising" else (OTHERS, TOKENS)
    options = {"answers": ANSWERS, "by_position": True, "direction": "both", "batch_size": 4}
    found = circuits.patch(model, TOKENS, OTHERS, **options).sel(direction=direction)
    logits, cache = model.run_with_cache(donor)
    before, expected = difference(model(run)), np.empty((2, 2, 6))
    for layer, head, position in np.ndindex(expected.shape):

        def swap(z, hook, place=np.s_[:, position, head]):
            z[place] = cache[hook.name][place]

        hooks = [(f"blocks.{layer}.attn.hook_z", swap)]
        expected[layer, head, position] = difference(model.run_with_hooks(run, fwd_hooks=hooks))
    np.testing.assert_allclose(found["effect"], expected - before, atol=1e-5)
    share = (expected - before) / (difference(logits) - before)
    np.testing.assert_allclose(found["share"], share, atol=1e-3)


def test_path_patching_matches_split_inputs(random_model):
    model = random_model(n_layers=3)
    found = circuits.path_patch(model, TOKENS, OTHERS, receivers="2.1.k mlp1", answers=ANSWERS)
    split = with_every_hook(model)
    (logits, own), other = split.run_with_cache(TOKENS), split.run_with_cache(OTHERS)[1]
    for layer, head in np.ndindex(2, 2):
        result = f"blocks.{layer}.attn.hook_result"
        shift = (other[result] - own[result])[:, :, head]

        def key(x, hook, shift=shift):
            x[:, :, 1] += shift

        hooks = [
            ("blocks.2.hook_k_input", key),
            ("blocks.1.hook_mlp_in", lambda x, hook, s=shift: x + s),
        ]
        expected = difference(split.run_with_hooks(TOKENS, fwd_hooks=hooks)) - difference(logits)
        assert found["effect"][layer, head].item() == pytest.approx(expected, abs=1e-5)
    assert (found["effect"][2] == 0).all()


@pytest.mark.parametrize("options", [{"answers": ANSWERS}, {"metric": "loss"}], ids=str)
@pytest.mark.parametrize(
    "fields", [{}, {"normalization_type": "RMS"}, {"output_logits_soft_cap": 2.0}], ids=str
)
def test_paths_into_the_logits_match_hooks(random_model, fields, options):
    model, last = random_model(**fields), "blocks.1.hook_resid_post"
    parts = ["embed", "0.1", "1.0 mlp0", "mlp1"]
    found = circuits.path_patch(
        model, TOKENS, OTHERS, parts=parts, direction="both", at="3:", batch_size=4, **options
    )

    def written(tokens):
        cache = model.run_with_cache(tokens)[1]
        heads = [cache["z", i][:, :, 1 - i] @ model.W_O[i, 1 - i] for i in (0, 1)]
        mlps = [cache["mlp_out", i] for i in (0, 1)]
        return torch.stack([cache["resid_pre", 0], heads[0], heads[1] + mlps[0], mlps[1]])

    def score(tokens, shift):
        logits = model.run_with_hooks(tokens, fwd_hooks=[(last, lambda x, hook: x + shift)])
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].mT, TOKENS[:, 1:]).item()
        return difference(logits) if "answers" in options else loss

    for effects, (run, donor) in zip(
        found["effect"], [(TOKENS, OTHERS), (OTHERS, TOKENS)], strict=True
    ):
        shifts = (written(donor) - written(run)) * (torch.arange(6) >= 3)[:, None]
        expected = [score(run, shift) - score(run, 0) for shift in shifts]
        np.testing.assert_allclose(effects, expected, atol=1e-5)
    assert found["counterfactual"].item() == pytest.approx(score(OTHERS, 0), abs=1e-5)


def test_paths_into_the_logits_take_two_passes(random_model, monkeypatch):
    calls, call = [], Caller.differentiable
    monkeypatch.setattr(Caller, "differentiable", lambda *args: calls.append(1) or call(*args))
    circuits.path_patch(random_model(), TOKENS, OTHERS, answers=ANSWERS, direction="both")
    assert len(calls) == 2


def test_patching_the_embedding_everywhere_swaps_the_prompts(random_model):
    prompts, others = (
        [row[: 2 + i % 4].tolist() for i, row in enumerate(x)] for x in (TOKENS, OTHERS)
    )
    at = {"everywhere": slice(None), "last": -1}
    found = circuits.patch(random_model(), prompts, others, parts="embed", direction="both", at=at)
    np.testing.assert_allclose(found["share"].sel(position="everywhere"), 1, atol=1e-4)
    assert (abs(found["share"].sel(position="last") - 1) > 0.01).all()


@pytest.mark.parametrize("kind", ["component", "shuffled"])
def test_path_patching_finds_the_planted_composition(kind):
    model, task = circuits.induction_model(length=32, inert=1), ml.MarkovMixture(8, length=32)
    by_input = [
        circuits.path_patch(model, task, kind, receivers=f"1.0.{letter}", n_sequences=20)["effect"]
        for letter in "qkv"
    ]
    assert np.argwhere(np.abs(by_input) > 1e-4).tolist() == [[1, 0, 0]]


@pytest.mark.parametrize("norm", ["LN", "RMS", "LNPre", None])
def test_direct_attribution_is_complete_and_matches_transformer_lens(random_model, norm):
    model = random_model(normalization_type=norm)
    found = circuits.logit_attribution(model, TOKENS, answers=ANSWERS)
    logits, cache = model.run_with_cache(TOKENS)
    assert found["total"].item() == pytest.approx(difference(logits), abs=1e-5)
    for result in (found, circuits.logit_attribution(model, TOKENS)):
        parts = sum(result[f"{name}attribution"].sum() for name in ("", "mlp_", "embed_", "bias_"))
        assert parts.item() == pytest.approx(result["total"].item(), abs=1e-5)
        assert result["warnings"].item().startswith("a sample of 9 sequences")
        assert "don't sum" not in result["warnings"].item()
    heads = cache.stack_head_results(apply_ln=norm is not None)[:, :, -1]
    gain = model.ln_final.w if norm in ("LN", "RMS") else 1
    expected = (heads * gain @ (model.W_U[:, 2] - model.W_U[:, 5])).mean(dim=1)
    np.testing.assert_allclose(found["attribution"].values.ravel(), expected.detach(), atol=1e-5)


def test_integrated_gradients_sum_to_the_change_and_edges_to_their_parts(random_model):
    model = random_model(act_fn="gelu")
    setup = AblationOptions(ablation="counterfactual", reference=OTHERS, answers=ANSWERS)
    trial = circuits.Trial(model, setup.prompts(TOKENS, None, "kl"))
    parts, edges = (attributions(trial, edges=flag, steps=16) for flag in (False, True))
    assert parts.sum() == pytest.approx((trial.empty.score - trial.intact.score).mean(), abs=2e-3)
    sources = np.array([str(edge.source) for edge in trial.candidates(edges=True)])
    summed = [edges[sources == str(part)].sum() for part in trial.candidates(edges=False)]
    np.testing.assert_allclose(summed, parts, atol=1e-5)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("others", "options", "message"),
    [
        (OTHERS[:, :5], {}, "prompt 0 has 6 tokens and its counterfactual has 5"),
        (OTHERS[:4], {}, "4 counterfactuals for 9 prompts"),
        (OTHERS, {"parts": "mlp0.1"}, "paths leave whole MLPs"),
        (OTHERS + 7, {}, "vocabulary"),
        ("component", {}, "counterfactual prompts"),
        (OTHERS, {"parts": "1.2"}, "2 heads"),
        (OTHERS, {"receivers": "2.0.q"}, "2 layers"),
        (OTHERS, {"direction": "up"}, "noising"),
        (OTHERS, {"at": 6}, "only 6 tokens"),
    ],
)
def test_bad_input_is_named(random_model, others, options, message):
    with pytest.raises(ml.MixlensError, match=message):
        circuits.path_patch(random_model(), TOKENS, others, **options)
