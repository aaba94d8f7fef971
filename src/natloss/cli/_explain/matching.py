"""Matches the names of outcomes between a sample, P and Q."""

from __future__ import annotations

import re
from collections.abc import Sequence

from natloss._reporting.display import listed, quoted
from natloss._reporting.refusal import Refusal
from natloss.cli._explain.parsing import Numbers

# The ways to write no and yes. A lone probability is that of the second.
_NO_AND_YES = [
    pair.split()
    for pair in ("0 1", "-1 1", "false true", "no yes", "n y", "tails heads", "t h", "f t")
]


def plain(name: str) -> str:
    """A name without the differences of spelling that a match may overlook: case, and 1.0 for 1."""
    return re.sub(r"^\+?(-?\d+)(\.0*)?$", r"\1", name.casefold())


def no_and_yes(seen: list[str], yes: str | None = None) -> list[str]:
    """The two outcomes of a yes-or-no sample, spelled as in the sample, with `yes` last."""
    spelled = {plain(word): word for word in reversed(seen)}
    if yes is None:
        for pair in _NO_AND_YES:
            if spelled.keys() <= set(pair):
                return [spelled.get(word, word) for word in pair]
    elif len(others := [word for word in spelled.values() if plain(word) != plain(yes)]) < 2:
        return [others[0] if others else f"not {yes}", yes]
    raise Refusal(
        f"a yes-or-no forecast needs the outcomes 1 and 0, not {listed(seen)}. "
        "For others, name each outcome in Q, as in cat=0.2,dog=0.8."
    )


def in_order(given: Numbers, names: list[str], owner: str) -> Numbers:
    """Put a named list in the order of `owner`'s names. An outcome that it leaves out has 0."""
    if not given.names or given.names == names:
        return given
    places = positions(given.names, names, owner)
    if len(set(places)) < len(places):
        raise Refusal(f"two of {listed(given.names)} are one outcome of {owner}. Name it once.")
    found = dict(zip(places, given.values, strict=True))
    return Numbers(names, [found.get(position, 0) for position in range(len(names))])


def positions(words: Sequence[str], names: list[str], owner: str) -> list[int]:
    """Each word's position in `names`: of itself, or else of the one name that is spelled alike."""
    exact = {name: position for position, name in enumerate(names)}
    alike: dict[str, list[int]] = {}
    for name, position in exact.items():
        alike.setdefault(plain(name), []).append(position)
    for word in dict.fromkeys(words):
        if word not in exact:
            if len(found := alike.get(plain(word), [])) != 1:
                raise Refusal(
                    f"{owner} has no outcome {quoted(word)}, only {listed(names)}. "
                    "Name every outcome there, with the same spelling."
                )
            exact[word] = found[0]
    return [exact[word] for word in words]
