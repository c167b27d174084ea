"""The command `compare`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mixlens.cli import options
from mixlens.errors import MixlensError

Saved = Annotated[Path, Argument(metavar="PATH", help="A result's .nc file, or a study's folder.")]
Axis = Annotated[
    str | None, Argument(metavar="[AXIS]", help="The axis to compare along, as weight_decay.")
]
Of = Annotated[
    str | None, Option(metavar="NAME", help="The analysis to compare, if the folder has several.")
]
Variables = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="Compare this variable; by default all. May be repeated."),
]
Baseline = Annotated[
    str | None, Option(metavar="VALUE", help="Compare with this value; by default the first.")
]
Only = Annotated[
    list[str] | None,
    Option(metavar="DIM=VALUES", help="Keep only these, as step=last. May be repeated."),
]
PairedBy = Annotated[str | None, Option(metavar="DIM", help="The axis of the seeds.")]
Alpha = Annotated[
    float | None, Option(metavar="X", help="The chance of any false finding. Default: 0.05.")
]


def compare(
    path: Saved,
    axis: Axis = None,
    of: Of = None,
    variables: Variables = None,
    baseline: Baseline = None,
    only: Only = None,
    paired_by: PairedBy = None,
    alpha: Alpha = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """How a result differs between the values of an axis, paired by seed and corrected for all tests.

    Without AXIS, options default to those of the study's own comparison. The table has the 20
    clearest differences, and --json and --out have all.
    """
    from mixlens.catalogue.comparing import COMPARISON, NAME, chosen_analysis, parse_options
    from mixlens.cli.analysing import Analysed, study_table
    from mixlens.interp.results import load_result
    from mixlens.report.trained import models_of
    from mixlens.studies.measuring import Measurement
    from mixlens.studies.outputs import earlier_result, refusal, require_same_models
    from mixlens.written import OutputFolder

    stated: dict[str, Any] = {}
    if axis is None:
        if not (table := study_table(path, NAME)):
            raise MixlensError(f"name the axis to compare, as in: compare {path} weight_decay")
        stated = parse_options(table)
    kept = {}
    for dim, equals, values in (text.partition("=") for text in only or ()):
        if not equals:
            raise MixlensError(f"--only {dim} must be DIM=VALUES, as step=last")
        kept[dim] = values.split(",")
    given: dict[str, Any] = {
        "axis": axis,
        "of": of,
        "variables": variables or None,
        "baseline": baseline,
    }
    given |= {"only": stated.get("only", {}) | kept, "paired_by": paired_by, "alpha": alpha}
    chosen = stated | {key: value for key, value in given.items() if value is not None}
    name = chosen.pop("of", None)
    if path.is_dir():
        saved = sorted(file.stem for file in (path / "results").glob("*.nc") if file.stem != NAME)
        if not saved:
            raise MixlensError(f"{path} holds no results: run a study, or a command with --out")
        path = path / "results" / f"{chosen_analysis(name, saved)}.nc"
    compared, folder = load_result(path), None if out is None else OutputFolder(out, overwrite)
    if folder is not None and (earlier := earlier_result(folder, NAME)) is not None:
        require_same_models(folder, NAME, earlier, models_of(compared))
        table, asked = study_table(folder.path, NAME), chosen | {"of": path.stem}
        if table and {"only": {}, "of": path.stem} | parse_options(table) != asked:
            raise refusal(folder, NAME, "is the study's result, which has other options")
    result = COMPARISON.function(compared, **chosen)
    Analysed(NAME, Measurement(COMPARISON, {}), result, folder).print_and_save(as_json)
