"""Stages in processes of their own, as one back end in which several steps are in flight.

Every stage does its calls in the order in which they were submitted: steps, and the copies of pages and states. So the
result is that of doing them one after another, and a page or a slot may be handed on while a step still uses it.
"""

import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from strata.cpu.speculation import token_ids
from strata.engine.hosts import Host, Reply
from strata.engine.processes import StageProcesses
from strata.engine.stage import ExpertStats, StageServer, StageSpec
from strata.errors import OutOfMemoryError, StageLostError, StrataError, ram_errors
from strata.formats.progress import Progress
from strata.memory.partition import Stage
from strata.ops import Drafted, Forward, Outcome, Pending, Residual, Sampled, Span
from strata.ops.state import Scope

Bytes = NDArray[np.uint8]


@dataclass(slots=True, eq=False)
class Flight:
    """A step on its way through the stages."""

    spans: list[Span]
    loads: list[Reply[None]]  # of the pages and states that were restored just before it
    states: dict[int, list[Reply[Bytes]]]  # by slot: each stage's piece of the state after this step
    residual: Reply[Residual] | None = None
    outcomes: Reply[list[Outcome]] | None = None  # set once the last stage has been given the step


class JoinedStore:
    """An entry is those of the stages' stores, end to end."""

    def __init__(self, pipeline: "Pipeline", scope: Scope, stages: Sequence[Stage]) -> None:
        self._pipeline: Pipeline = weakref.proxy(pipeline)  # so that a dropped pipeline ends its processes at once
        self._scope = scope
        sizes = (stage.network.inventory.entry_bytes(scope, stage.plan.capacity) for stage in stages)
        *self._cuts, self.entry_bytes = accumulate(sizes)

    def save(self, index: int) -> Bytes:
        if not self.entry_bytes:
            self._pipeline.flush()
            return np.empty(0, np.uint8)
        return self._pipeline.save(self._scope, index)

    def load(self, index: int, data: Bytes) -> None:
        if self.entry_bytes:
            self._pipeline.load(self._scope, index, np.split(data, self._cuts))


class Pipeline:
    overlap_rows = 0  # tokens are sampled on the last device and embedded on the first, so they must pass the host

    def __init__(self, stages: Sequence[Stage], specs: Sequence[StageSpec], progress: Progress) -> None:
        self.flights: deque[Flight] = deque()  # the oldest first
        self.depth = len(stages) + 1  # with so many in flight, each stage has its next step waiting
        self.pages, self.states = JoinedStore(self, "page", stages), JoinedStore(self, "sequence", stages)
        self.processes = StageProcesses(stages, specs, progress)
        self._drafts = stages[-1].network.drafter is not None
        self._loads: list[Reply[None]] = []  # since the last step
        self._stats = [host.submit(StageServer.expert_stats).result() for host in self.processes.hosts()]
        self._next_stats: list[Reply[ExpertStats]] = []

    def start(self, spans: Sequence[Span], saved_slots: Sequence[int] = ()) -> None:
        """Queue a step. The outcomes of the spans in `saved_slots` will hold their states after it."""
        flight = Flight([*spans], self._loads, {slot: [] for slot in saved_slots})
        for host in self.processes.hosts()[:-1]:
            flight.residual = host.submit(StageServer.carry, spans, flight.residual)
            self._save_states(flight, host)
        self.flights.append(flight)
        self._loads = []
        self._feed_last_stage()

    def land(self) -> list[Outcome]:
        """Wait for the oldest step. After an error no step is in flight, and all pages and states are undefined.

        StageLostError means that the step itself may be sound, and can be tried again.
        """
        flight = self.flights[0]
        self._feed_last_stage()
        with self._recovering():
            outcomes = self._outcomes(flight)
            for index, span in enumerate(flight.spans):
                if span.slot in flight.states:
                    with suppress(OutOfMemoryError):  # that costs only a checkpoint
                        outcomes[index] = replace(outcomes[index], state=_joined(flight.states[span.slot]))
        self.flights.popleft()
        return outcomes

    def flush(self) -> None:
        """Give the last stage every step in flight, so that whatever is submitted next comes after them."""
        self._feed_last_stage(leave_room_for_drafts=False)

    def save(self, scope: Scope, index: int) -> Bytes:
        """Waits for all that is in flight, since no copy may be kept of what a failed step has left behind.

        Such a failure is raised when its step lands. Here it is only a copy that cannot be had.
        """
        self.flush()
        try:
            if not self.processes.all_running:
                raise StageLostError("A stage is not running.")
            pieces = [host.submit(StageServer.save, scope, index) for host in self.processes.hosts()]
            for flight in self.flights:
                self._outcomes(flight)
            for load in self._loads:
                load.result()
            return _joined(pieces)
        except StrataError as error:
            raise OutOfMemoryError(str(error)) from error

    def load(self, scope: Scope, index: int, pieces: Sequence[Bytes]) -> None:
        """Does not wait. A failure is raised when the next step lands."""
        self.flush()
        for host, piece in zip(self.processes.hosts(), pieces, strict=True):
            self._loads.append(host.submit(StageServer.load, scope, index, piece))

    def launch(self, spans: Sequence[Span], source: Sampled | Drafted | None = None) -> Forward:
        """With `sample`, for a caller that runs one step at a time. The rows stay in the last stage."""
        assert not (source or self.flights)
        return Forward(spans, None)

    def sample(self, forward: Forward, spans: Sequence[Span]) -> Sampled:
        self.start(spans)
        outcomes = cache(self.land)
        return Pending(outcomes, lambda: [token_ids(outcome.choices) for outcome in outcomes()])

    def draft(self, spans: Sequence[Span], length: int, after: Sampled | None = None) -> Drafted:
        """It goes ahead of the steps that wait for the last stage, which are those of other sequences."""
        assert not after
        with self._recovering():
            chains = self.processes.hosts()[-1].submit(StageServer.draft, spans, length).result()
        return Pending(lambda: chains, lambda: [[draft.token for draft in chain] for chain in chains])

    def encode(self, tiles: Bytes) -> NDArray[np.float32]:
        with self._recovering():
            return self.processes.hosts()[0].submit(StageServer.encode, tiles).result()

    def expert_uses(self) -> tuple[int, int]:
        stats = self._expert_stats()
        return sum(stage.hits for stage in stats), sum(stage.misses for stage in stats)

    def expert_map(self) -> NDArray[np.bool_]:
        maps = [stage.held for stage in self._expert_stats()]
        return np.concatenate([held for held in maps if held.size] or maps[:1])

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        self.processes.call_each(StageServer.stop_counting)
        yield
        self.processes.call_each(StageServer.resume_counting)

    def sleep(self) -> None:
        self.flights.clear()  # of requests that have ended
        self.processes.call_each(StageServer.sleep)

    def wake(self) -> None:
        """A stage that finds no memory keeps the others from holding theirs in vain."""
        try:
            self.processes.call_each(StageServer.wake)
        except OutOfMemoryError:
            self.sleep()
            raise

    def close(self) -> None:
        self.flights.clear()
        self.processes.close()

    def _feed_last_stage(self, *, leave_room_for_drafts: bool = True) -> None:
        """A step that samples is followed by a draft chain, for which the first stage waits.

        The chain would queue behind the later steps on the last stage. So these are held back until the step has
        landed and its chain has run.
        """
        for flight in self.flights:
            if not flight.outcomes:
                last = self.processes.hosts()[-1]
                flight.outcomes = last.submit(StageServer.finish, flight.spans, flight.residual)
                self._save_states(flight, last)
            if leave_room_for_drafts and self._drafts and any(span.sampling for span in flight.spans):
                return

    def _save_states(self, flight: Flight, host: Host) -> None:
        if self.states.entry_bytes:
            for slot, pieces in flight.states.items():
                pieces.append(host.submit(StageServer.save, "sequence", slot))

    def _outcomes(self, flight: Flight) -> list[Outcome]:
        """An earlier stage's error comes in place of its residual rows, so the last stage's reply tells of all."""
        for load in flight.loads:
            try:
                load.result()
            except OutOfMemoryError as error:
                raise StageLostError(str(error)) from error
        assert flight.outcomes
        return flight.outcomes.result()

    @contextmanager
    def _recovering(self) -> Iterator[None]:
        """After an error, drop the steps in flight, and the stages that no longer answer."""
        try:
            yield
        except Exception as error:
            self.flights.clear()
            self._loads, self._next_stats = [], []
            if isinstance(error, StageLostError) and (lost := self.processes.call_each(StageServer.ping)):
                raise lost[0] from error
            raise

    def _expert_stats(self) -> list[ExpertStats]:
        """While steps are in flight, the last reading that has come back. Waiting for one would empty the stages."""
        if self.processes.all_running:
            if not (self.flights and self._next_stats):
                self._next_stats = [host.submit(StageServer.expert_stats) for host in self.processes.hosts()]
            if not self.flights or all(reply.wait(0) for reply in self._next_stats):
                replies, self._next_stats = self._next_stats, []
                with suppress(StageLostError):  # the next step starts it again
                    self._stats = [reply.result() for reply in replies]
        return self._stats


@ram_errors()
def _joined(pieces: Sequence[Reply[Bytes]]) -> Bytes:
    return np.concatenate([np.empty(0, np.uint8), *(piece.result() for piece in pieces)])
