"""Times several ways to do one piece of work, in turns, once they are seen to agree."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

THREADS, ROUNDS = 2, 15
# A peer that takes seconds would otherwise take most of the run.
SECONDS_EACH, FEWEST_ROUNDS = 3.0, 5
# The last contender's threads spin for a while before they sleep, and would steal a core.
PAUSE_SECONDS = 0.03

Call = Callable[[], Any]


@dataclass
class Contest:
    work: str
    shape: str
    natloss: Call
    peers: dict[str, Call]
    #: Ways to do the least that the work needs, such as reading the input once. The fastest counts.
    floors: list[Call] = field(default_factory=list)
    #: How far a peer's result may be from natloss's, where the peer is known to be inexact.
    absolute_tolerance: float = 0.0
    calls_per_round: int = 1
    #: What the floor is, where a table has several sorts.
    floor_name: str = ""


@dataclass
class Outcome:
    work: str
    shape: str
    natloss: float
    peers: dict[str, float]
    floor: float | None
    floor_name: str

    @property
    def speedup(self) -> float:
        return min(self.peers.values()) / self.natloss


def run(contest: Contest, rounds: int = ROUNDS) -> Outcome:
    expected = contest.natloss()
    for name, peer in contest.peers.items():
        _require_agreement(peer(), expected, contest, name)
    del expected

    calls = [contest.natloss, *contest.peers.values(), *contest.floors]
    own, *rest = in_turns(calls, contest.calls_per_round, rounds=rounds)
    peers = dict(zip(contest.peers, rest, strict=False))
    floor = min(rest[len(peers) :], default=None)
    return Outcome(contest.work, contest.shape, own, peers, floor, contest.floor_name)


def in_turns(
    calls: list[Call],
    repeats: int = 1,
    fewest: int = FEWEST_ROUNDS,
    pause: float = PAUSE_SECONDS,
    rounds: int = ROUNDS,
) -> list[float]:
    """The median time of each."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, taken in zip(calls, times, strict=True):
            if len(taken) < fewest or sum(taken) < SECONDS_EACH:
                time.sleep(pause)
                taken.append(_time(call, repeats))
    return [statistics.median(taken) / repeats for taken in times]


def _time(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        result = call()
    elapsed = time.perf_counter() - start
    del result  # freeing a large gradient is not part of making it
    return elapsed


def _require_agreement(found: Any, expected: Any, contest: Contest, peer: str) -> None:
    if isinstance(expected, tuple):
        for part, expected_part in zip(found, expected, strict=True):
            _require_agreement(part, expected_part, contest, peer)
        return
    share, least = 1e-3, contest.absolute_tolerance
    if torch.is_tensor(expected) and expected.itemsize == 2:  # they may round to neighbours
        info = torch.finfo(expected.dtype)
        share, least = max(share, info.eps), max(least, info.eps * info.smallest_normal)
    found, expected = _as_array(found), _as_array(expected)
    gap = float(np.abs(found - expected).max())
    allowed = share * float(np.abs(expected).max()) + least
    if not gap <= allowed:
        raise SystemExit(f"{contest.work}, {contest.shape}: {peer} differs from natloss by {gap}")


def _as_array(result: Any) -> np.ndarray:
    is_half = torch.is_tensor(result) and result.itemsize == 2
    return np.asarray(result.float() if is_half else result)
