import itertools

import numpy as np
import pytest
import torch

import mixlens as ml
from mixlens.models.lens import config_of, filled, parameters_of
from mixlens.models.transformer import Transformer
from tests.both_versions import rotated_in, scores_in

ROTARY = {"positional_embedding_type": "rotary", "rotary_dim": 4}
CONFIGS = [
    {},
    ROTARY | {"normalization_type": "RMS", "rotary_dim": 2},
    ROTARY | {"n_heads": 4, "n_key_value_heads": 2, "rotary_adjacent_pairs": True},
    {"normalization_type": None, "attn_only": True, "scale_attn_by_inverse_layer_idx": True},
    {"normalization_type": "LNPre", "post_embedding_ln": True},
]
PROMPTS = torch.randint(7, (5, 9), generator=torch.Generator().manual_seed(0))
PAIRS = torch.tensor(list(itertools.product(range(7), repeat=2)))


def cache_of_path(model, tokens, scales, through=None, back=1, mlps=False):
    """Plain hooks that leave only the path of a table, and fix the later norms' scales."""

    others = model.run_with_cache(PROMPTS)[1]["z", 0].mean(dim=(0, 1)) * mlps

    def only_head(z, hook):
        return z.where(torch.tensor([[head == through] for head in range(z.shape[2])]), others)

    def looks_back(pattern, hook):
        return torch.eye(pattern.shape[-1]).roll(-back, 1).expand_as(pattern)

    hooks = [("blocks.0.attn.hook_z", only_head)]
    hooks += [("blocks.0.hook_mlp_out", lambda x, hook: 0 * x)] * (
        not model.cfg.attn_only and not mlps
    )
    hooks += [("blocks.0.attn.hook_pattern", looks_back)] * (through is not None)
    if model.cfg.normalization_type and not mlps:
        hooks.append(("blocks.1.ln1.hook_scale", lambda x, hook: 0 * x + float(scales[1])))
    with model.hooks(hooks), torch.no_grad():
        return model.run_with_cache(tokens)[1]


@pytest.mark.parametrize("fields", CONFIGS)
def test_scores_are_transformer_lens_own(random_model, fields):
    model = random_model(**fields)
    result = ml.qk_table(model, PROMPTS, mlps=False, offsets=[1, 3], position=6)
    intact = model.run_with_cache(PROMPTS)[1]
    if model.cfg.normalization_type:
        assert result["norm_scale"][1] == pytest.approx(intact["scale", 1, "ln1"].median().item())
    for offset in (1, 3):
        tokens = torch.zeros(49, 7, dtype=torch.long)
        tokens[:, [6, 6 - offset]] = PAIRS
        cache = cache_of_path(model, tokens, result["norm_scale"])
        scores = torch.cat([scores_in(model, cache, i)[:, :, 6, 6 - offset] for i in (0, 1)], dim=1)
        table = result["score"].sel(offset=offset)
        np.testing.assert_allclose(table, scores.T.reshape(-1, 7, 7), atol=1e-5)


@pytest.mark.parametrize("fields", CONFIGS[:3])
def test_keys_through_an_earlier_head_are_transformer_lens_own(random_model, fields):
    model = random_model(**fields)
    with torch.no_grad():
        model.W_E[0] = 0  # the key's own token, which the table leaves out
    result = ml.qk_table(model, PROMPTS, through="0.1", back=2, mlps=False, offsets=3, position=6)
    tokens = torch.zeros(49, 7, dtype=torch.long)
    tokens[:, [6, 1]] = PAIRS
    keys = cache_of_path(model, tokens, result["norm_scale"], through=1, back=2)
    queries = cache_of_path(model, tokens, result["norm_scale"])
    q, k = rotated_in(model, queries, 1, "q"), rotated_in(model, keys, 1, "k")
    k = k.repeat_interleave(q.shape[2] // k.shape[2], dim=2)
    scores = (q[:, 6] * k[:, 3]).sum(dim=-1).T.reshape(-1, 7, 7) / 2
    np.testing.assert_allclose(result["score"].sel(offset=3), scores, atol=1e-5)


@pytest.mark.parametrize("fields", [{}, {"parallel_attn_mlp": True}])
def test_paths_through_the_mlp_are_averaged_over_the_other_token(random_model, fields):
    model, tokens = random_model(**fields), torch.zeros(49, 7, dtype=torch.long)
    result = ml.qk_table(model, PROMPTS, through="0.1", offsets=3, position=6)
    tokens[:, [2, 3]] = tokens[:, [5, 6]] = PAIRS
    cache = cache_of_path(model, tokens, result["norm_scale"], through=1, mlps=True)
    queries = cache["q", 1][:, 6].unflatten(0, (7, 7)).mean(dim=0)
    keys = cache["k", 1][:, 3].unflatten(0, (7, 7)).mean(dim=1)
    scores = torch.einsum("qhe,khe->hqk", queries, keys) / 2
    np.testing.assert_allclose(result["score"].sel(offset=3), scores, atol=1e-5)


@pytest.mark.parametrize("fields", CONFIGS)
def test_logits_are_what_attending_to_the_token_adds(random_model, fields):
    model = random_model(**fields)
    result = ml.ov_table(model, PROMPTS, mlps=False, position=2)
    cache = cache_of_path(model, torch.arange(7)[:, None].repeat(1, 3), result["norm_scale"])
    values = torch.cat([cache["v", layer][:, 2] for layer in (0, 1)], dim=1)
    values = values.repeat_interleave(2 * model.cfg.n_heads // values.shape[1], dim=1)
    written = torch.einsum("the,hed->htd", values, model.W_O.flatten(0, 1))
    norm, scale = getattr(model, "ln_final", torch.nn.Identity()), result["norm_scale"][2].item()
    fixed = [("ln_final.hook_scale", lambda x, hook: 0 * x + scale)]
    with model.hooks(fixed if model.cfg.normalization_type else []), torch.no_grad():
        added = model.unembed(norm(written)) - model.unembed(norm(0 * written))
    np.testing.assert_allclose(result["logit"], added - added.mean(2, keepdim=True), atol=1e-5)
    some = ml.ov_table(model, PROMPTS, mlps=False, position=2, heads="1.1", vocabulary=[5, 2])[
        "logit"
    ]
    np.testing.assert_allclose(some, result["logit"][[model.cfg.n_heads + 1], [5, 2], [5, 2]])


def test_the_planted_induction_head_matches_only_through_the_previous_token_head():
    model, task = ml.circuits.induction_model(inert=1), ml.MarkovMixture(n_states=4)

    def table(through):
        result = ml.qk_table(model, task, heads="1.0", through=through, n_sequences=2)
        return result["score"].squeeze()

    np.testing.assert_allclose(table("0.0"), 10 * np.eye(4), atol=0.01)
    np.testing.assert_allclose([table(head).std("key") for head in ("0.1", None)], 0, atol=0.01)
    previous = ml.qk_table(model, task, heads="0.0", offsets=range(9), n_sequences=2)["score"]
    assert (previous.idxmax("offset") == 1).all()


def test_the_planted_retrieval_head_holds_each_chains_evidence_only_through_the_mlp():
    task = ml.MarkovMixture(4, 4)
    model = ml.circuits.retrieval_model(task)
    with torch.no_grad():
        model.W_U[:] = model.W_O[1, 0, :4].T  # now the logits read the task vector
    options = {"heads": "1.0", "through": "0.0", "n_sequences": 2}
    evidence = task.matrices.log().mean(dim=2).T
    table = ml.ov_table(model, task, **options)["logit"][0]
    np.testing.assert_allclose(table, evidence - evidence.mean(dim=1, keepdim=True), atol=0.01)
    without = ml.ov_table(model, task, mlps=False, **options)
    assert abs(without["logit"]).max() < 1e-6


def test_a_copying_head_has_a_diagonal_and_retrieval_has_no_direct_path():
    task = ml.MarkovMixture(4, 4)
    model = ml.circuits.retrieval_model(task)
    pooling = ml.qk_table(model, task, through="0.0", n_sequences=2)["score"].std("key")
    assert pooling.sel(part="1.0").max() == 0
    assert pooling.sel(part="1.1").min() > 0.01
    assert abs(ml.ov_table(model, task, n_sequences=2)["logit"]).max() < 1e-6
    with torch.no_grad():
        model.W_U[4:8] = 3 * torch.eye(4)  # now the logits read the copy of the previous token
    result = ml.ov_table(model, task, n_sequences=2)
    np.testing.assert_allclose(result["logit"].sel(part="0.0"), 3 * (np.eye(4) - 0.25), atol=0.01)
    assert ml.plots.ov_table(result).get_title() == "head 0.0"


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"d_vocab": 3000}, {}, "past the limit.*vocabulary"),
        ({"use_qk_norm": True}, {}, "use_qk_norm"),
        ({"positional_embedding_type": "alibi"}, {}, "alibi positions"),
        ({}, {"vocabulary": [1, -1]}, "has -1.*0 to 6"),
        ({}, {"vocabulary": [1, 1]}, "repeats"),
        ({}, {"heads": "mlp0"}, "name attention heads"),
        ({}, {"through": "1.0"}, "later layers"),
        ({}, {"through": "0.0", "heads": "0.1"}, "later layers"),
        ({}, {"offsets": 9}, "position -1"),
        ({}, {"offsets": -1}, "causal"),
        ({}, {"position": 40}, "position 40"),
    ],
)
def test_refusals(random_model, fields, options, message):
    with pytest.raises(ml.MixlensError, match=message):
        ml.qk_table(random_model(**fields), PROMPTS, **options)


def test_edits_and_hooks_are_refused_by_name(random_model):
    model = random_model()
    with pytest.raises(ml.MixlensError, match=r"Knockout.*0\.1"):
        ml.ov_table(ml.Knockout("0.1", ablation="zero").apply(model, PROMPTS), PROMPTS)
    model.blocks[0].attn.hook_z.add_hook(lambda z, hook: 2 * z)
    with pytest.raises(ml.MixlensError, match="hooks"):
        ml.composition_scores(model)


@pytest.mark.parametrize("adjacent", [False, True])
def test_rotated_scores_give_the_attention_of_any_kind_of_model(random_model, adjacent):
    model = random_model(**ROTARY, d_head=8, rotary_adjacent_pairs=adjacent)
    ours = filled(Transformer(config_of(model)), config_of(model), parameters_of(model))
    tokens = torch.zeros(49, 7, dtype=torch.long)
    tokens[:, [6, 3]] = PAIRS
    logs = model.run_with_cache(tokens)[1]["blocks.0.attn.hook_pattern"][:, :, 6].log()
    expected = (logs[..., 3] - logs[..., 6]).T.reshape(-1, 7, 7)
    for each in (model, ours):
        table = ml.qk_table(each, PROMPTS, heads="0.*", offsets=[0, 3], position=6)["score"].values
        differences = table[:, 1] - table[:, 0].diagonal(axis1=1, axis2=2)[:, :, None]
        np.testing.assert_allclose(differences, expected, atol=1e-4)
