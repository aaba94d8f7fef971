"""Reads dates in their usual spellings, and bins them into periods."""

from __future__ import annotations

import polars as pl

from natloss._reporting.display import quoted
from natloss._reporting.refusal import Refusal

# A time of day and any zone after it, which is not applied: a date counts as it is written.
_TIME = r"(?i)[T ,]+(\d{1,2}):\d\d(?::\d\d(?:[.,]\d+)?)? ?([AP]M)?.*$"
_YEAR, _SHORT = r"[12]\d{3}", r"\d\d?"
# What a date looks like once its parts are joined by "-", and how that may be read.
_SPELLINGS = {
    rf"{_YEAR}-{_SHORT}-{_SHORT}": ["%Y-%m-%d"],
    r"(19|20)\d{6}": ["%Y%m%d"],
    rf"{_SHORT}-{_SHORT}-{_YEAR}": ["%d-%m-%Y", "%m-%d-%Y"],
    rf"{_SHORT}-{_SHORT}-\d\d": ["%d-%m-%y", "%m-%d-%y"],
    rf"{_SHORT}-[a-z]{{3}}-{_YEAR}": ["%d-%b-%Y"],
    rf"{_SHORT}-[a-z]{{3}}-\d\d": ["%d-%b-%y"],
    rf"[a-z]{{3}}-{_SHORT}-{_YEAR}": ["%b-%d-%Y"],
    rf"[a-z]{{3}}-{_SHORT}-\d\d": ["%b-%d-%y"],
    rf"{_YEAR}-[a-z]{{3}}-{_SHORT}": ["%Y-%b-%d"],
}
# Each period, and how one is named.
_PERIODS = {
    "1h": "%Y-%m-%d %H:00",
    "1d": "%Y-%m-%d",
    "1w": "week of %Y-%m-%d",
    "1mo": "%Y-%m",
    "1q": "%Y-Q",
    "1y": "%Y",
}


def parse(texts: pl.Series, column: str) -> pl.Series | None:
    """The texts as dates, to the hour. None unless all are. Refuses if they read two ways."""
    if texts.is_empty() or not looks_like_date(texts.head(1)).all():
        return None
    texts = _with_time_last(texts)
    days = _normalized(texts)
    patterns = (p for p in _SPELLINGS if days.str.contains(f"^(?:{p})$").all())
    formats = _SPELLINGS.get(next(patterns, ""), [])
    if texts.str.contains(r"^\d\d?\.\d").all():  # dots go with the day first
        formats = formats[:1]
    tried = (days.str.to_datetime(each, time_unit="ms", strict=False) for each in formats)
    readings = [reading for reading in tried if not reading.has_nulls()]
    if not readings:
        return None
    if "%d-%m-%y" in formats and _may_start_with_year(days):
        readings.append(days.str.to_datetime("%y-%m-%d", time_unit="ms"))
    if not readings[0].equals(readings[-1]):
        example = texts.filter(readings[0] != readings[-1]).min()
        raise Refusal(
            f"The dates in {quoted(column)}, such as {quoted(example)}, may have the day or the "
            "month first, or the year. Write the whole year first, as in 2024-01-31."
        )
    times = texts.str.extract_groups(_TIME).struct
    hours, half = times["1"].cast(pl.Int64).fill_null(0), times["2"].str.to_lowercase()
    hours = hours.zip_with(half.is_null(), hours % 12 + (half == "pm").cast(pl.Int64) * 12)
    return readings[0] + (hours * 3_600_000).cast(pl.Duration("ms"))


def periods(moments: pl.Series, most: int) -> tuple[pl.Series, pl.Series]:
    """A sort key and a label for each moment's period, the shortest that makes at most `most`."""
    is_one_a_day = moments.n_unique() == moments.dt.date().n_unique()
    is_monthly = is_one_a_day and len(moments) > 1 and (moments.dt.day() == 1).all()
    for period, name in list(_PERIODS.items())[3 if is_monthly else is_one_a_day :]:
        if (starts := moments.dt.truncate(period)).n_unique() <= most:
            labels = starts.dt.strftime(name)
            return starts, labels + starts.dt.quarter().cast(str) if period == "1q" else labels
    years = moments.dt.year()
    span = next(span for span in (5, 10, 50, 100) if (years // span).n_unique() <= most)
    starts = years // span * span
    return starts, starts.cast(str) + " to " + (starts + span - 1).cast(str)


def looks_like_date(texts: pl.Series) -> pl.Series:
    """Whether each text is spelled as a date."""
    return _normalized(_with_time_last(texts)).str.contains(f"^(?:{'|'.join(_SPELLINGS)})$")


def _may_start_with_year(days: pl.Series) -> bool:
    """Whether dates such as 24-01-31 end in a part that varies as days do, and not as years."""
    first, last = days.str.head(2).n_unique(), days.str.tail(2).n_unique()
    is_valid = not days.str.to_datetime("%y-%m-%d", time_unit="ms", strict=False).has_nulls()
    return last > max(first, 6) and is_valid and days.str.contains(r"^\d\d-").all()


def _with_time_last(texts: pl.Series) -> pl.Series:
    """Respell "Wed Jan 31 09:30:00 2024" and "20240131T093000" as a date and then a time."""
    texts = texts.str.replace(rf"^(\D+\d\d?)( \d\d:[\d:]+)(?: [-+\w]+)?( {_YEAR})$", "${1}${3}${2}")
    return texts.str.replace(r"^(\d{8})[T_ ]?([0-2]\d)([0-5]\d)[0-5]\dZ?$", "${1} ${2}:${3}")


def _normalized(texts: pl.Series) -> pl.Series:
    """The dates without times or weekdays, with short months' names and "-" between the parts."""
    days = texts.str.replace(_TIME, "").str.to_lowercase()
    days = days.str.replace(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? ", "")
    days = days.str.replace(r"(\d)(st|nd|rd|th)\b", "${1}").str.replace(r"([a-z]{3})[a-z]+", "${1}")
    # As in 31Jan2024, 2024年1月31日, and a column of floats such as 20240131.0.
    days = days.str.replace(r"^(\d+)([a-z]{3})(\d+)$", "${1}-${2}-${3}")
    days = days.str.replace_all("[年月日]", "-").str.replace(r"^(\d{8})\.0$|[-.]$", "${1}")
    # A month alone counts as its first day.
    days = days.str.replace(rf"^{_YEAR}[-/]{_SHORT}$", "${0}-1")
    days = days.str.replace(rf"^[a-z]{{3}}[- ]{_YEAR}$", "1-${0}")
    days = days.str.replace(r"^(\d\d?)[-/]((?:19|20)\d\d)$", "${2}-${1}-1")
    return days.str.replace_all(r"[-/., ]+", "-")
