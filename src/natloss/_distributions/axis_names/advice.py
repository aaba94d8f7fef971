"""Writes the code that mends a disagreement of names, in the library that each argument came from.

The code stands on indented lines. It calls the arguments by their names, and means the containers
themselves, before any wrapper.
"""

from __future__ import annotations

from natloss._distributions.axis_names.axes import Axis, are_indexes, keys_of

_LONGEST_LITERAL = 12
_PARTS_OF_LINEAR = ("weight", "bias")


def for_reordered(a: Axis, b: Axis) -> str:
    """Advice for the same names in another order."""
    fixed, moved = _fixed_and_moved(a, b)
    if not _is_unique(moved):
        return f"Names repeat, so they cannot be aligned. {_by_position(a, b)}"
    lead, (x, y) = "To align them", (fixed.variable, moved.variable)
    if moved.library == "list":
        lead, code = f"{lead}, pass these classes to Labels", f"classes = list({_names(fixed)})"
    elif literal := _literal_order(fixed, moved):
        code = _reindexed(moved, literal)
    elif _can_use_align(fixed, moved):
        code = f'{x}, {y} = {x}.align({y}, join="left", axis={moved.position})'
    else:
        code = _reindexed(moved, _names(fixed))
    if y[2:] in _PARTS_OF_LINEAR:  # p_weight, as both sides are layers
        lead += ", reorder that layer's weight and bias alike"
    return f"{lead}:{_lines(code)}\n{_by_position(a, b)}"


def for_other_names(a: Axis, b: Axis, fills: tuple[str, str] | None) -> str:
    """Advice for two different sets of classes. It is empty if no code can mend them."""
    by_position = _by_position(a, b) if len(a.names) == len(b.names) else ""
    is_renamed = by_position and set(keys_of(a.names)).isdisjoint(keys_of(b.names))
    if is_renamed or fills is None or not (are_indexes(a, b) and _is_unique(a) and _is_unique(b)):
        return by_position and f"Give them the same names. {by_position}"
    code = _lines(
        f"names = {_names(a)}.union({_names(b)}, sort=False)",
        _reindexed(a, "names", f", fill_value={fills[0]}"),
        _reindexed(b, "names", f", fill_value={fills[1]}"),
    )
    return f"To align them, with no mass on a class that one lacks:{code}\n{by_position}".strip()


def for_transposed(pairs: list[tuple[Axis, Axis]]) -> str:
    """Advice for xarray dimensions in another order, where either argument may be at fault."""
    options = [_transposed(pairs), _transposed([(y, x) for x, y in pairs])]
    return "Transpose the one whose axes are out of place:" + "\nor:".join(
        _lines(code) for code in options if code
    )


def _transposed(pairs: list[tuple[Axis, Axis]]) -> str:
    """The code that gives the second container the first's order, if that would change it."""
    dims, variable = pairs[-1][1].dims, pairs[-1][1].variable
    partners = {y.position: x.dims[x.position] for x, y in pairs if y.variable == variable}
    wanted = {position: dim for position, dim in partners.items() if dim in dims}
    others = (dim for dim in dims if dim not in wanted.values())
    order = tuple(wanted[k] if k in wanted else next(others) for k in range(len(dims)))
    return f"{variable} = {variable}.transpose({', '.join(map(repr, order))})" * (order != dims)


def _fixed_and_moved(a: Axis, b: Axis) -> tuple[Axis, Axis]:
    """The axis that keeps its order, and the axis that the advice reorders.

    The second moves, unless the first is a weight or the second a layer's classes.
    """
    is_layer = b.variable in _PARTS_OF_LINEAR and a.variable not in _PARTS_OF_LINEAR
    return (b, a) if is_layer or a.variable.endswith("_weight") else (a, b)


def _by_position(a: Axis, b: Axis) -> str:
    """Advice for someone who does want the two paired by position."""
    axis = b if a.library == "list" else _fixed_and_moved(a, b)[1]
    name = axis.variable
    bare = f"np.asarray({name})" if axis.library == "pyarrow" else f"{name}.to_numpy()"
    return f"If they are already in the right order, drop the names:{_lines(f'{name} = {bare}')}"


def _is_unique(axis: Axis) -> bool:
    if are_indexes(axis, axis):
        return bool(axis.names.is_unique)
    return len(set(keys_of(axis.names))) == len(axis.names)


def _literal_order(fixed: Axis, moved: Axis) -> str:
    """The names to move, written out in order, where that is needed or is plainer than code."""
    if are_indexes(fixed, moved) and fixed.names.dtype == moved.names.dtype:
        return ""
    own = dict(zip(keys_of(moved.names), moved.names, strict=True))
    ordered = [own.get(key) for key in keys_of(fixed.names)]
    if not all(type(name) in (str, int, bool) for name in ordered):
        return ""
    # No library finds 1 under "1", and pandas does not find it under True.
    is_respelled = any(type(x) is not type(y) for x, y in zip(ordered, fixed.names, strict=True))
    is_short = fixed.library == "list" and len(ordered) <= _LONGEST_LITERAL
    return repr(ordered) if is_respelled or is_short else ""


def _can_use_align(a: Axis, b: Axis) -> bool:
    """Whether pandas' `align` can put both axes in one order."""
    return all(
        x.library == "pandas" and x.position == a.position and x.names.nlevels == 1 for x in (a, b)
    )


def _names(axis: Axis) -> str:
    """The code that gives the names along an axis."""
    match axis.library:
        case "list":
            return axis.variable
        case "xarray":
            return f"{axis.variable}.indexes[{axis.dims[axis.position]!r}]"
        case "polars struct":
            return f"{axis.variable}.struct.fields"
        case "pyarrow":
            return f"{axis.variable}.column_names"
        case _:
            return f"{axis.variable}.{('index', 'columns')[axis.position]}"


def _reindexed(axis: Axis, names: str, fill: str = "") -> str:
    """The code that puts an axis in the order of some names."""
    as_list = names if names.startswith("[") else f"list({names})"
    match axis.library:
        case "pandas":
            call = f"reindex({('index', 'columns')[axis.position]}={names}{fill})"
        case "xarray":
            call = f"reindex({{{axis.dims[axis.position]!r}: {as_list}}}{fill})"
        case "polars struct":
            call = f"struct.unnest().select({as_list}).to_struct()"
        case _:
            call = f"select({as_list})"
    return f"{axis.variable} = {axis.variable}.{call}"


def _lines(*code: str) -> str:
    return "".join(f"\n    {line}" for line in code)
