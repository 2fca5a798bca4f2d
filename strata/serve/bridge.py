"""Between the event loop and the thread that runs the engine.

The two share Python's lock, and whatever the loop does while the engine prepares a step is time that the GPU idles.
So the engine only appends to a queue, and while tokens come quickly the loop collects them on a timer.
"""

import asyncio
import contextlib
import queue
import traceback
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from strata.engine.engine import Engine
from strata.engine.requests import Update
from strata.errors import FatalError, StrataError
from strata.serve.answer import Answer
from strata.serve.config import ServerConfig
from strata.serve.errors import Fault
from strata.serve.metrics import Gauges, Totals, summary
from strata.serve.scores import Scorer

COLLECT_SECONDS = 0.05
_GAUGE_SECONDS = 0.25  # the longest wait for a step to end, before the last reading has to do
_FAILURES = 3  # steps in a row, after which the engine is given up

News = tuple[Answer, Update] | Fault | None  # None only wakes the reader; the first says that the engine has accepted


class Ticket:
    """The mailbox of one HTTP request, on the event loop."""

    def __init__(self) -> None:
        self._updates: defaultdict[Answer, list[Update]] = defaultdict(list)
        self._fault: Fault | None = None
        self._arrived = asyncio.Event()

    def put(self, news: News) -> None:
        if isinstance(news, Fault):
            self._fault = self._fault or news
        elif news and not self._fault:
            self._updates[news[0]].append(news[1])
        self._arrived.set()

    async def accepted(self) -> None:
        await self._arrived.wait()
        if self._fault and not self._updates:
            raise self._fault

    async def take(self) -> Mapping[Answer, list[Update]]:
        """Wait for news, and return the updates in it. A fault is raised once those before it are taken.

        An answer's updates are held back until its prompt is scored, which may be the work of another answer.
        """
        if not self._fault:
            await self._arrived.wait()
            self._arrived.clear()
        updates = {answer: self._updates.pop(answer) for answer in [*self._updates] if not answer.scores.pending}
        if self._fault and not updates:
            raise self._fault
        for answer in updates:
            await answer.scores.gather()
        return updates


class Bridge:
    """`run` is the engine's thread. The coroutines belong to `loop`, and the other methods to any thread."""

    def __init__(
        self, engine: Engine, loop: asyncio.AbstractEventLoop, config: ServerConfig, log: Callable[[str], None]
    ) -> None:
        self.loaded = False
        self.refusal: Fault | None = None  # once no request will be served any more
        self.totals = Totals()
        self._engine = engine
        self._loop = loop
        self._log = log
        self._capacity = self._room = engine.config.parallel + config.max_queue
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._owners: dict[int, tuple[Ticket, Answer]] = {}
        self._outbox: deque[tuple[Ticket, News]] = deque()
        self._collecting = False
        self._scorer = Scorer(engine.config.threads)
        self._gauges = Gauges.idle(engine)
        self._shows_experts = len(set(config.api_keys)) < 2  # which are cached depends on the tokens of every key
        self._tickets: set[Ticket] = set()

    @property
    def in_flight(self) -> bool:
        return bool(self._tickets) and not self.refusal

    @contextlib.asynccontextmanager
    async def running(self, answers: Sequence[Answer]) -> AsyncIterator[Ticket]:
        """Queue the answers' requests, all or none. Whatever is unfinished on leaving is cancelled."""
        if self.refusal:
            raise self.refusal
        if len(answers) > self._capacity:
            raise Fault(400, f"The request asks for {len(answers)} answers, and the queue holds {self._capacity}.")
        if len(answers) > self._room:
            raise Fault(429, "The queue is full. Try again shortly, or raise --max-queue.", code="queue_full")
        ticket = Ticket()
        self._room -= len(answers)
        self._tickets.add(ticket)
        self._commands.put(partial(self._submit, ticket, answers))
        try:
            await ticket.accepted()
            yield ticket
        finally:
            self._room += len(answers)
            self._tickets.remove(ticket)
            for answer in answers:
                answer.scores.wanted = False
            if not all(answer.finish for answer in answers):
                self._commands.put(partial(self._cancel, ticket))

    async def gauges(self) -> Gauges:
        if self.loaded:
            read = asyncio.Event()
            self._commands.put(partial(self._read_gauges, read))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(read.wait(), _GAUGE_SECONDS)
        return self._gauges

    def refuse_all(self, fault: Fault) -> None:
        """End every request, present and future, with `fault`, even in the middle of a step. The first fault stays."""
        self.refusal = self.refusal or fault

        def refuse() -> None:
            self._deliver()
            for ticket in self._tickets:
                ticket.put(fault)

        self._call(refuse)

    def stop(self) -> None:
        """Make `run` return after its present step."""
        self._commands.put(None)

    def load(self) -> None:
        self._engine.load()
        self.loaded = True

    def run(self) -> None:
        """Step the engine while it has work. Raises FatalError if it cannot go on, or fails again and again."""
        failures = 0
        while True:
            try:
                while not self._engine.busy or not self._commands.empty():
                    if (command := self._commands.get()) is None:
                        return
                    command()
                updates = self._engine.step()
                for update in updates:
                    self._pass_on(update)
                if any(update.choice for update in updates):
                    failures = 0
            except FatalError as error:
                self.refuse_all(Fault.of(error))
                raise
            except Exception as error:
                failures += 1
                self._log(traceback.format_exc())
                if failures == _FAILURES:
                    raise FatalError(
                        f"The engine failed {failures} times in a row, last with {type(error).__name__}: {error}. "
                        "Start the server again."
                    ) from error
                self._fail_all(Fault.of(error))

    def _submit(self, ticket: Ticket, answers: Sequence[Answer]) -> None:
        try:
            request_ids = self._engine.submit_group([answer.request for answer in answers])
        except Exception as error:
            if not isinstance(error, StrataError):
                self._log(traceback.format_exc())
            self._send(ticket, Fault.of(error), now=True)
        else:
            for request_id, answer in zip(request_ids, answers, strict=True):
                self._owners[request_id] = ticket, answer
                if answer.request.logits:
                    answer.scores.pending = True
            self._send(ticket, None, now=True)

    def _cancel(self, ticket: Ticket) -> None:
        for request_id in [key for key, (owner, _) in self._owners.items() if owner is ticket]:
            self._engine.cancel(request_id)

    def _fail_all(self, fault: Fault) -> None:
        owners, self._owners = self._owners, {}
        for ticket, _ in owners.values():
            self.totals.endings["error"] += 1
            self._send(ticket, fault, now=True)
        for request_id in owners:
            self._engine.cancel(request_id)

    def _pass_on(self, update: Update) -> None:
        if update.finish and isinstance(update.finish.error, FatalError):
            raise update.finish.error
        if not (owner := self._owners.get(update.request_id)):
            return
        ticket, answer = owner
        if update.logits is not None:
            self._scorer.add(answer.scores, update.logits)
            update = replace(update, logits=None)
        if answer.request.logits and (update.choice or update.finish) and not (update.finish and update.finish.error):
            answer.scores.pending = False
        if update.choice:
            self.totals.predicted += 1
        if finish := update.finish:
            del self._owners[update.request_id]
            self.totals.add(finish)
            self._call(partial(self._log, summary(finish)))
        if finish and finish.error:
            self._send(ticket, Fault.of(finish.error), now=True)
        else:
            self._send(ticket, (answer, update), now=finish is not None)

    def _read_gauges(self, read: asyncio.Event) -> None:
        self._gauges = Gauges.read(self._engine, with_map=self._shows_experts)
        self._call(read.set)

    def _send(self, ticket: Ticket, news: News, now: bool) -> None:
        self._outbox.append((ticket, news))
        if now:
            self._call(self._deliver)
        elif not self._collecting:
            self._collecting = True
            self._call(self._collect)

    def _collect(self) -> None:
        if self._outbox:
            self._loop.call_later(COLLECT_SECONDS, self._collect)
        else:
            self._collecting = False  # what is appended after this line wakes the loop, and the rest goes out below
        self._deliver()

    def _deliver(self) -> None:
        while self._outbox:
            ticket, news = self._outbox.popleft()
            ticket.put(news)

    def _call(self, function: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(function)
