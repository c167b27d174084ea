"""Our own model against TransformerLens's, on whichever version is installed."""

import copy
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import mixlens as ml
from mixlens.interp.lift import weights_digest
from mixlens.models import lens
from mixlens.models.forward.fused import FusedPass
from mixlens.models.forward.hooked import forward_pass
from mixlens.models.lens_config import LensConfig
from mixlens.models.training.stack import initial_model
from mixlens.models.transformer import Transformer

TASK = ml.MarkovMixture(length=24)
TOKENS = torch.randint(4, (6, 24), generator=torch.Generator().manual_seed(0))
SIZES = {"n_layers": 2, "d_model": 16, "n_heads": 2, "d_head": 4, "n_ctx": 24, "d_vocab": 4}
ARCHITECTURES = st.fixed_dictionaries(
    {
        "n_layers": st.integers(1, 2),
        "n_heads": st.sampled_from([1, 4]),
        "d_head": st.sampled_from([None, 6]),
        "attn_only": st.booleans(),
        "act_fn": st.sampled_from(["relu", "gelu", "gelu_new", "silu"]),
        "normalization_type": st.sampled_from(["LN", "RMS", "none"]),
        "eps": st.sampled_from([1e-5, 0.1]),
        "positional_embedding_type": st.sampled_from(["rotary"] * 3 + ["learned", "sinusoidal"]),
        "rotary_base": st.sampled_from([7, 10_000]),
        "rotary_adjacent_pairs": st.booleans(),
        "heads": st.sampled_from(["concatenated", "averaged"]),
    }
)


def randomised(model):
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for value in model.parameters():
            value.add_(torch.randn(value.shape, generator=generator), alpha=0.15)
    return model


def own_bridge(**fields):
    """As a user builds one, which both versions can."""
    with lens.transformer_lens():
        from transformer_lens.model_bridge import TransformerBridge

        return randomised(TransformerBridge.boot_native(SIZES | {"seed": 0} | fields)).eval()


@given(fields=ARCHITECTURES, real=st.booleans())
def test_transformer_lens_gives_our_logits_and_our_weights_back(fields, real):
    task = ml.RegressionMixture() if real else TASK
    ours = randomised(initial_model(task, ml.ModelConfig(d_model=16, **fields)))
    theirs, tokens = lens.lens_model(ours), task.sample(3, seed=0).tokens
    assert lens.is_lens_model(theirs)
    assert lens.is_hooked_transformer(theirs) == lens.has_hooked_transformer()
    assert_close(theirs(tokens), ours(tokens), atol=1e-4, rtol=1e-5)
    assert isinstance(forward_pass(theirs), FusedPass)
    assert_close(lens.parameters_of(theirs), dict(ours.named_parameters()), atol=0, rtol=0)
    assert weights_digest(theirs) == weights_digest(ours)


@pytest.mark.hooked_transformer
@given(fields=ARCHITECTURES)
def test_our_state_dict_is_that_of_a_hooked_transformer(fields):
    ours = initial_model(TASK, ml.ModelConfig(**fields))
    theirs = lens.lens_model(ours).state_dict()
    assert list(ours.state_dict()) == list(theirs)
    assert_close(ours.state_dict(), theirs, atol=0, rtol=0)


@pytest.mark.hooked_transformer
def test_our_config_has_the_defaults_of_a_hooked_transformer():
    with lens.transformer_lens() as package:
        theirs = vars(package.HookedTransformerConfig(**SIZES, initializer_range=0.1))
    ours = vars(LensConfig(**SIZES, initializer_range=0.1))
    assert ours == {name: theirs.get(name, ours[name]) for name in ours}


@pytest.mark.parametrize(
    "fields",
    [
        {"use_attn_scale": False},
        {"attn_scale": 1.0, "scale_attn_by_inverse_layer_idx": True},
        {"attn_scale": 3.0, "act_fn": "gelu_pytorch_tanh"},
        {"positional_embedding_type": "rotary", "d_head": 8, "rotary_dim": 4},
        {"attention_dir": "bidirectional", "normalization_type": "LNPre", "act_fn": "solu"},
        {"dtype": torch.float64},
    ],
)
def test_settings_that_a_bridge_would_ignore_are_kept(fields):
    ours = randomised(Transformer(LensConfig(**SIZES | fields)))
    assert_close(lens.lens_model(ours)(TOKENS), ours(TOKENS), atol=1e-5, rtol=0)


@pytest.mark.bridge
@pytest.mark.parametrize(
    "fields",
    [
        {"parallel_attn_mlp": True},
        {"positional_embedding_type": "alibi"},
        {"use_local_attn": True, "window_size": 3, "attn_types": ["local", "global"]},
        {"act_fn": "relu2"},
        {"rotary_base": 2.5},
    ],
)
def test_what_a_bridge_cannot_compute_is_refused(fields):
    with pytest.raises(ml.MixlensError, match=f"4 can't build a model with {next(iter(fields))}"):
        lens.empty_model(SIZES | fields)


BRIDGES = [
    {},
    {"positional_embedding_type": "rotary", "normalization_type": "RMS", "use_attn_scale": False},
    {"positional_embedding_type": "rotary", "n_key_value_heads": 1, "gated_mlp": True},
]


@pytest.mark.parametrize("fields", BRIDGES)
@pytest.mark.parametrize("as_dict", [True, False])
def test_a_saved_bridge_opens(tmp_path, fields, as_dict):
    bridge = own_bridge(**fields)
    config = bridge.cfg.to_dict() if as_dict else bridge.cfg
    torch.save({"model": bridge.state_dict(), "cfg": config}, tmp_path / "bridge.pt")
    assert_close(ml.load_checkpoint(tmp_path / "bridge.pt")(TOKENS), bridge(TOKENS))


def test_a_saved_bridge_needs_its_heads_and_must_be_native(tmp_path):
    bridge = own_bridge()
    torch.save(bridge.state_dict(), path := tmp_path / "bridge.pt")
    with pytest.raises(ml.MixlensError, match=r'"n_heads": "\?"'):
        ml.load_checkpoint(path, {"act_fn": "relu"})
    with pytest.raises(ml.MixlensError, match="n_heads"):
        ml.load_checkpoint(path, SIZES | {"n_heads": 3})
    with pytest.raises(ml.MixlensError, match="architecture = 'OPTForCausalLM'"):
        ml.load_checkpoint(path, bridge.cfg.to_dict() | {"architecture": "OPTForCausalLM"})


@pytest.mark.parametrize("fields", BRIDGES)
@pytest.mark.parametrize("hooked", [False, True])
def test_a_users_bridge_is_knocked_out_as_by_its_hooks(fields, hooked):
    bridge = own_bridge(**fields)
    bridge(TOKENS)  # the first pass adds hooks of its own
    if hooked:
        bridge.add_hook("blocks.0.hook_mlp_out", lambda x, hook: 3 * x)
    assert isinstance(forward_pass(bridge), FusedPass) == (not hooked and "gated_mlp" not in fields)
    knocked_out = ml.Knockout("1.0", ablation="zero").apply(bridge, TOKENS)(TOKENS)
    bridge.add_hook("blocks.1.attn.hook_z", lambda z, hook: z * torch.tensor([[0], [1]]))
    assert_close(knocked_out, bridge(TOKENS), atol=1e-5, rtol=0)


def test_a_qk_table_has_the_scaled_frequencies_of_a_bridge():
    with lens.transformer_lens():
        from transformer_lens.config import TransformerBridgeConfig
        from transformer_lens.model_bridge import TransformerBridge

        cfg = TransformerBridgeConfig(**SIZES, positional_embedding_type="rotary", seed=0)
        cfg.rope_scaling = {"type": "linear", "factor": 4.0}
        bridge = randomised(TransformerBridge.boot_native(cfg)).eval()
    tokens = torch.tensor([[1, 2, 3, 0, 1, 2]])
    scores = bridge.run_with_cache(tokens)[1]["blocks.0.attn.hook_pattern"][0, 1, 5].log()
    table = ml.qk_table(bridge, tokens, heads="0.1", offsets=[5, 2])["score"].values[0, :, 2]
    assert table[0, 1] - table[1, 0] == pytest.approx(float(scores[0] - scores[3]), abs=1e-4)


def test_training_starts_from_a_users_bridge(tmp_path):
    bridge = own_bridge(**BRIDGES[1])
    run = ml.train(TASK, tmp_path / "run", init=bridge, steps=1)
    assert_close(run.load(0)(TOKENS), bridge(TOKENS), atol=1e-5, rtol=0)
    bridge.add_hook("blocks.0.hook_mlp_out", lambda x, hook: 3 * x)
    with pytest.raises(ml.MixlensError, match="has hooks"):
        ml.train(TASK, tmp_path / "hooked", init=bridge, steps=1)


def test_a_loaded_model_goes_on_as_its_checkpoint(tmp_path):
    run = ml.train(TASK, tmp_path / "first", steps=2)
    again = ml.train(TASK, tmp_path / "second", init=copy.deepcopy(run.load()), steps=1)
    assert again.record["settings"]["model"] == run.record["settings"]["model"]
    assert_close(again.predictor(0).state_dict(), run.predictor().state_dict(), atol=0, rtol=0)


@pytest.mark.slow
def test_training_and_analysing_a_run_import_no_transformer_lens(tmp_path):
    program = """
import sys
import mixlens as ml
run = ml.train(ml.MarkovMixture(length=16), "run", steps=1)
for analysis in (ml.knockout, ml.pattern_scores, ml.qk_table, ml.graft_sweep):
    analysis(run, n_sequences=20)
ml.circuits.discover(run, n_sequences=20, edges=True)
assert not {"transformer_lens", "transformers"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
