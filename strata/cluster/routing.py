"""Which replica gets a request: the one that holds its prefix, unless that one is overloaded.

Replicas do not report what their caches hold. The router remembers what it sent where. A wrong guess costs only time.
"""

from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")

BLOCK_TOKENS = 16
_REMEMBERED_BLOCKS = 2**15  # for each replica
_CHEAP_BLOCKS = 32  # a shared prefix up to this long is better computed again than waited for


def block_hashes(salt: str, tokens: Sequence[int]) -> list[int]:
    """For each whole block of tokens, a hash of it and of all before it."""
    hashes, last = [], hash(salt)
    for stop in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        last = hash((last, *tokens[stop - BLOCK_TOKENS : stop]))
        hashes.append(last)
    return hashes


class Usage:
    """One replica's unfinished requests, and the prefixes that it has seen."""

    def __init__(self) -> None:
        self.load = 0
        self.groups: Counter[int] = Counter()  # its unfinished requests, by group
        self.in_use: Counter[int] = Counter()  # their prompts' blocks
        self._seen: OrderedDict[int, None] = OrderedDict()

    def start(self, group: int, blocks: list[int]) -> None:
        self.load += 1
        self.groups[group] += 1
        self.in_use.update(blocks)
        self.remember(blocks)

    def end(self, group: int, blocks: list[int]) -> None:
        self.load -= 1
        _decrement(self.groups, [group])
        _decrement(self.in_use, blocks)

    def remember(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # so that a prefix is forgotten from its end
            self._seen[block] = None
            self._seen.move_to_end(block)
        while len(self._seen) > _REMEMBERED_BLOCKS:
            self._seen.popitem(last=False)

    def match(self, blocks: list[int]) -> int:
        """How many of the first blocks it has seen."""
        return bisect_left(blocks, True, key=lambda block: block not in self._seen)


def choose(replicas: Mapping[T, Usage], blocks: list[int], parallel: int) -> T:
    """A replica runs `parallel` requests together, and is overloaded if it has that many more than another."""
    matches = {replica: usage.match(blocks) for replica, usage in replicas.items()}
    idlest = min(replicas, key=lambda replica: (replicas[replica].load, -matches[replica]))
    eligible = [replica for replica, usage in replicas.items() if usage.load < replicas[idlest].load + parallel]
    holder = max(eligible, key=lambda replica: (matches[replica], -replicas[replica].load))
    gain = matches[holder] - matches[idlest]
    if not gain:
        return idlest
    # A prefix that an unfinished request is using is no conversation's own, but something like a system prompt.
    is_shared = blocks[matches[holder] - 1] in replicas[holder].in_use
    return idlest if is_shared and gain <= _CHEAP_BLOCKS else holder


def _decrement(counts: Counter[int], keys: list[int]) -> None:
    for key in keys:
        counts[key] -= 1
        if not counts[key]:
            del counts[key]
