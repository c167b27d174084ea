"""`ml.summary`, and what a new analysis gets from its one entry."""

import html
import math
import zipfile
from typing import Annotated

import numpy as np
import pytest
import xarray as xr
from annotated_types import Gt

import mixlens as ml
from mixlens.catalogue.analyses import ANALYSES
from mixlens.catalogue.entry import Entry
from mixlens.interp import bootstrap
from mixlens.interp.declaring import analysis
from mixlens.interp.inputs.options import Seed, Sequences
from mixlens.interp.lift import Analysis, Source, lift, task_or_default
from mixlens.interp.results import make_result, with_settings
from mixlens.interp.scoring import log_probs


def knockouts(**effects):
    values = np.array(list(effects.values()))
    variables = {"effect": values, "effect_low": values - 0.25, "effect_high": values + 0.25}
    variables = {name: ("part", column) for name, column in variables.items()} | {"baseline": 1.5}
    settings = {"metric": "loss", "ablation": "zero"}
    return make_result("ablate", variables, {"part": list(effects)}, settings=settings)


def test_a_sentence_over_a_table():
    said = ml.summary(knockouts(mlp0=0.5, mlp1=0.0))
    sentence, table = str(said).split("\n\n")
    assert " ".join(sentence.split()) == (
        "The largest changes in loss under zero ablation: +0.5 [+0.25, +0.75] for mlp0, "
        "from 1.5 when intact."
    )
    assert table.splitlines()[2].split() == ["mlp0", "0.5000", "[0.2500,", "0.7500]", "1.5000"]
    assert said.table.set_index("part")["effect"].to_dict() == {"mlp0": 0.5, "mlp1": 0.0}


@pytest.mark.parametrize("others", [{}, {"mlp0": 0.1}])
def test_a_users_text_stays_text_in_html(others):
    name = "<img src=x> & co"
    page = ml.summary(knockouts(**{name: 0.5}, **others))._repr_html_()
    assert "<img" not in page
    assert page.count(html.escape(name)) == 2


def test_latex_has_every_row_with_its_names_escaped():
    said = ml.summary(knockouts(**{"*.3": 0.5, "[a_b] 5% & \\x": -1.25}))
    assert said.to_latex().splitlines() == [
        r"\begin{tabular}{lrr}",
        r"\toprule",
        r"part & effect & baseline \\",
        r"\midrule",
        r"{}*.3 & $0.5$ $[0.2, 0.8]$ & $1.50$ \\",
        r"{}[a\_b] 5\% \& {\textbackslash}x & $-1.2$ $[-1.5, -1.0]$ & $1.50$ \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]
    many = ml.summary(knockouts(**{f"part {i}": i / 7 for i in range(100)}))
    assert many.to_latex().count(r"\\") == 101
    assert "the 40 rows whose effect is nearest to 0" in many._repr_html_()


@pytest.mark.parametrize(
    ("value", "low", "high", "cell"),
    [
        (0.71234, 0.6912, 0.7336, "$0.71$ $[0.69, 0.73]$"),
        (0.00213, 0.0018, 0.0025, "$0.0021$ $[0.0018, 0.0025]$"),
        (-0.001, -0.052, 0.049, "$0.00$ $[-0.05, 0.05]$"),
        (-0.401, -1.42, 0.804, "$-0.4$ $[-1.4, 0.8]$"),
        (0.031, -0.002, 0.062, "$0.03$ $[-0.00, 0.06]$"),
        (2.30259, 2.3023, 2.3029, "$2.3026$ $[2.3023, 2.3029]$"),
        (2e-10, -1e-12, 3e-10, "$0$ $[0, 0]$"),
        (46.37, 40.2, 53.9, "$46$ $[40, 54]$"),
        (2.5, 1.25, float("inf"), r"$2.50$ $[1.25, \infty]$"),
    ],
)
def test_latex_rounds_an_estimate_to_its_precision(value, low, high, cell):
    said = ml.summary(xr.Dataset({"size": value, "size_low": low, "size_high": high}))
    assert said.to_latex(["size"]).splitlines()[4] == cell + r" \\"


@pytest.mark.slow
def test_any_name_compiles(compile_latex):
    names = ["*.3", "[a_b] 5% & \\x", '~^#${}<>|"', "α ≥ β × ‖γ‖ → é", r"\input{/no/such/file}"]
    compile_latex(ml.summary(knockouts(**dict.fromkeys(names, 0.5))).to_latex())


def test_other_data_get_the_range_of_their_first_variable():
    values = xr.DataArray([[0.0, 1.0], [2.0, 3.5]], {"step": [0, 10], "colour": ["red", "blue"]})
    said = ml.summary(values.to_dataset(name="size"))
    assert said.text == "The values of size, over colour (step 10): from 2 to 3.5."
    assert said.table["size"].tolist() == [0, 1, 2, 3.5]
    with pytest.raises(ml.MixlensError, match="not a DataArray"):
        ml.summary(values)


def test_a_selection_of_mechanisms_names_no_leader(tiny_study):
    for name in ("decomposition", "attribution"):
        some = tiny_study.results[name].sel(mechanism=["ULBA", "UICL"])
        assert ml.summary(some).text.startswith("The values of weight")


def test_a_selection_is_named():
    text = ml.summary(knockouts(mlp0=0.5, mlp1=0.25).sel(part="mlp1")).text
    assert text.startswith(
        "The largest changes in loss under zero ablation, with part = mlp1: +0.25"
    )


def test_a_selected_position_or_group_isnt_given_the_mean_over_all():
    variables = {"loss": 2.0, "loss_by_position": ("position", [3.0, 1.0])}
    loss = make_result("loss", variables, {"position": [0, 1]})
    assert ml.summary(loss.sel(position=1)).text.endswith("with position = 1: 1.")
    by_group = xr.DataArray([[0.25, 0.75]], {"part": ["mlp0"], "group": ["a", "b"]})
    said = ml.summary(knockouts(mlp0=0.5).assign(effect_by_group=by_group).sel(group="b"))
    assert said.text.endswith("with group = b: from 0.75 to 0.75.")


def test_what_the_shown_rows_share_isnt_said_of_all():
    values = xr.DataArray(np.arange(140.0).reshape(2, 70), {"layer": [0, 1], "key": range(70)})
    assert "In every row shown: layer = 0." in str(ml.summary(values.to_dataset(name="size")))


def test_earlier_steps_dont_tell_what_is_memorised_later():
    coords = {"step": [0, 10, 20], "component": ["chain 0"]}
    memorised = xr.DataArray([[False], [False], [True]], coords)
    variables = {"memorised": memorised, "distance": memorised * 1.0}
    variables |= {"n_memorised": memorised.sum("component"), "evidence": ("step", ["bigram"] * 3)}
    variables |= {"r2": ("step", [1.0] * 3), "explained": ("step", [True] * 3)}
    prior = make_result("implicit_prior", variables | {"memorised_from": ("component", [20.0])}, {})
    assert ml.summary(prior).text.endswith("1 of 1 at step 20, learnt between steps 10 and 20")
    assert ml.summary(prior.sel(step=[0, 10])).text.endswith("0 of 1 at step 10")


def test_the_leader_by_context_length():
    leaders = xr.DataArray(["UICL", "UICL", "BICL", "BICL"], {"context": [2, 4, 8, 16]})
    weight = (leaders == xr.DataArray(["UICL", "BICL"], {"mechanism": ["UICL", "BICL"]})) * 1.0
    r2 = leaders.copy(data=[0.9, 0.9, 0.5, 0.9])
    variables = {"weight": weight, "leader": leaders, "r2": r2, "explained": r2 > 0.8}
    variables |= {"ood_kl": r2, "predicted_ood_kl": r2}
    text = ml.summary(make_result("decompose", variables, {"space": "logit"})).text
    assert "up to 4 tokens, then a poor fit up to 8 tokens, then BICL (" in text


def test_grammar_is_read_by_the_rule_that_the_result_records():
    accuracy = ("step", "language"), [[0.9, 0.7], [0.95, 0.4]]
    variables = {"accuracy": accuracy, "validation": ("step", [0.9, 0.95])}
    variables |= dict.fromkeys(["chance", "compositionality"], ("language", [np.nan, 0.1]))
    coords = {"step": [5, 10], "language": ["training", "nested"]}
    result = make_result("grammar_accuracy", variables, coords)
    assert "40% by the “nested” rule" in ml.summary(result).text
    for leaking in (with_settings(result, {"rule": "ood"}), ml.select_runs(result, rule="ood")):
        assert "70% by the “nested” rule. The checkpoint was chosen" in ml.summary(leaking).text


def test_the_report_and_the_files_show_the_same_summary(tiny_study):
    page = (tiny_study.out / "report.html").read_text()
    for name in tiny_study.results:
        said = ml.summary(ml.load_result(tiny_study.out / "results" / f"{name}.nc"))
        assert (tiny_study.out / "results" / f"{name}.txt").read_text() == f"{said}\n"
        assert said.table_html() in page
        assert all(line in html.unescape(page) for line in said.text.splitlines())


@pytest.mark.slow
@pytest.mark.parametrize("study", ["coins", "dyck", "markov-full"])
def test_results_of_an_earlier_release_and_their_selections(study, root, tmp_path):
    zipfile.ZipFile(root / "tests/fixtures/v1/studies" / f"{study}.zip").extractall(tmp_path)
    files = list(tmp_path.rglob("results/*.nc"))
    assert files
    for result in map(ml.load_result, files):
        for part in (result, *(result.isel({dim: -1}) for dim in result.dims)):
            said = ml.summary(part)
            assert max(map(len, str(said).splitlines())) <= 100
            assert "<table" in said._repr_html_()


@analysis()
def entropy(
    model: Source,
    task: ml.Task | None = None,
    *,
    base: Annotated[float, Gt(1)] = 2.0,
    n_sequences: Sequences = 100,
    seed: Seed = 0,
) -> xr.Dataset:
    """The mean entropy of the predictions.

    Args:
        model: a model, or a `Series` or a `Sweep` of them.
        task: the task to sample. A series or a sweep knows its own.
        base: of the logarithm; 2 gives bits.
        n_sequences: how many sequences to sample.
        seed: seeds the sample and the interval.
    """

    def prepare(own: ml.Task | None) -> Analysis:
        batch = task_or_default(task, own).sample(n_sequences, seed=seed)

        def analyse(checkpoint: ml.Predictor) -> xr.Dataset:
            p = log_probs(checkpoint, batch, batch.mask).exp()
            sums = -(p.xlogy(p).sum(dim=-1) * batch.mask).sum(dim=1) / math.log(base)
            mean = bootstrap.mean(sums, batch.mask.sum(dim=1), seed=seed)
            return make_result("entropy", mean.variables("entropy"))

        return analyse

    return lift(model, prepare)


@pytest.mark.usefixtures("legible_figures")
def test_a_new_analysis_is_its_function_and_one_entry(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(
        ANALYSES,
        "entropy",
        Entry("entropy", lambda: entropy, "The mean entropy of the predictions"),
    )
    study = {
        "task": {"n_chains": 3, "length": 12},
        "model": {"d_model": 8, "n_heads": 2, "n_layers": 1},
        "train": {"steps": 2},
        "analyses": {"entropy": {"base": 4.0, "n_sequences": 30}},
    }
    done = ml.run_study(study, tmp_path, jobs=1, progress=False)
    run = done.sweep.series()
    p = run.load()(run.task.sample(30).tokens).softmax(dim=-1).detach()
    expected = float(-(p * p.log()).sum(dim=-1).mean() / np.log(4))
    assert done.results["entropy"]["entropy"].sel(step=2) == pytest.approx(expected, abs=1e-5)

    said = ml.summary(entropy(run, base=4.0, n_sequences=30))
    assert said.text.startswith(f"The value of entropy (step 2): {expected:.3g} [")
    assert cli("entropy", run.path, "--base", 4, "--n-sequences", 30).out == f"{said}\n"
    assert "base" in cli("entropy", run.path, "--base", 0).err

    assert [path.name for path in done.figures] == ["entropy.png"]
    report = (tmp_path / "report.html").read_text()
    for shown in ("<h2>The mean entropy of the predictions</h2>", said.text, "entropy.svg"):
        assert shown in report


@pytest.mark.parametrize("over", [{}, {"step": [0, 10]}])
def test_the_generic_plot_draws_the_largest_of_many_entries(over, text_faults):
    coords = {**over, "layer": range(3), "head": range(5)}
    shape = [len(values) for values in coords.values()]
    values = xr.DataArray(np.arange(math.prod(shape), dtype=float).reshape(shape), coords)
    [(_, figure)] = Entry("entropy", lambda: entropy, "Entropy").figures(
        make_result("entropy", {"entropy": values})
    )
    ax = figure.axes[0]
    assert text_faults(figure) == []
    assert "10 largest of 15" in " ".join(f"{ax.get_xlabel()} {ax.get_ylabel()}".split())
    drawn = [line.get_ydata()[0] for line in ax.lines] + [bar.get_width() for bar in ax.patches]
    assert drawn == list(range(5, 15))
