"""The prefix cache: a tree of pages by their tokens, with checkpoints of a sequence's whole state hung on it.

A page's bytes are a function of the tokens up to its end, and so is a checkpoint's meaning. So whoever computed either,
in whatever steps, it serves every sequence that starts with those tokens.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from strata.engine.pages import Pages
from strata.errors import OutOfMemoryError
from strata.numerics import SEGMENT
from strata.ops import Backend

Bytes = NDArray[np.uint8]


@dataclass(slots=True, eq=False)
class _Node:
    """A page's tokens. Its bytes are in the pool (`page`) or in host memory (`stored`). No sibling is its prefix."""

    tokens: tuple[int, ...]
    parent: "_Node | None"
    salt: str = ""
    page: int | None = None
    stored: Bytes | None = None
    children: list["_Node"] = field(default_factory=list)
    checkpoints: dict[int, "_Checkpoint"] = field(default_factory=dict)  # by position


@dataclass(slots=True, eq=False)
class _Checkpoint:
    node: _Node
    position: int
    state: Bytes
    replay: int
    worth: int = 0


@dataclass(frozen=True, slots=True)
class Match:
    """The first `length` tokens need not be read. The cache has seen the first `seen`, but has no state for more."""

    length: int = 0
    seen: int = 0
    path: Sequence[_Node] = ()
    checkpoint: _Checkpoint | None = None

    @property
    def shared(self) -> Sequence[_Node]:
        """Whole pages are shared. One that the sequence will write to is copied."""
        return self.path[: self.length // SEGMENT]


class PrefixCache:
    """Keeps pages in the pool until it needs them, then in host memory. That and the checkpoints share `budget`.

    Beyond the budget, the checkpoint of least worth goes, with the pages that lead to no other. Its worth is the tokens
    that it saves, on top of a floor that rises with each loss. So a long conversation outlasts many short requests,
    but not for ever. What the system has no memory for is lost too, and fails no request.
    """

    def __init__(self, pages: int, budget: int, stateful: bool, backend: Callable[[], Backend]) -> None:
        self.pages = Pages(pages)
        self.bytes = 0
        self._budget = budget
        self._stateful = stateful
        self._backend = backend
        self._root = _Node((), None)
        self._pooled: OrderedDict[_Node, None] = OrderedDict()  # the least recently used first
        self._checkpoints: dict[_Checkpoint, None] = {}
        self._floor = 0

    def find(self, salt: str, tokens: Sequence[int]) -> Match:
        """The longest prefix of `tokens` that can be resumed. Without recurrent state, any that is here can."""
        path, length, seen, last, checkpoint = [self._root], 0, 0, self._root, None
        for start, chunk in _chunks(tokens):
            whole = None
            for child in (own for own in path[-1].children if own.salt == salt):
                common = start + _common(child.tokens, chunk)
                places = [own for own in child.checkpoints if own <= common] if self._stateful else [common]
                if max(places, default=0) > max(length, start):
                    length, last, checkpoint = max(places), child, child.checkpoints.get(max(places))
                seen, whole = max(seen, common), child if common == start + SEGMENT else whole
            if not whole:
                break
            path.append(whole)
        return Match(length, seen, [*path[1 : (length - 1) // SEGMENT + 1], last] if length else (), checkpoint)

    def cost(self, match: Match, pages: int) -> int:
        """How many spare pages a sequence of so many would take, if it resumed here."""
        return pages - sum(node.page is not None and self.pages.holders[node.page] > 0 for node in match.shared)

    def resume(self, match: Match, slot: int) -> tuple[list[int], int]:
        """Put the match's state in a slot. Returns its pages, now held, and how many drafts the state must replay."""
        if not match.length:
            return [], 0
        backend, last, copied = self._backend(), match.path[-1], None
        if match.length % SEGMENT:
            copied = last.stored if last.page is None else backend.pages.save(last.page)
        held = {node: self.pages.hold(node.page) for node in match.shared if node.page is not None}
        for node, stored in [(own, own.stored) for own in match.shared if own.stored is not None]:
            held[node] = self._take()
            backend.pages.load(held[node], stored)
            if node.stored is not None:  # or making room has cost the cache this node
                self._move(node, held[node], None)
        pages = [held[node] for node in match.shared]
        if copied is not None:
            pages.append(self._take())
            backend.pages.load(pages[-1], copied)
        if checkpoint := match.checkpoint:
            backend.states.load(slot, checkpoint.state)
            checkpoint.worth = self._floor + checkpoint.position
        self._touch(match.path)
        self._trim()
        return pages, checkpoint.replay if checkpoint else 0

    def take(self) -> int:
        """A page for a job, now held. There must be a spare one."""
        page = self._take()
        self._trim()
        return page

    def keep(self, salt: str, tokens: Sequence[int], pages: Sequence[int], slot: int, replay: int) -> None:
        """Add a sequence whose `tokens` have just been read into `pages` and `slot`."""
        path = [self._root]
        for (_, chunk), page in zip(_chunks(tokens), pages, strict=False):
            kin = (own for own in path[-1].children if own.tokens[: len(chunk)] == chunk[: len(own.tokens)])
            if not (node := next((own for own in kin if own.salt == salt), None)):
                path[-1].children.append(node := _Node((), path[-1], salt))
            if len(chunk) > len(node.tokens) or (chunk == node.tokens and node.page is None):
                node.tokens = chunk
                self._move(node, page, None)
            path.append(node)

        if not (checkpoint := path[-1].checkpoints.get(len(tokens))):
            try:
                checkpoint = _Checkpoint(path[-1], len(tokens), self._backend().states.save(slot), replay)
            except OutOfMemoryError:
                self._prune(path[-1])
                return
            path[-1].checkpoints[len(tokens)], self._checkpoints[checkpoint] = checkpoint, None
            self.bytes += checkpoint.state.nbytes
        checkpoint.worth = self._floor + len(tokens)
        # A client may send the last answer back changed, so the last two count in full. Others save only their gap.
        line = [node.checkpoints[own] for node in path for own in sorted(node.checkpoints) if own <= len(tokens)]
        for before, own in pairwise([None, *line[:-2]]):
            assert own
            own.worth = min(own.worth, self._floor + own.position - (before.position if before else 0))
        self._touch(path)
        self._trim()

    def clear(self) -> None:
        """Forget every sequence. Jobs keep the pages that they hold."""
        self._drop(self._root)

    def _take(self) -> int:
        if not self.pages.free:
            node = next(own for own in self._pooled if own.page is not None and not self.pages.holders[own.page])
            assert node.page is not None
            try:
                self._move(node, None, self._backend().pages.save(node.page))
            except OutOfMemoryError:
                self._drop(node)
        return self.pages.hold(self.pages.free.pop())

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
            lost = min(self._checkpoints, key=lambda own: own.worth)
            self._floor = max(lost.worth, self._floor)
            self._lose(lost)

    def _drop(self, top: _Node) -> None:
        """Lose every checkpoint that needs a node, and so the node."""
        nodes = [top]
        for node in nodes:
            nodes += node.children
        for checkpoint in [own for node in nodes for own in node.checkpoints.values()]:
            self._lose(checkpoint)

    def _lose(self, checkpoint: _Checkpoint) -> None:
        self.bytes -= checkpoint.state.nbytes
        del self._checkpoints[checkpoint], checkpoint.node.checkpoints[checkpoint.position]
        self._prune(checkpoint.node)

    def _prune(self, node: _Node) -> None:
        """Remove a node and its ancestors, as far as they lead to no checkpoint."""
        while node.parent and not (node.children or node.checkpoints):
            self._move(node, None, None)
            node.parent.children.remove(node)
            node = node.parent


def _chunks(tokens: Sequence[int]) -> Iterator[tuple[int, tuple[int, ...]]]:
    return ((start, tuple(tokens[start : start + SEGMENT])) for start in range(0, len(tokens), SEGMENT))


def _common(left: tuple[int, ...], right: tuple[int, ...]) -> int:
    if left == right:
        return len(left)
    return next((i for i, (a, b) in enumerate(zip(left, right, strict=False)) if a != b), min(len(left), len(right)))
