"""The expert cache's decisions and copies, made on the GPU so that a step never waits for the host.

Nothing here reaches the logits: it only settles from which address a kernel reads an expert's bytes.
"""

from typing import NamedTuple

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


class Shelf(NamedTuple):
    """One layer's place in the cache.

    first      its first expert, counted in the pool
    size       of an expert, in bytes
    home       the GPU's address of its experts in pinned memory; 0 if they could not be pinned
    base       the address of the pool's first slot, and `capacity` how many there are
    addresses  int64 [experts]      out: where to read each needed expert, or 0 to leave it to the CPU
    moves      int32 [1 + experts]  out: how many experts must first be copied there, and which
    """

    pool: Pool
    first: int
    size: int
    home: int
    base: int
    capacity: int
    addresses: Tensor
    moves: Tensor


def place(
    shelf: Shelf, counts: Tensor | None, share: int, staging: tuple[int, int] | None, *, early: bool = False
) -> None:
    """Find an address for each expert with a count above 0 (with None, for all).

    Of the misses, share / SHARE_ONE are for the GPU. They take the slots whose owners have the lowest uses / (age + 1)
    or, given a staging area (address, bytes), go there and leave the cache alone. Any that find no room are read where
    they lie, in pinned memory.

    Counts that come `early` are a guess. A few of its misses are admitted, beside the experts of the layer under way.
    """
    experts, slots = len(shelf.addresses), 0 if staging else len(shelf.pool.owners)
    target, room = (staging[0], staging[1] // shelf.size) if staging else (shelf.base, shelf.capacity)
    tile = power_of_two(max(experts, slots))
    launch(
        _place,
        (1,),
        shelf.pool,
        counts,
        shelf.addresses,
        shelf.moves,
        shelf.first,
        shelf.size,
        shelf.home,
        shelf.base,
        target,
        room,
        share,
        len(shelf.pool.slots) // experts,
        EARLY=early,
        EXPERTS=experts,
        BE=power_of_two(experts),
        BS=tile if slots else 0,
        warps=warps_for(tile, 8),
    )


def fetch(shelf: Shelf) -> None:
    """Copy the experts that `place` listed from pinned memory."""
    launch(_fetch, (_COPIERS,), shelf.addresses, shelf.moves, shelf.home, shelf.size, BLOCK=_COPY_WORDS, warps=8)


@triton.jit(do_not_specialize=["first", "size", "home", "base", "target", "room", "share", "layers"])
def _place(
    pool: tl.tuple,
    counts: tl.tensor,
    addresses: tl.tensor,
    moves: tl.tensor,
    first: tl.int32,
    size: tl.int64,
    home: tl.int64,
    base: tl.int64,
    target: tl.int64,
    room: tl.int32,
    share: tl.int32,
    layers: tl.int32,
    EARLY: tl.constexpr,
    EXPERTS: tl.constexpr,
    BE: tl.constexpr,
    BS: tl.constexpr,
) -> None:
    expert = tl.arange(0, BE)
    own, needed = first + expert, expert < EXPERTS
    slot = tl.load(pool.slots + own, needed, -1)
    hits, misses, clock = tl.load(pool.tally), tl.load(pool.tally + 1), tl.load(pool.tally + 2) + (1 - EARLY)
    if counts is not None:
        needed &= tl.load(counts + expert, needed, 0) > 0
        age = (clock - tl.load(pool.last + own, needed, 0)).to(tl.float32)
        uses = tl.load(pool.uses + own, needed, 0.0) * exp2(-tl.div_rn(age, (layers * _HALF_LIFE).to(tl.float32)))
        tl.debug_barrier()
        tl.store(pool.uses + own, uses + (1 - EARLY), needed)
        tl.store(pool.last + own, clock, needed)
        if not EARLY:
            tl.store(pool.tally, hits + tl.sum((needed & (slot >= 0)).to(tl.int32), 0))
            tl.store(pool.tally + 1, misses + tl.sum((needed & (slot < 0)).to(tl.int32), 0))
            tl.store(pool.tally + 2, clock)

    missed = needed & (slot < 0)
    turn = misses + tl.cumsum(missed.to(tl.int32), 0)
    fetched = missed & (turn * share // _SHARE_ONE > (turn - 1) * share // _SHARE_ONE)
    rank, wanted = tl.cumsum(fetched.to(tl.int32), 0) - 1, tl.sum(fetched.to(tl.int32), 0)
    into, moved = rank, tl.minimum(wanted, tl.minimum(room, _EARLY_MOVES) if EARLY else room)
    if BS > 0:  # noqa: SIM102  (the outer test is settled at compile time)
        if moved > 0:
            tl.debug_barrier()
            into, moved = _evict(pool, rank, moved, clock, room, layers, BS)
            tl.store(pool.slots + own, into, fetched & (rank < moved))
            tl.store(pool.owners + into, own, fetched & (rank < moved))

    if EARLY:  # every copy counts as a miss, whether or not it is then used
        tl.store(pool.tally, hits - moved)
        tl.store(pool.tally + 1, misses + moved)
    address = tl.where(fetched & (home != 0), home + expert.to(tl.int64) * size, 0)
    address = tl.where(fetched & (rank < moved), target + into.to(tl.int64) * size, address)
    tl.store(addresses + expert, tl.where(slot >= 0, base + slot.to(tl.int64) * size, address), expert < EXPERTS)
    tl.store(moves, moved)
    tl.store(moves + 1 + rank, expert, fetched & (rank < moved))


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


@triton.jit(do_not_specialize=["home", "size"])
def _fetch(addresses: tl.tensor, moves: tl.tensor, home: tl.int64, size: tl.int64, BLOCK: tl.constexpr) -> None:
    words = (size // 16 * 4).to(tl.int32)
    pieces = tl.cdiv(words, BLOCK)
    for piece in range(tl.program_id(0), tl.load(moves) * pieces, tl.num_programs(0)):
        expert = tl.load(moves + 1 + piece // pieces)
        source = tl.multiple_of((home + expert.to(tl.int64) * size).to(tl.pointer_type(tl.int32)), 16)
        target = tl.multiple_of(tl.load(addresses + expert).to(tl.pointer_type(tl.int32)), 16)
        word = piece % pieces * BLOCK + tl.arange(0, BLOCK)
        tl.store(target + word, tl.load(source + word, word < words), word < words)
