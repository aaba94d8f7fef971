"""Answers the calls that TRL's trainers make of their own fused head.

`trl.trainer.add_fused_lm_head` documents them: with `fused_lm_head=True`, a model returns figures
for each token in place of logits. TRL still runs the body, and adds any router's loss, but it is
left no positions to score.
"""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from natloss._distributions import Labels
from natloss._measures.likelihood import log_likelihood, summarize
from natloss._measures.loss import cross_entropy
from natloss.transformers import _layer, _watch
from natloss.transformers._interception import standing_in
from natloss.transformers._loss import measured
from natloss.transformers._probe import Probe, Tail

#: The temperature and cap of TRL's head, and the names of the fields that it returns.
Head = tuple[float, float | None, tuple[str, ...]]

_IGNORED = -100
_FIELDS = {"loss", "aux_loss", "label_mask", "log_probs", "entropy", "is_top1"}
_FIELDS |= {"mean_logits", "log_sum_sq_probs"}
# The second shows a scale, and the third a cap. Every floating type holds them exactly.
_TRIAL_LOGITS = (0.0, -16.0, -4096.0)


def checked_head(probe: Probe, tail: Tail) -> Head | None:
    """TRL's head on this model, if it has one, once a trial has shown that natloss agrees."""
    if "trl" not in sys.modules or "forward" not in vars(probe.model):
        return None
    run = partial(probe.run, fused_lm_head=True, labels=probe.tokens)
    try:
        own = run()
    except _layer.InexactError:  # the model takes no such option
        return None
    if not hasattr(own, "log_probs"):
        return None
    if unknown := own.keys() - _FIELDS:
        raise _layer.InexactError(f"TRL's head returns {min(unknown)}, which natloss does not")
    head = _temperature(probe, tail), tail.softcap, tuple(own)
    gap = (fused_call(probe.model, head, run).log_probs - own.log_probs).abs().max()
    largest = probe.run().logits.abs().max() * tail.temperature / head[0]
    if not float(gap) <= probe.rounding() * (float(largest) - float(own.log_probs.min())):
        raise _layer.InexactError(f"on a few tokens TRL's head differs by {float(gap):.3g}")
    return head


def _temperature(probe: Probe, tail: Tail) -> float:
    """The model's own temperature times the trainer's, from TRL's answer for made-up logits."""
    logits = torch.tensor(_TRIAL_LOGITS, device=probe.tokens.device)
    labels = (torch.arange(probe.tokens.shape[1], device=logits.device) - 1) % len(logits)
    with standing_in(probe.model, probe.layer) as stand_in:
        weight = logits.new_zeros(len(logits), probe.layer.in_features)
        vars(stand_in).update(weight=weight, bias=logits)
        found = probe.run(fused_lm_head=True, labels=labels.expand_as(probe.tokens)).log_probs
    at_zero, *others = found[0, : len(logits)].tolist()
    near, far = tail.apply(logits[1:]).cpu() / (torch.tensor(others) - at_zero)
    if not torch.isclose(near, far, rtol=1e-5):
        raise _layer.InexactError("TRL's head does not cap its logits as the model does")
    return tail.temperature * float(f"{far:.6g}")  # float32 holds no more digits


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def fused_call(model: Any, head: Head, call: partial[Any]) -> Any:
    """Run a call of TRL's head with each token's figures taken through `Linear`."""
    options, layer, found = call.keywords, _layer.output_layer(model), {}
    for name in ("support_ids", "score_ids"):
        if options.get(name) is not None:
            _watch.warn_once(model, f"the trainer passes {name}, which only TRL's head takes")
            return call()
    is_shifted = options.get("shift_labels") is not None
    labels = options["shift_labels"] if is_shifted else options["labels"][:, 1:]

    # In a hook, this runs under any autocast that is wrapped around TRL's forward.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def score(body: nn.Module, inputs: Any, output: Any) -> None:
        states = output["last_hidden_state"]
        features = states if is_shifted else states[:, :-1]
        found.update(measured(layer, features, labels, partial(_figures, layer, head)))
        output["last_hidden_state"] = states[:, :0]

    with model.base_model.register_forward_hook(score):
        output = call(shift_labels=labels[:, :0])
    if not found:
        raise _layer.InexactError("TRL's head does not call its base_model")
    _watch.note_use(model)
    count = options.get("num_items_in_batch")
    count = found["label_mask"].sum().clamp(min=1) if count is None else count
    found["loss"] = output.loss - found["log_probs"].sum() / count
    return type(output)(**{name: found.get(name, output[name]) for name in output})


def _figures(layer: nn.Linear, head: Head, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """The fields of TRL's output for each token, which are 0 where its label is ignored."""
    temperature, softcap, wanted = head
    y, q = Labels(labels, ignore=_IGNORED), Tail(temperature, softcap).linear(features, layer)
    summary, mask = summarize(y, q), labels != _IGNORED
    found = {"log_probs": summary.log_prob, "entropy": summary.entropy, "label_mask": mask}
    found["is_top1"] = summary.top_class == labels
    with torch.no_grad():
        if "log_sum_sq_probs" in wanted:  # at half the temperature, q[y] becomes q[y]² / Σ q²
            squared = log_likelihood(y, Tail(temperature / 2, softcap).linear(features, layer))
            found["log_sum_sq_probs"] = 2 * summary.log_prob - squared
        if "mean_logits" in wanted and softcap:
            uniform = Labels(labels, smoothing=1.0, ignore=_IGNORED)
            found["mean_logits"] = summary.logsumexp - cross_entropy(uniform, q)
        elif "mean_logits" in wanted:  # without a cap, the mean row of the weight gives it
            mean = (features * layer.weight.mean(0, dtype=torch.float32)).sum(-1)
            mean += 0 if layer.bias is None else layer.bias.mean(dtype=torch.float32)
            found["mean_logits"] = mean.where(mask, 0) / temperature
    return found
