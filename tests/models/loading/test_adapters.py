"""An adapter's folder gives the logits of peft's own model, or is refused with the cause."""

import copy
import importlib.util
import json

import pytest
import torch

import mixlens as ml

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::mixlens.errors.MixlensWarning")]

TOKENS = torch.randint(13, (20, 12), generator=torch.Generator().manual_seed(1))


@pytest.fixture
def base(write_hugging_face, tmp_path):
    model = write_hugging_face(tmp_path / "base", "llama", intermediate_size=24)
    model.name_or_path = str(tmp_path / "base")
    return model


def trained(base, folder, seed=0, vocabulary=13, embeddings=False, **options):
    import peft

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = copy.deepcopy(base)
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
        config = peft.LoraConfig(**{"target_modules": ["q_proj", "o_proj"]} | options)
        model = peft.get_peft_model(model, config).eval()
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.data += 0.3 * torch.randn_like(weight)
    model.save_pretrained(folder, save_embedding_layers=embeddings)
    return model


def assert_same(model, expected, tokens=TOKENS):
    torch.testing.assert_close(model(tokens).logits, expected(tokens).logits, atol=1e-5, rtol=0)


def test_a_series_of_adapters(base, tmp_path):
    models = {step: trained(base, tmp_path / f"run/checkpoint-{step}", step) for step in (1, 2)}
    assert (models[1](TOKENS).logits - base(TOKENS).logits).abs().max() > 0.01
    for step, expected in models.items():
        assert_same(ml.open_series(tmp_path / "run").load(step), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_save": ["lm_head", "embed_tokens"]},
        {"embeddings": True},
        {"embeddings": True, "target_modules": ["embed_tokens", "lm_head"]},
    ],
)
def test_added_tokens(base, tmp_path, options):
    expected = trained(base, tmp_path / "adapter", vocabulary=16, **options)
    assert_same(ml.load_checkpoint(tmp_path / "adapter"), expected, TOKENS + 3)


def test_added_tokens_without_their_weights(base, tmp_path):
    trained(base, tmp_path / "adapter", vocabulary=16, modules_to_save=["embed_tokens"])
    with pytest.raises(ml.MixlensError, match="vocabulary of 16 tokens and its base model of 13"):
        ml.load_checkpoint(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"base_model_name_or_path": "./moved"}, "set base_model_name_or_path"),
        ({"target_modules": ["q_proj", "o_proj", "v_proj"]}, "disagree about.*v_proj"),
        ({"target_modules": ["q_proj"]}, "disagree about.*o_proj"),
        ({"megatron_config": {"a": 1}, "megatron_core": "own"}, "isn't a plain LoRA"),
        ({"alora_invocation_tokens": [7, 8]}, "isn't a plain LoRA.*alora"),
        ({"task_type": "SEQ_CLS"}, "isn't a plain LoRA.*SEQ_CLS"),
        ({"use_next_years_variant": True}, "upgrade peft"),
    ],
)
def test_refusals(base, tmp_path, change, message):
    trained(base, tmp_path / "adapter")
    file = tmp_path / "adapter/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(ml.MixlensError, match=message):
        ml.load_checkpoint(file.parent)


def test_an_adapter_beside_the_weights_is_never_dropped(base, tmp_path, monkeypatch):
    expected = trained(base, tmp_path / "base")
    assert_same(ml.load_checkpoint(tmp_path / "base"), expected)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ml.MixlensError, match="pip install peft"):
        ml.load_checkpoint(tmp_path / "base")
