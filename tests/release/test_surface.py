"""Each name, parameter, default, flag and study setting of a release is still there.

Additions are allowed.
"""

import importlib.util
import inspect
import json
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import mixlens as ml

spec = importlib.util.spec_from_file_location("surface", Path(__file__).with_name("surface.py"))
surface = importlib.util.module_from_spec(spec)
spec.loader.exec_module(surface)

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures" / "v1"
RECORDED = json.loads((FIXTURES / "surface.json").read_text())

# What the functions with `**options` accepted, with the defaults.
SAMPLE = {"positions": None, "n_sequences": 300, "seed": 0}
PROMPTS = SAMPLE | dict.fromkeys(["metric", "labels", "answers", "pad_token", "batch_size"])
CIRCUIT = PROMPTS | {"ablation": "mean", "keep": None, "reference": None, "draws": 3}
KNOCKOUT = PROMPTS | {"ablation": "noise", "metric": "loss", "at": None, "reference": None}
KNOCKOUT |= {"draws": 3, "tolerance": 0.05}
FIT = SAMPLE | {"space": "logit", "mechanisms": None, "tempered": None}
FIT |= {"epsilon": 0.001, "reverse": False}
CHAINS = dict.fromkeys(["prior", "initial", "token_ids", "bos", "ood"])
CHAINS |= {"transition_tokens": False}
PROCESSES = {"prior": None, "length": 32, "initial": None, "ood": None}


def assert_kept(new, old, where):
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            assert key in new, f"{where}.{key} is gone"
            assert_kept(new[key], old[key], f"{where}.{key}")
    else:
        assert new == old, where


def differences(old, new):
    """How a call that fitted the parameters `old` could fail or change with `new`."""

    def name(parameter):
        return re.split("[ =]", parameter)[1]

    by_name = {name(parameter): parameter for parameter in new}
    for index, parameter in enumerate(old):
        kind, _, rest = parameter.partition(" ")
        if kind == "var_keyword":
            continue  # see test_options_are_accepted_with_their_defaults
        current = by_name.get(name(parameter))
        if current is None:
            yield f"{rest} is gone"
        elif "=" in rest and current.partition(" ")[2] != rest:
            yield f"{rest} is now {current}"
        elif not current.startswith((kind, "positional_or_keyword")):
            yield f"{parameter} is now {current}"
        elif kind != "keyword_only" and new.index(current) != index:
            yield f"{rest} has moved"
    for added in by_name.keys() - map(name, old):
        if "=" not in by_name[added] and not by_name[added].startswith("var_"):
            yield f"{added} is new and required"


@pytest.mark.parametrize(
    ("new", "is_kept"),
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a=0, b=1, d=3, *, e=4, c=2: None, True),
        (lambda a, b=2, *, c=2: None, False),
        (lambda a, d=3, b=1, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, b=1: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
    ],
)
def test_only_additions_pass_for_the_same_signature(new, is_kept):
    old = surface.parameters(lambda a, b=1, *, c=2: None)
    assert (not list(differences(old, surface.parameters(new)))) == is_kept


def test_names_and_parameters_are_kept():
    now, problems = surface.public_names(), []
    for name, old in RECORDED["names"].items():
        if name not in now:
            problems.append(f"{name} is gone")
        elif old is not None:
            problems += [f"{name}: {change}" for change in differences(old, now[name] or [])]
    assert problems == []


@pytest.fixture(scope="module")
def series():
    return ml.open_series(FIXTURES / "study" / "runs" / "n_chains=2").thinned(1)


@pytest.mark.parametrize(
    ("function", "defaults"),
    [
        pytest.param(ml.knockout, KNOCKOUT, id="knockout"),
        pytest.param(ml.phase_diagram, FIT, id="phase_diagram"),
        pytest.param(ml.decompose_by_context, FIT, id="decompose_by_context"),
        pytest.param(partial(ml.check, ml.circuits.Faithful("0.0")), CIRCUIT, id="check"),
        pytest.param(partial(ml.circuits.faithfulness, "0.0"), CIRCUIT, id="faithfulness"),
        pytest.param(ml.circuits.discover, CIRCUIT, id="discover"),
        pytest.param(ml.circuits.patch, PROMPTS, id="patch"),
        pytest.param(ml.circuits.path_patch, PROMPTS, id="path_patch"),
    ],
)
def test_options_are_accepted_with_their_defaults(function, defaults, series):
    given, omitted = function(series, **defaults), function(series)
    assert (given["status"] == "ok").all()
    xr.testing.assert_equal(given, omitted)
    assert ml.provenance(given)["settings"] == ml.provenance(omitted)["settings"]


@pytest.mark.parametrize(
    ("make", "defaults"), [(ml.MarkovMixture, CHAINS), (ml.HiddenMarkovMixture.mess3, PROCESSES)]
)
def test_options_of_tasks_are_accepted_with_their_defaults(make, defaults):
    np.testing.assert_equal(make(**defaults).to_dict(), make().to_dict())


def test_train_accepts_the_recipe_with_its_defaults(tmp_path):
    task = ml.MarkovMixture(2, 2, length=4)
    ml.train(task, tmp_path, steps=1)
    # A folder refuses to be continued with other settings.
    recipe = RECORDED["configs"]["TrainConfig"] | {"steps": 2}
    run = ml.train(task, tmp_path, model=RECORDED["configs"]["ModelConfig"], **recipe)
    assert run.steps[-1] == 2
    steps = inspect.signature(ml.train).parameters.get("steps")
    assert steps is None or steps.default == RECORDED["configs"]["TrainConfig"]["steps"]


@pytest.mark.parametrize("name", RECORDED["configs"])
def test_config_fields_keep_their_defaults(name):
    defaults = json.loads(json.dumps(surface.config_defaults(name)))
    assert_kept(defaults, RECORDED["configs"][name], name)


@pytest.fixture(scope="module")
def helped():
    return surface.help_pages()


def test_help_imports_no_torch(helped):
    assert all(f"mixlens {name}" in page for name, page in helped["pages"].items())
    assert helped["pages"].keys() >= RECORDED["commands"].keys()
    assert not helped["imported_torch"]


@pytest.mark.parametrize("command", RECORDED["commands"])
def test_flags_and_their_choices_are_kept(command, helped):
    page = helped["pages"][command]
    assert RECORDED["commands"][command].keys() - surface.flags(page).keys() == set()
    for flag, choices in RECORDED["commands"][command].items():
        assert [choice for choice in choices if choice not in page] == [], flag


@pytest.mark.parametrize("name", RECORDED["analyses"])
def test_analysis_tables_keep_their_keys_and_defaults(name):
    assert_kept(surface.analysis_table(name, optional=False), RECORDED["analyses"][name], name)
    assert_kept(surface.analysis_table(name, optional=True), RECORDED["optional"][name], name)


@pytest.mark.parametrize("kind", RECORDED["kinds"])
def test_a_study_of_only_a_task_keeps_its_defaults(kind):
    assert_kept(surface.default_study(kind), RECORDED["kinds"][kind], kind)


@pytest.mark.parametrize("name", RECORDED["presets"])
def test_built_in_studies_keep_their_settings(name, monkeypatch):
    monkeypatch.setattr(
        "mixlens.studies.plan._check_analyses", lambda *_: None
    )  # a slow test has it
    new, old = surface.resolved(name), RECORDED["presets"][name]
    assert_kept(new, old, name)
    # A folder that the study wrote can't be continued on other axes.
    assert list(new["sweep"]) == list(old["sweep"])
