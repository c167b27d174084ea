"""TransformerLens checkpoints as people save them, against the model that was saved."""

import json
import pickle
import random
import sys
import types

import numpy as np
import pytest
import safetensors.torch
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

import mixlens as ml
from mixlens.files import read_table
from mixlens.models.lens import parameters_of
from mixlens.models.loading import load_checkpoint
from mixlens.models.loading.stored import save_checkpoint
from tests.both_versions import state_dict_3

pytestmark = pytest.mark.filterwarnings("error::mixlens.errors.MixlensWarning")

TOKENS = torch.tensor([[0, 3, 1, 6, 2, 2, 5, 4, 1, 0, 6, 3]])
CONFIG = {"n_layers": 2, "d_model": 16, "n_heads": 2, "d_head": 4, "n_ctx": 40, "d_vocab": 7}
CONFIG |= {"act_fn": "relu"}
ROTARY = {"positional_embedding_type": "rotary"}


@pytest.fixture(scope="module")
def model(random_model):
    return random_model()


@pytest.fixture
def save(tmp_path):
    def write(content, name="model.pt", **options):
        torch.save(content, tmp_path / name, **options)
        return tmp_path / name

    return write


def assert_same(loaded, model):
    torch.testing.assert_close(loaded(TOKENS), model(TOKENS), rtol=0, atol=1e-6)


def test_nothing_is_folded_or_centred(model, save):
    loaded = load_checkpoint(save(state_dict_3(model)), CONFIG)
    assert loaded.cfg.n_heads * loaded.cfg.d_head != loaded.cfg.d_model
    assert not loaded.training
    torch.testing.assert_close(parameters_of(loaded), parameters_of(model), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_cuda_and_other_precisions(random_model, save, monkeypatch, dtype):
    model = random_model(**ROTARY, rotary_base=500)
    state = {k: v.to(dtype) if v.is_floating_point() else v for k, v in state_dict_3(model).items()}
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:1")
        path = save(state)
    assert b"cuda:1" in path.read_bytes()
    loaded = load_checkpoint(path, CONFIG | {"device": "cuda", "dtype": str(dtype)})
    assert loaded.cfg.rotary_base == 500
    assert loaded(TOKENS).dtype == torch.promote_types(dtype, torch.float32)
    assert torch.equal(loaded.W_E.to(dtype), state["embed.W_E"])


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "model.", "module._orig_mod.model."])
@pytest.mark.parametrize("under", [None, "model", "state_dict", "model_state_dict", "net"])
def test_prefixes_and_wrappers(model, save, prefix, under):
    state = {prefix + key: value for key, value in model.state_dict().items()}
    optimiser = torch.optim.Adam(model.parameters()).state_dict()
    content = {under: state, "optimizer": optimiser, "loss": np.float32(1)} if under else state
    assert_same(load_checkpoint(save(content), CONFIG), model)


def test_containers(model, save, tmp_path):
    state = model.state_dict()
    safetensors.torch.save_file(state, tmp_path / "a.safetensors")
    old = save(state, "b.pth", _use_new_zipfile_serialization=False)
    for path in (tmp_path / "a.safetensors", old, save(state, "c.bin"), save([state], "d.pt")):
        assert_same(load_checkpoint(str(path), CONFIG), model)
    assert_same(load_checkpoint(save((state, CONFIG))), model)


def test_a_list_gives_its_last_step_if_it_has_steps(model, random_model, save):
    first, last = random_model(1).state_dict(), model.state_dict()
    assert_same(load_checkpoint(save({20: last, 10: first}), CONFIG), model)
    with pytest.raises(ml.MixlensError, match="2 state dicts"):
        load_checkpoint(save([first, last]), CONFIG)


def test_two_models_in_a_file(model, random_model, save):
    first, second = model.state_dict(), random_model(1).state_dict()
    assert_same(load_checkpoint(save({"ema": second, "model": first}), CONFIG), model)
    with pytest.raises(ml.MixlensError, match="teacher, student"):
        load_checkpoint(save({"teacher": first, "student": second}), CONFIG)


def test_old_buffers_are_not_used(model, save):
    state = state_dict_3(model)
    state["blocks.0.attn.mask"] = torch.ones(1024, 1024, dtype=torch.bool).tril()
    state["blocks.1.attn.mask"] = torch.zeros(40, 40)
    state["blocks.0.attn.IGNORE"] = torch.tensor(-1.0)
    del state["blocks.1.attn.IGNORE"]
    assert_same(load_checkpoint(save(state), CONFIG), model)


def test_every_missing_key_is_named(model, save):
    for key in parameters_of(model):
        path = save({k: v for k, v in state_dict_3(model).items() if k != key})
        with pytest.raises(ml.MixlensError, match=f"lacks {key}:"):
            load_checkpoint(path)


def test_foreign_keys_are_named(model, save):
    with pytest.raises(ml.MixlensError, match=r"keys weight, bias.*loader"):
        load_checkpoint(save({"model": torch.nn.Linear(2, 2).state_dict()}), CONFIG)
    wrapped = {f"body.{key}": value for key, value in model.state_dict().items()}
    for state in (wrapped, model.state_dict()):
        with pytest.raises(ml.MixlensError, match=r"has head\.weight"):
            load_checkpoint(save(state | {"head.weight": torch.ones(2, 7)}), CONFIG)


@given(
    st.fixed_dictionaries(
        {
            "n_layers": st.integers(1, 3),
            "n_heads": st.sampled_from([2, 4]),
            "d_head": st.sampled_from([2, 8]),
            "d_vocab_out": st.sampled_from([2, 7]),
            "attn_only": st.booleans(),
            "gated_mlp": st.booleans(),
            "n_key_value_heads": st.sampled_from([None, 1, 2]),
            "normalization_type": st.sampled_from(["LN", "RMS", None]),
            "positional_embedding_type": st.sampled_from(["standard", "rotary"]),
            "rotary_base": st.sampled_from([100, 10_000, 12_345, 500_000]),
            "rotary_adjacent_pairs": st.booleans(),
        }
    )
)
def test_without_a_config_the_tensors_tell_the_rest(
    random_model, printed_config, tmp_path_factory, fields
):
    model, path = random_model(**fields), tmp_path_factory.mktemp("bare") / "model.pt"
    torch.save(state_dict_3(model), path)
    settled = printed_config(path, match="attention_dir")
    assert ("act_fn" in settled) != fields["attn_only"]
    assert ("eps" in settled) == bool(fields["normalization_type"])
    loaded = load_checkpoint(path, settled.replace("?", "relu"))
    torch.testing.assert_close(loaded(TOKENS), model(TOKENS), rtol=1e-5, atol=1e-5)


def test_rotary_pairing_without_tables_is_asked_for(random_model, save, printed_config):
    path = save(parameters_of(random_model(**ROTARY)))
    printed_config(path, ROTARY, "rotary_adjacent_pairs, rotary_base")


def test_bidirectional_classifier(random_model, save):
    model = random_model(attention_dir="bidirectional", d_vocab_out=2)
    config = CONFIG | {"attention_dir": "bidirectional", "use_hook_tokens": True}
    assert_same(load_checkpoint(save(model.state_dict()), config), model)


@pytest.mark.hooked_transformer
def test_folded_model_is_offered_lnpre(random_model, save, printed_config):
    folded = random_model(act_fn="gelu")
    folded.process_weights_()
    path = save(folded.state_dict())
    assert_same(load_checkpoint(path, printed_config(path, {"act_fn": "gelu"}, "LNPre")), folded)


def test_toy_model_repository(random_model, save, tmp_path):
    model = random_model(act_fn="solu_ln", positional_embedding_type="shortformer", eps=1e-3)
    own = {"normalization": "LN", "shortformer_pos": True, "ln_eps": 1e-3, "act_fn": "solu_ln"}
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | own | {"lr_hidden": 0.1}))
    save(model.state_dict(), "model_final.pth")
    save(random_model(1).state_dict(), "model_init.pth")
    assert_same(load_checkpoint(tmp_path), model)


@pytest.mark.parametrize(
    ("field", "wrong", "right"),
    [
        *(("n_layers", 3, 2), ("d_model", 32, 16), ("n_heads", 4, 2), ("d_head", 8, 4)),
        *(("d_mlp", 64, 24), ("n_ctx", 41, 40), ("d_vocab", 9, 7), ("d_vocab_out", 2, 7)),
        *(("attn_only", True, False), ("gated_mlp", True, False)),
        *(("normalization_type", "RMS", "LN"), ("normalization_type", None, "LN")),
        ("positional_embedding_type", "rotary", "'standard'"),
    ],
)
def test_config_that_disagrees(model, save, field, wrong, right):
    with pytest.raises(ml.MixlensError, match=f"{field} = {wrong!r}, but the tensors have {right}"):
        load_checkpoint(save(state_dict_3(model)), CONFIG | {field: wrong})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"attention_dir": "bidirectonal"}, "did you mean bidirectional"),
        ({"act_fn": "rellu"}, "did you mean relu"),
        ({"eps": "small"}, "eps can't be 'small'"),
        ({"eps": float("nan")}, "eps can't be nan"),
        ({"act_fn": "relu", "activation": "gelu"}, "'relu' and, in activation, as 'gelu'"),
        ({"lr": 0.1}, "has only lr"),
        ({"teacher": {"n_layers": 2}, "student": {"n_layers": 1}}, "two models"),
        ("absent.json", "can't read absent.json"),
    ],
)
def test_bad_configs(model, save, config, message):
    with pytest.raises(ml.MixlensError, match=message):
        load_checkpoint(save(model.state_dict()), config)


def test_keys_of_the_data(model, save):
    path = save(model.state_dict())
    assert_same(load_checkpoint(path, CONFIG | {"vocab_size": 5, "block_size": 8}), model)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_files_beside_the_checkpoint(random_model, save, tmp_path, encoding):
    model = random_model(act_fn="gelu", eps=1e-2)
    path, config = save(model.state_dict()), CONFIG | {"act_fn": "gelu"}
    training = {"lr": 1e-3, "optimizer": "sgd", "seed": 3, "betas": (0.9, 0.99)}
    texts = {
        "config.json": json.dumps(config | training | {"eps": 1e-2, "d_mlp": None}, indent=1),
        "config.yaml": yaml.dump(config | training) + "eps: 1e-2\n",
        "hparams.yml": yaml.dump({"model": config | {"eps": 1e-2}, "adam": {"eps": 1e-8}}),
        "Config.YAML": yaml.dump({k: {"value": v} for k, v in (config | {"eps": 1e-2}).items()}),
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text, encoding, newline="\r\n")
        assert_same(load_checkpoint(path), model)
        assert_same(load_checkpoint(path, tmp_path / name), model)
        (tmp_path / name).unlink()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: !!python/name:os.getcwd", "line 1"),
        ("a: 1\na: 2", "twice"),
        ("a: 1\n\tb: 2", "line 2"),
        ("[" * 5000, "not valid YAML"),
    ],
    ids=["python", "twice", "tab", "deep"],
)
def test_bad_yaml(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(ml.MixlensError, match=message):
        read_table(tmp_path / "a.yaml")


def test_yaml_merges(tmp_path):
    (tmp_path / "a.yaml").write_text("a: &a {x: 1, y: 2}\nb: &b {<<: *a, x: 3}\nc: {<<: *b}")
    assert read_table(tmp_path / "a.yaml")["c"] == {"x": 3, "y": 2}


def test_pickled_configs(random_model, save, tmp_path):
    model = random_model(act_fn="gelu", attention_dir="bidirectional")
    bare = save(model.state_dict(), "bare.pt")
    for config in (model.cfg, model.cfg.to_dict()):
        path = save({"model": model.state_dict(), "config": config, "losses": np.ones(3)})
        with pytest.raises(pickle.UnpicklingError):
            torch.load(path, weights_only=True)
        assert_same(load_checkpoint(path), model)
        assert_same(load_checkpoint(bare, save(config, "mine.pt")), model)
        (tmp_path / "cfg.pkl").write_bytes(pickle.dumps(config))
        assert_same(load_checkpoint(bare), model)


def test_the_callers_allow_list_is_kept_apart(model, save):
    path = save({"model": model.state_dict(), "config": model.cfg})
    with torch.serialization.safe_globals([np.dtype, type(model.cfg)]):
        before = set(torch.serialization.get_safe_globals())
        assert_same(load_checkpoint(path), model)
        assert set(torch.serialization.get_safe_globals()) == before


def test_config_object_of_an_old_version(model, save, monkeypatch):
    name = "transformer_lens.HookedTransformerConfig"
    old = type("HookedTransformerConfig", (), {"__module__": name})
    config = old()
    vars(config).update(CONFIG, initializer_range=np.float64(0.2), d_vocab_out=-1, rotary_dim=None)
    vars(config).update(device=torch.device("cuda"), use_split_qkv_normalized_input=False)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, name, types.SimpleNamespace(HookedTransformerConfig=old))
        path = save({"model": model.state_dict(), "config": config})
    assert_same(load_checkpoint(path), model)


def test_other_pickles_run_only_when_trusted(model, save, tmp_path):
    marker = tmp_path / "ran"

    class Touches:
        def __reduce__(self):
            return marker.touch, ()

    content = {"model": model.state_dict(), "config": CONFIG, "extra": Touches()}
    (tmp_path / "plain.pkl").write_bytes(pickle.dumps(content))
    old = save(content, "old.pt", _use_new_zipfile_serialization=False)
    for path in (save(content), old, tmp_path / "plain.pkl"):
        with pytest.raises(ml.MixlensError, match="trust=True"):
            load_checkpoint(path)
        with pytest.raises(ml.MixlensError, match="trust=True"):
            load_checkpoint(path, path)
        assert not marker.exists()
        assert_same(load_checkpoint(path, trust=True), model)
        marker.unlink()


@pytest.mark.hooked_transformer  # a bridge can't be pickled
def test_a_whole_pickled_model_needs_trust(model, save):
    with pytest.raises(ml.MixlensError, match=r"HookedTransformer.*trust=True"):
        load_checkpoint(save(model))
    assert_same(load_checkpoint(save(model), trust=True), model)


@pytest.mark.parametrize("adjacent", [False, True])
def test_rotary_is_kept_and_checked(random_model, save, tmp_path, adjacent):
    rotary = ROTARY | {"rotary_adjacent_pairs": adjacent, "rotary_base": 300}
    model = random_model(**rotary)
    save_checkpoint(tmp_path / "own.safetensors", state_dict_3(model), CONFIG | rotary, 0, "")
    assert_same(load_checkpoint(tmp_path / "own.safetensors"), model)
    assert_same(load_checkpoint(save(parameters_of(model)), CONFIG | rotary), model)
    path = save(state_dict_3(model))
    assert_same(load_checkpoint(path, CONFIG | rotary | {"n_ctx": 12}), model)
    for name, wrong in [("rotary_base", 310), ("rotary_adjacent_pairs", not adjacent)]:
        with pytest.raises(ml.MixlensError, match=f"{name} = {wrong}, but .* {rotary[name]}"):
            load_checkpoint(path, CONFIG | rotary | {name: wrong})
    state = state_dict_3(model) | {"blocks.1.attn.rotary_cos": torch.ones(40, 4)}
    with pytest.raises(ml.MixlensError, match=r"blocks\.1\.attn\.rotary_cos"):
        load_checkpoint(save(state), CONFIG | rotary)


def test_fields_that_fetch_or_reseed_are_dropped(model, save, tmp_path):
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    path, before = save(model.state_dict()), states()
    risky = {
        "trust_remote_code": True,
        "tokenizer_name": str(tmp_path),
        "device": "cuda",
        "seed": 1,
    }
    cfg = load_checkpoint(path, CONFIG | risky).cfg
    assert [getattr(cfg, name) for name in risky] == [False, None, "cpu", None]
    assert states() == before


def test_models_share_no_config(model, save):
    config = model.cfg
    first, second = (load_checkpoint(save(model.state_dict()), config) for _ in range(2))
    first.set_use_hook_mlp_in(True)
    assert not second.cfg.use_hook_mlp_in
    assert not config.use_hook_mlp_in


def test_arena_sum(real):
    folder = real / "arena-sum"
    model = load_checkpoint(folder / "sum_model.pt")
    tokens = torch.from_numpy(np.load(folder / "tokens.npy")).long()
    loss = model(tokens, return_type="loss", loss_per_token=True)[:, 9:13].mean().item()
    assert loss == pytest.approx(read_table(folder / "expected.json")["loss"], abs=1e-4)
