"""A distribution written as a last linear layer, whose logits are never whole."""

from __future__ import annotations

from typing import Any, Self

from numpy.typing import ArrayLike

from natloss._distributions import axis_names, inputs
from natloss._distributions.axis_names import Axes
from natloss._distributions.wrappers import Scores
from natloss._kernels import arrays
from natloss._kernels.protocol import AnyArray, Head, Shape


class Linear(Scores):
    """The logits `features @ weight.T + bias`, made and used a block of rows at a time.

    It may stand on either side of any measure, or on both. Uncounted rows are dropped before the
    product. The others go in blocks of at least 128 rows, which on a CPU hold about 100 MiB of
    logits for each head. Under autocast its arrays are cast as a `torch.nn.Linear`'s would be.

    The logits cost one matrix product, and the gradients of a sum or mean two more, less one for a
    frozen factor. Results by row, `decompose` and calls under `torch.func` make the logits again
    in the backward pass. So does a checkpoint.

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
        given = {"features": features, "weight": weight} | ({} if bias is None else {"bias": bias})
        parts = [
            _as_autocast_would(inputs.outside_graph_if_no_grad(inputs.as_numbers(part, name)))
            for name, part in given.items()
        ]
        _check_shapes(*map(arrays.shape_of, parts))
        self._set(
            _array=parts[0],
            _head=Head(parts[1], None if bias is None else parts[2], round_logits),
            _untyped_parts=tuple(map(inputs.is_untyped, given.values())),
            _names=_names_of_logits(features, weight, bias, parts[0].ndim),
        )
        self._set_transform(temperature, softcap)

    @property
    def shape(self) -> Shape:
        """The shape of the logits."""
        return (*self._array.shape[:-1], self._head.weight.shape[0])

    @property
    def _float_types(self) -> list[Any]:
        parts = (self._array, self._head.weight, self._head.bias)
        untyped = enumerate(self._untyped_parts)
        return [None if is_untyped else arrays.float_type(parts[k]) for k, is_untyped in untyped]

    @property
    def _float_size(self) -> int:
        return max([0 if dtype is None else dtype.itemsize for dtype in self._float_types])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Self:
        """Index the batch axes."""
        if self._array.ndim == 1:
            raise IndexError(f"{self!r} is indexed by rows, and has no batch axis.")
        return super().__getitem__(rows)


def _names_of_logits(features: Any, weight: Any, bias: Any, ndim: int) -> Axes | None:
    """The names of the features' rows and of the classes. Refuses parts whose names disagree."""
    of_features = axis_names.axes_of(features, "features")
    of_weight = axis_names.axes_of(weight, "weight", strict=True)
    of_bias = axis_names.axes_of(bias, "bias", strict=of_weight is not None)
    if not (of_features or of_weight or of_bias):
        return None
    *rows, columns = of_features or (None,) * ndim
    classes, width = of_weight or (None, None)
    axis_names.check((columns,), "features", (width,), "weight", last="columns")
    axis_names.check((classes,), "weight", of_bias or (), "bias", last="classes")
    if of_bias and (classes is None or classes.names is None):
        classes = of_bias[0]
    return (*rows, classes)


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
    """Cast a tensor as autocast would cast the inputs of a `torch.nn.Linear`."""
    if not arrays.is_tensor(array) or not array.is_floating_point() or array.dtype.itemsize == 8:
        return array
    dtype = arrays.autocast_type(array.device)
    return array if dtype is None else array.to(dtype)
