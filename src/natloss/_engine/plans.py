"""A `Plan` is what follows from a spec on one back end. It is worked out once, and cached."""
# ruff: noqa: PLC0415 - each back end is slow to import

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import cache, cached_property, partial
from typing import Literal

from natloss._engine import top_k
from natloss._kernels import arrays, forks
from natloss._kernels.measures import Side
from natloss._kernels.protocol import (
    NO_UPSTREAM,
    Algebra,
    AnyArray,
    Backend,
    Kind,
    Operands,
    Pass,
    Result,
    Spec,
    Upstream,
)

BackendName = Literal["numba", "triton", "portable"]


class Plan:
    """The passes of one spec: for its values, and for its gradient by each side."""

    def __init__(self, spec: Spec, backend_name: BackendName) -> None:
        self.spec, self.facts = spec, spec.facts
        self.backend_name, self.backend = backend_name, _backend(backend_name)
        self.values = self.backend.plan(spec)
        self.gradient = {by: self.backend.plan(spec._replace(by=by)) for by in self.facts.gradients}

    def run(
        self,
        operands: Operands,
        outs: Mapping[Side, AnyArray],
        upstream: Upstream,
        with_values: bool,
    ) -> Result:
        """Write each side's gradient to its array in `outs`. The last may overwrite its scores."""
        is_fused = self.facts.has_fused_gradient and "q" in outs
        result = self.values(operands) if with_values and not is_fused else _NO_VALUES
        for side, out in outs.items():
            if result.bad_row is None:
                found = self.gradient[side](operands, out, upstream)
                if found.bad_row is not None or (is_fused and side == "q"):
                    result = found
        return result

    @cached_property
    def denominator(self) -> dict[Kind | None, Pass]:
        """The pass for a mean's denominator, by what it has to read of p."""
        counting = self.spec._replace(measure="denominator", q=None)
        kinds: set[Kind | None] = {None, "labels", self.spec.p}
        return {kind: self.backend.plan(counting._replace(p=kind)) for kind in kinds}


class _TopKPlan(Plan):
    """The plan of a spec that has a `TopK`, which runs that of its k + 1 outcomes."""

    def __init__(self, spec: Spec, backend_name: BackendName) -> None:
        super().__init__(spec, backend_name)
        gathered = plan_for(top_k.gathered_spec(spec), backend_name)
        self.run = top_k.Passes(spec, self.backend, gathered.run).run  # type: ignore[method-assign]
        self.values = partial(self.run, outs={}, upstream=NO_UPSTREAM, with_values=True)


# Bound once, as a program's tests may put a plain dict in the place of `os.environ`.
_ENVIRONMENT = os.environ._data  # type: ignore[attr-defined]
_SETTING = os.environ.encodekey("NATLOSS_BACKEND")
_NO_VALUES = Result((), [], 0.0)


@cache
def plan_for(spec: Spec, backend_name: BackendName) -> Plan:
    """There are only so many plans, as specs hold no sizes or numbers."""
    return (_TopKPlan if "top_k" in (spec.p, spec.q) else Plan)(spec, backend_name)


def is_backend_chosen() -> bool:
    """Whether NATLOSS_BACKEND is set. `os.environ.get` would take a tenth of a small call."""
    return bool(_ENVIRONMENT.get(_SETTING))


def backend_for(array: AnyArray) -> BackendName:
    """The back end for a call's scores. CPU tensors reach Numba as NumPy views."""
    if not arrays.is_tensor(array):
        return "numba"
    chosen = os.environ.get("NATLOSS_BACKEND")
    if not chosen:
        return "numba" if array.is_cpu else "triton" if array.is_cuda else "portable"
    if chosen not in ("portable", "triton"):
        raise ValueError(
            f'NATLOSS_BACKEND is {chosen!r}: set it to "portable" or "triton", or unset it.'
        )
    if chosen == "triton" and array.is_cpu and not _is_interpreting():
        raise ValueError(
            'NATLOSS_BACKEND is "triton", but the tensors are on the CPU. Move them to a GPU, '
            "or start Python with TRITON_INTERPRET=1 to interpret the kernels."
        )
    return "triton" if chosen == "triton" and (array.is_cpu or array.is_cuda) else "portable"


def algebra_for(array: AnyArray) -> Algebra:
    """The matrix products and reductions for NumPy's arrays or torch's, whichever this is."""
    return _algebra(arrays.is_tensor(array))


@cache
@forks.held_off()
def _algebra(is_tensor: bool) -> Algebra:
    if not is_tensor:
        from natloss._kernels.cpu import algebra as for_arrays

        return for_arrays
    from natloss._kernels.portable import algebra as for_tensors

    return for_tensors


@cache
@forks.held_off()
def _backend(name: BackendName) -> Backend:
    if name == "numba":
        from natloss._kernels.cpu import backend as for_arrays

        return for_arrays
    if name == "triton":
        from natloss._kernels.gpu import backend as for_gpus

        return for_gpus
    from natloss._kernels.portable import backend as for_tensors

    return for_tensors


def _is_interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"
