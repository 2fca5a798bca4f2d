"""The sampler that a model's file recommends, in its `general.sampling` keys."""

import re
from typing import Any

from strata.formats.metadata import Metadata, unsupported, warn_of_unknown

_PREFIX = "general.sampling."
_KNOWN = frozenset(
    {"top_k", "top_p", "min_p", "temp", "penalty_repeat", "penalty_last_n", "sequence"}
    | {"xtc_probability", "xtc_threshold", "mirostat", "mirostat_tau", "mirostat_eta"}
)
# Strata's samplers in order, by llama.cpp's names without "_" or "-", each with its setting and the value for off.
_SAMPLERS: dict[str, tuple[str, float]] = {
    "penalties": ("repeat_penalty", 1.0),
    "topk": ("top_k", 0),
    "topp": ("top_p", 1.0),
    "minp": ("min_p", 0.0),
    "temperature": ("temperature", 1.0),
}
_ALIASES = {"nucleus": "topp", "temp": "temperature"}
_REMEDY = "Remove the key from the file, with gguf-new-metadata --remove-metadata."


def recommended_settings(metadata: Metadata) -> dict[str, Any]:
    """Fields of `Sampling`: the file's, and llama.cpp's defaults where it is silent."""
    warn_of_unknown([key for key in metadata if key.startswith(_PREFIX) and key.removeprefix(_PREFIX) not in _KNOWN])
    if metadata.integer(key := f"{_PREFIX}mirostat", 0):
        raise unsupported(metadata, key, "Mirostat", _REMEDY)
    settings = {
        "repeat_penalty": metadata.number(f"{_PREFIX}penalty_repeat", 1.0),
        "penalty_last_n": metadata.integer(f"{_PREFIX}penalty_last_n", 64),
        "top_k": max(metadata.integer(f"{_PREFIX}top_k", 40), 0),
        "top_p": metadata.number(f"{_PREFIX}top_p", 0.95),
        "min_p": metadata.number(f"{_PREFIX}min_p", 0.0 if f"{_PREFIX}top_p" in metadata else 0.05),
        "temperature": max(metadata.number(f"{_PREFIX}temp", 0.8), 0.0),
    }

    sequence = _sequence(metadata)
    uses_xtc = "xtc" in sequence and metadata.number(f"{_PREFIX}xtc_threshold", 0.1) <= 0.5  # above that, it is off
    if uses_xtc and metadata.number(key := f"{_PREFIX}xtc_probability", 0.0) > 0:
        raise unsupported(metadata, key, "the XTC sampler", _REMEDY)
    settings |= {setting: off for name, (setting, off) in _SAMPLERS.items() if name not in sequence}
    active = [name for name, (setting, off) in _SAMPLERS.items() if settings[setting] != off]
    if [name for name in sequence if name in active] != active:
        order = "an order other than penalties, top_k, top_p, min_p, temperature"
        raise unsupported(metadata, f"{_PREFIX}sequence", order, _REMEDY)
    return settings


def _sequence(metadata: Metadata) -> list[str]:
    """The samplers that the file asks for, in order. llama.cpp has others, but with no key for them they stay off."""
    names = re.findall(r"[^;,\s]+", re.sub("[_-]", "", metadata.string(f"{_PREFIX}sequence", "").lower()))
    return [_ALIASES.get(name, name) for name in names] or [*_SAMPLERS, "xtc"]
