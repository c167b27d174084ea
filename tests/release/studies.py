"""Built-in studies, shrunk to seconds.

`python tests/release/studies.py DIR` runs them with the mixlens that it imports, and stores each
folder as `DIR/NAME.zip`, without its figures, report, caches and tables of numbers.
"""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

STEPS = {"markov-full": 40, "coins": 40, "dyck": 300}
SHARED = [
    "train.batch_size=8",
    "train.first_checkpoint=10",
    "train.checkpoints_per_decade=1",
    "model.n_layers=1",
    "model.d_model=8",
    "model.n_heads=2",
    "model.d_mlp=8",
    "sweep.seed=[0, 1]",
]


def few_sequences(*analyses):
    return [f"analyses.{name}.n_sequences=24" for name in analyses]


STUDIES = {
    "markov-full": [
        "task.length=20",
        "task.n_states=3",
        "model.n_layers=2",
        "sweep.n_chains=[2, 64]",
        *few_sequences("decomposition", "control", "context", "context_phases", "residuals"),
        *few_sequences("probes", "patterns", "attribution"),
    ],
    "coins": [
        "task.max_flips=12",
        "model.n_ctx=17",
        "analyses.response.length=[8, 16]",
        "analyses.span.length=[8, 16]",
        "analyses.markov_test.length=12",
        *few_sequences("span", "markov_test"),
    ],
    "dyck": [
        "task.max_brackets=12",
        "model.n_ctx=16",
        "model.n_layers=2",
        "model.d_model=12",
        "train.batch_size=32",
        "train.first_checkpoint=100",
        "analyses.grammar.threshold=0.3",
        *few_sequences("grammar", "specialization", "behaviour"),
    ],
}


def command(name, out):
    """The arguments after `mixlens`."""
    assignments = [f"train.steps={STEPS[name]}", *SHARED, *STUDIES[name]]
    settings = [word for assignment in assignments for word in ("--set", assignment)]
    return ["study", name, "--out", str(out), "--jobs", "1", *settings]


def is_stored(path):
    if any(part.startswith(".") or part in ("figures", "cache") for part in path.parts):
        return False
    return path.name == "findings.csv" or path.suffix not in (".html", ".csv")


if __name__ == "__main__":
    for name in STUDIES:
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder, name)
            subprocess.run([sys.executable, "-m", "mixlens", *command(name, out)], check=True)
            target = Path(sys.argv[1], f"{name}.zip")
            with zipfile.ZipFile(target, "x", zipfile.ZIP_DEFLATED) as archive:
                for path in sorted(out.rglob("*")):
                    if path.is_file() and is_stored(path.relative_to(out)):
                        archive.write(path, path.relative_to(out))
