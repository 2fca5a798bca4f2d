"""A GPU that the kernels run on."""

import ctypes
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil
import torch
import triton

from strata.errors import NO_ROOM, ConfigError, FatalError, OutOfMemoryError, out_of_ram, ram_errors
from strata.gpu import amd, driver
from strata.gpu.runtime import runtime
from strata.kernels.launch import AMD, INTERPRETED

_CONTEXT_BYTES, _STACK_BYTES = 320 << 20, 1 << 10
_CUDA_ERROR = re.compile(r"(?:(?:CUDA|HIP)(?: driver)? error|Triton Error \[(?:CUDA|HIP)\]): (.*)")


@dataclass(frozen=True, slots=True)
class GpuDevice:
    """A device that torch calls "cuda": NVIDIA's, or AMD's under ROCm.

    Under TRITON_INTERPRET=1 it is host memory, without streams or graphs.
    """

    name: str
    device: torch.device

    @classmethod
    def open(cls, index: int = 0) -> "GpuDevice":
        if INTERPRETED:
            return cls("Triton's interpreter", torch.device("cpu"))
        if not torch.cuda.is_available():
            raise ConfigError(f"{_why_no_gpu()}, or pass --device cpu.")
        if index >= (count := torch.cuda.device_count()):
            raise ConfigError(
                f"--devices names cuda:{index}, but torch finds only {', '.join(f'cuda:{i}' for i in range(count))}. "
                f"Choose from those, or check {'HIP' if AMD else 'CUDA'}_VISIBLE_DEVICES."
            )
        name = torch.cuda.get_device_name(index)
        if AMD:
            if not amd.is_supported(architecture := torch.cuda.get_device_properties(index).gcnArchName):
                raise ConfigError(
                    f"The {name} is a {architecture}, and of AMD's GPUs only RDNA3 and RDNA4 are supported. "
                    "Choose another with --devices or HIP_VISIBLE_DEVICES, or pass --device cpu."
                )
        elif torch.cuda.get_device_capability(index) < (8, 0):
            raise ConfigError(f"The {name} is too old for Triton. Use an RTX 30 series or newer, or pass --device cpu.")
        if not driver.can_build_launchers():
            raise ConfigError(
                "Triton needs a C compiler and Python's headers to reach the GPU. Install them (gcc and python3-dev on "
                "Debian), or pass --device cpu."
            )
        return cls(name, torch.device("cuda", index))

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def has_pdl(self) -> bool:
        return self.is_cuda and not AMD and torch.cuda.get_device_capability(self.device) >= (9, 0)

    def drives_display(self) -> bool:
        if not self.is_cuda:
            return False
        gpu: Any = torch.cuda.get_device_properties(self.device)  # torch's stubs lack the PCI address
        if AMD:
            return amd.drives_display(f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0")
        return driver.drives_display(f"GPU-{gpu.uuid}")

    def identity(self) -> dict[str, str]:
        """The card, and the software between it and the kernels' source."""
        identity = {"card": self.name, "triton": triton.__version__, "torch": str(torch.__version__)}
        if self.is_cuda:
            identity |= {"uuid": str(torch.cuda.get_device_properties(self.device).uuid), "driver": runtime().version()}
        return identity

    def free_bytes(self) -> int:
        if not self.is_cuda:
            return int(psutil.virtual_memory().available)
        with vram_errors():  # the first call makes the context, for which a full GPU has no room
            torch.cuda.empty_cache()
            return torch.cuda.mem_get_info(self.device)[0]

    def overhead_bytes(self) -> int:
        """What this process holds before it allocates anything.

        Drivers do not tell one process's share everywhere. So this is all that is in use, unless that is more than a
        context takes: its fixed part, and a stack for every thread that the GPU can run.
        """
        if not self.is_cuda:
            return 0
        gpu = torch.cuda.get_device_properties(self.device)
        free, total = torch.cuda.mem_get_info(self.device)
        stacks = gpu.multi_processor_count * gpu.max_threads_per_multi_processor * _STACK_BYTES
        return int(min(total - free, _CONTEXT_BYTES + stacks))

    def limit(self, size: int | None) -> None:
        """Keep torch to `size` more bytes. It then gives up blocks that it has cached, rather than take new ones."""
        if self.is_cuda:
            total = torch.cuda.mem_get_info(self.device)[1]
            share = 1.0 if size is None else (torch.cuda.memory_reserved(self.device) + size) / total
            torch.cuda.set_per_process_memory_fraction(min(share, 1.0), self.device)

    def host_words(self, count: int) -> torch.Tensor:
        return self.host_zeros((count,), torch.int32)

    def host_zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Host memory that copies to and from the GPU without blocking, unless the system refuses to pin it."""
        if self.is_cuda:
            with suppress(RuntimeError):  # systems word that in many ways, and any other fault will show again
                return torch.zeros(shape, dtype=dtype, device="cpu", pin_memory=True)
        return torch.zeros(shape, dtype=dtype, device="cpu")

    def copier(self) -> Callable[[int, int, int], object]:
        """A function of (target, source, bytes) that starts a copy between raw addresses on the current stream."""
        if not self.is_cuda:
            return ctypes.memmove
        return partial(runtime().copy, torch.cuda.current_stream(self.device).cuda_stream)

    def wait(self) -> None:
        if self.is_cuda:
            torch.cuda.current_stream(self.device).synchronize()  # without the device, torch looks for one


def _why_no_gpu() -> str:
    if AMD or (amd.has_gpu() and not driver.has_gpu()):
        return amd.why_no_gpu(torch.__version__, torch.version.hip)
    return driver.why_no_gpu(torch.__version__, torch.version.cuda)


def made_current(device: torch.device) -> AbstractContextManager[object]:
    """Triton's launches and torch's new streams go to the current device, of which each thread has its own."""
    return torch.cuda.device(device.index if device.type == "cuda" else -1)


@contextmanager
def vram_errors() -> Iterator[None]:
    """Turn the errors of torch and Triton into ours. Most have no class of their own, so we go by their messages.

    A CUDA error other than a lack of memory is fatal: it spoils the context, and only a new process gets another.
    """
    try:
        with ram_errors():
            yield
    except RuntimeError as error:
        cuda = _CUDA_ERROR.match(str(error))
        if isinstance(error, torch.OutOfMemoryError) or (cuda and "out of memory" in cuda[1]):
            raise OutOfMemoryError(
                "The GPU ran out of memory; another program may have taken some. Close it, or lower --vram, "
                "--expert-cache, --kv-pool, --max-context or --prefill."
            ) from error
        if cuda:
            raise FatalError(
                f"The GPU failed ({cuda[1].strip()}), and this process cannot use it again. "
                "Start again; if it recurs, check the driver and the GPU, or pass --device cpu."
            ) from error
        if "DefaultCPUAllocator" in str(error):
            raise out_of_ram() from error
        raise
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise ConfigError(
            f"Triton cannot write its compiled kernels: {error.strerror}. "
            "Make room, or set TRITON_CACHE_DIR and TMPDIR to folders that you can write."
        ) from error
