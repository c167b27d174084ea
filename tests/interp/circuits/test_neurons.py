import numpy as np
import pytest
import torch

import mixlens as ml
from mixlens.interp import circuits
from mixlens.interp.circuits.ranking import attributions
from mixlens.interp.interventions.prompts import AblationOptions
from mixlens.models import lens

TOKENS, OTHERS = torch.randint(7, (2, 24, 6), generator=torch.Generator().manual_seed(0))
POST = "blocks.0.mlp.hook_post"


def difference(logits):
    return (logits[:, -1, 2] - logits[:, -1, 5]).mean().item()


def with_neurons(model, values, where):
    hook = POST, lambda post, hook: torch.where(where, values, post)
    return model.run_with_hooks(TOKENS, fwd_hooks=[hook])


@pytest.fixture(scope="module")
def model(random_model):
    return random_model(d_mlp=8, act_fn="gelu")


def test_patching_neurons_matches_hooks(model):
    found = circuits.patch(model, TOKENS, OTHERS, parts="neurons", answers=[2, 5])
    other = model.run_with_cache(OTHERS)[1][POST]
    patched = [difference(with_neurons(model, other, torch.arange(8) == n)) for n in range(8)]
    effects = found["effect"].sel(part=[f"mlp0.{n}" for n in range(8)])
    np.testing.assert_allclose(effects, np.array(patched) - difference(model(TOKENS)), atol=1e-5)


@pytest.mark.parametrize("at", ["", "@4:6"])
def test_a_circuit_keeps_only_the_neurons_that_it_names(model, at):
    circuit = ml.Circuit(f"0.* 1.* mlp1 mlp0.1{at} mlp0.4:6{at}", model=model)
    kept = torch.isin(torch.arange(8), torch.tensor([1, 4, 5]))
    kept = kept & (torch.arange(6) >= (4 if at else 0))[:, None]
    expected = with_neurons(model, model.run_with_cache(TOKENS)[1][POST].mean(dim=0), ~kept)
    torch.testing.assert_close(circuit.apply(model, TOKENS)(TOKENS), expected, atol=1e-4, rtol=0)
    for same in (circuit, circuit.as_edges(model)):
        found = circuits.faithfulness(same, model, TOKENS, answers=[2, 5])
        assert found["score"].item() == pytest.approx(difference(expected), abs=1e-5)


def test_neurons_are_members_of_their_mlp(model):
    assert ml.Circuit("mlp0.1:3") == ml.Circuit("mlp0.2 mlp0.1")
    assert ml.Circuit("mlp0.1") | "mlp0" == ml.Circuit("mlp0")
    assert ml.Circuit("mlp0.1 mlp1.2") & "mlp0" == ml.Circuit("mlp0.1")
    assert ml.Circuit("mlp0.1") < "mlp0"
    assert str(ml.Circuit("mlp0.*", model=model) - "mlp0.1:7") == "mlp0.0 mlp0.7"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: ml.Circuit("mlp0") - "mlp0.1", "which neurons remain"),
        (lambda _: ml.Circuit("mlp0.1->logits"), "edges leave whole MLPs"),
        (lambda _: ml.Circuit("mlp0.3:3"), "stops before"),
        (lambda m: ml.Circuit("mlp0.8").apply(m, TOKENS), "8 neurons"),
        (lambda m: ml.Circuit("mlp0.1 mlp0->logits").apply(m, TOKENS), "its neurons or its edges"),
        (lambda m: circuits.discover(m, TOKENS, edges=True, neurons=True), "not both"),
    ],
)
def test_what_neurons_cannot_do_is_named(model, call, message):
    with pytest.raises(ml.MixlensError, match=message):
        call(model)


def test_the_attributions_of_neurons_sum_to_that_of_their_mlp(model):
    setup = AblationOptions(ablation="counterfactual", reference=OTHERS, answers=[2, 5])
    trial = circuits.Trial(model, setup.prompts(TOKENS, None, "kl"))
    for on_inputs in (False, True):
        options = {"edges": False, "steps": 2, "on_inputs": on_inputs}
        mlp0 = attributions(trial, **options)[2]
        assert attributions(trial, neurons=[0], **options)[-8:].sum() == pytest.approx(
            mlp0, abs=1e-5
        )


def test_planted_neurons_are_found_and_judged_against_other_neurons(random_model):
    model = random_model(d_mlp=8, act_fn="gelu")
    name, planted = "blocks.0.mlp.W_out", torch.isin(torch.arange(8), torch.tensor([2, 6]))
    lens.set_parameters(model, {name: lens.parameters_of(model)[name] * planted[:, None]})
    options = {"keep": "0.* 1.* mlp1", "metric": "kl"}
    found = circuits.discover(model, TOKENS, neurons=True, tolerance=0.001, **options)
    assert found["circuit"] == "mlp0.2 mlp0.6"
    claims = [circuits.Necessity("mlp0.2 mlp0.6"), circuits.Necessity("mlp0.1 mlp0.3")]
    prompts = torch.randint(7, (200, 6), generator=torch.Generator().manual_seed(1))
    result = ml.check(claims, model, prompts, **options)
    assert result["verdict"].values.tolist() == ["supported", "refuted"], result["reason"].values
    assert result["note"][0].item() == "against 15 of size 2"
