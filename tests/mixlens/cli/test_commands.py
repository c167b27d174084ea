"""Every analysis is a table of a study and a command, with all its plain options."""

import contextlib
import inspect
import io
import re

import numpy as np
import pytest
import tomli_w
import xarray as xr

import mixlens as ml
from mixlens.catalogue.analyses import ANALYSES
from mixlens.catalogue.options import file_options, options_model
from mixlens.cli.analysing import Analysed
from mixlens.cli.commands import command_entries
from mixlens.interp.results import combine
from mixlens.report.wording import caption_key
from tests.planning import plan_study

TASKS = {
    "markov": {"n_chains": 3, "length": 12},
    "coins": {"kind": "coins", "max_flips": 12},
    "dyck": {"kind": "dyck", "max_brackets": 14, "noise": "informative"},
}
NEEDS = {
    "response": ("coins", {"length": 6, "biases": [0.2, 0.9]}),
    "markov_test": ("coins", {"length": 6, "stay": [0.6, 0.9]}),
    "span": ("coins", {"length": [6], "knockouts": ["0.1"], "n_distances": 3}),
    "grammar": ("dyck", {"baselines": False, "rule": "last", "threshold": 0.5}),
    "best_specialization": ("dyck", {"rule": "last"}),
    "sharing": ("dyck", {"temperature": 2.0}),
    "attribution": ("markov", {"draws": 2, "orders": 3, "epsilon": 0.01, "ablation": "noise"}),
    "prior": ("markov", {"n_sequences": 200, "fit_steps": 100}),
    "statistics": ("markov", {"n_sequences": 40, "learn": False}),
    "identify": ("markov", {"n_sequences": 40, "statistics": ["token", "unigram"]}),
    "attention": ("markov", {"length": 5}),
    "faithfulness": ("markov", {"circuit": "0.1 mlp0"}),
    "patch": ("markov", {"counterfactuals": "shuffled", "direction": "both"}),
    "kl": ("markov", {"reference": "bayes", "ood": True}),
    "hypothesis": ("markov", {"hypothesis": [{"kind": "faithful", "circuit": "0.1"}]}),
}
COMMANDS = {entry.name: name for name, entry in command_entries().items()} | {
    "decomposition": "decompose"
}


def study(kind, **analyses):
    model = {"d_model": 8, "n_heads": 2, "n_layers": 1}
    return {"task": TASKS[kind], "model": model, "train": {"steps": 2}, "analyses": analyses}


def as_flags(options):
    for key, value in options.items():
        word = key.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{word}" if value else f"--no-{word}"
        else:
            for item in value if isinstance(value, list) else [value]:
                yield from (f"--{word}", item)


def assert_prints_with_a_failed_run(name, measurement, result):
    points = [{"a_long_name_for_an_axis": x * 30, "seed": seed} for x in "ab" for seed in (0, 1)]
    sweep = combine(points, [result, result, result, ml.MixlensError("diverged")])
    with contextlib.redirect_stdout(io.StringIO()) as out:
        Analysed(measurement.entry, sweep).print_and_save(as_json=False)
    assert max(map(len, out.getvalue().splitlines())) <= 100
    assert not re.search(r"\bnan\b", out.getvalue())


@pytest.mark.slow
@pytest.mark.usefixtures("legible_figures")
@pytest.mark.parametrize("name", ANALYSES)
def test_a_study_and_a_command_give_the_same_result(name, cli, tmp_path):
    kind, options = NEEDS.get(name, ("markov", {}))
    sample = (
        {"n_sequences": 8} if "n_sequences" in options_model(ANALYSES[name]).model_fields else {}
    )
    options = sample | {"seed": 1} | options
    planned = study(kind, **{name: options})
    planned["model"]["n_layers"] += name == "composition"
    done = ml.run_study(planned, tmp_path / "s", jobs=1, progress=False)
    assert done.failures == []
    entry, result = ANALYSES[name], done.results[name]
    said = ml.summary(result)
    assert f"{said}\n" == (done.out / "results" / f"{name}.txt").read_text()
    assert entry.summary is None or said.text == entry.summary()(result).text
    assert ml.provenance(result)["analysis"] == entry.recorded_as
    for dim in result.dims:
        assert str(ml.summary(result.isel({dim: -1})))
    assert [path.stem for path in done.figures if caption_key(path.stem) is None] == []
    assert_prints_with_a_failed_run(name, plan_study(planned).analyses[name], done.results[name])
    recorded = ml.provenance(done.results[name])["settings"]
    assert set(options) - {"rule", "threshold", "hypothesis", "counterfactuals"} <= set(recorded)
    words = list(as_flags(options))
    if name == "hypothesis":
        (tmp_path / "h.toml").write_text(tomli_w.dumps(options))
        words = [tmp_path / "h.toml"]
    run = done.sweep.series().path
    # Grafts need two checkpoints.
    for source in (run, run / "step_000002.safetensors")[: 1 if name == "grafts" else 2]:
        ran = cli(COMMANDS[name], source, *words, "--out", tmp_path / "c", "--overwrite")
        assert (ran.status in (0, 1, 3), bool(ran.out)) == (True, True), ran.err
        assert max(map(len, ran.out.splitlines())) <= 100
        assert len(ran.out.splitlines()) < 150
        assert not re.search(r"\bnan\b|\b0\.0000\b|no result", ran.out)
        ours = ml.load_result(tmp_path / "c/results" / f"{name}.nc")[ANALYSES[name].main]
        theirs = done.results[name][ours.name]
        if name == "decomposition":  # a study fits logits too
            theirs = theirs.sel(space="probability")
        if source != run and "step" in theirs.dims:
            theirs = theirs.sel(step=2, drop=True)
        if theirs.dtype.kind in "UO":
            assert ours.values.tolist() == theirs.values.tolist()
        else:
            xr.testing.assert_allclose(ours.astype(theirs.dtype), theirs)


@pytest.mark.parametrize("name", ANALYSES)
def test_every_analysis_can_be_planned(name):
    """What an analysis does after `lift` must let the empty result of an `UntrainedRun` pass."""
    kind, options = NEEDS.get(name, ("markov", {}))
    assert name in plan_study(study(kind, **{name: options})).analyses


def test_every_public_analysis_is_in_the_catalogue():
    public = [getattr(module, name) for module in (ml, ml.circuits) for name in module.__all__]
    analyses = {f for f in public if inspect.isfunction(f) and hasattr(f, "__wrapped__")}
    analyses = {f for f in analyses if inspect.signature(f).return_annotation is xr.Dataset}
    analyses = {f for f in analyses if "result" not in inspect.signature(f).parameters}
    wrapped = {ml.ablate, ml.knockout, ml.information_sharing, ml.phase_diagram}
    wrapped |= {ml.circuits.circuit_model_distance}  # takes a ranking, and `discover` reports it
    assert len(analyses) > 25
    assert analyses - wrapped <= {entry.function for entry in ANALYSES.values()}


@pytest.mark.parametrize("name", ANALYSES)
def test_every_keyword_is_an_option_with_a_description(name):
    entry = ANALYSES[name]
    fields = options_model(entry).model_fields
    given = set(inspect.signature(entry.function).parameters)
    assert given - {*fields, *file_options(entry)} <= {"model", "predictor", "task"}
    assert [key for key, field in fields.items() if not field.description] == []


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"attribution": {"ablation": "counterfactual"}}, "attribution.ablation can't be"),
        ({"span": {"ablation": "counterfactual", "length": 6}}, "span.ablation can't be"),
        ({"attribution": {"epsilon": 0.4}}, "epsilon can't be 0.4"),
        ({"knockout": {"parts": "3.0"}}, "there is no 3.0"),
        ({"patch": {"parts": ["embed", "0.7"]}}, "there is no 0.7"),
        ({"faithfulness": {}}, "circuit is missing"),
        ({"faithfulness": {"circuit": "0.1 4.0"}}, "there is no 4.0"),
        ({"hypothesis": {"hypothesis": [{"kind": "fatihful"}]}}, "did you mean faithful"),
        ({"grammar": {}}, "no grammars"),
    ],
)
def test_a_study_refuses_before_training(table, message):
    with pytest.raises(ml.MixlensError, match=message):
        plan_study(study("markov", **table))


def test_flags_reach_the_function(cli, tiny_study):
    run = tiny_study.sweep.series(n_chains=8)
    words = ["--ablation", "noise", "--draws", 2, "--epsilon", ".01", "--positions", "3,5"]
    words += [
        "--mechanisms",
        "BICL",
        "--mechanisms",
        "BLBA",
        "--n-sequences",
        9,
        "--checkpoints",
        1,
    ]
    rows = cli("attribute", run.path, *words, "--json").json()
    options = {"draws": 2, "epsilon": 0.01, "positions": [3, 5], "mechanisms": ["BICL", "BLBA"]}
    expected = ml.attribute(run.load(), run.task, ablation="noise", n_sequences=9, **options)
    changes = [row["weight_change"] for row in rows]
    np.testing.assert_allclose(changes, expected["weight_change"].values.ravel(), atol=1e-6)
    assert cli("faithfulness", run.path).err.startswith("error: give --circuit: ")
    assert "draws can't be 'many'" in cli("attribute", run.path, "--draws", "many").err


def test_the_example_of_a_new_analysis(root, cli, tiny_study, tmp_path, monkeypatch):
    page = (root / "docs/architecture.md").read_text().partition("## Adding a task")[0]
    monkeypatch.setitem(ANALYSES, "entropy", None)  # so that it is removed afterwards
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), {"__name__": "example"})
    table = {"entropy": {"base": 4.0, "n_sequences": 5}}
    done = ml.run_study(study("markov", **table), tmp_path, jobs=1, progress=False)
    assert [path.name for path in done.figures] == ["entropy.png"]
    run = done.sweep.series()
    p = run.load()(run.task.sample(5).tokens).softmax(dim=-1).detach()
    expected = float(-(p * p.log()).sum(dim=-1).mean() / np.log(4))
    assert done.results["entropy"]["entropy"].sel(step=2) == pytest.approx(expected, abs=1e-5)
    rows = cli("entropy", run.path, "--base", 4, "--n-sequences", 5, "--json").json()
    assert rows[-1]["entropy"] == pytest.approx(expected, abs=1e-5)
    assert "base" in cli("entropy", run.path, "--base", 0).err
