"""The expert cache's decisions and copies, made on the GPU so that a short step need not wait for the host.

Nothing here reaches the logits: it only settles from which address a kernel reads an expert's bytes.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.arithmetic import exp2
from strata.kernels.constants import INFINITY
from strata.kernels.launch import launch, warps_for
from strata.numerics import power_of_two

SHARE_ONE = 1 << 16
_SHARE_ONE = tl.constexpr(SHARE_ONE)
HALF_LIFE = 128  # steps after which a use counts half, so that the cache follows a change of topic
_HALF_LIFE = tl.constexpr(HALF_LIFE)
_SPECULATIVE_MOVES = tl.constexpr(4)  # about what PCIe carries during a layer; more could delay real misses
_SURE_ROUTES = tl.constexpr(2)  # an expert with so many predicted routes is nearly sure to be needed
_COPIERS, _COPY_WORDS = 32, 4096


class Pool(NamedTuple):
    """Slots of one size, and the record of the experts that compete for them: those of a few layers, end to end.

    owners    int32 [slots]    the expert in each, or -1
    slots     int32 [experts]  -1 if not cached
    uses      f32   [experts]  a decaying count, as of the last use
    last      int64 [experts]  the clock at the last use
    counters  int64 [3]        hits, misses, and the clock, which ticks once a layer
    """

    owners: Tensor
    slots: Tensor
    uses: Tensor
    last: Tensor
    counters: Tensor


class LayerCache(NamedTuple):
    """One layer's place in the cache.

    first      its first expert, counted in the pool
    size       of an expert, in bytes
    sources    int64 [experts]      where each lies in pinned memory; 0 if the host must send it
    base       the address of the pool's first slot, and `capacity` how many there are
    addresses  int64 [experts]      out: where to read each needed expert, or 0 to leave it to the CPU
    moves      int32 [1 + experts]  out: how many experts must first be copied there, and which
    """

    pool: Pool
    first: int
    size: int
    sources: Tensor
    base: int
    capacity: int
    addresses: Tensor
    moves: Tensor


class StagingBuffer(NamedTuple):
    """Memory through which a long step passes its misses. Layers take turns to fill it from its two ends.

    It lies in two blocks. An expert that starts before `split` is in the first, which has room for it to end beyond.

    filled  int64 [2]  the bytes in use at each end
    """

    first: int
    second: int
    split: int
    size: int
    filled: Tensor


def admit(cache: LayerCache, counts: Tensor, share: int, *, speculative: bool = False) -> None:
    """Find an address for each expert with a count above 0.

    Of the misses, share / SHARE_ONE are for the GPU. They take the slots whose owners have the lowest uses / (age + 1).
    Any that find no room are read where they lie, in pinned memory.

    `speculative` counts are predicted. Only a few misses are admitted, and they evict none of the running layer's.
    """
    tile = power_of_two(max(len(counts), len(cache.pool.owners)))
    _launch(_admit, cache, counts, share, cache.capacity, SPECULATIVE=speculative, BS=tile, warps=warps_for(tile, 8))


def stage(
    cache: LayerCache, counts: Tensor, share: int, staging: StagingBuffer, end: int, *, prefetched: bool, recorded: bool
) -> None:
    """As `admit`, but the misses go to one end of the staging buffer, and the cache is left alone.

    prefetched  whether `stage_predicted` has put some there already
    recorded    whether the step counts towards the experts' uses and the hit rate
    """
    _launch(_stage, cache, counts, share, *staging, end, int(prefetched), int(recorded), SPECULATIVE=False)


def stage_predicted(cache: LayerCache, predicted: Tensor, staging: StagingBuffer, end: int) -> None:
    """Before `stage`: stage the likeliest misses, as far as the layer at the other end leaves room."""
    _launch(_stage, cache, predicted, SHARE_ONE, *staging, end, 0, 0, SPECULATIVE=True)


def admit_staged(cache: LayerCache, counts: Tensor, first_slot: int) -> None:
    """Once a layer's staged misses have arrived: copy those with many routes to free slots from `first_slot` on.

    So the slots that a longer step borrowed fill again. Only a miss that is read in place crosses PCIe for that.
    The layer's outputs stay as they are.
    """
    addresses, moves = torch.empty_like(cache.addresses), torch.empty_like(cache.moves)
    staged = cache._replace(sources=cache.addresses, addresses=addresses, moves=moves)
    tile = power_of_two(max(len(counts), len(cache.pool.owners)))
    _launch(_admit_staged, staged, counts, first_slot, cache.capacity, BS=tile, warps=warps_for(tile, 8))
    fetch(staged)


def _launch(kernel: Any, cache: LayerCache, counts: Tensor, *args: object, warps: int = 4, **constants: Any) -> None:
    experts = len(cache.addresses)
    where = cache.first, cache.size, cache.sources, cache.base, len(cache.pool.slots) // experts
    constants.update(EXPERTS=experts, BE=power_of_two(experts))
    launch(kernel, (1,), cache.pool, cache.addresses, cache.moves, *where, counts, *args, warps=warps, **constants)


def fetch(cache: LayerCache) -> None:
    """Copy the experts that `cache.moves` lists from their sources."""
    launch(_fetch, (_COPIERS,), cache.addresses, cache.moves, cache.sources, cache.size, BLOCK=_COPY_WORDS, warps=8)


_SCALARS = ["first", "size", "base", "layers", "share", "capacity", "first_slot"]
_SCALARS += ["first_block", "second_block", "split", "staging_size", "end", "prefetched", "recorded"]


@triton.jit(do_not_specialize=_SCALARS)
def _admit(
    pool: tl.tuple,
    addresses: tl.tensor,
    moves: tl.tensor,
    first: tl.int32,
    size: tl.int64,
    sources: tl.tensor,
    base: tl.int64,
    layers: tl.int32,
    counts: tl.tensor,
    share: tl.int32,
    capacity: tl.int32,
    SPECULATIVE: tl.constexpr,
    EXPERTS: tl.constexpr,
    BE: tl.constexpr,
    BS: tl.constexpr,
) -> None:
    expert = tl.arange(0, BE)
    index, exists = first + expert, expert < EXPERTS
    slot, needed = tl.load(pool.slots + index, exists, -1), tl.load(counts + expert, exists, 0) > 0
    hits, misses, clock = _record(pool, index, needed, slot, layers, 1 - SPECULATIVE)

    fetched, rank, wanted = _share_of(needed & (slot < 0), misses, share)
    into, moved = rank, tl.minimum(wanted, tl.minimum(capacity, _SPECULATIVE_MOVES) if SPECULATIVE else capacity)
    if moved > 0:
        tl.debug_barrier()
        into, moved = _evict(pool, rank, moved, clock, capacity, layers, BS)
        tl.store(pool.slots + index, into, fetched & (rank < moved))
        tl.store(pool.owners + into, index, fetched & (rank < moved))

    if SPECULATIVE:  # every copy counts as a miss, whether or not it is then used
        tl.store(pool.counters, hits - moved)
        tl.store(pool.counters + 1, misses + moved)
    slot = tl.where(fetched & (rank < moved), into, slot)
    address = tl.load(sources + expert, fetched, 0)
    tl.store(addresses + expert, tl.where(slot >= 0, base + slot.to(tl.int64) * size, address), exists)
    tl.store(moves, moved)
    tl.store(moves + 1 + rank, expert, fetched & (rank < moved))


@triton.jit(do_not_specialize=_SCALARS)
def _stage(
    pool: tl.tuple,
    addresses: tl.tensor,
    moves: tl.tensor,
    first: tl.int32,
    size: tl.int64,
    sources: tl.tensor,
    base: tl.int64,
    layers: tl.int32,
    counts: tl.tensor,
    share: tl.int32,
    first_block: tl.int64,
    second_block: tl.int64,
    split: tl.int64,
    staging_size: tl.int64,
    filled: tl.tensor,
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
    taken = tl.where(prefetched != 0, tl.load(filled + end), 0)
    room = (staging_size - (tl.load(filled + 1 - end) if SPECULATIVE else taken)) // size
    misses = tl.load(pool.counters + 1)
    tl.debug_barrier()
    if recorded != 0:  # a wrong prediction was copied too, and so counts as a miss
        _record(pool, index, needed | ((address != 0) & (slot < 0)), slot, layers, 1)

    fetched, rank, wanted = _share_of(needed & (slot < 0) & (address == 0), misses, share)
    moved = tl.minimum(wanted, room.to(tl.int32))
    offset = tl.where(end == 0, taken, staging_size - taken - moved.to(tl.int64) * size) + rank.to(tl.int64) * size
    if not SPECULATIVE:
        address = tl.where(fetched, tl.load(sources + expert, exists, 0), address)
    address = tl.where(
        fetched & (rank < moved), offset + tl.where(offset < split, first_block, second_block - split), address
    )
    tl.store(addresses + expert, tl.where(slot >= 0, base + slot.to(tl.int64) * size, address), exists)
    tl.store(filled + end, taken + moved.to(tl.int64) * size)
    tl.store(moves, moved)
    tl.store(moves + 1 + rank, expert, fetched & (rank < moved))


@triton.jit(do_not_specialize=_SCALARS)
def _admit_staged(
    pool: tl.tuple,
    addresses: tl.tensor,
    moves: tl.tensor,
    first: tl.int32,
    size: tl.int64,
    sources: tl.tensor,
    base: tl.int64,
    layers: tl.int32,
    counts: tl.tensor,
    first_slot: tl.int32,
    capacity: tl.int32,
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
    free = tl.load(pool.owners + slot, (slot >= first_slot) & (slot < capacity), 0) < 0
    rank, turn = tl.cumsum(busy.to(tl.int32), 0) - 1, tl.cumsum(free.to(tl.int32), 0) - 1
    moved = tl.minimum(tl.sum(busy.to(tl.int32), 0), tl.sum(free.to(tl.int32), 0))
    tl.store(moves + 1 + turn, slot, free & (turn < moved))
    tl.debug_barrier()
    kept = busy & (rank < moved)
    into = tl.load(moves + 1 + rank, kept, 0)
    tl.debug_barrier()
    tl.store(pool.slots + index, into, kept)
    tl.store(pool.owners + into, index, kept)
    tl.store(addresses + expert, base + into.to(tl.int64) * size, kept)
    tl.store(moves, moved)
    tl.store(moves + 1 + rank, expert, kept)


@triton.jit
def _record(
    pool: tl.tuple, index: tl.tensor, needed: tl.tensor, slot: tl.tensor, layers: tl.tensor, USES: tl.constexpr
) -> tl.tuple:
    """Count a use of the needed experts, or with USES = 0 only keep them from eviction. Returns the counters."""
    hits, misses, clock = tl.load(pool.counters), tl.load(pool.counters + 1), tl.load(pool.counters + 2) + USES
    age = (clock - tl.load(pool.last + index, needed, 0)).to(tl.float32)
    uses = tl.load(pool.uses + index, needed, 0.0) * exp2(-tl.div_rn(age, (layers * _HALF_LIFE).to(tl.float32)))
    tl.debug_barrier()
    tl.store(pool.uses + index, uses + USES, needed)
    tl.store(pool.last + index, clock, needed)
    if USES:
        tl.store(pool.counters, hits + tl.sum((needed & (slot >= 0)).to(tl.int32), 0))
        tl.store(pool.counters + 1, misses + tl.sum((needed & (slot < 0)).to(tl.int32), 0))
        tl.store(pool.counters + 2, clock)
    return hits, misses, clock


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
    priority = tl.div_rn(tl.load(pool.uses + owner, owner >= 0, -1.0), (age + layers).to(tl.float32))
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
        source = tl.multiple_of(tl.load(sources + expert).to(tl.pointer_type(tl.int32)), 16)
        target = tl.multiple_of(tl.load(addresses + expert).to(tl.pointer_type(tl.int32)), 16)
        word = piece % pieces * BLOCK + tl.arange(0, BLOCK)
        tl.store(target + word, tl.load(source + word, word < words), word < words)
