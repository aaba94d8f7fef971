"""The operators `natloss::measure` and `natloss::gradients`, for compilers, tracers and transforms.

Each takes a call's tensors first and its options last. A result that does not apply is empty.
`measure` gives the call's results, and then what it makes for the backward pass if its `wanted`
asks: each gradient, and the rows' totals. `gradients` takes those totals after its options.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from natloss._arrays import untraced
from natloss._engine.jobs import ARRAYS, DIFFERENTIABLE
from natloss._engine.tensors import batching, early, execution
from natloss._engine.tensors.call import (
    CALL_TYPES,
    TENSOR_NAMES,
    Call,
    Tensors,
    first_of,
    has_head,
)
from natloss._engine.tensors.execution import MOST_RESULTS, MOST_UPSTREAM, Gradients
from natloss._kernels.protocol import NORMALISERS

_BEFORE_TOTALS = ARRAYS + MOST_UPSTREAM + 1 + len(Call._fields)


def apply(call: Call, tensors: Tensors) -> tuple[Tensor, ...]:
    is_transformed = torch._C._are_functorch_transforms_active()
    wanted = [tensor is not None and tensor.requires_grad for tensor in tensors[:DIFFERENTIABLE]]
    records = torch.is_grad_enabled() and not is_transformed
    if records and early.should_save_row_totals(call, tensors, wanted):
        wanted = [False] * DIFFERENTIABLE + [True]
    elif not records or not early.should_compute_gradient_in_forward(
        call, tensors, wanted, reads_upstream=False
    ):
        wanted = [False] * DIFFERENTIABLE
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        raise NotImplementedError("natloss does not support torch.jit.trace. Use torch.export.")
    if not torch.compiler.is_compiling():
        run = through_function
    elif is_transformed:
        from natloss._engine.tensors.compiled import through_function as run  # noqa: PLC0415
    else:
        run = torch.ops.natloss.measure.default
    return tuple(run(*tensors, wanted, *call)[: call.results])


def through_function(*arguments: Any) -> Any:
    """`torch.func` does not see an operator's own autograd rule."""
    return _Measure.apply(*arguments[:ARRAYS], _Sealed(arguments[ARRAYS:]))


def differentiate(
    call: Call,
    tensors: Tensors,
    upstream: Sequence[Tensor | None],
    wanted: Sequence[bool],
    row_totals: Tensor | None = None,
) -> Gradients:
    """Gradients that raise if they are differentiated in turn."""
    padded = [*upstream, *[None] * (MOST_UPSTREAM - len(upstream))]
    found = _Gradients.apply(*tensors, *padded, row_totals, _Sealed((list(wanted), *call)))
    return [gradient if wants else None for gradient, wants in zip(found, wanted, strict=True)]


class _Sealed:
    """Options that `torch.func` is not to look into."""

    def __init__(self, options: tuple[Any, ...]) -> None:
        self.options = options


@untraced
def _measure(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, wanted, call = batching.measure_arguments(arguments)
    totals = early.new_row_totals(call, tensors) if any(wanted[DIFFERENTIABLE:]) else None
    results, gradients = execution.forward(call, tensors, wanted[:DIFFERENTIABLE], totals)
    found = [*results, *[None] * (MOST_RESULTS - len(results))]
    found += [*gradients, *[None] * (DIFFERENTIABLE - len(gradients)), totals]
    return _as_promised(found, _measure_shapes(*_on_meta(tensors), wanted, *call), tensors)


def _measure_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, wanted, call = batching.measure_arguments(arguments)
    like, dtype = first_of(tensors), execution.working_type(call)
    if call.measure in NORMALISERS:
        results = [torch.empty_like(like, dtype=dtype)]
    else:
        shape = call.batch if call.reduction == "none" else ()
        types = [dtype] * MOST_UPSTREAM + [torch.int64]
        results = [like.new_empty(shape, dtype=dtype) for dtype in types[: call.results]]
    results += [like.new_empty(0, dtype=dtype) for _ in range(MOST_RESULTS - len(results))]
    pairs = zip(tensors, wanted[:DIFFERENTIABLE], strict=False)
    shapes = (tensor.shape if wants and tensor is not None else 0 for tensor, wants in pairs)
    results += [like.new_empty(shape, dtype=dtype) for shape in shapes]
    has_totals, empty = any(wanted[DIFFERENTIABLE:]), like.new_empty(0, dtype=dtype)
    return *results, early.new_row_totals(call, tensors) if has_totals else empty


@untraced
def _gradients(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, upstream, wanted, call = batching.gradient_arguments(arguments[:_BEFORE_TOTALS])
    totals = [None if t is None else t.contiguous() for t in arguments[_BEFORE_TOTALS:]]
    found = execution.backward(call, tensors, upstream[: call.results], wanted, *totals)
    promised = _gradient_shapes(*_on_meta(tensors), *upstream, wanted, *call)
    return _as_promised(found, promised, tensors)


def _gradient_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, _, wanted, _ = batching.gradient_arguments(arguments[:_BEFORE_TOTALS])
    order = torch.contiguous_format if has_head(tensors) else torch.preserve_format
    return tuple(
        torch.empty_like(tensor, memory_format=order)
        if wants and tensor is not None
        else first_of(tensors).new_empty(0)
        for tensor, wants in zip(tensors, wanted, strict=False)
    )


def _mapped_gradients(info: Any, axes: Sequence[int | None], *arguments: Any) -> Any:
    """The `vmap` rule. It drops the rows' totals, which only save time."""
    return batching.gradients(info, axes[:_BEFORE_TOTALS], *arguments[:_BEFORE_TOTALS])


def _on_meta(tensors: Tensors) -> list[Tensor | None]:
    return [
        None
        if t is None
        else torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")
        for t in tensors
    ]


def _as_promised(found: Tensors, promised: Sequence[Tensor], inputs: Tensors) -> tuple[Tensor, ...]:
    """Compiled code relies on the strides that the shape functions give."""

    def conformed(tensor: Tensor | None, promise: Tensor) -> Tensor:
        if tensor is not None:
            steps = zip(promise.shape, tensor.stride(), promise.stride(), strict=True)
            if all(size < 2 or own == wanted for size, own, wanted in steps):
                return tensor.as_strided(promise.shape, promise.stride()).data
        fresh = torch.empty_like(promise, device=first_of(inputs).device)
        return fresh if tensor is None else fresh.copy_(tensor)

    padded = [*found, *[None] * (len(promised) - len(found))]
    return tuple(map(conformed, padded, promised))


def _remember(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    tensors, ctx.early, ctx.call = batching.measure_arguments(inputs)
    ctx.save_for_backward(*tensors, *output[MOST_RESULTS:])
    ctx.mark_non_differentiable(*output[min(ctx.call.results, MOST_UPSTREAM) :])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
    saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[:DIFFERENTIABLE]
    tensors, made = saved[:ARRAYS], saved[ARRAYS:-1]
    totals = saved[-1] if any(ctx.early[DIFFERENTIABLE:]) else None
    upstream = upstream[: min(ctx.call.results, MOST_UPSTREAM)]
    _refuse_hidden_gradients(ctx)
    gradients: Gradients = []
    # An exported program may be given inputs that need more gradients than its examples did.
    is_made = all(has or not wants for has, wants in zip(ctx.early, wanted, strict=False))
    if is_made and upstream[0] is not None and not torch.is_grad_enabled():
        gradients = early.scaled(made, upstream[0], tensors, wanted)
    elif any(part is not None for part in upstream):
        gradients = differentiate(ctx.call, tensors, upstream, wanted, totals)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


def _refuse_hidden_gradients(ctx: Any) -> None:
    """Under `vmap`, a tensor does not show that it requires a gradient until now."""
    needs = ctx.needs_input_grad
    if any(needs[DIFFERENTIABLE:ARRAYS]) or (needs[0] and ctx.call.p_kind in ("labels", "one_hot")):
        raise ValueError(
            "a weight or label requires a gradient, but only distributions are differentiable. "
            "Detach it, or apply it with torch's own operators."
        )


def _refuse(ctx: Any, *upstream: Any) -> NoReturn:
    raise NotImplementedError(execution.SECOND_DERIVATIVE)


class _Measure(torch.autograd.Function):
    generate_vmap_rule = True
    backward = staticmethod(_backward)

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return torch.ops.natloss.measure.default(*arguments[:-1], *arguments[-1].options)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _remember(ctx, (*inputs[:-1], *inputs[-1].options), output)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise NotImplementedError(execution.FORWARD_MODE)


class _Gradients(torch.autograd.Function):
    generate_vmap_rule = True
    backward = jvp = staticmethod(_refuse)

    @staticmethod
    def forward(*arguments: Any) -> Any:
        *tensors, totals, sealed = arguments
        return torch.ops.natloss.gradients.default(*tensors, *sealed.options, totals)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing is needed to refuse."""


_library = torch.library.Library("natloss", "DEF")


def _define(
    name: str, tensors: Sequence[str], results: int, real: Any, fake: Any, *last: str
) -> None:
    arguments = [
        *(f"Tensor? {tensor}" for tensor in tensors),
        "bool[] wanted",
        *(f"{kind} {field}" for kind, field in zip(CALL_TYPES, Call._fields, strict=True)),
        *last,
    ]
    schema = f"{name}({', '.join(arguments)}) -> ({', '.join(['Tensor'] * results)})"
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"natloss::{name}", fake, lib=_library)


_UPSTREAM_NAMES = [f"upstream_{k}" for k in range(MOST_UPSTREAM)]
_define("measure", TENSOR_NAMES, MOST_RESULTS + DIFFERENTIABLE + 1, _measure, _measure_shapes)
_define(
    "gradients",
    [*TENSOR_NAMES, *_UPSTREAM_NAMES],
    DIFFERENTIABLE,
    _gradients,
    _gradient_shapes,
    "Tensor? row_totals=None",
)
torch.library.register_autograd(
    "natloss::measure", _backward, setup_context=_remember, lib=_library
)
torch.library.register_autograd("natloss::gradients", _refuse, lib=_library)
torch.library.register_vmap("natloss::measure", batching.measure, lib=_library)
torch.library.register_vmap("natloss::gradients", _mapped_gradients, lib=_library)
