"""The commands that read stored results: `report` and `compare`."""

from pathlib import Path
from typing import Any

import click
from click import Argument, Option

from mixlens.cli.flags import JSON, OUT, OVERWRITE
from mixlens.errors import MixlensError


@click.command(params=[Argument(["folder"], type=Path, metavar="DIR"), OVERWRITE])
def report(folder: Path, overwrite: bool) -> None:
    """Write DIR/report.html: one page that works offline, with findings, figures and data.

    DIR is a study's folder, a command's --out, or the folder that trackers share.
    """
    from mixlens.studies.reporting import write_report

    print(write_report(folder, overwrite=overwrite))


_COMPARE = [
    Argument(["path"], type=Path),
    Argument(["axis"], required=False),
    Option(["--of"], metavar="NAME", help="The analysis to compare, if the folder has several."),
    Option(
        ["--variables"],
        multiple=True,
        metavar="NAME",
        help="Compare this variable; by default all. May be repeated.",
    ),
    Option(["--baseline"], metavar="VALUE", help="Compare with this value; by default the first."),
    Option(
        ["--only"],
        multiple=True,
        metavar="DIM=VALUES",
        help="Keep only these, as step=last. May be repeated.",
    ),
    Option(["--paired-by"], metavar="DIM", help="The axis of the seeds."),
    Option(
        ["--alpha"], type=float, metavar="X", help="The chance of any false finding. Default: 0.05."
    ),
]


@click.command(params=[*_COMPARE, OUT, OVERWRITE, JSON])
def compare(path: Path, out: Path | None, overwrite: bool, as_json: bool, **given: Any) -> None:
    """How a result differs between the values of an axis, paired by seed and corrected for all tests.

    PATH is a result's .nc file, or a study's folder. AXIS is the axis to compare along, as
    weight_decay. Without it, options default to those of the study's own comparison.

    The table has the 20 clearest differences, and --json and --out have all.
    """
    from mixlens.catalogue.analyses import COMPARISON
    from mixlens.catalogue.comparing import NAME, chosen_analysis, parse_options
    from mixlens.cli.analysing import Analysed, study_table
    from mixlens.interp.results import load_result
    from mixlens.report.trained import models_of
    from mixlens.studies.outputs import earlier_result, refusal, require_same_models
    from mixlens.written import OutputFolder

    stated: dict[str, Any] = {}
    if given["axis"] is None:
        if not (table := study_table(path, NAME)):
            raise MixlensError(f"name the axis to compare, as in: compare {path} weight_decay")
        stated = parse_options(table)
    kept = {}
    for dim, equals, values in (text.partition("=") for text in given["only"]):
        if not equals:
            raise MixlensError(f"--only {dim} must be DIM=VALUES, as step=last")
        kept[dim] = values.split(",")
    given |= {"variables": list(given["variables"]) or None, "only": stated.get("only", {}) | kept}
    chosen = stated | {key: value for key, value in given.items() if value is not None}
    name = chosen.pop("of", None)
    if path.is_dir():
        saved = sorted(file.stem for file in (path / "results").glob("*.nc") if file.stem != NAME)
        if not saved:
            raise MixlensError(f"{path} holds no results: run a study, or a command with --out")
        path = path / "results" / f"{chosen_analysis(name, saved)}.nc"
    compared = load_result(path)
    folder = None if out is None else OutputFolder(out, overwrite)
    if folder is not None and (earlier := earlier_result(folder, NAME)) is not None:
        require_same_models(folder, NAME, earlier, models_of(compared))
        table, asked = study_table(folder.path, NAME), chosen | {"of": path.stem}
        if table and {"only": {}, "of": path.stem} | parse_options(table) != asked:
            raise refusal(folder, NAME, "is the study's result, which has other options")
    result = COMPARISON.function(compared, **chosen)
    Analysed(COMPARISON, result, folder).print_and_save(as_json)
