import tomllib

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

import mixlens as ml
from mixlens.studies.document import presets
from mixlens.studies.measuring import Measurement
from tests.planning import plan_study

BARE = {
    "task": {"n_chains": 2, "length": 8},
    "model": {"d_model": 8, "n_heads": 2},
    "train": {"steps": 4},
    "analyses": {"context": {"n_sequences": 8}},
}


def test_study_writes_the_documented_files(tiny_study):
    out = tiny_study.out
    assert (out / "runs/n_chains=8,seed=0/step_000000.safetensors").is_file()
    assert all(path.is_file() and path.with_suffix(".svg").is_file() for path in tiny_study.figures)
    assert "phase_diagram" in [path.stem for path in tiny_study.figures]
    table = pd.read_csv(out / "results/decomposition.csv")
    keys = ["n_chains", "seed", "step", "space", "mechanism"]
    assert list(table.columns[:6]) == [*keys, "weight"]
    assert not table.duplicated(keys).any()
    np.testing.assert_allclose(table.groupby(keys[:-1])["weight"].sum(), 1)


def test_findings_say_no_to_a_short_run(tiny_study):
    verdicts = {found.claim: found.label for found in tiny_study.findings}
    assert (
        verdicts["With many chains, BICL ends above 0.85"] == "inconclusive: fails in the one seed"
    )


@pytest.mark.slow
def test_jobs_change_no_number(tmp_path):
    study = BARE | {"sweep": {"seed": [0, 1]}}
    one, two = (ml.run_study(study, tmp_path / str(j), jobs=j, progress=False) for j in (1, 2))
    xr.testing.assert_equal(one.results["context"], two.results["context"])
    assert not one.results["context"]["kl"][0].equals(one.results["context"]["kl"][1])


@pytest.mark.slow
def test_a_diverging_run_leaves_the_others_whole(tmp_path):
    done = ml.run_study(BARE | {"sweep": {"lr": [1e30, 0.01]}}, tmp_path, jobs=1, progress=False)
    status = done.results["context"]["run_status"]
    assert status.sel(lr=0.01) == "finished"
    assert "diverged at step" in status.sel(lr=1e30).item()
    assert len(done.failures) == 1


@pytest.mark.parametrize("name", presets())
@pytest.mark.slow
def test_a_study_prints_as_a_file_that_gives_the_same_study(tmp_path, name, monkeypatch):
    monkeypatch.setattr(Measurement, "check", lambda *_: None)
    printed = plan_study(name).to_toml()
    (tmp_path / "mine.toml").write_bytes(b"\xef\xbb\xbf" + printed.replace("\n", "\r\n").encode())
    original, copy = plan_study(name), plan_study(tmp_path / "mine.toml")
    assert copy.to_toml() == original.to_toml()
    for a, b in zip(original.runs, copy.runs, strict=True):
        assert (a.point, a.spec, a.model, a.recipe) == (b.point, b.spec, b.model, b.recipe)


def test_any_field_is_an_axis_and_set_wins_over_the_sweep():
    cases = {"wide": {"model": {"d_model": 16}, "steps": 9}, "plain": {}}
    study = BARE | {"sweep": {"task": {"seed": [1, 2]}, "attn_only": [True], "size": cases}}
    runs = plan_study(study).runs
    assert runs[0].point == {"task.seed": 1, "attn_only": "true", "size": "wide"}
    assert [(r.model.d_model, r.recipe.steps) for r in runs[::2]] == [(16, 9), (8, 4)]
    again = plan_study(tomllib.loads(plan_study(study).to_toml())).runs
    assert [(r.spec, r.model, r.recipe) for r in again] == [
        (r.spec, r.model, r.recipe) for r in runs
    ]
    runs = plan_study(study, {"train.steps": 2, "task.seed": 7}).runs
    assert [(run.recipe.steps, run.spec.seed) for run in runs] == [(2, 7), (2, 7)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[train]\nstpes = 5", "train.stpes is not a setting: did you mean steps?"),
        ("[trian]\nsteps = 5", "did you mean train?"),
        ("steps = 5", "put it under [train]"),
        ('[train]\nsteps = "many"', "train.steps can't be 'many': it should be a valid integer"),
        ("[train]\nlr = -1", "train.lr can't be -1: it should be greater than 0"),
        ("[train]\nlr = nan", "train.lr can't be nan"),
        ('[train]\nschedule = "cosine"', "train.horizon"),
        ('[train]\ndevice = "cuda:99"', "no such GPU"),
        ("[model]\nn_heads = 5", "model.n_heads is 5"),
        ("[model]\nn_ctx = 5", "model.n_ctx is 5"),
        ("[model]\nd_model = 1000000", "past the limit"),
        ('[task]\nkind = "markvo"', "did you mean markov?"),
        ("[task]\nn_chains = 1000000000000", "past the limit"),
        ("[task]\nmatrices = [[[0.5, 0.5], [0.5, 0.6]]]", "task.matrices[0, 1] sums to 1.1"),
        ("[sweep]\nn_chain = [1]", "sweep.n_chain is not a setting: did you mean n_chains?"),
        ("[sweep]\nn_chains = [4, 0]", "task.n_chains can't be 0"),
        ("[sweep]\nn_chains = [4, 4]", "twice"),
        ("[sweep]\nn_chains = []", "must list its values"),
        ("[analyses.decompostion]", "did you mean decomposition?"),
        ('[analyses.decomposition]\npositions = "500:"', "select nothing"),
        ("[train", "not valid TOML"),
    ],
)
def test_bad_study_gets_one_line_before_training(cli, tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    done = cli("study", tmp_path / "bad.toml", "--out", tmp_path / "out")
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert message in done.err
    assert not (tmp_path / "out").exists()


def test_study_refuses_a_folder_with_other_runs(cli, tiny_study):
    before = (tiny_study.out / "study.toml").read_text()
    done = cli("study", tiny_study.out, "--set", "lr=0.1")
    assert (done.status, "train.lr" in done.err) == (2, True)
    assert (tiny_study.out / "study.toml").read_text() == before


@pytest.mark.slow
def test_commands_on_existing_folders(cli, tiny_study, tmp_path):
    rows = cli("phase-diagram", tiny_study.out, "--json").json()
    expected = tiny_study.results["decomposition"]["weight"].sel(space="probability").values.ravel()
    np.testing.assert_allclose([row["weight"] for row in rows], expected, atol=1e-4)
    assert (
        cli("train", "--out", tmp_path / "run", "--set", "steps=2", "--set", "length=8").status == 0
    )
    assert cli("train", tmp_path / "run", "--set", "steps=3").status == 0
    assert ml.open_series(tmp_path / "run").steps == [0, 2, 3]
    done = cli("decompose", tmp_path / "run/step_000003.safetensors", "--out", tmp_path)
    assert "BICL" in done.out
    assert (tmp_path / "figures/weights.png").is_file()
    assert cli("decompose", "--nonsense").status == 2


@pytest.mark.slow
def test_study_and_train_print_json(cli, tmp_path):
    assert cli("train", "--out", tmp_path / "a", "--set", "steps=1", "--json").json() == [
        {"step": 0},
        {"step": 1},
    ]
    (tmp_path / "s.toml").write_text("[train]\nsteps = 1\n[analyses.probe]\nn_sequences = 8")
    rows = cli("study", tmp_path / "s.toml", "--out", tmp_path / "b", "--json").json()
    assert rows == pd.read_csv(tmp_path / "b/results/findings.csv", keep_default_na=False).to_dict(
        "records"
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", presets())
def test_built_in_studies_pass_their_checks(name):
    assert plan_study(name).analyses


def test_variants_cost_the_same_flops():
    runs = plan_study("markov-narrow-mlp", {"sweep.n_chains": 4, "sweep.seed": 0}).runs
    assert [run.point["variant"] for run in runs] == ["base", "narrow-mlp"]
    assert runs[1].flops == pytest.approx(runs[0].flops, rel=1e-3)
    assert runs[1].recipe.steps > 1.5 * runs[0].recipe.steps
    paper = plan_study("markov-paper", {"sweep.n_chains": 4, "analyses": {}}).runs[0]
    assert paper.flops / paper.recipe.steps == pytest.approx(92.6e9, rel=0.03)


def test_own_mechanism_runs_only_when_it_is_named(cli, tmp_path):
    (tmp_path / "sticky_rule.py").write_text(
        "import torch\ndef make(task):\n    return lambda x: torch.eye(task.d_vocab)[x]\n"
    )
    extra = '[analyses.decomposition]\nn_sequences = 9\nextra = { "=mine" = "sticky_rule:make" }'
    (tmp_path / "s.toml").write_text(f"[task]\nlength = 8\n[train]\nsteps = 1\n{extra}")
    assert cli("study", tmp_path / "s.toml", "--out", tmp_path / "out").status == 0
    assert ",'=mine," in (tmp_path / "out/results/decomposition.csv").read_text()
    done = cli("decompose", tmp_path / "out")
    assert ("mine" in done.out, "left out" in done.err) == (False, True)
    assert "make" in cli("attribute", tmp_path / "out", "--mechanism", "sticky_rule:make").out
    assert "can't import" in cli("decompose", tmp_path / "out", "--mechanism", "no_such:x").err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["markov-full", "markov-variants"])
def test_every_markov_analysis_runs_on_transition_tokens(tmp_path, name):
    small = {"steps": 30, "length": 20, "d_model": 8, "n_heads": 2, "transition_tokens": True}
    small |= {"sweep.n_chains": [2, 8], "sweep.seed": [0, 1]}
    analyses = plan_study(name).analyses
    small |= {f"analyses.{key}.n_sequences": 12 for key in analyses}
    if "prior" in analyses:
        small |= {"analyses.prior.n_sequences": 200, "analyses.prior.checkpoints": 2}
    done = ml.run_study(name, tmp_path, overrides=small, jobs=1, progress=False)
    assert (done.failures, list(done.results)) == ([], list(analyses))
    assert len(done.findings) >= 12


@pytest.mark.slow
def test_findings_take_each_runs_own_end_and_no_failed_run(tmp_path):
    cases = {"short": {"steps": 2, "n_layers": 1}, "long": {}, "broken": {"lr": 1e30}}
    study = BARE | {"sweep": {"case": cases}, "analyses": {"probe": {"n_sequences": 20}}}
    with torch.inference_mode():
        done = ml.run_study(study, tmp_path, jobs=1, progress=False)
    r2, measured = done.results["probe"]["r2"], [found.measured for found in done.findings]
    assert f"R² {r2.sel(case='short', step=2, depth=1):.3f}" in measured[0]
    assert f"R² {r2.sel(case='long', step=4, depth=2):.3f}" in measured[2]
    assert done.findings[4].verdict == "inconclusive"
    ml.run_study(study | {"analyses": BARE["analyses"]}, tmp_path, jobs=1, progress=False)
    assert "from an earlier run" not in (tmp_path / "report.html").read_text()
    ml.run_study(tmp_path, overrides={"analyses.probe": False}, jobs=1, progress=False)
    assert (tmp_path / "report.html").read_text().count("from an earlier run") == 1


def test_an_optional_analysis_that_does_not_suit_the_task_is_left_out():
    with pytest.warns(ml.MixlensWarning, match="left out analyses.statistics"):
        study = plan_study("markov", {"n_states": 40, "length": 16, "sweep.n_chains": [2]})
    assert {"decomposition", "context", "attribution"} <= set(study.analyses)
    assert "statistics" not in study.analyses
    with pytest.raises(ml.MixlensError, match=r"analyses\.statistics"):
        plan_study({"task": {"n_states": 40}, "analyses": {"statistics": {}}})
