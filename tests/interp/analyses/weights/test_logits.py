import numpy as np
import pytest
import torch

import mixlens as ml

TASK = ml.MarkovMixture(3, 4, length=12)
BATCH = TASK.sample(20, seed=0)


def centred(logits):
    logits = logits.detach().double()[:, 2:]
    return (logits - logits.mean(dim=-1, keepdim=True)).flatten().numpy()


@pytest.mark.parametrize(
    "fields",
    [{}, {"normalization_type": "RMS", "n_heads": 4, "n_key_value_heads": 2, "attn_only": True}],
)
def test_it_equals_least_squares_on_transformer_lens_cache_and_adds_up(random_model, fields):
    model = random_model(d_vocab=4, **fields)
    result = ml.decompose_logits(model, TASK, BATCH, positions="2:")
    logits, cache = model.run_with_cache(BATCH.tokens)
    outputs = [
        m(BATCH.tokens).log_softmax(-1).clamp(min=np.log(1e-3)) for m in TASK.mechanisms().values()
    ]
    design = np.stack([centred(output) for output in outputs], axis=1)

    def direct(stream):
        stream = stream if fields else stream - stream.mean(dim=-1, keepdim=True)
        return stream / cache["ln_final.hook_scale"] * model.ln_final.w @ model.W_U

    def fit(logits):
        coefficients = np.linalg.lstsq(design, centred(logits), rcond=None)[0]
        return coefficients, centred(logits) - design @ coefficients

    total, left = fit(logits)
    np.testing.assert_allclose(result["total"], total, atol=1e-5)
    squares = (centred(logits) ** 2).sum()
    assert result["r2"] == pytest.approx(1 - left @ left / squares, abs=1e-6)
    streams = {"embed": cache["resid_pre", 0], "1.1": cache["z", 1][:, :, 1] @ model.W_O[1, 1]}
    for part, stream in (streams | ({} if fields else {"mlp0": cache["mlp_out", 0]})).items():
        (coefficients, own), ours = fit(direct(stream)), result.sel(part=part)
        np.testing.assert_allclose(ours["coefficient"], coefficients, atol=1e-5)
        assert ours["unexplained"] == pytest.approx(own @ left / squares, abs=1e-5)
        assert ours["remainder"] == pytest.approx(np.sqrt((own**2).mean()), abs=1e-5)
    middle = fit(direct(cache["resid_pre", 0] + cache["attn_out", 0]))[0]
    np.testing.assert_allclose(result["cumulative"].sel(depth="attn0"), middle, atol=1e-5)
    np.testing.assert_allclose(result["cumulative"][-1], total, atol=1e-5)
    np.testing.assert_allclose(result["coefficient"].sum("part"), total, atol=1e-5)
    assert result["unexplained"].sum() == pytest.approx(1 - result["r2"].item(), abs=1e-5)
    assert ((result["total_low"] < total) & (total < result["total_high"])).all()
    assert "poor fit" in result["warnings"].item()


@pytest.mark.parametrize("planted", ["induction", "retrieval"])
def test_the_planted_mechanism_is_found_in_the_last_mlp(planted):
    task = ml.MarkovMixture(8, 4)
    model = getattr(ml.circuits, f"{planted}_model")(*[task] * (planted == "retrieval"))
    result = ml.decompose_logits(model, task, positions="50%:", n_sequences=30)
    known = (result["part"] == "mlp1") & (result["mechanism"] == model.planted.mechanism)
    np.testing.assert_allclose(result["coefficient"], known, atol=0.1)
    assert result["r2"] > 0.95
    assert abs(result["cumulative"].sel(depth="attn1")).max() < 1e-6


def test_ragged_prompts_and_a_knockout(random_model):
    prompts = [row[: 5 + index % 7].tolist() for index, row in enumerate(BATCH.tokens)]
    model = random_model(d_vocab=4)
    edited = ml.Knockout("0.1", ablation="zero").apply(model, prompts)
    result = ml.decompose_logits(edited, TASK, prompts)
    with torch.no_grad():
        model.blocks[0].attn.W_O[1] = 0
        model.b_U.add_(50)  # a constant added to all logits changes nothing
    expected = ml.decompose_logits(model, TASK, prompts[::-1])["coefficient"]
    np.testing.assert_allclose(result["coefficient"], expected, atol=1e-4)
    assert (result["coefficient"].sel(part="0.1") == 0).all()


def test_what_does_not_add_up_is_refused(random_model):
    model = random_model(d_vocab=4)
    model.blocks[0].hook_resid_post.add_hook(lambda x, hook: x + torch.arange(16) / 16)
    with pytest.raises(ml.MixlensError, match="don't add up"):
        ml.decompose_logits(model, TASK, BATCH)


def test_collinear_mechanisms_are_named(random_model):
    own = TASK.mechanisms()
    twins = {"a": own["BICL"], "b": own["BICL"], "UICL": own["UICL"]}
    result = ml.decompose_logits(random_model(d_vocab=4), TASK, BATCH, mechanisms=twins)
    assert result["warnings"].item().startswith("2 of the 3 mechanisms (a and b)")
    assert result["total_low"].isnull().values.tolist() == [True, True, False]
    np.testing.assert_allclose(result["coefficient"].sum("part"), result["total"], atol=1e-5)
    labels = ml.plots.logits_by_part(result, most=3).get_yticklabels()
    assert [label.get_text() for label in labels][3:] == ["others", "total"]
