"""A Hugging Face folder opens as itself, and gives the model's own numbers."""

import json

import pytest
import torch
import torch.nn.functional as F

import mixlens as ml
from mixlens.models.sweep import open_any

pytestmark = pytest.mark.filterwarnings("error::mixlens.errors.MixlensWarning")

SIZES = {"intermediate_size": 24, "max_position_embeddings": 160, "pad_token_id": 0}
GROUPED = SIZES | {"num_key_value_heads": 2}
WINDOW = {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 2, "long_factor": [3.0, 9.0]}
PHI_3 = GROUPED | {"rope_parameters": LONG_ROPE | {"attention_factor": 1.0}}
PHI_3 |= {"original_max_position_embeddings": 80}
DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}
DYNAMIC |= {"max_position_embeddings": 100}
slow = pytest.mark.slow


def prompts(length, n=20):
    return torch.randint(13, (n, length), generator=torch.Generator().manual_seed(1))


@torch.no_grad()
def own_loss(original, tokens):
    logits = original(tokens).logits[:, :-1].float()
    return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).item()


def loss(model, tokens):
    return ml.loss(model, tokens)["loss"].squeeze().values.tolist()


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("qwen2", GROUPED | WINDOW),
        ("phi3", PHI_3),
        ("llama", GROUPED | {"attention_bias": True}),
        pytest.param("mistral", GROUPED | DYNAMIC, marks=slow),
        pytest.param("bloom", SIZES, marks=slow),
    ],
)
def test_long_prompts_get_the_models_own_numbers(write_hugging_face, tmp_path, family, fields):
    original, tokens = write_hugging_face(tmp_path, family, **fields), prompts(150)
    model = open_any(str(tmp_path))[0]
    assert type(model) is type(original)
    within = tokens[:, : fields.get("max_position_embeddings")]
    assert loss(model, within) == pytest.approx(own_loss(original, within), abs=1e-5)
    with torch.no_grad():  # last, since dynamic scaling remembers the longest prompt
        torch.testing.assert_close(model(tokens[:2]).logits, original(tokens[:2]).logits)


def test_a_model_is_loaded_in_float32(write_hugging_face, tmp_path):
    for dtype, stated in [(torch.bfloat16, "bfloat16"), (torch.float32, "bfloat16")]:
        original = write_hugging_face(tmp_path, "olmo2", dtype=dtype, **GROUPED).float()
        config = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": stated}))
        logits = ml.load_checkpoint(tmp_path)(prompts(12)).logits
        torch.testing.assert_close(logits, original(prompts(12)).logits, atol=1e-5, rtol=0)


def test_a_cap_on_the_attention_scores_is_kept(write_hugging_face, tmp_path):
    fields = GROUPED | {"head_dim": 4, "attn_logit_softcapping": 0.1}
    original = write_hugging_face(tmp_path, "gemma2", **fields)
    original.set_attn_implementation("eager")
    output = ml.load_checkpoint(tmp_path)(prompts(12), output_attentions=True)
    torch.testing.assert_close(output.logits, original(prompts(12)).logits, atol=1e-6, rtol=0)
    assert output.attentions[0][..., -1, :].max() < 1.23 / 12  # exp(2 × 0.1) times the least


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox"])
@pytest.mark.parametrize(("template", "row"), [("$A", [1, 2, 2]), ("<s> $A", [0, 1, 2, 2])])
def test_text_is_read_as_its_tokenizer_gives_it(
    write_hugging_face, write_tokenizer, tmp_path, family, template, row
):
    original = write_hugging_face(tmp_path, family, **SIZES | {"rotary_pct": 0.5})
    write_tokenizer(tmp_path, template=template)
    model = ml.load_checkpoint(tmp_path)
    assert model.tokenizer.encode("a b b") == row
    expected = own_loss(original, torch.tensor([row]))
    assert loss(model, ["a b b"] * 20) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("tied", [False, True])
def test_tied_weights_count_once(write_hugging_face, cli, tmp_path, tied):
    original = write_hugging_face(tmp_path / "hf", tie_word_embeddings=tied)
    torch.save(original.state_dict(), tmp_path / "bare.pt")
    expected = sum(weight.numel() for weight in original.parameters())
    for path in (
        [tmp_path / "hf"],
        [tmp_path / "bare.pt", "--config", tmp_path / "hf/config.json"],
    ):
        assert cli("inspect", *path, "--json").json()[0]["parameters"] == expected


@pytest.mark.parametrize(
    "change",
    [{"auto_map": {"AutoModelForCausalLM": "own.GPT2LMHeadModel"}}, {"architectures": ["MyGPT"]}],
)
def test_a_models_own_code_is_not_dropped(write_hugging_face, printed_config, tmp_path, change):
    original = write_hugging_face(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    model = ml.load_checkpoint(tmp_path, printed_config(tmp_path, match="code of its own"))
    torch.testing.assert_close(model(prompts(9)).logits, original(prompts(9)).logits)


def test_neither_a_given_config_nor_a_bias_is_dropped(write_hugging_face, tmp_path):
    write_hugging_face(tmp_path, "llama", **GROUPED | {"mlp_bias": True})
    with pytest.raises(ml.MixlensError, match="differs in act_fn"):
        ml.load_checkpoint(tmp_path, {"act_fn": "relu"})
    config = json.loads((tmp_path / "config.json").read_text())
    for change, cause in [({"mlp_bias": False}, r"proj\.bias"), ({"vocab_size": 9}, "embed_tok")]:
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(ml.MixlensError, match=cause):
            ml.load_checkpoint(tmp_path)


@slow
def test_training_starts_from_a_folder_of_gpt2(write_hugging_face, tmp_path):
    task = ml.MarkovMixture(n_chains=2, n_states=3, length=12)
    original = write_hugging_face(tmp_path / "hf", vocab_size=task.d_vocab)
    settings = {"model": {"tie_word_embeddings": True}, "init": tmp_path / "hf", "steps": 1}
    start, tokens = ml.train(task, tmp_path / "run", **settings).load(0), task.sample(3).tokens
    torch.testing.assert_close(start(tokens), original(tokens).logits, atol=1e-5, rtol=0)


def test_a_model_loaded_in_inference_mode_has_its_mlps(write_hugging_face, tmp_path):
    original = write_hugging_face(tmp_path)
    with torch.inference_mode():
        model = ml.load_checkpoint(tmp_path)
    effects = (
        ml.ablate(m, prompts(9), "mlp1", ablation="zero")["effect"] for m in (model, original)
    )
    assert next(effects).item() == pytest.approx(next(effects).item(), abs=1e-6)


def test_inspect_gives_the_sizes(write_hugging_face, cli, tmp_path):
    write_hugging_face(tmp_path, "phi3", **PHI_3)
    [record] = cli("inspect", tmp_path, "--json").json()
    assert (record["n_layers"], record["n_heads"]) == (2, 4)


@slow
def test_a_loader_may_return_a_hugging_face_model(write_hugging_face, tmp_path):
    original = write_hugging_face(tmp_path / "checkpoint-5")
    options = {"data": prompts(12), "ablation": "zero"}
    expected = ml.knockout(ml.open_series(tmp_path), **options)["effect"].values
    for loader in (lambda _: original, lambda _: ml.wrap(original)):
        effect = ml.knockout(ml.open_series(tmp_path, loader=loader), **options)["effect"]
        assert effect.values == pytest.approx(expected, abs=1e-5)
