"""A script that reads Parquet on request. Requests and answers are pickles.

A request has a file's path or content. With "head" and a number of cells, it gets the count of rows
and a first batch. With "rest" and that batch's rows, it gets the other batches. The answers end
with None, or with the text of an error.
"""

from __future__ import annotations

import pickle
import sys

import polars as pl


def _send(message: object) -> None:
    pickle.dump(message, sys.stdout.buffer)
    sys.stdout.buffer.flush()


def _answer(file: str | bytes, part: str, size: int) -> None:
    scan = pl.scan_parquet(file, glob=False, hive_partitioning=False)
    if part == "head":
        _send(scan.select(pl.len()).collect().item())
        # By bytes, since one column may hold a long list.
        cells_in_row = max(int(scan.head(1).collect().estimated_size()) // 8, 8)
        _send(scan.head(max(size // cells_in_row, 16)).collect())
    else:
        for frame in scan.slice(size).collect_batches(chunk_size=size):
            _send(frame)


if __name__ == "__main__":
    while True:  # until the parent ends it, or closes the pipe
        try:
            _answer(*pickle.load(sys.stdin.buffer))
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
            _send(str(error))
        else:
            _send(None)
