"""Copies of the card's pages and sequence states, in host memory."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from strata.cpu.workers import Workers
from strata.gpu.device import GpuDevice, vram_errors
from strata.gpu.pinned import touch


class GpuStore:
    """An entry is one row of each table, and crosses PCIe as one.

    A table is a list of tensors [rows, width] whose rows count on from one to the next. They may be in pinned memory,
    and are then copied by the card too, so that this happens in turn with the kernels that use them.
    """

    def __init__(self, tables: Sequence[Sequence[Tensor]], gpu: GpuDevice, workers: Workers) -> None:
        self._device = gpu.device
        self._workers = workers
        self._tables = [[run.view(torch.uint8) for run in table] for table in tables]
        self._sizes = [table[0].shape[1] for table in self._tables]
        self.entry_bytes = sum(self._sizes)

    @vram_errors()
    def save(self, index: int) -> NDArray[np.uint8]:
        data = np.empty(self.entry_bytes, np.uint8)  # numpy asks for huge pages, and torch does not
        if self._tables:
            touch(data, self._workers)
            rows = [_row(table, index).to(self._device, non_blocking=True) for table in self._tables]
            torch.from_numpy(data).copy_(torch.cat(rows))
        return data

    @vram_errors()
    def load(self, index: int, data: NDArray[np.uint8]) -> None:
        if self._tables:
            pieces = torch.from_numpy(data).to(self._device).split(self._sizes)
            for table, piece in zip(self._tables, pieces, strict=True):
                _row(table, index).copy_(piece, non_blocking=True)


def _row(table: Sequence[Tensor], index: int) -> Tensor:
    first, *rest = table
    return first[index] if index < len(first) else _row(rest, index - len(first))
