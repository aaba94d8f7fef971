"""Prints text as it is: nothing in it is read as markup."""

from __future__ import annotations

from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from natloss._reporting.display import Section


class Terminal:
    """Standard output, with styles and wrapping if it is a terminal."""

    def __init__(self) -> None:
        self._console = Console(markup=False, emoji=False, highlight=False)
        if not self._console.is_terminal:  # a file or a pipe has no edge to wrap at
            self._console.width = 1000

    def say(self, text: str = "", style: str = "") -> None:
        self._console.print(Text(text, style))

    def sections(self, sections: Sequence[Section]) -> None:
        for section in sections:
            self.say(f"\n{section.title}" + f" ({section.remark})" * bool(section.remark), "bold")
            self.table(section.heading, section.rows, section.words)

    def notes(self, notices: Sequence[str]) -> None:
        if notices:
            self.say("".join(f"\nNote: {notice}" for notice in notices), "yellow")

    def table(
        self,
        heading: Sequence[str] | None,
        rows: Sequence[Sequence[str]],
        left: Sequence[int] = (0,),
    ) -> None:
        """Print a table. Its columns are set to the right, but for those in `left`."""
        table = Table(
            box=None, show_header=heading is not None, header_style="dim", padding=(0, 0, 0, 2)
        )
        for column, name in enumerate(heading or [""] * len(rows[0])):
            table.add_column(name, justify="left" if column in left else "right", overflow="fold")
        for row in rows:
            table.add_row(*map(Text, row))
        self._console.print(table)
