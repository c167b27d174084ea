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
Tokens = Annotated[
    Path | None,
    Option(metavar="FILE", help="Prompts, as .npy, .pt, JSON, CSV or text; else the task's."),
]
PadToken = Annotated[int | None, Option(metavar="N", help="The token that is padding.")]
Ablation = Annotated[
    str | None,
    Option(metavar="noise|zero|mean|resample|counterfactual", help="What replaces a part."),
]
Parts = Annotated[
    list[str] | None,
    Option(
        metavar="SET",
        help='A set such as "0.1 mlp1" or "*.3", or heads, mlps, all, layers, indices, '
        "all-but-one, all-but-one-index or pairs. May be repeated.",
    ),
]
Checkpoints = Annotated[
    int | None, Option(metavar="N", help="Only N checkpoints of a series; 1 is the last.")
]
Device = Annotated[str | None, Option(metavar="cpu|cuda[:N]", help="Where models compute.")]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="Compute on the workers of this Dask scheduler.")
]
Mechanisms = Annotated[
    list[str] | None,
    Option(
        "--mechanism",
        metavar="NAME=MODULE:FUNCTION",
        help="Add a mechanism: your function from the task to a predictor. May be repeated.",
    ),
]
Labels = Annotated[
    Path | None, Option(metavar="FILE", help="Targets in place of the next tokens; -100 is none.")
]
Answers = Annotated[
    Path | None, Option(metavar="FILE", help="The right and the wrong token, for logit_diff.")
]
Draws = Annotated[int | None, Option(metavar="N", help="Draws of noise or donors; by default 3.")]
BatchSize = Annotated[int | None, Option(metavar="N", help="Prompts at a time.")]
