"""Shards of the classes on the Triton kernels. A rank raises on the warning of a fall-back."""

import pytest
import torch
from sharding import on_ranks
from test_linear import assert_near
from test_sharded import CALLS, HEAD_LOSS, HEADS_KL, MESHES, SUMMARY, check, inputs

from natloss._kernels.gpu.kernels.language import IS_INTERPRETED

pytestmark = pytest.mark.skipif(not IS_INTERPRETED, reason="the ranks hold CPU tensors")


@pytest.mark.parametrize("call", [SUMMARY, HEADS_KL])
def test_float32(call):
    check(*MESHES["classes in 2"], call, inputs(dtype=torch.float32), backend="triton")


def test_a_bfloat16_head():
    """The ranks' interpreter truncates the gradient by the logits, which is then rounded again."""
    tensors, wrt = inputs(dtype=torch.bfloat16), CALLS[HEAD_LOSS].split()
    found, true = (
        on_ranks(*MESHES["classes in 2"], HEAD_LOSS, tensors, wrt, backend=backend)
        for backend in ("triton", "portable")
    )
    assert_near(found.results[0], true.results[0], 1e-5)
    assert not torch.equal(found.gradients["W"], true.gradients["W"])
    for name in wrt:
        assert_near(found.gradients[name].double(), true.gradients[name].double(), 2**-6)
