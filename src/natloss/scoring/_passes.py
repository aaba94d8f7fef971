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
from natloss.scoring import _matching, _outcomes, _weighting
from natloss.scoring._forecasts import Forecasts
from natloss.scoring._matching import Matcher
from natloss.scoring._measuring import Measured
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
    "Check that every class has a column, or choose them with --pred. For logits, pass --logits."
)


@dataclass
class Scored:
    """Each array is in the order of the predictions."""

    loss: Array
    weight: Array | None
    clusters: Array | None
    tally: Tally
    sample: Sample
    #: These are kept only if they are needed again.
    places: Array | None
    ids: pl.Series | None
    outcomes: Array | None


class Reader:
    def __init__(self, plan: Plan, clip: float | None, watch: Watch) -> None:
        self._plan, self._clip, self._watch = plan, clip, watch
        self._classes = plan.forecasts.classes

    def score(self, *, has_rival: bool = False, id_column: int | None = None) -> Scored:
        """For a rival it keeps the truth, and the ids in that column."""
        plan, table = self._plan, self._plan.forecasts.table
        sources = [
            plan.truth.table,
            *(place.table for place in (plan.weight, plan.cluster) if place),
        ]
        others = [self._load(other) for other in dict.fromkeys(sources) if other is not table]
        tally, sampler = Tally(len(self._classes)), Sampler(len(self._classes))
        check = SumCheck(table, plan.forecasts.columns, _NOT_ONE)
        kept: dict[str, list[Array]] = defaultdict(list)
        ids, unjoined = [], plan.id if plan.has_unique_ids and plan.truth_id is None else None
        for batch in self._batches(table, plan.forecasts.number_columns):
            scores, facts = plan.forecasts.read(batch), self._facts(table, batch)
            for matcher, known in others:
                rows = matcher.rows_for(table, batch, plan.id)
                facts |= {name: values[rows] for name, values in known.items()}
            measured = self._measure(plan.forecasts, check, batch, scores, facts["outcomes"])
            tally.add(measured, facts.get("weight"), partial(_name_of, batch, plan.id))
            sampler.add(measured, facts.get("weight"))
            if not has_rival:
                del facts["outcomes"]
            if id_column is not None:
                ids.append(_matching.ids_of(table, batch, id_column))
            if unjoined is not None:
                facts["hashes"] = _matching.ids_of(table, batch, unjoined).hash().to_numpy()
            if has_rival or unjoined is not None:
                facts["places"] = batch.places
            for name, values in (facts | {"loss": measured.loss}).items():
                kept[name].append(values)
        for matcher, _ in others:
            matcher.finish(table)
        table.notices += check.notices + plan.truth.sum_check.notices
        whole = self._joined(kept)
        if unjoined is not None:
            _matching.require_unique(table, unjoined, whole.pop("hashes"), whole["places"])
        return Scored(
            whole["loss"],
            whole.get("weight"),
            whole.get("clusters"),
            tally,
            sampler.sample(),
            whole["places"] if has_rival else None,
            pl.concat(ids) if ids else None,
            whole.get("outcomes"),
        )

    def score_rival(self, rival: RivalPlan, first: Scored) -> Array:
        """Its loss in each row, in the order of the first predictions."""
        assert first.places is not None and first.outcomes is not None
        own, table, classes = (
            self._plan.forecasts.table,
            rival.forecasts.table,
            rival.forecasts.classes,
        )
        ids = None if rival.ids is None or first.ids is None else (rival.ids[0], first.ids)
        matcher, loss = Matcher(own, first.places, ids), np.empty(len(first.loss))
        check = SumCheck(table, rival.forecasts.columns, _NOT_ONE)
        for batch in self._batches(table, rival.forecasts.number_columns):
            scores = rival.forecasts.read(batch)
            rows = matcher.rows_for(table, batch, rival.ids and rival.ids[1])
            outcomes = _outcomes.translated(
                table, first.outcomes[rows], self._classes.names, classes
            )
            if rival.truth is not None:
                rival.truth.require_equal(batch, classes, outcomes, own.source)
            loss[rows] = self._measure(rival.forecasts, check, batch, scores, outcomes).loss
        matcher.finish(table)
        table.notices += check.notices
        return loss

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
        column = self._plan.truth_id if table is self._plan.truth.table else None
        kept: dict[str, list[Array]] = defaultdict(list)
        ids = []
        for batch in self._batches(table, ()):
            for name, values in (self._facts(table, batch) | {"places": batch.places}).items():
                kept[name].append(values)
            if column is not None:
                ids.append(_matching.ids_of(table, batch, column))
        whole = self._joined(kept)
        return Matcher(
            table, whole.pop("places"), None if column is None else (column, pl.concat(ids))
        ), whole

    def _joined(self, kept: dict[str, list[Array]]) -> dict[str, Array]:
        return {name: _outcomes.joined(kept.pop(name), len(self._classes)) for name in list(kept)}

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
    name = (
        None if column is None else cells.as_texts(batch.frame.to_series(column)[row : row + 1])[0]
    )
    return name or int(batch.places[row])
