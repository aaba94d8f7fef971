"""One pass over each table. What is kept of a row is a few numbers, and its id."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from natloss._kernels.protocol import Array
from natloss._reporting.intervals import Losses
from natloss.scoring import _layout, _outcomes
from natloss.scoring._columns import Column, read_numbers
from natloss.scoring._forecasts import Forecasts
from natloss.scoring._layout import Layout
from natloss.scoring._matching import ById, ByPosition, Join, read_ids, require_unique
from natloss.scoring._measuring import Measured
from natloss.scoring._objections import Objections
from natloss.scoring._reading import cells
from natloss.scoring._reading.table import RowBatch, Table
from natloss.scoring._tally import Sample, Sampler, Tally

#: A callback that gets the table being read, and the number of its rows so far.
Watch = Callable[[Table, int], None]
#: Arrays with an entry for each row, by name. Ids go by their column.
RowArrays = dict[str | Column, Any]
# The batches that a second thread parses ahead, which keeps a core busy while the kernels load.
_PARSED_AHEAD = 12
_HEAVIEST = 1e100  # so that no sum can overflow
_FACTS = ("outcomes", "weight", "clusters")


class Rival(NamedTuple):
    """Another model's predictions, and their losses in the order of the first model's rows."""

    forecasts: Forecasts
    join: Join | None
    losses: Losses


class Scored(NamedTuple):
    """What the passes keep. Each array is in the order of the first model's rows."""

    tally: Tally
    sample: Sample
    losses: Losses
    weight: Array | None
    clusters: Array | None
    rivals: list[Rival]


class Passes:
    """Reads the tables of a `Layout` batch by batch, and measures each row."""

    def __init__(self, layout: Layout, clip: float | None, watch: Watch) -> None:
        self._layout, self._clip, self._watch = layout, clip, watch
        self._table, self._classes = layout.forecasts.table, layout.forecasts.classes

    def run(self, against: Sequence[Table]) -> Scored:
        """Score the predictions, and then those in each of the tables `against`."""
        joins = {table: _layout.join_of_rival(table, self._layout) for table in against}
        tally, sampler = Tally(len(self._classes)), Sampler(len(self._classes))
        kept = _concatenated(self._score(tally, sampler, list(joins.values())))
        if "id hashes" in kept and self._layout.id:
            require_unique(self._layout.id, kept["places"], kept.pop("id hashes"))
        rivals = [self._score_rival(table, join, kept) for table, join in joins.items()]
        losses, sample = Losses(kept["loss"], kept["margin"]), sampler.sample()
        return Scored(tally, sample, losses, kept.get("weight"), kept.get("clusters"), rivals)

    def _score(
        self, tally: Tally, sampler: Sampler, joins: list[Join | None]
    ) -> Iterator[RowArrays]:
        """Score the first model. Yields what to keep of a batch, for itself and for the `joins`."""
        layout, table, forecasts = self._layout, self._table, self._layout.forecasts
        homes = [each.table for each in (layout.truth, layout.weight, layout.cluster) if each]
        others = [self._load(home) for home in dict.fromkeys(homes) if home is not table]
        id_columns = {join.known for join in joins if join}
        is_joined = layout.truth_join or layout.id in id_columns
        objections = Objections(forecasts, layout.truth)
        for batch in self._batches(table, forecasts):
            scores, facts = forecasts.read(batch), self._read_facts(table, batch)
            for matcher, known in others:
                rows = matcher.rows_for(batch)
                facts |= {name: values[rows] for name, values in known.items()}
            outcomes = facts["outcomes"] if joins else facts.pop("outcomes")
            measured = Measured(
                outcomes, scores, objections.add(batch, scores, outcomes), self._clip
            )
            tally.add(measured, facts.get("weight"), partial(_name_of, batch, layout.id))
            sampler.add(measured, facts.get("weight"))
            if layout.id and layout.has_unique_ids and not is_joined:
                facts["id hashes"] = read_ids(batch, layout.id).hash().to_numpy()
            if joins or "id hashes" in facts:
                facts |= _places_and_ids(batch, id_columns)
            yield facts | {"loss": measured.loss, "margin": measured.margin}
        for matcher, _ in others:
            matcher.finish()
        objections.finish()
        layout.truth.sum_check.finish()

    def _score_rival(self, table: Table, join: Join | None, first: RowArrays) -> Rival:
        """Score another model on the rows and the outcomes that were kept of the `first`."""
        forecasts, own_truth = _layout.of_rival(table, self._layout, join)
        matcher, classes = _matcher(table, self._table, join, first), forecasts.classes
        losses = Losses(np.empty_like(first["loss"]), np.empty_like(first["margin"]))
        objections = Objections(forecasts, None)
        for batch in self._batches(table, forecasts):
            scores, rows = forecasts.read(batch), matcher.rows_for(batch)
            known = first["outcomes"][rows]
            outcomes = _outcomes.renumbered(table, known, self._classes.names, classes)
            if own_truth is not None:
                own_truth.require_equal(batch, classes, outcomes, self._table.source)
            measured = Measured(
                outcomes, scores, objections.add(batch, scores, outcomes), self._clip
            )
            losses.loss[rows], losses.margin[rows] = measured.loss, measured.margin
        matcher.finish()
        objections.finish()
        return Rival(forecasts, join, losses)

    def _load(self, table: Table) -> tuple[ById | ByPosition, RowArrays]:
        """Read a whole table that has no predictions, to look their rows up in."""
        join = self._layout.truth_join if table is self._layout.truth.table else None
        ids = [join.known] if join else []
        kept = _concatenated(
            _places_and_ids(batch, ids) | self._read_facts(table, batch)
            for batch in self._batches(table, None)
        )
        facts: RowArrays = {name: kept[name] for name in _FACTS if name in kept}
        return _matcher(self._table, table, join, kept), facts

    def _read_facts(self, table: Table, batch: RowBatch) -> RowArrays:
        """Read whichever of the truth, the weights and the clusters this table holds."""
        layout, facts = self._layout, RowArrays()
        if layout.truth.table is table:
            facts["outcomes"] = layout.truth.read(batch, self._classes)
        if layout.weight and layout.weight.table is table:
            facts["weight"] = _read_weights(batch, layout.weight)
        if layout.cluster and layout.cluster.table is table:
            # A hash takes less room than a name.
            facts["clusters"] = layout.cluster.read_texts(batch, "cluster").hash().to_numpy()
        return facts

    def _batches(self, table: Table, forecasts: Forecasts | None) -> Iterator[RowBatch]:
        """A table's batches, with the predictions and any soft truth parsed straight to numbers."""
        truth = self._layout.truth
        numbers = [] if forecasts is None or forecasts.is_list else [*forecasts.columns]
        numbers += truth.columns if truth.table is table and len(truth.columns) > 1 else []
        batches = table.batches({column.position for column in numbers})
        rows, parser = 0, ThreadPoolExecutor(1)
        try:
            coming = deque(parser.submit(next, batches, None) for _ in range(_PARSED_AHEAD))
            while (batch := coming.popleft().result()) is not None:
                self._watch(table, rows := rows + len(batch.places))
                coming.append(parser.submit(next, batches, None))
                yield batch
        finally:
            parser.shutdown(cancel_futures=True)


def _concatenated(batches: Iterable[RowArrays]) -> RowArrays:
    """Concatenate each array's batches, freeing them before the next array's."""
    parts = defaultdict(list)
    for arrays in batches:
        for name, values in arrays.items():
            parts[name].append(values)
    return {
        name: (pl.concat if isinstance(name, Column) else _outcomes.concatenate)(parts.pop(name))
        for name in list(parts)
    }


def _places_and_ids(batch: RowBatch, columns: Iterable[Column]) -> RowArrays:
    """What to keep of a batch for other tables' rows to be matched to its own."""
    return {"places": batch.places, **{column: read_ids(batch, column) for column in columns}}


def _matcher(table: Table, known: Table, join: Join | None, kept: RowArrays) -> ById | ByPosition:
    """What finds the rows of `table` among those that were `kept` of a `known` one."""
    if join is None:
        return ByPosition(table, known, kept["places"])
    return ById(join, kept[join.known], kept["places"])


def _read_weights(batch: RowBatch, column: Column) -> Array:
    """A batch's weights. Refuses one that is negative or huge."""
    weights = np.array(read_numbers(batch, [column])[:, 0])
    is_bad = (weights < 0) | (weights > _HEAVIEST)
    problem = f"the weight {weights[is_bad.argmax()]:.6g} is not from 0 to {_HEAVIEST:g}."
    column.refuse_any(batch, is_bad, f"{problem} Correct it.")
    return weights


def _name_of(batch: RowBatch, column: Column | None, row: int) -> str | int:
    """What a report calls a row: its id, or else its place."""
    name = column and cells.as_texts(batch.frame.to_series(column.position).slice(row, 1))[0]
    return name or int(batch.places[row])
