"""The default knockout depends on what a model computes, and never compares a prompt with itself."""

import pytest
import torch
import xarray as xr

import mixlens as ml

TASK = ml.CoinMixture([0.1, 0.8], max_flips=10)
FEW = {"n_sequences": 20}
PROMPT = [0, 3, 4, 4, 3, 4]


@pytest.fixture(scope="module")
def model(random_model):
    return random_model(d_vocab=5)


@pytest.fixture(scope="module")
def rescaled(random_model):
    """The same function as `model`, in which head 0.1 has an output ten times smaller."""
    model = random_model(d_vocab=5)
    attention = model.blocks[0].attn
    with torch.no_grad():
        attention.W_V[1] /= 10
        attention.b_V[1] /= 10
        attention.W_O[1] *= 10
    return model


ANALYSES = {
    "knockout": lambda m, **o: ml.knockout(m, TASK, **o)["effect"],
    "ablate": lambda m, **o: ml.ablate(m, TASK, "0.1", **o)["effect"],
    "Knockout": lambda m, n_sequences, **o: ml.loss(
        ml.Knockout("0.1", **o).apply(m, TASK), TASK, n_sequences=n_sequences
    )["loss"],
    "specialization": lambda m, **o: ml.specialization(m, TASK, parts="0.1", **o)["score"],
    "attention_span": lambda m, **o: ml.attention_span(
        m, TASK, length=6, knockouts="0.1", n_distances=0, **o
    )["rmse_bayes"],
    "causal_profile": lambda m, **o: ml.causal_profile(m, TASK, length=3, knockouts="0.1", **o)[
        "influence"
    ],
    "response_curve": lambda m, **o: ml.response_curve(
        m, TASK, length=6, biases=[0.3], knockouts="0.1", **o
    )["p_heads"],
}


@pytest.mark.parametrize("name", ANALYSES)
def test_rescaling_a_head_changes_noise_and_not_the_default(model, rescaled, name):
    analyse = ANALYSES[name]
    xr.testing.assert_allclose(analyse(model, **FEW), analyse(rescaled, **FEW), atol=1e-5)
    first, second = (analyse(each, ablation="noise", **FEW) for each in (model, rescaled))
    assert abs(first - second).max() > 1e-3


@pytest.mark.parametrize("ablation", ["mean", "resample", "matched_noise"])
@pytest.mark.parametrize(
    "prompts",
    [[PROMPT], [PROMPT] * 30, [PROMPT, PROMPT[:4]], [[*PROMPT, 3], [*PROMPT, 4]]],
    ids=["one", "copies", "a prefix", "only the last target differs"],
)
def test_a_prompt_is_refused_as_its_own_reference(model, prompts, ablation):
    with pytest.raises(ml.MixlensError, match="a reference of other prompts"):
        ml.knockout(model, prompts, ablation=ablation)


def test_every_way_to_ablate_a_prompt_by_itself_is_refused(model):
    tokens = torch.tensor([PROMPT])
    for call in (
        lambda: ml.Knockout("0.1").apply(model, tokens)(tokens),
        lambda: ml.Circuit("0.1").apply(model, tokens)(tokens),
        lambda: ml.causal_profile(model, tokens, knockouts="0.1"),
        lambda: ml.circuits.faithfulness("0.1", model, tokens),
        lambda: ml.knockout(model, tokens, ablation="counterfactual", reference=tokens),
    ):
        with pytest.raises(ml.MixlensError, match="every effect would be 0"):
            call()


def test_one_prompt_takes_its_means_from_another(model):
    other = torch.tensor([[0, 4, 3, 3, 4, 3]])
    donated = model.run_with_cache(other)[1]["blocks.0.hook_mlp_out"]
    with model.hooks([("blocks.0.hook_mlp_out", lambda _, hook: donated)]):
        expected = model(tokens := torch.tensor([PROMPT]))
    torch.testing.assert_close(ml.Knockout("mlp0").apply(model, other)(tokens), expected)
    assert ml.ablate(model, tokens, "mlp0", reference=other)["effect"] != 0


def test_a_mean_needs_data_and_training_has_none(model, tmp_path):
    with pytest.raises(ml.MixlensError, match=r"apply\(model, task\)"):
        ml.Knockout("0.1").apply(model)
    for during in (ml.Knockout("0.1"), {"knockout": "0.1"}):
        with pytest.raises(ml.MixlensError, match='"zero" or "noise"'):
            ml.train(TASK, tmp_path, steps=1, during=[during])


def test_a_response_under_a_knockout_ignores_the_other_biases_and_may_be_completed(model):
    def after_heads(biases, **options):
        result = ml.response_curve(
            model, TASK, length=6, biases=biases, knockouts="0.*", **options, **FEW
        )
        return result["p_heads"].sel(part="0.*", bias=1).item()

    assert after_heads([1]) == pytest.approx(after_heads([0, 1]), abs=1e-6)
    assert 0 < after_heads([1], completion=3) < 1


def test_answers_are_scored_by_their_logit_difference(model):
    tokens = TASK.prompts(20, 6).tokens
    logits = model(tokens)[:, -1]
    result = ml.ablate(model, tokens, "0.1", answers=(3, 4))
    expected = (logits[:, 3] - logits[:, 4]).mean().item()
    assert result["baseline"].item() == pytest.approx(expected, abs=1e-5)
    assert ml.provenance(result)["settings"]["metric"] == "logit_diff"


def test_a_string_may_outgrow_the_tasks_sample(random_model):
    task = ml.DyckMixture(["()", "[]"], max_brackets=38, close=0.8, end=0.8)
    model, tokens = random_model(d_vocab=task.d_vocab), torch.full((1, task.length), 3)
    reference = task.sample(100)
    assert reference.mask.sum(dim=1).max() < 0.8 * task.length
    seen = []
    model.blocks[1].hook_resid_pre.add_hook(lambda x, hook: seen.append(x[0]))
    model.blocks[0].hook_resid_mid.add_hook(lambda x, hook: seen.append(x[0]))
    ml.Knockout("mlp0").apply(model, reference)(tokens)
    written = seen[-1] - seen[-2]
    torch.testing.assert_close(written[-1], written[reference.mask.sum(dim=1).max() - 1])
    with pytest.raises(ml.MixlensError, match="longer sequences"):
        ml.Knockout("mlp0").apply(model, task.prompts(100))(tokens)
