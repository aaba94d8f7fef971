"""What the user has said about the files."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    """The options of `score`. Columns are given by name, by pattern, or by number from 1."""

    label: str | None = None
    pred: tuple[str, ...] = ()
    id: str | None = None
    weight: str | None = None
    cluster: str | None = None
    positive: str | None = None
    #: The class of a lone probability whose name does not say, as for a rival's.
    usual_positive: str | None = None
    logits: bool = False
    clip: float | None = None
