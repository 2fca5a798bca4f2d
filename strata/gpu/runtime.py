"""The few calls to NVIDIA's driver, or to AMD's HIP, that torch does not offer."""

import ctypes
import platform
from collections.abc import Callable
from functools import cache

import torch

from strata.gpu import driver
from strata.kernels.launch import AMD

_PORTABLE_AND_MAPPED = 3


class Cuda:
    """The driver's own calls. Unlike those of CUDA's runtime, they leave no error behind when they fail."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL(driver.CUDA)
        self._memcpy = self._library.cuMemcpyAsync
        self._memcpy.argtypes = ctypes.c_uint64, ctypes.c_uint64, ctypes.c_size_t, ctypes.c_void_p

    def version(self) -> str:
        return f"NVIDIA {driver.release()}, CUDA {_number(self._library.cuDriverGetVersion)}"

    def copy(self, stream: int, target: int, source: int, size: int) -> None:
        """Start a copy. The driver knows from each address whether it is in VRAM or in RAM."""
        if status := self._memcpy(target, source, size, stream):
            raise RuntimeError(f"CUDA driver error: a copy failed with status {status}")

    def pin(self, start: int, size: int) -> bool:
        return not self._library.cuMemHostRegister_v2(
            ctypes.c_void_p(start), ctypes.c_size_t(size), _PORTABLE_AND_MAPPED
        )

    def unpin(self, start: int) -> None:
        self._library.cuMemHostUnregister(ctypes.c_void_p(start))

    def mapped(self, start: int) -> int:
        """The address at which the GPU reads pinned memory, or 0."""
        address = ctypes.c_uint64()
        status = self._library.cuMemHostGetDevicePointer_v2(ctypes.byref(address), ctypes.c_void_p(start), 0)
        return 0 if status else address.value


class Hip:
    """The same calls, to the copy of HIP that torch has loaded. Another copy would not know torch's streams."""

    _BY_ADDRESS = 4  # hipMemcpyDefault

    def __init__(self) -> None:
        self._library = ctypes.CDLL(torch._C.__file__)  # a symbol is also looked up in a library's dependencies
        self._memcpy = self._library.hipMemcpyAsync
        self._memcpy.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p

    def version(self) -> str:
        """AMD's driver is a part of Linux."""
        return f"Linux {platform.release()}, HIP {_number(self._library.hipRuntimeGetVersion)}"

    def copy(self, stream: int, target: int, source: int, size: int) -> None:
        if status := self._memcpy(target, source, size, self._BY_ADDRESS, stream):
            raise RuntimeError(f"HIP error: a copy failed with status {status}")

    def pin(self, start: int, size: int) -> bool:
        status = self._library.hipHostRegister(ctypes.c_void_p(start), ctypes.c_size_t(size), _PORTABLE_AND_MAPPED)
        return self._succeeded(status)

    def unpin(self, start: int) -> None:
        self._succeeded(self._library.hipHostUnregister(ctypes.c_void_p(start)))

    def mapped(self, start: int) -> int:
        address = ctypes.c_uint64()
        status = self._library.hipHostGetDevicePointer(ctypes.byref(address), ctypes.c_void_p(start), 0)
        return address.value if self._succeeded(status) else 0

    def _succeeded(self, status: int) -> bool:
        """HIP keeps an error until it is read, and torch would take it for that of its own next launch."""
        if status:
            self._library.hipGetLastError()
        return not status


@cache
def runtime() -> Cuda | Hip:
    return Hip() if AMD else Cuda()


def _number(query: Callable[[object], int]) -> int:
    number = ctypes.c_int()
    query(ctypes.byref(number))
    return number.value
