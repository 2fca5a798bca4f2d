"""Waiting for part of the work that the GPU has been given, and for its results."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from strata.gpu.device import GpuDevice
from strata.kernels.sampling.records import RESULT_WORDS


class Event:
    def __init__(self, gpu: GpuDevice) -> None:
        self._device = gpu.device
        self._event = torch.cuda.Event() if gpu.is_cuda else None

    def record(self) -> None:
        """Mark the end of the work that the current stream has been given so far."""
        if self._event:
            self._event.record(torch.cuda.current_stream(self._device))

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()

    def wait_on_stream(self) -> None:
        """The current stream waits, and the host does not."""
        if self._event:
            self._event.wait(torch.cuda.current_stream(self._device))


class Results:
    """The host's copy of the sampler's results."""

    def __init__(self, gpu: GpuDevice, most: int) -> None:
        self.host = gpu.host_words(max(most, 1) * RESULT_WORDS.value).view(-1, RESULT_WORDS.value)
        self._words, self._count, self._arrived = self.host.numpy(), 0, Event(gpu)

    def send(self, results: Tensor) -> None:
        """Copy them after all the work so far, which `read` waits for even if there are none."""
        self._count = len(results)
        self.host[: self._count].copy_(results, non_blocking=True)
        self._arrived.record()

    def read(self) -> NDArray[np.int32]:
        self._arrived.wait()
        return self._words[: self._count]
