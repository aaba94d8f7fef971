"""What the solvers share: the record of a fit, and what counts as progress."""

from __future__ import annotations

from dataclasses import dataclass, field

from natloss._reporting.progress import Show

# Progress is judged as a share of the objective, or of this: separable classes take it to 0.
_SMALL_OBJECTIVE = 0.1
#: A solver that stalls short of the minimum starts again in new variables, up to so many times.
ROUNDS = 3


@dataclass
class Progress:
    """The objective after each iteration or epoch, and the limits that end a fit."""

    tol: float
    max_iter: int
    show: Show
    curve: list[float] = field(default_factory=list)

    @property
    def iterations_left(self) -> int:
        return self.max_iter - len(self.curve)

    def record(self, value: float) -> None:
        self.curve.append(value)
        done = len(self.curve)
        self.show(done / self.max_iter, f"{done} of at most {self.max_iter}, loss {value:.6g}")

    def is_significant(self, gain: float, value: float, share: float | None = None) -> bool:
        """Whether a gain exceeds this share of the objective's value. The default is `tol`."""
        return gain > (share or self.tol) * max(value, _SMALL_OBJECTIVE)
