"""What this machine has to offer: host memory, and GPUs that Triton can use."""

import ctypes
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from strata.engine.config import Config, Device
from strata.errors import ConfigError

if TYPE_CHECKING:
    from strata.gpu.card import Card

_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True, slots=True)
class Site:
    """Where layers can run: numpy, or a card with `free_vram` bytes beside the `overhead` that the process holds."""

    name: str  # as --devices has it
    card: "Card | None" = None
    free_vram: int | None = None
    overhead: int = 0

    @property
    def title(self) -> str:
        return self.card.name if self.card else "cpu"


def find_sites(config: Config) -> list[Site]:
    """One for each of `devices`, or else the one that `device` means."""
    if not (names := config.device_names()):
        card = find_card(config.device)
        if not card and config.device == "auto" and (idle := config.gpu_flags()):
            warnings.warn(f"No GPU is in use, so these do nothing: {', '.join(idle)}.", stacklevel=1)
        return [_measure("cuda:0" if card else "cpu", card)]
    cards = {name: None if name == "cpu" else _open_card(int(name.removeprefix("cuda:"))) for name in names}
    sites = {name: _measure(name, card) for name, card in cards.items()}
    return [sites[name] for name in names]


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


def _measure(name: str, card: "Card | None") -> Site:
    return Site(name, card, card.free_bytes(), card.overhead_bytes()) if card else Site(name)


def _open_card(index: int = 0) -> "Card":
    try:
        from strata.gpu.card import Card
    except ImportError as error:
        raise ConfigError(f"The GPU back end cannot be imported ({error}). Install it, or pass --device cpu.") from None
    return Card.open(index)


def _has_driver() -> bool:
    try:
        return bool(ctypes.CDLL("libcuda.so.1").cuInit(0) == 0)
    except OSError:
        return False
