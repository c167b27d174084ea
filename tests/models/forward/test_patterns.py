"""Clamped attention and edited neurons in the fused pass, against plain TransformerLens hooks."""

import pytest
import torch

from mixlens.models import lens
from mixlens.models.forward.backend import Site
from mixlens.models.forward.fused import FusedPass
from mixlens.models.forward.hooked import HookedPass, forward_pass
from mixlens.models.forward.patterns import clamp_edits, named_pattern

TOKENS = torch.randint(3, (4, 9), generator=torch.Generator().manual_seed(0))
CLAMPS = [(0, [0, 1, 2], "previous_token"), (1, [2, 0], "induction"), (1, [0], "uniform")]


def tiny(seed=0):
    shape = {"d_model": 8, "d_head": 4, "n_heads": 3, "n_layers": 2, "n_ctx": 9, "d_vocab": 3}
    model, generator = lens.empty_model(shape | {"act_fn": "gelu"}), torch.Generator()
    generator.manual_seed(seed)
    for weight in model.parameters():
        weight.detach().normal_(0, 0.5, generator=generator)
    return model


def by_loops(name, tokens):
    weights = torch.zeros(*tokens.shape, tokens.shape[1])
    for row, prompt in zip(weights, tokens.tolist(), strict=True):
        for query, token in enumerate(prompt):
            keys = {
                "uniform": [],
                "previous_token": [query - 1] * (query > 0),
                "induction": [j + 1 for j in range(query) if prompt[j] == token],
            }[name] or list(range(query + 1))
            row[query, keys] = 1 / len(keys)
    return weights


def by_hooks(model, tokens, where=None):
    def clamp(pattern, hook):
        pattern = pattern.clone()
        queries = slice(None) if where is None else where[0]
        for layer, heads, name in CLAMPS:
            for head in heads * (layer == hook.layer()):
                pattern[:, head, queries] = by_loops(name, tokens)[:, queries]
        return pattern

    hooks = [(lambda name: name.endswith("hook_pattern"), clamp)]
    hooks.append(("blocks.1.mlp.hook_post", lambda post, hook: post.flip(-1)))
    return model.run_with_hooks(tokens, fwd_hooks=hooks).flatten(0, 1)


def edits_for(tokens, where=None):
    return {**clamp_edits(CLAMPS, tokens, where=where), Site("post", 1): lambda x: x.flip(-1)}


@pytest.mark.parametrize("name", ["uniform", "previous_token", "induction"])
def test_named_patterns_match_loops(name):
    torch.testing.assert_close(named_pattern(name, TOKENS).expand(4, 9, 9), by_loops(name, TOKENS))


@pytest.mark.parametrize("where", [None, torch.arange(9)[None] % 2 == 0])
def test_both_passes_match_hooks_in_logits_and_gradients(where):
    model = tiny()

    def with_gradients(logits):
        loss = logits.square().mean()
        return logits, *torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)

    expected = with_gradients(by_hooks(model, TOKENS, where))
    for forward in (forward_pass(model), HookedPass(model)):
        logits = forward(TOKENS, edits=edits_for(TOKENS, where))
        torch.testing.assert_close(with_gradients(logits), expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_clamp_starts_from_a_trace_and_scores_some_positions():
    model, trace, select = tiny(), {}, TOKENS == 1
    forward = forward_pass(model)
    forward(TOKENS, select, trace=trace)
    edits = clamp_edits(CLAMPS[1:], TOKENS)
    for start in (trace, None):
        torch.testing.assert_close(
            forward(TOKENS, select, edits, start), HookedPass(model)(TOKENS, select, edits)
        )


def test_a_stack_is_clamped_in_one_graph_and_without_the_host():
    models = [tiny(0), tiny(1)]
    cfg, (first, second) = lens.config_of(models[0]), map(lens.parameters_of, models)
    stack = {name: torch.stack([first[name], second[name]]).detach() for name in first}

    def logits(weights, tokens):
        return FusedPass(weights, cfg)(tokens, edits=edits_for(tokens))

    expected = torch.cat(list(map(by_hooks, models, TOKENS.chunk(2))))
    for function in (logits, torch.compile(logits, backend="eager", fullgraph=True)):
        torch.testing.assert_close(function(stack, TOKENS), expected, atol=1e-4, rtol=1e-4)
    meta = {name: value.detach().to("meta").requires_grad_() for name, value in stack.items()}
    logits(meta, TOKENS.to("meta")).sum().backward()
    assert all(value.grad.shape == value.shape for value in meta.values())
