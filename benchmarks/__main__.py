"""Runs the timings, or the parts that are named as arguments. `studies` is the one without any."""

import math
import os
import sys
from collections.abc import Iterable
from functools import partial

# JAX has no setting for its thread count, so on a larger machine every library is held to two
# processors. This has to come before any of them starts its threads.
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
# These would hold BLAS to a kernel that may be slower than the one it would choose.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)


from benchmarks import (
    accuracy,
    charts,
    contests,
    coverage,
    fitting,
    head_memory,
    headlines,
    overheads,
    report,
    scoring,
    small_calls,
    sweep,
    timing,
    training,
)


def measure(all_contests: Iterable[timing.Contest]) -> list[timing.Outcome]:
    outcomes = []
    for contest in all_contests:
        outcomes.append(timing.run(contest))
        print(f"{contest.work}, {contest.shape}: {outcomes[-1].speedup:.2f}×", flush=True)
    return outcomes


def arrays() -> None:
    write("arrays", report.timings(measure(contests.on_arrays())))
    write("scratch memory", overheads.scratch_memory())


def tensors() -> None:
    parts = (
        training.from_logits,
        training.from_heads,
        training.from_bfloat16_heads,
        training.from_top_k,
    )
    write("training", report.timings([outcome for part in parts for outcome in measure(part())]))
    write("head memory", head_memory.table())


def kernels() -> None:
    write("kernels", report.kernels({case[:2]: sweep.run(case) for case in sweep.every_measure()}))


def cliffs() -> None:
    outcomes, large = {}, {}
    for panel, label, line, case in sweep.points():
        outcomes[panel, label, line] = outcome = sweep.run(case)
        name = f"{line.lower()}; {panel.lower()}: {label}"
        print(f"{name}: {outcome.speedup:.2f}×", flush=True)
        if math.prod(case.shape) > 10**6:
            large[name] = outcome.speedup
    charts.sweep(outcomes)
    write("sweep", report.sweep_summary(large))


def small() -> None:
    write("small calls", small_calls.table())
    write("first result", overheads.first_results())


def classifier() -> None:
    write("fits", fitting.whole_fits())
    write("log loss", report.timings(measure(fitting.log_losses())))


def files() -> None:
    write("files", scoring.table())
    write("ten models", scoring.ranking_table())
    write("calibration", scoring.calibration_times())


def language() -> None:
    from benchmarks import language as models  # noqa: PLC0415 - transformers is slow to import

    write("language models", models.table())
    write("growth", models.growth())


def studies() -> None:
    from benchmarks import language as models  # noqa: PLC0415 - transformers is slow to import

    tables = {
        "errors": accuracy.table,
        "coverage": coverage.table,
        "ruled out": coverage.ranking_table,
        "miscalibration": coverage.miscalibration_table,
        "few documents": models.few_documents,
        "calibration losses": scoring.calibration_losses,
        "agreement": fitting.agreement,
        "start tokens": models.start_tokens,
    }
    for marker, table in tables.items():
        report.write(report.DOCS / "accuracy.md", marker, table())


write = partial(report.write, report.PERFORMANCE)
TIMINGS = {
    part.__name__: part
    for part in (arrays, tensors, kernels, cliffs, small, classifier, files, language)
}
LIBRARIES = "numpy numba scipy torch jax optax scikit-learn pandas polars transformers trl"

sweep.set_threads(timing.THREADS)
if sys.argv[1:] == ["studies"]:
    studies()
else:
    for name in sys.argv[1:] or TIMINGS:
        TIMINGS[name]()
    write("machine", report.machine(LIBRARIES.split()))
    report.write(headlines.README, "headlines", headlines.text())
