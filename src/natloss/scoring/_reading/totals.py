"""Refuses a row that says it holds totals or means, and is unlike the table's other rows."""

from __future__ import annotations

from itertools import islice

import numpy as np
import polars as pl

from natloss._reporting.display import quoted
from natloss.scoring._reading import cells
from natloss.scoring._reading.table import RowBatch, Table

_WORDS = (
    r"(sub|grand)?totals?|totale|totaal|sum|summe|somme|suma|summary|overall|gesamt\w*|means?"
    "|average|avg|mittelwert|moyenne|média|promedio|gemiddelde|median|итого|среднее|合计|合計|总计|平均"
)
# Such a word with at most one other, or one of the commoner words alone.
_CAPTION = (
    rf"(?i)^\W*(({_WORDS})([\W_]+\w+)?|\w+([\W_]+\d+)?[\W_]+({_WORDS})"
    r"|all|count|std|stdev|sd|min|max|media)\W*$"
)
_SAMPLED_ROWS = 1000
# A caption stands near the left edge, or in a frame's index, which is its last column.
_FIRST_COLUMNS, _COMPARED_COLUMNS = 5, 50


def checked(table: Table, batch: RowBatch) -> RowBatch:
    """Return a table's batch, or refuse it if it has a row of totals."""
    for column in sorted({*range(min(_FIRST_COLUMNS, table.width)), table.width - 1}):
        texts = batch.frame.to_series(column)
        # Most ids and labels are whole numbers, which is far quicker to see than a caption.
        if texts.dtype != pl.String or not texts.cast(pl.Int64, strict=False).has_nulls():
            continue
        captions = texts.filter(_is_caption(texts))
        if len(captions) > max(8, len(texts) // 3):
            continue
        # A word that ordinary rows have too is a class, or a name.
        for caption in captions.unique(maintain_order=True).head(10):
            rows = (texts == caption).arg_true().head(_SAMPLED_ROWS)
            is_last_of_names = (
                rows[0] == len(texts) - 1 > 2 and caption.isalpha() and texts.is_unique().all()
            )
            if is_last_of_names or _are_unlike_others(table, batch.frame[rows], column):
                problem = f"{quoted(caption)} marks a row of totals, which is no example."
                raise table.refuse(f"{problem} Remove it.", batch.places[rows[0]], column)
    return batch


def _is_caption(texts: pl.Series) -> pl.Series:
    return texts.str.contains(_CAPTION).fill_null(False)


def _are_unlike_others(table: Table, rows: pl.DataFrame, column: int) -> bool:
    """Whether each row lacks an id, or has a gap or a fraction where the table's others do not."""
    head = table.head.frame.gather_every(-(-len(table.head.places) // _SAMPLED_ROWS))
    others = head.filter(~_is_caption(cells.as_texts(head.to_series(column))))
    if others.height < 2:
        return False
    ids, caption = cells.as_texts(others.to_series(column)), rows.to_series(column)
    are_ids = ids.str.contains(r"\d").all() and 2 * ids.n_unique() > len(ids)
    if are_ids and not caption.str.contains(r"\d").any():
        return True
    is_odd = np.zeros(rows.height, bool)
    for own, usual in islice(zip(rows, others, strict=True), _COMPARED_COLUMNS):
        if not _is_blank(usual).any():
            is_odd |= _is_blank(own).to_numpy()
        values, usual_values = (cells.as_numbers(s, table.has_decimal_comma) for s in (own, usual))
        if len(usual) > 3 and (usual_values == np.floor(usual_values)).all():
            is_odd |= values > np.floor(values)
    return bool(is_odd.all())


def _is_blank(series: pl.Series) -> pl.Series:
    if series.dtype.is_nested():
        return series.is_null()
    return cells.as_texts(series).fill_null("") == ""
