"""The mean of some values under a distribution."""

from __future__ import annotations

from functools import partial

from natloss._kernels.cpu.batch import Batch, formula
from natloss._kernels.cpu.formulas.attempts import Attempt, Exponentials, first_sure, result_type
from natloss._kernels.cpu.formulas.average import Average
from natloss._kernels.cpu.formulas.rows import LIFT
from natloss._kernels.cpu.formulas.sides import rows_of_q, sweep
from natloss._kernels.cpu.simd.value import F32, F64, Type, Value, constant, is_finite
from natloss._kernels.cpu.tiles.base import Cursor

# In float32 each term is within about 1e-6, and cancellation may magnify that so many times.
_MOST_CANCELLATION = 4


@formula("expectation")
def expectation(batch: Batch) -> list[Value]:
    """The tile is in float64, since terms may cancel. Where they do not, float32 is enough."""
    tile = batch.open_tile()
    values, attempts = tile.source(batch.p), list[Attempt]()

    def in_general() -> Value:
        q = rows_of_q(batch, tile, weighs=True)
        average = Average(tile, lambda at: q.at(at).mass.times(at.read(values)))
        sweep(batch, tile, q)
        return average.over(q.total_mass)

    def in_type(element: Type) -> tuple[Value, Value]:
        def terms(at: Cursor) -> list[Value]:
            mass, value = masses.at(at, element, LIFT), at.read(values).to(element)
            return [mass, mass * value, mass * abs(value), abs(value)]

        mass, total, size, values_size = tile.sums(terms, 4, element)
        # What the masses that have underflowed might have added.
        lost = values_size * (4 * float(constant(0, element).finfo.smallest_normal))
        is_sure = masses.is_in_range & is_finite(size) & (lost <= size * 1e-7)
        if element == F32:
            is_sure = is_sure & (size <= _MOST_CANCELLATION * abs(total))
        return total / mass, is_sure

    if batch.variant.q == "logits" and result_type(batch) == F32:
        masses = Exponentials(tile, tile.source(batch.q), F32)
        attempts = [partial(in_type, F32), partial(in_type, F64)]
    return [first_sure(batch, tile, attempts, in_general)]
