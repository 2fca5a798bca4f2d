"""Copies of a GPU's pages and sequence states, in host memory."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from strata.cpu.workers import Workers
from strata.gpu.device import GpuDevice, vram_errors
from strata.gpu.pinned import touch
from strata.ops.state import ArrayStore


class GpuStore(ArrayStore):
    """Gathers an entry in VRAM, so that it crosses PCIe in one copy.

    The GPU copies the pieces that are in pinned RAM too, so that this happens in order with the kernels that use them.
    """

    def __init__(self, arrays: Sequence[Sequence[Tensor]], gpu: GpuDevice, workers: Workers) -> None:
        super().__init__(arrays)
        self._device = gpu.device
        self._workers = workers

    @vram_errors()
    def save(self, index: int) -> NDArray[np.uint8]:
        data = np.empty(self.entry_bytes, np.uint8)  # numpy asks for huge pages, and torch does not
        if self.entry_bytes:
            touch(data, self._workers)
            entries = [entry.to(self._device, non_blocking=True) for entry in self._entries(index)]
            torch.from_numpy(data).copy_(torch.cat(entries))
        return data

    @vram_errors()
    def load(self, index: int, data: NDArray[np.uint8]) -> None:
        if self.entry_bytes:
            sources = torch.from_numpy(data).to(self._device).split(self._sizes)
            for entry, source in zip(self._entries(index), sources, strict=True):
                entry.copy_(source, non_blocking=True)
