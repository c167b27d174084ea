"""Progress on stderr: bars in a terminal or a notebook, and a line now and then in a log.

rich counts the work and draws it in a terminal. It shows nothing in a log, and in a notebook it
needs ipywidgets, so those two are drawn here, from a thread.
"""

import html
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    Task,
    TextColumn,
    TimeElapsedColumn,
)

_REDRAW_SECONDS = 0.3
FIRST_LINE, BETWEEN_LINES = 10.0, 20.0
"""Seconds. Work that is done before the first line prints none."""


@contextmanager
def bar(name: str, total: int, *, show: bool = True) -> Iterator[Callable[..., None]]:
    """One bar. Call the result with the amount done, or with nothing to add one."""
    with bars(show=show) as progress:
        task = progress.add_task(name, total=total)
        yield lambda done=None: progress.update(task, completed=done, advance=int(done is None))


@contextmanager
def bars(*, show: bool = True) -> Iterator[Progress]:
    """A `rich.progress.Progress`, whose tasks are shown in the way that suits stderr."""
    description = TextColumn("{task.description}", markup=False)
    columns = description, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    console = Console(stderr=True, force_jupyter=False)
    progress = Progress(*columns, console=console, transient=True)
    if not show:
        yield progress
    elif in_notebook():
        with _drawing_in_notebook(progress):
            yield progress
    elif console.is_interactive:
        with progress:
            yield progress
    else:
        with _logging(lambda: [_state(task) for task in progress.tasks]):
            yield progress


@contextmanager
def working(what: str, *, show: bool = True) -> Iterator[None]:
    """For work that has no steps to count: say now and then that it goes on."""
    with _logging(lambda: [f"still {what}"]) if show and not in_notebook() else nullcontext():
        yield


def in_notebook() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")


@contextmanager
def every(seconds: float, action: Callable[[], None], first: float | None = None) -> Iterator[None]:
    """Within this block a thread calls `action` at intervals, the `first` of which may differ."""
    stopped = threading.Event()

    def repeat() -> None:
        wait = seconds if first is None else first
        while not stopped.wait(wait):
            action()
            wait = seconds

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


def _state(task: Task) -> str:
    return f"{task.description} {task.completed:.0f}/{task.total}"


@contextmanager
def _drawing_in_notebook(progress: Progress) -> Iterator[None]:
    output = sys.modules["IPython.display"].display({"text/plain": ""}, raw=True, display_id=True)

    def draw() -> None:
        tasks = progress.tasks
        rows = [
            f'<div><progress value="{task.completed}" max="{task.total or 1}"></progress> '
            f"{html.escape(_state(task))}</div>"
            for task in tasks
        ]
        text = "\n".join(map(_state, tasks))
        output.update({"text/plain": text, "text/html": "".join(rows)}, raw=True)

    with every(_REDRAW_SECONDS, draw):
        yield
    draw()


@contextmanager
def _logging(states: Callable[[], list[str]]) -> Iterator[None]:
    start = time.monotonic()

    def log() -> None:
        minutes, seconds = divmod(round(time.monotonic() - start), 60)
        with suppress(OSError):  # a closed log mustn't disturb the work
            print(_line(f"[{minutes}:{seconds:02}]", states()), file=sys.stderr, flush=True)

    with every(BETWEEN_LINES, log, first=FIRST_LINE):
        yield


def _line(clock: str, states: list[str]) -> str:
    """As many whole states as fit 100 columns. The first two are cut rather than left out."""
    line = f"{clock} {'; '.join(states)}"
    for shown in reversed(range(2, len(states))):
        if len(line) > 100:
            line = f"{clock} {'; '.join(states[:shown])}; and {len(states) - shown} more"
    return textwrap.shorten(line, 100, placeholder=" …")
