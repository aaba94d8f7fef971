"""Each kernel's work on tensors, as natloss's users and as torch's write it.

Every function takes q and then p, with the classes on axis 1.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import natloss as nl

Function = Callable[[Tensor, Tensor], Tensor]

_logits, _probs = partial(nl.Logits, axis=1), partial(nl.Probs, axis=1)
_as_drawn, _softmax = (lambda z: z), (lambda z: z.softmax(1))


class Measure(NamedTuple):
    natloss: Function
    torch: Function
    #: Make each argument from random logits. Without one, p holds labels.
    q: Callable[[Tensor], Tensor] = _as_drawn
    p: Callable[[Tensor], Tensor] | None = None
    #: It gives one number, rather than one for each class.
    is_loss: bool = True


def _mean(measure: Callable[..., Tensor], p: Callable = _logits, q: Callable = _logits) -> Function:
    return lambda scores, truth: measure(p(truth), q(scores), reduction="mean")


def _row_mean(terms: Tensor) -> Tensor:
    return terms.sum(1).mean()


def _kl(log_q: Tensor, log_p: Tensor) -> Tensor:
    return _row_mean(functional.kl_div(log_q, log_p, reduction="none", log_target=True))


def _kl_from_probs(log_q: Tensor, p: Tensor) -> Tensor:
    return _row_mean(functional.kl_div(log_q, p, reduction="none"))


def _js(q: Tensor, p: Tensor) -> Tensor:
    log_q, log_p = q.log_softmax(1), p.log_softmax(1)
    log_mixture = ((log_q.exp() + log_p.exp()) / 2).log()
    return (_kl(log_mixture, log_p) + _kl(log_mixture, log_q)) / 2


def _entropy(z: Tensor) -> Tensor:
    return -_row_mean(z.softmax(1) * z.log_softmax(1))


def _normalised(q: Tensor) -> Tensor:
    """natloss's gradient by probabilities is that of q over its sum."""
    return q / q.sum(1, keepdim=True) if q.requires_grad else q


def _summary(z: Tensor, y: Tensor) -> Tensor:
    summary = nl.summarize(y, _logits(z))
    return (summary.entropy - summary.log_prob).mean()


def _softened(**options: float) -> Function:
    return _mean(nl.cross_entropy, _as_drawn, partial(_logits, **options))


MEASURES = {
    "Cross-entropy": Measure(_mean(nl.cross_entropy, _as_drawn), functional.cross_entropy),
    "Cross-entropy, smoothed": Measure(
        _mean(nl.cross_entropy, partial(nl.Labels, smoothing=0.1)),
        partial(functional.cross_entropy, label_smoothing=0.1),
    ),
    "Cross-entropy, temperature": Measure(
        _softened(temperature=0.7), lambda z, y: functional.cross_entropy(z / 0.7, y)
    ),
    "Cross-entropy, cap": Measure(
        _softened(softcap=30.0), lambda z, y: functional.cross_entropy(30 * (z / 30).tanh(), y)
    ),
    "Cross-entropy, soft targets": Measure(
        _mean(nl.cross_entropy, _probs), functional.cross_entropy, p=_softmax
    ),
    "Entropy": Measure(
        lambda z, _: nl.entropy(_logits(z), reduction="mean"), lambda z, _: _entropy(z)
    ),
    "Entropy of probabilities": Measure(
        lambda q, _: nl.entropy(_probs(q), reduction="mean"),
        lambda q, _: _row_mean(torch.special.entr(_normalised(q))),
        q=_softmax,
    ),
    "`summarize`": Measure(_summary, lambda z, y: _entropy(z) + functional.cross_entropy(z, y)),
    "KL": Measure(
        _mean(nl.kl_divergence), lambda q, p: _kl(q.log_softmax(1), p.log_softmax(1)), p=_as_drawn
    ),
    "KL of probabilities": Measure(
        _mean(nl.kl_divergence, _probs, _probs),
        lambda q, p: _kl_from_probs(_normalised(q).log(), p),
        q=_softmax,
        p=_softmax,
    ),
    "KL, probabilities and logits": Measure(
        _mean(nl.kl_divergence, _probs),
        lambda q, p: _kl_from_probs(q.log_softmax(1), p),
        p=_softmax,
    ),
    "`decompose`": Measure(
        lambda q, p: sum(nl.decompose(_logits(p), _logits(q), reduction="mean")),
        lambda q, p: (
            functional.cross_entropy(q, p.softmax(1))
            + _entropy(p)
            + _kl(q.log_softmax(1), p.log_softmax(1))
        ),
        p=_as_drawn,
    ),
    "Jensen-Shannon": Measure(_mean(nl.js_divergence), _js, p=_as_drawn),
    "`expectation`": Measure(
        lambda z, values: nl.expectation(values, _logits(z)).mean(),
        lambda z, values: _row_mean(z.softmax(1) * values),
        p=torch.exp,
    ),
    "`logsumexp`": Measure(
        lambda z, _: nl.logsumexp(z, axis=1).mean(), lambda z, _: z.logsumexp(1).mean()
    ),
    "`softmax`": Measure(
        lambda z, _: nl.softmax(z, axis=1), lambda z, _: z.softmax(1), is_loss=False
    ),
    "`log_softmax`": Measure(
        lambda z, _: nl.log_softmax(z, axis=1), lambda z, _: z.log_softmax(1), is_loss=False
    ),
    "Binary cross-entropy": Measure(
        _mean(nl.binary_cross_entropy, _as_drawn, nl.Logits),
        functional.binary_cross_entropy_with_logits,
        p=torch.sigmoid,
    ),
    "Binary cross-entropy of probabilities": Measure(
        _mean(nl.binary_cross_entropy, _as_drawn, _as_drawn),
        functional.binary_cross_entropy,
        q=torch.sigmoid,
        p=torch.sigmoid,
    ),
}
