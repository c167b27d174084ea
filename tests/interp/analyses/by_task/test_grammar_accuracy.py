import numpy as np
import pytest
import torch
import xarray as xr

import mixlens as ml
from mixlens.claims.bayes import accuracy_findings
from mixlens.interp.analyses.grammar import accuracy_table, grammar_accuracy, select_runs
from mixlens.interp.results import with_provenance
from mixlens.tasks.dyck.mixture import DyckMixture

TASK = DyckMixture(max_brackets=16)
NAN = np.nan


def closing(*, order, ends=True):
    """Closes the open types in a fixed order, whatever the nesting."""

    def predict(tokens):
        logits = torch.zeros(*tokens.shape, 9)
        logits[..., 1] = 0.5 if ends else -1
        for rank, opener in enumerate(order):
            depth = ((tokens == opener).int() - (tokens == opener + 1).int()).cumsum(dim=1)
            logits[..., opener + 1] = (depth > 0) * (3 - rank)
        return logits

    return predict


def test_accuracy_counts_the_completions_that_obey():
    result = grammar_accuracy(closing(order=[3, 5, 7]), TASK, baselines=False)
    lucky = np.mean([text.startswith("{[(") for text in TASK.to_text(TASK.prompts(ood=True))])
    assert lucky > 0
    assert result["accuracy"].sel(language=["not nested", "nested"]).values.tolist() == [1, lucky]
    endless = grammar_accuracy(closing(order=[3, 5, 7], ends=False), TASK, baselines=False)
    assert (endless["accuracy"] == 0).all()


@pytest.mark.parametrize("bayes_tokens", [None, 5])
def test_only_the_vote_composes_under_uninformative_noise(bayes_tokens):
    generalist = TASK.mechanisms()["generalist"]
    result = grammar_accuracy(generalist, TASK, bayes_tokens=bayes_tokens, n_sequences=16)
    assert (result["accuracy"] == 1).all()
    found = result["bayes_accuracy"].sel(bayes_noise="uninformative", language="nested")
    assert found.to_series().to_dict() == {"posterior": 0, "tempered": 0, "vote": 1}


def measured(validation, nested, bayes=0.0):
    """A sweep's result from `[seed, step]` arrays."""
    dims = "seed", "step"
    accuracy = (*dims, "language"), np.stack([validation, nested], axis=-1)
    coords = {"seed": range(len(nested)), "step": [0, 10, 20], "language": ["training", "nested"]}
    facts = {"chance": 0.0, "compositionality": 1.0, "n_components": 3, "types_per_component": 2}
    result = xr.Dataset({"accuracy": accuracy, "validation": (dims, validation)}, coords)
    result = result.assign({k: xr.full_like(result["validation"], v) for k, v in facts.items()})
    kinds = {"bayes_noise": ["uninformative"], "weighting": ["posterior", "tempered", "vote"]}
    result["bayes_accuracy"] = xr.full_like(result["accuracy"], bayes).expand_dims(kinds)
    return with_provenance(result.assign(training_noise="none"), axes=["seed"])


RUNS = measured(
    [[0, 1, 1], [0, 1, 0.9], [0, 0.5, 0.8], [0, 0.9, NAN], [NAN] * 3],
    [[0, 0.9, 0.2], [0, 0.4, 0.6], [0, 1.0, 1.0], [0, 0.6, NAN], [NAN] * 3],
)


@pytest.mark.parametrize(
    ("rule", "steps", "words"),
    [
        ("id", [20, 10, 20, 10, NAN], "ID validation"),
        ("ood", [10, 20, 20, 10, NAN], "leaks"),
        ("last", [20, 20, 20, 10, NAN], "the last"),
    ],
)
def test_selection_follows_and_states_its_rule(rule, steps, words):
    selected = select_runs(RUNS, rule=rule)
    np.testing.assert_array_equal(selected["selected_step"], steps)
    assert selected["kept"].values.tolist() == [True, True, False, True, False]
    assert words in selected["rule"].item()
    assert ml.provenance(selected)["selection"] == {"rule": rule, "threshold": 0.8}


def test_the_table_sums_up_the_kept_seeds():
    row = accuracy_table(RUNS).sel(model="transformer", language="nested")
    found = [row[name].item() for name in ("accuracy", "spread", "n_kept", "n_left_out")]
    assert found == pytest.approx([0.4, 0.2, 3, 2])


@pytest.mark.parametrize(
    ("bayes", "beats_bayes", "is_beaten"),
    [
        (0.1, "reproduced", "not reproduced"),
        (0.5, "inconclusive", "inconclusive"),
        (0.9, "not reproduced", "reproduced"),
    ],
)
def test_verdicts_follow_the_interval_over_seeds(bayes, beats_bayes, is_beaten):
    runs = measured([[0, 1, 1]] * 4, [[0, 0, x] for x in (0.4, 0.5, 0.5, 0.6)], bayes)
    findings = accuracy_findings(select_runs(runs))
    verdicts = [finding.verdict for finding in findings if finding.claim.startswith("Figure 5")]
    assert verdicts == [beats_bayes, is_beaten, is_beaten]


def test_bad_input():
    with pytest.raises(ml.MixlensError, match="no grammars"):
        grammar_accuracy(TASK.bayes, ml.CoinMixture())
    with pytest.raises(ml.MixlensError, match="undefined"):
        grammar_accuracy(TASK.bayes, TASK, baselines=False)
    with pytest.raises(ml.MixlensError, match="room for 7"):
        grammar_accuracy(TASK.bayes, TASK, bayes_tokens=9)
    with pytest.raises(ml.MixlensError, match="rule can't be"):
        select_runs(RUNS, rule="best")
