"""Each number and setting that a release gave is still given. New ones may appear.

The cases are in `cases.py`. When a wrong result is corrected on purpose, list it below with the
reason, and test the right value elsewhere. Never record a release again.
"""

import importlib.util
import json
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import pytest

spec = importlib.util.spec_from_file_location("cases", Path(__file__).with_name("cases.py"))
cases = importlib.util.module_from_spec(spec)
spec.loader.exec_module(cases)

RECORDED = json.loads((cases.FIXTURES / "numbers.json").read_text())

# Cases whose interval ends were corrected, as {"ablate-*mean": "why"}.
CORRECTED_INTERVALS = {
    "ablate-ragged-mean": "late positions borrow from shorter sequences",
}

# Single variables that were corrected, as {"ablate-mean/necessary": "why"}.
CORRECTED_VARIABLES = {
    "ablate-ragged-mean/effect*": "late positions borrow from shorter sequences",
    **dict.fromkeys(
        [
            "check-sweep/verdict",
            "check-sweep/outcome",
            "across_seeds/seeds_*",
            "across_seeds/verdict",
        ],
        "intervals include the error of the means, and one refutation no longer holds",
    ),
}


def is_interval_end(name):
    return name.endswith(("_low", "_high"))


def is_listed(name, patterns):
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def assert_same(case, name, *, values=True):
    old, new = RECORDED[case]["variables"][name], cases.computed(case)["variables"].get(name)
    assert new is not None, f"{name} is gone"
    assert (new["dims"], new["shape"]) == (old["dims"], old["shape"]), name
    if not values or "values" not in old or is_listed(f"{case}/{name}", CORRECTED_VARIABLES):
        return
    if all(isinstance(value, float) for value in old["values"]):
        np.testing.assert_allclose(new["values"], old["values"], 2e-4, 1e-4, err_msg=name)
    else:
        np.testing.assert_equal(new["values"], old["values"], err_msg=name)


def assert_kept(new, old, where):
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            assert key in new, f"{where}.{key} is gone"
            assert_kept(new[key], old[key], f"{where}.{key}")
    else:
        assert new == old, where


@pytest.mark.parametrize("case", RECORDED)
def test_values_and_settings_are_the_releases(case):
    for name in RECORDED[case]["variables"]:
        assert_same(case, name, values=not is_interval_end(name))
    assert_kept(cases.computed(case)["settings"], RECORDED[case]["settings"], "settings")


@pytest.mark.parametrize(
    "case",
    [
        case
        for case, result in RECORDED.items()
        if any(map(is_interval_end, result["variables"]))
        and not is_listed(case, CORRECTED_INTERVALS)
    ],
)
def test_intervals_contain_the_releases(case):
    """They have since been widened for few sequences, and for the error of means and donors."""
    for name in filter(is_interval_end, RECORDED[case]["variables"]):
        assert_same(case, name, values=False)
        old, new = RECORDED[case]["variables"][name], cases.computed(case)["variables"][name]
        if "values" in old and not is_listed(f"{case}/{name}", CORRECTED_VARIABLES):
            before, after = np.array(old["values"]), np.array(new["values"])
            outer = np.maximum if name.endswith("_high") else np.minimum
            np.testing.assert_array_equal(np.isnan(after), np.isnan(before), err_msg=name)
            np.testing.assert_allclose(after, outer(before, after), 2e-4, 1e-4, err_msg=name)
