"""Each rank holds whole rows. It makes an ordinary call on them, and only sums are exchanged."""

from __future__ import annotations

from torch import Tensor, where

from natloss._engine import counting, tensors
from natloss._engine.sharded import collectives
from natloss._engine.sharded.local_call import LocalCall
from natloss._engine.sharded.sharding import Sharding
from natloss._engine.tensors import means
from natloss._kernels.protocol import Operands, Options, Spec


def evaluate(spec: Spec, sharding: Sharding) -> list[Tensor]:
    """Each output of the measure: for this rank's rows, or reduced over those of all ranks."""
    arrays = sharding.local_arrays()
    with collectives.raising_together(sharding.mesh, sharding.shape):
        operands = sharding.local_operands(arrays)
        if spec.reduction == "mean":
            results, count = _parts_of_mean(LocalCall(spec, sharding, operands))
        else:
            results, count = list(tensors.evaluate(spec, operands)), None
    return results if spec.reduction == "none" else sharding.reduced(results, count)


def _parts_of_mean(call: LocalCall) -> tuple[list[Tensor], Tensor]:
    """This rank's sum of each output, and its part of their denominator."""
    spec, operands = call.spec, call.operands
    # Signed class weights, or a z-loss, may give this rank a sum but no denominator.
    has_weightless_loss = bool(operands.options.z_loss) and operands.class_weight is not None
    is_summed = spec.allows_any_class_weight or has_weightless_loss
    results = list(tensors.evaluate(spec.summed() if is_summed else spec, operands))
    is_soft = call.has_soft_p and counting.weighs_classes(spec, operands)
    share = _share_by_soft_p(call) if is_soft else call.share_by_label()
    count = means.denominator(call.weight, share)
    if not is_summed:  # from the mean, as a sum may be outside the working type's range
        has_mean = (call.counted & (share != 0) | call.bad).any()
        results = [where(has_mean, mean.double(), 0) * count for mean in results]
    return results, count


def _share_by_soft_p(call: LocalCall) -> Tensor:
    """Each row's Σ p·class_weight, as a column that is differentiable by p."""
    spec, operands, given = call.spec, call.operands, call.operands.options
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
        sample_weight=call.counted.reshape(operands.batch),
    )
    expectation = Spec("expectation", "values", spec.p, spec.in_float64, q_name=spec.p_name)
    return tensors.evaluate(expectation, weights_under_p)[0].reshape(-1, 1)
