"""The GPU that the kernels run on."""

from dataclasses import dataclass

import psutil
import torch

from strata.errors import ConfigError
from strata.gpu.toolchain import can_build_launchers
from strata.kernels.launch import INTERPRETED


@dataclass(frozen=True, slots=True)
class Card:
    """The first CUDA device. Under TRITON_INTERPRET=1 it is host memory, without streams or graphs."""

    name: str
    device: torch.device

    @classmethod
    def open(cls) -> "Card":
        if INTERPRETED:
            return cls("Triton's interpreter", torch.device("cpu"))
        if not torch.cuda.is_available() or torch.version.cuda is None:
            raise ConfigError(
                f"torch {torch.__version__} finds no NVIDIA GPU. Install the driver and a CUDA build of torch that "
                "matches it, or pass --device cpu."
            )
        name = torch.cuda.get_device_name(0)
        if torch.cuda.get_device_capability(0) < (8, 0):
            raise ConfigError(f"The {name} is too old for Triton. Use an RTX 30 series or newer, or pass --device cpu.")
        if not can_build_launchers():
            raise ConfigError(
                "Triton needs a C compiler and Python's headers to reach the GPU. Install them (gcc and python3-dev on "
                "Debian), or pass --device cpu."
            )
        return cls(name, torch.device("cuda", 0))

    @property
    def real(self) -> bool:
        return self.device.type == "cuda"

    def free_bytes(self) -> int:
        if not self.real:
            return int(psutil.virtual_memory().available)
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0]

    def host_words(self, count: int) -> torch.Tensor:
        """int32 host memory that copies to and from the card without blocking."""
        return torch.empty(count, dtype=torch.int32, device="cpu", pin_memory=self.real)

    def wait(self) -> None:
        if self.real:
            torch.cuda.current_stream().synchronize()
