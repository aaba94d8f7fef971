"""The ways to write down a categorical distribution."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike

from natloss import _arrays, _class_names, _inputs
from natloss._kernels.protocol import AnyArray, Array, Head, Kind, Shape


class _Wrapper(_inputs.Wrapped):
    """Pickles hold the instance dictionary, so its keys are a stored format."""

    #: The names of its attributes. In torch 2.11, `torch.compile` cannot read them from `vars`.
    _FIELDS: ClassVar[tuple[str, ...]]
    _array: AnyArray

    @property
    def shape(self) -> Shape:
        """The shape of the wrapped array."""
        return _arrays.shape_of(self._array)

    def _set(self, **attributes: Any) -> None:
        """Set attributes of a wrapper that is still being made."""
        for name, value in attributes.items():  # `torch.compile` may not trace `update`
            self.__dict__[name] = value

    def _changed(self, **attributes: Any) -> Self:
        """A copy in which these attributes are replaced."""
        other = object.__new__(type(self))
        other._set(**{name: getattr(self, name) for name in self._FIELDS} | attributes)
        return other

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is immutable: make a new one.")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is immutable: make a new one.")

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        self._refuse_unwrapping()

    def _describe(self, options: Mapping[str, tuple[Any, Any]]) -> str:
        given = "".join(
            f", {name}={value!r}"
            for name, (value, default) in options.items()
            if value is not default and (default is None or value != default)
        )
        sort = "tensor" if _arrays.is_tensor(self._array) else "array"
        held = f"{_arrays.type_of(self._array)} {sort} of shape {self.shape}"
        return f"{type(self).__name__}(<{held}>{given})"


class Scores(_Wrapper):
    """A number for each class."""

    _FIELDS: ClassVar[tuple[str, ...]] = (
        "_array",
        "_axis",
        "_untyped",
        "_names",
        "_temperature",
        "_softcap",
        "_head",
    )
    _kind: ClassVar[Kind]
    _temperature: float = 1.0
    _softcap: float | None = None
    _head: Head | None = None
    #: Counted from the end, as broadcasting counts.
    _axis: int
    #: It came as Python numbers.
    _untyped: bool
    #: pandas' labels for the classes.
    _names: Any

    def _wrap(self, scores: Any, array: AnyArray, name: str, axis: int) -> None:
        if type(axis) is not int or axis != -1:
            axis = _axis_from_end(axis, array, name)
        is_converted = scores is not array
        self._set(
            _array=_inputs.held(array),
            _axis=axis,
            _untyped=is_converted and _inputs.is_untyped(scores),
            _names=_class_names.names_on(scores, axis) if is_converted else None,
        )

    def _classes_last(self) -> AnyArray:
        return _arrays.move_axis(self._array, self._axis, -1)

    @property
    def _rows_shape(self) -> Shape:
        """The batch axes, then the classes."""
        shape, axis = self.shape, self._axis
        return shape if axis == -1 else (*shape[:axis], *shape[axis + 1 :], shape[axis])

    @property
    def _float_types(self) -> list[Any]:
        """The type of each array, or None for integers and Python's numbers, which have no say."""
        return [None if self._untyped else _arrays.float_type(self._array)]

    def _set_transform(self, temperature: float, softcap: float | None) -> None:
        self._set(
            _temperature=_inputs.positive_option(temperature, "temperature"),
            _softcap=None if softcap is None else _inputs.positive_option(softcap, "softcap"),
        )

    def __len__(self) -> int:
        return len(self._classes_last())

    def __getitem__(self, rows: Any) -> Self:
        """Index the batch axes. In one dimension, index the elements, as binary forecasts."""
        if self._array.ndim <= 1:
            names = None if self._names is None else self._names[rows]
            return self._changed(_array=_picked(self._array, rows), _names=names)
        key = rows if isinstance(rows, tuple) else (rows,)
        if not any(part is ... for part in key):
            key = (*key, ...)
        try:
            array = self._classes_last()[(*key, slice(None))]
        except IndexError as error:
            shape = self._rows_shape[:-1]
            raise IndexError(f"{self!r} is indexed by rows, of shape {shape}: {error}") from None
        axis = max(self._axis, -array.ndim)
        return self._changed(_array=_arrays.move_axis(array, -1, axis), _axis=axis)

    def __repr__(self) -> str:
        return self._describe(
            {
                "axis": (self._axis, -1),
                "temperature": (self._temperature, 1.0),
                "softcap": (self._softcap, None),
                "round_logits": (self._head is not None and self._head.round_logits, False),
            }
        )


class _Masses(Scores):
    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        """scikit-learn looks at a target as an array, to choose how to split it."""
        return np.asarray(_arrays.as_numpy(self._array), dtype, copy=copy)


class Probs(_Masses):
    """Probabilities, with the classes on `axis`.

    Each row must sum to 1 within 0.02, and is read as divided by its sum, in gradients too.

    >>> Probs([[0.1, 0.9], [0.5, 0.5]])[0]
    Probs(<float64 array of shape (2,)>)
    """

    _kind = "probs"

    def __init__(self, p: ArrayLike, *, axis: int = -1) -> None:
        self._wrap(p, _inputs.as_numbers(p, "p"), "p", axis)


class Counts(_Masses):
    """Non-negative weights, with the classes on `axis`. Each row is read as divided by its sum.

    >>> print(nl.entropy(Counts([5, 5, 5, 5]), base=2))
    2.0
    """

    _kind = "counts"

    def __init__(self, c: ArrayLike, *, axis: int = -1) -> None:
        self._wrap(c, _inputs.as_numbers(c, "c"), "c", axis)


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
        self._wrap(z, _inputs.as_numbers(z, "z"), "z", axis)
        self._set_transform(temperature, softcap)


class Labels(_Wrapper):
    """Observed classes, as the first argument of a measure.

    Args:
        y: Column numbers (integers, booleans or whole floats), or with `classes` any values.
        classes: The names of the other argument's columns, in order, or just their number.
        smoothing: The share of probability, from 0 to 1, that is spread evenly over all classes.
        ignore: A label whose rows are not counted. It may be NaN.

    >>> y = Labels(["cat", "?"], classes=["dog", "cat"], ignore="?")
    >>> nl.cross_entropy(y, [[0.75, 0.25], [0.5, 0.5]], base=2)
    array([2., 0.])
    """

    _FIELDS = ("_array", "_columns", "_classes", "_smoothing", "_ignore")
    _columns: Mapping[Hashable, int] | None
    _classes: int | None
    _smoothing: float
    _ignore: Any

    def __init__(
        self,
        y: ArrayLike,
        *,
        classes: int | Iterable[Hashable] | None = None,
        smoothing: float = 0.0,
        ignore: Any = None,
    ) -> None:
        count, columns = _read_classes(classes)
        smoothing = _inputs.real_option(smoothing, "smoothing")
        if not 0 <= smoothing <= 1:
            raise ValueError(f"smoothing must be from 0 to 1, not {smoothing}.")
        if columns is None:
            array = _inputs.as_numbers(y, "y")
        else:  # as objects, or NumPy would turn the 1 of ["a", 1] into "1"
            array = _inputs.as_array(y, "y", object if _inputs.is_untyped(y) else None)
        self._set(
            _array=_inputs.refuse_gradient(array, "y"),
            _columns=columns,
            _classes=count,
            _smoothing=smoothing,
            _ignore=None if ignore is None else _read_ignore(ignore, named=columns is not None),
        )

    @classmethod
    def _of_integers(cls, array: AnyArray) -> Self:
        """For an array that has been read already. It can have no gradient."""
        labels = object.__new__(cls)
        labels._set(_array=array, _columns=None, _classes=None, _smoothing=0.0, _ignore=None)
        return labels

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, rows: Any) -> Self:
        return self._changed(_array=_picked(self._array, rows))

    def __repr__(self) -> str:
        classes = self._classes if self._columns is None else list(self._columns)
        return self._describe(
            {
                "classes": (classes, None),
                "smoothing": (self._smoothing, 0.0),
                "ignore": (self._ignore, None),
            }
        )


def _picked(array: AnyArray, rows: Any) -> AnyArray:
    """An array, even if one element is picked."""
    return array[rows] if _arrays.is_tensor(array) else np.asarray(array[rows], array.dtype)


def _axis_from_end(axis: Any, array: AnyArray, name: str) -> int:
    if isinstance(axis, bool) or not hasattr(axis, "__index__"):
        raise TypeError(f"axis must be one integer, the axis of the classes, not {axis!r}.")
    position = operator.index(axis)
    if not -array.ndim <= position < array.ndim:
        shape = _arrays.shape_of(array)
        raise ValueError(f"axis {position} does not exist in {name}, of shape {shape}.")
    return position - array.ndim if position >= 0 else position


def _as_python(value: Any) -> Any:
    """The Python value in an array of no axes. Times stay: they could become integers."""
    if isinstance(value, int | float) or getattr(value, "shape", None) != ():
        return value.item() if isinstance(value, np.float64) else value
    is_time = not _arrays.is_tensor(value) and np.asarray(value).dtype.kind in "mM"
    return value if is_time else value.item()


def _read_classes(classes: Any) -> tuple[int | None, dict[Hashable, int] | None]:
    if classes is None:
        return None, None
    classes = _as_python(classes)
    if isinstance(classes, int) and not isinstance(classes, bool):
        if classes < 1:
            raise ValueError(f"classes must be at least 1, not {classes}.")
        return classes, None
    is_unordered = isinstance(classes, set | frozenset | Mapping)
    if is_unordered or isinstance(classes, str | bytes) or not isinstance(classes, Iterable):
        raise TypeError(
            "classes must list the names of the columns in order, or be their number, "
            f"not {classes!r:.60}."
        )
    if hasattr(classes, "__array__"):
        array = _arrays.as_numpy(_inputs.as_array(classes, "classes"))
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
    if not named and not isinstance(ignore, int | float):
        raise TypeError(f"ignore must be a number, as the labels are, not {ignore!r:.60}.")
    return ignore
