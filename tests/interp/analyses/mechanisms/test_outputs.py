"""Tasks that train only some positions, and tasks whose Bayes is undefined out of distribution."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import mixlens as ml
from mixlens.catalogue.analyses import ANALYSES
from mixlens.claims.markov import prediction_findings
from mixlens.report.explorer import explorer_data

MARKOV = ml.MarkovMixture(16, 4, length=16)
FEW = {"n_sequences": 40}


class LastOnly:
    """A Markov mixture with a target at the last position alone."""

    d_vocab, d_vocab_out, length = MARKOV.d_vocab, MARKOV.d_vocab_out, MARKOV.length
    scored_tokens, bayes = MARKOV.scored_tokens, staticmethod(MARKOV.bayes)
    mechanisms = staticmethod(MARKOV.mechanisms)

    def sample(self, n, *, seed=0):
        return self._masked(MARKOV.sample(n, seed=seed))

    def sample_ood(self, n, *, seed=0):
        return self._masked(MARKOV.sample_ood(n, seed=seed))

    def _masked(self, batch):
        targets = batch.targets.clone()
        targets[:, :-1] = -100
        return replace(batch, targets=targets, task=self)


def right_at_the_query(tokens):
    logits = MARKOV.mechanisms()["UICL"](tokens).clone()
    logits[:, -1] = MARKOV.mechanisms()["BICL"](tokens)[:, -1]
    return logits


def test_only_positions_with_a_target_count():
    result = ml.decompose(right_at_the_query, LastOnly(), space="both", **FEW)
    assert (result["weight"].sel(mechanism="BICL") > 0.99).all()
    asked = ml.decompose(right_at_the_query, LastOnly(), positions=":8", **FEW)
    assert asked["weight"].sel(mechanism="UICL") > 0.99


@pytest.mark.parametrize(
    ("analysis", "variable"),
    [
        (partial(ml.attribute, describe="none"), "weight_change"),
        (partial(ml.attribute, describe="none"), "ood_kl_change"),
        (ml.residuals, "residual"),
        (ml.kl_by_context, "kl"),
        (ml.decompose_by_context, "weight"),
    ],
)
def test_other_analyses_count_the_same_positions(analysis, variable):
    model = ml.circuits.induction_model(length=16)
    masked, named = analysis(model, LastOnly(), **FEW), analysis(model, MARKOV, positions=-1, **FEW)
    np.testing.assert_allclose(masked[variable], named[variable], atol=1e-6)


def test_implements_counts_the_same_positions():
    model, claim = (
        ml.circuits.induction_model(length=16),
        ml.circuits.Implements("0.0 1.0 mlp1", "BICL"),
    )
    masked = ml.check(claim, model, LastOnly(), **FEW)
    named = ml.check(claim, model, MARKOV, positions=-1, **FEW)
    np.testing.assert_allclose(masked["value"], named["value"], atol=1e-6)


class Die:
    def __init__(self, *probabilities):
        self.p = torch.tensor(probabilities, dtype=torch.float64)

    def sample(self, n, length, rng):
        return rng.choice(3, (n, length), p=self.p.numpy())

    def log_probs(self, tokens):
        return self.p.log().expand(len(tokens), tokens.shape[1] + 1, 3)


# Each die lacks a face, so neither can give a sequence of all three.
DICE = ml.Mixture({"a": Die(0.5, 0.5, 0), "b": Die(0, 0.25, 0.75)}, d_vocab=3, length=8)


@pytest.mark.parametrize("reverse", [False, True])
def test_undefined_bayes_leaves_the_weights(reverse):
    result = ml.decompose(DICE.bayes, DICE, space="both", reverse=reverse, **FEW)
    assert (result["weight"].sel(mechanism="bayes") > 0.999).all()
    for name in ("ood_kl", "predicted_ood_kl", "ood_kl_low"):
        assert result[name].isnull().all()
    np.testing.assert_allclose(result["mechanism_ood_kl"], [np.nan, 0], atol=1e-6)
    for reason in ("mechanism bayes is undefined", "likelihood zero", "predictor is undefined"):
        assert reason in result["warnings"][0].item()


def test_a_mechanism_that_fails_in_distribution_is_still_an_error():
    with pytest.raises(ml.MixlensError, match="mechanism dice"):
        ml.decompose(MARKOV.bayes, MARKOV, mechanisms={"dice": DICE.bayes}, **FEW)


def test_analyses_figures_and_the_report_survive_undefined_bayes(tmp_path):
    shape = {"n_layers": 1, "d_model": 8, "n_heads": 1}
    run = ml.train(DICE, tmp_path / "run", steps=1, model=shape)
    fit, context = (f(run, DICE, **FEW) for f in (ml.decompose, ml.kl_by_context))
    assert fit["ood_kl"].notnull().all()
    assert "undefined" in context["warnings"].sel(data="ood")[0].item()
    assert context["mechanism_kl"].sel(data="ood", mechanism="bayes").isnull().all()
    others = {
        partial(ml.attribute, statistics=["token"]): "ood_kl_change",
        ml.residuals: "residual",
    }
    for analysis, name in (others | {ml.decompose_by_context: "weight"}).items():
        assert analysis(run.load(), DICE, **FEW)[name].notnull().all()
    assert [finding.verdict for finding in prediction_findings(fit)] == ["untestable here"]
    for _, figure in [
        *ANALYSES["decomposition"].figures(fit),
        *ANALYSES["context"].figures(context),
    ]:
        figure.draw_without_rendering()

    (record,) = explorer_data({"decomposition": fit, "context": context})["runs"]
    assert record["predicted_ood_kl"] == [[None, None]]
