"""The least that any kernel must do: read its input once, and write its result."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from benchmarks.timing import THREADS, Call

_pool = ThreadPoolExecutor(THREADS)


def of(arrays: list[np.ndarray], *, writes: bool = False, threads: int = THREADS) -> list[Call]:
    """In NumPy and in torch, on the arrays' bytes. A result has the size of the first."""
    flat = [array.ravel("K").view(np.uint8) for array in arrays]
    flat = [array[: len(array) & -4].view(np.int32) for array in flat]
    tensors = [torch.from_numpy(array) for array in flat]
    spread = _pool.map if threads > 1 else map

    def parts(*whole: np.ndarray) -> list[list[np.ndarray]]:
        return [np.array_split(array, threads) for array in whole]

    if not writes:
        pieces = [piece for array in parts(*flat) for piece in array]
        return [lambda: list(spread(np.max, pieces)), lambda: [each.amax() for each in tensors]]

    # Both write to NumPy's memory, whose huge pages are the cheaper to touch.
    def in_numpy() -> np.ndarray:
        out = np.empty_like(flat[0])
        list(spread(np.bitwise_or, *parts(flat[0], flat[-1], out)))
        return out

    def in_torch() -> torch.Tensor:
        out = torch.from_numpy(np.empty_like(flat[0]))
        return torch.bitwise_or(tensors[0], tensors[-1], out=out)

    return [in_numpy, in_torch]
