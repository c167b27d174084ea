"""Writing into a folder that may also hold the user's own files, and earlier results.

Files are written in groups, such as all those of one analysis. `.written/GROUP.json` has their
digests, and a file is replaced or removed only while it still has that digest.
"""

import hashlib
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath

from mixlens.errors import MixlensError
from mixlens.files import read_bytes, read_table, write_bytes, write_json

RECORDS = ".written"
EARLIER = "earlier"
SAVED_BY_USER = "saved_by_user"
"""The attribute that tells a file of `save_result` from one of a study or a command."""
# What shows that mixlens wrote a group that has no record, by the suffix of the group's first file.
_SIGNS = {
    ".nc": b"mixlens",
    ".html": b"mixlens</title>",
    ".toml": b"format_version",
    ".csv": b"claim,where,measured,verdict",
}


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


@dataclass
class OutputFolder:
    """A folder to write into. Files are named by their path inside it.

    Attributes:
        overwrite: replace whatever is in the way, and keep no copy.
        earlier: the folder of the copies that `keep` made, if it made any.
    """

    path: Path
    overwrite: bool = False
    earlier: Path | None = None

    def __post_init__(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise MixlensError(f"{self.path} is a file: give a folder")

    def recorded(self, group: str) -> dict[str, list[str]] | None:
        """Each file of the group, with its digest. One that was being replaced has two."""
        try:
            record = read_table(self._record_file(group))
        except MixlensError:
            return None
        # The folder may be someone else's, so its record must not reach outside it.
        return {
            name: digests
            for name, digests in record.items()
            if not PurePath(name).anchor and ".." not in PurePath(name).parts
        }

    def in_the_way(self, group: str, names: Iterable[str]) -> list[str]:
        """Those of the files that exist, and that mixlens didn't write as they are now.

        An earlier release kept no record, so nothing tells whether its files were changed. `write`
        keeps a copy of each, so none is in the way.
        """
        names, record = list(names), self.recorded(group)
        if self.overwrite or (record is None and self._is_of_earlier_release(names[0])):
            return []
        present = [name for name in names if self._has_content(name)]
        return [name for name in present if not self._is_unchanged(name, record or {})]

    def require_room(self, group: str, names: Iterable[str]) -> None:
        """Refuse to go on if one of these files is in the way."""
        if blocking := self.in_the_way(group, names):
            name = blocking[0]
            changed = name in (self.recorded(group) or {})
            cause = "has changed since mixlens wrote it" if changed else "wasn't written by mixlens"
            raise MixlensError(
                f"{self.path / name} {cause}: move it away, or add --overwrite to replace it"
            )

    def write(self, group: str, files: Mapping[str, bytes], *, keep_earlier: bool = False) -> None:
        """Make these the group's files, and remove its others unless they were changed.

        Args:
            files: the content of each. The first is the group's main file.
            keep_earlier: first copy what is replaced or removed into `earlier`.
        """
        self.require_room(group, files)
        record = self.recorded(group) or {}
        stale = [name for name in record if name not in files and self._is_unchanged(name, record)]
        replaced = {
            name: _digest(read_bytes(self.path / name))
            for name in [*files, *stale]
            if self._has_content(name)
        }
        digests = {name: [_digest(data)] for name, data in files.items()}
        differs = any([digest] != digests.get(name) for name, digest in replaced.items())
        if differs and (keep_earlier or not record) and not self.overwrite:
            for name in replaced:
                self.keep(name)
        # Both versions count as ours until all are written, so a kill leaves none in the way.
        both = {name: [digest, *digests.get(name, [])] for name, digest in replaced.items()}
        write_json(self._record_file(group), digests | both)
        for name in stale:
            (self.path / name).unlink()
        # The main file goes last: until then, what it holds is still known to the next attempt.
        for name in reversed(list(files)):
            if [replaced.get(name)] != digests[name]:
                write_bytes(self.path / name, files[name])
        write_json(self._record_file(group), digests)

    def keep(self, name: str) -> None:
        """Copy a file to the same place in `earlier/N`, a new folder."""
        if self.earlier is None:
            numbered = (self.path / EARLIER / str(number) for number in itertools.count(1))
            self.earlier = next(folder for folder in numbered if not folder.exists())
        write_bytes(self.earlier / name, read_bytes(self.path / name))

    def _record_file(self, group: str) -> Path:
        return self.path / RECORDS / f"{group}.json"

    def _has_content(self, name: str) -> bool:
        return (self.path / name).is_file() and (self.path / name).stat().st_size > 0

    def _is_of_earlier_release(self, name: str) -> bool:
        """Whether a release that kept no records wrote this file, and not the user."""
        file = self.path / name
        if not file.is_file() or _SIGNS[file.suffix] not in (content := read_bytes(file)):
            return False
        if file.suffix == ".toml":
            # Such a release left a study with runs. This one records its manifest before it trains.
            has_runs = (self.path / "study.toml").is_file() and any(
                self.path.glob("runs/*/run.json")
            )
            return has_runs and self.recorded("sweep") is None
        return SAVED_BY_USER.encode() not in content

    def _is_unchanged(self, name: str, record: Mapping[str, list[str]]) -> bool:
        file = self.path / name
        return file.is_file() and _digest(read_bytes(file)) in record.get(name, [])
