"""Which sequences run and which wait: their slots, their pages, and their use of the prefix cache."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

from strata.cache.disk import DiskCache, Stored
from strata.cache.prefix import Bytes, Match, PrefixCache, common_length
from strata.engine.fair_queue import FairQueue
from strata.engine.sequence import Sequence
from strata.memory.plan import Plan
from strata.numerics import PAGE_TOKENS
from strata.ops import Backend

_FEW_TOKENS = 16  # recomputing so many is cheaper than a checkpoint of recurrent state, or than waiting for one
_BORROWER_TOKENS = 256  # a prompt up to this long may use pages that a longer one has yet to fill


@dataclass(frozen=True, slots=True)
class _Estimate:
    """What a waiting sequence needed when it was last looked up. It waits for a `leader` to prefill up to `fork`."""

    uncomputed: int
    pages: int
    leader: Sequence | None = None
    fork: int = 0


class Allocator:
    """A sequence gets its pages if those ahead of it in the queue leave enough, and preempts those behind it for them.

    So a later one may overtake a sequence that waits for pages, and cannot delay it. Pages are allocated as they fill.
    """

    def __init__(self, plan: Plan, backend: Callable[[], Backend]) -> None:
        self.running: dict[Sequence, None] = {}
        self.waiting: dict[Sequence, _Estimate | None] = {}
        self.newest_id = -1
        self.disk: DiskCache | None = None  # the engine opens it when it loads
        self._plan = plan
        self._backend = backend
        self._slots = plan.capacity.sequences
        self._queue = FairQueue(self._slots)
        budget = (plan.prompt_cache or 0) - plan.encoded_images
        self._new_cache = partial(PrefixCache, plan.capacity.pages, budget, plan.state > 0, backend)
        self.cache = self._new_cache()

    def add(self, seq: Sequence) -> None:
        self.newest_id = seq.id
        self._queue.add(seq)
        self.waiting[seq] = None

    def remove(self, seq: Sequence, *, keep_state: bool = True) -> None:
        """For a sequence that has ended."""
        if seq.request.pooling and self._plan.state:  # nothing will continue it, and checkpoints are large
            keep_state = False
        try:
            if seq in self.running:
                self.preempt(seq, keep_state=keep_state)
        finally:
            del self.waiting[seq]
            self._queue.remove(seq)

    def preempt(self, seq: Sequence, *, keep_state: bool = True) -> None:
        """Take a sequence's slot and pages, but not its place in the queue. The prefix cache may keep its state."""
        with self.guarded():
            if seq.in_flight:  # its state is about to include its last token, which was no draft
                seq.checkpointed = min(seq.checkpointed, seq.confirmed)  # a claimed checkpoint will not come
                seq.confirmed, seq.replay = seq.scheduled, 0
            if keep_state and seq.confirmed > seq.checkpointed + (_FEW_TOKENS if self._plan.state else 0):
                self._checkpoint(seq)
            for page in seq.pages.tolist():
                self.cache.pages.release(page)
            self._release(seq)

    def reset(self) -> None:
        """Forget every page and checkpoint. Running sequences are recomputed."""
        for seq in [*self.running, *self.waiting]:
            self._release(seq)
        self.cache = self._new_cache()

    def discard_cached(self, seq: Sequence) -> None:
        """Empty the prefix cache, and remove from the disk what a sequence may have read or written there."""
        self.cache.clear()
        if self.disk:
            self.disk.remove(seq.request.cache_salt, seq.cache_keys)

    @property
    def writing(self) -> bool:
        """Whether checkpoints wait to be written to disk."""
        return self.disk is not None and self.disk.busy

    def write_some(self) -> None:
        """Between two steps, while `writing`."""
        assert self.disk
        self.disk.advance(self.cache, idle=not (self.running or self.waiting))

    def flush(self) -> None:
        """Write all the checkpoints that wait."""
        while self.disk and self.disk.busy:
            self.disk.advance(self.cache, idle=True)

    def vacate(self) -> None:
        """With no sequence left: move all that the prefix cache keeps out of the pool, which is about to be freed."""
        with self.guarded():
            self.flush()
            self.cache.vacate()

    def shut_down(self) -> None:
        """Write those too at which the running sequences stand. None waits afterwards, whatever fails."""
        if self.disk:
            try:
                for seq in [*self.running]:
                    self.preempt(seq)
                self.flush()
            finally:
                self.disk.drop_pending()

    def prefilling(self) -> list[Sequence]:
        """The sequences with tokens to prefill, in the queue's order. Waiting ones count if a slot is available."""
        if self.slot_available():
            return [seq for seq in self._queue.ranks if not seq.decoding]
        return sorted((seq for seq in self.running if not seq.decoding), key=self._queue.ranks.__getitem__)

    def slot_available(self) -> bool:
        """Whether any waiting sequence could have a slot."""
        if not self.waiting or len(self.running) < self._slots:
            return bool(self.waiting)
        held = Counter(seq.group for seq in self.running)
        most = max(held.values())
        return most > 1 and any(held[group] < min(len(seqs), most - 1) for group, seqs in self._queue.groups.items())

    def uncomputed(self, seq: Sequence) -> int:
        """How many tokens a sequence has left to prefill. For one that waits, this is an estimate."""
        return seq.length - seq.scheduled if seq in self.running else self._estimate(seq).uncomputed

    def follows(self, seq: Sequence) -> bool:
        """Whether a sequence waits for another to prefill the prefix that they share."""
        return self._estimate(seq).leader is not None

    def may_overtake(self, seq: Sequence) -> bool:
        """Whether a waiting sequence seems to fit in the pages that no other needs. Quicker than `admit`."""
        estimate = self._estimate(seq)
        if estimate.leader or estimate.pages > self.cache.pages.spare:
            return False
        return estimate.pages + _promised([*self.running], estimate.uncomputed) <= self.cache.pages.spare

    def admit(self, seq: Sequence, longest: int) -> bool:
        """Start a waiting sequence if it can have a slot and its pages, and has at most `longest` tokens to prefill."""
        while True:
            full = len(self.running) == self._slots
            if full and not self._slot_donor(seq):
                return False
            match, estimate = self._look_up(seq)
            if estimate.leader or estimate.uncomputed > longest or not self._fits(seq, match):
                return False
            stored = self._on_disk(seq, match)
            if full and (donor := self._slot_donor(seq)):
                self.preempt(donor)
            elif self.cache.cost(match, _pages_for(max(match.length, stored.length))) > self.cache.pages.spare:
                self.preempt(self._last_in_queue())
            else:
                break

        slot = min({*range(self._slots)} - {other.slot for other in self.running})
        seq.start_clock()
        pages, replay = self.cache.resume(match, slot)
        reused, state = match.length, None
        if self.disk and stored.length:
            pages += [self.cache.take() for _ in range(_pages_for(stored.length) - len(pages))]
            if restored := self.disk.load(stored, self._backend(), pages, slot):
                reused, replay, state = restored
        seq.allocate(slot, pages, reused, replay)
        self.running[seq] = None
        del self.waiting[seq]
        if reused > match.length:  # so that other requests find it in RAM
            self._checkpoint(seq, state)
        if self._caches(seq):
            seq.checkpoints_at = seq.checkpoint_positions(match.seen) if self._plan.state else [seq.length]
        return True

    def cover(self, seq: Sequence, tokens: int) -> bool:
        """Give a running sequence the pages for so many tokens. False if it had to be preempted instead."""
        missing = _pages_for(tokens) - len(seq.pages)
        while missing > self.cache.pages.spare:
            self.preempt(last := self._last_in_queue())
            if last is seq:
                return False
        if missing > 0:
            seq.pages = np.append(seq.pages, [self.cache.take() for _ in range(missing)]).astype(np.int32)
        return True

    def reserve_next_step(self, tokens: dict[Sequence, int]) -> bool:
        """Whether the next step can be these same sequences, each decoding the token that is now being sampled.

        If so, each gets the pages for its length in `tokens`, which includes any drafts.
        """
        if len(tokens) < len(self.running) or self.slot_available():
            return False
        return all(seq.has_next_step and not self._checkpoint_due(seq) for seq in tokens) and self.reserve(tokens)

    def reserve(self, tokens: dict[Sequence, int]) -> bool:
        """`cover` for work that is launched early: all of these running sequences get their pages, or none does.

        Only spare pages are used, so no sequence is preempted. None gets a page that its answer could never reach.
        """
        short = {seq: count for seq, count in tokens.items() if _pages_for(count) > len(seq.pages)}
        missing = sum(_pages_for(count) - len(seq.pages) for seq, count in short.items())
        if missing > self.cache.pages.spare or any(count > seq.max_length for seq, count in short.items()):
            return False
        for seq, count in short.items():
            with self.guarded():
                self.cover(seq, count)
        return True

    def evict_ahead(self, seq: Sequence, tokens: int) -> None:
        """Before `cover`. If that would move a page of the prefix cache to RAM, move all that will soon have to go.

        A pipeline runs empty for such a copy, and would otherwise do so for every chunk of a prompt.
        """
        pages = self.cache.pages
        if _pages_for(tokens) - len(seq.pages) > len(pages.free):
            wanted = sum(max(other.pages_needed - len(other.pages), 1) for other in self.running)
            for page in [self.cache.take() for _ in range(min(wanted, pages.spare))]:
                pages.release(page)

    def claim_checkpoint(self, seq: Sequence) -> bool:
        """Whether a pipeline is to save the state after the chunk just scheduled, before the next one changes it."""
        if claimed := seq.scheduled < seq.length and self._caches(seq) and self._checkpoint_due(seq):
            seq.checkpointed = seq.scheduled
        return claimed

    def stepped(self, seq: Sequence, state: Bytes | None = None) -> None:
        """After a running sequence's step: take a checkpoint where one was planned, or where the last is far behind.

        `state` is that of a claimed checkpoint.
        """
        if state is not None or (not seq.in_flight and self._checkpoint_due(seq)):
            with self.guarded():
                self._checkpoint(seq, state)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """A copy that fails or is interrupted leaves the cache's records inconsistent, so start afresh."""
        try:
            yield
        except BaseException:
            self.reset()
            raise

    def _release(self, seq: Sequence) -> None:
        self.running.pop(seq, None)
        self.waiting[seq] = None
        seq.release()

    def _last_in_queue(self) -> Sequence:
        return max(self.running, key=self._queue.ranks.__getitem__)

    def _slot_donor(self, seq: Sequence) -> Sequence | None:
        """Groups share the slots evenly: one that holds two more than this sequence's gives up its last."""
        held = Counter(other.group for other in self.running)
        donor = max(self.running, key=lambda other: (held[other.group], self._queue.ranks[other]))
        return donor if held[donor.group] > held[seq.group] + 1 else None

    def _fits(self, seq: Sequence, match: Match) -> bool:
        """Whether the sequences ahead of this one leave it enough pages."""
        ranks = self._queue.ranks
        ahead = [other for other in self.running if ranks[other] < ranks[seq]]
        held = {page for other in ahead for page in other.pages.tolist()}
        needed = seq.pages_needed - sum(node.page in held for node in match.shared)
        return len(held) + _promised(ahead, seq.length - match.length) + needed <= self._plan.capacity.pages

    def _estimate(self, seq: Sequence) -> _Estimate:
        """As last looked up, unless its leader has since arrived or left."""
        estimate = self.waiting[seq]
        if estimate and (not estimate.leader or estimate.leader.will_checkpoint_at(estimate.fork)):
            return estimate
        return self._look_up(seq)[1]

    def _look_up(self, seq: Sequence) -> tuple[Match, _Estimate]:
        match, leader, fork = Match(), None, 0
        if self._caches(seq):
            match = self.cache.find(seq.request.cache_salt, seq.cache_keys[: seq.reusable])
            leader, fork = self._leader(seq, match)
        estimate = _Estimate(seq.length - match.length, self.cache.cost(match, seq.pages_needed), leader, fork)
        self.waiting[seq] = estimate
        return match, estimate

    def _on_disk(self, seq: Sequence, match: Match) -> Stored:
        if not (self.disk and self._caches(seq)):
            return Stored()
        return self.disk.find(seq.request.cache_salt, seq.cache_keys[: seq.reusable], match.length)

    def _leader(self, seq: Sequence, match: Match) -> tuple[Sequence | None, int]:
        """A running sequence that is about to prefill most of what this one would, and where it will checkpoint."""
        for other in self.running:
            if other.decoding or other.request.cache_salt != seq.request.cache_salt or not self._caches(other):
                continue
            shared = min(common_length(seq.cache_keys, other.cache_keys), seq.reusable)
            if shared - match.length <= max(_FEW_TOKENS, seq.length - shared):
                continue
            reach = shared if self._plan.state else shared + PAGE_TOKENS  # only recurrent state cannot be cut back
            fork = max((at for at in other.checkpoints_at if shared - PAGE_TOKENS < at <= reach), default=shared)
            if fork > other.confirmed:
                if fork not in other.checkpoints_at:
                    other.checkpoints_at.append(fork)
                return other, fork
        return None, 0

    def _checkpoint_due(self, seq: Sequence) -> bool:
        gap = max(self._plan.capacity.step_rows, PAGE_TOKENS)
        return seq.scheduled in seq.checkpoints_at or seq.scheduled >= seq.checkpointed + gap

    def _caches(self, seq: Sequence) -> bool:
        budget = self._plan.prompt_cache
        return budget is not None and budget >= self._plan.state and seq.request.cache_prompt

    def _checkpoint(self, seq: Sequence, state: Bytes | None = None) -> None:
        if self._caches(seq):
            keys = seq.cache_keys[: seq.confirmed]
            self.cache.keep(seq.request.cache_salt, keys, seq.pages.tolist(), seq.slot, seq.replay, state)
            if self.disk and not seq.request.pooling:
                self.disk.add(seq.request.cache_salt, keys)
        seq.checkpointed = max(seq.checkpointed, seq.confirmed)


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def _promised(seqs: list[Sequence], uncomputed: int) -> int:
    """The pages that `seqs` have yet to fill, which a new sequence must leave free unless its prefill is short."""
    return sum(max(seq.pages_needed - len(seq.pages), 0) for seq in seqs) if uncomputed > _BORROWER_TOKENS else 0
