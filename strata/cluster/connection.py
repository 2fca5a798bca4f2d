"""Start a Ray cluster that only this machine can reach, or join one that asks for a token.

Whoever can call a Ray cluster can run any code on it, so neither is ever open. Ray reads some of its settings from the
environment as it is imported, and is therefore imported late.
"""

import logging
import os
import secrets
import socket
import subprocess
import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest import mock

from strata.errors import ConfigError, one_line

_CONNECT_SECONDS = 5.0
_OBJECT_STORE_BYTES = 1 << 30  # Ray would reserve 30% of the RAM, which the experts need
_LOCAL_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this keeps Ray on loopback on every system
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_worker_prestart": "0",  # an idle process for each core
    "RAY_prestart_worker_first_driver": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # it kills workers once the RAM is nearly full, as the memory plan intends
    "RAY_worker_niceness": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",  # each round of Serve's controller takes a core from a replica
}


def require_ray(flag: str) -> None:
    if find_spec("ray") is None:
        raise ConfigError(
            f"{flag} needs Ray, which comes with the extra strata[cluster]. In Strata's folder, run: "
            "pip install '.[cluster]'"
        )


def connect(address: str | None) -> None:
    """Join the cluster at HOST:PORT, or with "auto" the one that this machine is in. With None, start a local one.

    A process has one connection, which lasts until it exits. If it has one already, this does nothing.
    """
    if address:
        _check_address(address)
    require_ray("--ray-address" if address else "--replicas")
    if os.environ.setdefault("RAY_AUTH_MODE", "token") != "token":
        raise ConfigError(
            f"RAY_AUTH_MODE is {os.environ['RAY_AUTH_MODE']!r}, so anyone who can reach the cluster could run code on "
            "it and read its conversations. Set it to token, here and wherever you run `ray start`."
        )
    import ray

    if ray.is_initialized():
        return
    if address:
        _join(address)
    else:
        _start_local()


def _init(address: str, **settings: Any) -> None:
    import ray

    # This thread would print a report of each lost process on the standard output, among the program's results.
    with mock.patch("ray._private.worker.listen_error_messages"):
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **settings)


def _start_local() -> None:
    from ray._common.utils import get_default_ray_temp_dir

    os.environ.update(_LOCAL_ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32))
    with (
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # it was read when Ray was imported
        # Even with the dashboard and usage statistics off, the API server would ask the clouds' metadata addresses.
        mock.patch("ray._private.node.Node.start_api_server", _announce_agents),
        mock.patch("ray._private.node.Node.start_monitor"),  # the autoscaler
        mock.patch("ray._private.node.Node.start_log_monitor"),
        # Left alone, Ray's processes would end with the calling thread, and with a signal to this process's group.
        mock.patch("ray._private.utils.detect_fate_sharing_support", return_value=False),
        mock.patch("ray._private.node.Node.start_reaper_process"),
        mock.patch("ray._private.services.ConsolePopen", partial(subprocess.Popen, process_group=_start_reaper())),
    ):
        try:
            _init("local", include_dashboard=False, object_store_memory=_OBJECT_STORE_BYTES)
        except Exception as error:  # Ray raises the base class itself
            cause = one_line(str(error)).rstrip(". ")
            raise ConfigError(f"Ray cannot start: {cause}. Its logs are in {get_default_ray_temp_dir()}.") from error


def _start_reaper() -> int:
    """A new process group, led by Ray's reaper, which ends the whole group once this process has ended in any way."""
    from ray._private import ray_process_reaper

    reader, _ = os.pipe()  # it waits for the other end to close
    files = (os.POSIX_SPAWN_DUP2, reader, 0), (os.POSIX_SPAWN_CLOSE, 1), (os.POSIX_SPAWN_CLOSE, 2)
    command = [sys.executable, "-I", ray_process_reaper.__file__]
    group = os.posix_spawn(sys.executable, command, os.environ, file_actions=files, setpgroup=0)
    os.close(reader)
    return group


def _announce_agents(node: Any, **_: object) -> None:
    """A node aborts unless it learns its two agents' ports within 15 seconds, which a busy machine may not manage.

    So it is told them beforehand. -1 is Ray's mark for a service that is not in use, as the dashboard's are not.
    """
    core = import_module("ray._raylet")  # whose stubs lack these names
    for name in core.DASHBOARD_AGENT_LISTEN_PORT_NAME, core.METRICS_AGENT_PORT_NAME, core.METRICS_EXPORT_PORT_NAME:
        core.persist_port(node.get_session_dir_path(), node.node_id, name, -1)
    node._ray_params.runtime_env_agent_port = _reserved_port()


def _reserved_port() -> int:
    """After a server has closed a connection, its port goes for a minute only to a program that asks for it."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        server.accept()[0].close()
        return int(server.getsockname()[1])


def _join(address: str) -> None:
    import ray

    head = _find_head(address)
    try:
        _init(head)
    except ray.exceptions.AuthenticationError:
        raise ConfigError(
            f"The Ray cluster at {head} needs its token, which this machine lacks, or it was started without one. Copy "
            "~/.ray/auth_token from the head, and start every node with RAY_AUTH_MODE=token."
        ) from None
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise ConfigError(
            f"Cannot join the Ray cluster at {head}: {one_line(str(error)).rstrip('. ')}. This machine must be one of "
            "its nodes: run `ray start` here first."
        ) from None


def _check_address(address: str) -> None:
    host, _, port = address.rpartition(":")
    if address != "auto" and (not (host and port.isdecimal() and int(port) < 2**16) or "://" in host):
        raise ConfigError(f"--ray-address is {address!r}; write the head's HOST:PORT, such as 10.0.0.1:6379, or auto.")


def _find_head(address: str) -> str:
    """The address of a head that answers. Ray itself would retry one that is gone, or another program, for minutes."""
    import grpc  # type: ignore[import, unused-ignore]  # it comes with Ray
    from ray._private.gcs_utils import create_gcs_channel
    from ray._private.services import get_ray_address_from_environment

    if address == "auto":
        try:
            address = get_ray_address_from_environment(address, None)
        except ConnectionError:
            raise ConfigError("This machine is in no Ray cluster. Run `ray start` here first.") from None
        _check_address(address)
    with create_gcs_channel(address) as channel:
        try:
            grpc.channel_ready_future(channel).result(_CONNECT_SECONDS)
        except grpc.FutureTimeoutError:
            raise ConfigError(
                f"No Ray head answers at {address}. Run `ray start --head` there, and check the firewall."
            ) from None
    return address
