"""The expert cache's decisions and copies, made on the GPU so that a short step need not wait for the host.

Nothing here reaches the logits: it only settles from which address a kernel reads an expert's bytes.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from strata.kernels.arithmetic import exp2
from strata.kernels.constants import INFINITY
from strata.kernels.launch import launch, warps_for
from strata.kernels.matmul.panels import Routes
from strata.numerics import power_of_two

SHARE_ONE = 1 << 16
_SHARE_ONE = tl.constexpr(SHARE_ONE)
HALF_LIFE = 128  # steps after which a use counts half, so that the cache follows a change of topic
_HALF_LIFE = tl.constexpr(HALF_LIFE)
AGE_OFFSET = tl.constexpr(16)  # added to an age, so that one recent use does not outweigh many earlier ones
_SPECULATIVE_MOVES, _SPECULATIVE_BYTES = 4, 10 << 20  # about what PCIe carries during a layer. More delays real misses
_SURE_ROUTES = tl.constexpr(2)  # an expert with so many predicted routes is nearly sure to be needed
_COPIERS, _COPY_WORDS = 32, 4096
HITS, MISSES, CLOCK, CAPACITY = map(tl.constexpr, range(4))


class Pool(NamedTuple):
    """Slots of one size, and the record of the experts that compete for them: those of some layers, end to end.

    addresses  int64 [slots]    of the first `counters[CAPACITY]` slots. The others have no memory just now
    owners     int32 [slots]    the expert in each, or -1
    slots      int32 [experts]  -1 if not cached
    uses       f32   [experts]  a decaying count, as of the last use
    last       int64 [experts]  the clock at the last use
    counters   int64 [4]        HITS, MISSES, the CLOCK, which ticks once a layer, and the CAPACITY
    """

    addresses: Tensor
    owners: Tensor
    slots: Tensor
    uses: Tensor
    last: Tensor
    counters: Tensor

    @classmethod
    def empty(cls, slots: int, layers: int, experts: int, device: torch.device) -> "Pool":
        return cls(
            addresses=torch.zeros(max(slots, 1), dtype=torch.int64, device=device),
            owners=torch.full((max(slots, 1),), -1, dtype=torch.int32, device=device),
            slots=torch.full((layers * experts,), -1, dtype=torch.int32, device=device),
            uses=torch.zeros(layers * experts, dtype=torch.float32, device=device),
            last=torch.zeros(layers * experts, dtype=torch.int64, device=device),
            counters=torch.zeros(4, dtype=torch.int64, device=device),
        )

    def assign(self, first_owners: NDArray[np.integer]) -> None:
        """Say which experts the first slots hold, with -1 for none. All other slots are free."""
        owners, slots = np.full(len(self.owners), -1, np.int32), np.full(len(self.slots), -1, np.int32)
        owners[: len(first_owners)] = first_owners
        slots[owners[owners >= 0]] = np.flatnonzero(owners >= 0)
        self.owners.copy_(torch.from_numpy(owners))
        self.slots.copy_(torch.from_numpy(slots))


class LayerCache(NamedTuple):
    """One layer's place in the cache.

    first      its first expert, counted in the pool
    size       of an expert, in bytes
    sources    int64 [experts]      where each lies in pinned memory; 0 if the host must send it
    staging    int64 [4]            the staging buffer's address and size, and the bytes in use at each of its ends
    addresses  int64 [experts]      out: where to read each needed expert, or 0 to leave it to the CPU
    moves      int32 [1 + experts]  out: how many experts must first be copied there, and which
    """

    pool: Pool
    first: int
    size: int
    sources: Tensor
    staging: Tensor
    addresses: Tensor
    moves: Tensor

    def with_new_outputs(self) -> "LayerCache":
        return self._replace(addresses=torch.empty_like(self.addresses), moves=torch.empty_like(self.moves))


def admit(cache: LayerCache, counts: Tensor, share: int, *, by_host: bool = False) -> None:
    """Find an address for each expert with a count above 0.

    Of the misses, share / SHARE_ONE are for the GPU. They evict the experts with the lowest uses / (age + AGE_OFFSET).
    Any that find no room are read in place from pinned memory, or go to the staging buffer if sent `by_host`.
    """
    _launch(_admit, cache, counts, share, int(by_host), None, 0, 0, 0, **_slot_tile(cache))


def admit_predicted(cache: LayerCache, predicted: Routes, *, by_host: bool = False) -> None:
    """Admit the likeliest few misses, which evict none of the running layer's experts.

    They must be pinned, unless sent `by_host`.
    """
    assert predicted.counts is not None and predicted.lists is not None
    most = min(max(_SPECULATIVE_BYTES // cache.size, 1), _SPECULATIVE_MOVES)
    guesses = predicted.lists, *predicted.choices.shape, most
    _launch(_admit, cache, predicted.counts, SHARE_ONE, int(by_host), *guesses, **_slot_tile(cache))


def stage(cache: LayerCache, counts: Tensor, share: int, end: int, *, prefetched: bool, recorded: bool) -> None:
    """As `admit`, but the misses go to one end of the staging buffer, and the cache is left alone.

    prefetched  whether `stage_predicted` has put some there already
    recorded    whether the step counts towards the experts' uses and the hit rate
    """
    _launch(_stage, cache, counts, share, end, int(prefetched), int(recorded), SPECULATIVE=False)


def stage_predicted(cache: LayerCache, predicted: Tensor, end: int) -> None:
    """Before `stage`: stage the likeliest misses, as far as the layer at the other end leaves room."""
    _launch(_stage, cache, predicted, SHARE_ONE, end, 0, 0, SPECULATIVE=True)


def admit_staged(cache: LayerCache, counts: Tensor) -> None:
    """Once a layer's staged misses have arrived: copy those with many routes to free slots.

    Only a miss that is read in place crosses PCIe for that. The layer's outputs stay as they are.
    """
    staged = cache.with_new_outputs()._replace(sources=cache.addresses)
    _launch(_admit_staged, staged, counts, **_slot_tile(cache))
    fetch(staged)


def _slot_tile(cache: LayerCache) -> dict[str, Any]:
    tile = power_of_two(max(len(cache.addresses), len(cache.pool.owners)))
    return {"BS": tile, "warps": warps_for(tile, 8)}


def _launch(kernel: Any, cache: LayerCache, counts: Tensor, *args: object, warps: int = 4, **constants: Any) -> None:
    experts = len(cache.addresses)
    constants.update(EXPERTS=experts, BE=power_of_two(experts))
    launch(kernel, (1,), *cache, len(cache.pool.slots) // experts, counts, *args, warps=warps, **constants)


def fetch(cache: LayerCache) -> None:
    """Copy the experts that `cache.moves` lists from their sources. Those that have none are left to the host."""
    launch(_fetch, (_COPIERS,), cache.addresses, cache.moves, cache.sources, cache.size, BLOCK=_COPY_WORDS, warps=8)


_SCALARS = ["first", "size", "layers", "share", "by_host", "rows", "top_k", "most", "end", "prefetched", "recorded"]


@triton.jit(do_not_specialize=_SCALARS)
def _admit(
    pool: tl.tuple,
    first: tl.int32,
    size: tl.int64,
    sources: tl.tensor,
    staging: tl.tensor,
    addresses: tl.tensor,
    moves: tl.tensor,
    layers: tl.int32,
    counts: tl.tensor,
    share: tl.int32,
    by_host: tl.int32,
    lists: tl.tensor,
    rows: tl.int32,
    top_k: tl.int32,
    most: tl.int32,
    EXPERTS: tl.constexpr,
    BE: tl.constexpr,
    BS: tl.constexpr,
) -> None:
    """Predicted routes come with their `lists`."""
    SPECULATIVE: tl.constexpr = lists is not None
    expert = tl.arange(0, BE)
    index, exists = first + expert, expert < EXPERTS
    slot, count = tl.load(pool.slots + index, exists, -1), tl.load(counts + expert, exists, 0)
    needed = count > 0
    source, spilled = tl.load(sources + expert, exists, 0), tl.load(staging)
    capacity = tl.load(pool.counters + CAPACITY).to(tl.int32)
    address = tl.load(pool.addresses + slot, slot >= 0, 0)
    hits, misses, clock = _record(pool, index, needed, slot, layers, 1 - SPECULATIVE)

    if SPECULATIVE:
        needed &= (slot < 0) & ((source != 0) | (by_host != 0))
        place = tl.load(lists + expert * rows, needed, 0) % top_k  # among the choices of one of its rows
        needed = _least(((rows - count) * top_k + place) * BE + expert, needed, most)
    fetched, rank, wanted = _share_of(needed & (slot < 0), misses, share)
    moved = tl.minimum(wanted, capacity)
    if moved > 0:
        tl.debug_barrier()
        into, moved = _evict(pool, rank, moved, clock, capacity, layers, BS)
        admitted = fetched & (rank < moved)
        address = tl.where(admitted, tl.load(pool.addresses + into, admitted, 0), address)
        tl.store(pool.slots + index, into, admitted)
        tl.store(pool.owners + into, index, admitted)

    if SPECULATIVE:  # every copy counts as a miss, whether or not it is then used
        tl.store(pool.counters + HITS, hits - moved)
        tl.store(pool.counters + MISSES, misses + moved)
    elsewhere = tl.where(by_host != 0, spilled + (rank - moved).to(tl.int64) * size, source)
    tl.store(addresses + expert, tl.where(fetched & (rank >= moved), elsewhere, address), exists)
    listed = moved if SPECULATIVE else tl.where(by_host != 0, wanted, moved)
    tl.store(moves, listed)
    tl.store(moves + 1 + rank, expert, fetched & (rank < listed))


@triton.jit(do_not_specialize=_SCALARS)
def _stage(
    pool: tl.tuple,
    first: tl.int32,
    size: tl.int64,
    sources: tl.tensor,
    staging: tl.tensor,
    addresses: tl.tensor,
    moves: tl.tensor,
    layers: tl.int32,
    counts: tl.tensor,
    share: tl.int32,
    end: tl.int32,
    prefetched: tl.int32,
    recorded: tl.int32,
    SPECULATIVE: tl.constexpr,
    EXPERTS: tl.constexpr,
    BE: tl.constexpr,
) -> None:
    expert = tl.arange(0, BE)
    index, exists = first + expert, expert < EXPERTS
    slot = tl.load(pool.slots + index, exists, -1)
    needed = tl.load(counts + expert, exists, 0) >= (_SURE_ROUTES if SPECULATIVE else 1)
    address = tl.load(addresses + expert, exists & (prefetched != 0), 0)
    start, staging_size, filled = tl.load(staging), tl.load(staging + 1), staging + 2
    taken = tl.where(prefetched != 0, tl.load(filled + end), 0)
    room = (staging_size - (tl.load(filled + 1 - end) if SPECULATIVE else taken)) // size
    misses = tl.load(pool.counters + MISSES)
    tl.debug_barrier()
    if recorded != 0:  # a wrong prediction was copied too, and so counts as a miss
        _record(pool, index, needed | ((address != 0) & (slot < 0)), slot, layers, 1)

    fetched, rank, wanted = _share_of(needed & (slot < 0) & (address == 0), misses, share)
    moved = tl.minimum(wanted, room.to(tl.int32))
    offset = tl.where(end == 0, taken, staging_size - taken - moved.to(tl.int64) * size) + rank.to(tl.int64) * size
    if not SPECULATIVE:
        address = tl.where(fetched, tl.load(sources + expert, exists, 0), address)
    address = tl.where(fetched & (rank < moved), start + offset, address)
    tl.store(addresses + expert, tl.where(slot >= 0, tl.load(pool.addresses + slot, slot >= 0, 0), address), exists)
    tl.store(filled + end, taken + moved.to(tl.int64) * size)
    tl.store(moves, moved)
    tl.store(moves + 1 + rank, expert, fetched & (rank < moved))


@triton.jit(do_not_specialize=_SCALARS)
def _admit_staged(
    pool: tl.tuple,
    first: tl.int32,
    size: tl.int64,
    sources: tl.tensor,
    staging: tl.tensor,
    addresses: tl.tensor,
    moves: tl.tensor,
    layers: tl.int32,
    counts: tl.tensor,
    EXPERTS: tl.constexpr,
    BE: tl.constexpr,
    BS: tl.constexpr,
) -> None:
    """A miss is busy if it has at least the misses' mean number of routes. `moves` first lists the free slots."""
    expert, slot = tl.arange(0, BE), tl.arange(0, BS)
    index, exists = first + expert, expert < EXPERTS
    missed = (tl.load(pool.slots + index, exists, 0) < 0) & (tl.load(sources + expert, exists, 0) != 0)
    routes = tl.load(counts + expert, missed, 0)
    busy = (routes > 0) & (routes * tl.sum((routes > 0).to(tl.int32), 0) >= tl.sum(routes, 0))
    free = tl.load(pool.owners + slot, slot < tl.load(pool.counters + CAPACITY), 0) < 0
    rank, turn = tl.cumsum(busy.to(tl.int32), 0) - 1, tl.cumsum(free.to(tl.int32), 0) - 1
    moved = tl.minimum(tl.sum(busy.to(tl.int32), 0), tl.sum(free.to(tl.int32), 0))
    tl.store(moves + 1 + turn, slot, free & (turn < moved))
    tl.debug_barrier()
    kept = busy & (rank < moved)
    into = tl.load(moves + 1 + rank, kept, 0)
    tl.debug_barrier()
    tl.store(pool.slots + index, into, kept)
    tl.store(pool.owners + into, index, kept)
    tl.store(addresses + expert, tl.load(pool.addresses + into, kept, 0), kept)
    tl.store(moves, moved)
    tl.store(moves + 1 + rank, expert, kept)


@triton.jit
def _record(
    pool: tl.tuple, index: tl.tensor, needed: tl.tensor, slot: tl.tensor, layers: tl.tensor, USES: tl.constexpr
) -> tl.tuple:
    """Count a use of the needed experts, or with USES = 0 only keep them from eviction. Returns the counters."""
    hits, misses = tl.load(pool.counters + HITS), tl.load(pool.counters + MISSES)
    clock = tl.load(pool.counters + CLOCK) + USES
    age = (clock - tl.load(pool.last + index, needed, 0)).to(tl.float32)
    uses = tl.load(pool.uses + index, needed, 0.0) * exp2(-tl.div_rn(age, (layers * _HALF_LIFE).to(tl.float32)))
    tl.debug_barrier()
    tl.store(pool.uses + index, uses + USES, needed)
    tl.store(pool.last + index, clock, needed)
    if USES:
        tl.store(pool.counters + HITS, hits + tl.sum((needed & (slot >= 0)).to(tl.int32), 0))
        tl.store(pool.counters + MISSES, misses + tl.sum((needed & (slot < 0)).to(tl.int32), 0))
        tl.store(pool.counters + CLOCK, clock)
    return hits, misses, clock


@triton.jit
def _least(keys: tl.tensor, among: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Which are the `count` least of some distinct keys, none of them negative."""
    cut = tl.full((), -1, tl.int32)
    for _ in range(count):
        cut = tl.min(tl.where(among & (keys > cut), keys, 2**31 - 1), 0)
    return among & (keys <= cut)


@triton.jit
def _share_of(missed: tl.tensor, earlier: tl.tensor, share: tl.tensor) -> tl.tuple:
    """Which misses are the GPU's, after so many earlier ones; each one's rank among them; and how many they are."""
    turn = earlier + tl.cumsum(missed.to(tl.int32), 0)
    fetched = missed & (turn * share // _SHARE_ONE > (turn - 1) * share // _SHARE_ONE)
    return fetched, tl.cumsum(fetched.to(tl.int32), 0) - 1, tl.sum(fetched.to(tl.int32), 0)


@triton.jit
def _evict(
    pool: tl.tuple,
    rank: tl.tensor,
    wanted: tl.tensor,
    clock: tl.tensor,
    capacity: tl.tensor,
    layers: tl.tensor,
    BS: tl.constexpr,
) -> tl.tuple:
    """Free up to `wanted` slots that this layer does not need. Returns the slot for each rank, and how many."""
    slot = tl.arange(0, BS)
    owner = tl.load(pool.owners + slot, slot < capacity, -1)
    age = clock - tl.load(pool.last + owner, owner >= 0, 0)
    priority = tl.div_rn(tl.load(pool.uses + owner, owner >= 0, -1.0), (age + layers * AGE_OFFSET).to(tl.float32))
    evictable = (slot < capacity) & (age > 0)
    priority, count = tl.where(evictable, priority, INFINITY), tl.minimum(wanted, tl.sum(evictable.to(tl.int32), 0))
    into = rank
    for i in range(count):
        victim = tl.argmin(priority, 0)
        priority, into = tl.where(slot == victim, INFINITY, priority), tl.where(rank == i, victim, into)
    tl.store(pool.slots + owner, -1, evictable & (priority == INFINITY) & (owner >= 0))
    tl.debug_barrier()
    return into, count


@triton.jit(do_not_specialize=["size"])
def _fetch(addresses: tl.tensor, moves: tl.tensor, sources: tl.tensor, size: tl.int64, BLOCK: tl.constexpr) -> None:
    words = (size // 16 * 4).to(tl.int32)
    pieces = tl.cdiv(words, BLOCK)
    for piece in range(tl.program_id(0), tl.load(moves) * pieces, tl.num_programs(0)):
        expert = tl.load(moves + 1 + piece // pieces)
        source, target = tl.load(sources + expert), tl.load(addresses + expert)
        if source != 0:
            word = piece % pieces * BLOCK + tl.arange(0, BLOCK)
            values = tl.load(tl.multiple_of(source.to(tl.pointer_type(tl.int32)), 16) + word, word < words)
            tl.store(tl.multiple_of(target.to(tl.pointer_type(tl.int32)), 16) + word, values, word < words)
