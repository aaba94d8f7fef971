"""Compiles kernels for GPUs that are not here, and prints each compiler's report as JSON.

Run it without TRITON_INTERPRET: `python tests/gpu_compilation.py some`, or `few`, or `every`, with
any targets to keep to after that. The launches come from public calls, and go through Triton's own
specialisation of their arguments.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

import natloss as nl
import natloss.torch
from natloss._kernels.gpu import backend
from natloss._kernels.gpu.kernels import launching
from natloss._kernels.gpu.trust import Trust
from natloss._kernels.portable import devices

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
if triton.__version__.startswith("3.4."):  # it needs the linker of an installed ROCm
    del TARGETS["gfx942"]
TYPES = [torch.bfloat16, torch.float16, torch.float32]
LAYOUTS = {
    "long": lambda dtype: torch.empty(2, 131072, dtype=dtype),
    "odd": lambda dtype: torch.empty(2, 50257, dtype=dtype),
    "middling": lambda dtype: torch.empty(48, 1000, dtype=dtype),
    "short": lambda dtype: torch.empty(4096, 10, dtype=dtype),
    "strided": lambda dtype: torch.empty(2, 150, 1024, dtype=dtype).transpose(1, 2),
    "lone": lambda dtype: torch.empty(1, 1, dtype=dtype),  # Triton makes a constant of any 1
}


def labels(z, **options):
    return nl.Labels(torch.zeros(z.shape[:-1], dtype=torch.int64), ignore=-100, **options)


def weights(z):
    return {"sample_weight": torch.ones(z.shape[:-1]), "class_weight": torch.ones(z.shape[-1])}


def capped(z):
    return nl.Logits(z, temperature=2.0, softcap=30.0)


CALLS = {
    "loss": lambda p, z: nl.cross_entropy(labels(z), nl.Logits(z), reduction="mean"),
    "kl": lambda p, z: nl.kl_divergence(nl.Logits(p.detach()), nl.Logits(z, temperature=2.0)),
    "binary loss": lambda p, z: natloss.torch.binary_cross_entropy_with_logits(z, p.detach()),
    "head": lambda p, z: nl.cross_entropy(
        labels(z), nl.Linear(z[..., :1], z.new_empty(z.shape[-1], 1)), reduction="mean"
    ),
    "summary": lambda p, z: nl.summarize(labels(z), capped(z)).entropy,
    "smoothed loss": lambda p, z: nl.cross_entropy(
        labels(z, smoothing=0.1), nl.Logits(z), z_loss=1e-4, **weights(z)
    ),
    "decomposition": lambda p, z: sum(nl.decompose(nl.Logits(p), capped(z), reduction="sum")),
    "binary kl": lambda p, z: nl.binary_kl_divergence(nl.Logits(p), nl.Logits(z)),
    "soft loss": lambda p, z: nl.cross_entropy(p, nl.Logits(z), reduction="mean", **weights(z)),
    "drop-in": lambda p, z: natloss.torch.cross_entropy(
        z.movedim(-1, 1), p.movedim(-1, 1), label_smoothing=0.1
    ),
    "distillation": lambda p, z: nl.cross_entropy(nl.Logits(p), nl.Logits(z)),
    "weighted loss": lambda p, z: nl.cross_entropy(labels(z), capped(z), z_loss=1e-4, **weights(z)),
    "entropy": lambda p, z: nl.entropy(nl.Logits(z)),
    "likelihood": lambda p, z: nl.log_likelihood(labels(z), nl.Logits(z)),
    "pmf": lambda p, z: nl.pmf(labels(z), nl.Logits(z)),
    "label's decomposition": lambda p, z: sum(nl.decompose(labels(z), nl.Logits(z))),
    "normalisers": lambda p, z: nl.logsumexp(z).sum() + nl.softmax(z.detach()) + nl.log_softmax(z),
    "binary labels": lambda p, z: nl.binary_cross_entropy(
        nl.Labels(p.detach(), smoothing=0.1, ignore=-1), capped(z), pos_weight=2, reduction="mean"
    ),
    "binary others": lambda p, z: nl.binary_entropy(nl.Logits(z)) + nl.surprisal(nl.Logits(z)),
}


def few():
    """For an H100: the rows and heads of a language model, and a single class."""
    for name, layout in [("loss", "odd"), ("head", "odd"), ("kl", "odd"), ("kl", "lone")]:
        yield name, torch.bfloat16, layout, ["sm_90"]


def some():
    """Every kernel with every type for every target, and every call for at least one."""
    yield from few()
    main, others = list(CALLS)[:3], list(CALLS)[3:]
    for name, (row, dtype) in itertools.product(main, enumerate(TYPES)):
        yield name, dtype, ("long", "short", "strided")[row], list(TARGETS)
    turns = (
        itertools.cycle(choices)
        for choices in (TYPES, LAYOUTS, ["sm_90"] * 3 + [[*TARGETS][-1]] * 2)
    )
    for name, dtype, layout, target in zip(others, *turns, strict=False):
        yield name, dtype, layout, [target]


def every():
    for name, (row, layout) in itertools.product(CALLS, enumerate(LAYOUTS)):
        yield name, TYPES[(row + len(name)) % 3], layout, list(TARGETS)


def launches_of(name, dtype, layout):
    """Forward and backward. Nothing runs, so the results are whatever memory held."""
    launches = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NATLOSS_BACKEND", "triton")
        patch.setattr("natloss._engine.plans._is_interpreting", lambda: True)
        patch.setattr(Trust, "holds", lambda *_: True)
        patch.setattr(devices, "can_wait", lambda device: False)
        patch.setattr(backend, "_run_portable", None)
        patch.setattr(launching, "start", lambda launch, device: launches.append(launch))
        leaves = [LAYOUTS[layout](dtype).requires_grad_() for _ in "pq"]
        result = CALLS[name](*leaves)
        torch.autograd.grad(result, leaves, torch.ones_like(result), allow_unused=True)
    return launches


def activate(target):
    driver = SimpleNamespace(
        get_current_device=lambda: target,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: TARGETS[target],
    )
    triton.runtime.driver.set_active(driver)


def compiled(launch, target):
    activate(target)
    return launching.call(launch, is_amd=TARGETS[target].backend == "hip", only_compile=True)


def usage(kernel):
    """Registers for each thread, and the bytes that it spills to memory."""
    if "amdgcn" in kernel.asm:
        report, patterns = (
            kernel.asm["amdgcn"],
            (r"\.vgpr_count:", r"\.private_segment_fixed_size:"),
        )
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            report, patterns = subprocess.check_output(command, text=True), ("REG:", "STACK:")
    return [int(re.search(pattern + r"\s*(\d+)", report)[1]) for pattern in patterns]


def wide_accesses(kernel):
    """The number of its loads of 16 bytes, and of such stores."""
    code = kernel.asm.get("amdgcn") or kernel.asm["ptx"]
    return [
        len(re.findall(rf"{ptx}\.global\S*\.v4\.b32|(?:global|buffer)_{amd}_dwordx4", code))
        for ptx, amd in (("ld", "load"), ("st", "store"))
    ]


def is_alike_in_reverse(launch, kernel, target):
    """Whether `Work`'s fields in the opposite order give the same operations."""
    reverse = namedtuple("Work", launch.work._fields[::-1])(*launch.work[::-1])
    other = compiled(launch._replace(work=reverse), target)
    first, second = (re.findall(r"= (\w+\.\w+)", k.asm["ttir"]) for k in (kernel, other))
    return len(first) > 50 and sorted(first) == sorted(second)


def unlisted_reports(dtype, layout, target):
    """Of the kernels beside a `TopK`: the sum in each precision, and the gradient."""
    z = LAYOUTS[layout](dtype)
    k, table = min(z.shape[1], 64), torch.empty(1, dtype=torch.float64)
    row = z, z.stride(0), z.shape[1], table.long(), k, table, table
    activate(target)
    for name, *others in (
        ("gather_kernel", table.to(torch.int8), False),
        ("gather_kernel", table.to(torch.int8), True),
        ("scatter_kernel", z, z.stride(0)),
    ):
        kernel = launching.call_unlisted(name, (*row, *others), only_compile=True)
        registers, spilled = usage(kernel)
        yield {"unlisted": name, "target": target, "registers": registers, "spilled": spilled}


def main(which, *kept):
    for name, dtype, layout, all_targets in {"few": few, "some": some, "every": every}[which]():
        targets = [target for target in all_targets if not kept or target in kept]
        for launch, target in itertools.product(launches_of(name, dtype, layout), targets):
            kernel, config = compiled(launch, target), launch.config
            registers, spilled = usage(kernel)
            report = {"call": name, "type": str(dtype), "layout": layout, "target": target}
            report |= {"family": launch.config.family, "measure": config.measure, "by": config.by}
            report |= {"registers": registers, "spilled": spilled}
            report["wide loads"], report["wide stores"] = wide_accesses(kernel)
            if (name, layout, launch.config.family) == ("loss", "odd", "single") and config.by:
                report["alike in reverse"] = is_alike_in_reverse(launch, kernel, target)
            report["fuses"] = kernel.metadata.enable_fp_fusion
            report["waits"] = "barrier" in kernel.asm["ttir"]
            print(json.dumps(report), flush=True)
    cases = [("long", "sm_90"), ("lone", "sm_90"), ("odd", [*TARGETS][-1])]
    for dtype, (layout, target) in zip(TYPES, cases[: 1 if which == "few" else 3], strict=False):
        print(*map(json.dumps, unlisted_reports(dtype, layout, target)), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
