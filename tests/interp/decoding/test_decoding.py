import numpy as np
import pytest
import torch

import mixlens as ml
from mixlens.interp import decoding as stepping
from mixlens.interp.decoding import decode
from mixlens.models.forward import fused
from mixlens.models.forward.stock import is_stock

PROMPTS = [[1, 2, 3, 4, 5], [6], [0, 3, 3], [2, 2, 1, 0, 6], [5, 4]]
REFERENCE = np.random.default_rng(0).integers(7, size=(20, 30))


def strings(batch):
    return [row[mask].tolist() for row, mask in zip(batch.tokens, batch.mask, strict=True)]


@torch.no_grad()
def one_by_one(predictor, prompts, steps, stop=None):
    done = []
    for row, prompt in enumerate(prompts):
        text = list(prompt)
        for _ in range(steps):
            # Noise is keyed by the row, so the string keeps its own.
            text.append(int(predictor(torch.tensor([text] * (row + 1)))[row, -1].argmax()))
            if text[-1] == stop:
                break
        done.append(text)
    return done


@pytest.fixture(params=["fused", "hooked"])
def path(request, monkeypatch):
    if request.param == "hooked":
        monkeypatch.setattr(fused, "supports", lambda cfg: False)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"positional_embedding_type": "rotary"},
        {"positional_embedding_type": "alibi"},
        {"n_key_value_heads": 1},
        {"attention_dir": "bidirectional"},
    ],
    ids=str,
)
def test_greedy_matches_plain_transformer_lens(random_model, path, fields):
    model = random_model(3, **fields)
    expected = one_by_one(model, PROMPTS, 6)
    assert strings(decode(model, PROMPTS, max_new_tokens=6)) == expected
    stop = expected[0][-3]
    stopped = decode(model, PROMPTS, max_new_tokens=6, stop=stop)
    assert strings(stopped) == one_by_one(model, PROMPTS, 6, stop)


@pytest.mark.parametrize(
    "options",
    [{"ablation": name} for name in ("noise", "zero", "mean", "resample")] + [{"at": -1}],
    ids=str,
)
def test_knockouts_decode_as_when_called_on_each_string(random_model, path, options):
    model = random_model(4)
    edited = ml.Knockout("0.1 1.0 mlp0", **options).apply(model, REFERENCE)
    expected = one_by_one(edited, PROMPTS, 6, stop=2)
    assert strings(decode(edited, PROMPTS, max_new_tokens=6, stop=2)) == expected
    assert expected != one_by_one(model, PROMPTS, 6, stop=2)
    assert is_stock(model)


def test_groups_of_rows_change_nothing(random_model, path, monkeypatch):
    edited = ml.Knockout("0.0", ablation="noise").apply(random_model())
    whole = decode(edited, PROMPTS, max_new_tokens=8, sample=True)
    monkeypatch.setattr(stepping, "_MEMORY_BUDGET", 20_000)
    assert strings(decode(edited, PROMPTS, max_new_tokens=8, sample=True)) == strings(whole)


def test_a_user_s_hook_is_honoured(random_model, path):
    model = random_model()
    model.add_hook("blocks.0.hook_resid_mid", lambda x, hook: x.flip(1))
    assert strings(decode(model, PROMPTS, max_new_tokens=4)) == one_by_one(model, PROMPTS, 4)


def test_ties_are_drawn_by_the_seed():
    def torn(tokens):
        return torch.tensor([0.1, 0.3, 0.3 + 3e-8, 0.299]).log().expand(*tokens.shape, -1)

    drawn = decode(torn, [[1]] * 100, max_new_tokens=20).tokens[:, 1:]
    assert set(drawn.unique().tolist()) == {1, 2}
    assert (drawn == 1).float().mean() == pytest.approx(0.5, abs=0.04)
    assert torch.equal(decode(torn, [[1]] * 7, max_new_tokens=20).tokens[:, 1:], drawn[:7])
    assert not torch.equal(
        decode(torn, [[1]] * 7, max_new_tokens=20, seed=1).tokens[:, 1:], drawn[:7]
    )


def test_samples_follow_the_allowed_distribution():
    def fixed(tokens):
        return torch.tensor([0.1, 0.4, 0.0, 0.3, 0.2]).log().expand(*tokens.shape, -1)

    options = {"max_new_tokens": 20, "sample": True, "allowed": [0, 2, 3]}
    drawn = decode(fixed, [[1]] * 300, **options).tokens[:, 1:]
    assert set(drawn.unique().tolist()) == {0, 3}
    assert (drawn == 3).float().mean() == pytest.approx(0.75, abs=0.025)
    assert torch.equal(decode(fixed, [[1]] * 7, **options).tokens[:, 1:], drawn[:7])
    assert not torch.equal(decode(fixed, [[1]] * 7, seed=1, **options).tokens[:, 1:], drawn[:7])


@pytest.mark.parametrize(
    "options", [{"transition_tokens": True}, {"token_ids": [7, 2, 4], "bos": 0}]
)
def test_decoding_goes_through_the_task_s_encoding(options):
    task = ml.MarkovMixture.from_matrices([[0, 1, 0], [0, 0, 1], [1, 0, 0]], **options)
    batch = decode(task.bayes, task.encode(torch.tensor([[0, 1]])), max_new_tokens=4, task=task)
    assert torch.equal(batch.tokens, task.encode(torch.tensor([[0, 1, 2, 0, 1, 2]])))
    assert batch.targets[0, -5:].tolist() == [*(task.scored_tokens[i] for i in (2, 0, 1, 2)), -100]


def test_a_string_ends_with_the_context(random_model, path):
    batch = decode(random_model(n_ctx=8), PROMPTS, max_new_tokens=10**6)
    assert batch.mask.sum(dim=1).tolist() == [9] * 5


@pytest.mark.parametrize(
    ("prompts", "options", "complaint"),
    [
        (PROMPTS, {"max_new_tokens": 0}, "max_new_tokens must be"),
        (PROMPTS, {"allowed": []}, "at least one token"),
        (PROMPTS, {"allowed": [9]}, "only 7 logits"),
        ([[9]], {}, "outside the model's vocabulary"),
        ([[1] * 50], {}, "n_ctx is 40"),
        (ml.CoinMixture(), {}, "not a task"),
    ],
)
def test_bad_input(random_model, prompts, options, complaint):
    with pytest.raises(ml.MixlensError, match=complaint):
        decode(random_model(), prompts, **{"max_new_tokens": 2} | options)


def test_tokens_that_the_task_lacks_are_never_generated():
    task, likes_the_last = ml.CoinMixture(), lambda t: torch.arange(50.0).expand(*t.shape, -1)
    decoded = decode(likes_the_last, task.sample(2).tokens[:, :2], task=task, max_new_tokens=3)
    assert (decoded.tokens[:, 2:] == task.d_vocab_out - 1).all()


def test_a_model_whose_outputs_are_not_its_inputs(random_model):
    with pytest.raises(ml.MixlensError, match="give the task"):
        decode(random_model(d_vocab_out=3), PROMPTS, max_new_tokens=1)
    for model, allowed in (
        (random_model(d_vocab_out=3), range(3)),
        (random_model(d_vocab_out=6), None),
    ):
        decoded = decode(model, PROMPTS, max_new_tokens=2, allowed=allowed)
        assert strings(decoded) == one_by_one(model, PROMPTS, 2)
    with pytest.raises(ml.MixlensError, match="reads 7 tokens and predicts 9"):
        decode(random_model(d_vocab_out=9), PROMPTS, max_new_tokens=1)


@pytest.mark.parametrize("noise", ["uninformative", "informative"])
@pytest.mark.parametrize("weighting", ["posterior", "vote"])
def test_bayes_decodes_stepwise_as_when_called(noise, weighting):
    task = ml.DyckMixture(["()", "[]{}"], max_brackets=16, noise_rate=0.1)
    bayes, prompts = (
        task.generalized(noise, weighting),
        task.from_text(["([{", "", "[(]", "()."] * 3),
    )
    options = {"max_new_tokens": 17, "sample": True, "stop": 1}
    called = decode(lambda tokens: bayes(tokens), prompts, **options)
    assert strings(decode(bayes, prompts, **options)) == strings(called)
    with pytest.raises(ml.MixlensError, match=r"undefined on the prompt '\(\[\{'"):
        decode(task.bayes, prompts[:1], **options)
