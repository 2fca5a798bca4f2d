"""Copies of a GPU's pages and sequence states, in host memory."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from strata.cpu.workers import Workers
from strata.gpu.device import GpuDevice, vram_errors
from strata.gpu.pinned import touch
from strata.ops import STORE_BYTES
from strata.ops.state import ArrayStore


class GpuStore(ArrayStore):
    """Gathers an entry in VRAM, so that it crosses PCIe in few copies.

    The GPU copies the pieces that are in pinned RAM too, so that this happens in order with the kernels that use them.
    """

    def __init__(self, arrays: Sequence[Sequence[Tensor]], gpu: GpuDevice, workers: Workers) -> None:
        super().__init__(arrays)
        self._device = gpu.device
        self._workers = workers

    @vram_errors()
    def save(self, index: int) -> NDArray[np.uint8]:
        data = np.empty(self.entry_bytes, np.uint8)  # numpy asks for huge pages, and torch does not
        touch(data, self._workers)
        for entries, piece in self._pieces(index, data):
            piece.copy_(torch.cat([entry.to(self._device, non_blocking=True) for entry in entries]))
        return data

    @vram_errors()
    def load(self, index: int, data: NDArray[np.uint8]) -> None:
        for entries, piece in self._pieces(index, data):
            _scatter(piece.to(self._device), entries)

    def _pieces(self, index: int, data: NDArray[np.uint8]) -> Iterator[tuple[list[Tensor], Tensor]]:
        """Consecutive arrays' entries, and their part of `data`."""
        entries, start, end = [], 0, 0
        for entry in self._entries(index):
            entries.append(entry)
            end += len(entry)
            if end - start >= STORE_BYTES or start < end == len(data):
                yield entries, torch.from_numpy(data[start:end])
                entries, start = [], end


def _scatter(piece: Tensor, entries: Sequence[Tensor]) -> None:
    for entry, source in zip(entries, piece.split([len(entry) for entry in entries]), strict=True):
        entry.copy_(source, non_blocking=True)
