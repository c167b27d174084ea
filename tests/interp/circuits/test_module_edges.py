"""Edges in models that run by their own forward pass, against plain torch hooks."""

import random

import pytest
import torch
from torch import nn

import mixlens as ml
from mixlens.interp.calling import Caller, Chunk
from mixlens.interp.interventions.cutting import edge_edits
from mixlens.interp.interventions.edges import Graph
from tests.tiny_families import VOCAB, tiny_model

TOKENS, OTHERS = torch.randint(2, VOCAB, (2, 8, 12), generator=torch.Generator().manual_seed(0))
PAIRED = {"ablation": "counterfactual", "reference": OTHERS}
slow = pytest.mark.slow

# The blocks, their norm and output projection; and inputs with their projection and first column.
LLAMA = "model.layers", "input_layernorm", "self_attn.o_proj"
SEPARATE = {"1.q": ("self_attn.q_proj", 8), "kv1.k": ("self_attn.k_proj", 8)}
SEPARATE |= {"kv0.v": ("self_attn.v_proj", 0)}


def fused(name, starts):
    return {target: (name, start) for target, start in starts.items()}


FAMILIES = {
    "qwen3": (*LLAMA, SEPARATE),
    "gpt_neox": (
        *("gpt_neox.layers", "input_layernorm", "attention.dense"),
        fused("attention.query_key_value", {"1.q": 24, "2.k": 56, "0.v": 16}),
    ),
    "gpt2": (
        *("transformer.h", "ln_1", "attn.c_proj"),
        fused("attn.c_attn", {"1.q": 8, "2.k": 48, "0.v": 64}),
    ),
    "mixtral": (*LLAMA, SEPARATE),
    "phi3": (*LLAMA, fused("self_attn.qkv_proj", {"1.q": 8, "kv1.k": 40, "kv0.v": 48})),
    "falcon": (
        *("transformer.h", "input_layernorm", "self_attention.dense"),
        fused("self_attention.query_key_value", {"1.q": 8, "kv0.k": 32, "kv0.v": 40}),
    ),
}
QUICK = ["qwen3", "gpt_neox"]


def without(edge, model):
    return (ml.Circuit.full(model).as_edges(model) - edge).apply(model, TOKENS, **PAIRED)


@torch.no_grad()
def plain_cut(model, blocks, norm, out, projection, start):
    """The logits if 8 columns of a projection in layer 2 read what head 0.3 writes on OTHERS."""
    first, _, last = model.get_submodule(blocks)
    out, written, streams = first.get_submodule(out), [], []

    def note(_module, inputs):
        written.append(out.forward(inputs[0] * (torch.arange(32) >= 24)))

    def project(module, _inputs, output):
        normed = last.get_submodule(norm).forward(streams[0] + written[0] - written[1])
        output[..., start : start + 8] = module.forward(normed)[..., start : start + 8]

    with out.register_forward_pre_hook(note):
        model(OTHERS)
        with (
            last.get_submodule(norm).register_forward_pre_hook(lambda _, x: streams.append(x[0])),
            last.get_submodule(projection).register_forward_hook(project),
        ):
            return model(TOKENS).logits


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=[slow] * (f not in QUICK)) for f in FAMILIES]
)
def test_one_edge_matches_plain_hooks(family):
    model, (*names, inputs) = tiny_model(family), FAMILIES[family]
    for target, place in inputs.items():
        expected = plain_cut(model, *names, *place)
        assert (expected - model(TOKENS).logits).abs().max() > 1e-2
        logits = without(f"0.3->2.{target}", model)(TOKENS)
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


@slow
@pytest.mark.parametrize(
    "family", [*FAMILIES, "gptj", "opt", "phi", "bloom", "codegen", "gpt_bigcode", "gpt_oss"]
)
def test_cutting_each_edge_singly_gives_the_other_prompts(family):
    model = tiny_model(family)
    caller = Caller(model)
    graph = Graph(caller.backend.cfg)
    values = caller.recorded(Chunk.whole(OTHERS), graph.writers)[1].__getitem__
    logits = caller(
        Chunk.whole(TOKENS), edge_edits(caller.backend, graph, graph.exists.float(), values)
    )
    torch.testing.assert_close(logits, model(OTHERS).logits.flatten(0, 1), atol=1e-4, rtol=0)


@slow
def test_circuits_and_discovery_agree_with_transformer_lens(tmp_path):
    model = tiny_model("gpt2")
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "bare.pt")
    converted = ml.load_checkpoint(tmp_path / "bare.pt")
    edges = str((ml.Circuit.full(model) | "embed").as_edges(model)).split()
    circuit = ml.Circuit(random.Random(0).sample(edges, len(edges) // 2))
    own, expected = (circuit.apply(m, TOKENS, **PAIRED)(TOKENS) for m in (model, converted))
    torch.testing.assert_close(own, expected, atol=1e-4, rtol=0)
    for method in ("gradients", "eap-ig"):
        search = {"edges": True, "embedding": True, "method": method, "steps": 2, "budget": 1}
        own, expected = (
            ml.circuits.discover(m, TOKENS, **search, **PAIRED) for m in (model, converted)
        )
        for name in ("attribution", "circuit_model_distance"):
            assert own[name].values == pytest.approx(expected[name].values, abs=1e-4)


def test_a_hook_on_a_projection_is_honoured_or_refused():
    hooked, scaled = tiny_model("llama"), tiny_model("llama")
    scaled.model.layers[2].self_attn.k_proj.weight.data *= 3
    hooked.model.layers[2].self_attn.k_proj.register_forward_hook(lambda _, __, keys: 3 * keys)
    logits, expected = (without("0.3->2.kv1.k", model)(TOKENS) for model in (hooked, scaled))
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    hooked.model.layers[2].input_layernorm.register_forward_hook(lambda _, __, x: 2 * x)
    with pytest.raises(ml.MixlensError, match="input_layernorm has a hook"):
        without("0.3->2.kv1.k", hooked)(TOKENS)


class Block(nn.Module):
    """Without norms. With `leak`, attention also reads the stream past its projection."""

    def __init__(self, leak):
        super().__init__()
        self.qkv, self.out, self.leak = nn.Linear(8, 24), nn.Linear(8, 8), leak
        self.mlp = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        z = nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = x + self.out(z + self.leak * x)
        return x + self.mlp(x)


@pytest.mark.parametrize("leak", [0, 0.1])
def test_a_wrapped_model_has_edges_unless_it_reads_the_stream_elsewhere(leak):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = nn.Sequential(
            nn.Embedding(VOCAB, 8), Block(leak), Block(leak), nn.Linear(8, VOCAB)
        )
    model = ml.wrap(module, heads="*.out", n_heads=2, mlps="*.mlp")
    # Head 0.0 is heard only by head 1.0, which nothing hears.
    rest = ml.Circuit("0.1 mlp0 1.1 mlp1")
    alone = (rest | "0.0->1.0").apply(model, TOKENS, **PAIRED)
    if leak:
        with pytest.raises(ml.MixlensError, match="depends on more than"):
            alone(TOKENS)
    else:
        torch.testing.assert_close(alone(TOKENS), rest.apply(model, TOKENS, **PAIRED)(TOKENS))


@slow
@pytest.mark.parametrize(
    ("family", "message"),
    [("olmoe", "a norm over all heads"), ("gemma2", "add up"), ("deepseek_v3", "no linear layers")],
)
def test_other_architectures_are_refused_by_name(family, message):
    with pytest.raises(ml.MixlensError, match=message):
        ml.circuits.path_patch(tiny_model(family), TOKENS, OTHERS, receivers="2.0.q")
