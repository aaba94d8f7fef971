"""The ways to write down a categorical distribution."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike

from natloss._distributions import axis_names, inputs
from natloss._distributions.axis_names import Axes
from natloss._kernels import arrays
from natloss._kernels.protocol import AnyArray, Array, Head, Kind, Shape

_DEFAULTS = {"axis": -1, "temperature": 1, "round_logits": False, "smoothing": 0}


class _Wrapper(inputs.Wrapped):
    """An immutable array with its options. Its attributes are the format of its pickles."""

    #: The names of its attributes. In torch 2.11, `torch.compile` cannot read them from `vars`.
    _FIELDS: ClassVar[tuple[str, ...]] = ("_array", "_names")
    _array: AnyArray
    #: The names along each axis of `shape`, if the array came in a container that has some.
    _names: Axes | None = None

    @property
    def shape(self) -> Shape:
        """The shape of the wrapped array."""
        return tuple(self._array.shape)

    def _set(self, **attributes: Any) -> None:
        """Set attributes of a wrapper that is still being made."""
        for name, value in attributes.items():  # `torch.compile` may not trace `update`
            self.__dict__[name] = value

    def _changed(self, **attributes: Any) -> Self:
        """A copy in which these attributes are replaced."""
        other = object.__new__(type(self))
        other._set(**{name: getattr(self, name) for name in self._FIELDS} | attributes)
        return other

    def _picked(self, key: Any) -> Self:
        """A wrapper of `array[key]`, which is an array even if one element is picked."""
        array = self._array[key]
        if not arrays.is_tensor(array):
            array = np.asarray(array, self._array.dtype)
        names = self._names and axis_names.indexed(self._names, key)
        return self._changed(_array=array, _names=names)

    def __setattr__(self, name: str, value: Any = None) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is immutable: make a new one.")

    __delattr__ = __setattr__

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        self._refuse_unwrapping()

    def _describe(self, **options: Any) -> str:
        """The wrapper as its `repr` shows it, with the options that differ from their defaults."""
        given = "".join(
            f", {name}={value!r}"
            for name, value in options.items()
            if value is not None and (name not in _DEFAULTS or value != _DEFAULTS[name])
        )
        sort = "tensor" if arrays.is_tensor(self._array) else "array"
        contents = f"{arrays.type_of(self._array)} {sort} of shape {self.shape}"
        return f"{type(self).__name__}(<{contents}>{given})"


class Scores(_Wrapper):
    """A distribution that is written as a number for each class."""

    _FIELDS = (*_Wrapper._FIELDS, "_axis", "_untyped", "_temperature", "_softcap", "_head")
    _kind: ClassVar[Kind]
    _temperature: float = 1.0
    _softcap: float | None = None
    _head: Head | None = None
    #: The axis of the classes, counted from the end.
    _axis: int = -1
    #: Whether the array came as Python numbers, which have no precision of their own.
    _untyped: bool = False

    def _wrap(self, scores: Any, array: AnyArray, name: str, axis: int) -> None:
        if type(axis) is not int or axis != -1:
            self._set(_axis=_axis_from_end(axis, array, name))
        self.__dict__["_array"] = inputs.outside_graph_if_no_grad(array)
        if scores is not array:
            names = axis_names.axes_of(scores, strict=True)
            self._set(_untyped=inputs.is_untyped(scores), _names=names)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._set(**state)
        if not self.shape:
            self._set(_names=None)
        elif not isinstance(self._names, (tuple, type(None))):  # 0.1.0 kept a pandas index
            names: list[Any] = [None] * len(self.shape)
            position = 0 if self._head else min(self._axis % len(names), 1)
            names[self._axis] = axis_names.of_index(self._names, position)._replace(
                is_strict=True, variable="weight" if self._head else ""
            )
            self._set(_names=tuple(names))

    def _classes_last(self) -> AnyArray:
        return arrays.move_axis(self._array, self._axis, -1)

    @property
    def _rows_shape(self) -> Shape:
        """The shape with the class axis moved last."""
        return self.shape if self._axis == -1 else _moved_last(self.shape, self._axis)

    @property
    def _rows_names(self) -> Axes:
        """The names along each axis, with the class axis moved last. Empty if there are none."""
        return _moved_last(self._names, self._axis) if self._names else ()

    @property
    def _float_types(self) -> list[Any]:
        """The float type of each array, or None if it holds integers or Python's numbers."""
        return [None if self._untyped else arrays.float_type(self._array)]

    @property
    def _float_size(self) -> int:
        """The size in bytes of the widest of `_float_types`, or 0 if all are None."""
        dtype = None if self._untyped else arrays.float_type(self._array)
        return 0 if dtype is None else dtype.itemsize

    def _set_transform(self, temperature: float, softcap: float | None) -> None:
        if type(temperature) is float and temperature == 1 and softcap is None:
            return
        self._set(
            _temperature=inputs.positive_option(temperature, "temperature"),
            _softcap=None if softcap is None else inputs.positive_option(softcap, "softcap"),
        )

    def __len__(self) -> int:
        return len(self._classes_last())

    def __getitem__(self, rows: Any) -> Self:
        """Index the batch axes. In one dimension, index the elements, as binary forecasts."""
        if self._array.ndim <= 1:
            return self._picked(rows)
        key = rows if isinstance(rows, tuple) else (rows,)
        if not any(part is ... for part in key):
            key = (*key, ...)
        try:
            array = self._classes_last()[(*key, slice(None))]
        except IndexError as error:
            shape = self._rows_shape[:-1]
            raise IndexError(f"{self!r} is indexed by rows, of shape {shape}: {error}") from None
        axis = max(self._axis, -array.ndim)
        names = None
        if self._names:
            *batch, classes = self._rows_names
            batch = [*axis_names.indexed(tuple(batch), key)] or [None] * (array.ndim - 1)
            batch.insert(array.ndim + axis, classes)
            names = tuple(batch)
        return self._changed(_array=arrays.move_axis(array, -1, axis), _axis=axis, _names=names)

    def __repr__(self) -> str:
        rounds = self._head is not None and self._head.round_logits
        logits = {"temperature": self._temperature, "softcap": self._softcap}
        return self._describe(axis=self._axis, **logits, round_logits=rounds)


class _Masses(Scores):
    """A distribution that is written as non-negative numbers, to be divided by their sum."""

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        """The wrapped array, which scikit-learn looks at to choose how to split a target."""
        return np.asarray(arrays.as_numpy(self._array), dtype, copy=copy)


class Probs(_Masses):
    """Probabilities, with the classes on `axis`.

    Each row must sum to 1 within 0.02, and is read as divided by its sum, in gradients too.

    >>> Probs([[0.1, 0.9], [0.5, 0.5]])[0]
    Probs(<float64 array of shape (2,)>)
    """

    _kind = "probs"

    def __init__(self, p: ArrayLike, *, axis: int = -1) -> None:
        self._wrap(p, inputs.as_numbers(p, "p"), "p", axis)


class Counts(_Masses):
    """Non-negative weights, with the classes on `axis`. Each row is read as divided by its sum.

    >>> print(nl.entropy(Counts([5, 5, 5, 5]), base=2))
    2.0
    """

    _kind = "counts"

    def __init__(self, c: ArrayLike, *, axis: int = -1) -> None:
        self._wrap(c, inputs.as_numbers(c, "c"), "c", axis)


class Logits(Scores):
    """The distribution softmax(cap(z) / temperature), where cap(z) = softcap · tanh(z / softcap).

    Log-probabilities are logits too. A logit of -inf masks its class, with or without a cap.

    >>> print(nl.pmf(0, Logits([1.0, 1.0, -np.inf])))
    0.5
    """

    _kind = "logits"

    def __init__(
        self,
        z: ArrayLike,
        *,
        axis: int = -1,
        temperature: float = 1.0,
        softcap: float | None = None,
    ) -> None:
        self._wrap(z, inputs.as_numbers(z, "z"), "z", axis)
        self._set_transform(temperature, softcap)


class Labels(_Wrapper):
    """Observed classes, as the first argument of a measure.

    Args:
        y: Column numbers (integers, booleans or whole floats), or with `classes` any values.
        classes: The names of the other argument's columns, in order, or just their number.
        smoothing: The share of probability, from 0 to 1, that is spread evenly over all classes,
            masked ones included.
        ignore: A label whose rows are not counted. It is compared after widening, so a `uint8` 255
            is not -1. With `classes`, NaN also matches None and pandas' `NA`.

    >>> y = Labels(["cat", "?"], classes=["dog", "cat"], ignore="?")
    >>> nl.cross_entropy(y, [[0.75, 0.25], [0.5, 0.5]], base=2)
    array([2., 0.])
    """

    _FIELDS = (*_Wrapper._FIELDS, "_columns", "_classes", "_smoothing", "_ignore")
    _columns: Mapping[Hashable, int] | None = None
    _classes: int | None = None
    _smoothing: float = 0.0
    _ignore: Any = None

    def __init__(
        self,
        y: ArrayLike,
        *,
        classes: int | Iterable[Hashable] | None = None,
        smoothing: float = 0.0,
        ignore: Any = None,
    ) -> None:
        count, columns = _read_classes(classes)
        smoothing = inputs.real_option(smoothing, "smoothing")
        if not 0 <= smoothing <= 1:
            raise ValueError(f"smoothing must be from 0 to 1, not {smoothing}.")
        if columns is None:
            array = inputs.as_numbers(y, "y")
        else:  # as objects, or NumPy would turn the 1 of ["a", 1] into "1"
            array = inputs.as_array(y, "y", object if inputs.is_untyped(y) else None)
        self._set(
            _array=inputs.refuse_gradient(array, "y"),
            _columns=columns,
            _classes=count,
            _smoothing=smoothing,
            _ignore=None if ignore is None else _read_ignore(ignore, named=columns is not None),
            _names=None if y is array else axis_names.axes_of(y),
        )

    @classmethod
    def _of_integers(cls, y: Any, array: AnyArray) -> Self:
        """Wrap `y`, which has been read as an array of integers, without checking it again."""
        labels = object.__new__(cls)
        labels.__dict__["_array"] = array
        if y is not array:
            labels._set(_names=axis_names.axes_of(y))
        return labels

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, rows: Any) -> Self:
        return self._picked(rows)

    def __repr__(self) -> str:
        classes = self._classes if self._columns is None else list(self._columns)
        return self._describe(classes=classes, smoothing=self._smoothing, ignore=self._ignore)


def _moved_last(items: tuple[Any, ...], axis: int) -> tuple[Any, ...]:
    """Move the item at a negative index to the end of a tuple."""
    return items if axis == -1 else (*items[:axis], *items[axis + 1 :], items[axis])


def _axis_from_end(axis: Any, array: AnyArray, name: str) -> int:
    if isinstance(axis, bool) or not hasattr(axis, "__index__"):
        raise TypeError(f"axis must be one integer, the axis of the classes, not {axis!r}.")
    position = operator.index(axis)
    if not -array.ndim <= position < array.ndim:
        shape = arrays.shape_of(array)
        raise ValueError(f"axis {position} does not exist in {name}, of shape {shape}.")
    return position - array.ndim if position >= 0 else position


def _as_python(value: Any) -> Any:
    """Unwrap an array of no axes to its Python value, unless it is a date or a duration."""
    if isinstance(value, (int, float)) or getattr(value, "shape", None) != ():
        return value.item() if isinstance(value, np.float64) else value
    is_time = not arrays.is_tensor(value) and np.asarray(value).dtype.kind in "mM"
    return value if is_time else value.item()


def _read_classes(classes: Any) -> tuple[int | None, dict[Hashable, int] | None]:
    if classes is None:
        return None, None
    classes = _as_python(classes)
    if isinstance(classes, int) and not isinstance(classes, bool):
        if classes < 1:
            raise ValueError(f"classes must be at least 1, not {classes}.")
        return classes, None
    is_unordered = isinstance(classes, (set, frozenset, Mapping))
    if is_unordered or isinstance(classes, (str, bytes)) or not isinstance(classes, Iterable):
        raise TypeError(
            "classes must list the names of the columns in order, or be their number, "
            f"not {classes!r:.60}."
        )
    if hasattr(classes, "__array__"):
        array = arrays.as_numpy(inputs.as_array(classes, "classes"))
        classes = array if array.dtype.kind in "mM" else array.tolist()
    columns: dict[Hashable, int] = {}
    for column, name in enumerate(classes):
        if not isinstance(name, Hashable):
            raise TypeError(f"classes must be a flat list of names, but holds {name!r:.60}.")
        if columns.setdefault(name, column) != column:
            raise ValueError(f"classes holds {name!r} twice: name each column once.")
    if not columns:
        raise ValueError("classes is empty: name each column, in order.")
    return len(columns), columns


def _read_ignore(ignore: Any, *, named: bool) -> Any:
    ignore = _as_python(ignore)
    if not isinstance(ignore, Hashable) or isinstance(ignore, tuple):
        raise TypeError(f"ignore must be one label, not {ignore!r:.60}.")
    if not named and not isinstance(ignore, (int, float)):
        raise TypeError(f"ignore must be a number, as the labels are, not {ignore!r:.60}.")
    return ignore
