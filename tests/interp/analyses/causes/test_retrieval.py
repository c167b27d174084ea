"""Clamps and swaps find retrieval in the planted model of it, and not in that of induction."""

import pytest
import torch

import mixlens as ml
from mixlens.interp.analyses.task_vectors import A_ROW, B_ROW, DONOR_ROW, _prompts

TASK = ml.MarkovMixture(n_chains=4, n_states=4, length=48)
OPTIONS = {"positions": "50%:", "n_sequences": 30}
RETRIEVAL, INDUCTION = ml.circuits.retrieval_model(TASK), ml.circuits.induction_model(length=48)


def test_uniform_attention_spares_retrieval_and_ends_induction():
    retrieval, induction = (ml.clamp_layers(m, TASK, **OPTIONS) for m in (RETRIEVAL, INDUCTION))
    assert retrieval["kept_low"].sel(layer=1, mechanism="BLBA") > 0.99
    assert retrieval["kept"].sel(mechanism="BICL").isnull().all()
    assert induction["kept_high"].sel(layer=1, mechanism="BICL") < 0.33
    alone = ml.decompose(ml.Clamp("0.*").apply(RETRIEVAL), TASK, controls=False, **OPTIONS)
    assert retrieval["weight_after"].sel(layer=0).values == pytest.approx(alone["weight"].values)
    assert retrieval["kept"].sel(layer=0, mechanism="BLBA") < 0.67


def test_swaps_move_retrieval_to_the_other_chain():
    result = ml.swap_chains(RETRIEVAL, TASK, n_for_vectors=100, **OPTIONS)
    nearest = result["kl"].idxmin("row").values.tolist()
    assert nearest == [A_ROW, B_ROW, A_ROW, B_ROW, A_ROW]
    assert (result["advantage_low"] > 0.01).all()


def test_a_patch_gives_induction_the_donors_own_prediction():
    result = ml.swap_chains(INDUCTION, TASK, n_for_vectors=100, **OPTIONS)
    assert result["advantage_high"].sel(swap="patch", rival=DONOR_ROW) < 0
    assert result["advantage"].sel(swap="steer", rival=A_ROW) < 0


def test_a_patch_equals_plain_hooks_with_a_start_token():
    task = ml.MarkovMixture(n_chains=40, n_states=3, length=10, token_ids=[3, 1, 2], bos=0)
    model, hook = ml.build_model(task), "blocks.0.attn.hook_z"
    prompts, donors, same = _prompts(task, 20, 0)
    assert (prompts.component == same.component).all()
    assert (prompts.component != donors.component).all()
    z = model.run_with_cache(donors.tokens)[1][hook]
    logits = model.run_with_hooks(prompts.tokens, fwd_hooks=[(hook, lambda *_, **__: z)])
    predicted = logits[:, 1:, [3, 1, 2]].log_softmax(dim=-1)
    rows = task.matrices[donors.component[:, None], task.decode(prompts.tokens)]
    kl = (rows * (rows.log() - predicted)).sum(dim=-1)[(prompts.tokens != donors.tokens)[:, 1:]]
    result = ml.swap_chains(model, task, layer=0, n_sequences=20, n_for_vectors=20)
    ours = result["kl"].sel(intervention="patch", row=B_ROW).item()
    assert ours == pytest.approx(torch.mean(kl).item(), rel=1e-4)
    assert "task vectors are mostly noise" in result["warnings"].item()


@pytest.mark.parametrize(
    ("task", "message"),
    [(ml.MarkovMixture(n_chains=1), "several to swap"), (ml.CoinMixture(), "Markov chains")],
)
def test_swaps_need_several_chains(task, message):
    with pytest.raises(ml.MixlensError, match=message):
        ml.swap_chains(RETRIEVAL, task, n_sequences=20)
