"""Where experts lie when they are not in VRAM, and how the host sends them there."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from strata.gpu.events import Event
from strata.gpu.experts.usage import load_usage
from strata.gpu.pinned import PinnedAllocator
from strata.gpu.weights import WeightLoader, aligned
from strata.mapping import read_into
from strata.ops import Capacity, Experts
from strata.quant.planes import damage
from strata.quant.tiles import tiled_bytes
from strata.quant.types import StoredTensor

_SHARE_ON_FILE = Fraction(1, 4)  # a layer's least used quarter gets very few routes
_HALF_LIFE = 2048  # tokens after which a route counts half towards a place in RAM


class HostLayer(NamedTuple):
    """A layer's experts in RAM, as tiles.

    tiles    uint8 [kept, bytes]
    rows     int64 [experts]  each one's row there, or -1 if it is only in the file
    routes   f32   [experts]  a decaying count, which decides who has a row
    sources  int64 [experts]  in VRAM: where kernels read each one, or 0 if they cannot
    address  where the GPU reads `tiles`, or 0 if they are not pinned
    """

    tiles: Tensor
    rows: NDArray[np.int64]
    routes: NDArray[np.float32]
    sources: Tensor
    address: int

    def publish(self) -> None:
        """Bring `sources` up to date with `rows`, after all the work so far on the current stream."""
        pinned = (self.rows >= 0) & (self.address != 0)
        self.sources.copy_(torch.from_numpy(np.where(pinned, self.address + self.rows * self.tiles.shape[1], 0)))

    @property
    def on_file(self) -> bool:
        """Whether any expert is only in the file."""
        return len(self.tiles) < len(self.rows)

    @property
    def all_pinned(self) -> bool:
        """Whether the GPU can fetch every expert without the host."""
        return self.address != 0 and not self.on_file


def expert_size(layer: Experts) -> int:
    return tiled_bytes(_parts(layer))


def kept_in_ram(layers: Sequence[Experts], ram: int | None) -> list[int]:
    """How many of each layer's experts `ram` bytes hold.

    A layer that lacks any stops the step for the host, so a small shortage falls on few layers. They are the first,
    which lets the host get ahead of the GPU again afterwards. A large shortage falls on all alike.
    """
    whole = sum(layer.count * expert_size(layer) for layer in layers)
    shortage = 0 if ram is None else max(whole - ram, 0)
    share, kept = max(Fraction(shortage, whole or 1), _SHARE_ON_FILE), []
    for layer in layers:
        on_file = min(math.ceil(layer.count * share), -(-shortage // expert_size(layer)))
        shortage = max(shortage - on_file * expert_size(layer), 0)
        kept.append(layer.count - on_file)
    return kept


class BounceBuffer:
    """Two buffers, pinned if at all possible. Threads fill one while the copy engine drains the other."""

    def __init__(self, layers: Sequence[Experts], size: int, pinned: PinnedAllocator) -> None:
        self.size = max(size, *map(_bounced_bytes, layers))
        self._gpu = pinned.gpu
        self._memory = pinned.buffer(2 * aligned(self.size))
        self.pinned = self._memory.address != 0
        self._buffers = itertools.cycle([(buffer, Event(pinned.gpu)) for buffer in self._memory.tensor.view(2, -1)])

    @contextmanager
    def next_buffer(self) -> Iterator[Tensor]:
        """The buffer that has waited longer. The block fills it, and starts its copies on the current stream."""
        buffer, drained = next(self._buffers)
        drained.wait()
        try:
            yield buffer
        finally:
            drained.record()

    def send(self, sources: Tensor, rows: Sequence[tuple[int, int]]) -> None:
        """Pairs of a row and its target's address. torch's threads fill the buffer: ours take too long to wake."""
        copy, size = self._gpu.copier(), sources.shape[1]
        with self.next_buffer() as buffer:
            for index, (row, target) in enumerate(rows):
                piece = buffer.narrow(0, index * size, size).copy_(sources[row])
                copy(target, piece.data_ptr(), size)


class HostExperts:
    """The most used experts are in RAM, which is pinned from the last layer backwards as far as it can be."""

    def __init__(
        self,
        layers: Sequence[Experts],
        capacity: Capacity,
        pinned: PinnedAllocator,
        bounce: BounceBuffer,
        loader: WeightLoader,
    ) -> None:
        self._gpu, self._workers = pinned.gpu, loader.workers
        self._layers: dict[Experts, HostLayer] = {}
        self._buffers = []  # they stay pinned while they live
        self.first_usage = load_usage(layers)  # it sizes the cache's pools, and so decides which kernels are compiled
        shares = zip(layers, kept_in_ram(layers, capacity.ram_bytes), self.first_usage.copy(), strict=True)
        for layer, kept, usage in reversed(list(shares)):
            self._buffers.append(buffer := pinned.buffer(kept * expert_size(layer)))
            experts, rows = np.sort(np.argsort(-usage, kind="stable")[:kept]), np.full(layer.count, -1)
            rows[experts] = range(kept)
            tiles = buffer.tensor.view(kept, expert_size(layer))
            sources = torch.zeros(layer.count, dtype=torch.int64, device=self._gpu.device)
            stored = self._layers[layer] = HostLayer(tiles, rows, usage, sources, buffer.address)
            stored.publish()
            for run in np.split(experts, np.flatnonzero(np.diff(experts) > 1) + 1) if kept else ():
                parts = [part.rows(slice(run[0], run[-1] + 1)) for part in _parts(layer)]
                loader.add(parts, tiles.narrow(0, int(rows[run[0]]), len(run)))
            loader.flush()

        self.all_pinned = all(stored.all_pinned for stored in self._layers.values())
        self._bounce = None if self.all_pinned else bounce
        self.wake(loader)

    def wake(self, loader: WeightLoader) -> None:
        """Take the VRAM in which experts from the file are rewritten as tiles."""
        on_file = [layer for layer, stored in self._layers.items() if stored.on_file]
        size = self._bounce.size if self._bounce and on_file else 0
        self._repackers = {part: loader.repacker(part) for layer in on_file for part in _parts(layer)}
        self._file_rows, self._tiles = (torch.empty(size, dtype=torch.uint8, device=self._gpu.device) for _ in range(2))

    def sleep(self) -> None:
        self._repackers = {}
        self._file_rows = self._tiles = self._tiles.new_empty(0)

    def __getitem__(self, layer: Experts) -> HostLayer:
        return self._layers[layer]

    def tiers(self) -> dict[str, int]:
        """The experts' bytes that are pinned, in other RAM, and only in the file."""
        tiers = dict.fromkeys(("pinned", "pageable", "file"), 0)
        for tiles, rows, *_, address in self._layers.values():
            tiers["pinned" if address else "pageable"] += tiles.numel()
            tiers["file"] += (len(rows) - len(tiles)) * tiles.shape[1]
        return tiers

    def count_routes(self, layer: Experts, counts: NDArray[np.int32]) -> None:
        routes = self._layers[layer].routes
        routes *= 0.5 ** (int(counts.sum()) / (layer.top_k * _HALF_LIFE))
        routes += counts

    def send(self, layer: Experts, targets: Iterable[tuple[int, int]]) -> None:
        """Start copying each of some experts to an address in VRAM. Raises ModelError if the file is bad."""
        stored, bounce, kept, on_file = self._layers[layer], self._bounce, [], []
        copy, size = self._gpu.copier(), stored.tiles.shape[1]
        for expert, target in targets:
            if (row := int(stored.rows[expert])) < 0:
                on_file.append((expert, target))
            elif stored.address or not (bounce and bounce.pinned):
                copy(target, stored.tiles.data_ptr() + row * size, size)
            else:
                kept.append((row, target))
        if not bounce:
            return
        count = bounce.size // _bounced_bytes(layer)
        for first in range(0, len(kept), count):
            bounce.send(stored.tiles, kept[first : first + count])
        if on_file:
            on_file.sort()  # the order of the file
            damaged = torch.zeros(len(_parts(layer)), dtype=torch.int32, device=self._tiles.device)
            for first in range(0, len(on_file), count):
                self._send_on_file(bounce, layer, dict(on_file[first : first + count]), damaged)
            for part in itertools.compress(_parts(layer), damaged.tolist()):
                raise damage(part)
            self._promote(stored, dict(on_file))

    def _promote(self, stored: HostLayer, targets: dict[int, int]) -> None:
        """Experts that were just read from the file to these addresses take the rows of any with fewer routes."""
        kept = np.flatnonzero(stored.rows >= 0)
        victims = kept[np.argsort(stored.routes[kept], kind="stable")].tolist()
        candidates = sorted(targets, key=lambda expert: -stored.routes[expert])
        copy, size = self._gpu.copier(), stored.tiles.shape[1]
        for expert, victim in zip(candidates, victims, strict=False):
            if stored.routes[expert] <= stored.routes[victim]:
                break
            row, stored.rows[victim] = int(stored.rows[victim]), -1
            copy(stored.tiles.data_ptr() + row * size, targets[expert], size)
            stored.rows[expert] = row
        stored.publish()

    def _send_on_file(self, bounce: BounceBuffer, layer: Experts, targets: dict[int, int], damaged: Tensor) -> None:
        """The file's rows are copied as they are, part after part, and the GPU makes the tiles."""
        parts = _parts(layer)
        sizes = [len(targets) * part.data[0].size for part in parts]
        *starts, end = itertools.accumulate(map(aligned, sizes), initial=0)
        with bounce.next_buffer() as buffer:
            reads = [
                (part.data[expert], piece)
                for part, start, size in zip(parts, starts, sizes, strict=True)
                for expert, piece in zip(targets, buffer.numpy()[start:][:size].reshape(len(targets), -1), strict=True)
            ]
            self._workers.map(lambda read: read_into(*read), reads)
            self._file_rows[:end].copy_(buffer[:end], non_blocking=True)
        tiles = self._tiles[: len(targets) * expert_size(layer)].view(len(targets), -1)
        outs = tiles.split([tiled_bytes([part]) for part in parts], dim=1)
        for i, part in enumerate(parts):
            rows = self._file_rows.narrow(0, starts[i], sizes[i]).view(len(targets), *part.data.shape[1:])
            self._repackers[part](rows, outs[i], damaged[i:])
        copy = self._gpu.copier()
        for expert, target in zip(tiles, targets.values(), strict=True):
            copy(target, expert.data_ptr(), len(expert))


def _parts(layer: Experts) -> tuple[StoredTensor, ...]:
    return layer.gate_up.parts + layer.down.parts


def _bounced_bytes(layer: Experts) -> int:
    """What one expert takes of a buffer, as tiles or as the file has it."""
    return max(expert_size(layer), sum(aligned(part.data[0].size) for part in _parts(layer)))
