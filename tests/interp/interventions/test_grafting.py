import pytest
import torch

import mixlens as ml
from mixlens.models.lens import parameters_of, set_parameters

TOKENS = torch.randint(7, (5, 6), generator=torch.Generator().manual_seed(0))


def by_state_dict(model, donor, whole=(), rows=()):
    """The graft by hand: tensors whose names begin with one of `whole`, and single `rows`."""
    own, other = (
        {k: v.detach().clone() for k, v in parameters_of(model).items()},
        parameters_of(donor),
    )
    own |= {name: value for name, value in other.items() if name.startswith(whole)}
    for name, row in rows:
        own[name][row] = other[name][row]
    return own


def head(layer, index, leaves="W_Q W_K W_V W_O b_Q b_K b_V"):
    return [(f"blocks.{layer}.attn.{leaf}", index) for leaf in leaves.split()]


@pytest.mark.parametrize(
    ("parts", "whole", "rows", "fields"),
    [
        ("mlp1", ("blocks.1.mlp.", "blocks.1.ln2."), [], {}),
        ((0, 1), (), head(0, 1), {}),
        ("1.*", ("blocks.1.attn.", "blocks.1.ln1."), [], {}),
        (["embed", "1.0"], ("embed.", "pos_embed."), head(1, 0), {}),
        ("Unembed", ("unembed.", "ln_final."), [], {}),
        ("embed *.* mlp* unembed", ("",), [], {}),
        ("0.1", (), head(0, 1, "W_Q W_O b_Q"), {"n_heads": 4, "n_key_value_heads": 2}),
    ],
)
def test_a_graft_equals_an_edited_state_dict(random_model, parts, whole, rows, fields):
    model, donor, expected = (random_model(seed, **fields) for seed in (0, 1, 2))
    set_parameters(expected, by_state_dict(model, donor, whole, rows))
    grafted = ml.graft(model, donor, parts)
    torch.testing.assert_close(grafted.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert torch.equal(grafted(TOKENS), expected(TOKENS))


def test_the_inputs_share_nothing_with_the_graft_and_hooks_are_kept(random_model):
    model, donor = random_model(0), random_model(1)
    model.add_hook("blocks.0.hook_mlp_out", lambda x, hook: 0 * x)
    before, state = [each(TOKENS) for each in (model, donor)], torch.get_rng_state()
    grafted = ml.graft(model, donor, "mlp0")
    assert torch.equal(grafted(TOKENS), before[0])  # the hook hides the only change
    grafted.reset_hooks()
    assert not torch.equal(grafted(TOKENS), before[0])
    grafted.cfg.use_hook_mlp_in = True
    for parameter in grafted.parameters():
        parameter.data.zero_()
    torch.testing.assert_close([model(TOKENS), donor(TOKENS)], before, rtol=0, atol=0)
    assert not model.cfg.use_hook_mlp_in
    assert torch.equal(state, torch.get_rng_state())


def test_provenance_lists_the_grafts(random_model):
    def source(predictor):
        return ml.provenance(ml.loss(predictor, TOKENS))["source"]

    model, donor = random_model(0), random_model(1)
    twice = ml.graft(ml.graft(model, donor, "mlp1"), donor, "0.1 embed")
    first, second = source(ml.Knockout("0.0", ablation="zero").apply(twice))["grafts"]
    digests = [source(each)["weights_digest"] for each in (model, donor)]
    assert list(first.values()) == ["mlp1", *digests]
    assert second["parts"] == "embed 0.1"
    assert "grafts" not in source(model)


@pytest.mark.parametrize(
    ("fields", "parts", "message"),
    [
        ({"d_mlp": 8}, "0.0", "d_mlp is 24 against 8"),
        ({"act_fn": "gelu"}, "0.0", "act_fn is relu against gelu"),
        ({}, "embed 0.2", "there is no 0.2"),
        ({}, "embedding", "doesn't name a part"),
        ({}, "", "names no part"),
        ({}, "all but embed", "can't go with embed|doesn't name a part"),
    ],
)
def test_bad_grafts_are_refused(random_model, fields, parts, message):
    with pytest.raises(ml.MixlensError, match=message):
        ml.graft(random_model(), random_model(1, **fields), parts)


def test_an_edited_model_is_refused(random_model):
    without = ml.Knockout("0.0", ablation="zero").apply(random_model())
    with pytest.raises(ml.MixlensError, match="and then apply any intervention"):
        ml.graft(without, random_model(), "mlp0")
