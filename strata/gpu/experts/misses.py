"""How the host learns which experts a layer lacks, when it has to send them itself."""

import numpy as np
import torch
from torch import Tensor

from strata.gpu.device import GpuDevice
from strata.kernels.launch import warming_up


class Misses:
    """The host's copy of what a placement kernel wrote. A graph can make the copy, so the host only has to wait."""

    def __init__(self, gpu: GpuDevice, experts: int) -> None:
        self._outputs = gpu.host_zeros((2 * experts + 1,), torch.int64)
        self._counts = gpu.host_words(experts)
        self._addresses, self._moves = self._outputs.numpy()[:experts], self._outputs.numpy()[experts:].view(np.int32)
        self.counts = self._counts.numpy()

    @property
    def pinned(self) -> bool:
        return self._outputs.is_pinned() and self._counts.is_pinned()

    def copy(self, outputs: Tensor, counts: Tensor | None = None) -> None:
        """Start on the current stream. `outputs` has a `LayerCache`'s addresses and then its moves."""
        self._outputs.copy_(outputs, non_blocking=True)
        if counts is not None:
            self._counts.copy_(counts, non_blocking=True)

    def read(self) -> list[tuple[int, int]]:
        """Once the copy has arrived: each expert to send, with its address in VRAM."""
        if warming_up():
            return []
        experts = self._moves[1 : 1 + self._moves[0]]
        return list(zip(experts.tolist(), self._addresses[experts].tolist(), strict=True))
