import pytest
import torch
from torch.testing import assert_close

from mixlens.models.forward.backend import Pointwise, Site
from mixlens.models.forward.hooked import forward_pass
from mixlens.models.forward.kernels import attention
from mixlens.models.forward.kernels.attention import KeyValueCache, attend
from mixlens.models.forward.kernels.dense import Norm, dense


def arrays_of(runs, rows, d=12, hidden=20):
    torch.manual_seed(0)
    shapes = [(rows, d), (d,), (d,), (d, hidden), (hidden,), (hidden, d), (d,)]
    return [torch.randn(runs, *shape).requires_grad_() for shape in shapes]


def mlp(x, gain, bias, *layers):
    return dense(x, Norm("LN", 1e-5, gain, bias), layers[:2], layers[2:], "gelu")


def block(*arrays):
    """Two heads of width 2, with rotary positions, behind an MLP."""
    qkv = mlp(*arrays).unflatten(-1, (3, 2, 2))
    angles = torch.arange(qkv.shape[1], device=qkv.device)[:, None]
    return attend(qkv, torch.stack([angles.cos(), angles.sin()], -1).to(qkv.dtype), causal=True)


def with_gradients(function, arrays):
    out = function(*arrays)
    return out, *torch.autograd.grad(out.square().sum(), arrays)


def assert_near(actual, expected, tolerance):
    for one, other in zip(actual, expected, strict=True):
        assert (one - other).norm() <= tolerance * other.norm()


@pytest.mark.parametrize("native", ["0", "1"])
@pytest.mark.parametrize("rows", [1, 50, 3 * 4096 + 2])
def test_each_run_of_a_stack_is_the_run_alone(monkeypatch, native, rows):
    monkeypatch.setenv("MIXLENS_NATIVE", native)
    arrays = arrays_of(3, rows)
    for array in arrays:
        array.data[1] = torch.nan
    stacked = with_gradients(mlp, arrays)
    assert all(result[1].isnan().all() for result in stacked)
    for run in (0, 2):
        alone = with_gradients(mlp, [array[run].double() for array in arrays])
        assert_near([result[run] for result in stacked], alone, 1e-5)


def test_runs_need_equal_numbers_of_rows():
    with pytest.raises(ValueError, match="3 runs can't share"):
        mlp(torch.ones(4, 12), *arrays_of(3, 1)[1:])


@pytest.mark.slow
def test_the_layers_compile_as_one_graph():
    arrays, compiled = arrays_of(2, 9), torch.compile(block, fullgraph=True, backend="aot_eager")
    assert_near(with_gradients(compiled, arrays), with_gradients(block, arrays), 1e-4)


def test_the_layers_never_read_a_value():
    arrays = [array.to("meta") for array in arrays_of(2, 9)]
    assert with_gradients(block, arrays)[0].shape == (2, 9, 2, 2)


def test_autocast_rounds_the_products_only():
    arrays = arrays_of(2, 9)
    arrays[0].data += 1000  # bfloat16 would lose x before the norm
    with torch.autocast("cpu", torch.bfloat16):
        rounded = mlp(*arrays)
        assert block(*arrays).dtype == torch.bfloat16
    assert rounded.dtype == torch.float32
    assert 1e-4 < (rounded - mlp(*arrays)).norm() / rounded.norm() < 2e-2


def test_a_batch_past_the_limit_is_attended_in_parts(monkeypatch):
    qkv = torch.randn(5, 4, 3, 2, 3, generator=torch.Generator().manual_seed(0))
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    monkeypatch.setattr(attention, "_LARGEST_BATCH", 2)
    assert_close(attend(qkv, None, causal=False), ((q @ k.mT).softmax(-1) @ v).transpose(1, 2))


@pytest.mark.parametrize("positions", ["standard", "rotary"])
@torch.no_grad()
def test_a_string_read_in_parts_gives_the_stock_logits(random_model, positions):
    model = random_model(positional_embedding_type=positions)
    tokens = torch.randint(7, (3, 12), generator=torch.Generator().manual_seed(0))
    forward, past = forward_pass(model), [KeyValueCache(12) for _ in model.blocks]
    parts = [
        forward(part, past=past).unflatten(0, (3, -1)) for part in tokens.split([4, 1, 6, 1], 1)
    ]
    assert_near([torch.cat(parts, dim=1)], [model(tokens)], 1e-5)


@pytest.mark.parametrize("edit", [Pointwise(torch.cos), lambda z: z.flip(1)], ids=["cos", "flip"])
@pytest.mark.parametrize("gradients", [False, True])
def test_skipping_unscored_queries_changes_no_logit(random_model, edit, gradients):
    model, site = random_model(), Site("z", 1)
    tokens = torch.randint(7, (3, 40), generator=torch.Generator().manual_seed(0))
    select = torch.arange(40) == torch.tensor([[15], [16], [39]])
    hooks = [(site.hook_name, lambda z, hook: edit(z))]
    with torch.set_grad_enabled(gradients):
        logits = (
            forward_pass(model)(tokens, select, {site: edit}),
            model.run_with_hooks(tokens, fwd_hooks=hooks)[select],
        )
    assert_near(logits[:1], logits[1:], 1e-5)
    if gradients:
        assert_near(*(torch.autograd.grad(x.square().sum(), model.W_E) for x in logits), 1e-4)
