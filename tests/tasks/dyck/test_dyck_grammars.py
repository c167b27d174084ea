import itertools
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mixlens as ml
from mixlens.tasks.dyck.mixture import DyckMixture
from mixlens.tasks.dyck.strings import Grammar, compositionality

PAIRS = ["()", "[]", "{}"]
TEXT = DyckMixture()


def naive(text, pairs, nested=True, ignore_others=False):
    """Cancel adjacent pairs until none is left."""
    if not ignore_others and set(text) - set("".join(pairs)):
        return False
    if not nested:
        return all(naive(text, [pair], ignore_others=True) for pair in pairs)
    text = "".join(char for char in text if char in "".join(pairs))
    while pair := next((pair for pair in pairs if pair in text), None):
        text = text.replace(pair, "")
    return not text


def agree(texts):
    tokens, accepted = TEXT.from_text([text + "." for text in texts]).tokens, 0
    for types, *options in itertools.product([(0,), (0, 2), (0, 1, 2)], *[[True, False]] * 2):
        verdicts = Grammar(types, options[0]).accepts(tokens, ignore_others=options[1]).tolist()
        assert verdicts == [naive(text, [PAIRS[i] for i in types], *options) for text in texts]
        accepted += sum(verdicts)
    return accepted


def test_checkers_match_a_naive_one_on_all_short_strings():
    texts = ["".join(x) for n in range(5) for x in itertools.product("()[]{}", repeat=n)]
    assert agree(texts) > 500


@given(st.integers(0, 10**6), st.integers(0, 20), st.sampled_from(["none", "informative"]))
def test_checkers_match_a_naive_one_on_generated_strings(seed, place, noise):
    task = DyckMixture(max_brackets=24, noise=noise)
    texts = task.to_text(task.sample(6, seed=seed)) + task.to_text(task.sample_ood(6, seed=seed))
    swapped = [t[:place] + t[place : place + 2][::-1] + t[place + 2 :] for t in texts]
    assert agree(texts + swapped)


def test_a_string_needs_its_markers():
    rows = [[0, 3, 4, 1, 4], [0, 3, 4, 2, 2], [0, 3, 2, 4, 1], [0, 3, 0, 4, 1], [3, 3, 4, 1, 2]]
    verdicts = Grammar((0,)).accepts(torch.tensor(rows), ignore_others=True)
    assert verdicts.tolist() == [True, False, False, False, False]


@pytest.mark.parametrize(
    ("components", "test", "value"),
    [
        (["()[]", "(){}", "[]{}"], "()[]{}", 1),
        (["()[]", "(){}"], "()[]{}", 2 / 3),
        (["()", "[]"], "()[]", 1 / 3),
        (["()", "[]", "{}"], "()[]{}", 1 / 6),
    ],
)
def test_the_eight_compositionality_values(components, test, value):
    assert compositionality(components, test, nested=True) == pytest.approx(value)
    assert compositionality(components, test, nested=False) == 1


def test_pooled_compositionality_and_a_type_never_trained_on():
    assert compositionality(["()[]", "(){}"], "()[]{}", pooled=True) == pytest.approx(3 / 5)
    assert compositionality(["()", "[]"], "()[]{}", nested=False) == 0
    with pytest.raises(ml.MixlensError, match="at most 8"):
        compositionality(["()"], "()[]{}<>aAbBcCdDeE")


@given(st.sets(st.frozensets(st.sampled_from([*PAIRS, "<>"]), min_size=1, max_size=3), min_size=1))
def test_compositionality_matches_brute_force(languages):
    pairs = sorted(set().union(*languages))
    shares = []
    for prompt in itertools.product(pairs, repeat=max(3, len(pairs))):
        if set(prompt) == set(pairs):
            start = "".join(pair[0] for pair in prompt)
            texts = {start + "".join(end) for end in itertools.permutations(p[1] for p in prompt)}
            texts = [t for t in texts if all(naive(t, list(x), True, True) for x in languages)]
            shares.append(Fraction(sum(naive(text, pairs) for text in texts), len(texts)))
    share = compositionality(["".join(language) for language in languages], "".join(pairs))
    assert share == pytest.approx(sum(shares) / len(shares))


@pytest.mark.parametrize("nested", [True, False])
@pytest.mark.parametrize(("pairs", "start"), [(PAIRS, "([{"), (PAIRS[:2], "(([")])
def test_chance_matches_enumeration(pairs, start, nested):
    ends = (end for n in (3, 5) for end in itertools.product("".join(pairs), repeat=n))
    exact = sum(
        8.0 ** -(len(end) + 1) for end in ends if naive(start + "".join(end), pairs, nested)
    )
    assert DyckMixture(pairs, max_brackets=14).chance(nested=nested) == pytest.approx(exact)


def test_chance_at_the_paper_s_length():
    chances = [DyckMixture(p).chance(nested=n) for p in (PAIRS, PAIRS[:2]) for n in (True, False)]
    assert chances == pytest.approx([0.000299, 0.002126, 0.000278, 0.000893], abs=5e-7)


def test_no_prefix_of_a_right_string_is_given_up():
    strings = torch.nn.functional.pad(DyckMixture(max_brackets=12).sample_ood(200).targets, (1, 0))
    grammar = Grammar((0, 2))
    for width in range(2, 14):
        going = strings[strings[:, width - 1] > 2, :width]
        assert not grammar.hopeless(going, 13 - width).any()
    assert grammar.hopeless(TEXT.from_text(["())", "({(", "(]]"]).tokens, 2).tolist() == [1, 1, 0]
