import json

import numpy as np
import pytest
import torch
from torch import nn

import mixlens as ml
from mixlens.errors import MixlensError
from mixlens.interp.calling import Caller, Chunk
from mixlens.models.forward.backend import Site
from mixlens.models.forward.dispatch import backend_for
from tests.own_models import GPT, NAMES, Block
from tests.tiny_families import (
    loss_without_head,
    loss_without_output,
    next_tokens,
    plain_loss,
    prompts,
)

pytestmark = pytest.mark.filterwarnings("ignore::mixlens.errors.MixlensWarning")

ROWS = prompts([12, 12, 9, 5])
TORCHS_NAMES = {"heads": "layers.*.self_attn.out_proj", "n_heads": 2, "mlps": "layers.*.linear2"}


def assert_equals_plain_hooks(module, **names):
    result = ml.ablate(
        ml.wrap(module, **names),
        ROWS,
        ["0.1", "1.1", "2.1"],
        ablation="zero",
        labels=next_tokens(ROWS),
    )
    expected = [loss_without_head(module, ROWS, f"blocks.{i}.attn.c_proj", 1) for i in range(3)]
    assert result["baseline"] == pytest.approx(plain_loss(module, ROWS), abs=1e-5)
    np.testing.assert_allclose(result["baseline"] + result["effect"], expected, atol=1e-5)


class Pizza(nn.Module):
    """Zhong et al.'s model, whose attention is c · softmax + (1 − c), with no causal mask."""

    def __init__(self, weights, c):
        super().__init__()
        self.w, self.c = {name.rpartition(".")[2]: w for name, w in weights.items()}, c
        self.out = nn.Linear(128, 128, bias=False)
        self.out.weight.data = self.w["W_O"]

    def forward(self, tokens):
        w = self.w
        x = w["W_E"].T[tokens] + w["W_pos"][: tokens.shape[1]]
        q, k, v = (torch.einsum("hed,bpd->bhpe", w[f"W_{name}"], x) for name in "QKV")
        pattern = self.c * (q @ k.mT / 32**0.5).softmax(dim=-1) + 1 - self.c
        x = x + self.out((pattern @ v).transpose(1, 2).flatten(2))
        x = x + (x @ w["W_in"].T + w["b_in"]).relu() @ w["W_out"].T + w["b_out"]
        return x @ w["W_U"]


def test_pizza(real):
    folder = real / "pizza"
    weights = torch.load(folder / "model_p99zdpze5l.pt", "cpu", weights_only=True)
    c = json.loads((folder / "config_p99zdpze5l.json").read_text())["attn_coeff"]
    model = ml.wrap(Pizza(weights, c), heads="out", n_heads=4)
    tokens, labels = (np.load(folder / f"{name}.npy") for name in ("tokens", "labels"))
    result = ml.knockout(model, tokens, labels=labels, positions=-1, ablation="zero")
    assert result["effect"].sel(layer=0, head=0) == pytest.approx(0.0171, abs=1e-4)
    assert result["baseline"] < 1e-6
    with pytest.raises(MixlensError, match="isn't one plain softmax"):
        ml.attention_maps(model, tokens)
    with pytest.raises(MixlensError, match=r"failed on tokens from 1 to 70 of shape \[1, 2\]"):
        ml.loss(model, [[1, 70]], labels=[3], positions=-1)


def test_a_plain_module_needs_no_names():
    assert_equals_plain_hooks(module := GPT())
    result = ml.ablate(ml.wrap(module), ROWS, "mlp1", ablation="zero")
    expected = loss_without_output(module, ROWS, "blocks.1.mlp")
    assert (result["baseline"] + result["effect"]).item() == pytest.approx(expected, abs=1e-5)


class UNet(GPT):
    def forward(self, tokens):
        first = self.blocks[0](self.embed(tokens))
        return self.head(self.blocks[2](self.blocks[1](first)) + first)


class ByLength(GPT):
    def embed(self, tokens):
        return super().embed(tokens) * (1 + (tokens.shape[1] > 10))


class InPlace(Block):
    def forward(self, x):
        x += self.attn(self.ln_1(x))
        x += self.mlp(self.ln_2(x))
        return x


class SharesValues(GPT):
    """The first layer leaves a tensor in an attribute, for the last to read."""

    def __init__(self):
        super().__init__()
        first, last = self.blocks[0], self.blocks[2]

        def keep(x):
            self.kept = Block.forward(first, x)
            return self.kept

        first.forward, last.forward = keep, lambda x: Block.forward(last, x + self.kept)


@pytest.mark.parametrize(
    "module", [GPT(causal=False), UNet(), ByLength(), GPT(block=InPlace), SharesValues()]
)
def test_shortcuts_that_would_be_wrong_are_not_taken(module):
    assert_equals_plain_hooks(module, **NAMES)


class WeakSkip(GPT):
    def forward(self, tokens):
        first = self.blocks[0](self.embed(tokens))
        return self.head(self.blocks[2](self.blocks[1](first)) + 0.05 * first)


@pytest.mark.parametrize("layers", [3, 1])
def test_half_precision_excuses_no_wrong_shortcut(layers):
    """With one layer named, its MLP isn't the last, and is needed at every position."""
    module, rows = WeakSkip().bfloat16(), prompts([10] * 6)
    heads = [f"blocks.{i}.attn.c_proj" for i in range(layers)]
    model = ml.wrap(module, heads=heads, mlps=[f"blocks.{i}.mlp" for i in range(layers)])
    with ml.computing(precision="own"):
        result = ml.ablate(model, rows, f"{layers - 1}.1", ablation="zero")
    expected = loss_without_head(module, rows, heads[-1], 1)
    assert (result["baseline"] + result["effect"]).item() == pytest.approx(expected, abs=1e-4)


def test_a_setting_that_changes_between_two_calls_is_noticed():
    model = ml.wrap(module := GPT(), **NAMES)
    layout = backend_for(model).layout
    ml.loss(model, ROWS)
    assert backend_for(model.train()).layout is layout
    for block in module.blocks:
        block.attn.causal = False
    assert ml.loss(model, ROWS, labels=next_tokens(ROWS))["loss"] == pytest.approx(
        plain_loss(module, ROWS), abs=1e-5
    )


def test_a_circuit_follows_its_model_through_training():
    class Projection(nn.Linear):
        """Not a plain linear layer, so its matrix is worked out and kept."""

    module, tokens = GPT(), torch.tensor(ROWS[:2])
    module.blocks[0].attn.c_proj.__class__ = Projection
    model, circuit = ml.wrap(module), ml.circuits.Circuit(["0.0->1.1.k", "1.1->logits"])
    applied = circuit.apply(model, ablation="zero")
    before = applied(tokens)
    with torch.no_grad():
        module.blocks[0].attn.c_proj.weight *= 3
    expected = circuit.apply(model, ablation="zero")(tokens)
    assert not torch.allclose(before, expected)
    torch.testing.assert_close(applied(tokens), expected)


class WithoutBlocks(GPT):
    """Its forward pass calls each attention and MLP, so no module takes and returns the stream."""

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = x + block.attn(block.ln_1(x))
            x = x + block.mlp(block.ln_2(x))
        return self.head(self.ln_f(x))


class MLPFirst(Block):
    def forward(self, x):
        x = x + self.mlp(self.ln_2(x))
        return x + self.attn(self.ln_1(x))


@pytest.mark.parametrize("module", [WithoutBlocks(), GPT(block=MLPFirst)])
def test_a_pass_from_the_trace_follows_the_order_of_the_parts(module):
    assert_equals_plain_hooks(module, **NAMES)
    result = ml.ablate(ml.wrap(module, **NAMES), ROWS, ["mlp1", "mlp2"], ablation="zero")
    expected = [loss_without_output(module, ROWS, f"blocks.{layer}.mlp") for layer in (1, 2)]
    np.testing.assert_allclose(result["baseline"] + result["effect"], expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["blocks", "no blocks", "torch's own"])
def test_the_layers_below_an_edit_are_reused(monkeypatch, kind):
    if kind == "torch's own":
        model = ml.wrap(module := SequenceFirst(), **TORCHS_NAMES)
        first = module.layers[0].linear1
    else:
        model = ml.wrap(module := GPT() if kind == "blocks" else WithoutBlocks(), **NAMES)
        first = module.blocks[0].mlp[0]
    tokens, calls = torch.tensor(prompts([10] * 5)), []

    def counted(self, x):
        calls.append(self is first and x.numel() >= len(tokens) * 9 * x.shape[-1])  # not a trial
        return nn.functional.linear(x, self.weight, self.bias)

    monkeypatch.setattr(nn.Linear, "forward", counted)
    ml.ablate(model, tokens, ["1.0", "1.1"], ablation="zero", batch_size=len(tokens))
    assert sum(calls) == 1


@pytest.mark.parametrize("kind", ["resid_pre", "z", "post"])
def test_gradients_reach_an_edit_and_no_weight(kind):
    module, tokens = GPT(), torch.tensor(ROWS[:2])
    backend, trace, last = backend_for(ml.wrap(module)), {}, (torch.arange(12) == 11).expand(2, -1)
    own, plain = (torch.ones((), requires_grad=True) for _ in range(2))
    with torch.no_grad():
        backend(tokens, last, None, trace)
    backend(tokens, last, {Site(kind, 1): lambda x: own * x}, trace).square().sum().backward()
    assert all(weight.grad is None and weight.requires_grad for weight in module.parameters())
    block = module.blocks[1]
    reader = {"resid_pre": block, "z": block.attn.c_proj, "post": block.mlp[2]}[kind]
    with reader.register_forward_pre_hook(lambda _, inputs: plain * inputs[0]):
        module(tokens)[:, -1].square().sum().backward()
    torch.testing.assert_close(own.grad, plain.grad, atol=0, rtol=1e-4)


def test_zero_weights_hide_nothing():
    module = GPT()
    for block in module.blocks:
        for weight in (*block.attn.c_proj.parameters(), *block.mlp[2].parameters()):
            weight.data.zero_()
    assert backend_for(ml.wrap(module)).layout.layers == backend_for(ml.wrap(GPT())).layout.layers
    ml.wrap(module, **NAMES)


def test_real_valued_inputs():
    module, task = GPT(features=4), ml.RegressionMixture(n_tasks=4, dimension=3, n_pairs=5)
    batch = task.sample(8, seed=0)
    without = ml.Knockout("mlp1", ablation="zero").apply(model := ml.wrap(module, **NAMES))
    with module.blocks[1].mlp.register_forward_hook(lambda *arguments: 0 * arguments[2]):
        expected, loss = module(batch.tokens), ml.loss(module, batch)["loss"].item()
    torch.testing.assert_close(without(batch.tokens), expected)
    result = ml.ablate(model, batch, "mlp1", ablation="zero")
    assert (result["baseline"] + result["effect"]).item() == pytest.approx(loss, abs=1e-4)


def test_torchs_own_layers():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        module = nn.Sequential(nn.Embedding(50, 8), layer, nn.Linear(8, 50)).eval()
    model = ml.wrap(module, heads="1.self_attn.out_proj", n_heads=2, mlps="1.linear2")
    result = ml.ablate(model, ROWS, "0.1", ablation="zero", labels=next_tokens(ROWS))
    layer.self_attn.out_proj.weight.data[:, 4:] = 0
    expected = plain_loss(module, ROWS)
    assert (result["baseline"] + result["effect"]).item() == pytest.approx(expected, abs=1e-5)


class SequenceFirst(nn.Module):
    """As torch's layers are by default."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.embed, self.out = nn.Embedding(50, 8), nn.Linear(8, 50)
            self.layers = nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 16) for _ in range(2))

    def forward(self, tokens):
        x, mask = (
            self.embed(tokens.T),
            nn.Transformer.generate_square_subsequent_mask(len(tokens.T)),
        )
        for layer in self.layers:
            x = layer(x, mask)
        return self.out(x).transpose(0, 1)


def test_layers_whose_first_axis_is_the_position():
    module, rows = SequenceFirst().eval(), prompts([6] * 6)
    model = ml.wrap(module, **TORCHS_NAMES)
    result = ml.ablate(model, rows, ["mlp0@3"], ablation="zero")
    with module.layers[0].linear2.register_forward_hook(
        lambda _module, _inputs, output: output.index_fill(0, torch.tensor(3), 0)
    ):
        expected = plain_loss(module, rows)
    assert (result["baseline"] + result["effect"]).item() == pytest.approx(expected, abs=1e-5)
    tokens, site = torch.tensor(rows), Site("resid_pre", 0)
    streams = Caller(model).recorded(Chunk.whole(tokens), [site])[1]
    assert torch.equal(streams[site], module.embed(tokens))


@pytest.mark.slow
def test_a_compiled_model_runs_with_our_hooks():
    module = GPT()
    module.blocks[1].compile(backend="eager")
    plain_loss(module, ROWS[:1])
    result = ml.ablate(ml.wrap(module, **NAMES), ROWS, "1.1", ablation="zero")
    expected = loss_without_head(GPT(), ROWS, "blocks.1.attn.c_proj", 1)
    assert (result["baseline"] + result["effect"]).item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_a_loader_may_return_a_wrapped_module(tmp_path):
    modules = {1: GPT(), 2: GPT(causal=False)}
    for step, module in modules.items():
        torch.save(module.state_dict(), tmp_path / f"model_{step}.pt")
    series = ml.open_series(
        tmp_path, loader=lambda path: ml.wrap(modules[int(path.stem[6:])], **NAMES)
    )
    with ml.computing(device="cpu"):
        result = ml.knockout(series, ROWS, ablation="zero", labels=next_tokens(ROWS))
    expected = [plain_loss(module, ROWS) for module in modules.values()]
    np.testing.assert_allclose(result["baseline"], expected, atol=1e-5)


class Looped(GPT):
    def forward(self, tokens):
        return self.head(self.blocks[0](self.blocks[0](self.embed(tokens))))


class Backwards(GPT):
    def forward(self, tokens):
        return self.head(self.blocks[0](self.blocks[1](self.blocks[2](self.embed(tokens)))))


class Unused(Block):
    def forward(self, x):
        self.attn(x)
        return x + self.mlp(x)


class Transposed(GPT):
    def forward(self, tokens):
        return super().forward(tokens.T).transpose(0, 1)


class LastOnly(GPT):
    def forward(self, tokens):
        return super().forward(tokens)[:, -1]


@pytest.mark.parametrize(
    ("module", "names", "message"),
    [
        (GPT(), {"heads": "blocks.*.attn.cproj"}, r"did you mean blocks\.\*\.attn\.c_proj"),
        (GPT(), {"n_heads": 5}, "32 numbers .* 5 heads can't share"),
        (GPT(), {"n_heads": 2}, "n_heads is 2, but 4 heads attend"),
        (GPT(), {"n_heads": 0}, "n_heads"),
        (GPT(), {"heads": "blocks.*.attn.c_attn"}, "go to blocks.0.attn.c_proj"),
        (GPT(), {"heads": "blocks.*.attn"}, "go to blocks.0.attn.c_proj"),
        (GPT(), {"heads": "blocks.*.mlp.2"}, "go to blocks.0.attn.c_proj"),
        (GPT(), {"heads": "blocks.*.ln_1"}, "go to blocks.0.attn.c_proj"),
        (GPT(), {"heads": "head"}, "go to blocks.0.attn.c_proj"),
        (GPT(), {"heads": ["blocks.1.attn.c_proj", "blocks.1.mlp.2"]}, "go to blocks.1.attn"),
        (GPT(), {"heads": 3}, "must name modules"),
        (GPT(), {"mlps": "blocks.*"}, "holds the attention too"),
        (GPT(), {"mlps": "blocks.0.mlp"}, "1 modules, but there are 3 layers"),
        (GPT(), {"mlps": "blocks.*.ln_2"}, "returns the residual stream"),
        (GPT(), {"mlps": "blocks.*.mlp.0"}, "48 numbers"),
        (Looped(), {}, "called 2 times"),
        (Backwards(), {}, "doesn't run after"),
        (GPT(block=Unused), {}, "doesn't change the model's output"),
        (Transposed(), {}, "changes with the others in the batch"),
        (LastOnly(), {}, r"to logits \[batch, pos, vocab\].* not only the last"),
        (len, {}, "torch module"),
    ],
)
def test_wrap_checks_what_it_assumes(module, names, message):
    with pytest.raises(MixlensError, match=message):
        ml.wrap(module, **NAMES | names)
