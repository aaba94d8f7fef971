"""A progress bar on standard error."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

#: Takes the share done so far, if that is known, and a remark to show beside it.
Show = Callable[[float | None, str], None]


@contextmanager
def progress_bar(title: str, *, shown: bool, transient: bool = False) -> Iterator[Show]:
    """Show a bar for the length of a block, and yield the function that updates it."""
    if not shown:
        yield lambda share, remark: None
        return
    from rich import console, progress  # noqa: PLC0415 - slow to import

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=20),
        progress.TextColumn("{task.fields[remark]}", markup=False),
        progress.TimeElapsedColumn(),
        console=console.Console(stderr=True),
        redirect_stdout=False,
        transient=transient,
    ) as display:
        task = display.add_task(title, total=None, remark="")

        def show(share: float | None, remark: str) -> None:
            # Rich stops its clock at the total, which a file reaches before its last rows are done.
            total = None if share is None else 1.001
            display.update(task, total=total, completed=share, remark=remark)

        yield show
        display.update(task, total=1, completed=1)
