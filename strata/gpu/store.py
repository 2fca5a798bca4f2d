"""Copies of the card's pages and sequence states, in host memory."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from strata.cpu.workers import Workers
from strata.gpu.card import vram_errors
from strata.gpu.pinned import touch


class GpuStore:
    """Each tensor is cut into `count` equal pieces, and an entry is one piece of each. It crosses PCIe as one."""

    def __init__(self, tensors: Sequence[Tensor], count: int, workers: Workers) -> None:
        self._workers = workers
        self._tensors = [tensor.view(count, -1).view(torch.uint8) for tensor in tensors]
        self._sizes = [tensor.shape[1] for tensor in self._tensors]

    @vram_errors()
    def save(self, index: int) -> NDArray[np.uint8]:
        data = np.empty(sum(self._sizes), np.uint8)  # numpy asks for huge pages, and torch does not
        if self._tensors:
            touch(data, self._workers)
            torch.from_numpy(data).copy_(torch.cat([tensor[index] for tensor in self._tensors]))
        return data

    @vram_errors()
    def load(self, index: int, data: NDArray[np.uint8]) -> None:
        if self._tensors:
            pieces = torch.from_numpy(data).to(self._tensors[0].device).split(self._sizes)
            for tensor, piece in zip(self._tensors, pieces, strict=True):
                tensor[index] = piece
