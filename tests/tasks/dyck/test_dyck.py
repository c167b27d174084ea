import itertools
import math
from collections import Counter, defaultdict

import numpy as np
import pytest
import scipy.stats
import torch

import mixlens as ml
from mixlens.tasks.dyck.mixture import DyckMixture
from mixlens.tasks.dyck.strings import Grammar
from mixlens.tasks.storage import load_task, save_task, task_digest
from mixlens.testing import check_task

THREE = ["()[]", "(){}", "[]{}"]
NOISES = ["none", "uninformative", "informative"]
OPENER = dict(zip(")]}", "([{", strict=True))


def by_hand(own, unseen, noise, rate, limit, close, end):
    """The probability of every string of one component, by following each path of its generator."""
    closer, probabilities = {v: k for k, v in OPENER.items()}, defaultdict(float)
    informative = noise == "informative"

    def walk(text, stack, owed, p):
        mine = [char for char in stack if char in own]
        room = limit - len(text) - len(mine)
        if room == 0:
            probabilities[text + "".join(closer[char] for char in reversed(mine))] += p
            return
        may_open, moves = room - owed >= 2, []
        for char in unseen if noise != "none" else []:
            if not informative:
                moves += [(char, stack, rate), (closer[char], stack, rate)]
                continue
            if may_open:
                moves += [(char, stack + char, 0.9 * rate), (char, stack, 0.1 * rate)]
            if not stack.endswith(char):
                moves += [(closer[char], stack, 0.1 * rate)]
        rest = 1 - sum(q for *_, q in moves)
        leave = (close if stack else end * bool(text)) if may_open else 1
        moves += [(char, stack + char, rest * (1 - leave) / len(own)) for char in own]
        if stack:
            moves += [(closer[stack[-1]], stack[:-1], rest * leave)]
        elif leave:
            probabilities[text] += p * rest * leave
        for char, after, q in moves:
            change = informative * ((char in unseen) - (OPENER.get(char) in unseen))
            if q:
                walk(text + char, after, max(0, owed + change), p * q)

    walk("", "", 0, 1.0)
    return probabilities


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize(("own", "unseen"), [("([", ["{"]), ("(", ["[", "{"])])
def test_sampler_and_likelihood_match_enumeration(noise, own, unseen):
    name = {"([": "()[]", "(": "()"}[own]
    options = {"max_brackets": 6, "close": 0.4, "end": 0.3, "noise": noise, "noise_rate": 0.12}
    task = DyckMixture([name], test="()[]{}", **options)
    exact = by_hand(own, unseen, noise, 0.12, 6, 0.4, 0.3)
    assert sum(exact.values()) == pytest.approx(1)
    likelihoods = task.log_likelihoods(task.from_text([text + "." for text in exact]).tokens)[
        :, -1, 0
    ]
    np.testing.assert_allclose(likelihoods.exp(), list(exact.values()), rtol=1e-9)

    n = 20_000
    counts = Counter(task.to_text(task.sample(n, seed=1)))
    assert counts.keys() <= exact.keys()
    common = [text for text in exact if n * exact[text] >= 5]
    seen, expected = [counts[text] for text in common], [n * exact[text] for text in common]
    if len(common) < len(exact):
        seen, expected = [*seen, n - sum(seen)], [*expected, n - sum(expected)]
    assert scipy.stats.chisquare(seen, expected).pvalue > 1e-4


@pytest.mark.parametrize("noise", NOISES)
def test_bayes_is_the_ratio_of_enumerated_prefix_probabilities(noise):
    task = DyckMixture(["()", "[]"], [0.3, 0.7], max_brackets=6, noise=noise, noise_rate=0.1)
    prefixes = defaultdict(float)
    for prior, own, unseen in [(0.3, "(", ["["]), (0.7, "[", ["("])]:
        for text, p in by_hand(own, unseen, noise, 0.1, 6, 0.5, 0.5).items():
            for length in range(len(text) + 2):
                prefixes[(text + ".")[:length]] += prior * p
    texts = [text for text in prefixes if not text.endswith(".")]
    batch = task.from_text(texts)
    predicted = task.bayes(batch.tokens)[torch.arange(len(texts)), batch.mask.sum(dim=1) - 1].exp()
    exact = [[prefixes.get(text + c, 0) / prefixes[text] for c in "?.?()[]{}"] for text in texts]
    np.testing.assert_allclose(predicted, exact, atol=1e-6)


TASKS = {noise: DyckMixture(THREE, max_brackets=20, noise=noise) for noise in NOISES} | {
    "odd": DyckMixture(["()", "()[]", "<>aA"], [0.2, 0.3, 0.5], max_brackets=13, close=0.7),
    "own brackets": DyckMixture(
        ["«»", "ab"], brackets="«»ab", max_brackets=12, noise="informative"
    ),
}


@pytest.mark.parametrize("name", TASKS)
def test_conforms_and_survives_storage(name, tmp_path):
    assert check_task(TASKS[name], n_sequences=400) is None
    save_task(TASKS[name], tmp_path / "task.json")
    loaded = load_task(tmp_path / "task.json")
    assert task_digest(loaded) == task_digest(TASKS[name])
    assert torch.equal(loaded.sample(9).truth, TASKS[name].sample(9).truth)


@pytest.mark.slow
@pytest.mark.parametrize("noise", NOISES)
def test_conforms_at_the_paper_s_length(noise):
    assert check_task(DyckMixture(THREE, noise=noise)) is None


def test_types_are_equally_frequent():
    tokens = DyckMixture(["()[]", "(){}"], max_brackets=32).sample(6000).tokens
    counts = np.array([(tokens == opener).sum() for opener in (3, 5, 7)])
    np.testing.assert_allclose(counts / counts.sum(), 1 / 3, atol=0.02)


def test_a_type_that_cannot_be_balanced_stays_in_its_component():
    assert DyckMixture(["()", "()[]"]).type_weights[1, :2].min() > 0.04


@pytest.mark.parametrize("limit", [24, 128])
def test_informative_noise_keeps_the_seen_rule_and_nine_in_ten_of_the_unseen(limit):
    task = DyckMixture(["()[]"], test="()[]{}", max_brackets=limit, noise="informative")
    strings = torch.nn.functional.pad(task.sample(4000).targets, (1, 0))
    assert Grammar((0, 1)).accepts(strings, ignore_others=True).all()
    unseen = Grammar((2,)).accepts(strings, ignore_others=True)
    assert unseen.float().mean() == pytest.approx(0.9, abs=0.025)


def test_uninformative_noise_gives_each_unseen_token_its_rate():
    task = DyckMixture(["()", "[]"], noise="uninformative")
    predicted = task.component_log_probs(task.from_text("([").tokens)[0, -1, :, 3:7].exp()
    table_1 = [[0.495, 0.495, 0.005, 0.005], [0.005, 0.005, 0.495, 0.495]]
    np.testing.assert_allclose(predicted, table_1, atol=1e-6)


def test_plain_bayes_says_that_it_is_undefined():
    task = DyckMixture(THREE)
    with pytest.raises(ml.MixlensError, match=r"undefined on the prompt '\(\[\{'"):
        task.bayes(task.from_text(["()", "([{}"]).tokens)
    tokens = task.prompts(ood=True).tokens
    for noise, weighting in itertools.product(NOISES[1:], ["posterior", "tempered", "vote"]):
        totals = task.generalized(noise, weighting)(tokens).exp().sum(dim=-1)
        np.testing.assert_allclose(totals, 1, atol=1e-5)


def test_weightings_follow_their_formulas():
    task = DyckMixture(THREE, noise="uninformative")
    tokens = task.from_text("([{()").tokens
    each, likelihood = (
        task.component_log_probs(tokens)[0, -1].exp(),
        task.log_likelihoods(tokens)[0, -1],
    )
    for weighting, power in {"posterior": 1, "tempered": 100, "vote": 0}.items():
        predicted = task.generalized("uninformative", weighting)(tokens)[0, -1].exp()
        np.testing.assert_allclose(
            predicted, (power * likelihood).softmax(0).float() @ each, atol=1e-6
        )


def test_ragged_prompts_do_not_make_bayes_undefined():
    task = DyckMixture(THREE)
    loss = ml.loss(task.bayes, [[0, 3, 4], [0, 3, 3, 4, 4]], positions=1)["loss"].item()
    assert loss == pytest.approx(math.log(2 * 4) / 2)


@pytest.mark.parametrize("components", [THREE, ["()", "[]"], ["()[]", "{}<>"]])
def test_prompts(components):
    task = DyckMixture(components)
    openers = {name[i] for name in components for i in range(0, len(name), 2)}
    count = max(3, len(openers))
    texts = task.to_text(task.prompts(64, ood=True))
    assert {frozenset(text[:count]) for text in texts} == {frozenset(openers)}
    assert {len(text) for text in texts} == {count + 6}
    inner = task.from_text([text[count:] + "." for text in texts]).tokens
    assert task.test_grammars["nested"].accepts(inner).all()
    assert task.log_likelihoods(task.prompts(64, ood=True).tokens)[:, -1].isneginf().all()
    batch = task.prompts(64)
    assert (
        task.log_likelihoods(batch.tokens)[torch.arange(64), -1, batch.component].isfinite().all()
    )


def test_text_in_and_out():
    task = DyckMixture(THREE)
    batch = task.from_text(["( [ {", "", "()."])
    assert batch.tokens.tolist() == [[0, 3, 5, 7], [0, 2, 2, 2], [0, 3, 4, 1]]
    assert task.to_text(batch) == ["([{", "", "()."]
    assert task.to_text(torch.tensor([[0, 3, 0, 2, 4, 1, 5]])) == ["(??)."]


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda: DyckMixture(["()", "!@"]), r"components\[1\] has the unknown bracket '!'"),
        (lambda: DyckMixture(["()", ""]), r"components\[1\] is ''"),
        (lambda: DyckMixture([]), "must list languages"),
        (lambda: DyckMixture("()[]"), "must list languages"),
        (lambda: DyckMixture(["()[]", "[]()"]), r"has \(\)\[\] twice"),
        (lambda: DyckMixture(["(["]), "whole pairs"),
        (lambda: DyckMixture(["()()"]), "repeats a pair"),
        (lambda: DyckMixture(noise="informativ"), "did you mean informative"),
        (lambda: DyckMixture(noise="uninformative", noise_rate=0.6), "no probability"),
        (lambda: DyckMixture(close=1), "close must be a probability"),
        (lambda: DyckMixture(max_brackets=10**9), "past the limit"),
        (lambda: DyckMixture(brackets="(()"), "distinct characters"),
        (lambda: DyckMixture(max_brackets=8).prompts(), "a completed prompt has 12"),
        (lambda: DyckMixture().from_text("(<"), "unknown bracket '<'"),
        (lambda: DyckMixture().bayes(torch.tensor([[3, 4]])), "must begin with"),
        (lambda: DyckMixture().bayes(torch.tensor([[0, -1]])), "token -1"),
        (lambda: DyckMixture().bayes("(["), "from_text"),
    ],
)
def test_bad_input(build, complaint):
    with pytest.raises(ml.MixlensError, match=complaint):
        build()


@pytest.mark.parametrize("noise", NOISES)
def test_general_analyses_take_a_dyck_task(noise, random_model):
    task = TASKS[noise]
    result = ml.decompose(task.mechanisms()["generalist"], task, n_sequences=30)
    assert result["weight"].sel(mechanism="generalist") > 0.99
    assert result["ood_kl"] < 1e-6
    assert ml.knockout(random_model(d_vocab=9), task, n_sequences=20)["effect"].notnull().all()
