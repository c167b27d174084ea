"""Arguments and flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Source = Annotated[
    str,
    Argument(
        metavar="PATH",
        help="A checkpoint, a series' folder, a study's folder, or hf://OWNER/NAME with an optional "
        "@REVISION, or @* for its steps.",
    ),
]
Out = Annotated[Path | None, Option(metavar="DIR", help="Write the tables and figures here.")]
Overwrite = Annotated[
    bool,
    Option("--overwrite", help="Replace other results, and files that are yours or were changed."),
]
Json = Annotated[bool, Option("--json", help="Print a list of flat records instead of a table.")]
TaskFile = Annotated[
    Path | None, Option(metavar="FILE", help="The task that the model was trained on.")
]
Config = Annotated[
    Path | None,
    Option(metavar="FILE", help="The architecture: JSON, YAML, TOML, a pickle, or inline JSON."),
]
Column = Annotated[
    list[str] | None,
    Option(
        metavar="[FLAG=]NAME",
        help="The column of --tokens to read. For another file, as labels=NAME, reference=NAME, "
        "groups=NAME or answers=RIGHT,WRONG. May be repeated.",
    ),
]
Trust = Annotated[
    bool,
    Option("--trust", help="Open pickles that run code. Only for files whose author you trust."),
]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a setting, as train.steps=500."),
]
Jobs = Annotated[int | None, Option(metavar="N", help="Runs side by side; one a core by default.")]
Workers = Annotated[int | None, Option(metavar="N", help="Processes that share the checkpoints.")]
Device = Annotated[str | None, Option(metavar="cpu|cuda[:N]", help="Where models compute.")]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="Compute on the workers of this Dask scheduler.")
]
