"""Plots for teaching and checking. Each draws on `ax`, or a new figure, and returns the axes."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

import natloss as nl
from natloss._distributions import Scores, axis_names, inputs
from natloss._kernels import arrays
from natloss._kernels.protocol import Array
from natloss._reporting import extras, intervals

extras.require("matplotlib", needed_by=__name__)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["binary_entropy", "decomposition", "loss_curve", "reliability", "surprisal"]


def surprisal(*, base: float | None = None, ax: Axes | None = None) -> Axes:
    """Plot the surprisal -log u against an event's probability u."""
    probability = np.geomspace(0.004, 1, 300)
    values, ax = nl.surprisal(probability, base=base), _axes(ax)
    ax.plot(probability, values)
    ax.set(xlabel="probability", ylabel=f"surprisal ({_unit(base)})", xlim=(0, 1), ylim=(0, None))
    return ax


def binary_entropy(*, base: float | None = None, ax: Axes | None = None) -> Axes:
    """Plot a coin's entropy against its probability of heads."""
    heads = np.linspace(0, 1, 401)
    values, ax = nl.binary_entropy(heads, base=base), _axes(ax)
    ax.plot(heads, values)
    ax.set(xlabel="probability of heads", ylabel=f"entropy ({_unit(base)})")
    ax.set(xlim=(0, 1), ylim=(0, None))
    return ax


def decomposition(p: Any, q: Any, *, base: float | None = None, ax: Axes | None = None) -> Axes:
    """Plot each row's cross-entropy as a bar of H(p), with KL(p‖q) stacked on it."""
    total, entropy, kl = (arrays.as_numpy(part).ravel() for part in nl.decompose(p, q, base=base))
    ax, rows, is_finite = _axes(ax), np.arange(len(total)), np.isfinite(total)
    # An infinite divergence is a bar that runs off the top.
    top = 1.3 * max(
        np.nanmax(np.where(is_finite, total, entropy), initial=0), 1e-3 if is_finite.all() else 1
    )
    ax.bar(rows, entropy, 0.6, label="H(p)")
    ax.bar(rows, np.where(kl == math.inf, top, kl), 0.6, bottom=entropy, label="KL(p‖q)")
    for row, value in enumerate(total if len(rows) <= 12 else ()):
        height, text = (
            (value, f"{value:.3g}") if is_finite[row] else (0.8 * top, "∞" if value > 0 else "NaN")
        )
        ax.annotate(text, (row, height), (0, 2), textcoords="offset points", ha="center")
    ax.set(ylabel=f"cross-entropy ({_unit(base)})", ylim=(0, top), xlim=(-0.75, len(rows) - 0.25))
    ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    ax.set(xlabel="row") if len(rows) > 1 else ax.set(xticks=[])
    ax.legend(loc="upper left", ncols=2, frameon=False)
    return ax


def reliability(
    y: Any,
    q: Any,
    *,
    sample_weight: ArrayLike | None = None,
    cluster: ArrayLike | None = None,
    bins: int = 10,
    ax: Axes | None = None,
) -> Axes:
    """Plot how often a forecast came true, against the probability that it was given.

    A q of one axis holds the probability of class 1, or its log-odds in `Logits`. With more, the
    forecast is each row's likeliest class. Each of the `bins` equal ranges is a dot, whose area
    follows its weight. The band is Wilson's 95% interval for each dot. It allows for unequal
    weights, and for dependence among the rows that have the same `cluster`.
    """
    if isinstance(bins, bool) or not isinstance(bins, int | np.integer) or bins < 1:
        raise ValueError(f"bins must be a whole number, at least 1, not {bins!r:.60}.")
    forecast, happened, weight = _forecasts(y, q, sample_weight)
    is_shown = (weight > 0) & np.isfinite(forecast + happened)
    forecast, happened, weight = forecast[is_shown], happened[is_shown], weight[is_shown]
    slots = np.minimum(forecast * bins, bins - 1).astype(int)
    totals = np.bincount(slots, weight, bins)
    used = totals > 0
    x = np.bincount(slots, weight * forecast, bins)[used] / totals[used]
    height = np.bincount(slots, weight * happened, bins)[used] / totals[used]
    areas = 8 + 120 * totals[used] / (totals.max() or 1)
    clusters = _clusters(cluster, len(is_shown))[is_shown]
    misses, members = happened - forecast, (slots == slot for slot in np.flatnonzero(used))
    rows = [intervals.estimate(misses[m], weight[m], clusters[m]).effective_rows for m in members]
    ax = _axes(ax)
    (line,) = ax.plot(x, height, linewidth=1)
    band = _wilson(height.clip(0, 1), np.array(rows))
    ax.fill_between(x, *band, color=line.get_color(), alpha=0.2, linewidth=1)
    ax.scatter(x, height, areas, color=line.get_color(), clip_on=False)
    ax.plot([0, 1], [0, 1], ":", color="grey", zorder=0)
    ax.set(xlabel="predicted probability", ylabel="observed frequency", xlim=(0, 1), ylim=(0, 1))
    return ax


def loss_curve(losses: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Plot the loss after each step of training, counted from 1."""
    if isinstance(losses, list | tuple):
        losses = [arrays.as_numpy(loss) for loss in losses]
    values = arrays.as_numpy(inputs.as_numbers(losses, "losses"))
    if values.ndim != 1:
        raise ValueError(f"losses must hold one number a step, but has shape {values.shape}.")
    ax = _axes(ax)
    ax.plot(np.arange(1, len(values) + 1), values)
    ax.set(xlabel="step", ylabel="loss")
    return ax


def _forecasts(y: Any, q: Any, sample_weight: Any) -> tuple[Array, Array, Array]:
    """Each row's forecast probability, whether it came true, and its weight."""
    if isinstance(q, nl.TopK):
        raise TypeError("reliability needs a forecast for every class, not a TopK. Pass q whole.")
    shape = q.shape if isinstance(q, Scores) else np.shape(q)
    axis_names.check_rows(max(len(shape) - 1, 1), y=y, q=q, sample_weight=sample_weight)
    if len(shape) == 1:
        forecast = np.exp(-_flat(nl.binary_cross_entropy(np.ones(shape), q)))
        # Against a fair coin any outcome costs 1 bit, unless it is ignored.
        bits = partial(nl.binary_cross_entropy, y, np.full(shape, 0.5), base=2)
        happened, counts = _flat(bits(pos_weight=2)) - 1, _flat(bits()) > 0
    else:
        top = arrays.as_numpy(nl.summarize(y, q).top_class)
        # The top class is a position, whatever pandas calls the columns.
        bare = q._changed(_names=None) if isinstance(q, Scores) else inputs.as_numbers(q, "q")
        forecast, counts = _flat(nl.pmf(nl.Labels(top, ignore=-1), bare)), top.ravel() >= 0
        classes = q._rows_shape[-1] if isinstance(q, Scores) else shape[-1]
        axis = getattr(y, "_axis", -1)
        certain = np.moveaxis(np.maximum(top, 0)[..., np.newaxis] == np.arange(classes), -1, axis)
        happened = _flat(nl.pmf(y, nl.Counts(certain, axis=axis)))
    weight = np.ones(len(counts)) if sample_weight is None else _flat(sample_weight)
    if weight.shape != counts.shape or not (weight >= 0).all():
        raise ValueError(f"sample_weight must hold {len(counts)} weights, each at least 0.")
    return forecast, happened, weight * counts


def _clusters(cluster: ArrayLike | None, rows: int) -> Array:
    """Each row's cluster as a number. By default, each row is its own."""
    clusters = np.arange(rows) if cluster is None else arrays.as_numpy(cluster).ravel()
    if len(clusters) != rows:
        raise ValueError(f"cluster must hold {rows} values, one for each row.")
    return np.unique(clusters, return_inverse=True)[1]


def _wilson(share: Array, rows: Array) -> tuple[Array, Array]:
    """The ends of Wilson's 95% interval for a share of so many independent rows."""
    pull = 1.96**2 / rows
    reach = np.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return (share + pull / 2 - reach) / (1 + pull), (share + pull / 2 + reach) / (1 + pull)


def _flat(values: Any) -> Array:
    return arrays.as_numpy(values).astype(np.float64).ravel()


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot  # noqa: PLC0415 - it chooses a screen, which `ax` makes needless

    return pyplot.subplots(layout="constrained")[1]


def _unit(base: float | None) -> str:
    return "nats" if base is None else "bits" if base == 2 else f"base {base:g}"
