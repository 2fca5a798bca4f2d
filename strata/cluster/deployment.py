"""Replicas on Ray Serve, which places them, checks their health, and replaces those that die or are drained.

Each is an application of its own, so that a handle reaches one certain replica. Serve's HTTP proxies are not used.
"""

import asyncio
import ctypes
import gc
import logging
import os
import secrets
import signal
import sys
import time
import warnings
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray._common.network_utils import build_address
from ray._private import state as ray_state
from ray.serve._private import replica as serve_replica

from strata.cluster.cores import claim_cores
from strata.cluster.messages import ReplicaSpec
from strata.cluster.placement import Node, Share, share_out
from strata.cluster.replica import Replica
from strata.errors import ConfigError, StrataError, one_line
from strata.memory.machine import free_ram
from strata.memory.plan import ram_budget

_LONELY_SECONDS = 10.0  # without an order, after which a replica asks whether its program has ended
_SWITCH_SECONDS = 0.0005  # the longest that the engine waits for the GIL
_CPU_REPORT_SECONDS = 0.1  # the least between two reports without a GPU, where sending one holds up the step
_CLOSE_SECONDS = 60.0  # for a replica to write its prefix cache to disk
_QUIET = {"log_level": "WARNING", "enable_access_log": False}


class Deployment:
    """Starts `count` replicas, and does not wait for them."""

    def __init__(self, spec: ReplicaSpec, count: int) -> None:
        logging.getLogger("ray.serve").disabled = True  # what matters of it is in the cluster's own log
        share, config = share_out(spec.config, count, [_node(node) for node in ray.nodes() if node["Alive"]])
        if not share.gpus:
            spec = replace(spec, report_seconds=max(spec.report_seconds, _CPU_REPORT_SECONDS))
        name = f"strata-{secrets.token_hex(4)}"
        replica = serve.deployment(
            _ServeReplica,
            name="replica",
            ray_actor_options={"num_cpus": share.cpus, "num_gpus": share.gpus},
            max_ongoing_requests=64,
            health_check_period_s=1,
            graceful_shutdown_wait_loop_s=0.1,
            graceful_shutdown_timeout_s=_CLOSE_SECONDS,
            logging_config=_QUIET,
        ).bind(replace(spec, config=config), share, count, name, ray.get_runtime_context().get_job_id())
        self._names = [f"{name}-{number}" for number in range(count)]
        serve.start(proxy_location="Disabled")
        targets = [serve.RunTarget(replica, name, route_prefix=None) for name in self._names]
        self.endpoints = [*map(_Endpoint, serve.run_many(targets, wait_for_applications_running=False))]

    def check(self) -> None:
        """Raise an error if Serve has given up on starting a replica."""
        applications = serve.status().applications
        for number, name in enumerate(self._names):
            if (application := applications.get(name)) and application.status == "DEPLOY_FAILED":
                messages = [application.message, *(status.message for status in application.deployments.values())]
                cause = one_line("\n".join(messages).strip().rpartition("\n")[2])
                raise ConfigError(
                    f"Ray cannot start replica {number}: {cause.rstrip('.')}. Check that every node has "
                    "strata[cluster], and the memory for the model."
                )

    def close(self) -> None:
        """Wait until the replicas have closed their engines, unless the cluster has gone."""
        with suppress(ray.exceptions.RayError, serve.exceptions.RayServeException, TimeoutError):
            for name in self._names:
                serve.delete(name, _blocking=False)
            for name in self._names:
                serve.delete(name)
        for endpoint in self.endpoints:
            endpoint.close()


class _Endpoint:
    def __init__(self, handle: Any) -> None:
        self._reports = handle.options(method_name="reports", stream=True)
        self._order = handle.options(method_name="order")

    async def reports(self) -> AsyncGenerator[bytes]:
        stream = self._reports.remote()
        try:
            async for report in stream:
                yield report
        except ray.exceptions.RayActorError:
            raise StrataError("Its process has ended, or cannot be reached.") from None
        finally:
            stream.cancel()

    async def order(self, session_id: str, orders: list[bytes]) -> bool:
        response = self._order.remote(session_id, orders)
        try:
            return bool(await response)
        except ray.exceptions.RayActorError:
            raise StrataError("Its process has ended, or cannot be reached.") from None
        except asyncio.CancelledError:
            response.cancel()
            raise

    def close(self) -> None:
        self._order.shutdown()


class _ServeReplica(Replica):
    """A replica that has a process to itself, with the hooks that Serve calls."""

    def __init__(self, spec: ReplicaSpec, share: Share, count: int, deployment: str, job: str) -> None:
        self._job = job
        _end_on_sigterm()
        with suppress(OSError):
            os.chdir(spec.folder)
        here = next(_node(node) for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())
        neighbours = min(here.room_for(share), count)
        if neighbours > 1 and not share.gpus:
            self._cores = claim_cores(deployment, neighbours, spec.config.threads or 1)
        if neighbours > 1 and spec.config.ram is None:
            budget = ram_budget(spec.config, min(free_ram(), here.ram // neighbours))
            spec = replace(spec, config=replace(spec.config, ram=budget))
        _listen_on_node_only()
        warnings.showwarning = self._show_warning
        super().__init__(spec)
        sys.setswitchinterval(_SWITCH_SECONDS)
        gc.collect()
        gc.freeze()  # a full collection would otherwise stop every stream to walk torch's and Triton's objects

    async def check_health(self) -> None:
        """Serve sends no call to a replica that fails this, so one that has failed first tells the cluster why."""
        if self.error or time.monotonic() - self.last_order > _LONELY_SECONDS:
            await asyncio.to_thread(self._leave_if_orphaned, serve.get_replica_context().app_name)
        if self.error and self.error_told:
            raise self.error

    def _show_warning(self, message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
        if category is UserWarning:
            self.warn(str(message))

    def _leave_if_orphaned(self, application: str) -> None:
        """Serve's applications outlive a program that is killed, and would hold their GPUs for ever."""
        if not any(job["JobID"] == self._job and not job["IsDead"] for job in ray_state.jobs()):
            self.end_session()  # or Serve would wait for its stream
            serve.delete(application, _blocking=False)

    def __del__(self) -> None:
        self.close()


def _end_on_sigterm() -> None:
    """Ray's handler leaves the process alive, with its memory, but deaf. Python resets one only on the main thread."""
    ctypes.CDLL(None).signal(signal.SIGTERM, None)  # SIG_DFL


def _listen_on_node_only() -> None:
    """Serve is about to open a port of this replica's on every network, even in a cluster that is on loopback."""
    add_port = serve_replica.add_port_to_grpc_server
    address = build_address(ray.util.get_node_ip_address(), 0)
    serve_replica.add_port_to_grpc_server = lambda server, _: add_port(server, address)


def _node(record: dict[str, Any]) -> Node:
    resources = record["Resources"]
    ram = resources.get("memory", 0) + resources.get("object_store_memory", 0)  # what was free when the node started
    return Node(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)), int(ram))
