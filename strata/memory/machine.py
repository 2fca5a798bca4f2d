"""What this machine has to offer: host memory, GPUs that Triton can use, and what a desktop needs of both."""

import os
import platform
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from strata.config import Config, Device
from strata.errors import ConfigError
from strata.gpu import amd, driver

if TYPE_CHECKING:
    from strata.gpu.device import GpuDevice

_CGROUP = Path("/sys/fs/cgroup")
_DESKTOP_VRAM_MIB = 1536  # for windows that open later. A desktop that finds no VRAM freezes
_DESKTOP_RAM_BYTES = 4 << 30  # of the free RAM, which stays unpinned so that the system can still page
WSL_REMEDY = (
    "WSL gets half of Windows' RAM by default: raise `memory=` under `[wsl2]` in %UserProfile%\\.wslconfig, then run "
    "`wsl --shutdown`."
)


@dataclass(frozen=True, slots=True)
class Machine:
    """Another machine of the cluster."""

    address: str
    free_ram: int
    cores: int


@dataclass(frozen=True, slots=True)
class DeviceInfo:
    """Where layers can run: numpy, or a GPU with `free_vram` bytes beside the `overhead` that the process holds."""

    name: str  # as --devices has it
    gpu: "GpuDevice | None" = None
    free_vram: int | None = None
    overhead: int = 0
    desktop: bool = False  # whether a desktop shares the GPU
    machine: Machine | None = None  # None: this one

    @property
    def title(self) -> str:
        title = self.gpu.name if self.gpu else "cpu"
        return f"{title} at {self.machine.address}" if self.machine else title

    def reserve_mib(self, config: Config) -> int:
        """The free VRAM that is left to other programs."""
        if config.vram_reserve_mib is not None:
            return config.vram_reserve_mib
        return _DESKTOP_VRAM_MIB if self.desktop else 0


def find_devices(config: Config) -> list[DeviceInfo]:
    """One for each of `devices`, or else the one that `device` means."""
    if not (names := config.device_names()):
        gpu = find_gpu(config.device)
        if not gpu and config.device == "auto" and (unused := config.gpu_flags()):
            warnings.warn(f"No GPU is in use, so these do nothing: {', '.join(unused)}.", stacklevel=1)
        return [_measure("cuda:0" if gpu else "cpu", gpu)]
    gpus = {name: None if name == "cpu" else _open_gpu(int(name.removeprefix("cuda:"))) for name in names}
    devices = {name: _measure(name, gpu) for name, gpu in gpus.items()}
    return [devices[name] for name in names]


def with_pin_reserve(config: Config, devices: Sequence[DeviceInfo], free_ram: int) -> Config:
    """Beside a desktop, and without `--pin`, part of the free RAM stays unpinned: 4 GiB, or half if that is less."""
    if config.pin is not None or not any(device.desktop for device in devices):
        return config
    return replace(config, pin=free_ram - min(_DESKTOP_RAM_BYTES, free_ram // 2))


def under_wsl() -> bool:
    """A container there has only the kernel's name to go by, and a custom kernel only the variable."""
    return "microsoft" in platform.release().lower() or "WSL_DISTRO_NAME" in os.environ


def free_ram() -> int:
    """Bytes that can be taken without swapping, within a container's limit if there is one."""
    free = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError, KeyError):  # no cgroup, or no limit
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        held = int(used["anon"]) + int(used.get("shmem", 0))  # another engine's decoded weights are shared memory
        free = min(free, int((_CGROUP / "memory.max").read_text()) - held)
    return free


def find_gpu(device: Device) -> "GpuDevice | None":
    """The GPU to run on, or None for numpy. torch is imported only where there may be one."""
    if device == "cpu" or (device == "auto" and not (driver.has_gpu() or amd.has_gpu())):
        return None
    try:
        return _open_gpu()
    except ConfigError as error:
        if device == "cuda":
            raise
        warnings.warn(f"Running on the CPU. {error}", stacklevel=2)
        return None


def _measure(name: str, gpu: "GpuDevice | None") -> DeviceInfo:
    if not gpu:
        return DeviceInfo(name)
    desktop = gpu.is_cuda and (under_wsl() or gpu.drives_display())  # WSL cannot see Windows' displays
    return DeviceInfo(name, gpu, gpu.free_bytes(), gpu.overhead_bytes(), desktop)


def _open_gpu(index: int = 0) -> "GpuDevice":
    try:
        from strata.gpu.device import GpuDevice
    except ImportError as error:
        raise ConfigError(f"The GPU back end cannot be imported ({error}). Install it, or pass --device cpu.") from None
    return GpuDevice.open(index)
