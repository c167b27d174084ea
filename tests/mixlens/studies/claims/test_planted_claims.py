"""Every claim is reproduced on one planted result, and not on another."""

import importlib
import pkgutil
import re

import pytest
import xarray as xr

from mixlens import claims
from mixlens.catalogue.analyses import ANALYSES
from mixlens.claims import bayes, beliefs, causes, diversity, markov, vocabulary
from mixlens.claims.judging import Claim
from mixlens.interp.results import provenance, with_provenance, with_settings
from tests import planted_results as p

THREE, TWO, DYCK_1, TEN = (3, 2, 1.0), (2, 2, 2 / 3), (2, 1, 1 / 3), (10, 2, 1.0)
LASTING = p.PAPER | {32: ".uuLLL"}
NO_BICL = dict.fromkeys(p.PAPER, ".uuRRR")
NO_BLBA = dict.fromkeys(p.PAPER, ".uuLLL")


def with_roles(result, **roles):
    return with_provenance(result, roles=provenance(result)["roles"] | roles)


def mixtures(first, second, other):
    return p.along("mixture", {"one": p.dyck(first), "other": p.dyck(second, mixture=other)})


def noises(plain, informed):
    runs = {"none": p.dyck(plain), "informative": p.dyck(informed, noise="informative")}
    return p.along("noise", runs)


def changes(before, after):
    return p.along("change", {"none": p.dyck(before), "optimizer": p.dyck(after)})


FORMED, UNFORMED, SHORT = (0.8, 2.11, 1000), (0.05, 2.37, 1000), (0.8, 2.11, 500)


def emergence(unused, shared, induction, loss, steps):
    ends = {"induction": [0, 0, induction], "ood_loss": [6.5, 3.03, loss]}
    run = xr.Dataset({name: ("step", values) for name, values in ends.items()})
    run = run.assign(unused_tokens=("step", [unused] * 3), shared_norm=("step", [shared, 0.5, 0.5]))
    run["published_loss"] = xr.DataArray([3.03, 2.10], {"published_step": [49, 1000]})
    return p.sweep(run.assign_coords(step=[0, 49, steps]).data_vars)


# By claim: its analysis, a function that plants a result, and that function's argument for
# "reproduced", for "not reproduced", and for "untestable here" where there is a ceiling or a floor.
PLANTED = {
    markov.UNIGRAM_FIRST: ("decomposition", p.phases, p.PAPER, dict.fromkeys(p.PAPER, ".RRuuL")),
    markov.TRANSIENT: ("decomposition", p.phases, p.PAPER, LASTING),
    markov.RETRIEVAL_WINS: ("decomposition", p.phases, p.PAPER, NO_BLBA),
    markov.LEARNING_WINS: ("decomposition", p.phases, p.PAPER, NO_BICL),
    markov.NEEDS_STEPS: ("decomposition", p.phases, p.PAPER, p.PAPER | {512: "LLLLLL"}, NO_BICL),
    markov.NEEDS_CHAINS: ("decomposition", p.phases, p.PAPER, NO_BLBA, NO_BICL),
    markov.PREDICTS: ("decomposition", lambda x: p.phases(error=x), 0.04, 0.06, float("nan")),
    markov.TRANSIENT_WITH_RIVAL: ("control", p.phases, p.PAPER, LASTING),
    markov.LEARNING_WINS_WITH_RIVAL: ("control", p.phases, p.PAPER, NO_BICL),
    diversity.TRANSIENT: ("decomposition", p.of_regression, p.PAPER, LASTING),
    diversity.THRESHOLD: ("decomposition", p.of_regression, p.PAPER, NO_BICL),
    diversity.LOWER_FIRST: (
        "decomposition",
        lambda x: p.of_order_2({512: x}),
        *(".cuLLL", ".cLbbL", ".cbbbb"),
    ),
    diversity.IN_TURN: (
        "decomposition",
        lambda x: p.of_order_2({512: x}),
        *(".cbbLL", ".ccLLL", ".cbbbb"),
    ),
    diversity.OVERTAKES_LATER: (
        "decomposition",
        lambda x: with_roles(p.of_regression(x), overtaking_paper=["C 2025"]),
        *(p.PAPER | {4: ".uLRRR"}, p.PAPER | {4: ".uLLLR", 32: ".uLRRR"}, p.PAPER),
    ),
    diversity.SAME_SHAPE: ("decomposition", lambda x: p.variants("any", x), LASTING, NO_BLBA),
    diversity.SUPPRESSED: (
        "decomposition",
        lambda x: p.variants("narrow-mlp", x),
        LASTING,
        p.PAPER,
    ),
    diversity.FURTHER: (
        "decomposition",
        lambda x: p.variants("transition-tokens", x),
        *(NO_BICL, p.PAPER),
    ),
    diversity.SOONER: (
        "decomposition",
        lambda x: p.variants("transition-tokens", x),
        *(NO_BICL, p.PAPER, NO_BLBA),
    ),
    markov.EARLY_ASCENT: ("context", lambda x: p.context(rise=x), 0.03, 0.0),
    markov.BOUNDED: (
        "context",
        lambda x: p.context(fall=x[0], possible=x[1]),
        *((0.0, 0.05), (0.03, 0.05), (0.0, 0.0)),
    ),
    markov.MORE_LEARNING: (
        "context_phases",
        lambda x: p.context_phases(*x),
        *((0.3, 0.6), (0.5, 0.5), (0.98, 0.98)),
    ),
    markov.EMERGENCE: ("patterns", lambda x: p.patterns(induction=x), 0.9, 0.1),
    markov.DIAGONAL: (
        "patterns",
        lambda x: p.patterns(x[0], diagonal=x[1]),
        *((p.PAPER, 0.3), (p.PAPER, 0.0), (NO_BLBA, 0.3)),
    ),
    markov.RETRIEVES: ("probes", p.proximity, 0.9, 0.48),
    causes.SURVIVES: ("clamps", lambda x: p.clamps(**x), {}, {"blba": 0.5}, {"leaders": "LL"}),
    causes.DIES: ("clamps", lambda x: p.clamps(**x), {}, {"bicl": 0.5}, {"leaders": "RR"}),
    causes.CARRIED: ("interchange", lambda x: p.interchange(score=x), 0.9, 0.2),
    causes.GRAFTED: ("grafts", lambda x: p.grafts(**x), {}, {"other": 0.4}, {"before": 0.55}),
    causes.SOONER: (
        "causes",
        lambda x: p.trainings("previous-token", "uniform", *x),
        *((".uuLLR", ".uLLLR", ".uuuRR"), (".uuLLR", ".uLLLR", ".uLLLR"), [".uuRRR"] * 3),
    ),
    causes.LASTS: (
        "causes",
        lambda x: p.trainings("last-mlp-frozen", "first-mlp-frozen", *x),
        *((".uuLLR", ".uuLLL", ".uuLLR"), (".uuLLR", ".uuLLL", ".uuLLL"), [".uuLLL"] * 3),
    ),
    beliefs.LINEAR: ("probe", lambda x: p.probe(0.5, x), 0.95, 0.8),
    beliefs.LEARNT: ("probe", lambda x: p.probe(x, 0.96), 0.5, 0.95, 0.995),
    bayes.INSIDE: (
        "response",
        lambda x: p.response(*x),
        *((0.03, 0.0), (0.0, 0.0), (0.0, 0.0, 0.0)),
    ),
    bayes.OUTSIDE: ("response", lambda x: p.response(0.0, x), 0.0, 0.03),
    bayes.LITTLE_LEARNT: ("markov_test", lambda x: p.markov_test(*x), (0.1,), (0.5, -0.5), (0, 0)),
    bayes.TEMPERED: ("span", lambda x: p.span(gain=x), 0.03, 0.003),
    bayes.SHORTER: ("span", lambda x: p.span(**x), {}, {"after": 50.0}, {"before": 1.0}),
    bayes.TRAINED: ("grammar", lambda x: p.dyck(0.5, training=x), 0.95, 0.6),
    bayes.THREE: ("grammar", p.dyck, [0.4, 0.42, 0.44], 1.0),
    bayes.TEN: (
        "grammar",
        lambda x: p.dyck(x[0], training=x[1], mixture=TEN),
        *((0.2, 1.0), (0.6, 1.0), (0.2, 0.5)),
    ),
    bayes.INCONSISTENT: ("grammar", p.dyck, [0.1, 0.5, 0.9], 1.0),
    bayes.BEAT_BAYES: ("grammar", lambda x: p.dyck(x[0], bayes=x[1]), (0.5, 0), (0.5, 0.5), (0, 0)),
    bayes.VOTING: ("grammar", lambda x: p.dyck(x[0], bayes=x[1]), (0.5, 1), (1.0, 0), (1.0, 1)),
    bayes.INFORMED_BAYES: (
        "grammar",
        lambda x: p.dyck(x[0], bayes=x[1], noise="informative"),
        *((0.5, 1), (0.5, 0.5), (1.0, 1)),
    ),
    bayes.EASIER: ("grammar", lambda x: mixtures(*x, DYCK_1), (0.5, 0.1), (0.1, 0.5), (0.0, 0.0)),
    bayes.COMPOSITIONAL: ("grammar", lambda x: mixtures(*x, TWO), (0.5, 0.1), (0.5, 0.5), (1, 1)),
    bayes.TEN_DROP: ("grammar", lambda x: mixtures(*x, TEN), (0.42, 0.18), (0.4, 0.9), (1, 1)),
    bayes.NOISE_HELPS: ("grammar", lambda x: noises(*x), (0.4, 0.9), (1.0, 0.5), (1, 1)),
    bayes.DECIDES: ("grammar", lambda x: changes(*x), (0.9, 0.2), (0.4, 0.45), (1, 1)),
    bayes.SPECIALIZED: (
        "specialization",
        lambda x: p.knockouts(specialized=x),
        *(True, False),
    ),
    vocabulary.UNUSED_TOKENS: (
        "emergence",
        lambda x: emergence(666, 0, *x),
        FORMED,
        UNFORMED,
        SHORT,
    ),
    vocabulary.SHARED_VECTOR: ("emergence", lambda x: emergence(0, 0.5, *x), FORMED, UNFORMED),
    vocabulary.NEITHER: ("emergence", lambda x: emergence(0, 0.05, *x), UNFORMED, FORMED, SHORT),
    vocabulary.FOLLOWS: ("emergence", lambda x: emergence(666, 0, *x), FORMED, UNFORMED),
    bayes.SHARED: ("best_specialization", lambda x: p.knockouts(harm=x), 0.5, 0.99),
}
FITTED = ("decomposition", "control", "context_phases", "clamps", "grafts", "causes")
OF_WEIGHTS = [markov.DIAGONAL, *(claim for claim, case in PLANTED.items() if case[0] in FITTED)]
# What a model that has learnt nothing gives, where that meets a claim's rules.
UNTRAINED = {
    markov.BOUNDED: lambda: p.context(kl=0.3),
    markov.RETRIEVES: lambda: p.proximity(0.9).assign(bigram_utilisation=0.01 + p.SEEDS),
    bayes.OUTSIDE: lambda: p.response(-0.1, -0.1, slope=0.0),
    bayes.LITTLE_LEARNT: lambda: p.markov_test(0.0, nll=0.69),
    bayes.TEMPERED: lambda: p.span(explanation="neither"),
}
VERDICTS = ["reproduced", "not reproduced", "untestable here"]
each_claim = pytest.mark.parametrize("claim", PLANTED, ids=lambda claim: claim.text)


def findings(analysis, result):
    options = {"claims": True, "rule": "id", "threshold": 0.8, "early": 200}
    return ANALYSES[analysis].judge(with_settings(result, options))


def is_of(finding, claim):
    def matches(template, text):
        return re.fullmatch(".+".join(map(re.escape, re.split(r"\{\w+\}", template))), text)

    return matches(claim.text, finding.claim) and matches(claim.rule, finding.rule)


def test_every_claim_has_a_planted_pair():
    names = [f"{claims.__name__}.{module.name}" for module in pkgutil.iter_modules(claims.__path__)]
    values = [value for name in names for value in vars(importlib.import_module(name)).values()]
    assert {value for value in values if isinstance(value, Claim)} == set(PLANTED)
    assert all(len(case) >= 4 for case in PLANTED.values())
    judging = {name for name, entry in ANALYSES.items() if entry.claims}
    assert judging == {case[0] for case in PLANTED.values()}


@each_claim
def test_the_verdict_follows_what_was_planted(claim):
    analysis, plant, *arguments = PLANTED[claim]
    for argument, verdict in zip(arguments, VERDICTS, strict=False):
        made = findings(analysis, plant(argument))
        assert all(any(is_of(finding, known) for known in PLANTED) for finding in made)
        assert {finding.verdict for finding in made if is_of(finding, claim)} == {verdict}


@pytest.mark.parametrize("claim", [*OF_WEIGHTS, *UNTRAINED], ids=lambda claim: claim.text)
def test_poor_fits_support_no_claim(claim):
    analysis, plant, true, *_ = PLANTED[claim]
    if claim in UNTRAINED:
        result = UNTRAINED[claim]()
    else:
        result, poor = (
            plant(true),
            {"r2": 0.6, "r2_after": 0.6, "explained": False, "poor_fit": True},
        )
        result = result.assign(
            {k: xr.full_like(result[k], v) for k, v in poor.items() if k in result}
        )
    assert {f.holds for f in findings(analysis, result) if is_of(f, claim)} == {False}


@each_claim
@pytest.mark.slow
def test_conditions_are_judged_apart_and_one_seed_decides_nothing(claim):
    analysis, plant, true, false, *_ = PLANTED[claim]
    both = p.along("weight_decay", {0.0: plant(true), 0.1: plant(false)})
    if claim is bayes.INCONSISTENT:  # it is about the seeds' spread, so it isn't stated of one
        labels = VERDICTS
    else:
        both = both.isel(seed=[1])
        labels = [f"inconclusive: {word} in the one seed" for word in ("holds", "fails")]
    made = [finding for finding in findings(analysis, both) if is_of(finding, claim)]
    outcomes = {(re.findall(r"weight_decay = ([\d.]+)", f.where)[0], f.label) for f in made}
    assert outcomes == {("0.0", labels[0]), ("0.1", labels[1])}
