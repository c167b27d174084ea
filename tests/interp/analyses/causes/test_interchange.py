"""Interchanges find the variables that were planted, and no others."""

from functools import cache

import numpy as np
import pytest
import torch
from matplotlib import pyplot

import mixlens as ml
from mixlens.interp.analyses.subspaces import Swapper
from mixlens.interp.calling import Caller
from mixlens.interp.inputs.batches import as_batch
from mixlens.interp.interventions.pairs import given_pairs, pairs_of_task
from mixlens.interp.interventions.stream import site_after

TASK = ml.MarkovMixture(n_chains=4, n_states=4, length=24)
QUICK = {"steps": 40, "n_sequences": 100}


@cache
def retrieval():
    return ml.circuits.retrieval_model(TASK)


@cache
def induction():
    return ml.circuits.induction_model(length=24)


def written_by(model, head):
    """The directions that a head of layer 1 writes to, `[d_model, d_head]`."""
    return Caller(model).backend.W_O(1)[head].T


def held_out(task, variable="posterior", n=12, at=None):
    options = {"at": at, "positions": None, "n_pairs": n, "learns": False, "seed": 0}
    return pairs_of_task(task, task.variables()[variable], **options).held_out


def test_retrieval_carries_the_posterior_where_it_was_planted():
    result = ml.interchange(retrieval(), TASK, variable="posterior", after="1.*", rank=4, **QUICK)
    assert (result["verdict"], result["basis"].dims) == ("supported", ("d_model", "rank"))
    assert result["score_low"] > 0.9 > 0 > result["score_random"]
    assert result["cost_low"] > 0
    # Only differences between the chains' evidence matter, which span three dimensions.
    pooled = written_by(retrieval(), 0)[:, :4]
    differences = torch.linalg.qr(pooled[:, 1:] - pooled[:, :1]).Q.numpy()
    assert np.linalg.svd(differences.T @ result["basis"].values)[1].min() > 0.8


@pytest.mark.slow
def test_induction_carries_its_own_answer_but_no_posterior():
    counting = TASK.mechanisms()["BICL"]
    own = ml.Variable(lambda tokens: counting(tokens)[:, -1].exp(), lambda tokens: torch.eye(4))
    posterior, answer = (
        ml.interchange(induction(), TASK, variable=variable, **QUICK)
        for variable in ("posterior", own)
    )
    assert (posterior["verdict"], answer["verdict"]) == ("refuted", "supported")
    assert posterior["score_high"] < 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    "task",
    [
        TASK,
        ml.HiddenMarkovMixture.mess3(length=8),
        ml.CoinMixture(max_flips=12),
        ml.RegressionMixture(4, n_pairs=4),
        ml.DyckMixture(["()[]", "(){}"], max_brackets=8),
    ],
    ids=lambda task: task.kind,
)
def test_an_untrained_model_carries_nothing(task):
    model = ml.build_model(task)
    for variable in set(task.variables()) - ({"posterior"} if task.kind == "hmm" else set()):
        result = ml.interchange(model, task, variable=variable, **QUICK)
        assert (result["verdict"] != "supported").all()
        assert (result["score"] < 0.4).all()
    assert all(weight.grad is None for weight in model.parameters())


def test_a_subspace_that_only_erases_gets_no_support():
    """The donors' counts are all alike here, so the swap takes the learner's own answer away."""
    pooled = written_by(induction(), 0)
    erased = ml.Steer("1.*", pooled[:, :4].mean(dim=1), project_out=pooled.T, stream=True)
    result = ml.interchange(erased.apply(induction()), TASK, subspace=pooled, n_sequences=100)
    plain = ml.interchange(induction(), TASK, subspace=pooled, n_sequences=100)
    # Against the unswapped model, erasing would count as a success.
    assert result["score"] > plain["score_unswapped"] + 0.3
    assert (result["verdict"], plain["verdict"]) == ("refuted", "refuted")
    assert result["score"] <= 0.05


def test_a_subspace_may_be_given():
    planted, inert = (
        ml.interchange(retrieval(), TASK, subspace=written_by(retrieval(), head), n_sequences=60)
        for head in (0, 1)
    )
    assert (planted["verdict"], inert["verdict"]) == ("supported", "refuted")
    assert inert["score"].item() == pytest.approx(inert["score_unswapped"].item(), abs=1e-3)
    assert inert["cost"].item() == pytest.approx(0, abs=1e-4)


def test_a_subspace_may_come_from_a_probe():
    """The planted stream holds log-likelihoods, so a linear probe of the posterior is inexact."""
    result = ml.interchange(retrieval(), TASK, subspace="probe", n_sequences=100)
    assert result["score_low"] > 0 > result["score_random_high"]
    by_depth = ml.probe(retrieval(), TASK, positions=-1, n_sequences=60)["direction"]
    with pytest.raises(ml.MixlensError, match="select one subspace"):
        ml.interchange(retrieval(), TASK, subspace=by_depth)
    late = ml.interchange(retrieval(), TASK, subspace=by_depth.isel(depth=-1), n_sequences=30)
    assert late.sizes["rank"] == 3  # four posteriors sum to 1
    assert late["score"] > late["score_random"] + 0.5


def test_the_score_equals_plain_hooks_and_plain_sums():
    task = ml.MarkovMixture(n_chains=40, n_states=3, length=10, token_ids=[3, 1, 2], bos=0)
    model, hook, pairs = ml.build_model(task), "blocks.1.hook_resid_pre", held_out(task)
    basis = torch.linalg.qr(torch.randn(32, 5, generator=torch.Generator().manual_seed(0))).Q
    prompts, donors = pairs.prompts.batch.tokens, pairs.donors.batch.tokens[pairs.partners[:, 0]]
    assert (prompts[:, -1] != donors[:, -1]).all()
    theirs = model.run_with_cache(donors)[1][hook]

    def swap(x, hook):
        x[:, -1] += (theirs - x)[:, -1] @ basis @ basis.T

    logits = model.run_with_hooks(prompts, fwd_hooks=[(hook, swap)])[:, -1, [3, 1, 2]].detach()
    weights = (task.log_likelihoods(donors)[:, -1] + task.prior.log()).softmax(dim=1)
    target = torch.einsum("bc,cbs->bs", weights, task.matrices[:, task.decode(prompts)[:, -1]])
    kl = (target * (target.log() - logits.log_softmax(dim=1))).sum()
    blind = (target * (target.log() - pairs.blind)).sum()
    with pytest.warns(ml.MixlensWarning, match="12 sequences is too few"):
        result = ml.interchange(model, task, after="mlp0", subspace=basis, n_sequences=12)
    assert result["score"].item() == pytest.approx(1 - float(kl / blind), abs=1e-4)
    assert result["verdict"] == "inconclusive"  # 12 pairs are too few


def test_no_prediction_that_ignores_the_donor_beats_the_baseline():
    pairs = held_out(ml.MarkovMixture(n_chains=3, n_states=2, length=12), n=2000)
    ends, targets = pairs.prompts.batch.tokens[:, -1], pairs.targets[:, 0].exp()
    for end in (0, 1):
        best = targets[ends == end].mean(dim=0)
        assert torch.allclose(pairs.blind[ends == end].exp(), best, atol=0.015)


@pytest.mark.parametrize("positions", ["rotary", "learned"])
@pytest.mark.parametrize("after", ["embed", "0.*", "mlp0", "1.*", "mlp1"])
def test_one_position_gives_what_whole_prompts_do(after, positions):
    """Coins have prompts of different lengths. A Steer that adds nothing makes them run whole."""
    task = ml.CoinMixture(max_flips=9)
    model, pairs = ml.build_model(task, {"positional_embedding_type": positions}), held_out(task)
    whole = ml.Steer("embed", torch.zeros(32)).apply(model)
    quick, slow = (
        Swapper(m, site_after(after, Caller(model).backend.cfg), pairs) for m in (model, whole)
    )
    basis = torch.linalg.qr(torch.randn(32, 9, generator=torch.Generator().manual_seed(0))).Q
    assert np.array(quick.errors(basis, 0)) == pytest.approx(
        np.array(slow.errors(basis, 0)), abs=1e-5
    )
    a, b = (each.learnt(2, 1, 0) for each in (quick, slow))
    assert torch.allclose(a @ a.T, b @ b.T, atol=1e-2)


def two_chains(n):
    """Pairs for a model that retrieves one of two cycles. Its answer is the state that follows."""
    forward = 0.9 * torch.eye(4).roll(1, 1) + 0.025
    task = ml.MarkovMixture.from_matrices(torch.stack([forward, forward.T]), length=24)
    batch = task.sample(3 * n)
    first, second = (batch.tokens[batch.component == chain][:n].tolist() for chain in (0, 1))
    answers = [((row[-1] + 1) % 4, (row[-1] - 1) % 4) for row in first]
    answers += [((row[-1] - 1) % 4, (row[-1] + 1) % 4) for row in second]
    return ml.circuits.retrieval_model(task), first + second, second + first, answers


@pytest.mark.slow
def test_pairs_of_your_own_are_learnt_and_scored_apart():
    model, prompts, donors, answers = two_chains(60)
    result = ml.interchange(model, prompts, donors=donors, answers=answers, steps=100)
    assert (result["verdict"], result.sizes["rank"], result["accuracy"]) == ("supported", 1, 1)
    assert 40 <= result["n_pairs"] <= 62
    claim = ml.circuits.Carries("1.*", subspace=result["basis"])
    checked = ml.check(claim, model, prompts, reference=donors, answers=answers)
    assert checked["verdict"] == "supported"
    assert "on 120 held-out pairs" in checked["note"].values[0]


@pytest.mark.parametrize("dense", [False, True])
def test_no_prompt_is_both_learnt_from_and_scored(dense):
    rows = [(a, b) for a in range(40) for b in range(40) if (a - b) % 2 and (dense or a ^ b == 1)]
    prompts, donors = (as_batch([[0, row[side]] for row in rows]) for side in (0, 1))
    answers = [([a % 2], [b % 2]) for a, b in rows]
    options = {"at": None, "positions": None, "learns": True, "seed": 0}
    split = given_pairs(prompts, donors, answers, prompts.mask, **options)
    learnt, scored = ({*p.prompts.batch.tokens[:, 1].tolist()} for p in split)
    assert (len(learnt), len(scored), learnt & scored) == (20, 20, set())


@pytest.mark.slow
def test_carries_is_checked_like_any_hypothesis():
    claims = {"1.*": ml.circuits.Carries("1.*", "posterior", steps=40)}
    claims["inert"] = ml.circuits.Carries("1.*", subspace=written_by(retrieval(), 1))
    result = ml.check(claims, retrieval(), TASK, n_sequences=100)
    assert result["verdict"].values.tolist() == ["supported", "refuted"]
    assert result["effect_name"].values[0] == "interchange score"


@pytest.mark.slow
def test_carries_is_a_kind_in_a_file_of_hypotheses(cli, tmp_path):
    run = ml.train(ml.MarkovMixture(3, length=8), tmp_path / "run", steps=1)
    file = tmp_path / "claims.toml"
    file.write_text('[[hypothesis]]\nkind = "carries"\ncircuit = "mlp0"\nsteps = 3\nat = "-2:"')
    done = cli("hypothesis", run.path, file, "--n-sequences", 60, "--out", tmp_path / "out")
    assert (done.status, done.err.count("warning")) == (1, 0)  # 1 is a refutation
    assert "“carries” is refuted" in done.out


PROMPTS, DONORS, ANSWERS = [[0, 1], [1, 2]], [[1, 2], [0, 1]], [(0, 1), (1, 0)]
OWN = {"data": PROMPTS, "donors": DONORS, "answers": ANSWERS}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"after": "1.0"}, "names no depth"),
        ({"after": "mlp2"}, r"no mlp2: choose from embed, 0\.\*"),
        ({"variable": "posterier"}, "did you mean posterior"),
        ({"rank": 1000}, "d_model is"),
        ({"subspace": "prob"}, "did you mean probe"),
        ({"subspace": torch.ones(3, 2)}, r"shape \[3, 2\]"),
        ({"subspace": torch.zeros(3)}, "all zeros"),
        ({"subspace": torch.ones(3), "rank": 2}, "leave rank out"),
        ({"data": ml.MarkovMixture(1, length=8)}, "same whichever donor"),
        ({"data": ml.CoinMixture(max_flips=9), "at": ":"}, "equally many"),
        ({"donors": DONORS}, "makes its own pairs"),
        ({"variable": ml.Variable(lambda x: x, lambda x: torch.eye(4))}, "has 24 values"),
        ({"variable": ml.Variable(lambda x: x[:, :4], lambda x: torch.eye(4))}, "sum to 1"),
        ({"data": PROMPTS}, "need donors and answers"),
        (OWN, "can't be split"),
        (OWN | {"donors": DONORS[:1]}, "1 donors for 2 prompts"),
        (OWN | {"answers": [(0, 1), (0, 1)]}, "both directions"),
        (OWN | {"donors": PROMPTS}, "its own donor"),
    ],
)
def test_what_would_mean_nothing_is_refused(options, message):
    with pytest.raises(ml.MixlensError, match=message):
        ml.interchange(retrieval(), **{"data": TASK, "n_sequences": 8, **options})


@pytest.mark.slow
def test_a_run_is_summarised_and_drawn_at_a_papers_widths(tmp_path, text_faults):
    run = ml.train(ml.MarkovMixture(3, length=8), tmp_path, steps=4, first_checkpoint=2)
    result = ml.interchange(run, after="all", steps=2, n_sequences=40)
    assert result["basis"].dims == ("step", "after", "d_model", "rank")
    assert "carries the posterior, at the best depth (step 4): refuted after" in str(
        ml.summary(result)
    )
    for part in (result, result.isel(step=-1), result.sel(after="1.*")):
        for width in (3.25, 5.5):
            figure, ax = pyplot.subplots(figsize=(width, 0.7 * width), layout="constrained")
            ml.plots.interchange(part, ax=ax)
            assert not text_faults(figure)


def test_depths_may_come_from_a_results_coordinate():
    task, depths = ml.MarkovMixture(3, 3, length=8), np.array(["0.*", "1.*"])
    result = ml.interchange(ml.build_model(task), task, after=depths, steps=1, n_sequences=20)
    assert result["after"].values.tolist() == ["0.*", "1.*"]
