"""Checks that rows of probabilities sum to 1."""

from __future__ import annotations

import numpy as np

from natloss._kernels.protocol import SUM_TOLERANCE, Array
from natloss._reporting.display import counted, listed
from natloss.scoring._reading.table import RowBatch, Table

# Smaller misses are those of float32, or of six decimals.
_NOTICEABLE = 1e-5


class SumCheck:
    """Refuses rows that are far from summing to 1, and counts those that miss by rounding."""

    def __init__(self, table: Table, columns: list[int], fix: str) -> None:
        self._table, self._columns, self._fix = table, columns, fix
        self._rescaled, self._worst = 0, 0.0

    def sums(self, batch: RowBatch, shares: Array) -> Array:
        """Each row's sum. Refuses the first that is far from 1."""
        sums: Array = shares.sum(axis=1)
        misses = np.abs(sums - 1)
        if (worst := misses.max()) > SUM_TOLERANCE:
            row = np.argmax(misses > SUM_TOLERANCE)
            names = list(map(self._table.name_of, self._columns))
            what = "columns" if len(names) > 1 else "numbers in"
            problem = f"the {what} {listed(names)} sum to {sums[row]:.6g}, not 1. {self._fix}"
            raise self._table.refuse(problem, batch.places[row])
        if worst > _NOTICEABLE:
            self._rescaled += int(np.count_nonzero(misses > _NOTICEABLE))
            self._worst = max(self._worst, worst)
        return sums

    @property
    def notices(self) -> list[str]:
        rescaled = counted(self._rescaled, "row")
        notice = (
            f"{self._table.source}: rescaled {rescaled} that missed a sum of 1 by up to "
            f"{self._worst:.2g}."
        )
        return [notice] if self._rescaled else []
