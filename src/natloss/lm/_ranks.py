"""Shares an evaluation among the processes that `torchrun` starts."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple

import torch
from torch import distributed

from natloss.lm._measuring import TokenMeasures

# The first to finish waits for the slowest machine.
_PATIENCE = timedelta(days=1)


class Ranks(NamedTuple):
    """The `size` processes that take turns at the batches, of which this is number `own`."""

    own: int = 0
    size: int = 1

    def gather(self, measures: TokenMeasures) -> None:
        """Add every rank's measures into the first's. Each token has one rank, so that is exact."""
        for array in filter(len, measures) if self.size > 1 else ():
            as_numbers = array.view("uint8") if array.dtype == bool else array
            distributed.reduce(torch.from_numpy(as_numbers), 0)


@contextmanager
def joining_ranks() -> Iterator[Ranks]:
    """Join the other processes for the length of a block, if `torchrun` started this one."""
    if not distributed.is_available() or not distributed.is_torchelastic_launched():
        yield Ranks()
        return
    if torch.accelerator.is_available():
        local = int(os.environ["LOCAL_RANK"])
        torch.accelerator.set_device_index(local % torch.accelerator.device_count())
    output = os.dup(1)
    os.dup2(2, 1)  # or what some releases of gloo print would spoil the report
    try:
        # Only a few numbers for each token travel, and they are on the host.
        distributed.init_process_group("gloo", timeout=_PATIENCE)
    finally:
        os.dup2(output, 1)
        os.close(output)
    try:
        yield Ranks(distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
