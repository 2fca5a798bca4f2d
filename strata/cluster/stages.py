"""A stage's process as a Ray actor. Residual rows go from one actor to the next without passing the engine."""

import copy
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from strata.cluster.nodes import Node
from strata.engine.stage import StageServer
from strata.errors import StageLostError, one_line

T = TypeVar("T")


class StageActor:
    def __init__(self) -> None:
        self._server = StageServer()

    def call(self, method: Callable[..., T], *args: object) -> T:
        return method(self._server, *args)


@dataclass(frozen=True, slots=True)
class _ActorReply(Generic[T]):
    reference: Any

    def wait(self, seconds: float) -> bool:
        return bool(ray.wait([self.reference], timeout=seconds, fetch_local=False)[0])

    def result(self) -> T:
        try:
            result: T = ray.get(self.reference)
        except RayError as error:
            cause: BaseException = error
            while isinstance(cause, RayTaskError):
                cause = cause.cause
            if not isinstance(cause, RayError):
                raise cause from error
            report = one_line(str(cause).strip().rpartition("\n")[2])
            raise StageLostError(f"Check that machine and its network. Ray reports: {report}") from error
        return copy.deepcopy(result)  # Ray's arrays are read-only, and would keep its shared memory taken


class ActorHost:
    """Ray ends the actor with this object or with this process, and notices if its machine stops answering."""

    def __init__(self, node: Node) -> None:
        # A failed call's error also fails the calls that depend on it, and only the last one's is read.
        os.environ.setdefault("RAY_IGNORE_UNHANDLED_ERRORS", "1")
        # It reserves no CPU or GPU of Ray's, and so sees all the cards under their own numbers.
        placement = NodeAffinitySchedulingStrategy(node.id, soft=False)
        self._actor: Any = ray.remote(StageActor).options(num_cpus=0, scheduling_strategy=placement).remote()

    def submit(self, method: Callable[..., T], *args: object) -> _ActorReply[T]:
        given = [arg.reference if isinstance(arg, _ActorReply) else arg for arg in args]
        return _ActorReply(self._actor.call.remote(method, *given))

    def close(self) -> None:
        if ray.is_initialized():  # or the call would start Ray again
            ray.kill(self._actor)
