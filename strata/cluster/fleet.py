"""The cluster's connections to its replicas, which a background thread keeps up. Nothing here needs Ray."""

import asyncio
import pickle
import queue
import threading
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from typing import Protocol

from strata.cluster.messages import Experts, Hello, Report, Sleep
from strata.engine.requests import Update
from strata.errors import StrataError

HEARTBEAT_SECONDS = 2.0
SILENCE_SECONDS = 20.0  # a replica that takes no order for so long is lost, as when its machine loses power
_RETRY_SECONDS = 0.25


class Endpoint(Protocol):
    """The methods of whichever `Replica` has a certain number at present. A call waits until there is one."""

    def reports(self) -> AsyncGenerator[bytes]: ...

    async def order(self, session_id: str, orders: list[bytes]) -> bool: ...


class Link:
    """One session with one replica. Any thread may send, and read its last report."""

    def __init__(self, number: int, hello: Hello) -> None:
        self.number = number
        self.hello = hello
        self.report: Report | None = None
        self.experts: Experts | None = None
        self._loop = asyncio.get_running_loop()
        self._orders: asyncio.Queue[bytes] = asyncio.Queue()

    def send(self, order: bytes) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._orders.put_nowait, order)

    async def send_orders(self, endpoint: Endpoint) -> None:
        """One call at a time, so that orders keep their order. A call with none is a heartbeat."""
        while True:
            heartbeat = self._loop.time() + HEARTBEAT_SECONDS
            await self._call(endpoint, [])
            while self._loop.time() < heartbeat:
                try:
                    async with asyncio.timeout_at(heartbeat):
                        first = await self._orders.get()
                except TimeoutError:
                    break
                await self._call(endpoint, [first, *(self._orders.get_nowait() for _ in range(self._orders.qsize()))])

    async def _call(self, endpoint: Endpoint, orders: list[bytes]) -> None:
        try:
            async with asyncio.timeout(SILENCE_SECONDS):
                if not await endpoint.order(self.hello.session, orders):
                    raise StrataError("Another has taken its place.")
        except TimeoutError:
            raise StrataError(f"It has not answered for {SILENCE_SECONDS:g} seconds.") from None


class Fleet:
    """`events` gets (link, updates) for each report. A link's first event has no updates, and its last has None.

    A replica that starts while `asleep()` holds is put to sleep.

    links     by number: the replica's link, or None while it is away
    failures  by number: why it last failed to start, until it has started
    """

    def __init__(self, endpoints: Sequence[Endpoint], log: Callable[[str], None], asleep: Callable[[], bool]) -> None:
        self.events: queue.SimpleQueue[tuple[Link, Sequence[Update] | None]] = queue.SimpleQueue()
        self.links: list[Link | None] = [None] * len(endpoints)
        self.failures: dict[int, StrataError] = {}
        self.expert_uses: dict[str, tuple[int, int]] = {}  # of every process that has been a replica
        self._log = log
        self._asleep = asleep
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._run, args=[endpoints], name="fleet", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _run(self, endpoints: Sequence[Endpoint]) -> None:
        async def keep_all() -> None:
            tasks = [asyncio.create_task(self._keep(*numbered)) for numbered in enumerate(endpoints)]
            await self._closing.wait()
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(keep_all())

    async def _keep(self, number: int, endpoint: Endpoint) -> None:
        while not self._closing.is_set():
            with suppress(Exception):  # the call reached a replica that had just died
                async with aclosing(endpoint.reports()) as reports:
                    greeting = pickle.loads(await anext(reports))
                    if isinstance(greeting, StrataError):
                        self._note_failure(number, greeting)
                    else:
                        await self._hold(Link(number, greeting), endpoint, reports)
            await asyncio.sleep(HEARTBEAT_SECONDS if number in self.failures else _RETRY_SECONDS)

    def _note_failure(self, number: int, error: StrataError) -> None:
        failure = type(error)(f"Replica {number} cannot start. {error}")
        if number in self.failures and str(self.failures[number]) == str(failure):
            return
        self.failures[number] = failure
        if self.expert_uses:  # the first start's errors are raised instead
            self._log(str(failure))

    async def _hold(self, link: Link, endpoint: Endpoint, reports: AsyncGenerator[bytes]) -> None:
        """Serve a link until it is lost."""
        hello, name = link.hello, f"Replica {link.number}"
        self.failures.pop(link.number, None)
        self.expert_uses.setdefault(hello.process, (0, 0))
        if self._asleep():  # before the event, so that no request gets ahead of this order
            link.send(pickle.dumps(Sleep()))
        self.events.put((link, ()))
        self.links[link.number] = link
        self._log(f"{name} is ready, on {hello.device} of {hello.host}.")
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(link.send_orders(endpoint))
                tasks.create_task(self._receive(link, reports))
        except ExceptionGroup as errors:
            error = errors.exceptions[0]
            self._log(f"{name} is lost. {error if isinstance(error, StrataError) else type(error).__name__}")
        finally:
            self.links[link.number] = None
            self.events.put((link, None))

    async def _receive(self, link: Link, reports: AsyncGenerator[bytes]) -> None:
        async for data in reports:
            if isinstance(report := pickle.loads(data), StrataError):
                raise report
            link.report = report._replace(updates=())
            for warning in report.warnings:
                self._log(f"warning: Replica {link.number}: {warning}")
            if report.experts:
                link.experts = report.experts
                self.expert_uses[link.hello.process] = report.experts.hits, report.experts.misses
            if report.updates:
                self.events.put((link, report.updates))
        raise StrataError("It has ended its session.")
