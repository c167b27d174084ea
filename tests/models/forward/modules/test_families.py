"""Hugging Face families, found by trial, against plain hooks on modules that are named here."""

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import mixlens as ml
from mixlens.errors import MixlensError
from mixlens.models.forward.dispatch import backend_for
from tests.tiny_families import (
    WINDOW,
    loss_without_head,
    loss_without_output,
    plain_loss,
    prompts,
    randomised,
    tiny_config,
    tiny_model,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::mixlens.errors.MixlensWarning")]

# Two lengths lie beyond every window, and one within the length at which rotary scaling starts.
ROWS = prompts([3 * WINDOW, 3 * WINDOW, 19, 11])
LLAMA = "model.layers.{}.self_attn.o_proj", "model.layers.{}.mlp"
SLIDING = {"use_sliding_window": True, "max_window_layers": 1}
LONG = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0, 3.0, 5.0, 9.0]}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
FAMILIES = {
    "llama": ({}, *LLAMA),
    "qwen2": (SLIDING, *LLAMA),
    "qwen3": (SLIDING | {"head_dim": 12}, *LLAMA),
    "phi3": ({"original_max_position_embeddings": 16, "rope_parameters": LONG}, *LLAMA),
    "phi": ({}, "model.layers.{}.self_attn.dense", LLAMA[1]),
    "gpt_neox": ({}, "gpt_neox.layers.{}.attention.dense", "gpt_neox.layers.{}.mlp"),
    "gemma": ({}, *LLAMA),
    "gemma2": ({"final_logit_softcapping": 2.0}, *LLAMA),
    "gemma3_text": ({}, *LLAMA),
    "olmo": ({}, *LLAMA),
    "olmo2": ({}, *LLAMA),
    "mixtral": ({}, *LLAMA),
    "deepseek_v3": ({}, *LLAMA),
    "cohere": ({}, *LLAMA),
    "bloom": ({}, "transformer.h.{}.self_attention.dense", "transformer.h.{}.mlp.dense_4h_to_h"),
    "mpt": ({}, "transformer.blocks.{}.attn.out_proj", "transformer.blocks.{}.ffn.down_proj"),
    "opt": ({}, "model.decoder.layers.{}.self_attn.out_proj", "model.decoder.layers.{}.fc2"),
}


def assert_equals_plain_hooks(model, heads, mlps, layers=(0, 2), rows=ROWS):
    result = ml.ablate(model, rows, [f"{i}.1" for i in layers] + ["mlp1"], ablation="zero")
    expected = [loss_without_head(model, rows, heads.format(layer), 1) for layer in layers]
    expected.append(loss_without_output(model, rows, mlps.format(1)))
    base = plain_loss(model, rows)
    assert result["baseline"] == pytest.approx(base, abs=1e-4)
    assert abs(result["effect"]).min() > 1e-4
    np.testing.assert_allclose(result["effect"], np.subtract(expected, base), atol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_equals_plain_hooks(family):
    fields, heads, mlps = FAMILIES[family]
    assert_equals_plain_hooks(tiny_model(family, **fields), heads, mlps)


def test_an_mlp_of_routed_and_shared_experts_goes_as_one():
    model = tiny_model("granitemoeshared", shared_intermediate_size=16)
    result, layer = ml.ablate(model, ROWS, "mlp1", ablation="zero"), model.model.layers[1]
    layer.shared_mlp.register_forward_hook(lambda *arguments: 0 * arguments[2])
    expected = loss_without_output(model, ROWS, "model.layers.1.block_sparse_moe")
    assert (result["baseline"] + result["effect"]).item() == pytest.approx(expected, abs=1e-5)


def test_lora():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = randomised(get_peft_model(tiny_model("llama"), config))
    assert_equals_plain_hooks(model, *(f"base_model.model.{name}" for name in LLAMA))
    assert not ml.provenance(ml.circuits.logit_attribution(model, ROWS)).get("warnings")


def test_a_multimodal_wrapper():
    text = tiny_model("gemma3_text").config.to_dict()
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = randomised(transformers.Gemma3ForConditionalGeneration(config))
    assert_equals_plain_hooks(model, *(n.replace("model.", "model.language_model.") for n in LLAMA))


def test_layers_without_attention_have_no_heads():
    model = tiny_model("lfm2", full_attn_idxs=[1])
    assert_equals_plain_hooks(
        model, "model.layers.{}.self_attn.out_proj", "model.layers.{}.feed_forward", [1]
    )
    task = ml.MarkovMixture(n_chains=3, n_states=4, length=12)
    grids = [
        ml.knockout(model, ROWS, ablation="zero")["effect"],
        ml.attention_maps(model, ROWS, length=4)["attention"],
        ml.pattern_scores(model, ROWS)["distance"],
        ml.attribute(model, task, n_sequences=8, describe="none")["ood_kl_change"],
    ]
    for grid in grids:
        assert grid.sel(layer=0).isnull().all()
        assert grid.sel(layer=1).notnull().all()
    with pytest.raises(MixlensError, match=r"no 0\.1: that layer has no attention"):
        ml.ablate(model, ROWS, "0.1")


def test_a_model_without_attention_is_still_a_predictor():
    model = tiny_model("mamba", state_size=4)
    assert ml.loss(model, ROWS)["loss"] == pytest.approx(plain_loss(model, ROWS), abs=1e-4)
    with pytest.raises(MixlensError, match="no softmax attention ran in this MambaForCausalLM"):
        ml.knockout(model, ROWS)


def test_dynamic_rotary_scaling_forgets_earlier_prompts():
    def fresh():
        return tiny_model("llama", max_position_embeddings=16, rope_parameters=DYNAMIC)

    model, rows = fresh(), prompts([40, 20])
    expected = [plain_loss(fresh(), [row]) for row in rows]
    result = ml.ablate(model, rows, "0.0", ablation="zero")
    np.testing.assert_allclose(result["baseline_by_prompt"], expected, atol=1e-5)
    assert plain_loss(model, rows[1:]) == expected[1]


@pytest.mark.parametrize("family", ["mistral", "gpt_oss"])
def test_patterns_are_those_that_the_model_returns(family):
    model, eager = tiny_model(family), tiny_model(family, attn_implementation="eager")
    expected = eager(torch.tensor(ROWS[:1]), output_attentions=True).attentions
    for each in (model, eager):
        maps = ml.attention_maps(each, ROWS, length=len(ROWS[0]))["attention"]
        np.testing.assert_allclose(maps, torch.cat(expected).detach(), atol=1e-5)
    assert backend_for(eager).unmodified


def test_a_kernel_that_hides_its_softmax_has_heads_but_no_patterns():
    def kernel(module, q, k, v, mask, scaling, **_):
        k, v = (x.repeat_interleave(2, dim=1) for x in (k, v))
        weights = (q @ k.mT * scaling).exp().tril()
        return (weights / weights.sum(dim=-1, keepdim=True) @ v).transpose(1, 2), None

    transformers.AttentionInterface.register("hidden", kernel)
    model = tiny_model("llama", attn_implementation="hidden")
    assert_equals_plain_hooks(model, *LLAMA)
    assert model.config._attn_implementation == "hidden"
    with pytest.raises(MixlensError, match="attention patterns of layer 0"):
        ml.attention_maps(model, ROWS)


def test_a_model_in_double_precision_keeps_it():
    model, rows = tiny_model("llama").double(), ROWS[:1]
    assert_equals_plain_hooks(model, *LLAMA, rows=rows)
    assert {weight.dtype for weight in model.parameters()} == {torch.float64}


def test_a_soft_cap_is_computed_under_any_kernel():
    model = tiny_model("gemma2", attn_logit_softcapping=0.1, attn_implementation="eager")
    expected = plain_loss(model, ROWS)
    model.config._attn_implementation = "sdpa"
    assert ml.loss(model, ROWS)["loss"] == pytest.approx(expected, abs=1e-5)
    assert model.config._attn_implementation == "sdpa"


def test_an_encoder_decoder_is_refused():
    sizes = {"encoder_layers": 1, "encoder_attention_heads": 4, "encoder_ffn_dim": 8}
    model = transformers.BartForConditionalGeneration(tiny_config("bart", **sizes))
    for call in (lambda: ml.loss(model, ROWS), lambda: ml.wrap(model)):
        with pytest.raises(MixlensError, match="encoder-decoder"):
            call()


def test_sums_that_are_normalised_are_not_split():
    with pytest.raises(MixlensError, match=r"model\.layers\.0 does more than add"):
        ml.circuits.logit_attribution(tiny_model("olmo2"), ROWS)


def test_a_rotary_model_is_a_predictor_beyond_its_declared_context():
    model = tiny_model("llama", max_position_embeddings=16)
    assert ml.loss(model, ROWS)["loss"] == pytest.approx(plain_loss(model, ROWS), abs=1e-5)
    with pytest.raises(MixlensError, match=r"24 tokens.* is 16: .*wrap\(model, n_ctx=\)"):
        ml.knockout(model, ROWS, ablation="zero")
    with pytest.raises(MixlensError, match=r"n_ctx is 20: shorten it$"):
        ml.loss(ml.wrap(model, n_ctx=20), ROWS)
    model.config.max_position_embeddings = 24
    assert_equals_plain_hooks(model, *LLAMA)


def test_text_needs_a_tokenizer_that_is_given_or_stored(tmp_path):
    words = Tokenizer(models.WordLevel({"<s>": 1, "a": 2, "b": 3, "?": 0}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>")
    model = tiny_model("llama")
    with pytest.raises(MixlensError, match="no tokenizer"):
        ml.loss(model, ["a b b"])
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    stored = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    loaded = tiny_model("llama")
    loaded.tokenizer = tokenizer  # as `load_checkpoint` leaves it
    for each in (ml.wrap(model, tokenizer=tokenizer), stored, ml.wrap(loaded, n_ctx=99)):
        result = ml.ablate(each, ["a b b"], "0.0", ablation="zero")
        assert result["baseline"] == pytest.approx(plain_loss(model, [[2, 3, 3]]), abs=1e-5)
