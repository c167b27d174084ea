import xarray as xr

from mixlens.interp.results.tables import troubles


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
        "a (in 2 of 3 checkpoints)",
        "b (in 1 of 3 checkpoints)",
    ]
    by_space = result["warnings"].expand_dims(space=2).transpose("step", "space", "seed")
    assert "b (in 2 of 6 fits)" in troubles(result.assign(warnings=by_space, weight=1.0))
    assert troubles(result.isel(seed=0, step=0)) == ["a", "b"]
