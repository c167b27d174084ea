import pytest
import torch

import mixlens as ml
from mixlens.models.forward.stock import is_stock
from mixlens.models.planted import induction_model, retrieval_model, unigram_model

BUILDERS = [induction_model, unigram_model]


def kl(p, q):
    p, q = p.log_softmax(-1), q.log_softmax(-1)
    return (p.exp() * (p - q)).sum(-1)


@pytest.mark.parametrize("redundant", [False, True])
@pytest.mark.parametrize(
    ("build", "k", "length", "context", "bound"),
    [
        (induction_model, 2, 64, 8, 0.01),
        (induction_model, 4, 96, 8, 0.01),
        (induction_model, 10, 300, 8, 0.01),
        (unigram_model, 4, 96, 0, 1e-4),
        (unigram_model, 10, 300, 0, 1e-4),
    ],
)
def test_plain_transformer_lens_runs_the_mechanism(build, k, length, context, bound, redundant):
    model = build(k, length=length, inert=1, redundant=redundant)
    task = ml.MarkovMixture(8, k, length=length)
    tokens = task.sample_ood(4000 // length).tokens
    with torch.no_grad():
        distance = kl(task.mechanisms()[model.planted.mechanism](tokens), model(tokens))
    assert distance[:, context : context + 16].mean() < bound
    assert distance[:, context:].mean() < bound
    assert is_stock(model)


def test_the_first_head_attends_to_the_previous_token_at_every_position():
    model = induction_model(length=600)
    _, cache = model.run_with_cache(torch.zeros(1, 600, dtype=torch.long))
    assert cache["pattern", 0][0, 0].diagonal(-1).min() > 1 - 1e-6


@pytest.mark.parametrize("ablation", ["mean", "zero"])
@pytest.mark.parametrize("redundant", [False, True])
@pytest.mark.parametrize("build", BUILDERS)
def test_parts_are_as_stated(build, redundant, ablation):
    model = build(length=48, inert=2, redundant=redundant)
    planted, batch = model.planted, ml.MarkovMixture(64, length=48).sample(64)
    copies = planted.redundant.split()
    needed = [part for part in planted.circuits[0].split() if part not in copies]
    needed += [planted.redundant] * redundant
    spare = [planted.inert, *(f"{planted.inert} {head}" for head in copies)]
    effect = ml.ablate(model, batch, needed + spare, ablation=ablation, metric="kl")["effect"]
    assert effect.sel(part=needed).min() > 0.03
    assert effect.sel(part=spare).max() < 1e-6
    named = {*planted.inert.split(), *" ".join(planted.circuits).split()}
    assert len(named) == 2 * (model.cfg.n_heads + 1)


def test_building_leaves_the_random_state_alone():
    state = torch.get_rng_state()
    first, second, other = (induction_model(inert=1, seed=seed) for seed in (0, 0, 1))
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(first.W_Q, second.W_Q)
    assert not torch.equal(first.W_Q, other.W_Q)


@pytest.mark.parametrize("options", [{"n_states": 1}, {"inert": -1}, {"length": 10**6}])
def test_bad_sizes_are_refused(options):
    with pytest.raises(ml.MixlensError):
        induction_model(**options)


@pytest.mark.parametrize(("n_chains", "seed"), [(1, 0), (2, 0), (4, 1), (8, 2)])
def test_the_retrieval_model_is_close_to_blba_in_long_contexts(n_chains, seed):
    task = ml.MarkovMixture(n_chains, seed=seed)
    model, tokens = retrieval_model(task), task.sample(64).tokens
    with torch.no_grad():
        logits = model(tokens)
    assert kl(task.bayes(tokens), logits)[:, 48:].mean() < 0.001
    assert kl(task.mechanisms()["BICL"](tokens), logits)[:, 48:].mean() > 0.02


def test_retrieval_pools_evenly_and_needs_just_the_stated_parts():
    task = ml.MarkovMixture(4, length=48)
    model, batch = retrieval_model(task), task.sample(32)
    pattern = model.run_with_cache(batch.tokens[:1])[1]["pattern", 1][0, 0]
    torch.testing.assert_close(pattern, torch.ones(48, 48).tril() / torch.arange(1, 49)[:, None])
    needed, inert = model.planted.circuits[0].split(), model.planted.inert
    assert (needed, inert) == (["0.0", "mlp0", "1.0", "mlp1"], "0.1 1.1")
    effect = ml.ablate(model, batch, [*needed, inert], ablation="mean", metric="kl")["effect"]
    assert effect.sel(part=needed).min() > 0.03
    assert effect.sel(part=inert) < 1e-6


def test_retrieval_takes_zeros_and_an_unused_chain_but_no_other_tokens():
    cycle = torch.eye(3).roll(1, 1)
    matrices = torch.stack([cycle, cycle.T, torch.full((3, 3), 1 / 3)])
    task = ml.MarkovMixture.from_matrices(matrices, [0.5, 0.5, 0], length=16)
    batch = task.sample(8)
    assert torch.equal(retrieval_model(task)(batch.tokens).argmax(-1)[:, 1:], batch.targets[:, 1:])
    for other in (ml.MarkovMixture(bos=4), ml.MarkovMixture(transition_tokens=True)):
        with pytest.raises(ml.MixlensError, match="tokens are its states"):
            retrieval_model(other)
