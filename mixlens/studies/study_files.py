"""The files from which a study's folder opens and continues, wherever it is moved."""

import json

from mixlens.errors import MixlensError
from mixlens.models.config import lens_fields
from mixlens.models.loading.checkpoint import REAL_INPUT_VERSION, write_tensors
from mixlens.models.runs.sweep import MANIFEST, manifest_text
from mixlens.models.training.given import Given
from mixlens.studies.continuing import stored_document
from mixlens.studies.document import STUDY_FILE
from mixlens.studies.plan import Study, plan_document
from mixlens.tasks.output import is_real
from mixlens.written import OutputFolder


def require_study_files(study: Study, out: OutputFolder) -> None:
    """Refuse to replace the user's own. Their `study.toml` can stay if it is this very study."""
    out.require_room("sweep", [MANIFEST])
    if out.in_the_way("study", [STUDY_FILE]) and not _is_stored(study, out):
        out.require_room("study", [STUDY_FILE])


def write_study_files(study: Study, out: OutputFolder) -> None:
    """The study, its manifest, and a copy of the weights that `train.init` names."""
    starts = {run.init.digest: (run, run.init) for run in study.runs if run.init}
    for run, init in starts.values():
        write_tensors(
            out.path / _init_file(init),
            init.weights,
            config=json.dumps(lens_fields(run.model, run.task)),
            format_version=REAL_INPUT_VERSION if is_real(run.task) else 1,
        )
    if not out.in_the_way("study", [STUDY_FILE]):
        out.write("study", {STUDY_FILE: study.to_toml(_init_file).encode()})
    runs = [(run.point, run.folder(out.path)) for run in study.runs]
    out.write("sweep", {MANIFEST: manifest_text(out.path, runs).encode()})


def _init_file(init: Given) -> str:
    return f"init/{init.digest}.safetensors"


def _is_stored(study: Study, out: OutputFolder) -> bool:
    try:
        stored = plan_document(stored_document(out.path, study.document))
    except MixlensError:
        return False
    return stored.to_toml(_init_file) == study.to_toml(_init_file)
