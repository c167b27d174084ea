"""The report's words and files, without a browser."""

import base64
import shutil

import numpy as np
import pytest
import xarray as xr

import mixlens as ml
from mixlens.catalogue.leaders import leaders_in_words
from mixlens.interp.results import with_provenance
from mixlens.report.explorer import _json, explorer_data
from mixlens.report.overview import verdicts_in_words
from mixlens.report.trained import what_was_trained
from mixlens.report.wording import setting_text, terms_in, without_advice


def test_report_is_made_from_the_files_alone(cli, tiny_study, tmp_path):
    copy = shutil.copytree(
        tiny_study.out, tmp_path / "copy", ignore=shutil.ignore_patterns("runs", "*.html")
    )
    assert cli("report", copy).out.strip() == str(copy / "report.html")
    page = (copy / "report.html").read_text()
    assert page == (tiny_study.out / "report.html").read_text()
    assert page.count("src='data:image/svg+xml") == len(tiny_study.figures)
    assert "A transformer of width 16 with 2 layers, each with 4 attention heads" in page
    assert "2, with n_chains = 1 and 8; seed = 0. Checkpoints were analysed up to step 30." in page
    assert "holds no results" in cli("report", tmp_path).err


def diagram(*runs):
    """Leaders by n_chains, seed and step. Lower case is a poor fit, and "" no checkpoint."""
    names, dims = np.array(runs), ("n_chains", "seed", "step")
    variables = {
        "leader": (dims, np.char.upper(names)),
        "explained": (dims, np.char.isupper(names)),
        "r2": (dims, np.where(names == "", np.nan, 0.9)),
    }
    coords = {dim: 2 ** np.arange(size) for dim, size in zip(dims, names.shape, strict=True)}
    result = xr.Dataset(variables, coords | {"mechanism": ["BLBA", "BICL"], "space": "logit"})
    return with_provenance(result, axes=["n_chains", "seed"])


RETRIEVES, FADES, LEARNS = ["BLBA", "BLBA"], ["BICL", "BLBA"], ["BICL", "BICL"]


def test_the_main_finding_of_a_planted_diagram():
    words = leaders_in_words(diagram([RETRIEVES] * 2, [FADES] * 2, [LEARNS] * 2))
    assert words == (
        "At the last analysed step (2), BLBA (bigram retrieval) leads with n_chains = 1 and 2; "
        "BICL (bigram in-context learning) leads with n_chains = 4. "
        "With n_chains = 2, BICL leads for a while and then gives way. To lead is to have the most "
        "weight in the blend of mechanisms that best matches the model's logits."
    )


@pytest.mark.parametrize(
    ("seeds", "expected"),
    [
        ([FADES, LEARNS], "leads in 1 of 2 seeds and BICL"),
        ([FADES, RETRIEVES], "BLBA (bigram retrieval) leads with"),
        ([["bicl", "BLBA"]] * 2, "BLBA (bigram retrieval) leads with"),
        ([["BICL", "blba"]] * 2, "no mechanism fits well"),
        ([["", ""]] * 2, "there is no result"),
    ],
)
def test_it_claims_nothing_on_poor_fits_or_seeds_that_differ(seeds, expected):
    words = leaders_in_words(diagram(seeds))
    assert expected in words
    assert "gives way" not in words


def test_the_main_finding_says_which_positions_were_fitted():
    fit = with_provenance(diagram([LEARNS]), settings={"positions": "50%:"})
    assert leaders_in_words(fit).endswith("logits in the second half of each prompt.")


def test_a_leader_that_fails_a_control_is_marked_and_ends_no_phase():
    fit = diagram([FADES] * 2)
    fit["failed_control"] = xr.where(
        (fit["step"] == 2) & (fit["mechanism"] == "BLBA"), "placebo", ""
    )
    words = leaders_in_words(fit)
    assert "BLBA (bigram retrieval) leads but fails a control with n_chains = 1." in words
    assert "gives way" not in words


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        (["finished", "finished"], "step (1 to 2), BLBA (bigram retrieval) leads in 1 of 2 seeds"),
        (["finished", "unfinished"], "That leaves out 1 of 2 runs, which didn't finish."),
        (
            ["failed", "unfinished"],
            "leads in 1 of 2 seeds with n_chains = 1. Training didn't finish",
        ),
    ],
)
def test_runs_that_are_shorter_or_unfinished(states, expected):
    fit = diagram([FADES, ["BICL", ""]]).assign(run_status=(("n_chains", "seed"), [states]))
    assert expected in leaders_in_words(fit)


def of_run(analysed="a", **train):
    """A result's record of a run that was trained on the task with the digest "a"."""
    run = {"task": {"digest": "a"}, "model": {"n_layers": 2, "d_mlp": 8}, "train": train}
    task = {"name": "DyckMixture(['()'])", "digest": analysed}
    return {"settings": {"data": {"task": task}}, "source": {"run": run}}


def test_what_was_trained_follows_the_conditions_of_a_sweep():
    runs = {"plain": of_run(), "frozen": of_run(during=[{"freeze": "mlp1"}])}
    runs["plain"]["source"]["run"]["model"]["attn_only"] = True
    result = with_provenance(xr.Dataset(), source={"runs": runs})
    study = {
        "task": {"components": ["()", "[]", "{}"], "close": 0.5},
        "sweep": {"mix": {"one": {"task.components": ["()"]}}},
    }
    rows = what_was_trained({"grammar": result}, study)
    assert rows["Task settings"] == "close: 0.5. With mix = one, components: ()"
    assert "an MLP of width 8 or no MLP" in rows["Model"]
    assert "the freeze of mlp1 from step 0 on in 1 of 2 runs" in rows["Training"]


def test_what_was_trained_in_the_folder_of_commands():
    own, elsewhere = (with_provenance(xr.Dataset(), **of_run(task)) for task in "ab")
    assert "Task" in what_was_trained({"loss": own}, {})
    assert {"Task", "Analysed on"} & what_was_trained({"loss": elsewhere}, {}).keys() == {
        "Analysed on"
    }
    compared = with_provenance(xr.Dataset(), source={"result": of_run()})
    foreign = with_provenance(xr.Dataset(), source={"predictor": "GPT2"})
    assert "2 layers" in what_was_trained({"comparison": compared}, {})["Model"]
    rows = what_was_trained({"loss": own, "knockout": foreign}, {})
    assert rows["Other sources"] == "Another file or folder gave “knockout”."


def test_the_explorer_shows_no_panel_of_another_model(tiny_study):
    results = dict(tiny_study.results)
    assert explorer_data(results)["runs"][0]["context"]
    results["context"] = with_provenance(results["context"], source={"path": "another"})
    assert explorer_data(results)["runs"][0]["context"] is None


def test_attention_is_thinned_to_the_room_of_the_page(tiny_study, monkeypatch):
    maps = ml.attention_maps(tiny_study.sweep, length=4, n_sequences=1)
    monkeypatch.setattr("mixlens.report.explorer._MOST_WEIGHTS", 2 * 2 * 8 * 4 * 4)
    shown = explorer_data(tiny_study.results | {"attention": maps})["runs"][1]["attention"]
    assert shown["step"] == [0, 30]
    percents = np.frombuffer(base64.b64decode(shown["percents"][1]), np.uint8)
    expected = maps["attention"].sel(n_chains=8, seed=0, step=30).values.ravel()
    np.testing.assert_allclose(percents / 100, expected, atol=0.00501)


def test_large_tables_are_named_where_the_page_has_no_room(tiny_study, tmp_path, monkeypatch):
    copy = shutil.copytree(tiny_study.out, tmp_path / "copy", ignore=shutil.ignore_patterns("runs"))
    rows = np.random.default_rng(0).random(5000).astype(str)
    (copy / "results/context.csv").write_text("\n".join(rows))
    assert "too large" not in ml.write_report(copy).read_text()
    monkeypatch.setattr("mixlens.report.page._ROOM", 0)
    assert "results/context.csv (too large for this page)" in ml.write_report(copy).read_text()


def test_warnings_leave_out_what_a_reader_cannot_do(tiny_study):
    warnings = "few prompts (first: a): raise n_sequences; it failed (Error: x)"
    assert without_advice(warnings) == "few prompts (first: a); it failed (Error: x)"
    page = (tiny_study.out / "report.html").read_text()
    stored = tiny_study.results["decomposition"]["warnings"].values.ravel()
    [(what, _, advice), *_] = (text.split("; ")[0].rpartition(": ") for text in stored if text)
    assert what[1:] in page
    assert advice not in page


def test_verdicts_without_a_rule_are_not_given_todays_meaning(tiny_study, tmp_path):
    (tmp_path / "results").mkdir()
    shutil.copy(tiny_study.out / "results/decomposition.nc", tmp_path / "results")
    (tmp_path / "results/findings.csv").write_text(
        "claim,where,measured,verdict\nA,,1,reproduced\n"
    )
    page = ml.write_report(tmp_path).read_text()
    assert "An earlier version of mixlens gave these verdicts" in page
    assert "interval over seeds" not in page


def test_the_tally_of_verdicts():
    verdicts = [("inconclusive", "holds in the one seed")] * 2 + [("untestable here", "a floor")]
    assert verdicts_in_words(verdicts).startswith(
        "Of 3 checks of the papers' claims, 2 hold in the one seed and 1 is untestable here. One"
    )


def test_numbers_are_rounded_once():
    assert _json(xr.DataArray([0.2549, 0.1846, np.nan], name="weight")) == [0.25, 0.18, None]
    assert _json(xr.DataArray([0.2549], name="ood_kl_change")) == [0.255]


def test_terms_and_settings_in_words():
    assert list(terms_in("The OOD weights under weight_decay are valid")) == ["weight", "OOD"]
    assert terms_in("The probability of heads under uniform attention or zero ablation") == {}
    assert setting_text({"a": [1, 2], "b": None, "c": True}) == "a: 1, 2; b: not set; c: yes"
