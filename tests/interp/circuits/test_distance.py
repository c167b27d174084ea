"""Rankings of edges, and their circuit-model distance, against plain TransformerLens."""

import numpy as np
import pytest
import torch

import mixlens as ml
from mixlens.interp import circuits
from mixlens.interp.circuits.ranking import attributions
from mixlens.interp.interventions.edges import Graph
from mixlens.interp.interventions.prompts import AblationOptions
from tests.both_versions import with_every_hook

TOKENS, OTHERS = torch.randint(7, (2, 24, 6), generator=torch.Generator().manual_seed(0))
OPTIONS = {"ablation": "counterfactual", "reference": OTHERS, "answers": [(2, 5)] * len(TOKENS)}
GROUPED = {"n_heads": 4, "n_key_value_heads": 2}


def trial_of(model):
    prompts = AblationOptions(**OPTIONS).tokenised(model).prompts(TOKENS, None, "kl")
    return circuits.Trial(model, prompts).with_embedding(True)


class Plain:
    """A model of two layers, with TransformerLens's own hooks at both ends of each edge."""

    def __init__(self, model):
        self.model = with_every_hook(model)
        self.clean, self.other = (self.model.run_with_cache(t)[1] for t in (TOKENS, OTHERS))

    def end(self, name):
        """The hook and the index into its activation."""
        if name in ("embed", "logits"):
            return "blocks.0.hook_resid_pre" if name == "embed" else "blocks.1.hook_resid_post", ...
        if name.startswith("mlp"):
            return f"blocks.{name[3]}.hook_mlp_{name[4:] or 'out'}", ...
        layer, head, *letter = name.split(".")
        hook = f"hook_{letter[0]}_input" if letter else "attn.hook_result"
        return f"blocks.{layer}.{hook}", (..., int(head.removeprefix("kv")), slice(None))

    def ends(self, edge):
        source, target = str(edge).split("->")
        return self.end(source), self.end(target + "in" * target.startswith("mlp"))

    def run(self, shares, embedding=0.0):
        """Each prompt's logit difference, and the activations, with a share of each edge cut."""
        live, into = {}, {}
        for edge, share in shares.items():
            source, (hook, index) = self.ends(edge)
            into.setdefault(hook, []).append((source, index, share))

        def edit(x, hook):
            x = x.clone()
            if hook.name == "blocks.0.hook_resid_pre":
                x = x + embedding * (self.other[hook.name] - x)
            for (name, at), index, share in into.get(hook.name, []):
                x[index] += share * (self.other[name][at] - live[name][at])
            live[hook.name] = x
            return x

        logits = self.model.run_with_hooks(TOKENS, fwd_hooks=[(lambda name: True, edit)])
        return logits[:, -1, 2] - logits[:, -1, 5], live


@pytest.mark.parametrize("fields", [GROUPED, {"parallel_attn_mlp": True}], ids=str)
def test_both_rankings_match_plain_hooks(random_model, fields):
    model = random_model(**fields)
    trial, plain = trial_of(model), Plain(model)
    edges = trial.candidates(edges=True)
    along_edges, along_inputs = torch.zeros(2, len(edges))
    for alpha in (0.25, 0.75):
        shares = torch.full([len(edges)], alpha, requires_grad=True)
        metric = plain.run(dict(zip(edges, shares, strict=True)))[0].mean()
        along_edges += torch.autograd.grad(metric, shares)[0] / 2
        metric, live = plain.run({}, embedding=alpha)
        hooks = list({plain.ends(edge)[1][0] for edge in edges})
        slopes = torch.autograd.grad(metric.mean(), [live[hook] for hook in hooks])
        for number, ((name, at), (hook, index)) in enumerate(map(plain.ends, edges)):
            shift = plain.other[name][at] - plain.clean[name][at]
            along_inputs[number] += (shift * slopes[hooks.index(hook)][index]).sum() / 2
    assert attributions(trial, edges=True, steps=2) == pytest.approx(along_edges.numpy(), abs=1e-5)
    eap_ig = attributions(trial, edges=True, steps=2, on_inputs=True)
    assert eap_ig == pytest.approx(along_inputs.numpy(), abs=1e-5)

    by_source = [eap_ig[[e.source == p for e in edges]].sum() for p in trial.graph.sources]
    parts = attributions(trial, edges=False, steps=2, on_inputs=True)
    assert parts == pytest.approx(by_source, abs=1e-5)
    spans = (torch.arange(6) > 3).long().expand(24, 6)
    by_span = attributions(trial, edges=True, steps=2, on_inputs=True, spans=spans)
    assert by_span.reshape(2, -1).sum(axis=0) == pytest.approx(eap_ig, abs=1e-5)


@torch.no_grad()
def test_the_distance_follows_its_definition(random_model):
    model = random_model(**GROUPED)
    plain, edges = Plain(model), list(map(str, trial_of(model).candidates(edges=True)))
    scores = dict(zip(edges, np.random.default_rng(0).normal(size=len(edges)), strict=True))
    ranked = sorted(edges, key=lambda edge: -abs(scores[edge]))
    fractions = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1]
    sizes = [int(fraction * len(edges)) for fraction in fractions]
    means = np.array([plain.run(dict.fromkeys(ranked[size:], 1))[0].mean() for size in sizes])
    empty = model(OTHERS)[:, -1].mean(dim=0)
    curve = (means - (empty[2] - empty[5]).item()) / (means[-1] - (empty[2] - empty[5]).item())
    errors = abs(1 - curve)

    result = circuits.circuit_model_distance(scores, model, TOKENS, **OPTIONS)
    assert result["edges_by_fraction"].values.tolist() == sizes
    assert result["faithfulness_by_fraction"].values == pytest.approx(curve, abs=1e-3)
    area = (np.diff(fractions) * (errors[1:] + errors[:-1]) / 2).sum()
    assert result["circuit_model_distance"].item() == pytest.approx(area, abs=1e-3)


def test_gpt2_has_the_benchmarks_number_of_edges(random_model):
    assert Graph(random_model(n_layers=12, n_heads=12).cfg).exists.sum() == 32_491


def test_discovery_reports_the_distance_and_a_false_ranking_is_far():
    model, task = circuits.induction_model(length=16, inert=1), ml.MarkovMixture(64, length=16)
    options = {"ablation": "resample", "draws": 1, "n_sequences": 24}
    result = circuits.discover(model, task, edges=True, method="eap-ig", steps=2, **options)
    assert result["circuit"].item() in model.planted.edges
    assert result["method"] == "eap-ig"
    sizes = result["edges_by_fraction"].values
    assert result["faithfulness_by_fraction"].values[sizes >= 3] == pytest.approx(1, abs=1e-3)
    distance = result["circuit_model_distance"].item()
    assert distance < 0.11
    assert result["circuit_model_distance_low"] <= distance <= result["circuit_model_distance_high"]
    assert f"{distance:.3f}" in ml.plots.faithfulness_curve(result).lines[1].get_label()

    again = circuits.circuit_model_distance(result, model, task, **options)
    assert again["circuit_model_distance"].item() == pytest.approx(distance, abs=0.01)
    assert len(ml.plots.faithfulness_curve(again).lines[1].get_xdata()) == 10
    planted = result["circuit"].item().split()
    false = {edge: edge not in planted for edge in result["element"].values.tolist()}
    far = circuits.circuit_model_distance(false, model, task, **options)
    assert far["circuit_model_distance"] > 0.7


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ({}, "numbers by edge"),
        ({"0.0->logits": float("nan")}, "finite number"),
        ({"0.0": 1}, "single edges"),
        ({"0.5->logits": 1}, "2 heads"),
    ],
)
def test_bad_scores_are_named(random_model, scores, message):
    with pytest.raises(ml.MixlensError, match=message):
        circuits.circuit_model_distance(scores, random_model(), TOKENS)


def test_eap_ig_needs_another_prompt(random_model):
    with pytest.raises(ml.MixlensError, match="counterfactual or resample"):
        circuits.discover(random_model(), TOKENS, method="eap-ig", ablation="zero")


@pytest.mark.slow
def test_the_distance_is_followed_over_training(tmp_path):
    run = ml.train(ml.MarkovMixture(4, length=12), tmp_path, steps=10).thinned(2)
    options = {"ablation": "zero", "n_sequences": 8}
    result = circuits.discover(run, edges=True, steps=1, budget=1, **options)
    assert result["faithfulness_by_fraction"].dims == ("step", "fraction")
    assert len(ml.plots.faithfulness_curve(result).lines) == 4
    with pytest.raises(ml.MixlensError, match="for one model"):
        circuits.circuit_model_distance(result, run, **options)
    again = circuits.circuit_model_distance(result.isel(step=-1), run, **options)
    assert again["circuit_model_distance"].dims == ("step",)
    assert ml.provenance(again)["settings"]["scores"]["n_edges"] == result.sizes["element"]
