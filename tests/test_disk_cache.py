"""Whatever is wrong with a cached kernel, it is compiled again, and then found."""

import errno

import numba
import pytest
from numba.core import caching, codegen

from natloss._kernels.cpu.simd.compiler import compile_kernel
from natloss._kernels.cpu.simd.control import integer

ANSWER = 0x1122334455667788
DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "garbage": lambda data: data[::-1],
}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


def outcome():
    kernel = compile_kernel("answer", lambda _: integer(ANSWER), [numba.int64])
    assert kernel((0,)) == ANSWER
    return "hit" if kernel.code.stats.cache_hits else "compiled"


def assert_mended_after(damage, folder, suffix):
    outcome()
    (entry,) = folder.rglob(f"*_kernel*.{suffix}")
    entry.write_bytes(damage(entry.read_bytes()))
    assert [outcome(), outcome()] == ["compiled", "hit"]


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_file(suffix, damage, tmp_path):
    assert_mended_after(DAMAGE[damage], tmp_path, suffix)


def test_damaged_machine_code_in_a_file_that_still_loads(tmp_path):
    def damage(data):
        # x86 holds the constant as it is. Arm spreads it over instructions, so any byte will do.
        at = data.find(ANSWER.to_bytes(8, "little")) % (len(data) - 99)
        return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]

    assert_mended_after(damage, tmp_path, "nbc")


def test_code_for_another_processor_under_this_ones_index(tmp_path, monkeypatch):
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(codegen.JITCPUCodegen, "magic_tuple", lambda _: ("another",))
        outcome()
    (entry,) = tmp_path.rglob("*_kernel*.nbc")
    next(tmp_path.rglob("*_kernel*.nbi")).unlink()
    foreign = entry.read_bytes()
    assert_mended_after(lambda _: foreign, tmp_path, "nbc")


def test_a_full_disk(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(caching.IndexDataCacheFile, "_open_for_write", refuse)
    assert [outcome(), outcome()] == ["compiled", "compiled"]


def test_kernels_compile_where_numba_is_told_not_to(monkeypatch):
    """Projects set NUMBA_DISABLE_JIT to measure the coverage of their own code."""
    monkeypatch.setattr(numba.config, "DISABLE_JIT", True)
    assert outcome() == "compiled"
