"""One pass over each table. What is kept of a row is a few numbers, and its id."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from natloss._kernels.protocol import Array
from natloss._reporting.intervals import Losses
from natloss.scoring import _layout, _outcomes
from natloss.scoring._columns import Column, read_numbers
from natloss.scoring._forecasts import Forecasts
from natloss.scoring._layout import Layout
from natloss.scoring._matching import ById, ByPosition, IdIndex, Join, read_ids, require_unique
from natloss.scoring._measuring import Measured
from natloss.scoring._multilabel import MeasuredLabels
from natloss.scoring._objections import Objections
from natloss.scoring._parallel import in_parallel
from natloss.scoring._reading import cells
from natloss.scoring._reading.table import RowBatch, Table
from natloss.scoring._tally import Sample, Sampler, Tally

#: A callback that gets the table being read, and the number of its rows so far.
Watch = Callable[[Table, int], None]
#: Arrays with an entry for each row, by name. Ids go by their column.
RowArrays = dict[Hashable, Any]
Matcher = ById | ByPosition
# The batches that a second thread parses ahead, which keeps a core busy while the kernels load.
# Later tables need few.
_PARSED_AHEAD, _PARSED_AHEAD_LATER = 12, 2
_HEAVIEST = 1e100  # so that no sum can overflow


class Model(NamedTuple):
    """A model's predictions, and its figures in each row, in the order of the first model's."""

    name: str
    forecasts: Forecasts
    #: How its rows were matched to the first model's: by "id", or by "position".
    matched_by: str
    #: The weighted sums of its hits and of its Brier scores.
    totals: Array
    loss: Array
    margin: Array
    #: These two are kept only for groups.
    hit: Array = np.empty(0)
    brier: Array = np.empty(0)

    @property
    def losses(self) -> Losses:
        return Losses(self.loss, self.margin)


class Scored(NamedTuple):
    """What the passes keep. The tally and the sample are of the first model."""

    tally: Tally
    sample: Sample
    models: list[Model]
    weight: Array | None
    #: Each row's cluster, numbered from 0.
    clusters: Array | None
    #: Each row's text in the column of --by, and its outcome, if there is such a column.
    by: pl.Series | None
    outcomes: Array | None

    def weight_and_clusters(self, rows: Array | slice) -> tuple[Array | None, Array | None]:
        weight, clusters = (None if v is None else v[rows] for v in (self.weight, self.clusters))
        return weight, clusters


class Passes:
    """Reads the tables of a `Layout` batch by batch, and measures each row."""

    def __init__(self, layout: Layout, watch: Watch) -> None:
        self._layout, self._watch = layout, watch
        self._table, self._classes = layout.forecasts.table, layout.forecasts.classes
        #: What is kept of each model's rows.
        self._figures = ["loss", "margin", *(["hit", "brier"] if layout.by else [])]
        self._indexes: dict[Column, IdIndex] = {}

    def score(self, name: str, against: Sequence[Table | str]) -> Scored:
        """Score the first model, and each rival: a table, or a key of the layout's `rivals`."""
        layout = self._layout
        tables = [each for each in against if isinstance(each, Table)]
        joins = {table: _layout.join_of_rival(table, layout) for table in tables}
        tally, sampler = Tally(len(self._classes)), Sampler(len(self._classes))
        kept = self._collect(self._score(tally, sampler, list(joins.values())))

        def in_first_table(name: str, forecasts: Forecasts) -> Model:
            totals = kept[forecasts, "totals"].reshape(-1, 2).sum(axis=0)
            rows = (kept[forecasts, key] for key in self._figures)
            return Model(name, forecasts, "position", totals, *rows)

        def models_of(rival: Table | str) -> list[Model]:
            if isinstance(rival, Table):
                return [self._score_rival(rival, joins[rival], matchers[rival], kept)]
            return [in_first_table(*each) for each in layout.rivals[rival].items()]

        matchers = {each: self._matcher(each, self._table, joins[each], kept) for each in tables}
        # A rival that is named twice is ranked once, in its last place.
        rivals = {each.name: each for each in [*chain(*in_parallel(models_of, against))][::-1]}
        models = [in_first_table(name, layout.forecasts), *reversed(rivals.values())]
        facts = map(kept.get, ("weight", "clusters", "by", "outcomes"))
        return Scored(tally, sampler.sample(), models, *facts)

    def read(self, convert: Callable[[Array], Array]) -> RowArrays:
        """Every row's `outcomes`, any `weight` and `clusters`, and its `scores` once converted."""
        objections = Objections(self._layout.forecasts, self._layout.truth)

        def batches() -> Iterator[RowArrays]:
            for batch, scores, facts in self._with_facts([]):
                objections.add(batch, scores, facts["outcomes"])
                yield facts | {"scores": convert(scores)}
            objections.finish()

        return self._collect(batches())

    def _collect(self, batches: Iterable[RowArrays]) -> RowArrays:
        """Concatenate what was kept of the first table, check its ids, and number its clusters."""
        kept, layout = _concatenated(batches), self._layout
        if "id hashes" in kept and layout.id:
            require_unique(layout.id, kept["places"], kept.pop("id hashes"))
        if layout.weight and not kept["weight"].any():
            raise layout.weight.refuse("every weight is 0. Give some row more.")
        if "clusters" in kept:
            kept["clusters"] = np.unique(kept["clusters"], return_inverse=True)[1]
        return kept

    def _score(
        self, tally: Tally, sampler: Sampler, joins: list[Join | None]
    ) -> Iterator[RowArrays]:
        """Score the models in the first table. Yields what to keep of each batch."""
        layout, first = self._layout, self._layout.forecasts
        objections = {first: Objections(first, layout.truth)}
        objections |= {rival: Objections(rival, None) for rival in layout.rivals_in_first_table}

        def measure(batch: RowBatch, own: Array, known: Array, forecasts: Forecasts) -> Any:
            scores = own if forecasts is first else forecasts.read(batch)
            outcomes = layout.truth.renumbered(known, self._classes, forecasts)
            return self._measure(objections[forecasts], batch, scores, outcomes)

        for batch, scores, facts in self._with_facts(joins):
            known = facts["outcomes"] if joins or layout.by else facts.pop("outcomes")
            measured = in_parallel(partial(measure, batch, scores, known), objections)
            tally.add(measured[0], facts.get("weight"), partial(self._name_of, batch))
            sampler.add(measured[0], facts.get("weight"))
            for forecasts, each in zip(objections, measured, strict=True):
                facts |= {(forecasts, key): getattr(each, key) for key in self._figures}
                facts[forecasts, "totals"] = _totals(each, facts.get("weight"))
            yield facts
        for checks in objections.values():
            checks.finish()

    def _with_facts(self, joins: list[Join | None]) -> Iterator[tuple[RowBatch, Array, RowArrays]]:
        """Each batch of the first table, its scores, and what any table says about its rows."""
        layout, table = self._layout, self._table
        roles = layout.truth, layout.weight, layout.by, *layout.clusters
        homes = dict.fromkeys(each.table for each in roles if each)
        others = [self._load(home) for home in homes if home is not table]
        id_columns = {join.known for join in joins if join}
        is_joined = layout.truth_join or layout.id in id_columns
        for batch in self._batches(table, [layout.forecasts, *layout.rivals_in_first_table]):
            scores, facts = layout.forecasts.read(batch), self._read_facts(table, batch)
            for matcher, known in others:
                rows = matcher.rows_for(batch)
                facts |= {name: values[rows] for name, values in known.items()}
            if layout.clusters:
                hashes = pl.DataFrame([facts.pop(("cluster", each)) for each in layout.clusters])
                facts["clusters"] = hashes.hash_rows().to_numpy()
            if layout.id and layout.has_unique_ids and not is_joined:
                facts["id hashes"] = read_ids(batch, layout.id).hash().to_numpy()
            if joins or "id hashes" in facts:
                facts |= _places_and_ids(batch, id_columns)
            yield batch, scores, facts
        for matcher, _ in others:
            matcher.finish()
        layout.truth.sum_check.finish()

    def _score_rival(
        self, table: Table, join: Join | None, matcher: Matcher, first: RowArrays
    ) -> Model:
        """Score another table's model on the rows and outcomes that were kept of the `first`."""
        forecasts, own_truth = _layout.of_rival(table, self._layout, join)
        kept = {key: np.empty_like(first[self._layout.forecasts, key]) for key in self._figures}
        objections, totals = Objections(forecasts, None), np.zeros(2)
        for batch in self._batches(table, [forecasts]):
            scores, rows = forecasts.read(batch), matcher.rows_for(batch)
            known = first["outcomes"][rows]
            outcomes = self._layout.truth.renumbered(known, self._classes, forecasts)
            if own_truth is not None:
                own_truth.require_equal(batch, forecasts.classes, outcomes, self._table.source)
            measured = self._measure(objections, batch, scores, outcomes)
            totals += _totals(measured, first["weight"][rows] if "weight" in first else None)
            for key, values in kept.items():
                values[rows] = getattr(measured, key)
        matcher.finish()
        objections.finish()
        return Model(table.source, forecasts, "id" if join else "position", totals, **kept)

    def _measure(
        self, objections: Objections, batch: RowBatch, scores: Array, outcomes: Array
    ) -> Measured | MeasuredLabels:
        options, scores = self._layout.spare.options, scores.astype(float, copy=False)
        if options.multilabel:
            return MeasuredLabels(outcomes, scores, options.logits, options.clip)
        return Measured(outcomes, scores, objections.add(batch, scores, outcomes), options.clip)

    def _load(self, table: Table) -> tuple[Matcher, RowArrays]:
        """Read a whole table that has no predictions, to look their rows up in."""
        join = self._layout.truth_join if table is self._layout.truth.table else None
        ids = [join.known] if join else []
        kept = _concatenated(
            _places_and_ids(batch, ids) | self._read_facts(table, batch)
            for batch in self._batches(table, [])
        )
        facts = {name: kept[name] for name in kept if name not in ("places", *ids)}
        return self._matcher(self._table, table, join, kept), facts

    def _matcher(self, table: Table, known: Table, join: Join | None, kept: RowArrays) -> Matcher:
        """What finds the rows of `table` among those that were `kept` of a `known` one."""
        if join is None:
            return ByPosition(table, known, kept["places"])
        if join.known not in self._indexes:
            self._indexes[join.known] = IdIndex(join.known, kept[join.known], kept["places"])
        return ById(self._indexes[join.known], join.sought)

    def _read_facts(self, table: Table, batch: RowBatch) -> RowArrays:
        """Read whichever of the truth, the weights, clusters and groups this table holds."""
        layout, facts = self._layout, RowArrays()
        if layout.truth.table is table:
            facts["outcomes"] = layout.truth.read(batch, self._classes)
        if layout.weight and layout.weight.table is table:
            facts["weight"] = _read_weights(batch, layout.weight)
        if layout.by and layout.by.table is table:
            facts["by"] = cells.as_texts(batch.frame.to_series(layout.by.position))
        for column in layout.clusters:
            if column.table is table:  # a hash takes less room than a name
                facts["cluster", column] = column.read_texts(batch, "cluster").hash().to_numpy()
        return facts

    def _batches(self, table: Table, models: list[Forecasts]) -> Iterator[RowBatch]:
        """A table's batches, with the predictions and any soft truth parsed straight to numbers."""
        truth = self._layout.truth
        numbers = {position for each in models for position in each.positions_of_numbers}
        if truth.table is table and len(truth.columns) > 1:
            numbers |= {column.position for column in truth.columns}
        batches = table.batches(numbers)
        rows, parser = 0, ThreadPoolExecutor(1)
        ahead = _PARSED_AHEAD if table in (self._table, truth.table) else _PARSED_AHEAD_LATER
        try:
            coming = deque(parser.submit(next, batches, None) for _ in range(ahead))
            while (batch := coming.popleft().result()) is not None:
                self._watch(table, rows := rows + len(batch.places))
                coming.append(parser.submit(next, batches, None))
                yield batch
        finally:
            parser.shutdown(cancel_futures=True)

    def _name_of(self, batch: RowBatch, row: int) -> str | int:
        """What a report calls a row: its id, or else its place."""
        column, place = self._layout.id, int(batch.places[row])
        name = column and cells.as_texts(batch.frame.to_series(column.position).slice(row, 1))[0]
        return name or (self._table.locate(place) if self._table.parts else place)


def _totals(measured: Measured | MeasuredLabels, weight: Array | None) -> Array:
    """The weighted sums of a batch's hits and Brier scores."""
    figures = measured.hit, measured.brier
    return np.array([(each if weight is None else each * weight).sum() for each in figures])


def _concatenated(batches: Iterable[RowArrays]) -> RowArrays:
    """Concatenate each array's batches, freeing them before the next array's."""
    parts = defaultdict(list)
    for arrays in batches:
        for name, values in arrays.items():
            parts[name].append(values)
    return {name: _concatenate(parts.pop(name)) for name in list(parts)}


def _concatenate(parts: list[Any]) -> Any:
    return pl.concat(parts) if isinstance(parts[0], pl.Series) else _outcomes.concatenate(parts)


def _places_and_ids(batch: RowBatch, columns: Iterable[Column]) -> RowArrays:
    """What to keep of a batch for other tables' rows to be matched to its own."""
    return {"places": batch.places, **{column: read_ids(batch, column) for column in columns}}


def _read_weights(batch: RowBatch, column: Column) -> Array:
    """A batch's weights. Refuses one that is negative or huge."""
    weights = np.array(read_numbers(batch, [column])[:, 0])
    is_bad = (weights < 0) | (weights > _HEAVIEST)
    problem = f"the weight {weights[is_bad.argmax()]:.6g} is not from 0 to {_HEAVIEST:g}."
    column.refuse_any(batch, is_bad, f"{problem} Correct it.")
    return weights
