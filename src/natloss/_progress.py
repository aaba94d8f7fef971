"""A progress bar on standard error."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

#: Takes the amount done so far, and a remark to show beside it.
Report = Callable[[float, str], None]


@contextmanager
def progress_bar(title: str, total: float, *, shown: bool) -> Iterator[Report]:
    if not shown:
        yield lambda done, remark: None
        return
    from rich import console, progress  # noqa: PLC0415 - slow to import

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=20),
        progress.TextColumn("{task.fields[remark]}", markup=False),
        progress.TimeElapsedColumn(),
        console=console.Console(stderr=True),
        redirect_stdout=False,
    ) as display:
        task = display.add_task(title, total=total, remark="")
        yield lambda done, remark: display.update(task, completed=done, remark=remark)
        display.update(task, completed=total)
