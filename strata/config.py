"""The settings of the engine and of the sampler. Each is declared here alone, and becomes a flag of the same name."""
# ruff: noqa: RUF009  (`setting` returns a dataclass field)

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

from strata.errors import ConfigError, RequestError
from strata.settings import check_settings, setting
from strata.sizes import parse_size

TableIo = Literal["mmap", "direct", "ram"]
Device = Literal["auto", "cuda", "cpu"]
AcceptRule = Literal["match", "reject"]
KvFormat = Literal["int8", "int16"]
PoolingSetting = Literal["auto", "last", "mean", "first", "rank"]

DEFAULT_CONTEXT = 8192
DEFAULT_DISK = "16GiB"
MAX_REPLICAS = 1024
MAX_ROPE_SCALE = 128
MAX_TOKENS = 2**24  # that a setting may give as a context
MAX_IMAGE_TOKENS = 2**14  # that a setting may give for one image
MAX_WINDOW = 8  # a token and its drafts

_speculation = partial(setting, panel="Speculation")
_images = partial(setting, panel="Images")


@dataclass(frozen=True, slots=True, kw_only=True)
class Config:
    """An engine's settings.

    Only `kv`, `rope_scale`, `yarn_orig_ctx` and the settings for images change the logits. Only those and
    `spec_accept` change a seed's tokens.
    A size is a string with a unit. For `ram`, `vram`, `pin` and `prompt_cache_disk` it may also be a number of bytes.
    """

    device: Device = setting("auto", "NAME", "auto, cuda or cpu.")
    devices: str | None = setting(None, "LIST", "Devices that share the layers, as cuda:0,cuda:1 or cuda,cuda@HOST.")
    split: str | None = setting(None, "LIST", "Each device's share of the layers, as 3,1. Unset: by free memory.")
    ray_address: str | None = setting(None, "HOST:PORT", "The head of the Ray cluster to join, or auto.")
    kv: KvFormat = setting("int8", "FORMAT", "int8 or int16, for the KV cache. It changes the logits.")
    max_context: int | None = setting(
        None,
        "N",
        f"Tokens in a request; 0 is the model's limit. Unset: up to {DEFAULT_CONTEXT}; for score, the input's.",
        (0, MAX_TOKENS),
    )
    rope_scale: float | None = setting(
        None,
        "F",
        "Stretch the model's limit F times by YaRN; 1 is off. It changes the logits. Unset: as the model's file says.",
        (1, MAX_ROPE_SCALE),
    )
    yarn_orig_ctx: int | None = setting(
        None, "N", "The context that --rope-scale stretches. Unset: as the model's file says.", (1, MAX_TOKENS)
    )
    kv_pool: int | None = setting(
        None, "N", "Tokens in the KV cache, which running requests share. Unset or 0: one context.", (0, 2**30)
    )
    kv_resident: int | None = setting(
        None, "N", "Tokens of the KV cache in VRAM; the rest are in pinned RAM. Unset or 0: all.", (0, 2**30)
    )
    prefill: int | None = setting(None, "N", "The most tokens in one step. Unset: as suits the device.", (1, 2**14))
    parallel: int = setting(4, "N", "Requests that run together; the others wait.", (1, 256))
    expert_cache: int | str = setting("auto", "SIZE", "auto, a number of experts or a size; or a list, by device.")
    pcie_frac: float = setting(1.0, "F", "The share of missed experts that the GPU computes, and not the CPU.", (0, 1))
    vram: int | str = setting("auto", "SIZE", "A cap on the whole use of each GPU, such as 11GiB, or auto.")
    vram_reserve_mib: int | None = setting(
        None, "N", "Free VRAM to leave alone. Unset: 1536 if a desktop uses the GPU, otherwise 0.", (0, 2**20)
    )
    ple_io: TableIo = setting("mmap", "MODE", "How the n-gram table is read: mmap, direct or ram.")
    ram: int | str | None = setting(None, "SIZE", "The RAM budget, such as 8GiB. Unset: most of what is free.")
    pin: int | str | None = setting(None, "SIZE", "A cap on pinned RAM, such as 1GiB. Unset: what is safe.")
    threads: int | None = setting(None, "N", "CPU threads. Unset: one for each core.", (1, 1024))
    prompt_cache: int | str = setting(
        "auto", "SIZE", "RAM for the prefix cache: auto, a number of checkpoints or a size; 0 is off."
    )
    prompt_cache_dir: str | Path | None = setting(
        None, "DIR", "Keep the prefix cache in this folder too, so that conversations outlast a restart."
    )
    prompt_cache_disk: int | str | None = setting(None, "SIZE", f"A cap on that folder's size. Unset: {DEFAULT_DISK}.")
    pooling: PoolingSetting = setting(
        "auto", "KIND", "last, mean or first for embeddings, or rank to rerank. auto: the file's, or else last."
    )
    mtp: str | Path | None = _speculation(None, "HEAD", "A draft head: a GGUF file, or a Hugging Face checkpoint.")
    spec: int = _speculation(4, "N", f"Draft up to N - 1 tokens; {MAX_WINDOW} at most, 0 is off.", (0, MAX_WINDOW))
    spec_min_p: float = _speculation(0.0, "P", "The head drafts only at this confidence; over 1 is off.", (0, math.inf))
    spec_accept: AcceptRule = _speculation("match", "RULE", "match keeps a seed's text; reject only its distribution.")
    spec_fixed: bool = _speculation(False, None, "Always draft the whole window, even where that is slower.")
    suffix_draft: int = _speculation(3, "N", "Draft from the text after a repeat of N tokens; 0 is off.", (0, 64))
    vision: bool = _images(False, None, "Take images, with the encoder beside the model or in its repository.")
    mmproj: str | Path | None = _images(None, "FILE", "Take images, with this vision encoder.")
    image_min_tokens: int | None = _images(
        None, "N", "A smaller image is enlarged to so many tokens. Unset: 64.", (1, MAX_IMAGE_TOKENS)
    )
    image_max_tokens: int | None = _images(
        None, "N", "A larger image is shrunk to so many tokens. Unset: 4096.", (1, MAX_IMAGE_TOKENS)
    )

    def __post_init__(self) -> None:
        if str(self.device).startswith("cuda:"):
            raise ConfigError(f"--device is {self.device!r}; choose auto, cuda or cpu, or pass it to --devices.")
        check_settings(self, ConfigError, by_flag=True)
        if self.yarn_orig_ctx and not self.rope_scale:
            raise ConfigError("--yarn-orig-ctx has no effect without --rope-scale. Give both, or neither.")
        if self.prompt_cache_disk is not None and not self.prompt_cache_dir:
            raise ConfigError("--prompt-cache-disk has no effect without --prompt-cache-dir. Give both, or neither.")
        # Parse every size and list now, so that a bad one is refused before a model is fetched.
        self.ram_bytes()
        self.pin_bytes()
        self.vram_bytes()
        self.split_shares()
        self.expert_caches()
        self.prompt_cache_bytes(1)
        self.disk_bytes()

    def context(self, trained: int) -> int:
        """The context length for a model whose trained context is `trained` tokens."""
        if self.max_context is None:
            return min(trained, DEFAULT_CONTEXT)
        return self.max_context or trained

    def device_names(self) -> list[str]:
        """The entries of `devices`, each "cpu" or "cuda:N", with "@HOST" if it is in a cluster. Empty if unset."""
        if self.devices is None:
            return []
        if self.device != "auto":
            raise ConfigError(f"--device {self.device} and --devices cannot be used together. Keep one of them.")
        names = [re.sub("^cuda(?=@|$)", "cuda:0", name) for name in _items(self.devices)]
        for name in names:
            if not re.fullmatch(r"(cpu|cuda:(0|[1-9][0-9]{0,2}))(@[\w.:-]+)?", name):
                raise ConfigError(
                    f"--devices names {name!r}; list cpu or cuda:N with commas, such as cuda:0,cuda:1. Add @ and an "
                    "address for a device of another machine."
                )
        return names

    @property
    def spans_machines(self) -> bool:
        return any("@" in name for name in self.device_names())

    @property
    def pipelined(self) -> bool:
        """Whether the model runs as stages, each in a process of its own."""
        return len(self.device_names()) > 1 or self.spans_machines

    def split_shares(self) -> list[float] | None:
        count = len(self.device_names())
        if self.split is None:
            return None
        shares = [float(item) if re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})?", item) else 0 for item in _items(self.split)]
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
        """The flags that are set and have no effect without a GPU."""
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

    def disk_bytes(self) -> int:
        return _bytes("--prompt-cache-disk", DEFAULT_DISK if self.prompt_cache_disk is None else self.prompt_cache_disk)

    @property
    def uses_head(self) -> bool:
        return self.spec > 1 and self.spec_min_p <= 1


@dataclass(frozen=True, slots=True, kw_only=True)
class SamplingSettings:
    """The fields of `Sampling`, in the order in which they apply. Each is also a field of the server's APIs.

    They are apart from that class so that the command line can list them without importing numpy.
    """

    logit_bias: Mapping[int, float] = field(default_factory=dict)  # by token id, from -100 to 100; -100 bans it
    repeat_penalty: float = setting(1.0, "F", "Damp the logits of recent tokens; 1 is off.", (0.01, 100))
    frequency_penalty: float = setting(0.0, "F", "Subtract this for each recent use of a token.", (-100, 100))
    presence_penalty: float = setting(0.0, "F", "Subtract this once from each recent token.", (-100, 100))
    penalty_last_n: int = setting(64, "N", "How many of the answer's tokens are recent; -1 is all.", (-1, 2**31 - 1))
    top_k: int = setting(0, "N", "Keep this many of the likeliest tokens; 0 is off.", (0, 2**31 - 1))
    top_p: float = setting(1.0, "F", "Keep the likeliest tokens up to this share; 1 is off.", (0, 1))
    min_p: float = setting(0.0, "F", "Keep tokens this likely relative to the best; 0 is off.", (0, 1))
    temperature: float = setting(1.0, "F", "0 is greedy.", (0, 10**6), flags=("--temperature", "--temp"))
    seed: int | None = setting(None, "N", "Repeat an answer. Unset: one is drawn and reported.", (0, 2**64 - 1))

    def __post_init__(self) -> None:
        check_settings(self, RequestError, by_flag=False)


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
