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
HALF_LIFE = 128  # steps in which a use comes to count for half, so that old favourites do not outstay a change of topic
_HALF_LIFE = tl.constexpr(HALF_LIFE)
_EARLY_MOVES = tl.constexpr(4)  # about what PCIe carries during a layer. A wrong guess beyond that would cost time
_SURE_ROUTES = tl.constexpr(2)  # an expert that a guess gives so many is nearly sure to be needed
_COPIERS, _COPY_WORDS = 32, 4096


class Pool(NamedTuple):
    """Slots of one size, and the record of the experts that compete for them: those of a few layers, end to end.

    owners  int32 [slots]    -1 if free
    slots   int32 [experts]  -1 if not cached
    uses    f32   [experts]  as of the last one
    last    int64 [experts]  the clock at the last use
    tally   int64 [3]        hits, misses, and the clock, which ticks once a layer
    """

    owners: Tensor
    slots: Tensor
    uses: Tensor
    last: Tensor
    tally: Tensor


class LayerCache(NamedTuple):
    """One layer's place in the cache.

    first      its first expert, counted in the pool
    size       of an expert, in bytes
    homes      int64 [experts]      where each lies in pinned memory; 0 if the host must send it
    base       the address of the pool's first slot, and `capacity` how many there are
    addresses  int64 [experts]      out: where to read each needed expert, or 0 to leave it to the CPU
    moves      int32 [1 + experts]  out: how many experts must first be copied there, and which
    """

    pool: Pool
    first: int
    size: int
    homes: Tensor
    base: int
    capacity: int
    addresses: Tensor
    moves: Tensor


class StagingBuffer(NamedTuple):
    """Memory through which a long step passes its misses. Layers take turns to fill it from its two ends.

    It lies in two blocks. An expert that starts before `seam` is in the first, which has room for it to end beyond.

    filled  int64 [2]  the bytes in use at each end
    """

    first: int
    second: int
    seam: int
    size: int
    filled: Tensor


def admit(shelf: LayerCache, counts: Tensor, share: int, *, early: bool = False) -> None:
    """Find an address for each expert with a count above 0.

    Of the misses, share / SHARE_ONE are for the GPU. They take the slots whose owners have the lowest uses / (age + 1).
    Any that find no room are read where they lie, in pinned memory.

    Counts that come `early` are a guess. A few of its misses are admitted, beside the experts of the layer under way.
    """
    tile = power_of_two(max(len(counts), len(shelf.pool.owners)))
    _launch(_admit, shelf, counts, share, shelf.capacity, EARLY=early, BS=tile, warps=warps_for(tile, 8))


def stage(
    shelf: LayerCache, counts: Tensor, share: int, area: StagingBuffer, end: int, *, foreseen: bool, recorded: bool
) -> None:
    """As `admit`, but the misses go to one end of the area, and the cache is left alone.

    foreseen  whether `foresee` has put some there already
    recorded  whether the step counts towards the experts' uses and the hit rate
    """
    _launch(_stage, shelf, counts, share, *area, end, int(foreseen), int(recorded), EARLY=False)


def foresee(shelf: LayerCache, guess: Tensor, area: StagingBuffer, end: int) -> None:
    """Before `stage`: the misses that a guess is nearly sure of, as far as the layer at the other end leaves room."""
    _launch(_stage, shelf, guess, SHARE_ONE, *area, end, 0, 0, EARLY=True)


def keep(shelf: LayerCache, counts: Tensor, lent: int) -> None:
    """Once a layer's staged misses have arrived: copy those with many routes to free slots after the `lent` first.

    So the slots that a longer step borrowed fill again. Only a miss that is read in place crosses PCIe for that.
    The shelf's outputs stay as they are.
    """
    addresses, moves = torch.empty_like(shelf.addresses), torch.empty_like(shelf.moves)
    staged = shelf._replace(homes=shelf.addresses, addresses=addresses, moves=moves)
    tile = power_of_two(max(len(counts), len(shelf.pool.owners)))
    _launch(_keep, staged, counts, lent, shelf.capacity, BS=tile, warps=warps_for(tile, 8))
    fetch(staged)


def _launch(kernel: Any, shelf: LayerCache, counts: Tensor, *args: object, warps: int = 4, **constants: Any) -> None:
    experts = len(shelf.addresses)
    where = shelf.first, shelf.size, shelf.homes, shelf.base, len(shelf.pool.slots) // experts
    constants.update(EXPERTS=experts, BE=power_of_two(experts))
    launch(kernel, (1,), shelf.pool, shelf.addresses, shelf.moves, *where, counts, *args, warps=warps, **constants)


def fetch(shelf: LayerCache) -> None:
    """Copy the experts that `shelf.moves` lists from their homes."""
    launch(_fetch, (_COPIERS,), shelf.addresses, shelf.moves, shelf.homes, shelf.size, BLOCK=_COPY_WORDS, warps=8)


_SHELF = ["first", "size", "base", "layers", "share"]


@triton.jit(do_not_specialize=[*_SHELF, "capacity"])
def _admit(
    pool: tl.tuple,
    addresses: tl.tensor,
    moves: tl.tensor,
    first: tl.int32,
    size: tl.int64,
    homes: tl.tensor,
    base: tl.int64,
    layers: tl.int32,
    counts: tl.tensor,
    share: tl.int32,
    capacity: tl.int32,
    EARLY: tl.constexpr,
    EXPERTS: tl.constexpr,
    BE: tl.constexpr,
    BS: tl.constexpr,
) -> None:
    expert = tl.arange(0, BE)
    own, exists = first + expert, expert < EXPERTS
    slot, needed = tl.load(pool.slots + own, exists, -1), tl.load(counts + expert, exists, 0) > 0
    hits, misses, clock = _record(pool, own, needed, slot, layers, 1 - EARLY)

    fetched, rank, wanted = _share_of(needed & (slot < 0), misses, share)
    into, moved = rank, tl.minimum(wanted, tl.minimum(capacity, _EARLY_MOVES) if EARLY else capacity)
    if moved > 0:
        tl.debug_barrier()
        into, moved = _evict(pool, rank, moved, clock, capacity, layers, BS)
        tl.store(pool.slots + own, into, fetched & (rank < moved))
        tl.store(pool.owners + into, own, fetched & (rank < moved))

    if EARLY:  # every copy counts as a miss, whether or not it is then used
        tl.store(pool.tally, hits - moved)
        tl.store(pool.tally + 1, misses + moved)
    slot = tl.where(fetched & (rank < moved), into, slot)
    address = tl.load(homes + expert, fetched, 0)
    tl.store(addresses + expert, tl.where(slot >= 0, base + slot.to(tl.int64) * size, address), exists)
    tl.store(moves, moved)
    tl.store(moves + 1 + rank, expert, fetched & (rank < moved))


@triton.jit(
    do_not_specialize=[*_SHELF, "first_block", "second_block", "seam", "area_size", "end", "foreseen", "recorded"]
)
def _stage(
    pool: tl.tuple,
    addresses: tl.tensor,
    moves: tl.tensor,
    first: tl.int32,
    size: tl.int64,
    homes: tl.tensor,
    base: tl.int64,
    layers: tl.int32,
    counts: tl.tensor,
    share: tl.int32,
    first_block: tl.int64,
    second_block: tl.int64,
    seam: tl.int64,
    area_size: tl.int64,
    filled: tl.tensor,
    end: tl.int32,
    foreseen: tl.int32,
    recorded: tl.int32,
    EARLY: tl.constexpr,
    EXPERTS: tl.constexpr,
    BE: tl.constexpr,
) -> None:
    expert = tl.arange(0, BE)
    own, exists = first + expert, expert < EXPERTS
    slot = tl.load(pool.slots + own, exists, -1)
    needed = tl.load(counts + expert, exists, 0) >= (_SURE_ROUTES if EARLY else 1)
    address = tl.load(addresses + expert, exists & (foreseen != 0), 0)
    taken = tl.where(foreseen != 0, tl.load(filled + end), 0)
    room = (area_size - (tl.load(filled + 1 - end) if EARLY else taken)) // size
    misses = tl.load(pool.tally + 1)
    tl.debug_barrier()
    if recorded != 0:  # a wrong guess was copied too, and so counts as a miss
        _record(pool, own, needed | ((address != 0) & (slot < 0)), slot, layers, 1)

    fetched, rank, wanted = _share_of(needed & (slot < 0) & (address == 0), misses, share)
    moved = tl.minimum(wanted, room.to(tl.int32))
    offset = tl.where(end == 0, taken, area_size - taken - moved.to(tl.int64) * size) + rank.to(tl.int64) * size
    if not EARLY:
        address = tl.where(fetched, tl.load(homes + expert, exists, 0), address)
    address = tl.where(
        fetched & (rank < moved), offset + tl.where(offset < seam, first_block, second_block - seam), address
    )
    tl.store(addresses + expert, tl.where(slot >= 0, base + slot.to(tl.int64) * size, address), exists)
    tl.store(filled + end, taken + moved.to(tl.int64) * size)
    tl.store(moves, moved)
    tl.store(moves + 1 + rank, expert, fetched & (rank < moved))


@triton.jit(do_not_specialize=["first", "size", "base", "layers", "lent", "capacity"])
def _keep(
    pool: tl.tuple,
    addresses: tl.tensor,
    moves: tl.tensor,
    first: tl.int32,
    size: tl.int64,
    homes: tl.tensor,
    base: tl.int64,
    layers: tl.int32,
    counts: tl.tensor,
    lent: tl.int32,
    capacity: tl.int32,
    EXPERTS: tl.constexpr,
    BE: tl.constexpr,
    BS: tl.constexpr,
) -> None:
    """Many routes are at least the mean of the misses'. `moves` first lists the free slots."""
    expert, slot = tl.arange(0, BE), tl.arange(0, BS)
    own, exists = first + expert, expert < EXPERTS
    missed = (tl.load(pool.slots + own, exists, 0) < 0) & (tl.load(homes + expert, exists, 0) != 0)
    routes = tl.load(counts + expert, missed, 0)
    worthy = (routes > 0) & (routes * tl.sum((routes > 0).to(tl.int32), 0) >= tl.sum(routes, 0))
    free = tl.load(pool.owners + slot, (slot >= lent) & (slot < capacity), 0) < 0
    rank, turn = tl.cumsum(worthy.to(tl.int32), 0) - 1, tl.cumsum(free.to(tl.int32), 0) - 1
    moved = tl.minimum(tl.sum(worthy.to(tl.int32), 0), tl.sum(free.to(tl.int32), 0))
    tl.store(moves + 1 + turn, slot, free & (turn < moved))
    tl.debug_barrier()
    kept = worthy & (rank < moved)
    into = tl.load(moves + 1 + rank, kept, 0)
    tl.debug_barrier()
    tl.store(pool.slots + own, into, kept)
    tl.store(pool.owners + into, own, kept)
    tl.store(addresses + expert, base + into.to(tl.int64) * size, kept)
    tl.store(moves, moved)
    tl.store(moves + 1 + rank, expert, kept)


@triton.jit
def _record(
    pool: tl.tuple, own: tl.tensor, needed: tl.tensor, slot: tl.tensor, layers: tl.tensor, USES: tl.constexpr
) -> tl.tuple:
    """Note a use of the needed experts, or with USES = 0 only shield them. Returns the old counts and the clock."""
    hits, misses, clock = tl.load(pool.tally), tl.load(pool.tally + 1), tl.load(pool.tally + 2) + USES
    age = (clock - tl.load(pool.last + own, needed, 0)).to(tl.float32)
    uses = tl.load(pool.uses + own, needed, 0.0) * exp2(-tl.div_rn(age, (layers * _HALF_LIFE).to(tl.float32)))
    tl.debug_barrier()
    tl.store(pool.uses + own, uses + USES, needed)
    tl.store(pool.last + own, clock, needed)
    if USES:
        tl.store(pool.tally, hits + tl.sum((needed & (slot >= 0)).to(tl.int32), 0))
        tl.store(pool.tally + 1, misses + tl.sum((needed & (slot < 0)).to(tl.int32), 0))
        tl.store(pool.tally + 2, clock)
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
    worth = tl.div_rn(tl.load(pool.uses + owner, owner >= 0, -1.0), (age + layers).to(tl.float32))
    spare = (slot < capacity) & (age > 0)
    worth, count = tl.where(spare, worth, INFINITY), tl.minimum(wanted, tl.sum(spare.to(tl.int32), 0))
    into = rank
    for i in range(count):
        victim = tl.argmin(worth, 0)
        worth, into = tl.where(slot == victim, INFINITY, worth), tl.where(rank == i, victim, into)
    tl.store(pool.slots + owner, -1, spare & (worth == INFINITY) & (owner >= 0))
    tl.debug_barrier()
    return into, count


@triton.jit(do_not_specialize=["size"])
def _fetch(addresses: tl.tensor, moves: tl.tensor, homes: tl.tensor, size: tl.int64, BLOCK: tl.constexpr) -> None:
    words = (size // 16 * 4).to(tl.int32)
    pieces = tl.cdiv(words, BLOCK)
    for piece in range(tl.program_id(0), tl.load(moves) * pieces, tl.num_programs(0)):
        expert = tl.load(moves + 1 + piece // pieces)
        source = tl.multiple_of(tl.load(homes + expert).to(tl.pointer_type(tl.int32)), 16)
        target = tl.multiple_of(tl.load(addresses + expert).to(tl.pointer_type(tl.int32)), 16)
        word = piece % pieces * BLOCK + tl.arange(0, BLOCK)
        tl.store(target + word, tl.load(source + word, word < words), word < words)
