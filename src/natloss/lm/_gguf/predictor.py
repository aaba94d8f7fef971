"""Runs a GGUF model, and gives its logits a few hundred tokens at a time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack

import llama_cpp as llama
import numpy as np
import torch

from natloss._distributions import Logits
from natloss._kernels import thread_count
from natloss._kernels.protocol import Array
from natloss.lm._gguf import library
from natloss.lm._models import CAUSAL_ONLY, ROWS_AT_ONCE
from natloss.lm._options import default_device
from natloss.lm._windows import Batch

_ALL_LAYERS = 2**30


class GgufPredictor:
    """A file's weights and a context of llama.cpp, which `resources` frees."""

    mixes_rows = False

    def __init__(
        self, path: str, context: int, device: torch.device | None, resources: ExitStack
    ) -> None:
        uses_gpu = device is None or device.type != "cpu"
        placement = {"n_gpu_layers": _ALL_LAYERS if uses_gpu else 0}
        if uses_gpu and device is not None and device.index is not None:
            placement |= {"main_gpu": device.index, "split_mode": llama.LLAMA_SPLIT_MODE_NONE}
        self._model = model = library.Model(path, **placement)  # which is freed if it is dropped
        resources.callback(model.close)
        self.name, self.classes, self.device = model.name, model.classes, device or default_device()
        threads = thread_count.for_tensors()
        parameters = library.with_fields(
            llama.llama_context_default_params(),
            n_ctx=context,
            n_batch=ROWS_AT_ONCE,
            n_ubatch=ROWS_AT_ONCE,
            n_threads=threads,
            n_threads_batch=threads,
            op_offload=uses_gpu,
        )
        self._context = llama.llama_init_from_model(model.pointer, parameters)
        if not self._context:
            problem = f"{self.name} cannot be run with a context of {context:,}"
            raise library.failure(problem, "Lower --context, or pass --device cpu.")
        resources.callback(llama.llama_free, self._context)
        self._batch = llama.llama_batch_init(ROWS_AT_ONCE, 0, 1)
        resources.callback(llama.llama_batch_free, self._batch)
        for row in range(ROWS_AT_ONCE):  # all are of sequence 0
            self._batch.n_seq_id[row], self._batch.seq_id[row][0] = 1, 0

    def predictions(self, batch: Batch) -> Iterator[Logits]:
        for tokens, is_wanted in zip(batch.tokens, batch.is_wanted, strict=True):
            llama.llama_memory_clear(llama.llama_get_memory(self._context), True)
            for start in range(0, np.flatnonzero(is_wanted)[-1] + 1, ROWS_AT_ONCE):
                some = slice(start, start + ROWS_AT_ONCE)
                self._decode(tokens[some], is_wanted[some], start)
                if rows := int(is_wanted[some].sum()):
                    yield self._logits(rows)

    def _decode(self, tokens: Array, is_wanted: Array, start: int) -> None:
        batch, count = self._batch, len(tokens)
        batch.n_tokens = count
        columns = (batch.token, tokens), (batch.pos, start + np.arange(count))
        for pointer, values in (*columns, (batch.logits, is_wanted)):
            np.ctypeslib.as_array(pointer, (count,))[:] = values
        library.listen()
        if llama.llama_decode(self._context, batch):
            raise library.failure(f"{self.name} failed", "Lower --context, or pass --device cpu.")

    def _logits(self, rows: int) -> Logits:
        """A view of llama.cpp's own buffer, which has a row for each prediction that was wanted."""
        if not (pointer := llama.llama_get_logits(self._context)):
            raise library.failure(f"{self.name} gives no logits", CAUSAL_ONLY)
        return Logits(torch.from_numpy(np.ctypeslib.as_array(pointer, (rows, self.classes))))
