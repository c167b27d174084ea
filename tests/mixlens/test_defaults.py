"""The library, the commands, the studies and the report share one default for each option."""

import inspect
import re
import tomllib

import pandas as pd
import pytest
import xarray as xr

import mixlens as ml
from mixlens.catalogue.analyses import ANALYSES
from mixlens.catalogue.options import options_model
from mixlens.cli.commands import analysis_command
from mixlens.report.explorer import explorer_data
from mixlens.settings import plain
from tests.planning import plan_study

PUBLIC = [getattr(module, name) for module in (ml, ml.circuits) for name in module.__all__]


def defaults_of(function):
    parameters = inspect.signature(function).parameters
    return {name: p.default for name, p in parameters.items() if p.default is not p.empty}


@pytest.mark.parametrize("name", ANALYSES)
def test_a_study_and_a_command_have_the_functions_defaults(name):
    entry = ANALYSES[name]
    helps = {flag.name: flag.help for flag in analysis_command("any", entry).params[1:]}
    fields = options_model(entry).model_fields
    for option, default in (defaults_of(entry.function) | dict(entry.defaults)).items():
        if option in fields:
            assert fields[option].default == plain(default), option
            stated = helps[option].partition(" Default: ")[2]
            assert stated.removesuffix(" May be repeated.") in ("", f"{plain(default)}."), option


@pytest.mark.parametrize(
    ("option", "default"), [("ablation", "mean"), ("space", "probability"), ("positions", None)]
)
def test_an_option_has_one_default_in_all_analyses(option, default):
    functions = [*filter(callable, PUBLIC), *(entry.function for entry in ANALYSES.values())]
    own = {
        f.__name__: defaults_of(f) for f in functions if inspect.isfunction(f) or f is ml.Knockout
    }
    values = {name: each[option] for name, each in own.items() if option in each}
    assert len(values) > 5
    assert {name: value for name, value in values.items() if value not in (default, None)} == {}


@pytest.mark.slow
def test_one_model_has_one_decomposition_however_it_is_asked_for(tmp_path, cli):
    study = {"task": {"length": 16}, "train": {"steps": 10}, "analyses": {"decomposition": {}}}
    done = ml.run_study(study, tmp_path / "study", jobs=1, progress=False)
    run = done.sweep.series()
    of_library = ml.decompose(run)["weight"]
    of_command = pd.DataFrame(cli("decompose", run.path, "--json").json())["weight"]
    of_study = done.results["decomposition"]["weight"]
    assert of_command.tolist() == pytest.approx(of_library.values.ravel().tolist(), abs=1e-6)
    xr.testing.assert_allclose(of_study.sel(space="probability"), of_library)
    logits = ml.decompose(run, space="logit")["weight"]
    xr.testing.assert_allclose(of_study.sel(space="logit"), logits)
    diagram = (tmp_path / "study/figures/phase_diagram.svg").read_text()
    assert ">logit space<" in diagram
    assert ">probability space<" in diagram
    assert explorer_data(done.results)["spaces"][-1] == "probability"  # where the page opens


def test_neither_the_demos_decomposition_nor_the_readme_overrides_a_default(root):
    demo = tomllib.loads((root / "mixlens/studies/presets/markov.toml").read_text())
    assert demo["analyses"]["decomposition"] == {}
    assert plan_study("markov").analyses["decomposition"].options["space"] == "probability"
    code = "\n".join(re.findall(r"```\w+\n(.*?)```", (root / "README.md").read_text(), re.S))
    options = {option for entry in ANALYSES.values() for option in defaults_of(entry.function)}
    given = re.findall(r"--([\w-]+)", code) + re.findall(r"(?:\(|, )(\w+)=", code)
    assert {word.replace("-", "_") for word in given} & options == set()
