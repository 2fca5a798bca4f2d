"""The prefix cache: a tree of pages by their tokens, with checkpoints of a sequence's whole state hung on it.

A page's bytes are a function of the tokens up to its end, and so is a checkpoint. So whoever computed either,
in whatever steps, it serves every sequence that starts with those tokens. Each cache salt has a tree of its own.

Finding or adding a sequence takes time in proportion to its length, however many others the cache holds.
"""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from strata.cache.pages import Pages
from strata.errors import OutOfMemoryError
from strata.numerics import PAGE_TOKENS
from strata.ops import Backend

Bytes = NDArray[np.uint8]
Chunk = tuple[int, ...]  # the tokens of one page, or the first of them

_TOKENS = attrgetter("tokens")


@dataclass(slots=True, eq=False)
class _Node:
    """A page's tokens. Its bytes are in the pool (`page`) or in host memory (`stored`). No sibling is its prefix."""

    tokens: Chunk
    parent: "_Node | None"
    salt: str = ""  # of a root
    page: int | None = None
    stored: Bytes | None = None
    children: list["_Node"] = field(default_factory=list)  # sorted by their tokens
    checkpoints: dict[int, "_Checkpoint"] = field(default_factory=dict)  # by position
    below: dict[Chunk, "_Checkpoint"] = field(default_factory=dict)  # the children's, by their tokens up to there

    def closest(self, chunk: Chunk) -> tuple["_Node | None", int]:
        """The child that starts with the most of these tokens, and with how many. It sorts next to them."""
        index = bisect.bisect_left(self.children, chunk, key=_TOKENS)
        best, most = None, 0
        for child in self.children[max(index - 1, 0) : index + 1]:
            if (common := common_length(child.tokens, chunk)) > most:
                best, most = child, common
        return best, most


@dataclass(slots=True, eq=False)
class _Checkpoint:
    node: _Node
    position: int
    state: Bytes
    replay: int
    serial: int  # among equal priorities, the oldest is evicted first
    priority: int = 0


@dataclass(frozen=True, slots=True)
class Match:
    """The first `length` tokens need no prefill. The cache has seen the first `seen`, but has no state for more."""

    length: int = 0
    seen: int = 0
    path: Sequence[_Node] = ()
    checkpoint: _Checkpoint | None = None

    @property
    def shared(self) -> Sequence[_Node]:
        """Whole pages are shared. One that the sequence will write to is copied."""
        return self.path[: self.length // PAGE_TOKENS]


class PrefixCache:
    """Keeps pages in the pool until it needs them, then in host memory. That and the checkpoints share `budget`.

    Beyond the budget, the checkpoint of lowest priority is evicted, with the pages that lead to no other. As in
    GreedyDual, a priority is the tokens saved plus a clock that rises with each eviction. So a long conversation
    outlasts many short requests, but not for ever. A copy that finds no memory is evicted too, and fails no request.
    """

    def __init__(self, pages: int, budget: int, stateful: bool, backend: Callable[[], Backend]) -> None:
        self.pages = Pages(pages)
        self.bytes = 0
        self._budget = budget
        self._stateful = stateful
        self._backend = backend
        self._roots: dict[str, _Node] = {}  # by salt
        self._pooled: OrderedDict[_Node, None] = OrderedDict()  # the least recently used first
        self._checkpoints: list[tuple[int, int, _Checkpoint]] = []  # sorted, by priority and serial
        self._serials = itertools.count()
        self._clock = 0

    def find(self, salt: str, tokens: Sequence[int]) -> Match:
        """The longest prefix of `tokens` that can be resumed. Without recurrent state, any that is here can."""
        if salt not in self._roots:
            return Match()
        path, seen = [self._roots[salt]], 0
        for chunk in _chunks(tokens):
            child, common = path[-1].closest(chunk)
            if child:
                path.append(child)
                seen += common
            if common < PAGE_TOKENS:
                break
        if not self._stateful:
            return Match(seen, seen, path[1:])

        for depth in reversed(range(len(path) - 1)):
            if below := path[depth].below:
                start = depth * PAGE_TOKENS
                for stop in range(min(start + PAGE_TOKENS, seen), start, -1):
                    if checkpoint := below.get(tuple(tokens[start:stop])):
                        return Match(stop, seen, [*path[1 : depth + 1], checkpoint.node], checkpoint)
        return Match(0, seen)

    def cost(self, match: Match, pages: int) -> int:
        """How many spare pages a sequence of so many would take, if it resumed here."""
        return pages - sum(node.page is not None and self.pages.holders[node.page] > 0 for node in match.shared)

    def resume(self, match: Match, slot: int) -> tuple[list[int], int]:
        """Put the match's state in a slot. Returns its pages, now held, and how many drafts the state must replay."""
        if not match.length:
            return [], 0
        backend, last, copied = self._backend(), match.path[-1], None
        if match.length % PAGE_TOKENS:
            copied = last.stored if last.page is None else backend.pages.save(last.page)
        held = {node: self.pages.hold(node.page) for node in match.shared if node.page is not None}
        for node, stored in [(node, node.stored) for node in match.shared if node.stored is not None]:
            held[node] = self._take()
            backend.pages.load(held[node], stored)
            if node.stored is not None:  # unless making room has just evicted this node
                self._move(node, held[node], None)
        pages = [held[node] for node in match.shared]
        if copied is not None:
            pages.append(self._take())
            backend.pages.load(pages[-1], copied)
        if checkpoint := match.checkpoint:
            backend.states.load(slot, checkpoint.state)
            if checkpoint.position in checkpoint.node.checkpoints:  # unless making room has just evicted it
                self._prioritise(checkpoint, self._clock + checkpoint.position)
        self._touch(match.path)
        self._trim()
        return pages, checkpoint.replay if checkpoint else 0

    def take(self) -> int:
        """A page for a sequence, now held. There must be a spare one."""
        page = self._take()
        self._trim()
        return page

    def keep(
        self, salt: str, tokens: Sequence[int], pages: Sequence[int], slot: int, replay: int, state: Bytes | None = None
    ) -> None:
        """Add a sequence whose `tokens` have just been computed into `pages` and `slot`, or into a saved `state`."""
        path = [self._roots.setdefault(salt, _Node((), None, salt))]
        for chunk, page in zip(_chunks(tokens), pages, strict=False):
            path.append(self._extend(path[-1], chunk, page))

        parent, last = path[-2:]
        if not (checkpoint := last.checkpoints.get(len(tokens))):
            try:
                state = self._backend().states.save(slot) if state is None else state
            except OutOfMemoryError:
                self._prune(last)
                return
            checkpoint = _Checkpoint(last, len(tokens), state, replay, next(self._serials))
            bisect.insort(self._checkpoints, (0, checkpoint.serial, checkpoint))
            last.checkpoints[len(tokens)] = parent.below[_last_page_tokens(checkpoint)] = checkpoint
            self.bytes += checkpoint.state.nbytes
        self._prioritise(checkpoint, self._clock + len(tokens))
        # A client may send the last answer back changed, so the last two count in full. Others save only their gap.
        lineage = [node.checkpoints[at] for node in path for at in sorted(node.checkpoints) if at <= len(tokens)]
        before = 0
        for earlier in lineage[:-2]:
            if (priority := self._clock + earlier.position - before) < earlier.priority:
                self._prioritise(earlier, priority)
            before = earlier.position
        self._touch(path)
        self._trim()

    def page_bytes(self, match: Match, index: int) -> Bytes:
        """Of one of a match's pages. It stays where it is."""
        node = match.path[index]
        if node.stored is not None:
            return node.stored
        assert node.page is not None
        return self._backend().pages.save(node.page)

    def vacate(self) -> None:
        """Move every page out of the pool, which no sequence may be using. Those beyond the budget are evicted."""
        while self._pooled:
            self._move_to_host(next(iter(self._pooled)))
            self._trim()

    def clear(self) -> None:
        """Forget every prefix. Running sequences keep the pages that they hold."""
        for *_, checkpoint in self._checkpoints[::-1]:
            self._evict(checkpoint)

    def _prioritise(self, checkpoint: _Checkpoint, priority: int) -> None:
        self._unlist(checkpoint)
        checkpoint.priority = priority
        bisect.insort(self._checkpoints, (priority, checkpoint.serial, checkpoint))

    def _unlist(self, checkpoint: _Checkpoint) -> None:
        del self._checkpoints[bisect.bisect_left(self._checkpoints, (checkpoint.priority, checkpoint.serial))]

    def _extend(self, parent: _Node, chunk: Chunk, page: int) -> _Node:
        """The child for these tokens, which are in `page`. One that had only the first of them gets the rest."""
        node: _Node | None
        if checkpoint := parent.below.get(chunk):
            node = checkpoint.node
        else:
            index = bisect.bisect_left(parent.children, chunk, key=_TOKENS)
            neighbours = parent.children[max(index - 1, 0) : index + 1]
            node = next((near for near in neighbours if near.tokens[: len(chunk)] == chunk[: len(near.tokens)]), None)
            if not node:
                parent.children.insert(index, node := _Node(chunk, parent))
        if len(chunk) > len(node.tokens) or (chunk == node.tokens and node.page is None):
            node.tokens = chunk
            self._move(node, page, None)
        return node

    def _take(self) -> int:
        while not self.pages.free:
            node = next(iter(self._pooled))
            assert node.page is not None and self.pages.spare
            if self.pages.holders[node.page]:
                self._pooled.move_to_end(node)
            else:
                self._move_to_host(node)
        return self.pages.hold(self.pages.free.pop())

    def _move_to_host(self, node: _Node) -> None:
        assert node.page is not None
        try:
            self._move(node, None, self._backend().pages.save(node.page))
        except OutOfMemoryError:
            self._drop(node)

    def _move(self, node: _Node, page: int | None, stored: Bytes | None) -> None:
        """Say where a node's bytes are now."""
        if node.page != page:
            if node.page is not None:
                self.pages.forget(node.page)
                del self._pooled[node]
            if page is not None:
                self.pages.kept.add(page)
                self._pooled[node] = None
        self.bytes += (0 if stored is None else stored.nbytes) - (0 if node.stored is None else node.stored.nbytes)
        node.page, node.stored = page, stored

    def _touch(self, path: Sequence[_Node]) -> None:
        for node in reversed(path):  # so that a sequence leaves the pool from its end
            if node.page is not None:
                self._pooled.move_to_end(node)

    def _trim(self) -> None:
        while self.bytes > self._budget:
            priority, _, lowest = self._checkpoints[0]
            self._clock = max(priority, self._clock)
            self._evict(lowest)

    def _drop(self, top: _Node) -> None:
        """Evict every checkpoint that needs a node, and so the node."""
        nodes = [top]
        for node in nodes:
            nodes += node.children
        for checkpoint in [checkpoint for node in nodes for checkpoint in node.checkpoints.values()]:
            self._evict(checkpoint)

    def _evict(self, checkpoint: _Checkpoint) -> None:
        node = checkpoint.node
        assert node.parent
        self.bytes -= checkpoint.state.nbytes
        self._unlist(checkpoint)
        del node.checkpoints[checkpoint.position], node.parent.below[_last_page_tokens(checkpoint)]
        self._prune(node)

    def _prune(self, node: _Node) -> None:
        """Remove a node and its ancestors, as far as they lead to no checkpoint."""
        while not (node.children or node.checkpoints):
            if not node.parent:
                del self._roots[node.salt]
                return
            self._move(node, None, None)
            del node.parent.children[bisect.bisect_left(node.parent.children, node.tokens, key=_TOKENS)]
            node = node.parent


def common_length(left: Sequence[int], right: Sequence[int]) -> int:
    """How many tokens two lists, or two tuples, start with in common."""
    length = min(len(left), len(right))
    for start in range(0, length, PAGE_TOKENS):
        stop = min(start + PAGE_TOKENS, length)
        if left[start:stop] != right[start:stop]:
            return next(index for index in range(start, stop) if left[index] != right[index])
    return length


def _chunks(tokens: Sequence[int]) -> Iterator[Chunk]:
    return (tuple(tokens[start : start + PAGE_TOKENS]) for start in range(0, len(tokens), PAGE_TOKENS))


def _last_page_tokens(checkpoint: _Checkpoint) -> Chunk:
    """The tokens of a checkpoint's last page, up to its position."""
    return checkpoint.node.tokens[: (checkpoint.position - 1) % PAGE_TOKENS + 1]
