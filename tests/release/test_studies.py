"""A folder that a release's built-in study wrote is continued, with the results that it holds.

The studies are in `studies.py`. When a wrong result or verdict is corrected on purpose, list it
below with the reason, and test the right one elsewhere.
"""

import csv
import importlib.util
import shutil
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import pytest

import mixlens as ml

spec = importlib.util.spec_from_file_location("studies", Path(__file__).with_name("studies.py"))
studies = importlib.util.module_from_spec(spec)
spec.loader.exec_module(studies)

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures" / "v1" / "studies"
PROSE = ("warnings", "reason", "note", "rule")

# As {"markov-full/attribution/*_low": "why"}.
CORRECTED_VARIABLES = {
    "*_low": "intervals are widened for few sequences, and for the error of means and donors",
    "*_high": "intervals are widened for few sequences, and for the error of means and donors",
}

# Claims that were reworded, as {"the release's words": "today's"}.
REWORDED_CLAIMS = {}

# Claims whose verdict was corrected, as {"the release's words": "why"}.
FLOOR = "at a floor a claim is untestable"
BY_LANGUAGE = "each test language is judged by itself, and a tie at the ceiling is untestable"
VOTING = "Figure 5: on three Dyck-2 components, majority voting by {} beats transformers"
CORRECTED_VERDICTS = {
    "Knockouts shorten the attention span at length 8": FLOOR,
    "Knockouts shorten the attention span at length 16": FLOOR,
    "BLBA adds diagonal attention to the induction head": FLOOR,
    "Figure 5: transformers beat Bayes with uninformative noise on every OOD task": BY_LANGUAGE,
    VOTING.format("an equal vote"): BY_LANGUAGE,
    VOTING.format("tempering at 0.01"): BY_LANGUAGE,
    "Transformers complete the prompts of their training languages": "it has the paper's margin",
    "A unigram phase comes first": "it takes two checkpoints, and a later phase",
    "In-context learning needs enough steps and enough chains": "it is two claims, each tested",
    "OOD KL falls as an induction head forms, with many chains": "three checkpoints can't test it",
}

each_study = pytest.mark.parametrize("name", studies.STUDIES)


@pytest.fixture
def folder(name, tmp_path):
    shutil.unpack_archive(FIXTURES / f"{name}.zip", tmp_path / name)
    return tmp_path / name


def checkpoints(folder):
    paths = list(folder.glob("runs/*/step_*.safetensors"))
    assert paths
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in paths}


def take_results(folder):
    """Read the results and the verdicts, and remove them, so that they must be written again."""
    results = {path.stem: ml.load_result(path) for path in folder.glob("results/*.nc")}
    with open(folder / "results" / "findings.csv", encoding="utf-8") as file:
        verdicts = [(row["claim"], row["verdict"]) for row in csv.DictReader(file)]
    shutil.rmtree(folder / "results")
    assert results
    assert verdicts
    return results, verdicts


def assert_same(new, old, where):
    for name, variable in old.variables.items():
        path = f"{where}/{name}"
        assert name in new.variables, f"{path} is gone"
        assert new[name].dims == variable.dims, path
        if name in PROSE or any(fnmatchcase(path, pattern) for pattern in CORRECTED_VARIABLES):
            continue
        if variable.dtype.kind == "f":
            np.testing.assert_allclose(new[name], variable, 1e-3, 1e-4, err_msg=path)
        else:
            np.testing.assert_array_equal(new[name], variable, err_msg=path)


@each_study
def test_stored_runs_open(name, folder):
    sweep = ml.open_sweep(folder)
    assert list(sweep.axes["seed"]) == [0, 1]
    for point in sweep.points:
        series = sweep.series(**point)
        assert (series.status, series.steps[-1]) == ("finished", studies.STEPS[name])


@pytest.mark.slow
@each_study
@pytest.mark.parametrize("by", ["name", "folder"])
def test_a_study_is_continued_without_training(name, by, folder, cli):
    before, (results, verdicts) = checkpoints(folder), take_results(folder)
    command = studies.command(name, folder) if by == "name" else ["study", folder, "--jobs", 1]
    done = cli(*command)
    assert done.status == 0, done.err
    assert checkpoints(folder) == before
    assert (folder / "report.html").is_file()

    new_results, new_verdicts = take_results(folder)
    for analysis, result in results.items():
        assert_same(new_results[analysis], result, f"{name}/{analysis}")
    for claim in {claim for claim, _ in verdicts} - CORRECTED_VERDICTS.keys():
        today = REWORDED_CLAIMS.get(claim, claim)
        old = sorted(verdict for words, verdict in verdicts if words == claim)
        assert sorted(verdict for words, verdict in new_verdicts if words == today) == old, claim


@pytest.mark.slow
@each_study
def test_a_study_is_extended_as_if_it_had_never_stopped(name, folder, cli, tmp_path):
    before, (results, _) = checkpoints(folder), take_results(folder)
    steps = studies.STEPS[name] + 5
    more = ["--set", f"train.steps={steps}"]
    done = cli(*studies.command(name, folder), *more)
    assert done.status == 0, done.err
    after = checkpoints(folder)
    assert all(
        after[path] == before[path]
        for path in before
        if f"{studies.STEPS[name]:06}" not in path.name
    )
    new_results, _ = take_results(folder)
    assert all(new_results[analysis]["step"].max() == steps for analysis in results)

    extended = ml.open_sweep(folder)
    if name == "dyck":
        # 300 steps of Muon amplify rounding to a KL of 0.02, even between the release's own two
        # kernels. So the reference is the stored run as the release continued it.
        files = [FIXTURES / f"dyck-extended/seed={p['seed']}.safetensors" for p in extended.points]
        references = list(map(ml.load_checkpoint, files))
    else:
        done = cli("train", *studies.command(name, tmp_path / "fresh")[1:], *more)
        assert done.status == 0, done.err
        fresh = ml.open_sweep(tmp_path / "fresh")
        references = [fresh.series(**point).load() for point in extended.points]
    for point, reference in zip(extended.points, references, strict=True):
        series = extended.series(**point)
        assert ml.kl(series.load(), series.task, reference=reference)["kl"] < 1e-6, point
