import pandas as pd
import pytest

import mixlens as ml
from mixlens.interp.analyses import specialization as best
from tests.planning import plan_study

SMALL = {"train.steps": 3, "task.max_brackets": 12, "model.n_layers": 1, "model.n_heads": 2}


@pytest.mark.parametrize(
    ("name", "runs"), [("dyck", 4), ("dyck-scenarios", 48), ("dyck-ten", 8), ("dyck-paper", 120)]
)
def test_presets_are_valid(name, runs):
    assert len(plan_study(name).runs) == runs


def test_the_command_lists_each_part_and_component(cli, tmp_path):
    task = ml.MarkovMixture(3, 3, length=8)
    ml.train(task, tmp_path / "run", steps=2, model={"n_layers": 1, "n_heads": 2, "d_model": 8})
    flags = ["--n-sequences", 8, "--checkpoints", 1]
    rows = cli("specialization", tmp_path / "run", *flags, "--json").json()
    direct = ml.specialization(ml.open_series(tmp_path / "run").load(), task, n_sequences=8)
    assert [row["score"] for row in rows] == pytest.approx(direct["score"].values.ravel())
    assert "score chain 2" in cli("specialization", tmp_path / "run", *flags).out
    refused = cli("specialization", tmp_path / "run", "--component", "chain 9")
    assert (refused.status, "no component 'chain 9'" in refused.err) == (2, True)


@pytest.mark.slow
def test_scenarios_from_end_to_end(tmp_path):
    overrides = SMALL | {
        "sweep.seed": [0],
        "sweep.mixture": ["three-dyck-2", "two-dyck-1"],
        "sweep.noise": ["none", "informative"],
        "analyses.specialization": {"n_sequences": 8, "draws": 1},
        "analyses.behaviour": {"n_sequences": 8},
    }
    study = ml.run_study("dyck-scenarios", tmp_path, overrides=overrides, jobs=1, progress=False)
    assert study.failures == []
    assert {"grammar_table", "specialization_paths"} <= {path.stem for path in study.figures}
    table = pd.read_csv(tmp_path / "results/grammar.csv")
    trained = table[table["model"].str.startswith("transformer")]
    assert (len(table), len(trained)) == (8 * 2 * 3, 2 * 2 * 3)
    # Three steps teach nothing, so each run is left out and no claim can be judged.
    assert (trained["n_left_out"] == 1).all()
    assert {finding.verdict for finding in study.findings} == {"inconclusive", "untestable here"}


def test_figure_6_is_of_the_checkpoint_with_the_best_ood_accuracy(tmp_path, monkeypatch):
    def best_at_step_1(*arguments, **options):
        result = ml.grammar_accuracy(*arguments, **options)
        result["accuracy"].loc[{"step": 1, "language": "nested"}] = 2.0
        return result

    monkeypatch.setattr(best, "grammar_accuracy", best_at_step_1)
    shape = {"n_layers": 1, "n_heads": 1, "d_model": 8}
    task = ml.DyckMixture(max_brackets=12)
    run = ml.train(task, tmp_path, steps=3, lr=0.1, first_checkpoint=1, model=shape)
    options = {"n_sequences": 8, "draws": 1}
    seen = []

    def recorded(series, *arguments, **options):
        seen.append((series.steps, options["ablation"], options["parts"]))
        return ml.specialization(series, *arguments, **options)

    monkeypatch.setattr(best, "specialization", recorded)
    result = best.best_specialization(run, **options)
    assert [(list(steps), *rest) for steps, *rest in seen] == [
        ([1], "noise", "indices"),
        ([1], "mean", "indices"),
    ]
    assert (result["selected_step"].item(), result["kept"].item()) == (1, False)
    assert result["score"].dims == ("ablation", "part", "component")


@pytest.mark.slow
def test_figure_6_of_a_study_and_of_its_folder_agree(tmp_path):
    options = {"n_sequences": 8, "draws": 1, "threshold": 0.0}
    overrides = SMALL | {"sweep.seed": [0, 1], "analyses.best_specialization": options}
    overrides |= {"train.steps": 60, "train.warmup_steps": 5, "train.lr": 0.03}
    overrides |= {
        "task.max_brackets": 14,
        "train.batch_size": 16,
        "analyses.grammar.n_sequences": 8,
    }
    study = ml.run_study("dyck-deep", tmp_path, overrides=overrides, jobs=1, progress=False)
    assert study.failures == []
    assert "best_specialization" in {path.stem for path in study.figures}
    places = [finding.where for finding in study.findings if finding.claim.startswith("Figure 6")]
    assert places == ["ablation = noise"] * 2 + ["ablation = mean"] * 2
    direct = best.best_specialization(study.sweep, **options)
    assert direct["score"].equals(study.results["best_specialization"]["score"])
    chosen = ml.select_runs(ml.grammar_accuracy(study.sweep, n_sequences=8), rule="ood")
    assert direct["selected_step"].equals(chosen["selected_step"])
