"""Whether a Hugging Face folder is converted or runs as itself, it gives the model's own numbers."""

import json

import pytest
import torch
import torch.nn.functional as F

import mixlens as ml
from mixlens.models.lens import is_hooked_transformer
from mixlens.models.sweep import open_any

pytestmark = pytest.mark.filterwarnings("error::mixlens.errors.MixlensWarning")

SIZES = {"intermediate_size": 24, "max_position_embeddings": 160, "pad_token_id": 0}
GROUPED = SIZES | {"num_key_value_heads": 2}
WINDOW = {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 2, "long_factor": [3.0, 9.0]}
PHI_3 = GROUPED | {"rope_parameters": LONG_ROPE | {"attention_factor": 1.0}}
PHI_3 |= {"original_max_position_embeddings": 80}
# Its slow frequency is wrong in a conversion, but too slow for that to show on 64 tokens.
SLOW_ROPE = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e14, "attention_factor": 1.0}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 100}
LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 100.0}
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
    ("family", "fields", "converted"),
    [
        ("qwen2", GROUPED | WINDOW, True),
        ("phi3", PHI_3, False),
        ("gemma2", GROUPED | {"head_dim": 4, "sliding_window": 70}, False),
        pytest.param("qwen3", GROUPED | WINDOW | {"head_dim": 4}, True, marks=slow),
        pytest.param("mistral", GROUPED | {"sliding_window": 70}, True, marks=slow),
        pytest.param("llama", GROUPED | {"sliding_window": 70}, True, marks=slow),  # without effect
        pytest.param("llama", GROUPED | {"rope_parameters": SLOW_ROPE}, False, marks=slow),
        pytest.param("llama", GROUPED | {"rope_parameters": LLAMA_3}, True, marks=slow),
        pytest.param("mistral", GROUPED | DYNAMIC, False, marks=slow),
        pytest.param("mixtral", GROUPED | {"sliding_window": 70}, None, marks=slow),
        pytest.param("phi3", GROUPED | {"sliding_window": 70}, True, marks=slow),
        pytest.param("gemma", GROUPED | {"head_dim": 4}, False, marks=slow),
        pytest.param(
            "gemma3_text", GROUPED | {"head_dim": 4, "sliding_window": 70}, False, marks=slow
        ),
        pytest.param("olmo", GROUPED, False, marks=slow),
        pytest.param("olmo2", GROUPED, False, marks=slow),
        pytest.param("olmo3", GROUPED | {"sliding_window": 70}, None, marks=slow),
        pytest.param("phi", SIZES, None, marks=slow),
        pytest.param("gptj", SIZES | {"rotary_dim": 2}, True, marks=slow),
        pytest.param("bloom", {}, None, marks=slow),
    ],
)
def test_long_prompts_get_the_models_own_numbers(
    write_hugging_face, tmp_path, family, fields, converted
):
    original, tokens = write_hugging_face(tmp_path, family, **fields), prompts(150)
    model = open_any(str(tmp_path))[0]
    assert converted in (None, is_hooked_transformer(model))
    within = tokens[:, : fields.get("max_position_embeddings")]
    assert loss(model, within) == pytest.approx(own_loss(original, within), abs=1e-5)
    with torch.no_grad():  # last, since dynamic scaling remembers the longest prompt
        output, expected = model(tokens[:2]), original(tokens[:2]).logits
    torch.testing.assert_close(getattr(output, "logits", output), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "fields", "cause"),
    [
        ("phi3", PHI_3, "longrope"),
        ("llama", GROUPED | {"attention_bias": True}, "are off by"),
    ],
)
def test_a_conversion_is_exact_or_there_is_none(
    write_hugging_face, tmp_path, family, fields, cause
):
    original = write_hugging_face(tmp_path, family, **fields)
    for name, value in original.named_parameters():
        value.data *= 1e-3 if name.endswith("bias") else 1  # so it is only slightly wrong
    original.save_pretrained(tmp_path)
    logits = ml.load_checkpoint(tmp_path)(prompts(90)).logits
    torch.testing.assert_close(logits, original(prompts(90)).logits, atol=1e-6, rtol=0)
    with pytest.raises(ml.MixlensError, match=f"can't be converted.*{cause}"):
        ml.load_checkpoint(tmp_path, convert=True)


@slow
def test_a_context_that_transformer_lens_shortens(write_hugging_face, tmp_path):
    fields = GROUPED | {"head_dim": 4, "max_position_embeddings": 4096}
    original, tokens = write_hugging_face(tmp_path, "qwen3", **fields), prompts(2100, 1)
    model = ml.load_checkpoint(tmp_path)
    with pytest.warns(ml.MixlensWarning, match="1 sequence"):
        measured = loss(model, tokens)
    assert measured == pytest.approx(own_loss(original, tokens), abs=1e-5)


def test_amplified_rounding_is_no_reason_to_refuse(write_hugging_face, tmp_path):
    original = write_hugging_face(tmp_path, "gpt_neox", intermediate_size=8, rotary_pct=0.5)
    with torch.no_grad():  # LayerNorm takes this away again, with most of float32's digits
        original.gpt_neox.embed_in.weight += 3e4
    original.save_pretrained(tmp_path)
    model = ml.open_series({0: tmp_path}).load()
    assert (model(prompts(20)) - original(prompts(20)).logits).abs().max() > 1e-3
    assert model.cfg.dtype == model.W_E.dtype == torch.float32


def test_the_users_autocast_does_not_decide_a_conversion(write_hugging_face, tmp_path):
    write_hugging_face(tmp_path)
    with torch.autocast("cpu", torch.bfloat16):
        assert is_hooked_transformer(ml.load_checkpoint(tmp_path))


def test_as_itself_a_model_computes_in_float32(write_hugging_face, tmp_path):
    for dtype, stated in [(torch.bfloat16, "bfloat16"), (torch.float32, "bfloat16")]:
        original = write_hugging_face(tmp_path, "olmo2", dtype=dtype, **GROUPED).float()
        config = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": stated}))
        logits = ml.load_checkpoint(tmp_path, convert=False)(prompts(12)).logits
        torch.testing.assert_close(logits, original(prompts(12)).logits, atol=1e-5, rtol=0)


def test_a_cap_on_the_attention_scores_is_kept(write_hugging_face, tmp_path):
    fields = GROUPED | {"head_dim": 4, "attn_logit_softcapping": 0.1}
    original = write_hugging_face(tmp_path, "gemma2", **fields)
    original.set_attn_implementation("eager")
    output = ml.load_checkpoint(tmp_path)(prompts(12), output_attentions=True)
    torch.testing.assert_close(output.logits, original(prompts(12)).logits, atol=1e-6, rtol=0)
    assert output.attentions[0][..., -1, :].max() < 1.23 / 12  # exp(2 × 0.1) times the least


def test_the_steps_of_a_series_stay_comparable(write_hugging_face, write_tokenizer, tmp_path):
    """TransformerLens drops these biases, so only the step at which they are zero is converted."""
    fields, models = GROUPED | {"attention_bias": True, "dtype": torch.bfloat16}, {}
    for step in (0, 1):
        models[step] = write_hugging_face(tmp_path / f"checkpoint-{step}", "llama", **fields)
        for name, value in models[step].named_parameters():
            value.data *= step if name.endswith("bias") else 1
        models[step].save_pretrained(tmp_path / f"checkpoint-{step}")
    write_tokenizer(tmp_path, template="<s> $A")
    series, tokens = ml.open_series(tmp_path), torch.tensor([[0, 1, 2, 2, 1]])
    assert [is_hooked_transformer(series.load(step)) for step in (0, 1)] == [True, False]
    expected = [own_loss(model.float(), tokens) for model in models.values()]
    assert loss(series, ["a b b a"] * 20) == pytest.approx(expected, abs=1e-5)
    alone = series.load(1)
    assert loss(alone, ["a b b a"] * 20) == pytest.approx(expected[1], abs=1e-5)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox"])
@pytest.mark.parametrize(("template", "row"), [("$A", [1, 2, 2]), ("<s> $A", [0, 1, 2, 2])])
def test_text_is_read_as_its_tokenizer_gives_it(
    write_hugging_face, write_tokenizer, tmp_path, family, template, row
):
    original = write_hugging_face(tmp_path, family, **SIZES | {"rotary_pct": 0.5})
    write_tokenizer(tmp_path, template=template)
    model = ml.load_checkpoint(tmp_path, convert=True)
    assert model.to_tokens("a b b").tolist() == [model.tokenizer.encode("a b b")] == [row]
    assert model.to_tokens("a", prepend_bos=True).tolist() == [[0, 1]]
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
    torch.testing.assert_close(model(prompts(9)), original(prompts(9)).logits, atol=1e-5, rtol=0)


def test_neither_a_given_config_nor_a_bias_is_dropped(write_hugging_face, tmp_path):
    write_hugging_face(tmp_path, "llama", **GROUPED | {"mlp_bias": True})
    with pytest.raises(ml.MixlensError, match="differs in act_fn"):
        ml.load_checkpoint(tmp_path, {"act_fn": "relu"})
    config = json.loads((tmp_path / "config.json").read_text())
    for change, cause in [({"mlp_bias": False}, r"proj\.bias"), ({"vocab_size": 9}, "embed_tok")]:
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(ml.MixlensError, match=cause):
            ml.load_checkpoint(tmp_path)


def test_inspect_says_why_a_model_runs_as_itself(write_hugging_face, cli, tmp_path):
    write_hugging_face(tmp_path, "phi3", **PHI_3)
    [record] = cli("inspect", tmp_path, "--json").json()
    assert (record["n_layers"], record["n_heads"]) == (2, 4)
    assert "longrope" in record["runs_as_itself"]


@slow
def test_a_loader_may_return_a_hugging_face_model(write_hugging_face, tmp_path):
    original = write_hugging_face(tmp_path / "checkpoint-5")
    options = {"data": prompts(12), "ablation": "zero"}
    expected = ml.knockout(ml.open_series(tmp_path), **options)["effect"].values
    for loader in (lambda _: original, lambda _: ml.wrap(original)):
        effect = ml.knockout(ml.open_series(tmp_path, loader=loader), **options)["effect"]
        assert effect.values == pytest.approx(expected, abs=1e-5)


@slow
def test_pythia_14m():
    import transformers

    try:
        original = transformers.AutoModelForCausalLM.from_pretrained(
            "EleutherAI/pythia-14m", dtype=torch.float64
        )
    except OSError:
        pytest.skip("pythia-14m can't be downloaded")
    model = ml.load_checkpoint("pythia-14m")
    tokens = model.to_tokens("The capital of France is Paris, and that of Italy is Rome.")
    logits = model.to(torch.float64, print_details=False)(tokens)
    torch.testing.assert_close(logits, original(tokens).logits, atol=1e-3, rtol=0)
