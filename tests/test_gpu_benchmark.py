"""The GPU benchmark's contenders do the same work. Nothing is timed."""

import pytest
import torch
from gpus import DEVICE

from benchmarks import gpu

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script.*:DeprecationWarning")


@pytest.fixture
def works(kernels):
    kernels.forbid_portable()
    torch.manual_seed(0)
    return list(gpu.works(DEVICE.type, (4, 50), (4, 16, 50)))


def test_torch_agrees_with_natloss(works):
    assert len(works) == 4
    for work in works:
        gpu.require_agreement(work, "torch")


def test_a_peer_that_does_other_work_stops_the_run(works):
    work = works[0]
    work.losses["idle"] = lambda z, y: z.mean()
    with pytest.raises(SystemExit, match="idle differs"):
        gpu.require_agreement(work, "idle")
