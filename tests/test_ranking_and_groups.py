"""The ranking and the groups that `score` and `lm` share."""

from datetime import datetime, timedelta

import numpy as np
import pytest

from natloss._reporting import groups, intervals, ranking


def ranked(losses):
    models = [{"name": str(index)} for index in range(len(losses))]
    return ranking.rank(
        models,
        losses.mean(axis=1).tolist(),
        lambda a, b: intervals.estimate(losses[a] - losses[b], None, None),
    )


def test_intervals_from_the_best_hold_all_at_once():
    rng, missed = np.random.default_rng(0), 0
    for _ in range(400):
        found = ranked(rng.normal(size=(10, 50)))
        missed += not all(model["could_be_best"] for model in found)
    assert missed <= 0.05 * 400


def test_ranking_puts_the_best_first_and_rules_out_the_worse():
    losses = np.random.default_rng(0).normal(size=(4, 500)) + np.c_[[1, 0, 0, np.inf]]
    found = ranked(losses)
    assert [model["name"] for model in found[2:]] == ["0", "3"]
    assert [ranking.is_ruled_out(found, name) for name in "0123"] == [True, False, False, True]
    assert (found[0]["difference"], found[-1]["difference"]) == (0, np.inf)


def sizes(values):
    found = groups.split([None if value is None else str(value) for value in values], "x")
    assert sorted(np.concatenate(found.rows)) == list(range(len(values)))
    return list(zip(found.names, map(len, found.rows), strict=True))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["b", " a", "", "NA", "a", None], [("NA", 1), ("a", 2), ("b", 1), (None, 2)]),
        ([10, 9, "9.0", "NA"], [("9", 2), ("10", 1), (None, 1)]),
        (["1,5", "0,25"], [("0,25", 1), ("1,5", 1)]),
        (["$1,000", "$20", "−$3"], [("−$3", 1), ("$20", 1), ("$1,000", 1)]),
        ([None, ""], [(None, 2)]),
        (["2024-10", "2024-9"], [("2024-09", 1), ("2024-10", 1)]),
        (["1/31/24 1:00 PM", "1/31/24 12:10 AM"], [(f"2024-01-31 {h}:00", 1) for h in ("00", 13)]),
        (range(1920, 2020), [(f"{y} to {y + 9}", 10) for y in range(1920, 2020, 10)]),
    ],
)
def test_groups_are_named_and_ordered(values, expected):
    assert sizes(values) == expected


def test_a_few_other_texts_follow_the_bins():
    days = [f"{datetime(2024, 1, 1) + timedelta(day):%F}" for day in range(366)]
    for values in (list(range(90)), days):
        found = sizes(["unknown", *values, "90+", None, "unknown"])
        assert found == [*sizes(values), ("90+", 1), ("unknown", 2), (None, 1)]


@pytest.mark.parametrize("marks", [",.", ".,", " ,", "\u202f,", "'."])
def test_numbers_are_binned_alike_with_any_thousands_separator(marks):
    values = np.arange(100) ** 3 * 1.25
    spelled = [f"{value:,.2f}".translate(str.maketrans(",.", marks)) for value in values]
    assert sizes(spelled) == sizes(values)


def test_a_decimal_comma_is_no_thousands_separator():
    assert groups.split(["1,250", "2"], "x", has_decimal_comma=True).names == ["1,250", "2"]
    assert groups.split(["1,250", "2"], "x").names == ["2", "1,250"]
    assert groups.split(["1.250", "2"], "x").names == ["1.250", "2"]


@pytest.mark.parametrize("draw", ["random", "lognormal", "standard_cauchy", "standard_normal"])
def test_numbers_fall_in_the_range_that_names_their_group(draw):
    values = getattr(np.random.default_rng(0), draw)(size=2000).round(2)
    found = groups.split(list(map(str, values)), "x")
    assert 6 <= len(found.names) <= 16
    assert max(map(len, found.rows)) <= len(values) / 3
    for name, rows in zip(found.names[1:-1], found.rows[1:-1], strict=True):
        low, high = map(float, name.split(" to under "))
        assert low <= values[rows].min() <= values[rows].max() < high


@pytest.mark.parametrize(
    "spelling",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%m/%d/%Y", "%d/%m/%y", "%d.%m.%Y", "%d-%b-%y"),
        *("%B %d, %Y", "%a, %d %b %Y %H:%M:%S GMT", "%Y-%m-%dT%H:%M:%S.%f+02:00"),
        *("%b %d, %y", "%Y-%b-%d", "%d%b%Y", "%Y年%m月%d日", "%Y%m%d.0", "%Y. %m. %d."),
        *("%a %b %d %H:%M:%S %Y", "%a %b %d %H:%M:%S UTC %Y", "%Y%m%dT%H%M%SZ", "%m/%Y"),
    ],
)
def test_dates_are_binned_alike_in_every_spelling(spelling):
    days = [datetime(2024, 1, 1, 23) + timedelta(day) for day in range(366)]
    found = sizes([day.strftime(spelling) for day in days])
    assert (len(found), found[:2]) == (12, [("2024-01", 31), ("2024-02", 29)])


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (["1/2/2024", "3/4/2024"], "day or the month"),
        ([f"24-01-{day:02}" for day in range(1, 32)], "or the year"),
        ([f"u{i}" for i in range(1001)], "1,001"),
    ],
)
def test_groups_that_make_no_sense_are_refused(values, words):
    with pytest.raises(ValueError, match=words):
        groups.split(values, "x")
