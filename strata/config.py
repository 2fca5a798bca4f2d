"""The engine's settings. Only `kv` reaches the logits, and only that and `spec_accept` reach a seed's tokens."""

import re
import reprlib
from dataclasses import dataclass, fields
from numbers import Real
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from strata.errors import ConfigError
from strata.sizes import parse_size

TableIo = Literal["mmap", "direct", "ram"]
Device = Literal["auto", "cuda", "cpu"]
Acceptance = Literal["match", "reject"]
KvFormat = Literal["int8", "int16"]

DEFAULT_CONTEXT = 8192
MAX_WINDOW = 8  # a token and its drafts

_TYPE_NAMES = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "a string",
    Path: "a Path",
    type(None): "None",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Config:
    """Each field is the command line's flag of the same name. A size is a string with a unit, or a number of bytes.

    devices       in place of `device`, several that share the layers in this order, such as "cuda:0,cuda:1"
    split         their shares of the layers, such as "3,1". None: by their free memory
    max_context   tokens in the KV cache, which running requests share. None: 8,192, or the model's own if less.
                  0: the model's own
    kv_resident   how many of those tokens a GPU keeps in VRAM; the rest are in pinned RAM. None or 0: all
    prefill       the most tokens in one step. None: 512 without a GPU, and on one 4,096, or less where VRAM is short
    parallel      requests that run together; the others wait
    expert_cache  "auto" (the memory that is left), a number of experts, or a size such as "4GiB"; or a list, by device
    pcie_frac     the share of missed experts that the GPU fetches; numpy computes the others
    vram          a cap on all that the process takes of each GPU, such as "11GiB". "auto": what is free
    vram_reserve_mib  free VRAM that is left to other programs. None: 1,536 on a card that a desktop uses, otherwise 0
    ple_io        how the n-gram table is read: through the page cache, past it, or into RAM at the start
    ram           the budget of host memory, such as "8GiB". None: most of what is free
    pin           a cap on the RAM that is pinned for a GPU, such as "1GiB". None: what the system allows, less a
                  reserve if a desktop uses the card
    threads       for numpy. None: every core that the process may use
    prompt_cache  RAM for the prefix cache: "auto", a number of checkpoints, or a size. 0 is off
    mtp           a draft head: a GGUF file, or a checkpoint's folder or id. None: the model's own, if it has one
    spec          the window: a token and its drafts. 0 or 1 is off
    spec_min_p    the confidence that the head needs to draft. Above 1 the head is not loaded
    spec_accept   "match" gives the tokens of plain decoding; "reject" their distribution, and implies `spec_fixed`
    spec_fixed    always draft the whole window, whether or not it pays
    suffix_draft  draft from the text itself after a repeat of this many tokens. 0 is off
    """

    device: Device = "auto"
    devices: str | None = None
    split: str | None = None
    kv: KvFormat = "int8"
    max_context: int | None = None
    kv_pool: int | None = None
    kv_resident: int | None = None
    prefill: int | None = None
    parallel: int = 4
    expert_cache: int | str = "auto"
    pcie_frac: float = 1.0
    vram: int | str = "auto"
    vram_reserve_mib: int | None = None
    ple_io: TableIo = "mmap"
    ram: int | str | None = None
    pin: int | str | None = None
    threads: int | None = None
    prompt_cache: int | str = "auto"
    mtp: str | Path | None = None
    spec: int = 4
    spec_min_p: float = 0.0
    spec_accept: Acceptance = "match"
    spec_fixed: bool = False
    suffix_draft: int = 3

    def __post_init__(self) -> None:
        if str(self.device).startswith("cuda:"):
            raise ConfigError(f"--device is {self.device!r}; choose auto, cuda or cpu, or pass it to --devices.")
        for field in fields(self):
            _require_type(f"--{field.name.replace('_', '-')}", getattr(self, field.name), field.type)
        for flag, count, least, most in (
            ("--max-context", self.max_context, 0, 2**24),
            ("--kv-pool", self.kv_pool, 0, 2**30),
            ("--kv-resident", self.kv_resident, 0, 2**30),
            ("--prefill", self.prefill, 1, 2**14),
            ("--parallel", self.parallel, 1, 256),
            ("--vram-reserve-mib", self.vram_reserve_mib, 0, 2**20),
            ("--threads", self.threads, 1, 1024),
            ("--spec", self.spec, 0, MAX_WINDOW),
            ("--suffix-draft", self.suffix_draft, 0, 64),
        ):
            if count is not None and not least <= count <= most:
                raise ConfigError(f"{flag} is {count}; choose a whole number from {least} to {most}.")
        if not self.spec_min_p >= 0:
            raise ConfigError(f"--spec-min-p is {self.spec_min_p}; choose 0 to 1, or more to turn the head off.")
        if not 0 <= self.pcie_frac <= 1:
            raise ConfigError(f"--pcie-frac is {self.pcie_frac}; choose a share from 0 to 1.")
        self.ram_bytes()
        self.pin_bytes()
        self.vram_bytes()
        self.split_shares()
        self.expert_caches()
        self.prompt_cache_bytes(1)

    def context(self, trained: int) -> int:
        """The tokens of context for a model that was trained for so many."""
        if self.max_context is None:
            return min(trained, DEFAULT_CONTEXT)
        return self.max_context or trained

    def device_names(self) -> list[str]:
        """Those of `devices`, each "cpu" or "cuda:N". There are none if `device` decides."""
        if self.devices is None:
            return []
        if self.device != "auto":
            raise ConfigError(f"--device {self.device} and --devices cannot be used together. Keep one of them.")
        names = ["cuda:0" if name == "cuda" else name for name in _items(self.devices)]
        for name in names:
            if not re.fullmatch("cpu|cuda:(0|[1-9][0-9]{0,2})", name):
                raise ConfigError(f"--devices names {name!r}; list cpu or cuda:N with commas, such as cuda:0,cuda:1.")
        return names

    def split_shares(self) -> list[float] | None:
        count = len(self.device_names())
        if self.split is None:
            return None
        shares = [float(own) if re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})?", own) else 0 for own in _items(self.split)]
        if not all(shares):
            raise ConfigError(f"--split is {self.split!r}; list numbers above 0 with commas, such as 3,1.")
        _require_one_each("--split", len(shares), count)
        return shares

    def expert_caches(self) -> list[str]:
        """One amount, or one for each device."""
        if len(amounts := _items(self.expert_cache)) > 1:
            _require_one_each("--expert-cache", len(amounts), len(self.device_names()))
        for amount in amounts:
            _amount("--expert-cache", amount, "experts", 0, 1)
        return amounts

    def gpu_flags(self) -> list[str]:
        """Those that are set, and that only a GPU heeds."""
        given = {
            "--vram": self.vram != "auto",
            "--vram-reserve-mib": bool(self.vram_reserve_mib),
            "--pin": self.pin is not None,
            "--kv-resident": bool(self.kv_resident),
            "--pcie-frac": self.pcie_frac < 1,
        }
        return [flag for flag in given if given[flag]]

    def ram_bytes(self) -> int | None:
        return None if self.ram is None else _bytes("--ram", self.ram)

    def pin_bytes(self) -> int | None:
        if self.pin is None:
            return None
        return 0 if str(self.pin).strip() == "0" else _bytes("--pin", self.pin)

    def vram_bytes(self) -> int | None:
        return None if self.vram == "auto" else _bytes("--vram", self.vram)

    def expert_cache_bytes(self, all_bytes: int, all_experts: int) -> int | None:
        """The cache asked for, given how many experts there are and their size. None for "auto"."""
        return _amount("--expert-cache", self.expert_cache, "experts", all_bytes, max(all_experts, 1))

    def prompt_cache_bytes(self, checkpoint: int) -> int | None:
        """The prefix cache asked for, given a checkpoint's size. None for "auto"."""
        return _amount("--prompt-cache", self.prompt_cache, "checkpoints", checkpoint, 1)

    @property
    def uses_head(self) -> bool:
        return self.spec > 1 and self.spec_min_p <= 1


def _require_type(flag: str, value: object, annotation: Any) -> None:
    """Refuse a value that its field's annotation, which is a Literal, a class or a union of classes, does not allow."""
    allowed = get_args(annotation) or (annotation,)
    if get_origin(annotation) is Literal:
        if not (isinstance(value, str) and value in allowed):
            raise ConfigError(f"{flag} is {reprlib.repr(value)}; choose one of {', '.join(allowed)}.")
        return
    classes = tuple(Real if kind is float else kind for kind in allowed)
    if not isinstance(value, classes) or (isinstance(value, bool) and bool not in allowed):
        raise ConfigError(
            f"{flag} is {reprlib.repr(value)}; give {' or '.join(map(_TYPE_NAMES.__getitem__, allowed))}."
        )


def _bytes(flag: str, size: int | str) -> int:
    if isinstance(size, str):
        return parse_size(size, flag)
    if size < 0:
        raise ConfigError(f"{flag} is {size}; give a number of bytes, or a size such as 4GiB.")
    return size


def _items(listed: int | str) -> list[str]:
    return [item.strip() for item in str(listed).split(",")]


def _require_one_each(flag: str, values: int, devices: int) -> None:
    if values != devices:
        raise ConfigError(f"{flag} lists {values}, but --devices names {devices or 'none'}. Give one for each device.")


def _amount(flag: str, value: int | str, things: str, size: int, count: int) -> int | None:
    """Bytes, from a size or from a number of things, `count` of which take `size`. None for "auto"."""
    if (text := str(value).strip()) == "auto":
        return None
    if text.isascii() and text.isdecimal() and len(text) < 16:
        return -(-int(text) * size // count)
    try:
        return parse_size(text, flag)
    except ConfigError:
        raise ConfigError(f"{flag} is {text!r}; choose auto, a number of {things}, or a size such as 4GiB.") from None
