"""Start a Ray cluster that only this machine can reach, or join one that asks for a token.

Whoever can call a Ray cluster can run any code on it, so neither is ever open. Ray reads some of its settings from the
environment as it is imported, and is therefore imported late.
"""

import logging
import os
import secrets
import socket
from importlib.util import find_spec
from unittest import mock

from strata.errors import ConfigError, one_line

_CONNECT_SECONDS = 5.0
_OBJECT_STORE_BYTES = 1 << 30  # Ray would reserve 30% of the RAM, which the experts need
_QUIET = {"log_to_driver": False, "logging_level": logging.ERROR}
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


def _start_local() -> None:
    import ray

    os.environ.update(_LOCAL_ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32))
    with (
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # it was read when Ray was imported
        # Even with the dashboard and usage statistics off, this process would ask the clouds' metadata addresses.
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        try:
            ray.init("local", include_dashboard=False, object_store_memory=_OBJECT_STORE_BYTES, **_QUIET)
        except Exception as error:  # Ray raises the base class itself
            raise ConfigError(f"Ray cannot start: {one_line(str(error))} Its logs are in /tmp/ray.") from error


def _join(address: str) -> None:
    import ray

    if address != "auto":
        _require_listener(address)
    try:
        ray.init(address, **_QUIET)
    except ray.exceptions.AuthenticationError:
        raise ConfigError(
            f"The Ray cluster at {address} needs its token, and this machine has none or another. Copy "
            "~/.ray/auth_token from the head, and start every node with RAY_AUTH_MODE=token."
        ) from None
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise ConfigError(
            f"Cannot join the Ray cluster at {address}: {one_line(str(error))} This machine must be one of its nodes: "
            "run `ray start` here first."
        ) from None


def _require_listener(address: str) -> None:
    """Ray itself would retry a wrong address for minutes."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16) or "://" in host:
        raise ConfigError(f"--ray-address is {address!r}; write the head's HOST:PORT, such as 10.0.0.1:6379, or auto.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"Nothing answers at {address}: {error}. Run `ray start --head` there, and check the firewall."
        ) from None
