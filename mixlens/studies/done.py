"""What a study's folder already holds, so that the same study again has nothing to do.

As for `make`, a file counts as unchanged while its size and its time are.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import xarray as xr

from mixlens.errors import MixlensError
from mixlens.files import read_table, write_json
from mixlens.interp.cache import digest_with_code
from mixlens.interp.tables import troubles
from mixlens.studies.plan import Study
from mixlens.tasks.storage import is_built_in
from mixlens.written import RECORDS

WHOLE = "the whole study"
"""Stands for what is made of all results: the comparison, the findings and the report."""
_FILE = Path(RECORDS, "done.json")
_WATCHED = "runs/*/[!.]*", "runs/*/cache/*", "results/*", "figures/*", "report.html"


def up_to_date(study: Study, out: Path) -> set[str]:
    """The analyses, and perhaps `WHOLE`, that would come out as they are stored."""
    try:
        recorded = read_table(out / _FILE)
    except MixlensError:
        return set()
    return {name for name, key in _keys(study, out).items() if recorded.get(name) == key}


def record_done(study: Study, out: Path, results: Mapping[str, xr.Dataset]) -> None:
    """Unless a checkpoint has failed, which the next attempt must try again."""
    if not any(troubles(r.drop_vars("warnings", errors="ignore")) for r in results.values()):
        with suppress(MixlensError):  # without the record, the next attempt only takes longer
            write_json(out / _FILE, _keys(study, out))


def _keys(study: Study, out: Path) -> dict[str, str]:
    """A digest of all that each depends on. What runs a user's code has none."""
    if not all(is_built_in(run.task) for run in study.runs):
        return {}
    files = sorted(file for pattern in _WATCHED for file in out.glob(pattern) if file.is_file())
    stats = {file.relative_to(out).as_posix(): file.stat() for file in files}
    state = digest_with_code(
        [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()],
        [(run.point, run.recipe) for run in study.runs],
    )
    asked = {name: (a.options, a.only) for name, a in study.analyses.items() if a.is_cacheable}
    keys = {}
    for name in asked:
        others = [other for other in study.analyses[name].entry.others if other in study.analyses]
        if all(other in asked for other in others):
            keys[name] = digest_with_code(state, [asked[each] for each in (name, *others)])
    if len(keys) == len(study.analyses):
        keys[WHOLE] = digest_with_code(state, study.to_toml())
    return keys
