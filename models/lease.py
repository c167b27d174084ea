"""A lock on a folder that works across hosts, and that expires if its holder dies.

The holder writes a token into `.lock`, and touches the file every second. A study's workers read
the token to learn whether the study still runs.

`filelock.SoftFileLease` is similar, but waits out each dead lock by itself: after a host has died,
a stack of 128 runs would wait 43 minutes, where here it waits 20 seconds.
"""

import contextlib
import json
import os
import socket
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mixlens.bars import every
from mixlens.errors import MixlensError

LOCK = ".lock"
HEARTBEAT_SECONDS = 1.0
EXPIRY_SECONDS = 20.0
# A holder that was just told to stop needs a moment to let go.
_PATIENCE_SECONDS = 3.0
# The last heartbeat, in nanoseconds, of each holder whose lock this process has seen expire.
_last_beats: dict[tuple[int, str], int] = {}


@dataclass(frozen=True)
class Lease:
    """A lock that was taken. Any process can check whether it is still held."""

    path: Path
    token: str

    def is_held(self) -> bool:
        return _read(self.path) == self.token

    def require(self) -> None:
        if not self.is_held():
            raise MixlensError(
                f"the lock on {self.path.parent} was removed or taken over: "
                "check that no other process writes there, and run again"
            )


def _read(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return None


def _host() -> str:
    """Names the space in which process numbers mean the same: containers may share a host name."""
    space = _read(Path("/proc/sys/kernel/random/boot_id")) or ""
    with contextlib.suppress(OSError):
        space += os.readlink("/proc/self/ns/pid")
    return f"{socket.gethostname()} {space}"


def _holder(token: str) -> tuple[int, str]:
    try:
        record = json.loads(token)
        return int(record["pid"]), str(record["host"])
    except (ValueError, KeyError, TypeError):
        return 0, "?"


def _is_dead(token: str) -> bool:
    pid, host = _holder(token)
    if host != _host() or os.name != "posix":
        return False
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return (_read(Path(f"/proc/{pid}/stat")) or "").rpartition(")")[2].startswith(" Z")


def _has_expired(token: str, path: Path) -> bool:
    """A stack's locks fall silent together, so one wait for their holder serves them all."""
    last = _last_beats.get(_holder(token))
    return last is not None and abs(path.stat().st_mtime_ns - last) <= 2e9 * HEARTBEAT_SECONDS


def _wait_for_release(path: Path) -> None:
    """Return once the lock is gone, or remove it if it is stale. Clocks needn't agree for this."""
    with contextlib.suppress(FileNotFoundError):
        token, beat, start = _read(path), path.stat().st_mtime_ns, time.monotonic()
        while token is not None and _read(path) == token:
            waited, beating = time.monotonic() - start, path.stat().st_mtime_ns != beat
            if waited > EXPIRY_SECONDS and not beating:
                _last_beats[_holder(token)] = beat
            if _is_dead(token) or _has_expired(token, path):
                return path.unlink()
            if beating and waited > _PATIENCE_SECONDS:
                pid, host = _holder(token)
                raise MixlensError(
                    f"{path.parent} is in use by process {pid} on {host.partition(' ')[0]}: wait "
                    "for it, or choose another folder"
                )
            time.sleep(0.1)
        if token is None and path.exists():
            raise PermissionError(f"can't read {path}")


def _acquire(held: Lease) -> None:
    held.path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        try:
            file = held.path.open("x", encoding="utf-8")
        except FileExistsError:
            _wait_for_release(held.path)
            continue
        try:
            with file:
                file.write(held.token)
            return
        except OSError:
            held.path.unlink()
            raise


@contextlib.contextmanager
def lease(folder: Path) -> Iterator[Lease]:
    """Hold `folder`. Two may take over a stale lock at once, so call `require` before writing."""
    token = json.dumps({"pid": os.getpid(), "host": _host(), "id": uuid.uuid4().hex})
    held = Lease(folder.absolute() / LOCK, token)
    try:
        _acquire(held)
    except OSError as error:
        raise MixlensError(f"can't write in {folder}: {error.strerror or error}") from error

    def beat() -> None:
        with contextlib.suppress(OSError):
            if held.is_held():
                os.utime(held.path)

    try:
        with every(HEARTBEAT_SECONDS, beat):
            yield held
    finally:
        if held.is_held():
            held.path.unlink(missing_ok=True)
