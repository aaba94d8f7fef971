"""Finds out by experiment what a model does on either side of its output layer.

Its configuration cannot tell: one name means different things in different architectures.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from natloss._distributions import Linear
from natloss._kernels.arrays import autocast_type, untraced
from natloss._kernels.portable import devices
from natloss.transformers._interception import no_logits, replacing_loss, standing_in
from natloss.transformers._layer import (
    InexactError,
    input_device,
    is_fully_sharded,
    language_model,
    output_layer,
)

_ROWS, _POSITIONS = 2, 8
# A cap leaves the first as it is, and flattens the second. Powers of two divide exactly.
_TINY, _HUGE = 2.0**-30, 2.0**40
# What follows the layer may round to float32.
_TOLERANCE = 2e-6
_SETTING = re.compile("logit|cap|scal|multipl|temp|z_loss")


class Tail(NamedTuple):
    """What a model does to its output layer's result, as `Linear`'s options."""

    temperature: float
    softcap: float | None

    def apply(self, logits: Tensor) -> Tensor:
        cap = self.softcap
        return (logits if cap is None else cap * torch.tanh(logits / cap)) / self.temperature

    def linear(self, features: Tensor, layer: nn.Linear) -> Linear:
        """The layer's logits for these features, with this scale and cap."""
        weight = layer.weight
        return Linear(features.to(weight.device), weight, layer.bias, **self._asdict())


def trial_tokens(model: Any, rows: int, positions: int) -> Tensor:
    """Tokens for a trial call: all unlike, and early in the vocabulary, where no image's is."""
    count = min(getattr(model.get_input_embeddings(), "num_embeddings", 256), 1000)
    tokens = torch.arange(3, 3 + rows * positions, device=input_device(model)) * 37 % count
    return tokens.view(rows, positions)


def call(model: nn.Module, tokens: Tensor, mask: Tensor, **options: Any) -> Any:
    """Call a model on tokens, with no cache, for its output by name."""
    return model(
        input_ids=tokens, attention_mask=mask, use_cache=False, return_dict=True, **options
    )


def rounding_of(dtype: torch.dtype, device: torch.device) -> float:
    """The relative error to allow in a layer's result. A GPU may multiply float32 as TF32."""
    dtype = autocast_type(device) or dtype
    return max(4 * torch.finfo(dtype).eps, 1e-4 if device.type == "cpu" else 2e-3)


class Probe:
    """Calls a model on a few tokens. Get one from `probing`."""

    def __init__(self, wrapped: nn.Module) -> None:
        self.model = model = language_model(wrapped)
        # FSDP2 must be entered at its root, but no other wrapper need be.
        self._entry = next(m for m in wrapped.modules() if m is model or is_fully_sharded(m))
        self.layer = output_layer(model)
        self.tokens = trial_tokens(model, _ROWS, _POSITIONS)
        self._mask = torch.ones_like(self.tokens)
        self._mask[-1, -2:] = 0

    def run(self, *, with_labels: bool = False, **options: Any) -> Any:
        if with_labels:
            options["labels"] = self.tokens.masked_fill(self._mask == 0, -100)
        try:
            return call(self._entry, self.tokens, self._mask, **options)
        except InexactError:
            raise
        except Exception as error:  # a model's own code may raise anything
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise InexactError(f"a trial call on a few tokens failed with {cause}") from error

    def rounding(self) -> float:
        """The relative error of the model's logits, under any autocast that its forward enters."""
        found = []

        def answer(features: Tensor, classes: int) -> Tensor:
            found.append(rounding_of(self.layer.weight.dtype, features.device))
            return no_logits(features, classes)

        with standing_in(self.model, self.layer, answer):
            self.run()
        return found[0]


@contextmanager
def probing(wrapped: nn.Module) -> Iterator[Probe]:
    """Yield a `Probe`, without dropout, that leaves no trace in the model or the random state."""
    probe = Probe(wrapped)
    device = input_device(probe.model)
    others = [] if device.type == "cpu" else [device]
    with (
        in_evaluation_mode(wrapped),
        torch.no_grad(),
        torch.random.fork_rng(others, device_type=device.type),
    ):
        try:
            yield probe
        finally:
            sharded = list(filter(is_fully_sharded, wrapped.modules()))
            if sharded:
                # Before torch 2.13, a group with the head in it waits until the head has run.
                with suppress(InexactError):
                    probe.run()
            for module in sharded:
                module.reshard()  # type: ignore[operator]  # the root awaits a backward pass


@contextmanager
def in_evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Put a model in evaluation mode for a block, and then restore each module's own mode."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def tail_of_logits(probe: Probe) -> Tail:
    """The scale and cap that the model applies to the logits that it returns."""
    tail = _fit_tail(probe, lambda: probe.run().logits)
    with standing_in(probe.model, probe.layer) as stand_in:
        probe.run()
    weight, own = probe.layer.weight, probe.run().logits
    product = nn.functional.linear(stand_in.features.to(weight), weight, probe.layer.bias)
    gap = (tail.apply(product.float()) - own.to(weight.device)).abs().max()
    if gap > rounding_of(weight.dtype, weight.device) * product.abs().max() / tail.temperature:
        raise InexactError("its logits on a few tokens are not those of its output layer's weight")
    return tail


def tail_of_loss(probe: Probe) -> Tail:
    """The scale and cap that the model applies to its logits before the loss."""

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
    """Find the scale and cap from what `logits_of` returns when the layer gives a ramp.

    A model's natural logits are too small to show a cap.
    """

    def answer(features: Tensor, classes: int) -> Tensor:
        torch.set_grad_enabled(True)  # from here on, to show any parameter that the ramp meets
        return _ramp(features, classes)

    with torch.no_grad(), standing_in(probe.model, probe.layer, answer) as stand_in:
        found = logits_of()
    if found.requires_grad:
        raise InexactError("it has parameters after its output layer")
    features = stand_in.features
    given = _ramp(features, stand_in.out_features)
    if features.shape[:-1] != (_ROWS, _POSITIONS) or found.shape != given.shape:
        raise InexactError("it does not keep one logit for each position and each row of its head")
    found, given = found.cpu().double().flatten(), given.cpu().double().flatten()
    scale, limit = float(found[0]) / _TINY, float(found[1])
    if 0 < scale < math.inf and limit > 0:
        softcap = limit / scale if limit < scale * _HUGE / 2 else None
        tail = Tail(1.0 if math.isclose(scale, 1, rel_tol=1e-14) else 1 / scale, softcap)
        if torch.allclose(found, tail.apply(given), rtol=_TOLERANCE, atol=0):
            return tail
    raise InexactError("it does more to its logits than scale and cap them")


def _ramp(features: Tensor, classes: int) -> Tensor:
    """Made-up logits that sweep a wide range, after one tiny value and one huge one."""
    shape = (*features.shape[:-1], classes)
    ramp = torch.linspace(-8, 8.5, math.prod(shape), dtype=torch.float64).sinh()
    ramp[0], ramp[1] = _TINY, _HUGE
    return _in_widest_float(ramp.view(shape), features.device)


def _in_widest_float(values: Tensor, device: torch.device) -> Tensor:
    return values.to(device, devices.widest_float(device))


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
    """Measure `scale_of_features` on states of 1: half-precision ones give only three digits."""

    def give_ones(body: nn.Module, inputs: Any, output: Any) -> None:
        states = output["last_hidden_state"]
        output["last_hidden_state"] = _in_widest_float(torch.ones(states.shape), states.device)

    with (
        probe.model.base_model.register_forward_hook(give_ones),
        standing_in(probe.model, probe.layer) as stand_in,
    ):
        try:
            probe.run()
        except InexactError:  # a layer in between takes no float64
            return math.nan
    return float(stand_in.features.flatten()[0])


@untraced
def settings_of(model: Any) -> dict[str, Any]:
    """The settings that a scale or cap may depend on, to notice a change without a new trial."""
    holders = {
        "config": model.config,
        "text config": model.config.get_text_config(),
        "model": model,
    }
    return {
        f"{name} ({place})": value
        for place, holder in holders.items()
        for name, value in vars(holder).items()
        if isinstance(value, int | float) and _SETTING.search(name)
    }
