"""`natloss lm` beside llama.cpp's `llama-perplexity`, as whole commands on the same tokens.

    python -m benchmarks.quantised FOLDER

FOLDER holds `original`, `F16.gguf`, `Q8_0.gguf` and `Q4_0.gguf`, as docs/language-models.md makes
them. `llama-perplexity` must be on the path, from the build that `llama_cpp` loads.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import numpy as np
from rich.filesize import decimal

from natloss import cli
from natloss.lm._windows import Window, WindowedCorpus

CONTEXT, CHUNKS, THREADS = 512, 12, 2
QUANTISATIONS = ("Q8_0", "Q4_0")


def in_chunks(count):
    """Make natloss score what `llama-perplexity` does: the second halves of `count` chunks."""

    def cut(corpus, context, stride, size):
        starts = range(0, count * context, context)
        windows = [Window(k, k + context // 2 + 1, k + context) for k in starts]
        positions = np.arange(len(corpus.ids))
        is_target = (positions % context > context // 2) & (positions < count * context)
        return WindowedCorpus(corpus, context, stride, size, windows).scoring(is_target)

    return mock.patch.object(WindowedCorpus, "of", cut)


def figures_in(log):
    """The perplexity and the mean KL that `llama-perplexity --kl-divergence` printed."""
    return [float(re.search(rf"Mean +{name} *: +(\S+)", log)[1]) for name in (r"PPL\(Q\)", "KLD")]


def table(folder: Path, scratch: Path) -> list[list[str]]:
    text, base = scratch / "text.txt", scratch / "base.kld"
    text.write_text("".join(topics.values())[: 6 * CHUNKS * CONTEXT])
    peer = ["llama-perplexity", "-t", THREADS, "-c", CONTEXT, "--kl-divergence-base", base]
    _, seconds = _timed(*peer, "-m", folder / "F16.gguf", "-f", text, "--chunks", CHUNKS)
    row = ["llama-perplexity, from F16.gguf", decimal(base.stat().st_size), seconds]
    for name in QUANTISATIONS:
        log, seconds = _timed(*peer, "-m", folder / f"{name}.gguf", "--kl-divergence")
        row += [*(f"{figure:.6f}" for figure in figures_in(log)), seconds]
    columns = [row]
    for source in ("F16.gguf", "original"):
        saved = scratch / f"{source}.safetensors"
        saving = ["lm", folder / source, text, "--context", CONTEXT, "--save-reference", saved]
        _, seconds = _timed(sys.executable, "-m", __spec__.name, *saving)
        row = [f"natloss, from {source}", decimal(saved.stat().st_size), seconds]
        for name in QUANTISATIONS:
            scoring = ["lm", folder / f"{name}.gguf", "--reference", saved, "--json"]
            printed, seconds = _timed(sys.executable, "-m", "natloss", *scoring)
            found = json.loads(printed)
            row += [f"{found['perplexity']:.6f}", f"{found['kl']['mean']:.6f}", seconds]
        columns.append(row)
    figures = [f"{name}: {x}" for name in QUANTISATIONS for x in ("perplexity", "mean KL", "time")]
    heading = ["", "The reference's file", "Time to save it", *figures]
    return list(map(list, zip(heading, *columns, strict=True)))


def _timed(*command) -> tuple[str, str]:
    environment, start = os.environ | {"OMP_NUM_THREADS": str(THREADS)}, time.perf_counter()
    printed = subprocess.check_output(
        list(map(str, command)), stderr=subprocess.DEVNULL, env=environment, text=True
    )
    return printed, f"{time.perf_counter() - start:.1f} s"


if __name__ == "__main__":
    if sys.argv[1] == "lm":  # one of the timed commands
        with in_chunks(CHUNKS):
            cli.main()
    from benchmarks import report

    with tempfile.TemporaryDirectory() as scratch:
        found = report.markdown(table(Path(sys.argv[1]), Path(scratch)))
    machine = report.machine(("llama-cpp-python", "torch", "transformers"))
    report.write(report.PERFORMANCE, "beside llama.cpp", f"{machine}\n\n{found}")
