"""The device of `make gpu`: a GPU, or with TRITON_INTERPRET=1, the CPU and Triton's interpreter."""

import os
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor

from natloss._kernels.gpu import backend, products
from natloss._kernels.gpu.trust import Trust
from natloss._kernels.portable import devices

# By their directory, as some installed packages take the name `tests`.
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import oracle  # noqa: F401

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if IS_INTERPRETED else "cuda"

Step = Callable[[], list[Tensor]]


def description() -> str:
    """The device and the versions in use. It raises if there is no GPU, or no Triton."""
    import triton  # noqa: PLC0415 - it may be missing

    if not (IS_INTERPRETED or torch.cuda.is_available()):
        raise RuntimeError("torch sees no GPU. Set TRITON_INTERPRET=1 to interpret the kernels.")
    name = "Triton's interpreter" if IS_INTERPRETED else f"one {torch.cuda.get_device_name()}"
    versions = f"torch {torch.__version__} and Triton {triton.__version__}"
    return f"Run on {name}, with Python {platform.python_version()}, {versions}."


@contextmanager
def kernels_only(family: str, *, half_products: bool = False) -> Iterator[None]:
    """Raise if any pass falls back to plain torch, or if that family's kernel never runs."""
    from natloss._kernels.gpu.kernels import launching  # noqa: PLC0415 - Triton may be missing

    used, start, multiply = set(), launching.start, products.multiply
    _simulate_gpu()

    def noted_start(launch, device):
        used.add(launch.config.family)
        start(launch, device)

    def noted_product(*factors, add):
        used.add("products")
        multiply(*factors, add=add)

    def noted_unlisted(name, arguments, call=launching.call_unlisted):
        used.add("unlisted")
        call(name, arguments)

    def refuse(spec, *arguments, portable=backend._run_portable):
        if family == "unlisted" and spec.in_float64:  # the k + 1 outcomes, which no kernel takes
            return portable(spec, *arguments)
        gradient = f"the gradient by {spec.by} of " if spec.by else ""
        raise AssertionError(f"{gradient}{spec.measure} fell back to plain torch")

    def raise_cause(trust, device, part, error):
        raise error

    with (
        # On a GPU, natloss must choose the kernels by itself, as it does for a user.
        mock.patch.dict(os.environ, NATLOSS_BACKEND="triton" if IS_INTERPRETED else ""),
        mock.patch.object(launching, "start", noted_start),
        mock.patch.object(launching, "call_unlisted", noted_unlisted),
        mock.patch.object(products, "multiply", noted_product),
        mock.patch.object(backend, "_run_portable", refuse),
        mock.patch.object(Trust, "give_up", raise_cause),
    ):
        yield
    if family not in used:
        raise AssertionError(f"the {family} kernel never ran")
    if half_products and "products" not in used:
        raise AssertionError("the products fell back to float32")


def synchronize() -> None:
    if not IS_INTERPRETED:
        torch.cuda.synchronize()


def captured(step: Step) -> Step:
    """The step as a CUDA graph. Each call replays it, and returns the same tensors."""
    if IS_INTERPRETED:
        return _without_waiting(step)
    # Compilation and the self-checks come first, on a side stream as torch asks.
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        results = step()

    def replay() -> list[Tensor]:
        graph.replay()
        torch.cuda.synchronize()
        return results

    return replay


def _without_waiting(step: Step) -> Step:
    """The step as natloss runs it during a capture, for the interpreter, which has no graphs."""
    step()

    def again() -> list[Tensor]:
        with mock.patch.object(devices, "can_wait", return_value=False):
            return step()

    return again


@cache
def _simulate_gpu() -> None:
    """Make the interpreter round as a GPU does, unless a test already has."""
    if IS_INTERPRETED and "simulated_gpu" not in sys.modules:
        import simulated_gpu  # noqa: PLC0415 - it needs the interpreter

        simulated_gpu.install(setattr)
