import gc
import itertools

import pytest
import torch

import mixlens as ml
from mixlens.interp import circuits
from mixlens.interp.circuits import discovery
from mixlens.interp.interventions.experiment import Experiment
from mixlens.interp.interventions.prompts import AblationOptions
from mixlens.interp.plots import circuits as plots

TASK = ml.MarkovMixture(64, length=32)


@pytest.mark.parametrize(
    "search",
    [{}, {"method": "gradients"}, {"edges": True}, {"edges": True, "ablation": "zero"}],
    ids=str,
)
@pytest.mark.parametrize("redundant", [False, True])
@pytest.mark.parametrize("build", [circuits.induction_model, circuits.unigram_model])
def test_a_planted_circuit_is_found_and_nothing_else(build, redundant, search):
    model = build(length=32, inert=1, redundant=redundant)
    found = circuits.discover(model, TASK, n_sequences=32, **search)
    planted = model.planted.edges if search.get("edges") else model.planted.circuits
    assert found["circuit"].item() in planted
    curve = found["faithfulness_by_size"].sel(size=[0, found["circuit_size"], found["size"][-1]])
    assert curve.values == pytest.approx([0, 1, 1], abs=1e-3)


def test_the_exhaustive_search_and_faithfulness_agree_with_brute_force(random_model):
    model, task = random_model(d_vocab=4), ml.MarkovMixture(4, length=12)
    options = {"keep": "mlps", "ablation": "zero", "n_sequences": 12}
    tokens, heads = (
        AblationOptions(n_sequences=12).separate(task, None, "kl")[0].batch.tokens,
        range(4),
    )

    def kl(kept):
        def drop(z, hook):
            return z * torch.tensor([2 * hook.layer() + h in kept for h in (0, 1)])[:, None]

        p = model(tokens).log_softmax(-1)
        q = model.run_with_hooks(tokens, fwd_hooks=[(lambda name: name.endswith("hook_z"), drop)])
        return (p.exp() * (p - q.log_softmax(-1))).sum(-1).mean().item()

    sets = [kept for size in range(5) for kept in itertools.combinations(heads, size)]
    share = {kept: kl(kept) / kl(()) for kept in sets}
    best = min((kept for kept in sets if share[kept] <= 0.5), key=lambda s: (len(s), share[s]))
    expected = ml.Circuit([divmod(head, 2) for head in best])
    assert 0 < len(best) < 4
    for method in ("auto", "exhaustive"):
        found = circuits.discover(model, task, tolerance=0.5, method=method, **options)
        assert found["circuit"] == str(expected)
    measured = circuits.faithfulness(expected, model, tokens, **options)
    assert measured["faithfulness"].item() == pytest.approx(1 - share[best], abs=1e-4)
    assert measured["faithfulness_low"] < measured["faithfulness"] < measured["faithfulness_high"]
    assert measured["ablation"] == "zero"


@pytest.mark.parametrize("method", ["auto", "gradients"])
def test_the_circuit_is_faithful_and_no_member_can_go(random_model, method):
    model, task = random_model(d_vocab=4, n_heads=4), ml.MarkovMixture(4, length=8)
    options = {"ablation": "zero", "n_sequences": 8}
    found = circuits.discover(model, task, tolerance=0.2, method=method, **options)
    circuit = ml.Circuit(found["circuit"].item())
    trial = circuits.Trial(model, AblationOptions(**options).separate(task, None, "kl")[0])
    limit = 0.2 * min(trial.empty.kl.mean(), trial.chance.kl.mean())
    assert trial.alone(circuit).kl.mean() <= limit
    assert min(trial.alone(circuit - [part]).kl.mean() for part in circuit) > limit
    assert found["size"].values.tolist() == list(range(11))


def test_a_search_among_few_candidates_runs_few_sets(monkeypatch):
    sets, run = [], discovery._errors
    monkeypatch.setattr(discovery, "_errors", lambda t, new: sets.extend(new) or run(t, new))
    circuits.discover(circuits.induction_model(length=32, inert=1), TASK, n_sequences=8)
    assert len(sets) == len(set(sets)) < 2**6 / 2


def test_discovery_and_test_share_no_prompt():
    tokens = TASK.sample(15).tokens.repeat(2, 1)
    for data in (tokens, TASK):
        halves = AblationOptions(n_sequences=15).separate(data, None, "loss")
        seen, tested = ({tuple(row) for row in p.batch.tokens[p.rows].tolist()} for p in halves)
        assert min(len(seen), len(tested)) >= 7
        assert not seen & tested


def test_limits_are_said(random_model):
    model = circuits.induction_model(length=32, inert=1)
    with pytest.raises(ml.MixlensError, match="up to 16 candidates"):
        circuits.discover(model, TASK, edges=True, method="exhaustive", n_sequences=8)
    with pytest.raises(ml.MixlensError, match="no gradient"):
        circuits.discover(model, TASK, edges=True, metric="accuracy", n_sequences=8)
    stopped = circuits.discover(model, TASK, edges=True, budget=1, n_sequences=8)
    assert "may not be minimal" in stopped["warnings"].item()
    nothing = circuits.discover(model, TASK, keep=model.planted.circuits[0], n_sequences=8)
    assert nothing["circuit"] == ""
    assert "no circuit to find" in nothing["warnings"].item()


def test_plots_show_the_result():
    model = circuits.induction_model(length=32, inert=1)
    found = circuits.discover(model, TASK, edges=True, n_sequences=16)
    ax = plots.circuit(found, model, labels={"0.0": "$previous$"})
    ax.figure.canvas.draw()
    assert len(ax.patches) == 3
    assert [text.get_text() for text in ax.texts][:2] == ["0.0\n\\$previous\\$", "0.1"]
    assert plots.faithfulness_curve(found).lines[-1].get_xdata() == [3]
    patched = circuits.patch(model, TASK, n_sequences=8, by_position=True, at=slice(14))
    assert plots.patching_map(patched).images[0].get_array().shape == (4, 14)


@pytest.mark.gpu
def test_a_model_on_a_gpu_gives_the_same():
    def results(model):
        options = {"n_sequences": 32}
        yield circuits.discover(model, TASK, edges=True, **options)["faithfulness"]
        yield circuits.path_patch(model, TASK, receivers="1.0.k", at=slice(9), **options)["effect"]
        yield circuits.logit_attribution(model, TASK, **options)["mlp_attribution"]
        yield ml.check(circuits.Implements(circuits.Role(plus="mlp1"), "BICL"), model, TASK)[
            "value"
        ]

    here, there = (circuits.induction_model(length=32, inert=1) for _ in range(2))
    for expected, found in zip(results(here), results(there.to("cuda")), strict=True):
        assert found.values == pytest.approx(expected.values, abs=1e-3)


def test_an_experiment_is_freed_without_the_garbage_collector():
    model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=12)
    gc.collect()
    gc.disable()
    try:
        ml.circuits.faithfulness("0.0 1.0", model, task, n_sequences=20)
        ml.check(ml.circuits.Sufficiency("0.0 1.0", n_random=2), model, task, n_sequences=20)
        ml.knockout(model, task, ablation="mean", n_sequences=20)
        assert [thing for thing in gc.get_objects() if type(thing) is Experiment] == []
    finally:
        gc.enable()
