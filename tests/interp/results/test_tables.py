import xarray as xr

from mixlens.interp.tables import troubles


def test_troubles_say_what_they_count():
    grid = ("seed", "step")
    result = xr.Dataset(
        {
            "run_status": ("seed", ["finished", "diverged"]),
            "status": (grid, [["ok", "failed: NaN"], ["ok", "missing"]]),
            "warnings": (grid, [["a; b", ""], ["a", ""]]),
        }
    )
    assert troubles(result) == [
        "diverged (in 1 of 2 runs)",
        "failed: NaN (in 1 of 3 checkpoints)",
        "in 2 of 3 checkpoints, a",
        "in 1 of 3 checkpoints, b",
    ]
    by_space = result["warnings"].expand_dims(space=2).transpose("step", "space", "seed")
    assert "in 2 of 6 fits, b" in troubles(result.assign(warnings=by_space, weight=1.0))
    assert troubles(result.isel(seed=0, step=0)) == ["a", "b"]


def test_warnings_that_differ_in_a_mechanism_or_in_a_list_of_parts_are_folded():
    texts = [
        "A fails; B fails; loud at 0.0, 0.1 and 4 more; assumed eps = 0.1",
        "B fails; loud at 0.2, mlp1; assumed eps = 0.2",
        "",
    ]
    result = xr.Dataset({"warnings": ("step", texts)}, {"mechanism": ["A", "B"]})
    assert troubles(result) == [
        "in 2 of 3 results, A or B fails",
        "in 2 of 3 results, loud at several parts",
        "in 1 of 3 results, assumed eps = 0.1",
        "in 1 of 3 results, assumed eps = 0.2",
    ]
