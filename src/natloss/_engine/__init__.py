"""Plans and runs calls. The rooms above use the engine through this module alone.

A call is a `Spec` and its `Operands`. Results are arrays of the same sort as the operands.
"""
# ruff: noqa: PLC0415 - the tensor engine imports torch

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from natloss._engine import direct, evaluation, linear, selection
from natloss._engine.faults import explain, listed
from natloss._engine.plans import plan_for
from natloss._engine.top_k import listing
from natloss._kernels import arrays, labels
from natloss._kernels.protocol import AnyArray, Array, Operands, Result, Spec, Upstream

__all__ = [
    "default_rest",
    "evaluate",
    "evaluate_with_gradient",
    "exponential_of",
    "listed",
    "one_hot",
    "prepare_repeated",
    "select",
    "visit_logits",
]


def evaluate(spec: Spec, operands: Operands) -> tuple[Any, ...]:
    """Each output of the measure, reduced as the spec asks."""
    if not (arrays.is_tensor(operands.q) or arrays.any_tensor(operands.arrays())):
        return _evaluate_arrays(spec, operands)
    import natloss._engine.tensors as tensors  # `from` would take twice as long

    if results := tensors.direct.apply(spec, operands):
        return results
    if arrays.any_distributed(operands.arrays()):
        from natloss._engine import sharded

        return sharded.evaluate(spec, operands)
    return tensors.evaluate(spec, operands)


@arrays.untraced
def _evaluate_arrays(spec: Spec, operands: Operands) -> tuple[Any, ...]:
    short = direct.plan_for(spec, operands, direct.NUMPY)
    if short and (found := short.run(operands)):
        return tuple(found[0] if operands.batch else [value[()] for value in found[0]])
    return _rounded(evaluation.values(plan_for(spec, "numba"), operands), spec)


def evaluate_with_gradient(spec: Spec, operands: Operands) -> tuple[Any, list[Array]]:
    """The loss of a NumPy call, and the gradients of its sum by q and by any weight and bias."""
    short = direct.plan_for(spec, operands, direct.NUMPY)
    if short and "q" in short.gradients and (found := short.run(operands, "q")):
        return found[0][0], [found[1]]
    wanted = [name for name in ("q", "q_weight", "q_bias") if operands.array(name) is not None]
    plan = plan_for(spec, "numba")
    values, gradients = evaluation.gradients(plan, operands, wanted, with_values=True)
    return _rounded(values, spec)[0], [gradients[name] for name in wanted]


def exponential_of(spec: Spec, operands: Operands) -> Any:
    """The exponential of a reduced value. For NumPy, it is taken before any rounding."""
    if arrays.any_tensor(operands.arrays()):
        return evaluate(spec, operands)[0].exp()
    return _exponential_of_arrays(spec, operands)


@arrays.untraced
def _exponential_of_arrays(spec: Spec, operands: Operands) -> Any:
    (value,) = evaluation.values(plan_for(spec, "numba"), operands)
    try:
        return evaluation.to_working_type(math.exp(value), spec)
    except OverflowError:
        return evaluation.to_working_type(math.inf, spec)


def one_hot(spec: Spec, operands: Operands) -> AnyArray:
    """A one-hot row for each label of a call whose only argument is labels."""
    if arrays.any_distributed(operands.arrays()):
        raise NotImplementedError("one_hot does not take a DTensor. Pass y.to_local().")
    if arrays.is_tensor(operands.p):
        from natloss._engine import tensors

        return tensors.one_hot(spec, operands)
    return _one_hot_array(spec, operands)


@arrays.untraced
def _one_hot_array(spec: Spec, operands: Operands) -> Array:
    assert operands.classes is not None
    columns = labels.encode(spec.p, operands.p.reshape(-1), operands.options, operands.classes)
    if (unknown := columns == labels.UNKNOWN).any():
        raise ValueError(explain(spec, operands, int(unknown.argmax())))
    rows = np.zeros((columns.size, operands.classes), spec.dtype)
    rows[np.arange(columns.size), columns] = 1
    return rows.reshape(*operands.batch, operands.classes)


def select(spec: Spec, operands: Operands, k: int) -> Sequence[AnyArray]:
    """The `log_probs`, `indices` and `rest` of the k likeliest classes in each row of q."""
    if arrays.any_distributed(operands.arrays()):
        raise NotImplementedError("top_k does not take a DTensor. Pass whole rows, by to_local().")
    if arrays.any_tensor(operands.arrays()):
        from natloss._engine import tensors

        return tensors.select(spec, operands, k)
    return arrays.untraced(selection.select)(spec, operands, k, "numba")


@np.errstate(all="ignore")
def default_rest(packed: AnyArray) -> AnyArray:
    """The logarithm of what the listed classes leave, in each row of the kind "top_k"."""
    return listing.rest_of(packed)


def prepare_repeated(
    spec: Spec, operands: Operands, wanted: Collection[str], scale: float
) -> Callable[[], tuple[Result, dict[str, Array]]]:
    """Make a function that gives a head's sums and `scale` times their gradients, for a solver.

    The weight and bias may be changed in place between its calls, which reuse their memory. All
    features must be finite, as no row is dropped.
    """
    loop = linear.Loop(operands, spec.dtype, wanted)
    return lambda: linear.measure(plan_for(spec, "numba"), loop, Upstream(scale))


def visit_logits(
    operands: Operands, dtype: np.dtype[Any], visit: Callable[[Array, list[Any]], None]
) -> None:
    """Call `visit` with each block's row numbers and logits, p's first, from any thread.

    The operands are tensors whose rows lie along one axis. Each head's product is made once, and
    two heads may differ in their classes. No gradient is recorded.
    """
    from natloss._engine import tensors

    tensors.visit_logits(operands, dtype, visit)


def _rounded(values: tuple[Any, ...], spec: Spec) -> tuple[Any, ...]:
    if spec.reduction == "none":
        return values
    return tuple([evaluation.to_working_type(total, spec) for total in values])
