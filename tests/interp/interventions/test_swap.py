"""`Swap` equals plain hooks, on our models and on others'."""

import pickle

import pytest
import torch

import mixlens as ml
from tests.own_models import GPT
from tests.tiny_families import tiny_model

TASK = ml.MarkovMixture(n_chains=3, length=10)
PROMPTS, DONORS = (TASK.sample(5, seed=seed).tokens for seed in (0, 1))
HOOKS = {
    "embed": "blocks.0.hook_resid_pre",
    "0.*": "blocks.0.hook_attn_out",
    "mlp0": "blocks.1.hook_resid_pre",
    "mlp1": "blocks.1.hook_resid_post",
}


def vectors(d_model):
    return torch.randn(d_model, 3, generator=torch.Generator().manual_seed(0))


def swapped(x, theirs, at):
    spanning = vectors(x.shape[-1])
    x = x.clone()
    x[:, at] += (theirs[:, at] - x[:, at]) @ spanning @ spanning.pinverse()
    return x


@pytest.mark.parametrize("after", HOOKS)
@pytest.mark.parametrize("at", [None, slice(-3, None)])
def test_a_swap_equals_plain_hooks(after, at):
    model, donors = ml.build_model(TASK), DONORS if at is None else DONORS[:, :7]
    own, theirs = (model.run_with_cache(tokens)[1] for tokens in (PROMPTS, donors))
    # Between the heads and the MLP, the stream is the heads' output plus what came before.
    before = [cache[HOOKS["embed"]] if after == "0.*" else 0 for cache in (own, theirs)]

    def swap(x, hook):
        return (
            swapped(x + before[0], theirs[HOOKS[after]] + before[1], at or slice(None)) - before[0]
        )

    hooks = [(HOOKS[after], swap)]
    ours = ml.Swap(after, vectors(32), donors, at=at).apply(model)(PROMPTS)
    assert torch.allclose(ours, model.run_with_hooks(PROMPTS, fwd_hooks=hooks), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "own"])
def test_other_models_are_swapped_and_searched_as_they_are(family):
    module = (GPT() if family == "own" else tiny_model(family)).eval()
    model = ml.wrap(module) if family == "own" else module
    block, seen = (module.blocks if family == "own" else module.transformer.h)[1], []

    def logits(tokens, change):
        with block.register_forward_pre_hook(lambda _, args: (change(args[0]), *args[1:])):
            output = module(tokens)
        return getattr(output, "logits", output)

    logits(DONORS, lambda x: seen.append(x) or x)
    expected = logits(PROMPTS, lambda x: swapped(x, seen[0], [4]))
    swap = ml.Swap("mlp0", vectors(seen[0].shape[-1]), DONORS, at=4)
    assert torch.allclose(swap.apply(model)(PROMPTS), expected, atol=1e-4)
    options = {"variable": "answer", "after": ["mlp0", "1.*"], "rank": 4, "n_sequences": 30}
    first, later = (ml.interchange(model, TASK, steps=steps, **options) for steps in (1, 15))
    assert (later["score"] > first["score"]).all()
    assert all(weight.grad is None for weight in module.parameters())


@pytest.mark.filterwarnings("ignore:a sample of 5")
def test_rows_keep_their_donors_in_any_chunks():
    model, lengths = ml.build_model(TASK), [4, 9, 6, 10, 5]
    rows, donors = (
        [r[:n].tolist() for r, n in zip(x, lengths, strict=True)] for x in (PROMPTS, DONORS)
    )
    everything = ml.Swap("embed", torch.eye(32), donors).apply(model)
    labels = {"positions": -1, "labels": [0, 1, 2, 3, 0]}
    assert ml.loss(everything, rows, **labels)["loss"].item() == pytest.approx(
        ml.loss(model, donors, **labels)["loss"].item(), abs=1e-5
    )
    one_for_all = ml.Swap("mlp1", torch.eye(32), DONORS[:1], at=-1).apply(model)(PROMPTS)
    assert torch.allclose(one_for_all[:, -1], model(DONORS[:1])[:, -1], atol=1e-5)


def test_padded_donors_end_at_their_own_last_token():
    model, padded = ml.build_model(TASK), torch.nn.functional.pad(DONORS[:, :4], (0, 3), value=99)
    swapped = ml.Swap("mlp1", torch.eye(32), padded, at=-1, pad_token=99).apply(model)
    assert torch.allclose(swapped(PROMPTS)[:, -1], model(DONORS)[:, 3], atol=1e-5)


def test_a_swap_is_a_value():
    first, same, other = (ml.Swap("1.*", vectors(32), x) for x in (DONORS, DONORS.numpy(), PROMPTS))
    assert first == same == pickle.loads(pickle.dumps(first)) != other
    assert first == ml.Swap("1.*", vectors(32), TASK.sample(5, seed=1))
    assert len({first, same, other}) == len({repr(first), repr(same), repr(other)}) == 2


@pytest.mark.parametrize(
    ("donors", "message"),
    [
        (DONORS[:2], "more prompts than the 2 donors"),
        (DONORS[:, :4], "equally many"),
        (TASK, "sample"),
    ],
)
def test_donors_must_match_their_prompts(donors, message):
    with pytest.raises(ml.MixlensError, match=message):
        ml.Swap("1.*", vectors(32), donors).apply(ml.build_model(TASK))(PROMPTS)


def test_no_edge_is_cut_across_a_swap():
    model = ml.Swap("mlp0", vectors(32), DONORS).apply(ml.build_model(TASK))
    with pytest.raises(ml.MixlensError, match="project"):
        ml.Circuit("0.0->1.0.k 1.0->logits").apply(model, ablation="zero")(PROMPTS)
