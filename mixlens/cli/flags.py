"""The flags that several commands share."""

from pathlib import Path

from click import Option

PATH_HELP = (
    "PATH is a checkpoint, a series' folder, a study's folder, or hf://OWNER/NAME with an optional "
    "@REVISION, or @* for its steps."
)

TASK = Option(
    ["--task"],
    metavar="FILE",
    help="The task that the model was trained on; or MODULE:FUNCTION, from a run's axes to its task.",
)
LOADER = Option(
    ["--loader"], metavar="MODULE:FUNCTION", help="Your own function from a file's path to a model."
)
CONFIG = Option(
    ["--config"],
    type=Path,
    metavar="FILE",
    help="The architecture: JSON, YAML, TOML, a pickle, or inline JSON.",
)
TRUST = Option(
    ["--trust"],
    is_flag=True,
    help="Open pickles that run code. Only for files whose author you trust.",
)
DEVICE = Option(["--device"], metavar="cpu|cuda[:N]|mps", help="Where models compute.")
SCHEDULER = Option(
    ["--scheduler"], metavar="ADDRESS", help="Compute on the workers of this Dask scheduler."
)
OUT = Option(["--out"], type=Path, metavar="DIR", help="Write the tables and figures here.")
OVERWRITE = Option(
    ["--overwrite"],
    is_flag=True,
    help="Replace other results, and files that are yours or were changed.",
)
JSON = Option(
    ["--json", "as_json"], is_flag=True, help="Print a list of flat records instead of a table."
)
