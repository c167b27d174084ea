"""Loading guesses nothing: it refuses, names the cause, and prints the config that settles it."""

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
from tests.both_versions import state_dict_3

pytestmark = pytest.mark.filterwarnings("error::mixlens.errors.MixlensWarning")

CONFIG = {"n_layers": 2, "d_model": 16, "act_fn": "relu"}
TASK = ml.MarkovMixture(2, 3, length=8)
TOKENS = torch.tensor([[0, 3, 1, 6, 2, 2, 5, 4]])


@pytest.fixture(scope="module")
def model(random_model):
    return random_model()


@pytest.fixture
def saved(model, tmp_path):
    torch.save(state_dict_3(model), tmp_path / "model.pt")
    return tmp_path / "model.pt"


def test_pizza(real, cli):
    """Its attention is constant, which a HookedTransformer's can't be."""
    folder = real / "pizza"
    data = "--tokens", folder / "tokens.npy", "--labels", folder / "labels.npy"
    done = cli("knockout", folder / "model_p99zdpze5l.pt", *data, "--positions", -1)
    assert (done.status, done.out) == (2, "")
    assert all(words in done.err for words in ("attn_coeff = 0", '"attn_coeff": null', "loader"))
    assert "weight_decay" not in done.err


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
def test_a_key_that_may_change_the_model(model, saved, printed_config, more):
    for document, given in [(CONFIG | more, CONFIG | more), ({"model": CONFIG} | more, None)]:
        saved.with_name("config.json").write_text(json.dumps(document))
        settled = printed_config(saved, given, match=next(iter(more)))
        assert torch.equal(ml.load_checkpoint(saved, settled)(TOKENS), model(TOKENS))


@pytest.mark.parametrize(
    ("more", "meant"),
    [
        ({"atention_dir": "bidirectional"}, {"attention_dir": "bidirectional"}),
        ({"attention": {"causal": False}}, {"attention_dir": "bidirectional"}),
        ({"layer_norm": {"eps": 0.1}}, {"eps": 0.1}),
        ({"lr": 0.1, "eps": 1e-8}, {"eps": 1e-5}),
    ],
)
def test_a_key_that_may_stand_for_a_field(random_model, saved, printed_config, more, meant):
    saved.with_name("config.json").write_text(json.dumps(CONFIG | more))
    settled = printed_config(saved)
    assert json.loads(settled) == meant
    assert torch.equal(ml.load_checkpoint(saved, settled)(TOKENS), random_model(**meant)(TOKENS))


def test_a_misspelt_correction_is_not_dropped(saved, printed_config):
    saved.with_name("config.json").write_text(json.dumps(CONFIG | {"attention_dir": "causal"}))
    printed_config(saved, {"eps": 0.1, "atention_dir": "bidirectional"}, "misspelt attention_dir")


def test_training_keys_are_no_reason_to_refuse(model, saved):
    training = {"learningRate": 1, "attn_dropout": 0.1, "max_grad_norm": 1, "out_dir": "a"}
    training |= {"eval_interval": 5, "optimizer": {"eps": 1e-6}, "data": {"size": 3}}
    assert torch.equal(ml.load_checkpoint(saved, CONFIG | training)(TOKENS), model(TOKENS))


def test_another_models_config_is_named_and_not_used(saved, printed_config):
    saved.with_name("teacher_config.json").write_text(json.dumps(CONFIG | {"act_fn": "gelu"}))
    printed_config(saved, match="show act_fn.*If its config is teacher_config.json")


def test_a_whole_config_without_the_activation(saved, printed_config):
    settled = printed_config(saved, {"n_layers": 2, "d_model": 16}, "show act_fn:")
    assert json.loads(settled) == CONFIG | {"act_fn": "?"}
    with pytest.raises(ml.MixlensError, match=r"act_fn can't be '\?'.*gelu_new"):
        ml.load_checkpoint(saved, settled)


@pytest.mark.parametrize("prefix", ["", "model."])
@pytest.mark.parametrize("suffix", ["pt", "safetensors"])
def test_one_tensor_under_two_names(model, tmp_path, prefix, suffix):
    state, path = {prefix + k: v for k, v in state_dict_3(model).items()}, tmp_path / f"a.{suffix}"
    save = torch.save if suffix == "pt" else safetensors.torch.save_file
    save(state | {"tokens.weight": model.W_E.detach().clone()}, path)
    assert torch.equal(ml.load_checkpoint(path, CONFIG)(TOKENS), model(TOKENS))
    save(state | {"ln_middle.w": model.ln_final.w.detach().clone()}, path)
    with pytest.raises(ml.MixlensError, match=r"has ln_middle\.w"):
        ml.load_checkpoint(path, CONFIG)


CAUSAL = torch.ones(40, 40).tril()
LOCAL = {"use_local_attn": True, "window_size": 3, "attn_types": ["global", "local"]}


@pytest.mark.parametrize(
    ("masks", "fields"),
    [
        ([torch.ones(40, 40)] * 2, {"attention_dir": "bidirectional"}),
        ([CAUSAL, CAUSAL.triu(-2)], LOCAL),
        ([CAUSAL.log(), CAUSAL.triu(-2) == 0], LOCAL),
        ([CAUSAL, CAUSAL.tril(-2) + torch.eye(40)], None),
    ],
)
def test_a_stored_mask_that_is_not_causal(model, random_model, saved, masks, fields):
    stored = {f"blocks.{layer}.attn.mask": mask for layer, mask in enumerate(masks)}
    torch.save(state_dict_3(model) | stored, saved)
    with pytest.raises(ml.MixlensError, match="stored attention mask") as caught:
        ml.load_checkpoint(saved, CONFIG)
    assert (json.dumps(fields) if fields else "loader") in str(caught.value)
    if fields:
        expected = random_model(**fields)(TOKENS)
        assert torch.equal(ml.load_checkpoint(saved, CONFIG | fields)(TOKENS), expected)


def test_an_adapter_stored_beside_the_state_dict(model, saved):
    torch.save({"model": state_dict_3(model), "lora": {"q.A": torch.ones(2, 2)}}, saved)
    with pytest.raises(ml.MixlensError, match="LoRA adapter"):
        ml.load_checkpoint(saved, CONFIG)


@pytest.mark.parametrize("jobs", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_notes_of_a_sweep_come_once(random_model, tmp_path, jobs):
    for seed in (0, 1):
        (tmp_path / f"seed={seed}").mkdir()
        for step, name in enumerate((1, 2, "final")):
            torch.save(state_dict_3(random_model(step)), tmp_path / f"seed={seed}/{name}.pt")

    def mechanism(tokens):
        warnings.warn("from inside the analysis", ml.MixlensWarning, stacklevel=1)
        return torch.zeros(*tokens.shape, 3)

    sweep = ml.open_sweep(tmp_path, CONFIG, TASK)
    with pytest.warns(ml.MixlensWarning) as caught, ml.computing(jobs=jobs):
        result = ml.decompose(sweep, mechanisms={"a": mechanism, "b": TASK.bayes}, n_sequences=50)
    for words in ("final.pt", "from inside"):
        assert sum(words in str(warning.message) for warning in caught) == 1
        assert result["warnings"].str.count(words).values.tolist() == [[1, 1], [1, 1]]


def test_float32_weights_under_a_config_that_says_bfloat16(tmp_path):
    import transformers

    config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2, n_positions=8)
    with torch.random.fork_rng(devices=[]):
        original = transformers.GPT2LMHeadModel(config)
    original.save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(stored | {"dtype": "bfloat16"}))
    assert ml.load_checkpoint(tmp_path).transformer.wte.weight.equal(
        original.transformer.wte.weight
    )


def test_harmless_objects_need_no_trust(model, tmp_path, monkeypatch):
    newer = type("PosixPath", (), {"__module__": "pathlib._local"})
    newer.__reduce__ = lambda self: (newer, ("out/run",))
    extra = [newer(), pathlib.PureWindowsPath("a"), torch.__version__, datetime.datetime.now()]
    content = {"model": state_dict_3(model), "args": types.SimpleNamespace(**CONFIG), "more": extra}
    with monkeypatch.context() as patch:
        if "pathlib._local" in sys.modules:
            extra[0] = pathlib.Path("out/run")
        else:
            patch.setitem(sys.modules, "pathlib._local", types.SimpleNamespace(PosixPath=newer))
        torch.save(content, tmp_path / "a.pt")
    assert torch.equal(ml.load_checkpoint(tmp_path / "a.pt")(TOKENS), model(TOKENS))


@pytest.mark.parametrize("version", ["2.6.0", "2.9.1+cu128"])
def test_pickles_need_trust_on_an_old_torch(model, tmp_path, monkeypatch, version):
    torch.save(state_dict_3(model), tmp_path / "a.pt")
    safetensors.torch.save_file(state_dict_3(model), tmp_path / "b.safetensors")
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
    renamed = {k.replace(".mlp.", ".ffn."): v for k, v in state_dict_3(model).items()}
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
    printed = cli("inspect", tmp_path / "a.pt").err.split("'")[1]
    assert json.loads(printed) == {"n_heads": "?", "attention_dir": "causal", "eps": 1e-5}
    config = printed.replace('"?"', "4")
    [record] = cli("inspect", tmp_path / "a.pt", "--config", config, "--json").json()
    assert record["n_heads"] == 4


def test_results_are_saved_without_the_temporary_folder(tmp_path, monkeypatch):
    result = ml.loss(TASK.bayes, TASK, n_sequences=50)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    ml.save_result(result, tmp_path / "loss.nc")
    assert ml.load_result(tmp_path / "loss.nc").identical(result)
