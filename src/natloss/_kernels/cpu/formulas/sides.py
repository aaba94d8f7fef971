"""The rows of each side of a batch, in the form that its kernel was compiled for."""

from __future__ import annotations

from natloss._kernels.cpu.batch import Batch
from natloss._kernels.cpu.formulas.rows import Rows
from natloss._kernels.cpu.formulas.scored import LogitRows, MassRows, ScoredRows, WeighingLogitRows
from natloss._kernels.cpu.formulas.targets import GivenRows, LabelRows
from natloss._kernels.cpu.tiles.base import Tile


def rows_of_p(batch: Batch, tile: Tile) -> Rows:
    if batch.variant.p == "values":
        return GivenRows(batch, tile)
    if batch.variant.p in ("labels", "smoothed"):
        return LabelRows(batch, tile)
    if batch.variant.p == "logits":
        return LogitRows(tile, batch.p)
    return MassRows(tile, batch.p, batch.arguments.p_tolerance)


def rows_of_q(batch: Batch, tile: Tile, *, weighs: bool = False) -> ScoredRows:
    """`weighs` says that the first sweep needs `Entry.mass` too."""
    if batch.variant.q == "logits":
        return (WeighingLogitRows if weighs else LogitRows)(tile, batch.q)
    return MassRows(tile, batch.q, batch.arguments.q_tolerance)


def sweep(batch: Batch, tile: Tile, *distributions: Rows) -> None:
    tile.sweep()
    for rows in distributions:
        rows.check(batch)
