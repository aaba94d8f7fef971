"""One pass over each file. What is kept of a row is a few numbers, and its id."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from natloss._kernels.protocol import Array
from natloss._reporting.intervals import Losses
from natloss.scoring import _outcomes, _weighting
from natloss.scoring._forecasts import Forecasts
from natloss.scoring._matching import Ids, Matcher, UniqueCheck, ids_of
from natloss.scoring._measuring import Measured
from natloss.scoring._objections import Objections
from natloss.scoring._plan import Plan, RivalPlan
from natloss.scoring._reading import cells
from natloss.scoring._reading.table import Batch, Table
from natloss.scoring._sample import Sample, Sampler
from natloss.scoring._sums import SumCheck
from natloss.scoring._tally import RowName, Tally

#: Is told of each table as it is read, and of the number of its rows so far.
Watch = Callable[[Table, int], None]
# So many batches, which keeps a core busy while the kernels load.
_PARSED_AHEAD = 12
_NOT_ONE = (
    "Each row needs the probability of every class. If the wrong columns were taken, choose them "
    "with --pred."
)


@dataclass
class Scored:
    """Each array is in the order of the predictions."""

    loss: Array
    margin: Array
    weight: Array | None
    clusters: Array | None
    tally: Tally
    sample: Sample
    #: These are kept only for a rival.
    places: Array | None
    outcomes: Array | None
    ids: Ids | None


class _Kept:
    """What is remembered of a table's rows: arrays by name, and the ids in a column."""

    def __init__(self, table: Table, id_column: int | None) -> None:
        self._table, self._id_column = table, id_column
        self._parts: dict[str, list[Array]] = defaultdict(list)
        self._ids: list[pl.Series] = []

    def add(self, batch: Batch, **arrays: Array) -> None:
        for name, values in arrays.items():
            self._parts[name].append(values)
        if self._id_column is not None:
            self._ids.append(ids_of(self._table, batch, self._id_column))

    def ids(self) -> Ids | None:
        return None if self._id_column is None else Ids(self._id_column, pl.concat(self._ids))

    def take_arrays(self, classes: int) -> dict[str, Array]:
        """Each one's parts are freed before the next is joined."""
        return {name: _outcomes.joined(self._parts.pop(name), classes) for name in [*self._parts]}


class Reader:
    def __init__(self, plan: Plan, clip: float | None, watch: Watch) -> None:
        self._plan, self._clip, self._watch = plan, clip, watch
        self._classes = plan.forecasts.classes

    def score(self, *, has_rival: bool = False, id_column: int | None = None) -> Scored:
        """For a rival it keeps the truth, and the ids in that column."""
        plan, table = self._plan, self._plan.forecasts.table
        homes = [plan.truth.table, *(place.table for place in (plan.weight, plan.cluster) if place)]
        others = [self._load(other) for other in dict.fromkeys(homes) if other is not table]
        tally, sampler = Tally(len(self._classes)), Sampler(len(self._classes))
        sums, kept = SumCheck(table, plan.forecasts.columns, _NOT_ONE), _Kept(table, id_column)
        is_joined = plan.truth_id is not None or plan.id == id_column
        must_check = plan.has_unique_ids and not is_joined
        unique = UniqueCheck(table, plan.id) if plan.id is not None and must_check else None
        objections = Objections(plan.forecasts, plan.truth)
        for batch in self._batches(table, plan.forecasts.number_columns):
            scores, facts = plan.forecasts.read(batch), self._facts(table, batch)
            for matcher, known in others:
                rows = matcher.rows_for(table, batch, plan.id)
                facts |= {name: values[rows] for name, values in known.items()}
            outcomes, weight = facts.pop("outcomes"), facts.get("weight")
            measured = self._measure(plan.forecasts, sums, batch, scores, outcomes)
            objections.add(batch, scores, outcomes)
            tally.add(measured, weight, partial(_name_of, batch, plan.id))
            sampler.add(measured, weight)
            if has_rival:
                facts |= {"outcomes": outcomes, "places": batch.places}
            kept.add(batch, loss=measured.loss, margin=measured.margin, **facts)
            if unique is not None:
                unique.add(batch)
        for matcher, _ in others:
            matcher.finish(table)
        if unique is not None:
            unique.finish()
        objections.finish()
        table.notices += plan.forecasts.notices + sums.notices + plan.truth.sum_check.notices
        whole = kept.take_arrays(len(self._classes))
        return Scored(
            loss=whole["loss"],
            margin=whole["margin"],
            weight=whole.get("weight"),
            clusters=whole.get("clusters"),
            tally=tally,
            sample=sampler.sample(),
            places=whole.get("places"),
            outcomes=whole.get("outcomes"),
            ids=kept.ids(),
        )

    def score_rival(self, rival: RivalPlan, first: Scored) -> Losses:
        """Its loss and margin in each row, in the order of the first predictions."""
        assert first.places is not None and first.outcomes is not None
        own, names = self._plan.forecasts.table, self._classes.names
        table, classes = rival.forecasts.table, rival.forecasts.classes
        matcher, loss = Matcher(own, first.places, first.ids), np.empty(len(first.loss))
        margin = np.empty_like(first.margin)
        sums = SumCheck(table, rival.forecasts.columns, _NOT_ONE)
        objections = Objections(rival.forecasts, None)
        for batch in self._batches(table, rival.forecasts.number_columns):
            scores = rival.forecasts.read(batch)
            rows = matcher.rows_for(table, batch, rival.id)
            outcomes = _outcomes.translated(table, first.outcomes[rows], names, classes)
            if rival.truth is not None:
                rival.truth.require_equal(batch, classes, outcomes, own.source)
            measured = self._measure(rival.forecasts, sums, batch, scores, outcomes)
            loss[rows], margin[rows] = measured.loss, measured.margin
            objections.add(batch, scores, outcomes)
        matcher.finish(table)
        objections.finish()
        table.notices += rival.forecasts.notices + sums.notices
        return Losses(loss, margin)

    def _measure(
        self, forecasts: Forecasts, check: SumCheck, batch: Batch, scores: Array, outcomes: Array
    ) -> Measured:
        sums = None if forecasts.are_logits else check.sums(batch, scores)
        return Measured(outcomes, scores, sums, self._clip)

    def _facts(self, table: Table, batch: Batch) -> dict[str, Array]:
        """Those of the truth, the weights and the clusters that this table holds."""
        plan, facts = self._plan, {}
        if plan.truth.table is table:
            facts["outcomes"] = plan.truth.read(batch, self._classes)
        if plan.weight and plan.weight.table is table:
            facts["weight"] = _weighting.weights(plan.weight, batch)
        if plan.cluster and plan.cluster.table is table:
            facts["clusters"] = _weighting.clusters(plan.cluster, batch)
        return facts

    def _load(self, table: Table) -> tuple[Matcher, dict[str, Array]]:
        kept = _Kept(table, self._plan.truth_id if table is self._plan.truth.table else None)
        for batch in self._batches(table, ()):
            kept.add(batch, places=batch.places, **self._facts(table, batch))
        whole = kept.take_arrays(len(self._classes))
        return Matcher(table, whole.pop("places"), kept.ids()), whole

    def _batches(self, table: Table, numbers: Collection[int]) -> Iterator[Batch]:
        truth = self._plan.truth
        batches = table.batches({*numbers, *(truth.number_columns if truth.table is table else ())})
        rows, parser = 0, ThreadPoolExecutor(1)
        try:
            coming = deque(parser.submit(next, batches, None) for _ in range(_PARSED_AHEAD))
            while (batch := coming.popleft().result()) is not None:
                self._watch(table, rows := rows + len(batch.places))
                coming.append(parser.submit(next, batches, None))
                yield batch
        finally:
            parser.shutdown(cancel_futures=True)


def _name_of(batch: Batch, column: int | None, row: int) -> RowName:
    place = int(batch.places[row])
    if column is None:
        return place
    return cells.as_texts(batch.frame.to_series(column).slice(row, 1))[0] or place
