"""How much each expert has been used lately, kept on disk so that a start fills the cache with the right ones.

It is only a hint. A record that is missing, damaged or cannot be written costs some misses and nothing else.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from strata.errors import ModelError
from strata.formats.atomic import replacing
from strata.formats.cache import cache_folder
from strata.formats.mapping import in_memory
from strata.ops import Experts

_SAMPLE_BYTES = 4096


def load_usage(layers: Sequence[Experts]) -> NDArray[np.float32]:
    """[layers, experts]. A model has one record, with or without its draft head, whose layer comes last."""
    usage = np.zeros((len(layers), layers[0].count), np.float32)
    with suppress(OSError, ValueError):
        stored = np.fromfile(_path(layers[0]), "<f4", usage.size).reshape(-1, layers[0].count)
        usage[: len(stored)] = np.where(np.isfinite(stored), stored, 0).clip(0, 1e6)
    return usage


def save_usage(layers: Sequence[Experts], usage: NDArray[np.float32]) -> None:
    with suppress(OSError, ModelError), replacing(_path(layers[0])) as scratch:
        scratch.write_bytes(usage.astype("<f4").tobytes())


def _path(first: Experts) -> Path:
    """A model is known by some of its weights, so the record follows a file that is moved or renamed."""
    tensor = first.down.parts[0]
    digest = hashlib.sha256(repr(tensor.shape).encode() + in_memory(tensor.data[0].ravel()[:_SAMPLE_BYTES]).tobytes())
    return cache_folder() / "expert-usage" / f"{digest.hexdigest()[:16]}.f32"
