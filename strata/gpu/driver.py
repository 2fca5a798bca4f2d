"""Whether NVIDIA's driver and a GPU can be reached. Neither torch nor Triton is imported."""

import ctypes
import os
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

CUDA, _NVML = "libcuda.so.1", "libnvidia-ml.so.1"
_NO_DEVICE = 100
_NEEDS_REBOOT = (803, 804)  # the kernel module and the driver's libraries are of different versions
_FIRST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version


def has_gpu() -> bool:
    """Whether there is a GPU, even one that its driver cannot start: that is worth a warning."""
    return _start() not in (None, _NO_DEVICE)


def why_no_gpu(torch_version: str, torch_cuda: str | None) -> str:
    """The cause and the remedy, if a torch that was built for CUDA `torch_cuda` finds no GPU. It has no full stop."""
    if (status := _start()) is None:
        return f"torch {torch_version} finds no NVIDIA GPU, because no driver is installed ({CUDA}). Install it"
    if status == _NO_DEVICE:
        return "The driver finds no NVIDIA GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES"
    if status in _NEEDS_REBOOT:
        return "NVIDIA's driver and its kernel module do not match, as happens after an update. Restart the machine"
    if status:
        return f"NVIDIA's driver does not start (CUDA error {status}). Check nvidia-smi, restart the machine"
    if torch_cuda is None:
        return f"torch {torch_version} was built without CUDA. Install a CUDA build from pytorch.org"
    version, needed = ctypes.c_int(), int(torch_cuda.partition(".")[0])
    ctypes.CDLL(CUDA).cuDriverGetVersion(ctypes.byref(version))
    major, minor = divmod(version.value // 10, 100)
    if major >= needed:
        return f"torch {torch_version} cannot use the GPU that the driver finds. Install torch again"
    release = f" to {_FIRST_DRIVERS[needed]} or newer" if needed in _FIRST_DRIVERS else ""
    return (
        f"The NVIDIA driver is too old: it supports CUDA {major}.{minor}, and torch {torch_version} needs CUDA "
        f"{needed}. Update the driver{release}, or install a build of torch for CUDA {major} from pytorch.org"
    )


def can_build_launchers() -> bool:
    """Triton builds a small C extension to call the driver."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return bool(compiler) and Path(sysconfig.get_path("include"), "Python.h").exists()


def drives_display(uuid: str) -> bool:
    """Whether a display keeps its memory on this GPU, which nvidia-smi shows as `Disp.A`."""
    with _nvml() as nvml:
        handle, active = ctypes.c_void_p(), ctypes.c_int()
        if not nvml or nvml.nvmlDeviceGetHandleByUUID(uuid.encode(), ctypes.byref(handle)):
            return False
        return not nvml.nvmlDeviceGetDisplayActive(handle, ctypes.byref(active)) and bool(active.value)


def release() -> str:
    """The driver's version, such as 580.65.06. It is empty if the driver does not tell."""
    text = ctypes.create_string_buffer(80)
    with _nvml() as nvml:
        if nvml:
            nvml.nvmlSystemGetDriverVersion(text, len(text))
    return text.value.decode()


@contextmanager
def _nvml() -> Iterator[ctypes.CDLL | None]:
    """NVIDIA's management library, if it starts."""
    try:
        nvml = ctypes.CDLL(_NVML)
    except OSError:  # a container that was given the GPU for compute alone
        nvml = None
    if not nvml or nvml.nvmlInit_v2():
        yield None
        return
    try:
        yield nvml
    finally:
        nvml.nvmlShutdown()


def _start() -> int | None:
    """CUDA's status on starting the driver, which is 0 if all is well. None if there is no driver."""
    try:
        return int(ctypes.CDLL(CUDA).cuInit(0))
    except OSError:
        return None
