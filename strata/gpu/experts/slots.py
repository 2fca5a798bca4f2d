"""The expert cache's VRAM, which shrinks when a step needs the memory and grows again afterwards."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from strata.gpu.device import GpuDevice
from strata.gpu.experts.host import expert_size
from strata.kernels.moe.placement import AGE_OFFSET, CAPACITY, CLOCK, Pool
from strata.ops import Experts

_POOL_SLOTS = 1024  # one program looks at all of a pool's slots, so larger pools are split


class Slots:
    """Pools of slots, cut from a few blocks. Each block has its share of every pool, and the last is freed first.

    An expert only ever lies in a block that is held here, so torch cannot hand its memory out. Kernels find slots
    through each pool's table of addresses, so graphs stay valid when blocks come and go.
    """

    def __init__(
        self, layers: Sequence[Experts], usage: NDArray[np.float32], sizes: Iterable[int], gpu: GpuDevice
    ) -> None:
        """`sizes` are those, in bytes, that the cache will take. It starts with no block."""
        sizes = sorted(sizes)
        self._gpu = gpu
        self.members = _pool_members(layers, sizes[-1])
        counts = _share_out(layers, self.members, usage, sizes[-1])
        self.pools = [
            Pool.empty(count, len(members), members[0].count, gpu.device)
            for members, count in zip(self.members, counts, strict=True)
        ]
        self._slot_bytes = np.array([expert_size(members[0]) for members in self.members])

        # All slots in one row, with each pool's spread evenly along it. The blocks are consecutive parts of the row.
        spread = np.concatenate([(np.arange(count) + 0.5) / max(count, 1) for count in counts])
        self._pool_of = np.repeat(range(len(counts)), counts)[np.argsort(spread, kind="stable")]
        self._offsets = np.cumsum([0, *self._slot_bytes[self._pool_of]])
        self._cuts = np.unique([0, *np.searchsorted(self._offsets, sizes, "right") - 1])
        self.blocks: list[Tensor] = []

    @property
    def size(self) -> int:
        return sum(map(len, self.blocks))

    def addresses(self, pool: int) -> NDArray[np.int64]:
        """Of a pool's slots, as far as they exist now."""
        cuts = self._cuts[: len(self.blocks) + 1]
        bases = np.array([block.data_ptr() for block in self.blocks], np.int64) - self._offsets[cuts[:-1]]
        addresses = np.repeat(bases, np.diff(cuts)) + self._offsets[: cuts[-1]]
        return np.asarray(addresses[self._pool_of[: cuts[-1]] == pool])

    def shrink(self, size: int) -> None:
        """Free blocks until at most `size` bytes are left. The experts that are worth most stay, wherever they lay."""
        kept = self._blocks_within(size)
        if kept < len(self.blocks):
            counts = np.bincount(self._pool_of[: self._cuts[kept]], minlength=len(self.pools))
            for pool, count in enumerate(counts.tolist()):
                self._compact(pool, count)
            del self.blocks[kept:]

    def grow(self, size: int) -> None:
        """Add empty slots, up to `size` bytes in all or as far as there is memory."""
        with suppress(torch.OutOfMemoryError):
            for length in np.diff(self._offsets[self._cuts])[len(self.blocks) : self._blocks_within(size)].tolist():
                self.blocks.append(torch.empty(length, dtype=torch.uint8, device=self._gpu.device))
        for index, pool in enumerate(self.pools):
            addresses = torch.from_numpy(self.addresses(index))
            pool.addresses[: len(addresses)].copy_(addresses)
            pool.counters[CAPACITY.value].fill_(len(addresses))

    def _blocks_within(self, size: int) -> int:
        return int(np.searchsorted(self._offsets[self._cuts[1:]], size, "right"))

    def _compact(self, index: int, count: int) -> None:
        """Gather a pool's best experts in its first `count` slots, ranked as the kernel ranks them for eviction."""
        pool, addresses = self.pools[index], self.addresses(index).tolist()
        owners, uses, last, counters = (x.cpu().numpy() for x in (pool.owners, pool.uses, pool.last, pool.counters))
        age = counters[CLOCK.value] - last[owners] + len(self.members[index]) * AGE_OFFSET.value
        best = np.argsort(np.where(owners < 0, 1, -uses[owners] / age), kind="stable")[:count]
        leaving, vacated = best[best >= count], np.setdiff1d(np.arange(count), best)
        copy = self._gpu.copier()
        for source, target in zip(leaving.tolist(), vacated.tolist(), strict=True):
            copy(addresses[target], addresses[source], int(self._slot_bytes[index]))
        owners[vacated] = owners[leaving]
        pool.assign(owners[:count])
        pool.counters[CAPACITY.value].fill_(count)


def _pool_members(layers: Sequence[Experts], budget: int) -> list[list[Experts]]:
    """Layers whose experts are of one size compete for the same slots."""
    whole = sum(layer.count * expert_size(layer) for layer in layers)
    alike: defaultdict[int, list[Experts]] = defaultdict(list)
    for layer in layers:
        alike[expert_size(layer)].append(layer)
    members = []
    for same in alike.values():
        slots = len(same) * same[0].count * budget // whole
        pools = min(slots // _POOL_SLOTS + 1, len(same))
        members += [same[first::pools] for first in range(pools)]
    return members


def _share_out(
    layers: Sequence[Experts], members: Sequence[Sequence[Experts]], usage: NDArray[np.float32], budget: int
) -> list[int]:
    """Each pool's slots: as many as it has of the most used experts that fit the budget.

    A quarter of the budget is shared equally instead, since this run may use other experts than the last one did.
    """
    sizes, count = np.array([expert_size(layer) for layer in layers]), layers[0].count
    ranked = np.argsort(-usage.T.ravel(), kind="stable") % len(layers)  # each expert's layer; ties alternate
    fitting = np.bincount(ranked[np.cumsum(sizes[ranked]) <= budget], minlength=len(layers))
    equal = min(budget / sizes.sum(), count)
    shares = dict(zip(layers, (3 * fitting + equal) / 4, strict=True))
    return [int(sum(shares[layer] for layer in pool)) for pool in members]
