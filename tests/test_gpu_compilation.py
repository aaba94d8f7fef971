"""The kernels compile for GPUs, keep their tiles in registers, and move 16 bytes at a time."""

import itertools
import json
import os

from gpu_compilation import TARGETS
from test_compilation import python

from natloss._kernels.gpu import coverage


def reports_of(which, cache):
    printed = python("tests/gpu_compilation.py", which, TRITON_INTERPRET=0, TRITON_CACHE_DIR=cache)
    return list(map(json.loads, printed.splitlines()))


def check_every_report(reports):
    assert [report for report in reports if report["spilled"] or not report["registers"]] == []
    assert not any(report["fuses"] for report in reports)
    assert all(r["waits"] for r in reports if r["by"] and r["family"] in ("single", "pair"))
    assert {r["alike in reverse"] for r in reports if "alike in reverse" in r} == {True}


def check_long_rows(reports):
    """Of 131,072 classes and of 50,257, which start between vectors."""
    plain = [
        r
        for r in reports
        if r["call"] in ("loss", "head", "kl")
        and r["layout"] in ("long", "odd")
        and r["family"] != "counting"
    ]
    assert {(r["call"], r["layout"]) for r in plain} >= {("loss", "odd"), ("head", "odd")}
    assert all(r["wide loads"] and bool(r["wide stores"]) == bool(r["by"]) for r in plain)
    for r in plain:
        if (r["family"], r["type"], r["target"]) == ("single", "torch.bfloat16", "sm_90"):
            # Four accesses take a thread's 32 classes. With 128 registers an SM holds four rows.
            assert r["wide loads"] >= (8 if r["by"] else 4) and r["wide stores"] in (0, 4)
            assert r["registers"] <= (128 if r["by"] else 96)


def test_kernels_compile_without_spills(tmp_path):
    """NATLOSS_COMPILE=every takes each call in each layout, and `few` only some for an H100."""
    which = os.environ.get("NATLOSS_COMPILE", "some")
    reports = reports_of(which, tmp_path)
    unlisted = [report for report in reports if "unlisted" in report]
    assert len(unlisted) >= 3 and all(r["registers"] and not r["spilled"] for r in unlisted)
    reports = [report for report in reports if report not in unlisted]
    check_every_report(reports)
    check_long_rows(reports)
    if which == "few":
        return
    assert {report["measure"] for report in reports} == set(coverage._FAMILIES)
    compiled = {(r["family"], r["by"], r["type"], r["target"]) for r in reports}
    assert compiled >= set(
        itertools.product(
            ["single", "pair", "binary"],
            ["", "q"],
            ["torch.float32", "torch.float16", "torch.bfloat16"],
            TARGETS,
        )
    )
