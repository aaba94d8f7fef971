"""A distribution written as a last linear layer, whose logits are never whole."""

from __future__ import annotations

from typing import Any, Self

from numpy.typing import ArrayLike

from natloss import _arrays, _class_names, _inputs
from natloss._distributions import Scores
from natloss._kernels.protocol import AnyArray, Head, Shape


class Linear(Scores):
    """The logits `features @ weight.T + bias`, made and used a block of rows at a time.

    Args:
        features: Of shape (..., width).
        weight: Of shape (classes, width), as `torch.nn.Linear` holds it.
        bias: Of shape (classes,). An entry of -inf masks its class.
        temperature: As for `Logits`.
        softcap: As for `Logits`.
        round_logits: If the features and weight have one half-precision type, round the logits to
            it, as an unfused layer would. Otherwise they stay in float32.

    >>> q = Linear([[1.0, 1.0]], [[1.0, 1.0], [0.0, 0.0]])
    >>> q.shape, nl.cross_entropy([0], q).round(6)
    ((1, 2), array([0.126928]))
    """

    _FIELDS = (*Scores._FIELDS, "_untyped_parts")
    _kind = "logits"
    _head: Head
    #: For the features, the weight and any bias: whether it came as Python numbers.
    _untyped_parts: tuple[bool, ...]

    def __init__(
        self,
        features: ArrayLike,
        weight: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        temperature: float = 1.0,
        softcap: float | None = None,
        round_logits: bool = False,
    ) -> None:
        if not isinstance(round_logits, bool):
            raise TypeError(f"round_logits must be True or False, not {round_logits!r:.60}.")
        if hasattr(weight, "in_features"):
            raise TypeError("weight is a whole layer. Pass its weight and its bias.")
        given = [features, weight] if bias is None else [features, weight, bias]
        names = zip(given, ("features", "weight", "bias"), strict=False)
        arrays = [
            _as_autocast_would(_inputs.held(_inputs.as_numbers(part, name))) for part, name in names
        ]
        _check_shapes(*map(_arrays.shape_of, arrays))
        classes = _class_names.names_on(weight, 0)
        _class_names.require_same(classes, "weight", _class_names.names_on(bias, 0), "bias")
        self._set(
            _array=arrays[0],
            _head=Head(arrays[1], None if bias is None else arrays[2], round_logits),
            _axis=-1,
            _untyped=False,
            _untyped_parts=tuple(map(_inputs.is_untyped, given)),
            _names=classes,
        )
        self._set_transform(temperature, softcap)

    @property
    def shape(self) -> Shape:
        """The shape of the logits."""
        return (*self._array.shape[:-1], self._head.weight.shape[0])

    @property
    def _float_types(self) -> list[Any]:
        arrays: list[Any] = [self._array, self._head.weight, self._head.bias]
        parts = zip(arrays, self._untyped_parts, strict=False)
        return [None if untyped else _arrays.float_type(array) for array, untyped in parts]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Self:
        """Index the batch axes."""
        if self._array.ndim == 1:
            raise IndexError(f"{self!r} is indexed by rows, and has no batch axis.")
        return super().__getitem__(rows)


def _check_shapes(features: Shape, weight: Shape, bias: Shape | None = None) -> None:
    if len(weight) != 2 or not features:
        raise ValueError(
            f"Linear needs features of shape (..., width) and a weight of shape (classes, width), "
            f"not {features} and {weight}."
        )
    if features[-1] != weight[1]:
        fix = "Pass weight.T." if features[-1] == weight[0] else "Pass the last layer's own input."
        raise ValueError(
            f"features, of shape {features}, have width {features[-1]}, but weight, of shape "
            f"(classes, width) = {weight}, has width {weight[1]}. {fix}"
        )
    if weight[0] == 0:
        raise ValueError(f"weight has no classes: its shape is {weight}.")
    if bias is not None and bias != weight[:1]:
        raise ValueError(
            f"bias has shape {bias}, but weight has {weight[0]} classes. Give one for each."
        )


def _as_autocast_would(array: AnyArray) -> AnyArray:
    """The layer that this stands for would have its inputs cast."""
    if not _arrays.is_tensor(array) or not array.is_floating_point() or array.dtype.itemsize == 8:
        return array
    dtype = _arrays.autocast_type(array.device)
    return array if dtype is None else array.to(dtype)
