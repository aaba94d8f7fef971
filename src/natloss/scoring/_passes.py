"""One pass over each file. What is kept of a row is a few numbers, and its id."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from natloss._kernels.protocol import Array
from natloss._reporting.intervals import Losses
from natloss.scoring import _layout, _outcomes
from natloss.scoring._layout import Layout, RivalLayout
from natloss.scoring._matching import KeptRows, Matcher, UniqueCheck
from natloss.scoring._measuring import Measured
from natloss.scoring._objections import Objections
from natloss.scoring._options import Options
from natloss.scoring._reading import cells
from natloss.scoring._reading.table import RowBatch, Table
from natloss.scoring._sample import Sample, Sampler
from natloss.scoring._tally import RowName, Tally

#: A callback that gets the table being read, and the number of its rows so far.
Watch = Callable[[Table, int], None]
# The batches that a second thread parses ahead, which keeps a core busy while the kernels load.
_PARSED_AHEAD = 12


@dataclass
class Scored:
    """What one pass keeps of a model's predictions. Each array is in the order of their rows."""

    tally: Tally
    sample: Sample
    loss: Array
    margin: Array
    weight: Array | None = None
    clusters: Array | None = None


class Passes:
    """Reads the tables of a `Layout` batch by batch, and measures each row."""

    def __init__(self, layout: Layout, options: Options, watch: Watch) -> None:
        self._layout, self._options, self._watch = layout, options, watch
        self._classes = layout.forecasts.classes

    def run(self, against: Table | None) -> tuple[Scored, tuple[RivalLayout, Losses] | None]:
        """Score the predictions, and then the rival's in `against`, if any."""
        layout, options = self._layout, self._options
        pair = None if against is None else _layout.ids_for_rival(against, layout, options)
        own_id, rival_id = pair or (None, None)
        kept = KeptRows(layout.forecasts.table, own_id)
        tally, sample = self._score(kept, own_id, has_rival=against is not None)
        arrays = kept.take_arrays(len(self._classes))
        if against is None:
            return Scored(tally, sample, **arrays), None
        rival = _layout.of_rival(against, layout, rival_id, options)
        matcher, outcomes = kept.matcher(arrays.pop("places")), arrays.pop("outcomes")
        scored = Scored(tally, sample, **arrays)
        return scored, (rival, self._score_rival(rival, matcher, outcomes, scored))

    def _score(self, kept: KeptRows, kept_id: int | None, has_rival: bool) -> tuple[Tally, Sample]:
        layout, table = self._layout, self._layout.forecasts.table
        homes = [each.table for each in (layout.truth, layout.weight, layout.cluster) if each]
        others = [self._load(other) for other in dict.fromkeys(homes) if other is not table]
        tally, sampler = Tally(len(self._classes)), Sampler(len(self._classes))
        is_joined = layout.truth_id is not None or layout.id == kept_id
        must_check = layout.has_unique_ids and not is_joined
        unique = UniqueCheck(table, layout.id) if layout.id is not None and must_check else None
        objections = Objections(layout.forecasts, layout.truth)
        for batch in self._batches(table, layout.forecasts.number_columns):
            scores, facts = layout.forecasts.read(batch), self._facts(table, batch)
            for matcher, known in others:
                rows = matcher.rows_for(table, batch, layout.id)
                facts |= {name: values[rows] for name, values in known.items()}
            outcomes, weight = facts.pop("outcomes"), facts.get("weight")
            sums = objections.add(batch, scores, outcomes)
            measured = Measured(outcomes, scores, sums, self._options.clip)
            tally.add(measured, weight, partial(_name_of, batch, layout.id))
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
        table.notices += layout.truth.sum_check.notices
        return tally, sampler.sample()

    def _score_rival(
        self, rival: RivalLayout, matcher: Matcher, known: Array, first: Scored
    ) -> Losses:
        """The rival's losses in the order of the `first` predictions, whose truth is `known`."""
        table, classes = rival.forecasts.table, rival.forecasts.classes
        loss, margin = np.empty(len(first.loss)), np.empty_like(first.margin)
        objections = Objections(rival.forecasts, None)
        for batch in self._batches(table, rival.forecasts.number_columns):
            scores, rows = rival.forecasts.read(batch), matcher.rows_for(table, batch, rival.id)
            outcomes = _outcomes.renumbered(table, known[rows], self._classes.names, classes)
            if rival.truth is not None:
                source = self._layout.forecasts.table.source
                rival.truth.require_equal(batch, classes, outcomes, source)
            sums = objections.add(batch, scores, outcomes)
            measured = Measured(outcomes, scores, sums, self._options.clip)
            loss[rows], margin[rows] = measured.loss, measured.margin
        matcher.finish(table)
        objections.finish()
        return Losses(loss, margin)

    def _facts(self, table: Table, batch: RowBatch) -> dict[str, Array]:
        """Read whichever of the truth, the weights and the clusters this table holds."""
        layout, facts = self._layout, {}
        if layout.truth.table is table:
            facts["outcomes"] = layout.truth.read(batch, self._classes)
        if layout.weight and layout.weight.table is table:
            facts["weight"] = layout.weight.weights(batch)
        if layout.cluster and layout.cluster.table is table:
            facts["clusters"] = layout.cluster.clusters(batch)
        return facts

    def _load(self, table: Table) -> tuple[Matcher, dict[str, Array]]:
        """Read a whole table that has no predictions, to look their rows up in."""
        kept = KeptRows(table, self._layout.truth_id if table is self._layout.truth.table else None)
        for batch in self._batches(table, ()):
            kept.add(batch, places=batch.places, **self._facts(table, batch))
        facts = kept.take_arrays(len(self._classes))
        return kept.matcher(facts.pop("places")), facts

    def _batches(self, table: Table, numbers: Collection[int]) -> Iterator[RowBatch]:
        truth = self._layout.truth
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


def _name_of(batch: RowBatch, column: int | None, row: int) -> RowName:
    place = int(batch.places[row])
    if column is None:
        return place
    return cells.as_texts(batch.frame.to_series(column).slice(row, 1))[0] or place
