"""What this machine has to offer: host memory, and a GPU that Triton can use."""

import ctypes
import warnings
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from strata.engine.config import Device
from strata.errors import ConfigError

if TYPE_CHECKING:
    from strata.gpu.card import Card

_CGROUP = Path("/sys/fs/cgroup")


def free_ram() -> int:
    """Bytes that can be taken without swapping, within a container's limit if there is one."""
    free = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError, KeyError):  # no cgroup, or no limit
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())["anon"]
        free = min(free, int((_CGROUP / "memory.max").read_text()) - int(used))
    return free


def find_card(device: Device) -> "Card | None":
    """The GPU to run on, or None for numpy. torch is imported only where there may be one."""
    if device == "cpu" or (device == "auto" and not _has_driver()):
        return None
    try:
        return _open_card()
    except ConfigError as error:
        if device == "cuda":
            raise
        warnings.warn(f"Running on the CPU. {error}", stacklevel=2)
        return None


def _open_card() -> "Card":
    try:
        from strata.gpu.card import Card
    except ImportError as error:
        raise ConfigError(f"The GPU back end cannot be imported ({error}). Install it, or pass --device cpu.") from None
    return Card.open()


def _has_driver() -> bool:
    try:
        return bool(ctypes.CDLL("libcuda.so.1").cuInit(0) == 0)
    except OSError:
        return False
