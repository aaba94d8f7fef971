"""Reads the weight and the cluster of each row."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from natloss._kernels.protocol import Array
from natloss.scoring._reading import cells
from natloss.scoring._reading.table import RowBatch, Table

_HEAVIEST = 1e100  # so that no sum can overflow


class TableColumn(NamedTuple):
    """Where the weights or the clusters are."""

    table: Table
    column: int

    @property
    def name(self) -> str:
        return self.table.name_of(self.column)

    def weights(self, batch: RowBatch) -> Array:
        found = cells.numbers(self.table, batch, [self.column])[:, 0]
        if (is_bad := (found < 0) | (found > _HEAVIEST)).any():
            row = is_bad.argmax()
            problem = f"the weight {found[row]:.6g} is not from 0 to {_HEAVIEST:g}. Correct it."
            raise self.table.refuse(problem, batch.places[row], self.column)
        return np.array(found)

    def clusters(self, batch: RowBatch) -> Array:
        """Each row's cluster as a hash of 64 bits, which takes less room than its name."""
        return cells.texts(self.table, batch, self.column, "cluster").hash().to_numpy()
