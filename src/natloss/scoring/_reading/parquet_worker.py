"""A script that reads Parquet on request. Requests and answers are pickles, and a text is an error.

A file's path or content gets a number for the file, its count of rows, and the cells in a row.
That number, a first row and a count get those rows.
"""

from __future__ import annotations

import pickle
import sys
from typing import Any

import polars as pl


def _answer(request: Any, scans: list[pl.LazyFrame]) -> object:
    if isinstance(request, tuple):
        number, start, rows = request
        return scans[number].slice(start, rows).collect()
    scans.append(scan := pl.scan_parquet(request, glob=False, hive_partitioning=False))
    # By bytes, since one column may hold a long list.
    cells_in_row = max(int(scan.head(1).collect().estimated_size()) // 8, 8)
    return len(scans) - 1, scan.select(pl.len()).collect().item(), cells_in_row


if __name__ == "__main__":
    opened: list[pl.LazyFrame] = []
    while True:  # until the parent ends it, or closes the pipe
        try:
            answer = _answer(pickle.load(sys.stdin.buffer), opened)
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
            answer = str(error)
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()
