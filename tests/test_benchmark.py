import runpy
from pathlib import Path

import pytest

import mixlens as ml

JOBS = runpy.run_path(Path(__file__).parents[1] / "benchmarks/jobs.py")
# These take a result, and run no model.
OF_RESULTS = {"accuracy_table", "compare", "phase_diagram", "select_runs"}


def test_the_benchmark_has_every_public_analysis():
    public = [getattr(module, name) for module in (ml, ml.circuits) for name in module.__all__]
    # `@analysis` gives all its functions the same code.
    analyses = {f.__name__ for f in public if getattr(f, "__code__", None) is ml.loss.__code__}
    timed = {
        name for e in JOBS["ENTRIES"].values() for name in (e.function.__name__, e.recorded_as)
    }
    assert {"decompose", "discover"} <= analyses
    assert analyses - timed - OF_RESULTS == set()


@pytest.mark.slow
def test_a_job_runs_its_analysis_and_counts_its_passes(tmp_path):
    small = JOBS["Small"](tmp_path, 4, 3, 8, {"d_model": 8, "n_heads": 2}, {"steps": 1})
    job = small.job("faithfulness")
    assert job.call()["circuit"] == "0.0 mlp0 1.0 1.1 mlp1"
    assert small.job("knockout").passes == 4 + 2
    assert small.job("patterns").passes == pytest.approx(100 / 300)
