"""Finds out by experiment what a model does on either side of its output layer.

Its configuration cannot tell: one name means different things in different architectures.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from natloss._kernels.portable import devices
from natloss.transformers._interception import replacing_loss, standing_in
from natloss.transformers._layer import (
    InexactError,
    is_fully_sharded,
    language_model,
    output_layer,
)

_ROWS, _POSITIONS = 2, 8
# A cap leaves the first as it is, and flattens the second. Powers of two divide exactly.
_TINY, _HUGE = 2.0**-30, 2.0**40
# What follows the layer may round to float32.
_TOLERANCE = 2e-6
_SETTING = re.compile("logit|cap|scal|multipl|z_loss")


class Tail(NamedTuple):
    """What a model does to its output layer's result, as `Linear`'s options."""

    temperature: float
    softcap: float | None


class Probe:
    """Calls a model on a few tokens. Get one from `probing`."""

    def __init__(self, wrapped: nn.Module) -> None:
        self.model = model = language_model(wrapped)
        # FSDP2 must be entered at its root, but no other wrapper need be.
        self._entry = next(m for m in wrapped.modules() if m is model or is_fully_sharded(m))
        self.layer = output_layer(model)
        embedding = model.get_input_embeddings()
        count = min(len(self.layer.weight), getattr(embedding, "num_embeddings", math.inf), 1000)
        tokens = torch.arange(3, 3 + _ROWS * _POSITIONS, device=model.device) * 37 % count
        self._tokens = tokens.view(_ROWS, _POSITIONS)
        self._mask = torch.ones_like(self._tokens)
        self._mask[-1, -2:] = 0

    def run(self, *, with_labels: bool = False, **options: Any) -> Any:
        if with_labels:
            options["labels"] = self._tokens.masked_fill(self._mask == 0, -100)
        try:
            return self._entry(
                input_ids=self._tokens, attention_mask=self._mask, return_dict=True, **options
            )
        except InexactError:
            raise
        except Exception as error:  # a model's own code may raise anything
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise InexactError(f"a trial call on a few tokens failed with {cause}") from error


@contextmanager
def probing(wrapped: nn.Module) -> Iterator[Probe]:
    """Without dropout, and leaving no trace in the model or the random number generators."""
    probe = Probe(wrapped)
    device = probe.model.device
    others = [] if device.type == "cpu" else [device]
    with (
        in_evaluation_mode(wrapped),
        torch.no_grad(),
        torch.random.fork_rng(others, device_type=device.type),
    ):
        try:
            yield probe
        finally:
            for module in filter(is_fully_sharded, wrapped.modules()):
                module.reshard()  # type: ignore[operator]  # the root awaits a backward pass


@contextmanager
def in_evaluation_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def tail_of_logits(probe: Probe) -> Tail:
    """The one before the logits that the model returns."""
    tail = _fit_tail(probe, lambda: probe.run().logits)
    with standing_in(probe.model, probe.layer):
        probe.run()
    return tail


def tail_of_loss(probe: Probe) -> Tail:
    """The one before its loss."""

    def logits_of_loss() -> Tensor:
        given: list[Tensor] = []

        def keep(logits: Tensor, *others: Any, **options: Any) -> Tensor:
            given.append(logits)
            return logits.new_zeros((), dtype=torch.float32)

        with replacing_loss(probe.model, keep):
            probe.run(with_labels=True)
        return given[0]

    return _fit_tail(probe, logits_of_loss)


def _fit_tail(probe: Probe, logits_of: Callable[[], Tensor]) -> Tail:
    """Natural logits are too small to show a cap, so a ramp takes their place."""
    with standing_in(probe.model, probe.layer, _ramp) as stand_in:
        found = logits_of()
    features = stand_in.features
    given = _ramp(features, stand_in.out_features)
    if features.shape[:-1] != (_ROWS, _POSITIONS) or found.shape != given.shape:
        raise InexactError("it does not keep one logit for each position and each row of its head")
    found, given = found.cpu().double().flatten(), given.cpu().double().flatten()
    scale, limit = float(found[0]) / _TINY, float(found[1])
    if 0 < scale < math.inf and limit > 0:
        softcap = limit / scale if limit < scale * _HUGE / 2 else None
        capped = given if softcap is None else softcap * torch.tanh(given / softcap)
        if torch.allclose(found, scale * capped, rtol=_TOLERANCE, atol=0):
            return Tail(1.0 if math.isclose(scale, 1, rel_tol=1e-14) else 1 / scale, softcap)
    raise InexactError("it does more to its logits than scale and cap them")


def _ramp(features: Tensor, classes: int) -> Tensor:
    shape = (*features.shape[:-1], classes)
    ramp = torch.linspace(-8, 8.5, math.prod(shape), dtype=torch.float64).sinh()
    ramp[0], ramp[1] = _TINY, _HUGE
    return _widest(ramp.view(shape), features.device)


def _widest(values: Tensor, device: torch.device) -> Tensor:
    return values.to(device, torch.float64 if devices.has_float64(device) else torch.float32)


def scale_of_features(probe: Probe) -> float:
    """The factor from the last hidden states to the output layer's input."""
    with standing_in(probe.model, probe.layer) as stand_in:
        states = getattr(probe.run(output_hidden_states=True), "hidden_states", None)
    features = stand_in.features
    if states and states[-1].shape == features.shape:
        if torch.equal(states[-1].to(features), features):
            return 1.0
        scale = _scale_of_ones(probe)
        slack = 4 * torch.finfo(features.dtype).eps
        if torch.allclose(states[-1].to(features) * scale, features, rtol=slack, atol=1e-7):
            return scale
    raise InexactError("it transforms its last hidden states before its output layer")


def _scale_of_ones(probe: Probe) -> float:
    """Half-precision states would give the factor to two or three digits only."""

    def give_ones(body: nn.Module, inputs: Any, output: Any) -> None:
        states = output["last_hidden_state"]
        output["last_hidden_state"] = _widest(torch.ones(states.shape), states.device)

    with (
        probe.model.base_model.register_forward_hook(give_ones),
        standing_in(probe.model, probe.layer) as stand_in,
    ):
        try:
            probe.run()
        except InexactError:  # a layer in between takes no float64
            return math.nan
    return float(stand_in.features.flatten()[0])


def settings_of(model: Any) -> dict[str, Any]:
    """Those that what was found may depend on, to notice a change without a new trial."""
    holders = (model.config, model.config.get_text_config(), model)
    return {
        f"{name} ({place})": value
        for place, holder in zip(("config", "text config", "model"), holders, strict=True)
        for name, value in vars(holder).items()
        if isinstance(value, int | float) and _SETTING.search(name)
    }
