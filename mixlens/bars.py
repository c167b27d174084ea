"""Progress bars that draw in a terminal, and in a notebook without needing widgets."""

import contextlib
import html
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

_SECONDS = 0.3


def in_notebook() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")


class _NotebookBars(Progress):
    """Redraws one output of the cell."""

    def __init__(self) -> None:
        super().__init__(console=Console(quiet=True, force_jupyter=False), disable=True)
        self._handle: Any = None
        self._drawn = 0.0

    def start(self) -> None:
        display = sys.modules["IPython.display"].display
        self._handle = display({"text/plain": ""}, raw=True, display_id=True)

    def stop(self) -> None:
        self._drawn = 0.0
        self.refresh()

    def update(self, *arguments: Any, **options: Any) -> None:
        super().update(*arguments, **options)
        self.refresh()

    def advance(self, task_id: Any, advance: float = 1) -> None:
        self.update(task_id, advance=advance)

    def refresh(self) -> None:
        if self._handle is None or time.monotonic() - self._drawn < _SECONDS:
            return
        self._drawn, lines, rows = time.monotonic(), [], []
        for task in self.tasks:
            lines.append(f"{task.description} {task.completed:.0f}/{task.total or 0:.0f}")
            bar = f'<progress value="{task.completed}" max="{task.total or 1}"></progress>'
            rows.append(f"<div>{bar} {html.escape(lines[-1])}</div>")
        self._handle.update({"text/plain": "\n".join(lines), "text/html": "".join(rows)}, raw=True)


def bars(*, show: bool = True) -> Progress:
    """On stderr, and silent where that is a log."""
    if show and in_notebook():
        return _NotebookBars()
    description = TextColumn("{task.description}", markup=False)
    columns = description, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    console = Console(stderr=True, force_jupyter=False)
    return Progress(
        *columns, console=console, disable=not (show and console.is_terminal), transient=True
    )


@contextlib.contextmanager
def bar(name: str, total: int, *, show: bool = True) -> Iterator[Callable[..., None]]:
    """One bar. Call the result with the amount done, or with nothing to add one."""
    with bars(show=show) as display:
        task = display.add_task(name, total=total)
        yield lambda done=None: display.update(task, completed=done, advance=int(done is None))
