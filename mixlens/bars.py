"""Progress on stderr: bars in a terminal or a notebook, and a line now and then in a log.

Wrap a loop in `track`, and any other long work in `bar`. Both cost next to nothing and show nothing
while the work is short, so they can be used anywhere, also inside each other.
"""

import html
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")

FIRST_BAR, FIRST_LINE, BETWEEN_LINES = 2.0, 10.0, 20.0
"""Seconds. Work that is done before its first bar or line shows none."""
_REDRAW_SECONDS = 0.3


@dataclass(eq=False)
class Bar:
    """Some work in progress. `total` is None if it has no steps to count."""

    name: str
    total: int | None = None
    done: int = 0
    start: float = field(default_factory=time.monotonic)

    def advance(self, steps: int = 1) -> None:
        self.done += steps

    def move_to(self, done: int) -> None:
        self.done = done

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.start

    @property
    def clock(self) -> str:
        minutes, seconds = divmod(round(self.seconds), 60)
        return f"{minutes}:{seconds:02}"

    def __str__(self) -> str:
        return self.name if self.total is None else f"{self.name} {self.done}/{self.total}"


_open: list[Bar] = []
"""The bars of all threads, from the oldest to the newest."""
_lock = threading.Lock()
_is_quiet = ContextVar("quiet", default=False)


def track(items: Iterable[T], name: str, total: int | None = None) -> Iterator[T]:
    """The items, with a bar that counts them: `for chunk in track(chunks, "ablating"): ...`.

    Give `total` if they have no length.
    """
    with bar(name, len(items) if isinstance(items, Sized) else total) as progress:
        for item in items:
            yield item
            progress.advance()


@contextmanager
def bar(name: str, total: int | None = None) -> Iterator[Bar]:
    """A bar for this block: `with bar("loading the model"): ...`. With a `total`, `advance` it."""
    own = Bar(name, total)
    if _is_quiet.get():
        yield own
        return
    with _lock:
        is_first = not _open
        _open.append(own)
    with _in_thread(_display()) if is_first else nullcontext():
        try:
            yield own
        finally:
            with _lock:
                _open.remove(own)


@contextmanager
def quiet() -> Iterator[None]:
    """The bars that are opened within this block aren't shown."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


@contextmanager
def every(seconds: float, action: Callable[[], None]) -> Iterator[None]:
    """Within this block a thread calls `action` at intervals."""

    def repeat(stopped: threading.Event) -> None:
        while not stopped.wait(seconds):
            action()

    with _in_thread(repeat):
        yield


@contextmanager
def _in_thread(function: Callable[[threading.Event], None]) -> Iterator[None]:
    """Run a function beside this block. The event tells it that the block has ended."""
    stopped = threading.Event()
    thread = threading.Thread(target=function, args=[stopped], daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


def _display() -> Callable[[threading.Event], None]:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if hasattr(shell, "kernel"):
        return _draw_in_notebook
    return _draw_in_terminal if sys.stderr and sys.stderr.isatty() else _write_lines


def _lasting() -> list[Bar]:
    """Without the bars of short inner loops, which would only flicker."""
    with _lock:
        return [each for each in _open if each.seconds >= FIRST_BAR / 2]


def _draw_in_terminal(stopped: threading.Event) -> None:
    if stopped.wait(FIRST_BAR):
        return
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    def table() -> Table:
        rows = Table.grid(padding=(0, 1))
        for each in _lasting():
            rows.add_row(ProgressBar(each.total, each.done, width=30), each.clock, Text(str(each)))
        return rows

    console = Console(stderr=True)
    with Live(get_renderable=table, console=console, transient=True, redirect_stdout=False):
        stopped.wait()


def _draw_in_notebook(stopped: threading.Event) -> None:
    """rich would need ipywidgets here."""
    if stopped.wait(FIRST_BAR):
        return
    output = sys.modules["IPython.display"].display({"text/plain": ""}, raw=True, display_id=True)
    while not stopped.wait(_REDRAW_SECONDS):
        bars, rows = _lasting(), []
        for each in bars:
            amount = f' value="{each.done}" max="{each.total}"' if each.total else ""
            rows.append(f"<div><progress{amount}></progress> {html.escape(str(each))}</div>")
        text = "\n".join(map(str, bars))
        output.update({"text/plain": text, "text/html": "".join(rows)}, raw=True)
    output.update({"text/plain": ""}, raw=True)


def _write_lines(stopped: threading.Event) -> None:
    wait = FIRST_LINE
    while not stopped.wait(wait):
        wait = BETWEEN_LINES
        if bars := _lasting():
            line = _line(f"[{bars[0].clock}]", list(map(str, bars)))
            with suppress(OSError):  # a closed log mustn't disturb the work
                print(line, file=sys.stderr, flush=True)


def _line(clock: str, states: list[str]) -> str:
    """As many whole states as fit 100 columns. The first two are cut rather than left out."""
    line = f"{clock} {'; '.join(states)}"
    for shown in reversed(range(2, len(states))):
        if len(line) > 100:
            line = f"{clock} {'; '.join(states[:shown])}; and {len(states) - shown} more"
    return textwrap.shorten(line, 100, placeholder=" ...")
