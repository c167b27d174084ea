import functools
import os
import shutil
import warnings
from typing import get_args

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mixlens.errors import MixlensWarning
from mixlens.models.forward.backend import Site, SiteKind
from mixlens.models.forward.fused import FusedPass
from mixlens.models.forward.hooked import HookedPass, forward_pass
from mixlens.models.forward.kernels import attention, dense, native
from mixlens.models.lens import is_native_bridge
from mixlens.models.precision import threads
from tests.both_versions import with_every_hook

needs_compiler = pytest.mark.skipif(
    not shutil.which((os.environ.get("CC") or "cc").split()[0])
    or os.environ.get("MIXLENS_NATIVE") == "0",
    reason="no C compiler, or MIXLENS_NATIVE=0",
)
CONFIGS = st.fixed_dictionaries(
    {
        "n_layers": st.integers(1, 3),
        "n_heads": st.integers(1, 3),
        "d_head": st.sampled_from([4, 8, 40]),
        "d_vocab_out": st.sampled_from([2, 7]),
        "attn_only": st.booleans(),
        "act_fn": st.sampled_from(list(dense.ACTIVATIONS)),
        "normalization_type": st.sampled_from(["LN", "LNPre", "RMS", "RMSPre", None]),
        "positional_embedding_type": st.sampled_from(["standard", "rotary"]),
        "rotary_adjacent_pairs": st.booleans(),
        "rotary_dim": st.sampled_from([None, 2, 4]),
        "rotary_base": st.sampled_from([100, 10_000]),
        "attention_dir": st.sampled_from(["causal", "causal", "bidirectional"]),
        "use_attn_scale": st.booleans(),
        "scale_attn_by_inverse_layer_idx": st.booleans(),
    }
)


def tokens_of(length, rows=3):
    return torch.randint(7, (rows, length), generator=torch.Generator().manual_seed(length))


def assert_close(actual, expected):
    assert (actual - expected).abs().max() <= 1e-4 * max(1, expected.abs().max())


@settings(max_examples=60)
@given(fields=CONFIGS, length=st.integers(1, 40))
def test_fused_equals_stock_in_logits_and_gradients(random_model, fields, length):
    model, tokens = random_model(**fields), tokens_of(length)
    fused = forward_pass(model)
    assert isinstance(fused, FusedPass)
    actual, expected = fused(tokens), model(tokens).flatten(0, 1)
    assert_close(actual, expected)
    gradients = (
        torch.autograd.grad(logits.log_softmax(-1)[:, 0].mean(), list(model.parameters()))
        for logits in (actual, expected)
    )
    for pair in zip(*gradients, strict=True):
        assert_close(*pair)


@settings(max_examples=40)
@given(fields=CONFIGS, layer=st.integers(0, 2), kind=st.sampled_from(get_args(SiteKind)))
def test_an_edit_of_any_site_equals_a_hook_in_logits_and_gradient(
    random_model, fields, layer, kind
):
    fields |= {"act_fn": "gelu", "attn_only": False}
    model, tokens = random_model(**fields), tokens_of(9)
    site, strength = Site(kind, layer % fields["n_layers"]), torch.tensor(0.5, requires_grad=True)

    def edit(x, hook=None):
        return x + strength * x.flip(1).sin()

    def with_gradient(logits):
        return logits, *torch.autograd.grad(logits.square().mean(), strength)

    oracle = with_every_hook(model)
    expected = oracle.run_with_hooks(tokens, fwd_hooks=[(site.hook_name, edit)])[tokens > 2]
    expected = with_gradient(expected)
    for forward in (forward_pass(model), HookedPass(model)):
        trace = {}
        assert_close(forward(tokens, tokens > 2, trace=trace), model(tokens)[tokens > 2])
        actual = with_gradient(forward(tokens, tokens > 2, {site: edit}, trace))
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair)


@pytest.mark.parametrize(
    "fields",
    [
        {"n_key_value_heads": 1},
        {"act_fn": "solu_ln"},
        {"gated_mlp": True},
        {"parallel_attn_mlp": True},
        {"positional_embedding_type": "shortformer"},
        {"positional_embedding_type": "alibi"},
        {"use_local_attn": True, "window_size": 3, "attn_types": ["local", "global"]},
        {"output_logits_soft_cap": 1.0},
    ],
)
def test_other_configurations_take_the_hook_path(random_model, fields):
    model, tokens = random_model(**fields), tokens_of(9)
    assert isinstance(forward_pass(model), HookedPass)
    assert_close(forward_pass(model)(tokens), model(tokens).flatten(0, 1))


@needs_compiler
@pytest.mark.parametrize("d_head", [1, 2, 5, 16, 20, 32])
@pytest.mark.parametrize("scale", [0.5, 6.0])
def test_native_attention_equals_torch(d_head, scale):
    assert attention.native_kernel(d_head, torch.empty(0)), "attention.c doesn't compile"
    torch.manual_seed(d_head)
    for length in (1, 15, 16, 17, 70):
        qkv = (scale * torch.randn(2, length, 3, 3, d_head)).requires_grad_()
        angles, weights = torch.randn(length, d_head // 2), torch.randn(2, length, 3, d_head)
        turn = None if d_head % 2 else torch.stack([angles.cos(), angles.sin()], dim=-1)
        fast = attention.attend(qkv, turn, causal=True)
        exact = attention.attend(qkv.double(), turn if turn is None else turn.double(), causal=True)
        assert_close(fast, exact)
        assert_close(*(torch.autograd.grad((z * weights).sum(), qkv)[0] for z in (fast, exact)))


def test_native_attention_does_not_hide_nan():
    qkv = torch.ones(1, 20, 3, 1, 4)
    qkv[0, 5, 0] = torch.nan
    assert attention.attend(qkv, None, causal=True)[0, 5].isnan().all()


def test_missing_compiler_falls_back_silently(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with warnings.catch_warnings(action="error"):
        assert native._load.__wrapped__("dense", ()) is None


@needs_compiler
def test_a_failing_compiler_warns_once_with_its_message(monkeypatch, tmp_path):
    for name in ("dense.c", "attention.c", "vectors.h"):
        (tmp_path / name).write_text("int broken( {\n")
    monkeypatch.setattr(native, "_FOLDER", tmp_path)
    monkeypatch.setattr(native, "_failed_compilers", set())
    with pytest.warns(MixlensWarning, match=r"dense\.c:1:\d+: error.*MIXLENS_NATIVE=0") as caught:
        kernels = [native._load.__wrapped__(name, ()) for name in ("dense", "attention")]
    assert kernels == [None, None]
    assert len(caught) == 1


@needs_compiler
@settings(max_examples=80)
@given(
    sizes=st.tuples(st.integers(1, 220), st.integers(3, 70), st.integers(2, 150)),
    kind=st.sampled_from([None, "LN", "LNPre", "RMS"]),
    act_fn=st.sampled_from([None, *dense.ACTIVATIONS]),
    count=st.integers(1, 2),
)
def test_native_dense_equals_torch(sizes, kind, act_fn, count):
    assert native.kernel("dense", torch.empty(0)), "dense.c doesn't compile"
    torch.manual_seed(0)
    rows, d, hidden = sizes
    shapes = [(rows, d), (d,), (d,), (d, hidden), (hidden,), (hidden, d), (d,)]
    arrays = [torch.randn(shape) for shape in shapes]

    def outputs(dtype):
        x, gain, bias, *layers = (array.to(dtype).requires_grad_() for array in arrays)
        norm = dense.Norm(kind, 1e-3, *{"LN": [gain, bias], "RMS": [gain]}.get(kind, []))
        with threads(count):
            y = dense.dense(x, norm, layers[:2], act_fn and layers[2:], act_fn or "relu")
            wanted = [x, gain, bias, *layers]
            return y, *torch.autograd.grad(y.square().sum(), wanted, materialize_grads=True)

    for pair in zip(outputs(torch.float32), outputs(torch.float64), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("act_fn", list(dense.ACTIVATIONS))
def test_native_dense_does_not_hide_nan(act_fn):
    first = torch.full((2, 3), torch.nan), torch.zeros(3)
    second = torch.ones(3, 2), torch.zeros(2)
    assert dense.dense(torch.ones(4, 2), dense.NO_NORM, first, second, act_fn).isnan().all()


@pytest.mark.hooked_transformer
@pytest.mark.parametrize(
    "edit",
    [
        lambda model: setattr(model, "ln_final", torch.nn.Identity()),
        lambda model: setattr(model.blocks[1].attn, "attn_scale", 8.0),
        lambda model: setattr(model.blocks[0].mlp, "act_fn", torch.tanh),
        lambda model: setattr(model, "blocks", model.blocks[:1]),
    ],
)
def test_a_model_edited_by_hand_runs_as_it_is(random_model, edit):
    model, tokens = random_model(), tokens_of(9)
    edit(model)
    assert_close(forward_pass(model)(tokens), model(tokens).flatten(0, 1))


@pytest.mark.bridge
@pytest.mark.parametrize(
    "edit",
    [
        lambda native: setattr(native, "ln_out", torch.nn.Identity()),
        lambda native: setattr(native.layers[1].attn.original_component, "scale", 8.0),
        lambda native: setattr(native.layers[0].attn.original_component, "causal", False),
        lambda native: setattr(native, "layers", native.layers[:1]),
    ],
)
def test_a_bridge_edited_by_hand_runs_as_it_is(random_model, edit):
    model, tokens = random_model(), tokens_of(9)
    before = model(tokens)
    edit(model.original_model)
    assert (model(tokens) - before).abs().max() > 1e-2
    assert_close(forward_pass(model)(tokens), model(tokens).flatten(0, 1))


def late(output):
    """Changes only the positions from 20 on, which a short trial doesn't reach."""
    return torch.cat([output[:, :20], 2 * output[:, 20:]], dim=1)


def edit_a_table(model, monkeypatch, request):
    if is_native_bridge(model):
        model.original_model.rotary.sin_cached[32:] = 0
    else:
        model.blocks[1].attn.rotary_sin[32:] = 0


def add_a_global_hook(model, monkeypatch, request):
    def hook(module, inputs, output):
        return late(output) if module is model.blocks[0].mlp else None

    request.addfinalizer(torch.nn.modules.module.register_module_forward_hook(hook).remove)


def add_a_global_pre_hook(model, monkeypatch, request):
    def hook(module, inputs):
        return late(inputs[0]) if module is model.blocks[0].mlp else None

    request.addfinalizer(torch.nn.modules.module.register_module_forward_pre_hook(hook).remove)


def patch_a_method(model, monkeypatch, request):
    mlp = getattr(model.blocks[0].mlp, "original_component", model.blocks[0].mlp)
    forward = mlp.forward
    mlp.forward = lambda x: late(forward(x))


def patch_a_class(model, monkeypatch, request):
    forward = type(model.blocks[0].mlp).forward
    patched = functools.wraps(forward)(lambda self, x: late(forward(self, x)))
    monkeypatch.setattr(type(model.blocks[0].mlp), "forward", patched)


def replace_the_activation(model, monkeypatch, request):
    mlp = model.blocks[0].mlp
    place = (mlp.original_component, "act") if is_native_bridge(model) else (mlp, "act_fn")
    setattr(*place, lambda x: late(x.relu()))


def add_a_window(model, monkeypatch, request):
    attention = model.blocks[0].attn
    if is_native_bridge(model):
        attention.original_component.causal_mask |= torch.ones(40, 40, dtype=torch.bool).tril(-20)
    else:
        attention.cfg = type(model.cfg)(**model.cfg.to_dict() | {"window_size": 20})
        attention.attn_type = "local"


@pytest.mark.parametrize(
    "edit",
    [
        *(edit_a_table, add_a_global_hook, add_a_global_pre_hook, patch_a_method, patch_a_class),
        *(replace_the_activation, add_a_window),
    ],
)
def test_an_edit_that_acts_only_at_later_positions(random_model, monkeypatch, request, edit):
    model, tokens = random_model(positional_embedding_type="rotary"), tokens_of(40)
    before = model(tokens)
    assert isinstance(forward_pass(model), FusedPass)
    edit(model, monkeypatch, request)
    after = model(tokens)
    assert_close(after[:, :20], before[:, :20])
    assert (after - before).abs().max() > 1e-2
    assert_close(forward_pass(model)(tokens), after.flatten(0, 1))


def test_a_truncated_kernel_is_built_again(monkeypatch, tmp_path):
    if not native.compiler():
        pytest.skip("no C compiler")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (source := tmp_path / "seven.c").write_text("int seven(void) { return 7; }")
    native._library(source, native.compiler())
    [cached] = tmp_path.glob("mixlens/*.so")
    size = cached.stat().st_size
    os.truncate(cached, size // 3)
    assert native._library(source, native.compiler()).seven() == 7
    assert cached.stat().st_size == size
