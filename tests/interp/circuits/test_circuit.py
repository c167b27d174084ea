"""Circuits as values, and as predictors against plain TransformerLens."""

import copy
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mixlens as ml
from mixlens import Circuit
from mixlens.interp.calling import Caller, Chunk
from mixlens.interp.interventions.cutting import edge_edits
from mixlens.interp.interventions.edges import Graph
from mixlens.models.forward.stock import is_stock
from tests.both_versions import with_every_hook

TOKENS, OTHERS = torch.randint(7, (2, 9, 11), generator=torch.Generator().manual_seed(0))
GROUPED = {"n_heads": 4, "n_key_value_heads": 2}
ARCHITECTURES = {
    "plain": {},
    "rotary": {"positional_embedding_type": "rotary", "normalization_type": "RMS", "n_layers": 3},
    "attention only": {"attn_only": True, "normalization_type": None},
    "parallel": {"parallel_attn_mlp": True},
    "shortformer": {"positional_embedding_type": "shortformer"},
    "bidirectional": {"attention_dir": "bidirectional"},
    "flags on": {"use_split_qkv_input": True, "use_hook_mlp_in": True, "use_attn_result": True},
    "attention input on": {"use_attn_in": True},
    "grouped": GROUPED | {"positional_embedding_type": "rotary", "use_qk_norm": True},
    "one key for all": {"n_key_value_heads": 1, "use_split_qkv_input": True},
    "ungrouped": {"n_key_value_heads": 1, "ungroup_grouped_query_attention": True},
}


def all_edges(model):
    return str(Circuit.full(model).as_edges(model)).split()


@torch.no_grad()
def naive(model, kept):
    """Each input is summed up anew from its sources: live where kept, else as on OTHERS."""
    model = with_every_hook(model)
    cfg, other, live = model.cfg, model.run_with_cache(OTHERS)[1], {}
    results = [f"blocks.{layer}.attn.hook_result" for layer in range(cfg.n_layers)]

    def summed(target, attention_layers, mlp_layers):
        total = live["blocks.0.hook_resid_pre"] + model.b_O[:attention_layers].sum(0)
        for layer in range(attention_layers):
            for head in range(cfg.n_heads):
                source = live if f"{layer}.{head}->{target}" in kept else other
                total = total + source[results[layer]][:, :, head]
        for layer in range(0 if cfg.attn_only else mlp_layers):
            source = live if f"mlp{layer}->{target}" in kept else other
            total = total + source[f"blocks.{layer}.hook_mlp_out"]
        return total

    def edit(x, hook):
        live[hook.name], name = x, hook.name.split("hook_")[1]
        if name in ("q_input", "k_input", "v_input"):
            layer, count = hook.layer(), x.shape[2]
            heads = [f"{layer}.{'kv' * (count < cfg.n_heads)}{h}" for h in range(count)]
            inputs = [summed(f"{head}.{name[0]}", layer, layer) for head in heads]
            return torch.stack(inputs, dim=2)
        if name == "mlp_in":
            return summed(
                f"mlp{hook.layer()}", hook.layer() + 1 - cfg.parallel_attn_mlp, hook.layer()
            )
        if name == "resid_post" and hook.layer() == cfg.n_layers - 1:
            return summed("logits", cfg.n_layers, cfg.n_layers)

    return model.run_with_hooks(TOKENS, fwd_hooks=[(lambda name: True, edit)])


def run(circuit, model, **options):
    return Circuit(circuit).apply(
        model, OTHERS, ablation="counterfactual", reference=OTHERS, **options
    )


@pytest.mark.parametrize("fields", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_edge_circuits_match_a_naive_implementation(random_model, fields):
    model, rng = random_model(**fields), random.Random(0)
    edges, config = all_edges(model), dict(vars(model.cfg))
    for size in (0, 1, len(edges) // 2, len(edges) - 1, len(edges)):
        kept = rng.sample(edges, size)
        torch.testing.assert_close(run(kept, model)(TOKENS), naive(model, kept), atol=2e-5, rtol=0)
    assert vars(model.cfg) == config
    assert is_stock(model)


@pytest.mark.parametrize("ablation", ["mean", "zero", "noise", "resample"])
def test_full_and_empty_are_exact(random_model, ablation):
    model = random_model()
    for full in (Circuit.full(model), Circuit(all_edges(model))):
        torch.testing.assert_close(
            full.apply(model, OTHERS, ablation=ablation)(TOKENS), model(TOKENS)
        )
    ablated = ml.Knockout("*.* mlp*", ablation=ablation).apply(model, OTHERS)(TOKENS)
    assert torch.equal(Circuit().apply(model, OTHERS, ablation=ablation)(TOKENS), ablated)
    heads = ml.Knockout("all but 0.1", ablation=ablation).apply(model, OTHERS)(TOKENS)
    for circuit in (Circuit("0.1"), Circuit("0.1").as_edges(model)):
        assert torch.equal(
            circuit.apply(model, OTHERS, ablation=ablation, keep="mlps")(TOKENS), heads
        )


def test_cutting_each_edge_singly_gives_the_empty_circuit(random_model):
    # An empty circuit takes the short way, by whole parts. This is the long one.
    model = random_model()
    graph, caller = Graph(model.cfg), Caller(model)
    values = caller.recorded(Chunk.whole(OTHERS), graph.writers)[1].__getitem__
    edits = edge_edits(caller.backend, graph, graph.outside(graph.cut([])).float(), values)
    torch.testing.assert_close(caller(Chunk.whole(TOKENS), edits), naive(model, []).flatten(0, 1))


def test_an_edge_circuit_honours_hooks_and_later_knockouts(random_model):
    model = random_model()
    kept = random.Random(1).sample(all_edges(model), 25)
    hooked = copy.deepcopy(model)
    hooked.add_hook("blocks.1.attn.hook_k", lambda k, hook: k * 3)
    scaled = copy.deepcopy(model)
    for parameter in (scaled.blocks[1].attn.W_K, scaled.blocks[1].attn.b_K):
        parameter.data *= 3
    torch.testing.assert_close(run(kept, hooked)(TOKENS), run(kept, scaled)(TOKENS))
    assert len(hooked.blocks[1].attn.hook_k._forward_hooks) == 1

    # Head 0.0 then says the same on its kept edges as on its cut ones.
    zero = Circuit(kept).apply(model, ablation="zero")
    without = Circuit(kept) - "0.0"
    assert without < Circuit(kept)
    after = ml.Knockout("0.0", ablation="zero").apply(zero)
    torch.testing.assert_close(after(TOKENS), without.apply(model, ablation="zero")(TOKENS))
    with pytest.raises(ml.MixlensError, match="cut already"):
        Circuit(kept).apply(zero, ablation="zero")(TOKENS)


def test_analyses_take_an_edge_circuit_and_padding_changes_nothing(random_model):
    model, task = random_model(d_vocab=4), ml.MarkovMixture(4, length=12)
    circuit = Circuit(random.Random(2).sample(all_edges(model), 20)).apply(model, task)
    assert ml.decompose(circuit, task, n_sequences=8)["weight"].sum() == pytest.approx(1)
    prompts = [row[: 3 + index].tolist() for index, row in enumerate(task.sample(5).tokens)]
    together = ml.kl(circuit, prompts, reference=model, positions=-1)["kl"]
    each = [ml.kl(circuit, [prompt], reference=model, positions=-1)["kl"] for prompt in prompts]
    assert together.item() == pytest.approx(sum(each).item() / 5, rel=1e-4)


WORDS = ["0.0", "0.1", "mlp0", "1.10", "0.0->1.1.k", "0.0->mlp1", "0.1->logits", "1.1->logits"]
circuits = st.sets(st.sampled_from(WORDS)).map(Circuit)


@given(circuits, circuits)
def test_set_operations_are_those_of_the_edges(a, b):
    def edges(circuit):
        ends = ["1.1.k", "mlp1", "logits", "elsewhere"]
        words = str(circuit).split()
        return {w if "->" in w else f"{w}->{end}" for w in words for end in ends}

    assert Circuit(str(a)) == Circuit.from_json(a.to_json()) == eval(repr(a)) == a
    assert edges(a | b) == edges(a) | edges(b)
    assert edges(a & b) == edges(a) & edges(b)
    assert (a <= b) == (a in b) == (edges(a) <= edges(b))
    if any(edge.source in a.parts for edge in b.edges):
        with pytest.raises(ml.MixlensError, match="as_edges"):
            a - b
    else:
        assert edges(a - b) == edges(a) - edges(b)


def test_text_forms(random_model):
    assert str(Circuit("MLP1, 1.10 1.2 0.1 -> 1.2")) == (
        "0.1->1.2.q 0.1->1.2.k 0.1->1.2.v 1.2 1.10 mlp1"
    )
    assert Circuit([(0, 1), "mlp0"]) ^ "mlp0 1.1" == Circuit("0.1 1.1")
    assert str(Circuit("all but 1.*", model=random_model())) == "0.0 0.1 mlp0 mlp1"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0.2", "2 heads"),
        ("0.0->5.0.k", "2 layers"),
        ("1.0->1.1.q", "later layer"),
        ("0.0->1.0.x", "name an input"),
        ("->1.0.k", "needs a source"),
        ("0.*", "depends on the model"),
        (1.1, "as text"),
    ],
)
def test_bad_circuits_are_named(random_model, text, message):
    with pytest.raises(ml.MixlensError, match=message):
        Circuit(text).apply(random_model(), TOKENS)


def test_a_shared_key_is_one_input(random_model):
    model = random_model(**GROUPED)
    into = {edge.split("->")[1] for edge in all_edges(model) if "->1." in edge}
    assert into == {"1.0.q", "1.1.q", "1.2.q", "1.3.q", "1.kv0.k", "1.kv0.v", "1.kv1.k", "1.kv1.v"}
    assert str(Circuit("0.0->1.KV1@3", model=model)) == "0.0->1.kv1.k@3 0.0->1.kv1.v@3"
    assert Circuit("0.0->1.kv1.k") != Circuit("0.0->1.1.k")
    names = [text.get_text() for text in ml.plots.circuit("0.0->1.kv1.k 1.1->logits").texts]
    assert sorted(names) == ["0.0", "1.1", "1.kv1", "logits"]


@pytest.mark.parametrize(
    ("fields", "target", "message"),
    [
        (GROUPED, "1.3.k", r"heads 1\.2 to 1\.3 share .* write 1\.kv1\.k"),
        (GROUPED, "1.0", r"write 1\.kv0\.k.* or 1\.0\.q"),
        (GROUPED, "1.kv2.v", "2 key-value heads"),
        (GROUPED, "2.kv0.v", "2 layers"),
        (GROUPED, "1.kv0.q", "doesn't name an input"),
        ({}, "1.kv0.k", "its own keys"),
    ],
)
def test_a_shared_key_is_never_taken_for_one_heads(random_model, fields, target, message):
    model = random_model(**fields)
    with pytest.raises(ml.MixlensError, match=message):
        run(f"0.0->{target}", model)
    with pytest.raises(ml.MixlensError, match=message):
        ml.circuits.path_patch(model, TOKENS, OTHERS, receivers=target)


def test_paths_and_hypotheses_reach_a_shared_key(random_model):
    model = random_model(**GROUPED)
    kept = [edge for edge in all_edges(model) if edge != "0.2->1.kv1.k"]
    p, q = model(TOKENS).log_softmax(-1), naive(model, kept).log_softmax(-1)
    expected = pytest.approx((p.exp() * (p - q))[:, :-1].sum(-1).mean().item(), rel=1e-2)
    paths = ml.circuits.path_patch(model, TOKENS, OTHERS, receivers="1.kv1.k", positions=":-1")
    assert paths["effect"].sel(layer=0, head=2).item() == expected
    claims = [ml.circuits.Equivalence(kept), ml.circuits.Necessity("0.2->1.kv1.k", n_random=3)]
    tested = ml.check(claims, model, TOKENS, ablation="counterfactual", reference=OTHERS)
    assert tested["effect"][0].item() == expected
