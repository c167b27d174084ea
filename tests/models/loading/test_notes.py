"""What loading assumes or drops reaches the user with the number, and refusals name their cause."""

import datetime
import json
import pathlib
import pickle
import shutil
import sys
import tempfile
import types
import warnings
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

import mixlens as ml
from mixlens.models.loading.configs import parse_config

pytestmark = pytest.mark.filterwarnings("error::mixlens.errors.MixlensWarning")

CONFIG = {"n_layers": 2, "d_model": 16, "act_fn": "relu"}
TASK = ml.MarkovMixture(2, 3, length=8)
TOKENS = torch.tensor([[0, 3, 1, 6, 2, 2, 5, 4]])


@pytest.fixture(scope="module")
def model(random_model):
    return random_model()


def test_pizza(real, cli, tmp_path):
    folder = real / "pizza"
    for file in folder.glob("*_p99*"):
        shutil.copy(file, tmp_path)
    (tmp_path / "config_other.json").write_text('{"n_layers": 5, "d_model": 3}')
    path = tmp_path / "model_p99zdpze5l.pt"
    data = "--tokens", folder / "tokens.npy", "--labels", folder / "labels.npy"
    done = cli("knockout", path, *data, "--positions", -1, "--ablation", "zero")
    assert (done.status, done.err.count("attn_coeff = 0")) == (0, 1)
    assert "weight_decay" not in done.err
    [record] = cli("inspect", path, "--json").json()
    assert record["config"].endswith("config_p99zdpze5l.json")
    assert "attn_coeff" in str(record["left_out"])


@pytest.mark.parametrize(
    "more",
    [
        {"attn_coeff": 0},
        {"use_skip": False},
        {"logit_scale": 2.0},
        {"log_attn": True},
        {"attention": {"temperature": 2}},
        {"training": {"attn_mix": 0.5}},
        {"causal": "no"},
    ],
)
def test_a_key_that_may_change_the_model_is_named(more):
    for document in (CONFIG | more, {"model": CONFIG} | more):
        [note] = parse_config(document, "config").notes
        assert next(iter(more)) in note


def test_training_keys_are_not_named():
    training = {"learningRate": 1, "attn_dropout": 0.1, "max_grad_norm": 1, "out_dir": "a"}
    training |= {"eval_interval": 5, "optimizer": {"kind": "adam"}, "data": {"size": 3}}
    assert parse_config(CONFIG | training, "config").notes == ()


def test_notes_of_a_model_are_in_its_results(model, tmp_path):
    torch.save(model.state_dict(), tmp_path / "model.pt")
    with pytest.warns(ml.MixlensWarning, match="attn_coeff"):
        loaded = ml.load_checkpoint(tmp_path / "model.pt", CONFIG | {"attn_coeff": 0})
    for predictor in (loaded, ml.Knockout("0.1", ablation="zero").apply(loaded, TASK)):
        assert "attn_coeff" in ml.loss(predictor, TASK, n_sequences=50)["warnings"].item()


@pytest.mark.parametrize("jobs", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_notes_of_a_sweep_come_once(random_model, tmp_path, jobs):
    for seed in (0, 1):
        (tmp_path / f"seed={seed}").mkdir()
        for step in (1, 2):
            torch.save(random_model(step).state_dict(), tmp_path / f"seed={seed}/{step}.pt")

    def mechanism(tokens):
        warnings.warn("from inside the analysis", ml.MixlensWarning, stacklevel=1)
        return torch.zeros(*tokens.shape, 3)

    sweep = ml.open_sweep(tmp_path, CONFIG | {"attn_coeff": 0}, TASK)
    with pytest.warns(ml.MixlensWarning) as caught, ml.computing(jobs=jobs):
        result = ml.decompose(sweep, mechanisms={"a": mechanism, "b": TASK.bayes}, n_sequences=50)
    for words in ("attn_coeff", "from inside"):
        assert sum(words in str(warning.message) for warning in caught) == 1
        assert result["warnings"].str.count(words).values.tolist() == [[1, 1], [1, 1]]


@pytest.mark.parametrize("prefix", ["", "model."])
@pytest.mark.parametrize("suffix", ["pt", "safetensors"])
def test_one_tensor_under_two_names(model, tmp_path, prefix, suffix):
    state, path = {prefix + k: v for k, v in model.state_dict().items()}, tmp_path / f"a.{suffix}"
    if suffix == "pt":
        torch.save(state | {"tokens.weight": state[f"{prefix}embed.W_E"]}, path)
    else:
        safetensors.torch.save_file(state | {"tokens.weight": model.W_E.detach().clone()}, path)
    with pytest.warns(ml.MixlensWarning, match=rf"tokens.weight \(the same as {prefix}embed.W_E"):
        assert torch.equal(ml.load_checkpoint(path, CONFIG)(TOKENS), model(TOKENS))


def test_a_stored_mask_that_is_not_causal(model, tmp_path):
    torch.save(model.state_dict() | {"blocks.0.attn.mask": torch.ones(9, 9)}, tmp_path / "a.pt")
    with pytest.warns(ml.MixlensWarning, match="no plain causal mask"):
        ml.load_checkpoint(tmp_path / "a.pt", CONFIG)


def test_float32_weights_under_a_config_that_says_bfloat16(tmp_path):
    import transformers

    config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2, n_positions=8)
    with torch.random.fork_rng(devices=[]):
        original = transformers.GPT2LMHeadModel(config)
    original.save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(stored | {"dtype": "bfloat16"}))
    assert torch.equal(ml.load_checkpoint(tmp_path).W_E, original.transformer.wte.weight)


def test_harmless_objects_need_no_trust(model, tmp_path, monkeypatch):
    newer = type("PosixPath", (), {"__module__": "pathlib._local"})
    newer.__reduce__ = lambda self: (newer, ("out/run",))
    extra = [newer(), pathlib.PureWindowsPath("a"), torch.__version__, datetime.datetime.now()]
    content = {"model": model.state_dict(), "args": types.SimpleNamespace(**CONFIG), "more": extra}
    with monkeypatch.context() as patch:
        if "pathlib._local" in sys.modules:
            extra[0] = pathlib.Path("out/run")
        else:
            patch.setitem(sys.modules, "pathlib._local", types.SimpleNamespace(PosixPath=newer))
        torch.save(content, tmp_path / "a.pt")
    assert torch.equal(ml.load_checkpoint(tmp_path / "a.pt")(TOKENS), model(TOKENS))


@pytest.mark.parametrize("version", ["2.6.0", "2.9.1+cu128"])
def test_pickles_need_trust_on_an_old_torch(model, tmp_path, monkeypatch, version):
    torch.save(model.state_dict(), tmp_path / "a.pt")
    safetensors.torch.save_file(model.state_dict(), tmp_path / "b.safetensors")
    (tmp_path / "mine.pkl").write_bytes(pickle.dumps(CONFIG))
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf/config.json").write_text('{"model_type": "gpt2", "architectures": []}')
    shutil.copy(tmp_path / "a.pt", tmp_path / "hf/pytorch_model.bin")
    monkeypatch.setattr(torch, "__version__", version)
    for name, config in [("a.pt", CONFIG), ("b.safetensors", tmp_path / "mine.pkl"), ("hf", None)]:
        with pytest.raises(ml.MixlensError, match=r"CVE-2026-24747.*--trust"):
            ml.load_checkpoint(tmp_path / name, config)
    for name, trust in [("a.pt", True), ("b.safetensors", False)]:
        assert torch.equal(ml.load_checkpoint(tmp_path / name, CONFIG, trust=trust).W_E, model.W_E)


def test_refusals_name_the_true_cause(model, tmp_path):
    np.savez(tmp_path / "arrays.npz", embed=np.ones(3))
    with zipfile.ZipFile(tmp_path / "packed.zip", "w") as archive:
        archive.writestr("run/model.pt", b"")
    renamed = {k.replace(".mlp.", ".ffn."): v for k, v in model.state_dict().items()}
    torch.save(renamed, tmp_path / "renamed.pt")
    (tmp_path / "adapter").mkdir()
    adapter = {"base_model.model.transformer.h.0.attn.c_attn.lora_A.weight": torch.ones(2, 2)}
    safetensors.torch.save_file(adapter, tmp_path / "adapter/adapter_model.safetensors")
    for name, cause in {
        "arrays.npz": r"zip archive of embed\.npy: in Python",
        "packed.zip": "unpack it",
        "renamed.pt": r"has blocks\.0\.ffn\.W_in",
        "adapter": "LoRA adapter.*merge_and_unload",
    }.items():
        with pytest.raises(ml.MixlensError, match=cause) as caught:
            ml.load_checkpoint(tmp_path / name, CONFIG | {"attn_only": False})
        assert "config" not in str(caught.value).replace(str(tmp_path), "")


def test_a_config_as_json_on_the_command_line(cli, tmp_path):
    shapes = {"wte": (5, 8), "wpe": (6, 8), "lm_head": (5, 8), "ln_f": (8,), "h.0.ln_1": (8,)}
    shapes |= {"h.0.attn.c_attn": (24, 8), "h.0.attn.c_proj": (8, 8)}
    torch.save({f"{k}.weight": torch.ones(shape) for k, shape in shapes.items()}, tmp_path / "a.pt")
    assert """--config '{"n_head": 4}'""" in cli("inspect", tmp_path / "a.pt").err
    [record] = cli("inspect", tmp_path / "a.pt", "--config", '{"n_head": 4}', "--json").json()
    assert record["n_heads"] == 4


def test_results_are_saved_without_the_temporary_folder(tmp_path, monkeypatch):
    result = ml.loss(TASK.bayes, TASK, n_sequences=50)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    ml.save_result(result, tmp_path / "loss.nc")
    assert ml.load_result(tmp_path / "loss.nc").identical(result)
