"""Where experts lie when they are not in VRAM, and how the host sends them there."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from strata.gpu.events import Event
from strata.gpu.experts.usage import load_usage
from strata.gpu.pinned import Pinner
from strata.gpu.weights import Packer, aligned
from strata.mapping import read_into
from strata.ops import Capacity, Experts
from strata.quant.planes import damage
from strata.quant.tiles import tiled_bytes
from strata.quant.types import StoredTensor


class HostLayer(NamedTuple):
    """A layer's experts in RAM, as tiles.

    tiles    uint8 [kept, bytes]
    rows     int64 [experts]  each one's row there, or -1 if it is only in the file
    address  where the card reads `tiles`, or 0 if they are not pinned
    """

    tiles: Tensor
    rows: NDArray[np.int64]
    address: int

    @property
    def sources(self) -> NDArray[np.int64]:
        """Where the card reads each expert, or 0 if it cannot."""
        return np.where((self.rows >= 0) & (self.address != 0), self.address + self.rows * self.tiles.shape[1], 0)

    @property
    def direct(self) -> bool:
        """Whether the card can fetch every expert without the host."""
        return self.address != 0 and len(self.tiles) == len(self.rows)


def expert_size(layer: Experts) -> int:
    return tiled_bytes(_parts(layer))


def kept_in_ram(layers: Sequence[Experts], ram: int | None) -> list[int]:
    """How many of each layer's experts `ram` bytes hold: the same share of all."""
    whole = sum(layer.count * expert_size(layer) for layer in layers)
    return [layer.count if ram is None else layer.count * min(ram, whole) // whole for layer in layers]


class BounceBuffer:
    """Two buffers, pinned if at all possible. Threads fill one while the copy engine drains the other."""

    def __init__(self, layers: Sequence[Experts], size: int, pinner: Pinner) -> None:
        self.size = max(size, *map(_relayed_bytes, layers))
        self._memory = pinner.buffer(2 * aligned(self.size))
        self.pinned = self._memory.address != 0
        self._turns = itertools.cycle([(buffer, Event(pinner.gpu)) for buffer in self._memory.tensor.view(2, -1)])

    @contextmanager
    def turn(self) -> Iterator[Tensor]:
        """The buffer that has waited longer. The block fills it, and starts its copies on the current stream."""
        buffer, drained = next(self._turns)
        drained.wait()
        try:
            yield buffer
        finally:
            drained.set()

    def pass_on(self, copies: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Sources and their targets. torch's threads fill the buffer: they spin, and ours take too long to wake."""
        with self.turn() as buffer:
            for index, (source, target) in enumerate(copies):
                room = buffer.narrow(0, index * len(source), len(source))
                target.copy_(room.copy_(source), non_blocking=True)


class HostExperts:
    """The experts that earlier runs used most are in RAM, which is pinned layer by layer as far as it can be."""

    def __init__(
        self, layers: Sequence[Experts], capacity: Capacity, pinner: Pinner, relay: BounceBuffer, packer: Packer
    ) -> None:
        self._workers = packer.workers
        self._homes: dict[Experts, HostLayer] = {}
        self._buffers = []
        for layer, kept, usage in zip(layers, kept_in_ram(layers, capacity.ram_bytes), load_usage(layers), strict=True):
            self._buffers.append(buffer := pinner.buffer(kept * expert_size(layer)))
            experts, rows = np.sort(np.argsort(-usage, kind="stable")[:kept]), np.full(layer.count, -1)
            rows[experts] = range(kept)
            home = self._homes[layer] = HostLayer(buffer.tensor.view(kept, expert_size(layer)), rows, buffer.address)
            for run in np.split(experts, np.flatnonzero(np.diff(experts) > 1) + 1) if kept else ():
                parts = [part.rows(slice(run[0], run[-1] + 1)) for part in _parts(layer)]
                packer.add(parts, home.tiles.narrow(0, int(rows[run[0]]), len(run)))
            packer.flush()

        self.direct = all(home.direct for home in self._homes.values())
        self._relay = None if self.direct else relay
        filed = [layer for layer, home in self._homes.items() if len(home.tiles) < layer.count]
        self._repackers = {part: packer.repacker(part) for layer in filed for part in _parts(layer)}
        self._stored, self._tiles = (
            torch.empty(relay.size if filed else 0, dtype=torch.uint8, device=pinner.gpu.device) for _ in range(2)
        )

    def __getitem__(self, layer: Experts) -> HostLayer:
        return self._homes[layer]

    def tiers(self) -> dict[str, int]:
        """The experts' bytes that are pinned, in other RAM, and only in the file."""
        tiers = dict.fromkeys(("pinned", "pageable", "file"), 0)
        for tiles, rows, address in self._homes.values():
            tiers["pinned" if address else "pageable"] += tiles.numel()
            tiers["file"] += (len(rows) - len(tiles)) * tiles.shape[1]
        return tiers

    def send(self, layer: Experts, targets: Iterable[tuple[int, Tensor]]) -> None:
        """Start copying each of some experts to uint8 [bytes] on the card. ModelError tells of a fault of the file."""
        home, relay, kept, filed = self._homes[layer], self._relay, [], []
        for expert, target in targets:
            if (row := int(home.rows[expert])) < 0:
                filed.append((expert, target))
            elif home.address or not (relay and relay.pinned):
                target.copy_(home.tiles[row], non_blocking=True)
            else:
                kept.append((home.tiles[row], target))
        if not relay:
            return
        count = relay.size // _relayed_bytes(layer)
        for first in range(0, len(kept), count):
            relay.pass_on(kept[first : first + count])
        if filed:
            filed.sort(key=lambda own: own[0])  # the order of the file
            damaged = torch.zeros(len(_parts(layer)), dtype=torch.int32, device=self._tiles.device)
            for first in range(0, len(filed), count):
                self._send_filed(relay, layer, dict(filed[first : first + count]), damaged)
            for part in itertools.compress(_parts(layer), damaged.tolist()):
                raise damage(part)

    def _send_filed(self, relay: BounceBuffer, layer: Experts, targets: dict[int, Tensor], damaged: Tensor) -> None:
        """The file's rows cross as they are, part after part, and the card makes the tiles."""
        parts = _parts(layer)
        sizes = [len(targets) * part.data[0].size for part in parts]
        *starts, end = itertools.accumulate(map(aligned, sizes), initial=0)
        with relay.turn() as buffer:
            reads = [
                (part.data[expert], room)
                for part, start, size in zip(parts, starts, sizes, strict=True)
                for expert, room in zip(targets, buffer.numpy()[start:][:size].reshape(len(targets), -1), strict=True)
            ]
            self._workers.map(lambda read: read_into(*read), reads)
            self._stored[:end].copy_(buffer[:end], non_blocking=True)
        tiles = self._tiles[: len(targets) * expert_size(layer)].view(len(targets), -1)
        outs = tiles.split([tiled_bytes([part]) for part in parts], dim=1)
        for i, part in enumerate(parts):
            rows = self._stored.narrow(0, starts[i], sizes[i]).view(len(targets), *part.data.shape[1:])
            self._repackers[part](rows, outs[i], damaged[i:])
        for expert, target in zip(tiles, targets.values(), strict=True):
            target.copy_(expert)


def _parts(layer: Experts) -> tuple[StoredTensor, ...]:
    return layer.gate_up.parts + layer.down.parts


def _relayed_bytes(layer: Experts) -> int:
    """What one expert takes of a buffer, as tiles or as the file has it."""
    return max(expert_size(layer), sum(aligned(part.data[0].size) for part in _parts(layer)))
