"""Other code bases' weights, against forward passes written here in plain torch."""

import json
import pickle
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml

import mixlens as ml
from mixlens.models.loading import load_checkpoint
from mixlens.models.sweep import open_any

pytestmark = pytest.mark.filterwarnings("error::mixlens.errors.MixlensWarning")

RUNS = ["abs_n4", "rmlp025_n4", "rope_n4", "rope_n64", "rope_nomlp_n4", "two_token_n4"]


def gpt_weights(vocab, width, layers, *, n_ctx, hidden, bias=True):
    shapes = {"wte": (vocab, width), "ln_f": (width,)} | ({"wpe": (n_ctx, width)} if n_ctx else {})
    for i in range(layers):
        block = {"ln_1": (width,), "attn.c_attn": (3 * width, width), "attn.c_proj": (width, width)}
        if hidden:
            block |= {"ln_2": (width,), "mlp.c_fc": (hidden, width), "mlp.c_proj": (width, hidden)}
        shapes |= {f"h.{i}.{name}": shape for name, shape in block.items()}
    generator, weights = torch.Generator().manual_seed(0), {}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = torch.normal(
            float("ln" in name), 0.2, shape, generator=generator
        )
        if bias and name not in ("wte", "wpe"):
            weights[f"{name}.bias"] = torch.normal(0, 0.2, shape[:1], generator=generator)
    return weights


def gpt_state(weights, prefix=""):
    state = {f"{prefix}transformer.{key}": value for key, value in weights.items()}
    return state | {f"{prefix}lm_head.weight": weights["wte.weight"]}


def gpt_logits(weights, tokens, heads, *, rope=False):
    def linear(name, x):
        return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def norm(name, x):
        return F.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def turn(x):
        angles = torch.outer(positions, 10_000 ** -(torch.arange(0, x.shape[-1], 2) / x.shape[-1]))
        pairs = torch.complex(x[..., 0::2], x[..., 1::2]) * torch.exp(1j * angles)
        return torch.view_as_real(pairs).flatten(-2) if rope else x

    positions, x = torch.arange(tokens.shape[1]), weights["wte.weight"][tokens]
    x = x + weights["wpe.weight"][positions] if "wpe.weight" in weights else x
    for h in sorted({key[:3] for key in weights if key.startswith("h.")}):
        packed = linear(f"{h}.attn.c_attn", norm(f"{h}.ln_1", x))
        q, k, v = packed.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        z = F.scaled_dot_product_attention(turn(q), turn(k), v, is_causal=True)
        x = x + linear(f"{h}.attn.c_proj", z.transpose(1, 2).flatten(2))
        if f"{h}.ln_2.weight" in weights:
            x = x + linear(f"{h}.mlp.c_proj", F.gelu(linear(f"{h}.mlp.c_fc", norm(f"{h}.ln_2", x))))
    return norm("ln_f", x) @ weights["wte.weight"].T


def some_tokens(vocab, length=12):
    return torch.randint(vocab, (2, length), generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("bias", [False, True])
def test_nanogpt(tmp_path, bias):
    weights = gpt_weights(11, 12, 2, n_ctx=16, hidden=48, bias=bias)
    state = gpt_state(weights, "_orig_mod.")
    state["_orig_mod.transformer.h.0.attn.bias"] = torch.ones(1, 1, 16, 16).tril()
    args = {"n_layer": 2, "n_head": 3, "n_embd": 12, "block_size": 16, "bias": bias}
    saved = {"model": state, "model_args": args, "iter_num": 70, "config": {"n_head": 12}}
    torch.save(saved, tmp_path / "ckpt.pt")
    logits = load_checkpoint(tmp_path / "ckpt.pt")(some_tokens(11))
    torch.testing.assert_close(logits, gpt_logits(weights, some_tokens(11), 3), atol=1e-5, rtol=0)
    assert ml.open_series(tmp_path / "ckpt.pt").steps == [70]

    torch.save(state, tmp_path / "ckpt.pt")
    with pytest.raises(ml.MixlensError, match="show n_heads, act_fn"):
        load_checkpoint(tmp_path / "ckpt.pt")
    with pytest.raises(ml.MixlensError, match=r'show act_fn.*"n_heads": 3, "act_fn": "gelu"'):
        load_checkpoint(tmp_path / "ckpt.pt", {"n_head": 3})
    window = {"_orig_mod.transformer.h.0.attn.bias": torch.ones(1, 1, 16, 16).tril().triu(-3)}
    torch.save(saved | {"model": state | window}, tmp_path / "ckpt.pt")
    with pytest.raises(ml.MixlensError, match='"window_size": 4'):
        load_checkpoint(tmp_path / "ckpt.pt")
    for key in state.keys() - {
        k for k in state if k.endswith(("n.bias", "wte.weight", "head.weight"))
    }:
        torch.save(
            saved | {"model": {k: v for k, v in state.items() if k != key}}, tmp_path / "a.pt"
        )
        with pytest.raises(ml.MixlensError, match=f"lacks {key.split('transformer.')[1]}"):
            load_checkpoint(tmp_path / "a.pt")


def write_run(folder, config, steps=(29,)):
    gpt = config["model_params"]["gpt_config"]
    weights = gpt_weights(
        gpt["in_size"],
        gpt["n_embd"],
        gpt["n_layer"],
        n_ctx=1024 * gpt.get("pos_embed", True),
        hidden=int(gpt.get("rmlp", 4) * gpt["n_embd"]) * gpt.get("mlp", True),
    )
    state = gpt_state(weights, "_orig_mod.transformer.")
    state["_orig_mod.transformer.transformer.lin.weight"] = torch.ones(3, 3)
    (folder / "checkpoints").mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.dump(config))
    for step in steps:
        torch.save(state, folder / f"checkpoints/ckpt_step={step}.pth")
    return weights


@pytest.mark.parametrize("name", RUNS)
def test_runs_of_the_markov_authors(real, tmp_path, name):
    config = yaml.safe_load((real / f"markov-mixtures/{name}.yaml").read_text())
    data, weights = config["data_params"], write_run(tmp_path, config, (29, 114, 1002))
    torch.save({"state": {}}, tmp_path / "checkpoints/opt_ckpt_step=29.pth")
    series = pickle.loads(pickle.dumps(ml.open_series(tmp_path)))
    task = series.task
    assert (series.steps, task.length, task.n_chains) == ([29, 114, 1002], 511, len(data["ks"]))
    if data["transition_paramss"][0]["random_state"] == 54886:
        published = [0.17338515, 0.00249506, 0.0499411]
        np.testing.assert_allclose(task.matrices[0, 0, :3], published, atol=1e-8)
    last = np.random.RandomState(data["transition_paramss"][-1]["random_state"])
    np.testing.assert_allclose(task.matrices[-1], last.dirichlet(np.ones(10), size=10))
    np.testing.assert_allclose(task.prior, data["ps"])

    batch = task.sample(1)
    tokens = torch.cat([batch.tokens[:, :1], batch.targets[:, :-1]], dim=1)
    if name.startswith("two_token"):
        tokens[:, 1:] = (tokens[:, 1:] + 1) * 10 + tokens[:, :-1]
    expected = gpt_logits(weights, tokens, 4, rope=name != "abs_n4")
    torch.testing.assert_close(series.load()(batch.tokens), expected, atol=1e-4, rtol=0)
    loss = F.cross_entropy(expected[0, :, :10], batch.targets[0]).item()
    with pytest.warns(ml.MixlensWarning, match="1 sequence"):
        assert ml.loss(series.load(), batch)["loss"].item() == pytest.approx(loss, abs=1e-4)


def small_run(n=2, gpt=(), **data):
    chains = [{"type": "dense", "random_state": seed} for seed in range(n)]
    sizes = {"in_size": 20, "n_embd": 8, "n_head": 2, "n_layer": 1}
    data = {"ks": [3] * n, "ps": [2.0] * n, "l": 10, "transition_paramss": chains} | data
    model = {"gpt_config": sizes | dict(gpt)}
    return {"task": "markov_mixture", "data_params": data, "model_params": model}


def test_phase_diagram_of_the_authors_folders(tmp_path):
    write_run(tmp_path / "n=2", small_run(2), (5, 10))
    write_run(tmp_path / "n=16", small_run(16), (5, 20))
    model, task = open_any(str(tmp_path / "n=16/checkpoints/ckpt_step=20.pth"))
    with warnings.catch_warnings(action="ignore", category=ml.MixlensWarning):  # random weights
        result = ml.phase_diagram(ml.open_sweep(tmp_path), n_sequences=20)
        alone = ml.decompose(model, task, n_sequences=20)["weight"]
    assert result["r2"].notnull().values.tolist() == [[True, True, False], [True, False, True]]
    np.testing.assert_array_equal(result["weight"].sel(n=16, step=20), alone)


def test_run_without_any_positions(tmp_path):
    weights = write_run(tmp_path, small_run(gpt={"pos_embed": False}))
    logits = ml.open_series(tmp_path).load()(some_tokens(3))
    torch.testing.assert_close(logits, gpt_logits(weights, some_tokens(3), 2), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"online_permute": True}, "online_permute"),
        ({"curriculum": {"type": "div"}}, "curriculum"),
        ({"ks": [3, 4]}, "3, 4 states"),
        ({"transition_paramss": [{"type": "sparse", "random_state": 1}] * 2}, "sparse"),
        ({"transition_paramss": [{"type": "dense"}] * 2}, "random_state"),
    ],
)
def test_tasks_that_cannot_be_rebuilt_are_refused(tmp_path, change, message):
    write_run(tmp_path, small_run(**change))
    with pytest.raises(ml.MixlensError, match=message):
        ml.open_series(tmp_path)
    assert ml.open_series(tmp_path, task=ml.MarkovMixture(2, 3)).load().cfg.d_vocab == 20


def test_an_unknown_key_of_a_run(tmp_path):
    write_run(tmp_path, small_run(gpt={"attn_mix": 0.5}))
    with pytest.raises(ml.MixlensError, match=r"attn_mix = 0\.5"):
        ml.open_series(tmp_path).load()
    series = ml.open_series(tmp_path, {"model_params.gpt_config.attn_mix": None})
    assert (series.load().cfg.d_vocab, series.task.n_chains) == (20, 2)


def test_rope_with_learned_positions_is_refused(tmp_path):
    write_run(tmp_path, small_run(gpt={"rope": True}))
    with pytest.raises(ml.MixlensError, match="both rope and pos_embed"):
        ml.open_series(tmp_path).load()


def test_grokking_run(tmp_path):
    shapes = {"embed.W_E": (8, 6), "pos_embed.W_pos": (3, 8), "unembed.W_U": (8, 6)}
    block = {f"attn.W_{x}": (2, 4, 8) for x in "QKV"} | {"attn.W_O": (8, 8), "mlp.b_out": (8,)}
    block |= {"mlp.W_in": (16, 8), "mlp.b_in": (16,), "mlp.W_out": (8, 16)}
    shapes |= {f"blocks.0.{name}": shape for name, shape in block.items()}
    generator = torch.Generator().manual_seed(0)
    state = {key: 0.4 * torch.randn(shape, generator=generator) for key, shape in shapes.items()}
    config = {"num_layers": 1, "d_model": 8, "act_type": "ReLU", "use_ln": False, "p": 5}
    torch.save(
        {"state_dicts": [state] * 2, "epochs": [0, 100], "config": config}, tmp_path / "a.pth"
    )

    tokens, w = some_tokens(6, 3), {key.split(".")[-1]: value for key, value in state.items()}
    x = w["W_E"].T[tokens] + w["W_pos"]
    q, k, v = (torch.einsum("hed,bpd->bhpe", w[f"W_{name}"], x) for name in "QKV")
    z = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
    x = x + F.linear(z, w["W_O"])
    x = x + F.linear(F.linear(x, w["W_in"], w["b_in"]).relu(), w["W_out"], w["b_out"])
    logits = ml.open_series(tmp_path / "a.pth").load(100)(tokens)
    torch.testing.assert_close(logits, x @ w["W_U"], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("gpt2", {"n_inner": 24, "scale_attn_by_inverse_layer_idx": True}),
        ("gpt_neox", {"intermediate_size": 24, "rotary_pct": 0.5}),
        ("llama", {"intermediate_size": 24, "num_key_value_heads": 2}),
    ],
)
def test_hugging_face_folder(write_hugging_face, tmp_path, family, fields):
    folder = tmp_path / "not-gemma-or-llama"
    original, before = write_hugging_face(folder, family, **fields), torch.get_rng_state()
    for path in (folder, folder / "model.safetensors"):
        logits = load_checkpoint(path)(some_tokens(13)).logits
        torch.testing.assert_close(logits, original(some_tokens(13)).logits, atol=1e-5, rtol=0)
    assert torch.equal(torch.get_rng_state(), before)


def test_hugging_face_series_with_its_tokenizer(write_hugging_face, write_tokenizer, tmp_path):
    models = {n: write_hugging_face(tmp_path / f"checkpoint-{n}", seed=n) for n in (500, 1000)}
    torch.save({}, tmp_path / "checkpoint-500/optimizer.pt")
    write_tokenizer(tmp_path)
    series = ml.open_series(tmp_path)
    assert series.steps == [500, 1000]
    assert torch.equal(series.load(500).transformer.wte.weight, models[500].transformer.wte.weight)
    assert series.load().tokenizer.encode("b a") == [2, 1]


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("gpt2", {"n_layer": 3}, r"lacks transformer\.h\.2"),
        ("gpt2", {"n_layer": 1}, r"has transformer\.h\.1"),
        (
            "gpt2",
            {
                "model_type": "own",
                "auto_map": {"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"},
            },
            "code of its own",
        ),
    ],
)
def test_hugging_face_folders_that_are_refused(
    write_hugging_face, tmp_path, family, change, message
):
    write_hugging_face(tmp_path, family, intermediate_size=8, rotary_pct=0.5)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ml.MixlensError, match=message):
        load_checkpoint(tmp_path, trust=True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["runs/typo", "model.pt", "/absent/model.pt"])
def test_mistyped_path_is_no_pretrained_name(name):
    with pytest.raises(ml.MixlensError, match="doesn't exist"):
        load_checkpoint(name)


@pytest.mark.slow
def test_pretrained_name():
    import transformers

    try:
        original = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except OSError:
        pytest.skip("distilgpt2 can't be downloaded")
    model = load_checkpoint("distilgpt2")
    tokens = model.tokenizer("The capital of France is", return_tensors="pt").input_ids
    assert tokens.tolist() == [[464, 3139, 286, 4881, 318]]
    torch.testing.assert_close(model(tokens).logits, original(tokens).logits)
