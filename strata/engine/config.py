"""The engine's settings. Only `kv` reaches the logits; the rest change speed and memory."""

from dataclasses import dataclass
from typing import Literal, get_args

from strata.engine.sizes import parse_size
from strata.errors import ConfigError

TableIo = Literal["mmap", "direct", "ram"]
Device = Literal["auto", "cuda", "cpu"]
KvFormat = Literal["int8", "int16"]

DEFAULT_CONTEXT = 8192


@dataclass(frozen=True, slots=True, kw_only=True)
class Config:
    """Each field is the command line's flag of the same name.

    max_context   tokens in the KV cache, which running requests share. None: 8,192, or the model's own if less
    prefill       the most tokens in one step. None: 512 without a GPU, and on one 4,096, or less where VRAM is short
    parallel      requests that run together; the others wait
    expert_cache  "auto" (the memory that is left), a number of experts, or a size such as "4GiB"
    pcie_frac     the share of missed experts that the GPU fetches; numpy computes the others
    vram          a cap on all that the process takes of the GPU, such as "11GiB". "auto": what is free
    ple_io        how the n-gram table is read: through the page cache, past it, or into RAM at the start
    ram           the budget of host memory, such as "8GiB". None: most of what is free
    threads       for numpy. None: every core that the process may use
    """

    device: Device = "auto"
    kv: KvFormat = "int8"
    max_context: int | None = None
    prefill: int | None = None
    parallel: int = 4
    expert_cache: int | str = "auto"
    pcie_frac: float = 1.0
    vram: str = "auto"
    ple_io: TableIo = "mmap"
    ram: str | None = None
    threads: int | None = None

    def __post_init__(self) -> None:
        for flag, word, choices in (
            ("--device", self.device, Device),
            ("--kv", self.kv, KvFormat),
            ("--ple-io", self.ple_io, TableIo),
        ):
            if word not in get_args(choices):
                raise ConfigError(f"{flag} is {word!r}; choose one of {', '.join(get_args(choices))}.")
        for flag, count, most in (
            ("--max-context", self.max_context, 2**24),
            ("--prefill", self.prefill, 2**14),
            ("--parallel", self.parallel, 256),
            ("--threads", self.threads, 1024),
        ):
            if count is not None and not (isinstance(count, int) and 1 <= count <= most):
                raise ConfigError(f"{flag} is {count}; choose a whole number from 1 to {most}.")
        if not 0 <= self.pcie_frac <= 1:
            raise ConfigError(f"--pcie-frac is {self.pcie_frac}; choose a share from 0 to 1.")
        self.ram_bytes()
        self.vram_bytes()
        self.expert_cache_bytes(0, 1)

    def ram_bytes(self) -> int | None:
        return None if self.ram is None else parse_size(self.ram, "--ram")

    def vram_bytes(self) -> int | None:
        return None if self.vram == "auto" else parse_size(str(self.vram), "--vram")

    def expert_cache_bytes(self, all_bytes: int, all_experts: int) -> int | None:
        """The cache asked for, given how many experts there are and their size. None for "auto"."""
        text = str(self.expert_cache).strip()
        if text == "auto":
            return None
        if text.isascii() and text.isdecimal() and len(text) < 16:
            return -(-int(text) * all_bytes // max(all_experts, 1))
        try:
            return parse_size(text, "--expert-cache")
        except ConfigError:
            raise ConfigError(
                f"--expert-cache is {text!r}; choose auto, a number of experts, or a size such as 4GiB."
            ) from None
