"""With the name of one of `PARTS` as an argument, it runs that part alone."""

import math
import os
import sys
from collections.abc import Iterable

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
    usual, others = measure(contests.main_work()), measure(contests.other_work())
    report.write("performance.md", "machine", report.machine())
    report.write("performance.md", "main work", report.timings(usual))
    report.write("performance.md", "other work", report.timings(others))
    charts.speedups(usual + others)
    report.write("performance.md", "memory", report.markdown(overheads.scratch_memory()))
    report.write("accuracy.md", "errors", report.markdown(accuracy.table()))


def small() -> None:
    report.write("performance.md", "small calls", report.markdown(small_calls.table()))
    report.write("performance.md", "first result", report.markdown(overheads.first_results()))


def kernels() -> None:
    outcomes = {case[:2]: sweep.run(case) for case in sweep.every_measure()}
    report.write("performance.md", "kernels", report.kernels(outcomes))


def cliffs() -> None:
    outcomes, large = {}, {}
    for panel, label, line, case in sweep.points():
        outcomes[panel, label, line] = outcome = sweep.run(case)
        name = f"{line.lower()}; {panel.lower()}: {label}"
        print(f"{name}: {outcome.speedup:.2f}×", flush=True)
        if math.prod(case.shape) > 10**6:
            large[name] = outcome.speedup
    charts.sweep(outcomes)
    machine = report.machine(("numpy", "numba", "torch"))
    report.write("performance.md", "machine for the sweep", machine)
    report.write("performance.md", "sweep", report.sweep_summary(large))


def tensors() -> None:
    parts = (
        training.from_logits,
        training.from_heads,
        training.from_bfloat16_heads,
        training.from_top_k,
    )
    outcomes = [outcome for part in parts for outcome in measure(part())]
    report.write("pytorch.md", "machine", f"{report.machine()}\n{report.blas()}")
    report.write("pytorch.md", "times", report.timings(outcomes))
    report.write("pytorch.md", "memory", report.markdown(head_memory.table()))


def classifier() -> None:
    page = "scikit-learn.md"
    report.write(page, "machine", report.machine(("numpy", "numba", "scipy", "scikit-learn")))
    report.write(page, "fits", report.markdown(fitting.whole_fits()))
    report.write(page, "agreement", report.markdown(fitting.agreement()))
    report.write(page, "log loss", report.timings(measure(fitting.log_losses())))


def files() -> None:
    report.write("scoring.md", "machine", report.machine(("polars", "pandas", "scikit-learn")))
    report.write("scoring.md", "times", report.markdown(scoring.table()))
    report.write("scoring.md", "coverage", report.markdown(coverage.table()))
    report.write("scoring.md", "ten models", report.markdown(scoring.ranking_table()))
    report.write("scoring.md", "ruled out", report.markdown(coverage.ranking_table()))
    report.write("scoring.md", "miscalibration", report.markdown(coverage.miscalibration_table()))
    report.write("calibration.md", "losses", report.markdown(scoring.calibration_losses()))
    report.write("calibration.md", "times", report.markdown(scoring.calibration_times()))


def language() -> None:
    from benchmarks import language as models  # noqa: PLC0415 - transformers is slow to import

    page, libraries = "language-models.md", ("numba", "scipy", "torch", "transformers")
    report.write(page, "machine", report.machine(libraries))
    report.write(page, "times", report.markdown(models.table()))
    report.write(page, "growth", report.markdown(models.growth()))
    report.write(page, "real run", report.markdown(models.real_run()))
    report.write(page, "start tokens", report.markdown(models.start_tokens()))
    report.write(page, "few documents", report.markdown(models.few_documents()))


def trl() -> None:
    from benchmarks import language as models  # noqa: PLC0415 - transformers is slow to import

    machine = report.machine(("numba", "scipy", "torch", "transformers", "trl"))
    table = report.markdown(models.table(models.TRL_PEERS))
    report.write("language-models.md", "TRL", f"{machine}\n\n{table}")


PARTS = {
    part.__name__: part
    for part in (arrays, small, kernels, cliffs, tensors, classifier, files, language, trl)
}
sweep.set_threads(timing.THREADS)
for part in sys.argv[1:] or PARTS:
    PARTS[part]()
