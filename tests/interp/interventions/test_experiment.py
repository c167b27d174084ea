"""Every way into the ablation experiment gives the same numbers on the same data."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mixlens as ml
from mixlens.models.lens import empty_model
from mixlens.tasks.capabilities import counterfactuals

TASK = ml.MarkovMixture(n_states=4, length=12)
REST = "0.* 1.* mlp1"


@pytest.fixture(scope="module")
def model(random_model):
    return random_model(d_vocab=4)


def loss(predictor, batch):
    return F.cross_entropy(predictor(batch.tokens).flatten(0, 1), batch.targets.flatten()).item()


def ablated_loss(model, data, **options):
    result = ml.ablate(model, data, "mlp0", draws=1, **options)
    return (result["baseline"] + result["effect"]).item()


@pytest.mark.parametrize("ablation", ["noise", "zero", "mean", "resample", "counterfactual"])
def test_knockouts_circuits_and_ablate_agree_on_a_batch(model, ablation):
    batch, options = TASK.sample(30), {"ablation": ablation, "seed": 3}
    reference = counterfactuals(TASK, batch, seed=3) if ablation == "counterfactual" else batch
    knocked = ml.Knockout("mlp0", **options).apply(model, reference)
    circuit = ml.Circuit(REST, model=model).apply(model, batch, **options)
    expected = ablated_loss(model, batch, **options)
    assert abs(expected - loss(model, batch)) > 1e-4
    assert [loss(knocked, batch), loss(circuit, batch)] == pytest.approx([expected] * 2, abs=1e-6)


def test_a_task_stands_for_its_counterfactuals(model):
    batch, paired = TASK.sample(300, seed=0), {"ablation": "counterfactual"}
    name = "blocks.0.hook_mlp_out"
    other = model.run_with_cache(counterfactuals(TASK, batch).tokens)[1][name]
    with model.hooks([(name, lambda _, hook: other)]):
        expected = loss(model, batch)
    circuit = ml.Circuit(REST, model=model)
    losses = [
        loss(ml.Knockout("mlp0", **paired).apply(model, TASK), batch),
        loss(circuit.apply(model, TASK, **paired), batch),
        loss(circuit.apply(model, reference=TASK, **paired), batch),
        ablated_loss(model, TASK, **paired),
        ablated_loss(model, TASK, reference=TASK, **paired),
    ]
    assert losses == pytest.approx([expected] * 5, abs=1e-6)


def test_counterfactuals_made_for_other_prompts_are_refused(model):
    knocked = ml.Knockout("mlp0", ablation="counterfactual").apply(model, TASK)
    with pytest.raises(ml.MixlensError, match="made for other prompts"):
        knocked(TASK.sample(300, seed=1).tokens)


@pytest.mark.parametrize("ablation", ["resample", "counterfactual"])
def test_donors_of_a_noisy_model_do_not_depend_on_batching(model, ablation):
    noisy, batch = ml.Knockout("0.0", ablation="noise").apply(model), TASK.sample(12)
    whole, pieces = (ablated_loss(noisy, batch, ablation=ablation, batch_size=n) for n in (12, 5))
    assert whole == pytest.approx(pieces, abs=1e-6)


def test_specializes_decodes_only_as_far_as_means_reach():
    task = ml.DyckMixture(close=0.7, max_brackets=128)
    sizes = {"n_layers": 1, "n_heads": 1, "d_head": 2, "d_model": 4, "attn_only": True}
    never_closes = empty_model(sizes | {"d_vocab": task.d_vocab, "n_ctx": task.length})
    with torch.no_grad():
        for parameter in never_closes.parameters():
            parameter.zero_()
        never_closes.b_U[3] = 10
    scores = ml.specialization(never_closes, task, ablation="mean", n_sequences=20)["score"]
    claim = ml.circuits.Specializes("0.0", 0, n_sequences=20)
    result = ml.circuits.check(claim, never_closes, task, n_sequences=20)
    assert (scores == 0).all()
    assert result["verdict"] == "inconclusive"
    assert np.isnan(result["effect"])


def no_model(tokens):
    raise AssertionError("the model was called")


@pytest.mark.parametrize(
    ("claim", "options", "message"),
    [
        (ml.circuits.Specializes("0.0", 0), {"ablation": "counterfactual"}, "use mean"),
        (ml.circuits.Implements("0.0", "magic"), {}, "magic"),
        (ml.circuits.Equivalence("0.0"), {"metric": "kl"}, "own score"),
    ],
)
def test_a_hypothesis_is_refused_before_a_model_is_needed(claim, options, message):
    with pytest.raises(ml.MixlensError, match=message):
        ml.circuits.check(claim, no_model, TASK, n_sequences=16, **options)


@pytest.mark.parametrize("analysis", [ml.ablate, ml.specialization, ml.circuits.patch])
def test_misspelt_parts_are_refused_before_a_model_is_needed(analysis):
    with pytest.raises(ml.MixlensError, match="'haeds' doesn't name a part"):
        analysis(no_model, TASK, parts=["0.1", "haeds"])
