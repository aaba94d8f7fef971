"""An Excel workbook's first sheet, as tab-separated text with a line for each row."""

from __future__ import annotations

import csv
import io
import warnings
import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

from natloss._reporting.display import counted, quoted
from natloss._reporting.refusal import Refusal
from natloss._reporting.text import damaged

MOST_UNPACKED = 2**30
_BLOCK = 2**20


def blocks(source: str, file: IO[bytes], notices: list[str]) -> Iterator[bytes]:
    """The first visible sheet that holds anything, as blocks of tab-separated text."""
    try:
        _check_archive(source, file)
        import openpyxl  # noqa: PLC0415 - slow to import

        with warnings.catch_warnings(action="ignore"):  # about styles and extensions
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        sheets = filled_sheets(book)
        if len(sheets) > 1:
            notices.append(f"{source}: read {quoted(sheets[0].title)}, the first of its sheets.")
        for sheet in sheets[:1]:
            blank: set[int] = set()
            yield from _as_text(sheet, blank)
            if blank:  # a formula whose result was never saved looks empty too
                with warnings.catch_warnings(action="ignore"):
                    formulas = openpyxl.load_workbook(file, read_only=True)[sheet.title]
                notices += _unsaved_formulas(source, formulas, blank)
    except Refusal:
        raise
    except Exception as error:  # noqa: BLE001 - openpyxl passes on any error that bad XML causes
        raise damaged(source, "workbook", error) from None


def filled_sheets(book: Any) -> list[Any]:
    """The visible sheets that hold anything, of a workbook that was opened as read-only."""
    return [s for s in book.worksheets if s.sheet_state == "visible" and _has_cells(s)]


def _check_archive(source: str, file: IO[bytes]) -> None:
    members = zipfile.ZipFile(file).infolist()
    if not any(member.filename.startswith("xl/") for member in members):
        raise Refusal(
            f"{source} is a zip archive, but no .xlsx workbook. Unpack it, or save as CSV."
        )
    if sum(member.file_size for member in members) > MOST_UNPACKED:
        raise Refusal(
            f"{source} unpacks to more than the limit of {MOST_UNPACKED >> 30} GiB. Save it as CSV."
        )


def _has_cells(sheet: Any) -> bool:
    sheet.reset_dimensions()  # some writers state them wrongly
    return any(cell is not None for row in sheet.values for cell in row)


def _unsaved_formulas(source: str, sheet: Any, blank: set[int]) -> list[str]:
    sheet.reset_dimensions()
    rows = enumerate(islice(sheet.values, max(blank)), 1)
    found = [number for number, row in rows if number in blank and any(row)]
    advice = "If they should have results, open the workbook in a spreadsheet program and save it."
    skipped = f"{source}: skipped {counted(len(found), 'row')} of formulas without results"
    return [f"{skipped}, from row {found[0]}. {advice}"] if found else []


def _as_text(sheet: Any, blank: set[int]) -> Iterator[bytes]:
    """A sheet as blocks of text. Adds to `blank` the number of each row of empty cells."""
    text, width = io.StringIO(), 0
    writer = csv.writer(text, delimiter="\t", lineterminator="\n")
    for number, row in enumerate(sheet.values, 1):
        cells = ["" if cell is None else " ".join(str(cell).split()) for cell in row]
        if cells and not any(cells):
            blank.add(number)
        width = max(width, len(cells))
        writer.writerow(cells + [""] * (width - len(cells)) if any(cells) else [])
        if text.tell() > _BLOCK:
            yield text.getvalue().encode()
            text.seek(0)
            text.truncate()
    yield text.getvalue().encode()
