"""The kernels compile for GPUs, and keep their tiles in registers."""

import itertools
import json
import os

from test_compilation import python

from natloss._kernels.gpu import coverage


def test_kernels_compile_without_spills(tmp_path):
    """NATLOSS_COMPILE=every takes each call in each layout, which takes minutes."""
    which = os.environ.get("NATLOSS_COMPILE", "some")
    printed = python(
        "tests/gpu_compilation.py", which, TRITON_INTERPRET=0, TRITON_CACHE_DIR=tmp_path
    )
    reports = list(map(json.loads, printed.splitlines()))

    assert [report for report in reports if report["spilled"] or not report["registers"]] == []
    assert {report["measure"] for report in reports} == set(coverage._FAMILIES)
    assert not any(report["fuses"] for report in reports)
    assert all(r["waits"] for r in reports if r["by"] and r["family"] in ("single", "pair"))
    plain = [r for r in reports if r["call"] in ("loss", "kl") and r["layout"] == "long"]
    assert all(r["wide"] for r in plain if r["family"] != "counting")
    compiled = {(r["family"], r["by"], r["type"], r["target"]) for r in reports}
    assert compiled >= set(
        itertools.product(
            ["single", "pair", "binary"],
            ["", "q"],
            ["torch.float32", "torch.float16", "torch.bfloat16"],
            ["sm_80", "sm_90", "gfx942"],
        )
    )
