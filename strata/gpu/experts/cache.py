"""Experts on the host, with a cache in VRAM."""

import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from strata.gpu.device import GpuDevice
from strata.gpu.events import Event
from strata.gpu.experts.host import HostExperts, expert_size
from strata.gpu.experts.misses import Misses
from strata.gpu.experts.slots import Slots
from strata.gpu.experts.store import ExpertStore, Placement
from strata.gpu.experts.usage import load_usage, save_usage
from strata.gpu.graphs import on_host
from strata.kernels.launch import warming_up
from strata.kernels.matmul.panels import Routes
from strata.kernels.moe.placement import (
    CAPACITY,
    CLOCK,
    HALF_LIFE,
    SHARE_ONE,
    LayerCache,
    Pool,
    admit,
    admit_predicted,
    admit_staged,
    fetch,
    stage,
    stage_predicted,
)
from strata.ops import ADMISSION_ROWS, Capacity, Experts

_DENSE_USES = 16  # routes for each expert, from which a layer needs nearly all of them
_ROUTES_A_MISS = 3  # in a long step, where routes share experts and the most used are cached
_RECENT_STEPS = 64  # a short step keeps its memory for so many more, so that steps of changing size move nothing
_LEAST_BLOCK = 16 << 20  # torch packs smaller blocks together, and could then not free one alone


class Division(NamedTuple):
    """How the memory that the cache shares with the steps is divided, in bytes."""

    slots: int
    staging: int
    scratch: int


@contextmanager
def _after(ready: torch.cuda.Event | None, stream: torch.cuda.Stream | None) -> Iterator[None]:
    """The block's kernels run on `stream`, after the event."""
    if stream and ready:
        stream.wait_event(ready)
    with torch.cuda.stream(stream):
        yield


class CachedExperts(ExpertStore):
    """A short step admits its misses to the cache. A long one uses so many experts that it would flush the cache, so
    its misses pass through a staging buffer. Both prefetch the next layer's predicted misses on a second stream.

    Kernels fetch the misses that are pinned. If all of a layer's are, those that find no room are read in place.
    The host sends the others, so the staging buffer holds all that their layers can need, also in a short step.

    The slots, the staging buffer and the scratch memory share one budget, which `make_room` divides for each step.
    """

    counts_routes = True

    def __init__(self, layers: Sequence[Experts], host: HostExperts, gpu: GpuDevice, capacity: Capacity) -> None:
        self._layers = list(layers)
        self._host, self._gpu = host, gpu
        self._next = dict(pairwise(layer for layer in layers if not layer.drafting))
        self._predicted: Routes | None = None  # held for as long as the second stream may read it
        self._unsent: list[tuple[int, int]] = []  # predicted misses that have slots, for the host to send
        self._share = round(capacity.pcie_frac * SHARE_ONE)
        self._counting = True
        self._staged, self._fetched, self._prefetched = Event(gpu), Event(gpu), Event(gpu)
        self._admitted, self._predictions_admitted = Event(gpu), Event(gpu)
        self._misses, self._predicted_misses = Misses(gpu, layers[0].count), Misses(gpu, layers[0].count)
        self.buffers_pinned = host.all_pinned or (self._misses.pinned and self._predicted_misses.pinned)
        self._listed = Event(gpu)  # those have reached the host
        self._stream = torch.cuda.Stream(gpu.device, priority=-1) if gpu.is_cuda else None
        self._deciding_stream = torch.cuda.Stream(gpu.device, priority=-1) if gpu.is_cuda else None

        self._scratch_bytes = capacity.scratch_bytes
        self._divisions = self._divide(capacity)
        self._division: Division | None = None
        self._recent: deque[int] = deque(maxlen=_RECENT_STEPS)
        self._last_rows = 0
        self._slots = Slots(layers, host.first_usage, [division.slots for division in self._divisions], gpu)
        self._staging = torch.empty(0, dtype=torch.uint8, device=gpu.device)
        self._staging_table = torch.zeros(4, dtype=torch.int64, device=gpu.device)
        self._caches: dict[Experts, LayerCache] = {}
        self._predicted_caches: dict[Experts, LayerCache] = {}  # a short step's prefetch has lists of its own
        self._outputs: dict[Experts, Tensor] = {}
        for pool, members in zip(self._slots.pools, self._slots.members, strict=True):
            for index, layer in enumerate(members):
                both = self._outputs[layer] = pool.last.new_zeros(2 * layer.count + 1)  # so that one copy reads them
                outputs = both[: layer.count], both[layer.count :].view(torch.int32)
                self._caches[layer] = LayerCache(
                    pool, index * layer.count, expert_size(layer), host[layer].sources, self._staging_table, *outputs
                )
                self._predicted_caches[layer] = self._caches[layer].with_new_outputs()

        if not host.all_pinned:
            pinned, pageable, file = (round(size / 2**20) for size in host.tiers().values())
            warnings.warn(
                f"Of the experts, {pinned} MiB could be pinned, {pageable} MiB are in other RAM and {file} MiB are "
                f"read from the model's file; VRAM caches {self._divisions[0].slots >> 20} MiB. The answers are the "
                "same, but slower.",
                stacklevel=2,
            )

    def make_room(self, rows: int) -> None:
        """The cache grows one step late, since the last step's rows may still lie in its scratch memory."""
        if rows <= ADMISSION_ROWS:
            self._recent.append(rows)
        most, self._last_rows = max(rows, self._last_rows, *self._recent), rows
        if (division := self._divisions[(most - 1).bit_length()]) != self._division:
            self._division = None  # so that the next step starts over if this is interrupted
            self._apply(division)
            self._division, self.lent_bytes = division, self._scratch_bytes - division.scratch

    def stops_for_host(self, experts: Experts) -> bool:
        return not self._host[experts].all_pinned or self._share < SHARE_ONE

    def place(self, experts: Experts, routes: Routes, predicted: Routes | None = None) -> Placement:
        assert routes.counts is not None
        cache, all_pinned = self._caches[experts], self._host[experts].all_pinned
        long = len(routes.choices) > ADMISSION_ROWS
        prefetched = long and self._predicted is not None
        if prefetched:  # only now, so that the GPU computes the layer before while the host waits
            self._send_predicted(experts)
        dense = routes.choices.numel() >= _DENSE_USES * experts.count
        if long:
            self._wait_for_prefetch()
            stage(cache, routes.counts, self._share, self._end(experts), prefetched=prefetched, recorded=not dense)
            self._staged.record()
        else:  # deciding while the prefetch still runs leaves PCIe no pause between it and this layer's misses
            if self._predicted:
                self._predictions_admitted.wait_on_stream()
            admit(cache, routes.counts, self._share, by_host=not all_pinned)
            self._admitted.record()
            self._wait_for_prefetch()
        if all_pinned:
            fetch(cache)
        else:
            self._stop_for_host(experts, routes.counts, None if long else predicted)
        if long and not dense:
            admit_staged(cache, routes.counts)
        return Placement(cache.addresses, some_on_cpu=self._share < SHARE_ONE)

    def following(self, experts: Experts, rows: int = 1) -> Experts | None:
        following = self._next.get(experts)
        if following is None or self._share < SHARE_ONE:
            return None
        if rows <= ADMISSION_ROWS:
            # A kernel prefetches from pinned RAM, and the host from other RAM if it stops anyway.
            by_host = self.stops_for_host(experts) and not self._host[following].on_file
            return following if self._host[following].address or by_host else None
        # A wrong prediction must not take the room of an expert that the host has to send.
        return following if self._host[following].all_pinned or rows * experts.top_k >= experts.count else None

    def prefetch(self, experts: Experts, predicted: Routes, ready: torch.cuda.Event | None) -> None:
        assert predicted.counts is not None
        if len(predicted.choices) <= ADMISSION_ROWS and not self._host[experts].address:
            return  # `place` has left it to the host
        self._predicted = predicted
        self._fetched.record()  # this layer's own misses go first
        if len(predicted.choices) > ADMISSION_ROWS:  # the host reads the list while this layer's misses are copied
            with _after(ready, self._stream):
                self._staged.wait_on_stream()
                stage_predicted(self._caches[experts], predicted.counts, self._end(experts))
            return
        with _after(ready, self._deciding_stream):  # not behind the copies, so that the next can follow them at once
            self._admitted.wait_on_stream()
            admit_predicted(self._predicted_caches[experts], predicted)
            self._predictions_admitted.record()
        with torch.cuda.stream(self._stream):
            self._predictions_admitted.wait_on_stream()
            self._fetched.wait_on_stream()
            fetch(self._predicted_caches[experts])

    def uses(self) -> tuple[int, int]:
        hits, misses, *_ = torch.stack([pool.counters for pool in self._slots.pools]).sum(0).tolist()
        return hits, misses

    def clear(self) -> None:
        for stream in (self._deciding_stream, self._stream):
            if stream:
                stream.synchronize()
        self._predicted, self._unsent = None, []
        for pool in self._slots.pools:
            pool.owners.fill_(-1)
            pool.slots.fill_(-1)
        for layer in self._layers:
            self._host[layer].publish()

    def held(self) -> NDArray[np.bool_]:
        return np.asarray(self._by_layer(lambda pool, layers: pool.slots) >= 0)

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """`open` resets the counts that are in VRAM."""
        self._counting = False
        try:
            yield
        finally:
            self._counting = True

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        self.clear()
        share, self._share = self._share, SHARE_ONE
        try:
            with self.uncounted():
                yield
        finally:
            self._share = share

    def open(self) -> None:
        """With no record of usage, each layer gets its first experts."""
        usage = dict(zip(self._layers, load_usage(self._layers), strict=True))
        self.clear()
        self._recent.clear()  # of the warm-up
        self._last_rows = 0
        self.make_room(1)
        for index, (pool, members) in enumerate(zip(self._slots.pools, self._slots.members, strict=True)):
            uses, addresses = np.array([usage[layer] for layer in members]), self._slots.addresses(index)
            experts, layers = np.divmod(np.argsort(-uses.T.ravel(), kind="stable")[: len(addresses)], len(members))
            for member, layer in enumerate(members):
                slots = layers == member
                self._host.send(layer, zip(experts[slots].tolist(), addresses[slots].tolist(), strict=True))
            pool.assign(layers * uses.shape[1] + experts)
            pool.uses.copy_(torch.from_numpy(uses.ravel()))
            pool.last.zero_()
            pool.counters[: CAPACITY.value].zero_()

    def close(self) -> None:
        def decayed(pool: Pool, layers: int) -> Tensor:
            return pool.uses * 0.5 ** ((pool.counters[CLOCK.value] - pool.last).float() / (layers * HALF_LIFE))

        if any(self.uses()):
            save_usage(self._layers, self._by_layer(decayed))

    def _wait_for_prefetch(self) -> None:
        if self._predicted and self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)
        self._predicted = None

    def _by_layer(self, read: Callable[[Pool, int], Tensor]) -> NDArray[Any]:
        """[layers, experts], from a value for each expert of a pool with so many layers."""
        rows: dict[Experts, NDArray[Any]] = {}
        for pool, members in zip(self._slots.pools, self._slots.members, strict=True):
            rows.update(zip(members, read(pool, len(members)).view(len(members), -1).cpu().numpy(), strict=True))
        return np.array([rows[layer] for layer in self._layers])

    def _end(self, layer: Experts) -> int:
        """Layers fill the staging buffer from its two ends in turn."""
        return self._layers.index(layer) % 2

    def _divide(self, capacity: Capacity) -> list[Division]:
        """For steps of up to 1, 2, 4, ... rows."""
        most_rows = max(capacity.step_rows, capacity.sequences)
        budget = max(capacity.expert_bytes, self._staging_bytes(most_rows)[0])  # more only if pinning was refused
        total, full = budget + capacity.scratch_bytes, budget + capacity.lent_bytes
        block = _LEAST_BLOCK if full > 4 * _LEAST_BLOCK else 1
        divisions = []
        for power in range(max((most_rows - 1).bit_length() + 1, len(capacity.idle_scratch))):
            idle = capacity.idle_scratch[power] if power < len(capacity.idle_scratch) else 0
            least, usual, dense = self._staging_bytes(min(1 << power, most_rows))
            staging = max(least, min(usual, idle + budget // 2), min(dense, idle + budget)) // 16 * 16
            given_up = max(full - (budget + idle - staging), 0)
            slots = max(full - -(-given_up // block) * block, 0)
            divisions.append(Division(slots, staging, total - slots - staging))
        return divisions

    def _staging_bytes(self, rows: int) -> tuple[int, int, int]:
        """What a step must have, what it can use if that leaves half the cache, and what it can use at any price.

        A layer seldom needs all that it might, and can read the rest in place if it is pinned. In a dense step it does,
        and half as much again lets the next layer's be prefetched.
        """

        def needs(routes_each: int) -> dict[Experts, int]:
            return {
                layer: min(layer.count, -(-rows * layer.top_k // routes_each)) * expert_size(layer)
                for layer in self._layers
            }

        most, usual = needs(1), needs(_ROUTES_A_MISS)
        least = max((need for layer, need in most.items() if not self._host[layer].all_pinned), default=0)
        if rows <= ADMISSION_ROWS:
            return least, 0, 0
        dense = any(rows * layer.top_k >= _DENSE_USES * layer.count for layer in self._layers)
        return least, sum(usual.values()) // len(usual), max(most.values()) * 3 // 2 if dense else 0

    def _apply(self, division: Division) -> None:
        """Memory changes hands through the driver, so the scratch memory is always one new, unfragmented block.

        It is freed at once: torch keeps it, and cuts the step's temporaries from it.
        """
        self._slots.shrink(division.slots)
        self._staging = self._staging.new_empty(0)
        torch.cuda.empty_cache()
        scratch, self._staging = self._allocate(division.scratch), self._allocate(division.staging)
        self._staging_table.copy_(torch.tensor([self._staging.data_ptr(), division.staging, 0, 0], device="cpu"))
        self._slots.grow(division.slots)
        del scratch

    def _allocate(self, size: int) -> Tensor:
        """If a live tensor has kept an old block from being freed, the cache makes up for it."""
        while True:
            try:
                return self._staging.new_empty(size)
            except torch.OutOfMemoryError:
                if not self._slots.blocks:
                    raise
            self._slots.shrink(self._slots.size - 1)

    def _stop_for_host(self, layer: Experts, counts: Tensor, predicted: Routes | None) -> None:
        """A kernel fetches the pinned misses while the host looks for others. Only those hold up the GPU."""
        stored, following = self._host[layer], self._next.get(layer)
        self._misses.copy(self._outputs[layer], counts if stored.on_file else None)
        prefetching = False
        if predicted and following and not self._host[following].address:
            admit_predicted(self._caches[following], predicted, by_host=True)
            self._predicted_misses.copy(self._outputs[following])
            prefetching = True
        if stored.address:
            on_host(self._listed.record)
            fetch(self._caches[layer])
        on_host(partial(self._send_misses, layer, prefetching=prefetching))
        self._admitted.record()  # again, since no event reaches from one piece of a graph into the next

    def _send_misses(self, layer: Experts, *, prefetching: bool) -> None:
        """The host gets here while the GPU still computes the layer before, and uses that time for predicted misses."""
        stored = self._host[layer]
        if not stored.address:
            self._listed.record()
        if self._unsent:
            with torch.cuda.stream(self._stream):
                self._host.send(layer, self._unsent)
                self._prefetched.record()
            self._prefetched.wait_on_stream()  # a wrong prediction's slot may have been given to one of the misses
        self._listed.wait()
        self._unsent = self._predicted_misses.read() if prefetching else []
        self._count_routes(layer, self._misses)
        if misses := [miss for miss in self._misses.read() if not stored.address or stored.rows[miss[0]] < 0]:
            self._host.send(layer, misses)

    def _send_predicted(self, layer: Experts) -> None:
        """By the copy engine, which takes no cores from a long step's products."""
        assert self._predicted
        with torch.cuda.stream(self._stream):
            counts = self._predicted.counts if self._host[layer].on_file else None
            self._predicted_misses.copy(self._outputs[layer], counts)
            self._gpu.wait()
            self._count_routes(layer, self._predicted_misses)
            self._fetched.wait_on_stream()
            self._host.send(layer, self._predicted_misses.read())

    def _count_routes(self, layer: Experts, misses: Misses) -> None:
        if self._host[layer].on_file and self._counting and not warming_up():
            self._host.count_routes(layer, misses.counts)
