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
from strata.gpu.experts.store import ExpertStore, Placement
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
    admit_staged,
    fetch,
    stage,
    stage_predicted,
)
from strata.ops import ADMISSION_ROWS, Capacity, Experts

_POOL_EXPERTS = 4096  # one program looks at all of a pool's slots
_DENSE_USES = 16  # routes for each expert, from which a layer needs nearly all of them


class CachedExperts(ExpertStore):
    """Layers whose experts are of one size share pools of slots, and every layer has the same number of slots.

    A short step admits its misses to the cache. A long one uses so many experts that it would flush the cache, so its
    misses pass through a staging buffer: the scratch memory that it leaves idle, and then the cache's first slots.
    Both prefetch the next layer's predicted misses on a second stream, a long step by the copy engine.

    Kernels fetch the misses of a pinned layer, or read them in place if there is no room. The host copies those of
    other layers, so the staging buffer must then hold all that a layer can need, and serves small pools too.
    """

    counts_routes = True

    def __init__(self, layers: Sequence[Experts], host: HostExperts, gpu: GpuDevice, capacity: Capacity) -> None:
        self._layers = list(layers)
        self._host = host
        self._next = dict(pairwise(layer for layer in layers if not layer.drafting))
        self._predicted: Routes | None = None  # held for as long as the second stream may read it
        self._share = round(capacity.pcie_frac * SHARE_ONE)
        self._sizes = {layer: expert_size(layer) for layer in layers}
        least = 0 if host.all_pinned else max(self._needs(max(capacity.step_rows, capacity.sequences)))
        budget = max(capacity.expert_bytes, least)  # the plan allows for that, unless the system refused to pin
        self._memory = torch.empty(budget, dtype=torch.uint8, device=gpu.device)
        self._idle, self._scratch = capacity.idle_scratch, self._memory[:0]
        filled = torch.zeros(2, dtype=torch.int64, device=gpu.device)
        self._staging = StagingBuffer(0, self._memory.data_ptr(), 0, 0, filled)
        self._staged, self._fetched = Event(gpu), Event(gpu)
        self._stream = torch.cuda.Stream(gpu.device, priority=-1) if gpu.is_cuda else None
        self.needs_host = not host.all_pinned or self._share < SHARE_ONE

        self._caches: dict[Experts, LayerCache] = {}
        self._members = _pool_members(layers)
        base, whole = self._memory.data_ptr(), sum(layer.count * expert_size(layer) for layer in layers)
        for members in self._members:
            count, size = members[0].count, expert_size(members[0])
            slots = len(members) * count * budget // whole
            pool = _empty_pool(slots, len(members) * count, gpu.device)
            for i, layer in enumerate(members):
                sources = torch.from_numpy(host[layer].sources).to(gpu.device)
                outputs = pool.last.new_zeros(count), pool.slots.new_zeros(1 + count)
                self._caches[layer] = LayerCache(pool, i * count, size, sources, base, slots, *outputs)
            base += slots * size
        self._pools = [self._caches[members[0]] for members in self._members]

        if not host.all_pinned:
            pinned, pageable, file = (round(size / 2**20) for size in host.tiers().values())
            warnings.warn(
                f"Of the experts, {pinned} MiB could be pinned, {pageable} MiB are in other RAM and {file} MiB are "
                f"read from the model's file; VRAM caches {budget >> 20} MiB. The answers are the same, but slower.",
                stacklevel=2,
            )

    @contextmanager
    def step(self, rows: int) -> Iterator[None]:
        """Idle scratch memory is taken first, so that the temporaries still get one unbroken block."""
        if rows > ADMISSION_ROWS and (power := (rows - 1).bit_length()) < len(self._idle):
            with suppress(torch.OutOfMemoryError):  # the staging buffer then lies wholly in the cache
                self._scratch = self._memory.new_empty(min(self._idle[power], 2 * max(self._needs(rows))))
        try:
            yield
        finally:
            self._scratch = self._memory[:0]

    def place(self, experts: Experts, routes: Routes) -> Placement:
        assert routes.counts is not None
        cache, rows, all_pinned = self._caches[experts], len(routes.choices), self._host[experts].all_pinned
        prefetched = self._predicted is not None and len(self._predicted.choices) > ADMISSION_ROWS
        if prefetched:  # only now, so that the GPU computes the layer before while the host waits
            with torch.cuda.stream(self._stream):
                self._send_misses(experts, after=self._fetched)
        if self._predicted and self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)
        self._predicted = None
        dense = routes.choices.numel() >= _DENSE_USES * experts.count
        if rows > ADMISSION_ROWS or not (all_pinned or cache.capacity >= min(experts.count, routes.choices.numel())):
            if not prefetched:
                self._size_staging(rows, dense=dense)
            end = self._layers.index(experts) % 2
            stage(cache, routes.counts, self._share, self._staging, end, prefetched=prefetched, recorded=not dense)
        else:
            admit(cache, routes.counts, self._share)
        if rows > ADMISSION_ROWS:
            self._staged.record()
        if all_pinned:
            fetch(cache)
        else:
            on_host(partial(self._send_misses, experts))
        if rows > ADMISSION_ROWS and not dense:
            admit_staged(cache, routes.counts, self._staging_slots(cache))
        return Placement(cache.addresses, some_on_cpu=self._share < SHARE_ONE)

    def following(self, experts: Experts, rows: int = 1) -> Experts | None:
        # A wrong prediction must not take the room of an expert that the host has to send.
        helps = self._host.all_pinned or (rows > ADMISSION_ROWS and rows * experts.top_k >= experts.count)
        return self._next.get(experts) if helps and self._share == SHARE_ONE else None

    def prefetch(self, experts: Experts, predicted: Routes, source: torch.cuda.Stream | None) -> None:
        assert predicted.counts is not None
        self._predicted, cache = predicted, self._caches[experts]
        self._fetched.record()  # this layer's own misses go first
        with torch.cuda.stream(self._stream):
            if self._stream and source:
                self._stream.wait_stream(source)
            if len(predicted.choices) > ADMISSION_ROWS:  # the host reads the list while this layer's misses are copied
                self._staged.wait_on_stream()
                stage_predicted(cache, predicted.counts, self._staging, self._layers.index(experts) % 2)
            else:
                self._fetched.wait_on_stream()
                admit(cache, predicted.counts, SHARE_ONE, speculative=True)
                fetch(cache)

    def uses(self) -> tuple[int, int]:
        hits, misses, _ = torch.stack([cache.pool.counters for cache in self._pools]).sum(0).tolist()
        return hits, misses

    def clear(self) -> None:
        if self._stream:
            self._stream.synchronize()
        self._predicted = None
        for cache in self._pools:
            cache.pool.owners.fill_(-1)
            cache.pool.slots.fill_(-1)

    def held(self) -> NDArray[np.bool_]:
        return np.asarray(self._by_layer(lambda pool, layers: pool.slots) >= 0)

    def open(self) -> None:
        """The most used go last, since staging borrows from the front. With no record, a layer gets its first ones."""
        usage = load_usage(self._layers)
        self.clear()
        for cache, members in zip(self._pools, self._members, strict=True):
            uses, pool = usage[[self._layers.index(layer) for layer in members]], cache.pool
            experts, layers = np.divmod(
                np.argsort(-uses.T.ravel(), kind="stable")[: cache.capacity][::-1], len(members)
            )
            for index, layer in enumerate(members):
                slots = np.flatnonzero(layers == index)
                self._send(layer, experts[slots].tolist(), (cache.base + slots * cache.size).tolist())
            owners = torch.from_numpy(layers * uses.shape[1] + experts).to(pool.owners)
            pool.owners[: len(owners)] = owners
            pool.slots[owners] = torch.arange(len(owners)).to(owners)
            pool.uses.copy_(torch.from_numpy(uses.ravel()))
            pool.last.zero_()
            pool.counters.zero_()

    def close(self) -> None:
        def decayed(pool: Pool, layers: int) -> Tensor:
            return pool.uses * 0.5 ** ((pool.counters[2] - pool.last).float() / (layers * HALF_LIFE))

        if any(self.uses()):
            save_usage(self._layers, self._by_layer(decayed))

    def _by_layer(self, read: Callable[[Pool, int], Tensor]) -> NDArray[Any]:
        """[layers, experts], from a value for each expert of a pool with so many layers."""
        rows: dict[Experts, NDArray[Any]] = {}
        for cache, members in zip(self._pools, self._members, strict=True):
            rows.update(zip(members, read(cache.pool, len(members)).view(len(members), -1).cpu().numpy(), strict=True))
        return np.array([rows[layer] for layer in self._layers])

    def _needs(self, rows: int) -> list[int]:
        """The most bytes of experts that each layer can need."""
        return [min(layer.count, rows * layer.top_k) * size for layer, size in self._sizes.items()]

    def _size_staging(self, rows: int, *, dense: bool) -> None:
        """Room for one layer's experts, and in a dense step half as much again for prefetching the next layer's."""
        needs, split = self._needs(rows), max(len(self._scratch) - max(self._sizes.values()), 0) // 16 * 16
        wanted, available = max(needs) * (3 if dense else 2) // 2, len(self._memory)
        if self._host.all_pinned and not dense:  # a layer seldom needs all, and can then read the rest in place
            wanted, available = sum(needs) // len(needs), available // 2
        borrowed = min(max(wanted - split, 0), available) // 16 * 16
        self._staging = self._staging._replace(first=self._scratch.data_ptr(), split=split, size=split + borrowed)
        for cache in self._pools:
            if count := self._staging_slots(cache):
                cache.pool.slots.masked_fill_(cache.pool.slots < count, -1)
                cache.pool.owners[:count] = -1

    def _staging_slots(self, cache: LayerCache) -> int:
        """How many of its pool's first slots the staging buffer covers; maybe more than there are."""
        end = self._staging.second + self._staging.size - self._staging.split
        return max(-((cache.base - end) // cache.size), 0)

    def _send_misses(self, layer: Experts, after: Event | None = None) -> None:
        """Wait for the layer's list of misses, and start copying them to their addresses."""
        if warming_up():
            return
        cache = self._caches[layer]
        moves, addresses = np.split(torch.cat([cache.moves, cache.addresses]).cpu().numpy(), [len(cache.moves)])
        experts = moves[1 : 1 + moves[0]]
        if after:
            after.wait_on_stream()
        self._send(layer, experts.tolist(), addresses[experts].tolist())

    def _send(self, layer: Experts, experts: list[int], addresses: list[int]) -> None:
        def target(address: int) -> Tensor:
            block = self._memory if 0 <= address - self._memory.data_ptr() < len(self._memory) else self._scratch
            return block.narrow(0, address - block.data_ptr(), self._caches[layer].size)

        self._host.send(layer, zip(experts, map(target, addresses), strict=True))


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
        counters=torch.zeros(3, dtype=torch.int64, device=device),
    )
