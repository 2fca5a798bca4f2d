"""The engine as the event loop sees it: requests go to the engine's thread, and updates come back.

The two threads share the GIL, so whatever the loop does while the engine prepares a step leaves the GPU idle. The
engine therefore only appends to a queue, and while tokens come quickly the loop collects them on a timer.
"""

import asyncio
import contextlib
import math
import queue
import time
import traceback
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from strata.cluster.engine import Cluster
from strata.cluster.messages import ScoredUpdate
from strata.cluster.nodes import Liveness
from strata.engine.engine import Engine
from strata.engine.requests import Update
from strata.errors import FatalError, StrataError
from strata.serve.answer import Answer
from strata.serve.config import ServerConfig
from strata.serve.errors import ApiError
from strata.serve.metrics import Gauges, Totals, summary
from strata.serve.prompt_logprobs import Scorer

COLLECT_SECONDS = 0.05
_GAUGE_SECONDS = 0.25  # how long to wait for a step to end, before reporting the previous reading
_MAX_FAILURES = 3  # failed steps in a row, after which the server ends

# None only wakes the reader. The first None tells it that the engine has accepted the request.
Output = tuple[Answer, Update] | ApiError | None


class OutputCollector:
    """Collects the engine's output for one HTTP request. It is used on the event loop only."""

    def __init__(self) -> None:
        self._updates: defaultdict[Answer, list[Update]] = defaultdict(list)
        self._error: ApiError | None = None
        self._arrived = asyncio.Event()

    def put(self, output: Output) -> None:
        if isinstance(output, ApiError):
            self._error = self._error or output
        elif output and not self._error:
            answer, update = output
            self._updates[answer].append(update)
        self._arrived.set()

    async def accepted(self) -> None:
        await self._arrived.wait()
        if self._error and not self._updates:
            raise self._error

    async def take(self) -> Mapping[Answer, list[Update]]:
        """Wait for output, and return its updates. An error is raised once the updates before it are taken.

        An answer's updates are held back until its prompt is scored, which another answer to that prompt may be doing.
        """
        if not self._error:
            await self._arrived.wait()
            self._arrived.clear()
        ready = [answer for answer in self._updates if not answer.prompt_logprobs.pending]
        updates = {answer: self._updates.pop(answer) for answer in ready}
        if self._error and not updates:
            raise self._error
        for answer in updates:
            await answer.prompt_logprobs.gather()
        return updates


class AsyncEngine:
    """`load` and `run` are for the engine's thread and the coroutines for `loop`. The rest is thread-safe."""

    def __init__(
        self, engine: Engine, loop: asyncio.AbstractEventLoop, config: ServerConfig, log: Callable[[str], None]
    ) -> None:
        self.loaded = False
        self.final_error: ApiError | None = None  # set once no more requests will be served
        self.totals = Totals()
        self.cluster = engine if isinstance(engine, Cluster) else None
        self._engine = engine
        self._loop = loop
        self._log = log
        self.capacity = self._room = engine.plan.capacity.sequences + config.max_queue
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._requests: dict[int, tuple[OutputCollector, Answer]] = {}
        self._outbox: deque[tuple[OutputCollector, Output]] = deque()
        self._collecting = False
        self._scorer = Scorer(engine.config.threads)
        self._gauges = Gauges(pages=engine.plan.capacity.pages, free_pages=engine.plan.capacity.pages)
        self._shows_experts = len(set(config.api_keys)) < 2  # the map would leak between API keys
        self._collectors: set[OutputCollector] = set()
        self._sleep_idle = config.sleep_idle
        self._last_busy = 0.0
        self._liveness = Liveness()

    @property
    def asleep(self) -> bool:
        return self._engine.asleep

    @property
    def seconds_to_sleep(self) -> float:
        """If no request comes. Infinite for a server that never sleeps."""
        return math.inf if self._sleep_idle is None else max(self._last_busy + self._sleep_idle - time.monotonic(), 0)

    @property
    def has_requests(self) -> bool:
        return bool(self._collectors) and not self.final_error

    @contextlib.asynccontextmanager
    async def generate(self, answers: Sequence[Answer]) -> AsyncIterator[OutputCollector]:
        """Queue the answers' requests, all or none. Whatever is unfinished on leaving is cancelled."""
        if self.final_error:
            raise self.final_error
        if len(answers) > self.capacity:
            raise ApiError(400, f"The request asks for {len(answers)} answers, and the queue holds {self.capacity}.")
        if len(answers) > self._room:
            raise ApiError(429, "The queue is full. Try again shortly, or raise --max-queue.", code="queue_full")
        collector = OutputCollector()
        self._room -= len(answers)
        self._collectors.add(collector)
        self._commands.put(partial(self._submit, collector, answers))
        try:
            await collector.accepted()
            yield collector
        finally:
            self._room += len(answers)
            self._collectors.remove(collector)
            for answer in answers:
                answer.prompt_logprobs.cancelled = True
            if not all(answer.finish for answer in answers):
                self._commands.put(partial(self._cancel, collector))

    async def gauges(self) -> Gauges:
        if self.loaded:
            read = asyncio.Event()
            self._commands.put(partial(self._read_gauges, read))
            try:
                await asyncio.wait_for(read.wait(), _GAUGE_SECONDS)
            except TimeoutError:
                return self._gauges.recounted(self._engine)
        return self._gauges

    async def has_all_machines(self) -> bool:
        """False while a machine that runs one of the model's stages is out of the Ray cluster."""
        addresses = [stage.site.machine.address for stage in self._engine.stages if stage.site.machine]
        return not addresses or await self._liveness.all_alive(addresses)

    def abort_all(self, error: ApiError) -> None:
        """End every request, present and future, with `error`, even in the middle of a step. The first error stays."""
        self.final_error = self.final_error or error

        def abort() -> None:
            self._deliver()
            for collector in self._collectors:
                collector.put(error)

        self._on_loop(abort)

    def stop(self) -> None:
        """Make `run` return after its present step."""
        self._commands.put(None)

    def load(self) -> None:
        self._engine.load()
        self.loaded = True

    def run(self) -> None:
        """Step the engine while it has work. Raises FatalError if it cannot go on, or fails again and again."""
        failures, self._last_busy = 0, time.monotonic()
        while True:
            try:
                while not self._engine.busy or not self._commands.empty():
                    if (command := self._next_command()) is None:
                        return
                    command()
                updates = self._engine.step()
                self._last_busy = time.monotonic()
                for update in updates:
                    self._dispatch(update)
                if any(update.choice or update.pooled is not None for update in updates):
                    failures = 0
            except FatalError as error:
                self.abort_all(ApiError.of(error))
                raise
            except Exception as error:
                failures += 1
                self._log(traceback.format_exc())
                if failures == _MAX_FAILURES:
                    raise FatalError(
                        f"The engine failed {failures} times in a row, last with {type(error).__name__}: {error}. "
                        "Start the server again."
                    ) from error
                self._fail_all(ApiError.of(error))

    def _next_command(self) -> Callable[[], None] | None:
        """Wait for one, and put the engine to sleep once it has not stepped for `sleep_idle` seconds."""
        if self._sleep_idle is not None and not self._engine.asleep:
            with contextlib.suppress(queue.Empty):
                return self._commands.get(timeout=self.seconds_to_sleep)
            self._engine.sleep()
            self._log(f"Asleep after {self._sleep_idle:g} idle seconds. The next request wakes the model.")
        return self._commands.get()

    def _submit(self, collector: OutputCollector, answers: Sequence[Answer]) -> None:
        try:
            request_ids = self._engine.submit_group([answer.request for answer in answers])
        except Exception as error:
            if not isinstance(error, StrataError):
                self._log(traceback.format_exc())
            self._send(collector, ApiError.of(error), now=True)
        else:
            for request_id, answer in zip(request_ids, answers, strict=True):
                self._requests[request_id] = collector, answer
                if answer.request.logits:
                    answer.prompt_logprobs.pending = True
            self._send(collector, None, now=True)

    def _cancel(self, collector: OutputCollector) -> None:
        for request_id in [key for key, (owner, _) in self._requests.items() if owner is collector]:
            self._engine.cancel(request_id)

    def _fail_all(self, error: ApiError) -> None:
        requests, self._requests = self._requests, {}
        for collector, _ in requests.values():
            self.totals.endings["error"] += 1
            self._send(collector, error, now=True)
        for request_id in requests:
            self._engine.cancel(request_id)

    def _dispatch(self, update: Update) -> None:
        if update.finish and isinstance(update.finish.error, FatalError):
            raise update.finish.error
        if not (owner := self._requests.get(update.request_id)):
            return
        collector, answer = owner
        if update.logits is not None:
            self._scorer.add(answer.prompt_logprobs, update.logits)
            update = replace(update, logits=None)
        elif isinstance(update, ScoredUpdate):
            answer.prompt_logprobs.add_scored(update.scores)
        if answer.request.logits and (update.choice or update.finish) and not (update.finish and update.finish.error):
            answer.prompt_logprobs.pending = False
        if update.choice:
            self.totals.predicted += 1
        if finish := update.finish:
            del self._requests[update.request_id]
            self.totals.add(finish)
            self._on_loop(partial(self._log, summary(finish)))
        if finish and finish.error:
            self._send(collector, ApiError.of(finish.error), now=True)
        else:
            self._send(collector, (answer, update), now=finish is not None)

    def _read_gauges(self, read: asyncio.Event) -> None:
        self._gauges = Gauges.read(self._engine, with_map=self._shows_experts)
        self._on_loop(read.set)

    def _send(self, collector: OutputCollector, output: Output, now: bool) -> None:
        self._outbox.append((collector, output))
        if now:
            self._on_loop(self._deliver)
        elif not self._collecting:
            self._collecting = True
            self._on_loop(self._collect)

    def _collect(self) -> None:
        if self._outbox:
            self._loop.call_later(COLLECT_SECONDS, self._collect)
        else:
            self._collecting = False  # output appended after this line wakes the loop; earlier output is sent below
        self._deliver()

    def _deliver(self) -> None:
        while self._outbox:
            collector, output = self._outbox.popleft()
            collector.put(output)

    def _on_loop(self, function: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(function)
