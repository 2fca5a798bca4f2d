"""Finds the machines that `--devices` names after an @ among the nodes of the Ray cluster."""

import asyncio
import threading
from collections.abc import Collection
from concurrent.futures import Future
from typing import NamedTuple

from strata.cluster.connection import connect, require_ray
from strata.config import Config
from strata.errors import ConfigError

_HEAD_SECONDS = 2.0  # how long a health check waits for Ray's head


class Node(NamedTuple):
    id: str  # Ray's, which is new each time that the machine joins
    address: str
    is_here: bool


def find_node(config: Config, name: str | None) -> Node:
    """By its address or its host name. With None, the node that this process runs on."""
    require_ray("--devices with @")
    connect(config.ray_address or "auto")
    import ray

    here = ray.get_runtime_context().get_node_id()
    alive = [node for node in ray.nodes() if node["Alive"]]
    if name is None:
        found = [node for node in alive if node["NodeID"] == here]
    else:
        found = [node for node in alive if node["NodeManagerAddress"] == name]
        found = found or [node for node in alive if node["NodeManagerHostname"] == name]
    addresses = ", ".join(sorted({node["NodeManagerAddress"] for node in found or alive}))
    if not found:
        raise ConfigError(
            f"The Ray cluster has no node at {name or 'this machine'}, only at {addresses}. Run `ray start` there, or "
            "name one of those in --devices."
        )
    if len({node["NodeManagerAddress"] for node in found}) > 1:
        raise ConfigError(f"The nodes at {addresses} all have the host name {name}. Name an address in --devices.")
    node = max(found, key=lambda node: node["NodeID"] == here)
    return Node(node["NodeID"], node["NodeManagerAddress"], node["NodeID"] == here)


def _all_alive(addresses: Collection[str]) -> bool:
    """Whether the cluster has a node at each address that passes Ray's health checks. It waits for Ray's head."""
    import ray

    return {node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}.issuperset(addresses)


class Liveness:
    """Asks Ray's head which machines are alive. A lost head never answers, so all callers share one daemon thread."""

    def __init__(self) -> None:
        self._answer: Future[bool] | None = None

    async def all_alive(self, addresses: Collection[str]) -> bool:
        """False also if the head fails or is silent."""
        if not self._answer or self._answer.done():
            self._answer = Future()
            self._answer.set_running_or_notify_cancel()  # so that a caller who gives up cannot cancel it
            threading.Thread(target=_ask, args=(addresses, self._answer), daemon=True).start()
        try:
            return await asyncio.wait_for(asyncio.wrap_future(self._answer), _HEAD_SECONDS)
        except TimeoutError:
            return False


def _ask(addresses: Collection[str], answer: Future[bool]) -> None:
    try:
        answer.set_result(_all_alive(addresses))
    except Exception:  # Ray has many classes of error for a lost head
        answer.set_result(False)
