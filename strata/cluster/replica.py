"""A replica: an engine on a thread of its own, which takes orders and streams reports. Nothing here needs Ray.

One stream carries all its answers, so the cost of a message does not grow with their number.
"""

import asyncio
import os
import pickle
import queue
import secrets
import socket
import threading
import time
import traceback
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cache, partial
from itertools import repeat

from strata.cluster.messages import (
    Cancel,
    Experts,
    Greeting,
    Hello,
    ReplicaSpec,
    Report,
    ScoredUpdate,
    Sleep,
    Submit,
    Task,
)
from strata.engine.engine import Engine
from strata.engine.requests import Finish, Request, Timings, Update
from strata.engine.scoring import score, scoring_threads
from strata.errors import ConfigError, FatalError, ModelError, StrataError, one_line
from strata.text.guide import Guide, GuideRecipe
from strata.text.structured.backend import GrammarBackend
from strata.version import installed_version

_MAX_FAILURES = 3  # failed steps in a row, after which the replica ends
_PREPARING_THREADS = 4


class _Session:
    """One connection of the cluster's. When it ends, so do its requests, which the cluster then sends again."""

    def __init__(self, report_seconds: float) -> None:
        self.id = secrets.token_hex(8)
        self.wanted: set[int] = set()  # tasks that are neither finished nor cancelled
        self.ended = False
        self._report_seconds = report_seconds
        self._reports: deque[Report] = deque()
        self._loop = asyncio.get_running_loop()
        self._arrived = asyncio.Event()
        self._collecting = False

    def put(self, report: Report, *, urgent: bool) -> None:
        """From any thread. While the reader collects on its timer, only an urgent report wakes it."""
        self._reports.append(report)
        if urgent or not self._collecting:
            self._wake()

    def end(self) -> None:
        self.ended = True
        self.wanted.clear()
        self._wake()

    async def reports(self) -> AsyncIterator[Report]:
        while not self.ended:
            self._collecting = False  # a report that is put after this line wakes the loop
            if not self._reports:
                await self._arrived.wait()
            self._arrived.clear()
            self._collecting = True
            if taken := [self._reports.popleft() for _ in range(len(self._reports))]:
                updates = [update for report in taken for update in report.updates]
                experts = next((report.experts for report in reversed(taken) if report.experts), None)
                warnings = [warning for report in taken for warning in report.warnings]
                yield taken[-1]._replace(updates=updates, experts=experts, warnings=warnings)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._report_seconds):
                    await self._arrived.wait()

    def _wake(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._arrived.set)


@dataclass(slots=True)
class _Running:
    task: Task
    unscored: Sequence[int]  # the prompt's tokens whose rows of logits are still to come
    answering: bool = False


class Replica:
    """Making one loads the model. The coroutines are for one event loop."""

    def __init__(self, spec: ReplicaSpec) -> None:
        self._spec = spec
        self._warnings: deque[str] = deque()
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._preparers = ThreadPoolExecutor(_PREPARING_THREADS, "prepare")
        self._scorers = ThreadPoolExecutor(scoring_threads(spec.config.threads), "scorer")
        self._session: _Session | None = None
        self._served: _Session | None = None  # the session of `_running`, as the engine's thread sees it
        self._running: dict[int, _Running] = {}  # by the engine's id
        self.error: StrataError | None = None  # why it can serve no more
        self.error_told = False  # whether the cluster has asked for a session since, and so knows why
        self.last_order = time.monotonic()
        started: Future[Greeting] = Future()
        self._thread = threading.Thread(target=self._run, args=[started], name="engine", daemon=True)
        self._thread.start()
        self._greeting = started.result()
        self.last_order = time.monotonic()

    async def reports(self) -> AsyncIterator[bytes]:
        """Begin a session in place of the last one, and stream a `Greeting` and then `Report`s."""
        if self.error or isinstance(self._greeting, StrataError):
            self.error_told = True
            yield pickle.dumps(self.error)
            return
        self.end_session()
        session = self._session = _Session(self._spec.report_seconds)
        self._commands.put(partial(self._serve, session))
        try:
            yield pickle.dumps(self._greeting._replace(session=session.id))
            async for report in session.reports():
                yield pickle.dumps(report)
            if self.error:
                yield pickle.dumps(self.error)
        finally:
            session.end()
            self._commands.put(self._drop_unwanted)

    async def order(self, session_id: str, orders: list[bytes]) -> bool:
        """Take a `Submit`, `Cancel` or `Sleep` each. With none, report the state. False if the session is over."""
        if not (session := self._session) or session.id != session_id or session.ended:
            return False
        self.last_order = time.monotonic()
        if not orders:
            self._commands.put(partial(self._report, [], with_experts=True))
        for order in map(pickle.loads, orders):
            if isinstance(order, Cancel):
                session.wanted.discard(order.id)
                self._commands.put(self._drop_unwanted)
            elif isinstance(order, Sleep):
                self._commands.put(self._engine.sleep)
            else:
                session.wanted.update(task.id for task in order.tasks)
                if any(task.constraint for task in order.tasks):  # a grammar can take seconds, and must delay no other
                    self._preparers.submit(self._prepare, session, order)
                else:
                    self._prepare(session, order)
        return True

    def warn(self, message: str) -> None:
        """From any thread. It goes to the cluster's log with the next report."""
        self._warnings.append(message)

    def end_session(self) -> None:
        if self._session:
            self._session.end()

    def close(self) -> None:
        """Let the step end, and close the engine."""
        self._commands.put(None)
        self._thread.join()
        for pool in (self._preparers, self._scorers):
            pool.shutdown(wait=False, cancel_futures=True)

    def _prepare(self, session: _Session, order: Submit) -> None:
        restrictions = cache(lambda recipe: recipe.restrictions(self._grammars))  # answers to one prompt share them

        def request_of(task: Task) -> Request:
            if isinstance(recipe := task.constraint, GuideRecipe):
                guide = Guide(self._grammars, recipe.dialect, recipe.thinking, restrictions(recipe))
                return replace(task.request, constraint=guide)
            return replace(task.request, constraint=pickle.loads(recipe)) if recipe else task.request

        try:
            self._commands.put(partial(self._submit, session, order, [*map(request_of, order.tasks)]))
        except Exception as error:
            self._commands.put(partial(self._refuse, session, order.tasks, _explained(error)))

    # The rest runs on the engine's thread.

    def _run(self, started: Future[Greeting]) -> None:
        try:
            self._engine = self._load()
            hello = Hello("", secrets.token_hex(8), socket.gethostname(), os.getpid(), self._engine.device)
            self._grammars = GrammarBackend(self._engine.tokenizer, self._engine.vocabulary)
            started.set_result(hello)
            with self._engine:
                self._loop()
        except Exception as error:
            self.error = _explained(error)
            if not started.done():
                started.set_result(self.error)
            self.end_session()

    def _load(self) -> Engine:
        if (version := installed_version()) != self._spec.version:
            raise ConfigError(f"Its machine has Strata {version}, and not {self._spec.version}. Install that there.")
        engine = Engine(self._spec.model, self._spec.config)
        if engine.identity() != self._spec.identity:
            raise ModelError(
                f"{engine.file.paths[0]} on {socket.gethostname()} has other weights than the model that is served, or "
                "its encoder or draft head has. Give every machine the same files."
            )
        engine.load()
        return engine

    def _loop(self) -> None:
        failures = 0
        while True:
            try:
                while not self._engine.busy or not self._commands.empty():
                    if (command := self._commands.get()) is None:
                        return
                    command()
                updates = self._engine.step()
                self._relay(updates)
                if any(update.choice or update.pooled is not None for update in updates):
                    failures = 0
            except FatalError:
                raise
            except Exception as error:  # as in a server. Sent on to other replicas, a request might fail those too
                if (failures := failures + 1) == _MAX_FAILURES:
                    raise
                self._refuse(self._served, [running.task for running in self._running.values()], _explained(error))

    def _serve(self, session: _Session) -> None:
        for request_id in self._running:
            self._engine.cancel(request_id)
        self._served, self._running = session, {}

    def _submit(self, session: _Session, order: Submit, requests: list[Request]) -> None:
        wanted = [pair for pair in zip(order.tasks, requests, strict=True) if pair[0].id in session.wanted]
        try:
            ids = self._engine.submit_group([request for _, request in wanted], group=order.group)
        except Exception as error:
            return self._refuse(session, order.tasks, _explained(error))
        for request_id, (task, request) in zip(ids, wanted, strict=True):
            scored = request.logits and self._spec.scores_prompts
            self._running[request_id] = _Running(task, self._engine.expand(request)[1:] if scored else ())
        return None

    def _drop_unwanted(self) -> None:
        for request_id, running in [*self._running.items()]:
            if not (self._served and running.task.id in self._served.wanted):
                del self._running[request_id]
                self._engine.cancel(request_id)

    def _refuse(self, session: _Session | None, tasks: Sequence[Task], error: StrataError) -> None:
        if session and session is self._served:
            timings = Timings(prompt_n=0, prompt_ms=0, predicted_n=0, predicted_ms=0)
            finish = Finish(reason="error", seed=0, timings=timings, error=error)
            session.wanted.difference_update(task.id for task in tasks)
            self._drop_unwanted()
            self._report([Update(request_id=task.id, finish=finish) for task in tasks], urgent=True)

    def _relay(self, updates: list[Update]) -> None:
        """A step's updates go as one report, so that an answer is only ever resumed between two rounds of drafts."""
        relayed, urgent = [], False
        for update in updates:
            if update.finish and isinstance(update.finish.error, FatalError):
                raise update.finish.error
            if running := self._running.get(update.request_id):
                relayed.append(self._for_cluster(update, running))
                urgent |= bool(update.finish or (update.choice and not running.answering))
                running.answering |= bool(update.choice)
                if update.finish and self._served:
                    self._served.wanted.discard(self._running.pop(update.request_id).task.id)
        self._report(relayed, urgent=urgent)

    def _for_cluster(self, update: Update, running: _Running) -> Update:
        update = replace(update, request_id=running.task.id)
        if update.logits is None or not self._spec.scores_prompts:
            return update
        rows = update.logits
        tokens, running.unscored = running.unscored[: len(rows)], running.unscored[len(rows) :]
        scores = [*self._scorers.map(score, rows, tokens, repeat(running.task.request.logprobs))]
        rest = {field.name: getattr(update, field.name) for field in fields(update) if field.name != "logits"}
        return ScoredUpdate(**rest, scores=scores)

    def _report(self, updates: list[Update], *, urgent: bool = False, with_experts: bool = False) -> None:
        engine = self._engine
        experts = Experts(*engine.expert_uses(), engine.expert_map()) if with_experts else None
        if self._served and not self._served.ended:
            warnings = [self._warnings.popleft() for _ in range(len(self._warnings))]
            self._served.put(Report(updates, engine.running, engine.free_pages, experts, warnings), urgent=urgent)


def _explained(error: Exception) -> StrataError:
    """An error for the user. The traceback of an unexpected one goes to the replica's log."""
    if isinstance(error, StrataError):
        return error
    traceback.print_exception(error)
    return StrataError(
        f"A replica failed with {type(error).__name__}: {one_line(str(error))}. Ray's logs there have the details."
    )
