"""Which tokens of which jobs make the next step. No choice here can reach a logit."""

import sys
from dataclasses import dataclass, field

from strata.engine.roster import Roster
from strata.engine.sequence import Job
from strata.numerics import PAGE_TOKENS
from strata.ops import LOGIT_ROWS

_SHARED_ROWS = 1024  # the most of one prompt, in a step that answers wait for
_LONG_ROWS = 256  # a step that reads so many tokens of prompts is long
_QUICK_STEPS = 8  # after a long step, so many are kept for answers and tiny prompts
_TINY_ROWS = PAGE_TOKENS  # the most that a tiny prompt has left to read


@dataclass(slots=True)
class _Step:
    """The rows that are booked so far, and those that are left."""

    free_rows: int
    free_logit_rows: int = LOGIT_ROWS
    most_rows: int = sys.maxsize  # for one job
    rows: dict[Job, int] = field(default_factory=dict)

    def room(self, job: Job) -> int:
        room = min(self.free_rows, self.most_rows - self.rows.get(job, 0))
        return min(room, self.free_logit_rows) if job.request.logits else room

    def book(self, job: Job, rows: int) -> None:
        self.rows[job] = self.rows.get(job, 0) + rows
        self.free_rows -= rows
        if job.request.logits:
            self.free_logit_rows -= rows


class Scheduler:
    """Shares out a step's rows: first to answers, then to prompts, and then to drafts.

    Half of the prompts' rows go to the first in line, so that it cannot starve, and the rest to the shortest first.
    A job starts to run only once there are rows for it, so prompts that queue behind a long one hold no slots.
    """

    def __init__(self, roster: Roster, step_rows: int, *, whole_windows: bool) -> None:
        self.step_rows = step_rows
        self._roster = roster
        self._whole_windows = whole_windows
        self._quick_steps = 0  # that are still to come
        self._newest_id = -1  # of the jobs that had come by the last long step

    def next_step(self) -> list[tuple[Job, int]]:
        """Jobs with the rows that each may use, drafts included. Answers come first."""
        if begun := [(job, 1) for job in self._roster.running if job.begun]:
            self._quick_steps = max(self._quick_steps - 1, 0)
            return begun
        step = _Step(self.step_rows)
        with self._roster.guarded():
            for job in [*self._roster.running]:
                if job.answering:  # one that was preempted meanwhile is not
                    self._book(step, job, step.room(job))
            if step.rows:
                step.most_rows = _SHARED_ROWS
            if not (self._quick_steps and self._book_quick_step(step)):
                self._book_prompts(step, longest=sys.maxsize)

        booked = [(job, rows) for job, rows in step.rows.items() if job in self._roster.running]
        answers = [(job, rows) for job, rows in booked if job.answering]
        prompts = [(job, min(rows, job.chunk)) for job, rows in booked if not job.answering]  # a stop may be new
        if sum(rows for _, rows in prompts) >= _LONG_ROWS:
            self._quick_steps = _QUICK_STEPS
            self._newest_id = self._roster.newest_id
        else:
            self._quick_steps = max(self._quick_steps - 1, 0)
        if answers and not self._whole_windows:
            spare = step.free_rows
            if any(job.request.logits for job, _ in answers):
                spare = min(spare, step.free_logit_rows)
            answers = [(job, 1 + min(job.window, spare // len(answers))) for job, _ in answers]
        return answers + prompts

    def _book_quick_step(self, step: _Step) -> bool:
        """Keep the step short, if anyone waits for it: an answer, or a tiny prompt that has come during a long one."""
        if not (step.rows or self._tiny_prompt_has_come()):
            return False
        held_back = max(step.free_rows - (_LONG_ROWS - 1), 0)
        step.free_rows -= held_back
        self._book_prompts(step, longest=_TINY_ROWS)
        step.free_rows += held_back
        return bool(step.rows)

    def _tiny_prompt_has_come(self) -> bool:
        """Since the last long step, and while a job of that step is still being read."""
        roster = self._roster
        if roster.newest_id == self._newest_id or all(job.id > self._newest_id for job in roster.running):
            return False
        return any(job.id > self._newest_id and roster.unread(job) <= _TINY_ROWS for job in roster.readers())

    def _book_prompts(self, step: _Step, longest: int) -> None:
        """Book those that have at most `longest` tokens left to read."""
        if not step.free_rows:
            return
        roster, readers = self._roster, self._roster.readers()
        if first := self._first_in_line(step, readers, longest):
            self._book(step, first, -(-step.room(first) // 2))
        for job in sorted(readers, key=roster.unread):
            if not step.free_rows or roster.unread(job) > longest:
                break
            if job in roster.running or (roster.may_pass(job) and self._start(step, job, longest)):
                self._book(step, job, step.room(job))

    def _first_in_line(self, step: _Step, readers: list[Job], longest: int) -> Job | None:
        """The first that runs or can start. Once one cannot start, those behind it may only pass it as short ones."""
        blocked = False
        for job in readers:
            if job in self._roster.running:
                if self._roster.unread(job) <= longest:
                    return job
            elif not (blocked or self._roster.follows(job)):
                if self._start(step, job, longest):
                    return job
                blocked = not self._roster.follows(job)
        return None

    def _start(self, step: _Step, job: Job, longest: int) -> bool:
        step.rows.pop(job, None)  # it may have been booked, and then preempted
        return step.room(job) > 0 and self._roster.admit(job, longest)

    def _book(self, step: _Step, job: Job, room: int) -> None:
        """Give a running job up to `room` more rows, and the pages for them."""
        if job.answering:
            # Never shorten a fixed window to fit: under rejection sampling, the text would then depend on other jobs.
            rows = 1 + job.window if self._whole_windows else 1
            if job in step.rows or rows > step.room(job):
                return
            if self._roster.cover(job, job.length + job.window):
                step.book(job, rows)
            return
        booked = step.rows.get(job, 0)
        rows = min(room, job.chunk - booked)
        if rows > 0 and self._roster.cover(job, job.cached + booked + rows):
            step.book(job, rows)
