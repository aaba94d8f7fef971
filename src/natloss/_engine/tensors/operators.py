"""The operators `natloss::measure`, `gradients` and `top_k`, for compilers, tracers and transforms.

`measure` gives a call's results, and then each of `schema.SAVED` that its `wanted` asks for.
`gradients` gives one for each of `DIFFERENTIABLE`. A result that does not apply is empty.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from natloss._engine import selection
from natloss._engine.plans import backend_for, plan_for
from natloss._engine.tensors import batching, execution, higher_order, schema
from natloss._engine.tensors.conversion import as_tensor, for_backend, working_type
from natloss._engine.tensors.fused_forward_backward import new_row_totals, to_make_in_forward
from natloss._engine.tensors.schema import BEFORE_CALL, MOST_RESULTS, MOST_UPSTREAM, SAVED
from natloss._kernels.arrays import untraced
from natloss._kernels.protocol import ARRAYS, DIFFERENTIABLE, LABELS, Operands, Spec


def apply(spec: Spec, operands: Operands, run: Callable[..., Any]) -> tuple[Tensor, ...]:
    """Make a call through `run`, which is `natloss::measure` in some form."""
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        raise NotImplementedError("natloss does not support torch.jit.trace. Use torch.export.")
    early: tuple[str, ...] = ()
    if torch.is_grad_enabled() and not torch._C._are_functorch_transforms_active():
        named = zip(ARRAYS, operands.arrays(), strict=True)
        wanted = tuple([name for name, t in named if t is not None and t.requires_grad])
        early = to_make_in_forward(spec, operands, wanted, backend_for(operands.scores()), False)
    return tuple(run(*schema.packed(spec, operands, early)))[: schema.result_count(spec)]


def through_function(*arguments: Any) -> Any:
    """Call `natloss::measure` in an autograd function, as `torch.func` ignores its own rule."""
    return _Measure.apply(*arguments[: len(ARRAYS)], _Sealed(arguments[len(ARRAYS) :]))


def differentiate(
    spec: Spec, operands: Operands, upstream: Sequence[Tensor | None], wanted: Collection[str]
) -> dict[str, Tensor]:
    """Compute gradients with `natloss::gradients`, so that they can be differentiated in turn."""
    padding = [None] * (MOST_UPSTREAM - len(upstream))
    tensors = [*upstream, *padding, operands.row_totals, *operands.arrays()]
    has_tangent = higher_order.may_have_tangent(tensors)
    others = _Sealed(schema.packed(spec, operands, wanted)[len(ARRAYS) :])
    found = _Gradients.apply(*(higher_order.detached(tensors) if has_tangent else tensors), others)
    exact = {name: found[DIFFERENTIABLE.index(name)] for name in wanted}
    return (
        higher_order.attach_to_gradients(spec, operands, upstream, exact) if has_tangent else exact
    )


class _Sealed:
    """Arguments that `torch.func` is not to look into."""

    def __init__(self, others: tuple[Any, ...]) -> None:
        self.others = others


def _unsealed(arguments: Sequence[Any]) -> tuple[Any, ...]:
    return *arguments[:-1], *arguments[-1].others


@untraced
def _measure(*arguments: Any) -> tuple[Tensor, ...]:
    spec, operands, early = schema.unpacked(arguments)
    results, made = execution.forward(
        plan_for(spec, backend_for(operands.scores())), operands, early
    )
    found = [*results, *[None] * (MOST_RESULTS - len(results)), *map(made.get, SAVED)]
    return _as_promised(found, _measure_shapes(*map(_on_meta, arguments)), operands.scores())


def _measure_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    spec, operands, early = schema.unpacked(arguments)
    like, dtype = operands.scores(), working_type(spec)
    shape = operands.batch if spec.reduction == "none" else ()
    types = ([dtype] * MOST_UPSTREAM + [torch.int64])[: schema.result_count(spec)]
    results = [like.new_empty(shape, dtype=own) for own in types]
    if not spec.facts.outputs:
        results = [torch.empty_like(like, dtype=dtype)]
    shapes = [0] * (MOST_RESULTS - len(results))
    shapes += [operands.array(name).shape if name in early else 0 for name in DIFFERENTIABLE]
    totals = new_row_totals(operands) if "row_totals" in early else like.new_empty(0, dtype=dtype)
    return *results, *(like.new_empty(shape, dtype=dtype) for shape in shapes), totals


@untraced
def _gradients(*arguments: Any) -> tuple[Tensor, ...]:
    *upstream, totals = arguments[: len(BEFORE_CALL)]
    spec, operands, wanted = schema.unpacked(arguments[len(BEFORE_CALL) :])
    if totals is not None:
        operands = operands._replace(row_totals=totals.contiguous())
    plan = plan_for(spec, backend_for(operands.scores()))
    found = execution.backward(plan, operands, upstream[: spec.facts.outputs or 1], wanted)
    promised = _gradient_shapes(*map(_on_meta, arguments))
    return _as_promised(list(map(found.get, DIFFERENTIABLE)), promised, operands.scores())


def _gradient_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    _, operands, wanted = schema.unpacked(arguments[len(BEFORE_CALL) :])
    order = torch.contiguous_format if operands.has_head() else torch.preserve_format
    return tuple(
        torch.empty_like(operands.array(name), memory_format=order)
        if name in wanted
        else operands.scores().new_empty(0)
        for name in DIFFERENTIABLE
    )


@untraced
def _top_k(k: int, *arguments: Any) -> tuple[Tensor, ...]:
    spec, operands, _ = schema.unpacked(arguments)
    backend = backend_for(operands.q)
    return tuple(map(as_tensor, selection.select(spec, for_backend(operands, backend), k, backend)))


def _top_k_shapes(k: int, *arguments: Any) -> tuple[Tensor, ...]:
    spec, operands, _ = schema.unpacked(arguments)
    listed = operands.q.new_empty((*operands.batch, k), dtype=working_type(spec))
    return listed, torch.empty_like(listed, dtype=torch.int64), listed.new_empty(operands.batch)


def _on_meta(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    return torch.empty_strided(
        argument.shape, argument.stride(), dtype=argument.dtype, device="meta"
    )


def _as_promised(
    found: Sequence[Tensor | None], promised: Sequence[Tensor], like: Tensor
) -> tuple[Tensor, ...]:
    """Give results the strides that their shape function states, which compiled code relies on."""

    def conformed(tensor: Tensor | None, promise: Tensor) -> Tensor:
        if tensor is not None:
            steps = zip(promise.shape, tensor.stride(), promise.stride(), strict=True)
            if all(size < 2 or own == wanted for size, own, wanted in steps):
                return tensor.as_strided(promise.shape, promise.stride()).data
        fresh = torch.empty_like(promise, device=like.device)
        return fresh if tensor is None else fresh.copy_(tensor)

    return tuple(map(conformed, found, promised))


def _remember(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.spec, operands, ctx.early = schema.unpacked(inputs)
    ctx.numbers = operands[:3]
    ctx.save_for_backward(*operands.arrays(), *output[MOST_RESULTS:])
    ctx.mark_non_differentiable(*output[ctx.spec.facts.outputs or 1 :])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
    saved, needs = ctx.saved_tensors, ctx.needs_input_grad
    operands = Operands(*ctx.numbers, *saved[: len(ARRAYS)])
    made = {name: saved[len(ARRAYS) + SAVED.index(name)] for name in ctx.early}
    wanted, upstream = tuple(compress(ARRAYS, needs)), upstream[: ctx.spec.facts.outputs or 1]
    # Under `vmap`, a tensor does not show that it requires a gradient until now.
    if set(wanted) - set(DIFFERENTIABLE) or ("p" in wanted and ctx.spec.p in LABELS):
        raise ValueError(
            "a weight or label requires a gradient, but only distributions are differentiable. "
            "Detach it, or apply it with torch's own operators."
        )
    gradients = {}
    # An exported program may be given inputs that need more gradients than its examples did.
    if made.keys() >= set(wanted) and upstream[0] is not None and not torch.is_grad_enabled():
        for name in wanted:  # a trace cannot write to what it has saved
            scaled = torch.where(made[name] == 0, 0, made[name] * upstream[0])
            gradients[name] = scaled.to(operands.array(name).dtype)
    elif any(part is not None for part in upstream):
        operands = operands._replace(row_totals=made.get("row_totals"))
        gradients = differentiate(ctx.spec, operands, upstream, wanted)
    return *map(gradients.get, ARRAYS), *[None] * (len(needs) - len(ARRAYS))


def _remember_gradients(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.spec, operands, wanted = schema.unpacked(inputs[len(BEFORE_CALL) :])
    ctx.numbers = operands[:3]
    ctx.save_for_backward(*inputs[:MOST_UPSTREAM], *operands.arrays())
    ctx.mark_non_differentiable(*compress(output, [name not in wanted for name in DIFFERENTIABLE]))
    ctx.set_materialize_grads(False)


def _second_derivatives(ctx: Any, *directions: Tensor | None) -> tuple[Tensor | None, ...]:
    saved, needs = ctx.saved_tensors, ctx.needs_input_grad
    used = {n: part for n, part in zip(DIFFERENTIABLE, directions, strict=True) if part is not None}
    if not used:
        return (None,) * len(needs)
    operands = Operands(*ctx.numbers, *saved[MOST_UPSTREAM:])
    wanted = list(compress(ARRAYS, needs[len(BEFORE_CALL) :]))
    by_upstream, by_name = higher_order.second_derivatives(
        ctx.spec, operands, saved[:MOST_UPSTREAM], used, wanted
    )
    found = [*map(by_upstream.get, range(len(BEFORE_CALL))), *map(by_name.get, ARRAYS)]
    return *found, *[None] * (len(needs) - len(found))


class _Measure(torch.autograd.Function):
    generate_vmap_rule = True
    backward = staticmethod(_backward)

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return torch.ops.natloss.measure.default(*_unsealed(arguments))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _remember(ctx, _unsealed(inputs), output)


class _Gradients(torch.autograd.Function):
    generate_vmap_rule = True
    backward = staticmethod(_second_derivatives)

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return torch.ops.natloss.gradients.default(*_unsealed(arguments))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _remember_gradients(ctx, _unsealed(inputs), output)


_library = torch.library.Library("natloss", "DEF")


def _define(name: str, first: Sequence[str], results: int, real: Any, fake: Any, vmap: Any) -> None:
    _library.define(schema.declaration(name, first, results), tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"natloss::{name}", fake, lib=_library)
    torch.library.register_vmap(f"natloss::{name}", vmap, lib=_library)


_define("measure", (), MOST_RESULTS + len(SAVED), _measure, _measure_shapes, batching.measure)
_define(
    "gradients", BEFORE_CALL, len(DIFFERENTIABLE), _gradients, _gradient_shapes, batching.gradients
)
_define("top_k", ["SymInt k"], 3, _top_k, _top_k_shapes, batching.top_k)
torch.library.register_autograd(
    "natloss::measure", _backward, setup_context=_remember, lib=_library
)
torch.library.register_autograd(
    "natloss::gradients", _second_derivatives, setup_context=_remember_gradients, lib=_library
)
