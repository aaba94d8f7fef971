"""A distribution that is known by a few classes in each row."""
# ruff: noqa: PLC0415 - `devices` imports torch

from __future__ import annotations

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from natloss import _engine
from natloss._distributions import axis_names, inputs
from natloss._distributions.wrappers import Scores
from natloss._kernels import arrays
from natloss._kernels.arrays import shape_of
from natloss._kernels.protocol import AnyArray


class TopK(Scores):
    """The log-probabilities of k classes in each row, as a server or a stored teacher gives them.

    A measure with a `TopK` is that measure on k + 1 outcomes: the listed classes, and "any other".
    The other side is gathered into the same outcomes, and its rest is summed directly. So KL is a
    lower bound on the whole KL, and equals it when every class is listed. Only the other side is
    differentiable. Two of these must list the same classes.

    As with `Probs`, a row must sum to 1 within 0.02. "Any other" has no one weight or value, so
    `class_weight`, smoothed or one-hot labels, `expectation` and the binary measures are refused.

    Args:
        log_probs: Of shape (..., k), in any order. They are those of the whole distribution, and
            are not renormalised.
        indices: The class of each, or -1 for an empty slot.
        rest: Of shape (...): the logarithm of the mass of all other classes. By default it is what
            the listed ones leave, which is mostly their rounding if they hold nearly everything.

    >>> teacher = TopK(np.log([0.5, 0.25]), [3, 0])
    >>> print(nl.kl_divergence(teacher, [0.25, 0.25, 0.25, 0.25], base=2).round(12))
    0.25
    """

    _FIELDS = (*Scores._FIELDS, "_indices", "_rest")
    _kind = "top_k"
    _indices: AnyArray
    _rest: AnyArray | None

    def __init__(
        self, log_probs: ArrayLike, indices: ArrayLike, *, rest: ArrayLike | None = None
    ) -> None:
        given = {"log_probs": log_probs, "indices": indices, "rest": rest}
        parts = _on_one_device(
            {
                name: inputs.as_constants(part, name, "a TopK is not differentiable")
                for name, part in given.items()
                if part is not None
            }
        )
        _check(**parts)
        names = axis_names.axes_of(log_probs) or axis_names.axes_of(indices)
        if names:
            axis_names.check_rows(len(names) - 1, log_probs=log_probs, indices=indices, rest=rest)
        self._set(
            _array=parts["log_probs"],
            _indices=parts["indices"],
            _rest=parts.get("rest"),
            _untyped=inputs.is_untyped(log_probs),
            # The last axis names the classes that the indices count, which only `top_k` knows.
            _names=names and (*names[:-1], None),
        )

    @property
    def log_probs(self) -> Any:
        """The log-probability of each listed class."""
        return self._array

    @property
    def indices(self) -> Any:
        """The listed classes."""
        return self._indices

    @property
    def rest(self) -> Any:
        """The logarithm of the mass of all other classes."""
        return _engine.default_rest(self._classes_last()) if self._rest is None else self._rest

    def _classes_last(self) -> AnyArray:
        """All its parts in one array, laid out as the kind "top_k" is."""
        parts = [self._array, self._indices]
        if self._rest is not None:
            parts.append(self._rest[..., None])
        if not arrays.is_tensor(self._array):
            return np.concatenate([part.astype(np.float64) for part in parts], -1)
        from natloss._kernels.portable import devices

        widest = devices.widest_float(self._array.device)
        return arrays.namespace(self._array).cat([part.to(widest) for part in parts], -1)

    def __len__(self) -> int:
        if self._array.ndim == 1:
            raise TypeError(f"{self!r} is one row, and has no length.")
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Self:
        """Index the batch axes."""
        key = rows if isinstance(rows, tuple) else (rows,)
        key = key if any(part is ... for part in key) else (*key, ...)
        try:
            return self._picked((*key, slice(None)))._changed(
                _indices=self._indices[(*key, slice(None))],
                _rest=None if self._rest is None else self._rest[key],
            )
        except IndexError as error:
            shape = self.shape[:-1]
            raise IndexError(f"{self!r} is indexed by rows, of shape {shape}: {error}") from None


def _on_one_device(parts: dict[str, AnyArray]) -> dict[str, AnyArray]:
    """Make tensors of all parts if any is one."""
    places = {name: part.device for name, part in parts.items() if arrays.is_tensor(part)}
    if not places:
        return parts
    device, *others = places.values()
    if any(other != device for other in others):
        found = ", but ".join(f"{name} is on {place}" for name, place in places.items())
        raise ValueError(f"{found}. Move one of them with .to(device).")
    from natloss._kernels.portable import devices

    return {name: devices.moved(part, device) for name, part in parts.items()}


def _check(log_probs: AnyArray, indices: AnyArray, rest: AnyArray | None = None) -> None:
    shape = shape_of(log_probs)
    if not shape or shape[-1] == 0 or shape_of(indices) != shape:
        raise ValueError(
            "TopK needs log_probs and indices of one shape, (..., k), with k at least 1, not "
            f"{shape} and {shape_of(indices)}. Pad a shorter list with the index -1."
        )
    if (arrays.is_float(indices) or arrays.type_of(indices) == "bool") and 0 not in shape:
        raise TypeError(
            f"indices must hold integers, not {arrays.type_of(indices)}. The log-probabilities "
            "come first, and their classes second."
        )
    if rest is not None and shape_of(rest) != shape[:-1]:
        raise ValueError(
            f"rest has shape {shape_of(rest)}, but the rows have shape {shape[:-1]}. Give one "
            "number for each row."
        )
