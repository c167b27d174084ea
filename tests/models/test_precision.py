"""Half precision and TF32, against a copy of the model in float32."""

import copy

import numpy as np
import pytest
import torch

import mixlens as ml
from mixlens.models.precision import full_precision, matmul_precision
from tests.own_models import GPT
from tests.tiny_families import plain_loss, prompts, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::mixlens.MixlensWarning")
ROWS = prompts([9, 9, 6])
KINDS = {
    "llama": lambda _: tiny_model("llama"),
    "gpt2": lambda _: tiny_model("gpt2"),
    "own": lambda _: GPT(),
    "lens": lambda make: make(d_vocab=50, positional_embedding_type="rotary"),
}


def converted(model, dtype):
    return model.to(dtype, print_details=False) if hasattr(model, "cfg") else model.to(dtype)


def analysed(model):
    model = ml.wrap(model) if isinstance(model, GPT) else model
    return [
        ml.ablate(model, ROWS, ["0.1", "mlp1"], ablation="zero")["effect"],
        ml.circuits.logit_attribution(model, ROWS)["attribution"],
        ml.loss(ml.Circuit("0.1->1.0.q 1.0->logits").apply(model, ablation="zero"), ROWS)["loss"],
        ml.decode(model, ROWS, max_new_tokens=2).tokens,
    ]


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("lens", torch.bfloat16),
        pytest.param("own", torch.float16, marks=pytest.mark.slow),
        pytest.param("llama", torch.bfloat16, marks=pytest.mark.slow),
        pytest.param("gpt2", torch.float16, marks=pytest.mark.slow),
    ],
)
def test_half_precision_computes_in_float32(random_model, kind, dtype):
    half = converted(KINDS[kind](random_model), dtype)
    exact = converted(copy.deepcopy(half), torch.float32)
    for got, expected in zip(analysed(half), analysed(exact), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)
    for predictor in half, lambda tokens: half(tokens):
        assert ml.loss(predictor, ROWS)["loss"] == pytest.approx(plain_loss(exact, ROWS), abs=1e-5)
    assert {weight.dtype for weight in half.parameters()} == {dtype}


def test_tables_of_a_model_in_half_precision(random_model):
    half = converted(random_model(d_vocab=50), torch.bfloat16)
    tables = (ml.qk_table(x, ROWS) for x in (half, converted(copy.deepcopy(half), torch.float32)))
    np.testing.assert_allclose(*(table["score"] for table in tables), atol=1e-5)


def test_half_precision_when_asked():
    half, rows = GPT().bfloat16(), ROWS[:1]
    with ml.computing(precision="own"):
        result = ml.loss(half, rows)
    assert result["loss"] == pytest.approx(plain_loss(half, rows), abs=1e-5)
    assert abs(result["loss"] - ml.loss(half, rows)["loss"]) > 1e-4
    assert ml.provenance(result)["source"]["precision"] == "own"


def test_tf32_is_off_in_an_analysis_and_then_as_the_user_left_it():
    seen = set()

    def predictor(tokens):
        seen.add(torch.get_float32_matmul_precision())
        return torch.zeros(*tokens.shape, 50)

    with matmul_precision("high"):
        ml.loss(predictor, ROWS)
        ml.decode(predictor, ROWS, max_new_tokens=1)
        assert (seen, torch.get_float32_matmul_precision()) == ({"highest"}, "high")
        with ml.computing(precision="own"):
            ml.loss(predictor, ROWS)
    assert (seen, torch.get_float32_matmul_precision()) == ({"highest", "high"}, "highest")


@pytest.mark.skipif(torch.__version__ < "2.9", reason="these settings came with torch 2.9")
@pytest.mark.parametrize("owner", [torch.backends, torch.backends.cuda.matmul])
def test_the_newer_settings_of_tf32(owner):
    matmul = torch.backends.cuda.matmul
    owner.fp32_precision = "tf32"
    try:
        with full_precision():
            assert (matmul.fp32_precision, matmul.allow_tf32) == ("ieee", False)
        assert matmul.fp32_precision == "tf32"
    finally:
        owner.fp32_precision = "none"
    assert not matmul.allow_tf32
