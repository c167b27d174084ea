"""Arguments and flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Source = Annotated[
    str, Argument(metavar="PATH", help="A checkpoint, a series' folder or a study's folder.")
]
Out = Annotated[Path | None, Option(metavar="DIR", help="Write the tables and figures here.")]
Json = Annotated[bool, Option("--json", help="Print a list of flat records instead of a table.")]
TaskFile = Annotated[
    Path | None, Option(metavar="FILE", help="The task that the model was trained on.")
]
Config = Annotated[
    Path | None, Option(metavar="FILE", help="The architecture, as JSON, YAML, TOML or a pickle.")
]
Trust = Annotated[
    bool,
    Option("--trust", help="Open pickles that run code. Only for files whose author you trust."),
]
Positions = Annotated[
    str | None, Option(metavar="A:B", help="The positions that predict: 9:13, -1, 3,5 or 50%:.")
]
Sequences = Annotated[int | None, Option(metavar="N", help="How many sequences to sample.")]
Seed = Annotated[int | None, Option(metavar="N", help="Seeds the data and the intervals.")]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a setting, as train.steps=500."),
]
Jobs = Annotated[int | None, Option(metavar="N", help="Runs side by side; one a core by default.")]
