"""Experts on the host, with a cache in VRAM."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from strata.gpu.device import GpuDevice
from strata.gpu.events import Event
from strata.gpu.experts.host import HostExperts, expert_size
from strata.gpu.experts.store import Placed
from strata.gpu.experts.usage import load_usage, save_usage
from strata.gpu.graphs import on_host
from strata.kernels.launch import warming_up
from strata.kernels.matmul.panels import Routes
from strata.kernels.moe.placement import (
    HALF_LIFE,
    SHARE_ONE,
    LayerCache,
    Pool,
    StagingBuffer,
    admit,
    fetch,
    foresee,
    keep,
    stage,
)
from strata.ops import SHORT_ROWS, Capacity, Experts

_POOL_EXPERTS = 4096  # one program looks at all of a pool's slots
_DENSE_USES = 16  # routes for each expert, from which a layer needs nearly all of them


class CachedExperts:
    """Layers whose experts are of one size share pools of slots, and every layer has the same number of slots.

    A short step admits its misses. A longer one needs too many experts to say much about the next ones, and passes them
    through a staging area: the scratch memory that it leaves idle, and as much of the start of the cache as that lacks.
    Either starts on the next layer's, by a guess, on a second stream. A long step's guesses go by the copy engine,
    which takes no cores from the products.

    Kernels fetch the misses of a pinned layer, and read them in place if they find no room. The host sends those of
    other layers, which must find room: the area then holds all that a layer can need, and serves a short step too if
    its pool might not.
    """

    counts_routes = True

    def __init__(self, layers: Sequence[Experts], homes: HostExperts, gpu: GpuDevice, capacity: Capacity) -> None:
        self._layers = list(layers)
        self._homes = homes
        self._next = dict(pairwise(layer for layer in layers if not layer.drafting))
        self._guess: Routes | None = None  # held for as long as the second stream may read it
        self._share = round(capacity.pcie_frac * SHARE_ONE)
        self._sizes = {layer: expert_size(layer) for layer in layers}
        least = 0 if homes.direct else max(self._needs(max(capacity.step_rows, capacity.sequences)))
        budget = max(capacity.expert_bytes, least)  # the plan allows for that, unless the system refused to pin
        self._memory = torch.empty(budget, dtype=torch.uint8, device=gpu.device)
        self._idle, self._loan = capacity.idle_scratch, self._memory[:0]
        self._area = StagingBuffer(
            0, self._memory.data_ptr(), 0, 0, torch.zeros(2, dtype=torch.int64, device=gpu.device)
        )
        self._staged, self._brought = Event(gpu), Event(gpu)
        self._stream = torch.cuda.Stream(gpu.device, priority=-1) if gpu.is_cuda else None
        self.asks_host = not homes.direct or self._share < SHARE_ONE

        self._shelves: dict[Experts, LayerCache] = {}
        self._members = _pool_members(layers)
        base, whole = self._memory.data_ptr(), sum(layer.count * expert_size(layer) for layer in layers)
        for members in self._members:
            count, size = members[0].count, expert_size(members[0])
            slots = len(members) * count * budget // whole
            pool = _empty_pool(slots, len(members) * count, gpu.device)
            for i, layer in enumerate(members):
                sources = torch.from_numpy(homes[layer].sources).to(gpu.device)
                outputs = pool.last.new_zeros(count), pool.slots.new_zeros(1 + count)
                self._shelves[layer] = LayerCache(pool, i * count, size, sources, base, slots, *outputs)
            base += slots * size
        self._pools = [self._shelves[members[0]] for members in self._members]

        if not homes.direct:
            pinned, pageable, file = (round(size / 2**20) for size in homes.tiers().values())
            warnings.warn(
                f"Of the experts, {pinned} MiB could be pinned, {pageable} MiB are in other RAM and {file} MiB are "
                f"read from the model's file; VRAM caches {budget >> 20} MiB. The answers are the same, but slower.",
                stacklevel=2,
            )

    @contextmanager
    def step(self, rows: int) -> Iterator[None]:
        """The loan is taken first, so that it leaves the temporaries one unbroken block."""
        if rows > SHORT_ROWS and (power := (rows - 1).bit_length()) < len(self._idle):
            with suppress(torch.OutOfMemoryError):  # something is left in the block, so the cache lends it all
                self._loan = self._memory.new_empty(min(self._idle[power], 2 * max(self._needs(rows))))
        try:
            yield
        finally:
            self._loan = self._memory[:0]

    def place(self, experts: Experts, routes: Routes) -> Placed:
        assert routes.counts is not None
        shelf, rows, direct = self._shelves[experts], len(routes.choices), self._homes[experts].direct
        foreseen = self._guess is not None and len(self._guess.choices) > SHORT_ROWS
        if foreseen:  # only now, so that the card has the layer before to compute meanwhile
            with torch.cuda.stream(self._stream):
                self._bring(experts, after=self._brought)
        if self._guess and self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)
        self._guess = None
        dense = routes.choices.numel() >= _DENSE_USES * experts.count
        if rows > SHORT_ROWS or not (direct or shelf.capacity >= min(experts.count, routes.choices.numel())):
            if not foreseen:
                self._borrow(rows, dense=dense)
            end = self._layers.index(experts) % 2
            stage(shelf, routes.counts, self._share, self._area, end, foreseen=foreseen, recorded=not dense)
        else:
            admit(shelf, routes.counts, self._share)
        if rows > SHORT_ROWS:
            self._staged.set()
        if direct:
            fetch(shelf)
        else:
            on_host(partial(self._bring, experts))
        if rows > SHORT_ROWS and not dense:
            keep(shelf, routes.counts, self._lent(shelf))
        return Placed(shelf.addresses, partly=self._share < SHARE_ONE)

    def following(self, experts: Experts, rows: int = 1) -> Experts | None:
        # A wrong guess must not take the room of an expert that the host has to send.
        helps = self._homes.direct or (rows > SHORT_ROWS and rows * experts.top_k >= experts.count)
        return self._next.get(experts) if helps and self._share == SHARE_ONE else None

    def prefetch(self, experts: Experts, guess: Routes, source: torch.cuda.Stream | None) -> None:
        assert guess.counts is not None
        self._guess, shelf = guess, self._shelves[experts]
        self._brought.set()  # this layer's own misses go first
        with torch.cuda.stream(self._stream):
            if self._stream and source:
                self._stream.wait_stream(source)
            if len(guess.choices) > SHORT_ROWS:  # the host reads the list while those misses cross
                self._staged.precede()
                foresee(shelf, guess.counts, self._area, self._layers.index(experts) % 2)
            else:
                self._brought.precede()
                admit(shelf, guess.counts, SHARE_ONE, early=True)
                fetch(shelf)

    def uses(self) -> tuple[int, int]:
        hits, misses, _ = torch.stack([shelf.pool.tally for shelf in self._pools]).sum(0).tolist()
        return hits, misses

    def clear(self) -> None:
        if self._stream:
            self._stream.synchronize()
        self._guess = None
        for shelf in self._pools:
            shelf.pool.owners.fill_(-1)
            shelf.pool.slots.fill_(-1)

    def held(self) -> NDArray[np.bool_]:
        return np.asarray(self._by_layer(lambda pool, layers: pool.slots) >= 0)

    def open(self) -> None:
        """The most used go last, since staging borrows from the front. With no record, a layer gets its first ones."""
        usage = load_usage(self._layers)
        self.clear()
        for shelf, members in zip(self._pools, self._members, strict=True):
            uses, pool = usage[[self._layers.index(layer) for layer in members]], shelf.pool
            experts, layers = np.divmod(
                np.argsort(-uses.T.ravel(), kind="stable")[: shelf.capacity][::-1], len(members)
            )
            for index, layer in enumerate(members):
                slots = np.flatnonzero(layers == index)
                self._send(layer, experts[slots].tolist(), (shelf.base + slots * shelf.size).tolist())
            owners = torch.from_numpy(layers * uses.shape[1] + experts).to(pool.owners)
            pool.owners[: len(owners)] = owners
            pool.slots[owners] = torch.arange(len(owners)).to(owners)
            pool.uses.copy_(torch.from_numpy(uses.ravel()))
            pool.last.zero_()
            pool.tally.zero_()

    def close(self) -> None:
        def faded(pool: Pool, layers: int) -> Tensor:
            return pool.uses * 0.5 ** ((pool.tally[2] - pool.last).float() / (layers * HALF_LIFE))

        if any(self.uses()):
            save_usage(self._layers, self._by_layer(faded))

    def _by_layer(self, read: Callable[[Pool, int], Tensor]) -> NDArray[Any]:
        """[layers, experts], from a value for each expert of a pool with so many layers."""
        rows: dict[Experts, NDArray[Any]] = {}
        for shelf, members in zip(self._pools, self._members, strict=True):
            rows.update(zip(members, read(shelf.pool, len(members)).view(len(members), -1).cpu().numpy(), strict=True))
        return np.array([rows[layer] for layer in self._layers])

    def _needs(self, rows: int) -> list[int]:
        """The most bytes of experts that each layer can need."""
        return [min(layer.count, rows * layer.top_k) * size for layer, size in self._sizes.items()]

    def _borrow(self, rows: int, *, dense: bool) -> None:
        """Room for one layer's experts. What it does not use is the next one's, so a dense step adds half."""
        needs, seam = self._needs(rows), max(len(self._loan) - max(self._sizes.values()), 0) // 16 * 16
        wanted, spare = max(needs) * (3 if dense else 2) // 2, len(self._memory)
        if self._homes.direct and not dense:  # a layer seldom needs all, and can then read the rest in place
            wanted, spare = sum(needs) // len(needs), spare // 2
        borrowed = min(max(wanted - seam, 0), spare) // 16 * 16
        self._area = self._area._replace(first=self._loan.data_ptr(), seam=seam, size=seam + borrowed)
        for shelf in self._pools:
            if count := self._lent(shelf):
                shelf.pool.slots.masked_fill_(shelf.pool.slots < count, -1)
                shelf.pool.owners[:count] = -1

    def _lent(self, shelf: LayerCache) -> int:
        """How many of its pool's first slots the area covers; maybe more than there are."""
        end = self._area.second + self._area.size - self._area.seam
        return max(-((shelf.base - end) // shelf.size), 0)

    def _bring(self, layer: Experts, after: Event | None = None) -> None:
        """Wait for the shelf's list, and start copying those experts to their addresses."""
        if warming_up():
            return
        shelf = self._shelves[layer]
        moves, addresses = np.split(torch.cat([shelf.moves, shelf.addresses]).cpu().numpy(), [len(shelf.moves)])
        experts = moves[1 : 1 + moves[0]]
        if after:
            after.precede()
        self._send(layer, experts.tolist(), addresses[experts].tolist())

    def _send(self, layer: Experts, experts: list[int], addresses: list[int]) -> None:
        def room(address: int) -> Tensor:
            block = self._memory if 0 <= address - self._memory.data_ptr() < len(self._memory) else self._loan
            return block.narrow(0, address - block.data_ptr(), self._shelves[layer].size)

        self._homes.send(layer, zip(experts, map(room, addresses), strict=True))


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
        uses=torch.zeros(experts, dtype=torch.float32, device=device),
        last=torch.zeros(experts, dtype=torch.int64, device=device),
        tally=torch.zeros(3, dtype=torch.int64, device=device),
    )
