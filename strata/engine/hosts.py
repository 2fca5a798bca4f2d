"""The process that a stage runs in: a child of this one, or a Ray actor on any machine (`cluster/stages.py`).

Threads would not do. Stages on numpy would queue for Python's lock, and those on GPUs would empty each other's
workspace, since torch has one cache of memory for all the cards of a process.
"""

import os
import pickle
import queue
import socket
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from strata.config import Config
from strata.engine.stage import StageServer
from strata.errors import FatalError, StageLostError, StrataError, ram_errors
from strata.memory.machine import DeviceInfo, Machine, find_devices

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Reply(Protocol[T_co]):
    def wait(self, seconds: float) -> bool:
        """Whether the call has ended within this time."""

    def result(self) -> T_co:
        """Waits. Raises the call's error, or StageLostError if a process that it needed is gone."""


class Host(Protocol):
    """A process with a StageServer."""

    def submit(self, method: Callable[..., T], *args: object) -> Reply[T]:
        """Queue a call of one of the server's methods. Calls run in order, and this does not wait for any.

        An argument may be another host's reply. The call then gets its result, or fails with its error.
        """

    def close(self) -> None:
        """End the process, even in the middle of a call."""


def start_host(config: Config, address: str | None) -> Host:
    """On the machine at this address, or on this one."""
    if not config.spans_machines:
        return ProcessHost()
    from strata.cluster.nodes import find_node

    node = find_node(config, address)
    from strata.cluster.stages import ActorHost  # only now is Ray known to be installed

    return ActorHost(node)


def find_sites(config: Config) -> list[DeviceInfo]:
    """The devices, with what is free on them.

    Those of a pipeline are measured by a short-lived process, since a CUDA context here would hold VRAM for nothing.
    """
    names = config.device_names()
    if not config.pipelined or set(names) == {"cpu"}:
        return find_devices(config)
    places = [_place(config, name) for name in names]
    sites: dict[tuple[str, str | None], DeviceInfo] = {}
    for address in dict.fromkeys(address for _, address in places):
        devices = [device for device, there in places if there == address]
        with blaming(f"the machine {address}" if address else None), closing(start_host(config, address)) as host:
            survey = host.submit(StageServer.survey, devices).result()
        for site in survey.devices:
            if address:
                machine = Machine(address, survey.free_ram, survey.cores)
                sites[site.name, address] = replace(site, name=f"{site.name}@{address}", machine=machine)
            else:
                sites[site.name, None] = site
    return [sites[place] for place in places]


@contextmanager
def blaming(where: str | None) -> Iterator[None]:
    """Begin an error's message with the place that it came from."""
    try:
        yield
    except StrataError as error:
        if where is None or isinstance(error, FatalError):
            raise
        raise type(error)(f"For {where}: {error}") from error


def _place(config: Config, name: str) -> tuple[str, str | None]:
    """A device's name on its machine, and the address of that machine unless it is this one."""
    device, _, address = name.partition("@")
    if not address:
        return device, None
    from strata.cluster.nodes import find_node

    node = find_node(config, address)
    return device, None if node.is_here else node.address


@dataclass(frozen=True, slots=True)
class _ProcessReply(Generic[T]):
    future: futures.Future[T]

    def wait(self, seconds: float) -> bool:
        return bool(futures.wait([self.future], seconds).done)

    def result(self) -> T:
        return self.future.result()


class _Call(NamedTuple):
    method: Callable[..., Any]
    args: tuple[object, ...]
    future: futures.Future[Any]


class ProcessHost:
    """A child process, which ends with this object or with its parent. A thread sends it one call at a time.

    `multiprocessing` would import the program's main module again, and so run a script that has no guard.
    """

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs, ram_errors():
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(str(folder or ".") for folder in sys.path)},
                start_new_session=True,  # Ctrl-C at the terminal is for the parent
            )
            channel = ours.makefile("rwb")
        # An executor's thread would not do: Python lets it finish every queued step before it exits, after Ctrl-C too.
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._end = weakref.finalize(self, _end, self.process, self._calls)
        arguments = self.process, channel, self._calls
        with ram_errors():
            threading.Thread(target=_send_calls, args=arguments, name="strata-host", daemon=True).start()

    def submit(self, method: Callable[..., T], *args: object) -> Reply[T]:
        assert self._end.alive
        future: futures.Future[T] = futures.Future()
        self._calls.put(_Call(method, args, future))
        return _ProcessReply(future)

    def close(self) -> None:
        self._end()


def _send_calls(process: subprocess.Popen[bytes], channel: Any, calls: queue.SimpleQueue[_Call | None]) -> None:
    """Until the host is closed. The calls that are left then fail at once."""
    for call in iter(calls.get, None):
        try:
            call.future.set_result(_exchange(process, channel, call))
        except Exception as error:
            call.future.set_exception(error)
        del call  # or its arrays would stay in memory until the next call
    with suppress(OSError):  # it may hold bytes that were never sent
        channel.close()


def _exchange(process: subprocess.Popen[bytes], channel: Any, call: _Call) -> Any:
    given = [arg.result() if isinstance(arg, _ProcessReply) else arg for arg in call.args]
    try:
        _send(channel, (call.method, given))
        result, error = pickle.load(channel)
    except (OSError, EOFError, MemoryError, pickle.UnpicklingError):
        process.kill()  # half a message cannot be taken back
        code = process.wait()
        ending = f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"
        raise StageLostError(f"Its process {ending}. Check that the machine has not run out of memory.") from None
    if error:
        raise error
    return result


def serve(descriptor: int) -> None:
    """The child's side: answer each call with its result or its error."""
    server, channel = StageServer(), socket.socket(fileno=descriptor).makefile("rwb")
    with suppress(OSError, EOFError, pickle.UnpicklingError):  # the parent is gone
        while True:
            method, args = pickle.load(channel)
            try:
                reply: tuple[object, Exception | None] = method(server, *args), None
            except Exception as error:
                if not isinstance(error, StrataError):
                    error.add_note(f"In the stage's process:\n{traceback.format_exc()}")
                reply = None, error
            _send(channel, reply)
    os._exit(0)  # without waiting for a load


def _send(channel: Any, message: object) -> None:
    pickle.dump(message, channel, protocol=5)  # which writes an array's bytes without copying them
    channel.flush()


def _end(process: subprocess.Popen[bytes], calls: queue.SimpleQueue[_Call | None]) -> None:
    process.kill()
    calls.put(None)
    process.wait()
