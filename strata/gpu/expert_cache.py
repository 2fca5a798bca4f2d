"""Where experts are: all in VRAM, or all in pinned RAM with a cache in VRAM."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from strata.formats.tiles import tiled_bytes
from strata.gpu.card import Card
from strata.gpu.pinned import HostBuffer
from strata.gpu.weights import Packer
from strata.kernels.panels import Routes
from strata.kernels.placement import SHARE_ONE, Pool, Shelf, fetch, place
from strata.ops import Experts

_POOL_EXPERTS = 4096  # one program looks at all of a pool's slots
_ADMIT_ROWS = 32  # a longer step needs too many experts to say much about the next ones
_STREAM_USES = 16  # routes for each expert, from which a layer needs nearly all of them


class Placed(NamedTuple):
    """int64 [experts]: where to read each expert. If `partly`, some may be 0, and are the CPU's to compute."""

    addresses: Tensor
    partly: bool


class ExpertStore(Protocol):
    @property
    def counts_routes(self) -> bool:
        """Whether `place` needs the routes' counts."""

    @property
    def asks_host(self) -> bool:
        """Whether a step may stop for the host, and so cannot be a graph."""

    def place(self, experts: Experts, routes: Routes) -> Placed:
        """Make a layer's experts readable by the kernels that follow. Layers come in order."""

    def uses(self) -> tuple[int, int]:
        """Hits and misses so far."""

    def clear(self) -> None:
        """Forget what is cached. A step that was cut short may have promised slots that it never filled."""


def expert_size(experts: Experts) -> int:
    return tiled_bytes(experts.gate_up.parts + experts.down.parts)


class ResidentExperts:
    counts_routes = asks_host = False

    def __init__(self, layers: Sequence[Experts], card: Card, packer: Packer) -> None:
        sizes = [layer.count * expert_size(layer) for layer in layers]
        self._memory = torch.empty(sum(sizes), dtype=torch.uint8, device=card.device)
        self._addresses: dict[Experts, Tensor] = {}
        for layer, memory in zip(layers, self._memory.split(sizes) if layers else (), strict=True):
            packer.add(layer.gate_up.parts + layer.down.parts, memory.view(layer.count, -1))
            self._addresses[layer] = memory.data_ptr() + expert_size(layer) * torch.arange(
                layer.count, device=card.device
            )
        packer.flush()

    def place(self, experts: Experts, routes: Routes) -> Placed:
        return Placed(self._addresses[experts], partly=False)

    def uses(self) -> tuple[int, int]:
        return 0, 0

    def clear(self) -> None:
        """They never move."""


class CachedExperts:
    """Layers whose experts are of one size share pools of slots, and every layer has the same number of slots.

    A step of few rows admits its misses. A longer one passes them through a staging area, which borrows the start of
    the cache, and leaves the rest as it is. One that needs nearly every expert fills half of that area with the next
    layer's, on a second stream, while the other half is in use.
    """

    counts_routes = True

    def __init__(self, layers: Sequence[Experts], card: Card, packer: Packer, budget: int, pcie_frac: float) -> None:
        self._layers = list(layers)
        self._share = round(pcie_frac * SHARE_ONE)
        self._memory = torch.empty(budget, dtype=torch.uint8, device=card.device)
        self._staging_half = min(budget // 4, max(layer.count * expert_size(layer) for layer in layers)) // 16 * 16
        self._stream = torch.cuda.Stream(card.device) if card.real else None
        self._homes = {layer: HostBuffer(layer.count * expert_size(layer)) for layer in layers}
        for layer, home in self._homes.items():
            packer.add(layer.gate_up.parts + layer.down.parts, torch.from_numpy(home.array).view(layer.count, -1))
        packer.flush()

        self._shelves: dict[Experts, Shelf] = {}
        self._pools: list[Shelf] = []  # the first shelf of each
        base, whole = self._memory.data_ptr(), sum(home.array.size for home in self._homes.values())
        for members in _pool_members(layers):
            count, size = members[0].count, expert_size(members[0])
            capacity = len(members) * count * budget // whole
            pool = _empty_pool(capacity, len(members) * count, card.device)
            for i, layer in enumerate(members):
                outputs = pool.last.new_zeros(count), pool.slots.new_zeros(1 + count)
                self._shelves[layer] = Shelf(
                    pool, i * count, size, self._homes[layer].pin(card), base, capacity, *outputs
                )
                self._fill(layer, range(i * capacity // len(members), (i + 1) * capacity // len(members)))
            self._pools.append(self._shelves[members[0]])
            base += capacity * size

        pinned = sum(self._homes[layer].array.size for layer, shelf in self._shelves.items() if shelf.home)
        if pinned < whole:
            warnings.warn(
                f"Only {pinned >> 20} of the experts' {whole >> 20} MiB could be pinned. "
                "The answers are the same, but slower.",
                stacklevel=2,
            )
        self.asks_host = pinned < whole or self._share < SHARE_ONE

    def place(self, experts: Experts, routes: Routes) -> Placed:
        shelf, index = self._shelves[experts], self._layers.index(experts)
        staged = len(routes.choices) > _ADMIT_ROWS
        if staged and index == 0:
            self._vacate_staging()
        if staged and not self.asks_host and routes.choices.numel() >= _STREAM_USES * experts.count:
            self._stream_around(index)
        else:
            staging = (self._memory.data_ptr(), 2 * self._staging_half) if staged else None
            place(shelf, routes.counts, self._share, staging)
            if shelf.home:
                fetch(shelf)
            else:
                self._copy_from_host(experts)
        return Placed(shelf.addresses, partly=not shelf.home or self._share < SHARE_ONE)

    def uses(self) -> tuple[int, int]:
        hits, misses, _ = torch.stack([shelf.pool.tally for shelf in self._pools]).sum(0).tolist()
        return hits, misses

    def clear(self) -> None:
        if self._stream:
            self._stream.synchronize()
        for shelf in self._pools:
            shelf.pool.owners.fill_(-1)
            shelf.pool.slots.fill_(-1)

    def _fill(self, experts: Experts, slots: range) -> None:
        """Start with a layer's first experts. Long steps admit none, and would otherwise find the cache empty."""
        shelf, count = self._shelves[experts], len(slots)
        start = shelf.base - self._memory.data_ptr() + slots.start * shelf.size
        self._memory.narrow(0, start, count * shelf.size).copy_(
            torch.from_numpy(self._homes[experts].array[: count * shelf.size])
        )
        order = torch.arange(count, device=self._memory.device)
        shelf.pool.owners.narrow(0, slots.start, count).copy_(order + shelf.first)
        shelf.pool.slots.narrow(0, shelf.first, count).copy_(order + slots.start)

    def _vacate_staging(self) -> None:
        end = self._memory.data_ptr() + 2 * self._staging_half
        for shelf in self._pools:
            if (count := -((shelf.base - end) // shelf.size)) > 0:
                shelf.pool.slots.masked_fill_(shelf.pool.slots < count, -1)
                shelf.pool.owners[:count] = -1

    def _stream_around(self, index: int) -> None:
        """Wait for this layer's experts, and start on the next layer's once the previous one is done with its half."""
        if index == 0:
            self._stage(0)
        if self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)
            self._stream.wait_stream(torch.cuda.current_stream())
        if index + 1 < len(self._layers):
            with torch.cuda.stream(self._stream):
                self._stage(index + 1)

    def _stage(self, index: int) -> None:
        shelf = self._shelves[self._layers[index]]
        place(shelf, None, SHARE_ONE, (self._memory.data_ptr() + index % 2 * self._staging_half, self._staging_half))
        fetch(shelf)

    def _copy_from_host(self, experts: Experts) -> None:
        shelf, home = self._shelves[experts], torch.from_numpy(self._homes[experts].array).view(experts.count, -1)
        (count, *moved), addresses = shelf.moves.tolist(), shelf.addresses.tolist()
        for expert in moved[:count]:
            self._memory.narrow(0, addresses[expert] - self._memory.data_ptr(), shelf.size).copy_(home[expert])


def _pool_members(layers: Sequence[Experts]) -> list[list[Experts]]:
    alike: defaultdict[tuple[int, int], list[Experts]] = defaultdict(list)
    for layer in layers:
        alike[layer.count, expert_size(layer)].append(layer)
    pools = {key: -(-len(same) * key[0] // _POOL_EXPERTS) for key, same in alike.items()}
    return [same[i :: pools[key]] for key, same in alike.items() for i in range(pools[key])]


def _empty_pool(capacity: int, experts: int, device: torch.device) -> Pool:
    return Pool(
        owners=torch.full((max(capacity, 1),), -1, dtype=torch.int32, device=device),
        slots=torch.full((experts,), -1, dtype=torch.int32, device=device),
        uses=torch.zeros(experts, dtype=torch.int32, device=device),
        last=torch.zeros(experts, dtype=torch.int64, device=device),
        tally=torch.zeros(3, dtype=torch.int64, device=device),
    )
