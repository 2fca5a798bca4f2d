"""What a step asks of the experts' store, and the store that has them all in VRAM."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from strata.gpu.device import GpuDevice
from strata.gpu.experts.host import expert_size
from strata.gpu.weights import WeightLoader
from strata.kernels.matmul.panels import Routes
from strata.ops import Experts


class Placement(NamedTuple):
    """int64 [experts]: where to read each expert. With `some_on_cpu`, 0 leaves an expert to the CPU."""

    addresses: Tensor
    some_on_cpu: bool


class ExpertStore:
    """The defaults suit experts that never move."""

    counts_routes: bool = False  # whether `place` needs the routes' counts
    buffers_pinned: bool = True  # those in RAM that a step copies to, as a graph needs
    lent_bytes: int = 0  # of the scratch memory, which it holds just now

    def make_room(self, rows: int) -> None:
        """Before each step, outside its graph: give up the memory that it needs, or take what it leaves idle."""

    def stops_for_host(self, experts: Experts) -> bool:
        """Whether `place` cuts a graph at this layer. No second stream may then be busy."""
        return False

    @abstractmethod
    def place(self, experts: Experts, routes: Routes, predicted: Routes | None = None) -> Placement:
        """Make a layer's experts readable by the kernels that follow. Layers come in order.

        `predicted` are the routes of the `following` layer, if any.
        """

    def following(self, experts: Experts, rows: int = 1) -> Experts | None:
        """The next layer, if predicting its routes would help a step of so many rows."""
        return None

    def prefetch(self, experts: Experts, predicted: Routes, ready: torch.cuda.Event | None) -> None:
        """After `place`: start copying the next layer's experts, by routes that another stream may have `ready`."""

    def uses(self) -> tuple[int, int]:
        """Hits and misses so far."""
        return 0, 0

    def clear(self) -> None:
        """Forget what is cached. A step that was cut short may have assigned slots that it never filled."""

    @abstractmethod
    def held(self) -> NDArray[np.bool_]:
        """[layers, experts]: which are in VRAM."""

    def uncounted(self) -> AbstractContextManager[None]:
        """Around steps that no request asked for, before `open`. They do not decide which experts RAM keeps."""
        return nullcontext()

    def rehearsal(self) -> AbstractContextManager[None]:
        """As `uncounted`, with an empty cache, and with the GPU computing every expert."""
        return nullcontext()

    def open(self) -> None:
        """Before the first request: load the experts that earlier runs used most."""

    def close(self) -> None:
        """Save how much this run used each expert."""


class ResidentExperts(ExpertStore):
    def __init__(self, layers: Sequence[Experts], gpu: GpuDevice, loader: WeightLoader) -> None:
        sizes = [layer.count * expert_size(layer) for layer in layers]
        self._memory = torch.empty(sum(sizes), dtype=torch.uint8, device=gpu.device)
        self._addresses: dict[Experts, Tensor] = {}
        for layer, memory in zip(layers, self._memory.split(sizes) if layers else (), strict=True):
            loader.add(layer.gate_up.parts + layer.down.parts, memory.view(layer.count, -1))
            offsets = expert_size(layer) * torch.arange(layer.count, device=gpu.device)
            self._addresses[layer] = memory.data_ptr() + offsets
        loader.flush()

    def place(self, experts: Experts, routes: Routes, predicted: Routes | None = None) -> Placement:
        return Placement(self._addresses[experts], some_on_cpu=False)

    def held(self) -> NDArray[np.bool_]:
        return np.array([[True] * layer.count for layer in self._addresses], bool, ndmin=2)
