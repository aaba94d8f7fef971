"""Shares an evaluation among the processes that `torchrun` starts."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple

import torch
from torch import distributed

from natloss.lm._measuring import Tally

# The first to finish waits for the slowest machine.
_PATIENCE = timedelta(days=1)


class Share(NamedTuple):
    """This process takes one batch in every `ranks`."""

    rank: int = 0
    ranks: int = 1

    def gather(self, tally: Tally) -> None:
        """Add every rank's tally into the first's. Only one has each token, so sums are exact."""
        if self.ranks > 1:
            for array in filter(len, vars(tally).values()):
                as_numbers = array.view("uint8") if array.dtype == bool else array
                distributed.reduce(torch.from_numpy(as_numbers), 0)


@contextmanager
def share_of_launch() -> Iterator[Share]:
    if not distributed.is_available() or not distributed.is_torchelastic_launched():
        yield Share()
        return
    if torch.accelerator.is_available():
        local = int(os.environ["LOCAL_RANK"])
        torch.accelerator.set_device_index(local % torch.accelerator.device_count())
    # Only a few numbers for each token travel, and they are on the host.
    distributed.init_process_group("gloo", timeout=_PATIENCE)
    try:
        yield Share(distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
