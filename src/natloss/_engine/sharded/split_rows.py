"""Each rank holds whole rows. It makes an ordinary call on them, and only sums are exchanged."""

from __future__ import annotations

from torch import Tensor, where

from natloss._engine import counting, tensors
from natloss._engine.sharded import collectives, weighing
from natloss._engine.sharded.layout import Layout
from natloss._engine.tensors import execution
from natloss._kernels.protocol import LABELS, Operands, Options, Spec


def evaluate(spec: Spec, layout: Layout) -> list[Tensor]:
    arrays, is_mean = layout.local_arrays(), spec.reduction == "mean"
    with collectives.raising_together(layout.mesh, layout.shape):
        operands = layout.local_operands(arrays)
        rows = weighing.weigh(spec, operands) if is_mean else None
        # Signed class weights, or a z-loss, may give this rank a sum but no denominator.
        has_weightless_loss = bool(operands.options.z_loss) and operands.class_weight is not None
        is_summed = is_mean and (spec.allows_any_class_weight or has_weightless_loss)
        results = list(tensors.evaluate(spec.summed() if is_summed else spec, operands))
        count = None
        if rows is not None:
            share = _share(spec, operands, rows)
            count = weighing.denominator(rows.weight, share)
            if not is_summed:  # from the mean, as a sum may be outside the working type's range
                has_mean = (rows.counted & (share != 0) | rows.bad).any()
                results = [where(has_mean, mean.double(), 0) * count for mean in results]
    if spec.reduction == "none":
        return results
    return [
        total.to(execution.working_type(spec))
        for total in weighing.over_ranks(layout, results, count)
    ]


def _share(spec: Spec, operands: Operands, rows: weighing.Weighing) -> Tensor:
    """What multiplies each row's weight in a mean's denominator. A soft p's is differentiable."""
    if spec.p in LABELS or not counting.weighs_classes(spec, operands):
        return rows.share
    given = operands.options
    options = Options(
        q_temperature=given.p_temperature, q_softcap=given.p_softcap, q_rounds=given.p_rounds
    )
    weights_under_p = Operands(
        operands.batch,
        operands.classes,
        options,
        p=operands.class_weight,
        q=operands.p,
        q_weight=operands.p_weight,
        q_bias=operands.p_bias,
        sample_weight=rows.counted.reshape(operands.batch),
    )
    expectation = Spec("expectation", "values", spec.p, spec.in_float64, q_name=spec.p_name)
    return tensors.evaluate(expectation, weights_under_p)[0].reshape(-1, 1)
