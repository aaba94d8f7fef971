"""Reads the weight and the cluster of each row."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from natloss._kernels.protocol import Array
from natloss.scoring._reading import cells
from natloss.scoring._reading.table import Batch, Table

_HEAVIEST = 1e100  # so that no sum can overflow


class Place(NamedTuple):
    table: Table
    column: int

    @property
    def name(self) -> str:
        return self.table.name_of(self.column)


def weights(place: Place, batch: Batch) -> Array:
    found = cells.numbers(place.table, batch, [place.column])[:, 0]
    if (is_bad := (found < 0) | (found > _HEAVIEST)).any():
        row = is_bad.argmax()
        problem = f"the weight {found[row]:.6g} is not from 0 to {_HEAVIEST:g}. Correct it."
        raise place.table.refuse(problem, batch.places[row], place.column)
    return np.array(found)


def clusters(place: Place, batch: Batch) -> Array:
    """As hashes of 64 bits, which unlike names take little room."""
    return cells.texts(place.table, batch, place.column, "cluster").hash().to_numpy()
