"""Chooses the sequences and rows of the next step. No choice here can change a logit."""

import sys
from dataclasses import dataclass, field

from strata.engine.allocator import Allocator
from strata.engine.sequence import Sequence
from strata.numerics import PAGE_TOKENS
from strata.ops import LOGIT_ROWS

Step = dict[Sequence, int]  # each sequence with the rows that it may use, drafts included

_SHARED_ROWS = 1024  # the most of one prompt in a step that also decodes
_LONG_ROWS = 256  # a step that prefills so many tokens is long
_QUICK_STEPS = 8  # after a long step, so many are kept for decoding and tiny prompts
_TINY_ROWS = PAGE_TOKENS  # the most that a tiny prompt has left to prefill


@dataclass(slots=True)
class _Budget:
    """The rows that are booked so far, and those that are left."""

    free_rows: int
    free_logit_rows: int = LOGIT_ROWS
    most_rows: int = sys.maxsize  # for one sequence
    rows: dict[Sequence, int] = field(default_factory=dict)

    def room(self, seq: Sequence) -> int:
        room = min(self.free_rows, self.most_rows - self.rows.get(seq, 0))
        return min(room, self.free_logit_rows) if seq.request.logits else room

    def book(self, seq: Sequence, rows: int) -> None:
        self.rows[seq] = self.rows.get(seq, 0) + rows
        self.free_rows -= rows
        if seq.request.logits:
            self.free_logit_rows -= rows


class Scheduler:
    """Shares out a step's rows: first to decoding, then to prefill, and then to drafts.

    Half of the prefill rows go to the first in the queue, so that it cannot starve, and the rest to the shortest first.
    A sequence starts to run only once there are rows for it, so prompts that queue behind a long one hold no slots.

    With several `stages`, steps are chosen while others are in flight. A prompt's next chunk follows its last at once,
    and the decoding sequences go in up to so many `groups`, each in a step of its own.
    """

    def __init__(self, allocator: Allocator, step_rows: int, *, whole_windows: bool, stages: int, groups: int) -> None:
        self.step_rows = step_rows
        self._allocator = allocator
        self._whole_windows = whole_windows
        self._stages, self._groups = stages, groups
        self._groups_in_flight: list[Step] = []
        self._long_steps = 0
        self._quick_steps = 0  # that are still to come
        self._newest_id = -1  # of the sequences that had come by the last long step

    def next_step(self) -> Step:
        """Decoding sequences come first. If the runner has launched a step early, it is that one."""
        running, quick_steps = self._allocator.running, self._quick_steps
        self._quick_steps = max(quick_steps - 1, 0)
        if in_flight := {seq: 1 for seq in running if seq.in_flight and not seq.launched}:
            return in_flight
        budget = _Budget(self.step_rows)
        with self._allocator.guarded():
            for seq in self._next_group():
                if seq.decoding:  # one that was preempted meanwhile is not
                    self._book(budget, seq, budget.room(seq))
            if budget.rows or self._groups_in_flight:
                budget.most_rows = _SHARED_ROWS
            if not (quick_steps and self._book_quick_step(budget)):
                self._book_prefill(budget, longest=sys.maxsize)

        decode, prefill = {}, {}
        for seq, rows in budget.rows.items():
            if seq.decoding:
                decode[seq] = rows
            elif seq in running:
                prefill[seq] = min(rows, seq.max_chunk)  # a checkpoint may have been planned since
        if sum(prefill.values()) >= _LONG_ROWS:
            self._count_long_step()
        elif not (decode or prefill) and self._groups_in_flight:  # the runner only waits, so this is no step
            self._quick_steps = quick_steps
        if decode and not self._whole_windows:
            spare = budget.free_rows
            if any(seq.request.logits for seq in decode):
                spare = min(spare, budget.free_logit_rows)
            decode = {seq: 1 + min(seq.window, spare // len(decode)) for seq in decode}
        if decode and self._stages > 1:
            self._groups_in_flight.append(decode)
        return decode | prefill

    def _next_group(self) -> list[Sequence]:
        """The sequences that may decode in this step. Any that are left out go in one of the next few."""
        self._groups_in_flight = [
            group for group in self._groups_in_flight if any(seq.launched and seq.decoding for seq in group)
        ]
        if len(self._groups_in_flight) >= self._groups:
            return []
        decoding = [seq for seq in self._allocator.running if seq.decoding]
        return [seq for seq in decoding if not seq.launched][: -(-len(decoding) // self._groups)]

    def _count_long_step(self) -> None:
        """Long steps come in runs of one for each stage, so that they overlap. Then each group has its quick steps."""
        self._long_steps += 1
        self._quick_steps = 0 if self._long_steps % self._stages else _QUICK_STEPS * self._groups
        self._newest_id = self._allocator.newest_id

    def _book_quick_step(self, budget: _Budget) -> bool:
        """Keep the step short, if a decoding sequence waits for it, or a tiny prompt that came during a long one."""
        if not (budget.rows or self._groups_in_flight or self._tiny_prompt_has_come()):
            return False
        held_back = max(budget.free_rows - (_LONG_ROWS - 1), 0)
        budget.free_rows -= held_back
        self._book_prefill(budget, longest=_TINY_ROWS)
        budget.free_rows += held_back
        return bool(budget.rows or self._groups_in_flight)

    def _tiny_prompt_has_come(self) -> bool:
        """Since the last long step, and while a sequence of that step is still running."""
        allocator, newest = self._allocator, self._newest_id
        if allocator.newest_id == newest or all(seq.id > newest for seq in allocator.running):
            return False
        return any(seq.id > newest and allocator.uncomputed(seq) <= _TINY_ROWS for seq in allocator.prefilling())

    def _book_prefill(self, budget: _Budget, longest: int) -> None:
        """Book those that have at most `longest` tokens left to prefill."""
        if not budget.free_rows:
            return
        allocator = self._allocator
        prefilling = [seq for seq in allocator.prefilling() if not seq.launched or seq.max_chunk]
        if first := self._first_in_queue(budget, prefilling, longest):
            self._book(budget, first, -(-budget.room(first) // 2))
        slot_available = allocator.slot_available()
        for seq in sorted(prefilling, key=allocator.uncomputed):
            if not budget.free_rows or allocator.uncomputed(seq) > longest:
                break
            if seq in allocator.running or (
                slot_available and allocator.may_overtake(seq) and self._start(budget, seq, longest)
            ):
                self._book(budget, seq, budget.room(seq))
                slot_available = allocator.slot_available()

    def _first_in_queue(self, budget: _Budget, prefilling: list[Sequence], longest: int) -> Sequence | None:
        """The first that runs or can start. Once one cannot start, those behind it may only overtake if they fit."""
        blocked = False
        for seq in prefilling:
            if seq in self._allocator.running:
                if self._allocator.uncomputed(seq) <= longest:
                    return seq
            elif not (blocked or self._allocator.follows(seq)):
                if self._start(budget, seq, longest):
                    return seq
                blocked = not self._allocator.follows(seq)
        return None

    def _start(self, budget: _Budget, seq: Sequence, longest: int) -> bool:
        budget.rows.pop(seq, None)  # it may have been booked, and then preempted
        return budget.room(seq) > 0 and self._allocator.admit(seq, longest)

    def _book(self, budget: _Budget, seq: Sequence, room: int) -> None:
        """Give a running sequence up to `room` more rows, and the pages for them."""
        if seq.decoding:
            # Never shorten a fixed window to fit: under rejection sampling, the text would then depend on the load.
            rows = 1 + seq.window if self._whole_windows else 1
            if seq in budget.rows or rows > budget.room(seq):
                return
            if self._cover(seq, seq.length + seq.window):
                budget.book(seq, rows)
            return
        booked = budget.rows.get(seq, 0)
        rows = min(room, seq.max_chunk - booked)
        if rows > 0 and self._cover(seq, seq.scheduled + booked + rows):
            budget.book(seq, rows)

    def _cover(self, seq: Sequence, tokens: int) -> bool:
        if self._stages > 1:
            self._allocator.evict_ahead(seq, tokens)
        return self._allocator.cover(seq, tokens)
