"""Clamps find retrieval in the planted model of it, and not in that of induction."""

import pytest

import mixlens as ml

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
