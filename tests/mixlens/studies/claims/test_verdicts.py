import re

import numpy as np
import pytest
import scipy.stats
import xarray as xr

import mixlens as ml
from mixlens.claims import bayes, markov
from mixlens.claims.bayes import specialization_findings
from mixlens.claims.judging import Finding, claim, evidence
from mixlens.interp.axes import finished_only
from mixlens.interp.verdicts import Criterion
from mixlens.studies.running import write_findings
from mixlens.written import OutputFolder
from tests import planted_results as p


def only(stated, findings):
    [finding] = [finding for finding in findings if finding.claim == stated.text]
    return finding


def of_phases(stated, result):
    return only(stated, markov.decomposition_findings(finished_only(result)))


def of_dyck(result):
    return list(bayes.accuracy_findings(ml.select_runs(finished_only(result))))


def without(result, **point):
    result["run_status"].loc[point] = "missing"
    return result


@pytest.mark.parametrize(
    ("values", "of_mean", "of_each"),
    [
        ([0.6, 0.61, 0.62], "reproduced", "reproduced"),
        ([0.51, 0.9], "inconclusive", "reproduced"),
        ([0.49, *[0.9] * 7], "reproduced", "inconclusive"),
        ([0.3, 0.31, np.nan], "not reproduced", "not reproduced"),
        ([0.9], "inconclusive", "inconclusive"),
        ([np.nan], "inconclusive", "inconclusive"),
    ],
)
def test_a_rule_judges_the_mean_or_each_seed(values, of_mean, of_each):
    for each_seed, verdict in ((False, of_mean), (True, of_each)):
        stated = claim("It is large", Criterion("x", above=0.5), each_seed=each_seed)
        assert stated.judge(evidence(values), measured="", where="").verdict == verdict


def test_a_rule_needs_a_margin():
    between = claim("It is middling", Criterion("x", above=0.1), Criterion("x", below=2))
    assert between.rule == "x must be above 0.1 and below 2"
    with pytest.raises(ml.MixlensError, match="needs one margin"):
        Criterion("x")


def test_the_interval_is_students_and_no_narrower_than_each_seeds_own():
    values = np.array([0.2, 0.5, 0.6, 0.3])
    student = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    assert evidence(values).mean[1:] == pytest.approx(student)
    assert evidence(values, values - 1, values + 1).mean[1:] == pytest.approx([-0.6, 1.4])


def test_one_seed_has_the_verdict_of_across_seeds():
    model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
    run = ml.check(ml.circuits.Attends("0.0", "previous_token"), model, task, n_sequences=20)
    pooled = ml.circuits.across_seeds(run.expand_dims(seed=[0]))
    finding = of_phases(markov.TRANSIENT, p.phases().isel(seed=[0]))
    assert (run["verdict"].item(), finding.note) == ("supported", "holds in the one seed")
    assert finding.verdict == pooled["verdict"].item()


@pytest.mark.parametrize(
    "diagram",
    [
        {4: ".uuuuu", 32: ".ccccc"},  # no later phase
        {4: "..uRRR", 32: "..cLLL"},  # one checkpoint
        {4: ".uuRRR", 32: "...LLL", 512: "...LLL"},  # one run
    ],
)
def test_a_unigram_phase_is_more_than_a_cell(diagram):
    assert of_phases(markov.UNIGRAM_FIRST, p.phases(diagram)).verdict == "not reproduced"


def test_poor_fits_are_counted_and_named():
    r2 = p.by("n_chains", {4: 0.95, 32: 0.7, 512: 0.3})
    measured = of_phases(markov.UNIGRAM_FIRST, p.phases(r2=r2)).measured
    assert "in 2 of 3 runs" in measured
    assert "in 1 of them this rests on poor fits" in measured


def test_a_model_that_guesses_does_not_show_that_weights_predict_ood_kl():
    guessing = p.phases(dict.fromkeys(p.PAPER, "......"), error=0.0)
    assert of_phases(markov.PREDICTS, guessing).verdict == "untestable here"


def test_claims_on_weights_name_their_space():
    logits = p.phases().assign_coords(space="logit")
    both = xr.concat([logits, p.phases()], "space", data_vars="all")
    for result, space in ((logits, "logit"), (both, "probability")):
        made = markov.decomposition_findings(result)
        assert {finding.measured.splitlines()[-1] for finding in made} == {
            f"judged in {space} space"
        }


def test_two_seeds_at_the_floor_and_two_at_the_ceiling_decide_nothing():
    result = p.along("change", {"none": p.dyck(0.0), "optimizer": p.dyck(1.0)})
    for seeds, verdict in (([0, 1], "inconclusive"), ([0, 1, 2], "reproduced")):
        assert [f.verdict for f in of_dyck(result.sel(seed=seeds)) if "decides" in f.claim] == [
            verdict
        ]


def test_the_window_ends_at_the_last_step_that_bicl_leads():
    measured = of_phases(markov.NEEDS_CHAINS, p.phases()).measured
    assert "from step 200 to 800 at n_chains = 32" in measured


def test_a_late_first_checkpoint_does_not_show_that_steps_are_needed():
    late = p.phases().sel(step=[0, 800, 2000])
    assert of_phases(markov.NEEDS_STEPS, late).verdict == "inconclusive"


def test_a_weight_whose_own_interval_spans_the_margin_decides_nothing():
    result = p.phases()
    wide = result.assign(weight_low=result["weight"] - 0.1, weight_high=result["weight"] + 0.05)
    assert of_phases(markov.LEARNING_WINS, wide).verdict == "inconclusive"


def test_the_order_of_the_sweep_does_not_matter():
    backwards = p.phases().isel(n_chains=[2, 0, 1])
    assert {finding.verdict for finding in markov.decomposition_findings(backwards)} == {
        "reproduced"
    }


def test_another_axis_is_not_taken_for_the_number_of_chains():
    runs = {0.0: p.phases({32: ".uuLLR"}), 0.1: p.phases({32: ".uuLLL"})}
    made = markov.decomposition_findings(p.along("weight_decay", runs))
    verdicts = {f.where: f.verdict for f in made if f.claim == markov.TRANSIENT.text}
    assert verdicts == {
        "weight_decay = 0.0, n_chains = 32": "reproduced",
        "weight_decay = 0.1, n_chains = 32": "not reproduced",
    }


def test_a_missing_run_refutes_nothing():
    finding = of_phases(markov.TRANSIENT, without(p.phases(), n_chains=32))
    assert (finding.verdict, "unfinished: n_chains = 32" in finding.measured) == (
        "inconclusive",
        True,
    )


def test_without_transience_the_diagonal_is_compared_across_runs():
    result = p.patterns({4: ".uuRRR", 512: ".ccLLL"})
    result["score"].loc[{"n_chains": 4}] = result["score"].sel(n_chains=4).values[..., ::-1]
    finding = only(markov.DIAGONAL, markov.pattern_findings(result))
    assert (finding.verdict, "changes by +0.300" in finding.measured) == ("reproduced", True)


@pytest.mark.parametrize("gain", [0.003, 0.03])
def test_inside_and_outside_have_one_margin(gain):
    verdicts = [finding.verdict for finding in bayes.response_findings(p.response(gain, gain))]
    assert sorted(verdicts) == ["not reproduced", "reproduced"]


def test_a_shorter_window_that_explains_nothing_is_no_span():
    *_, finding = bayes.span_findings(p.span(explanation="neither"))
    assert finding.verdict == "not reproduced"


def test_intervals_of_accuracies_stay_between_0_and_1():
    made = of_dyck(p.dyck([1.0, 1.0, 0.1])) + list(markov.markov_probe_findings(p.proximity(0.98)))
    intervals = re.findall(r"\[(\S+), (\S+)\]", " ".join(finding.measured for finding in made))
    assert len(intervals) > 5
    assert all(0 <= float(low) <= float(high) <= 1 for low, high in intervals)


def test_a_near_tie_at_the_ceiling_is_untestable_like_an_exact_one():
    for nested in (1.0, [1.0, 0.97, 0.95]):
        finding = only(bayes.INFORMED_BAYES, of_dyck(p.dyck(nested, bayes=1, noise="informative")))
        assert finding.label == "untestable here: at the ceiling"


def test_a_cell_without_runs_is_not_run():
    cases = {"none": p.dyck(0.4), "optimizer": p.dyck(1.0), "targets": p.dyck(1.0)}
    made = of_dyck(without(p.along("change", cases), change="targets"))
    assert {f.claim.split()[4]: f.verdict for f in made if "decides" in f.claim} == {
        "optimizer": "reproduced",
        "targets": "not run",
    }
    assert {f.verdict for f in made if "targets" in f.where} == {"not run"}


def test_figure_6_is_judged_for_each_ablation_on_the_runs_that_are_kept():
    runs = [p.knockouts(specialized=False), p.knockouts()]
    result = xr.concat(runs, "ablation").assign_coords(ablation=["noise", "mean"])
    result["specialized"].loc[{"seed": 0}] = False
    made = list(specialization_findings(result.assign(kept=result["seed"] > 0)))[::2]
    assert [(f.where, f.verdict) for f in made] == [
        ("ablation = noise", "not reproduced"),
        ("ablation = mean", "reproduced"),
    ]
    floor = specialization_findings(result.assign(kept=False))
    assert {finding.verdict for finding in floor} == {"untestable here"}


def test_too_few_prompts_do_not_refute_specialization():
    result = p.knockouts(specialized=False)
    wide = result.assign(specialization_high=result["specialization"] + 0.3)
    assert next(specialization_findings(wide)).verdict == "inconclusive"


def test_the_rule_is_shown_wherever_the_verdict_is(tmp_path):
    finding = of_phases(markov.TRANSIENT, p.phases().isel(seed=[0]))
    write_findings(
        OutputFolder(tmp_path), [finding, Finding("As released", "0.5", "reproduced", "here")]
    )
    ml.save_result(p.probe(0.5, 0.9), tmp_path / "results" / "probe.nc")
    page = ml.write_report(tmp_path).read_text().replace("&gt;", ">").replace("&#39;", "'")
    for text in ((tmp_path / "results/findings.csv").read_text(), page):
        assert "weight from its peak to the end must be above 0.25" in " ".join(text.split())
        assert "holds in the one seed" in text


def test_another_task_gets_the_general_claims_in_its_own_words():
    threshold, transient = markov.decomposition_findings(p.of_regression(p.PAPER))
    assert threshold.claim.startswith("A threshold in diversity (A 2023): dMMSE leads")
    assert "ridge leads at the end from n_tasks = 512" in threshold.measured
    assert transient.claim.startswith("In-context learning is transient (B {2025}): ridge leads")


@pytest.mark.parametrize("ends", ["LLL", "RRR", "RLRL"])
def test_a_threshold_needs_both_sides_and_no_exception(ends):
    diagram = {2**i: ".uuLL" + end for i, end in enumerate(ends)}
    threshold, _ = markov.decomposition_findings(p.of_regression(diagram))
    assert threshold.verdict == "not reproduced"


@pytest.mark.parametrize(
    ("failing", "control", "verdicts"),
    [
        ("dMMSE", "", ["reproduced"] * 2),
        ("dMMSE", "placebo", ["inconclusive"] * 2),
        ("ridge", "sharpness", ["inconclusive"] * 2),
    ],
)
def test_a_leader_that_fails_a_control_is_no_support(failing, control, verdicts):
    result = p.of_regression(p.PAPER)
    result["failed_control"] = xr.where(result["mechanism"] == failing, control, "")
    assert [each.verdict for each in markov.decomposition_findings(result)] == verdicts


def test_a_fall_into_a_poor_fit_is_no_transience():
    result = p.of_regression(p.PAPER)
    result["explained"] = result["explained"] & (result["step"] < result["step"].max())
    _, transient = markov.decomposition_findings(result)
    assert transient.label.startswith("inconclusive: it rests on poor fits")


def test_boundaries_are_by_default_those_of_the_tasks_own_generalist():
    result = p.of_order_2(p.PAPER)
    for options, name in [({}, "TICL"), ({"mechanism": "BICL"}, "BICL")]:
        assert ml.provenance(ml.phase_boundaries(result, **options))["boundaries_of"] == name
