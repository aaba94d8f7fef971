"""A script that reads Parquet from standard input. Its argument is the cells in a batch.

It writes pickles: the number of rows, the batches, then None. A text in place of any is an error.
"""

from __future__ import annotations

import os
import pickle
import stat
import sys

import polars as pl


def _send(message: object) -> None:
    pickle.dump(message, sys.stdout.buffer)
    sys.stdout.buffer.flush()


def _send_batches(cells: int) -> None:
    if is_file := stat.S_ISREG(os.fstat(0).st_mode):
        os.lseek(0, 0, os.SEEK_SET)  # Polars would start from where the parent stopped
    scan = pl.scan_parquet(sys.stdin.buffer if is_file else sys.stdin.buffer.read())
    _send(scan.select(pl.len()).collect().item())
    # By bytes, since one column may hold a long list.
    cells_in_row = max(int(scan.head(1).collect().estimated_size()) // 8, 8)
    for frame in scan.collect_batches(chunk_size=max(cells // cells_in_row, 16)):
        _send(frame)


if __name__ == "__main__":
    try:
        _send_batches(int(sys.argv[1]))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        _send(str(error))
    else:
        _send(None)
