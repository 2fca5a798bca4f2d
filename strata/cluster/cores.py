"""Gives each of a machine's replicas its own cores.

A step on numpy waits for the slowest of its threads and helper processes. Left to Linux, those of different replicas
keep taking each other's cores.
"""

import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_SIBLINGS = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"


def physical_cores() -> list[list[int]]:
    """The hardware threads that this process may use, grouped by core."""
    cores: dict[str | int, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(_SIBLINGS.format(cpu))
        cores.setdefault(siblings.read_text() if siblings.exists() else cpu, []).append(cpu)
    return [*cores.values()]


def claim_cores(deployment: str, replicas: int, threads: int) -> socket.socket | None:
    """Split the cores evenly, and keep this process to a part that no other replica of the deployment has claimed.

    The claim is a name in Linux's abstract namespace for sockets. It lasts while the returned socket is open, so a
    killed replica leaves its part to the next. Nothing changes if no part is free, or a part has too few cores.
    """
    if sys.platform != "linux":
        return None
    cpus = [cpu for core in physical_cores() for cpu in core]
    if (size := len(cpus) // replicas) < threads:
        return None
    claim = socket.socket(socket.AF_UNIX)
    for part in range(replicas):
        try:
            claim.bind(f"\0{deployment}-cores-{part}")
        except OSError:
            continue
        for thread in psutil.Process().threads():
            with suppress(ProcessLookupError):  # it has just ended
                os.sched_setaffinity(thread.id, cpus[part * size : (part + 1) * size])
        return claim
    claim.close()
    return None
