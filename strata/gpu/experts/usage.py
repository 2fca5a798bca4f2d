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
from strata.mapping import in_memory
from strata.ops import Experts

_SAMPLE_BYTES = 4096
_MOST_LAYERS = 1024


def load_usage(layers: Sequence[Experts]) -> NDArray[np.float32]:
    """[layers, experts], for consecutive layers."""
    return _record(layers)[len(layers[0].earlier) :][: len(layers)]


def save_usage(layers: Sequence[Experts], usage: NDArray[np.float32]) -> None:
    """The record keeps what it has for other layers."""
    record = _record(layers)
    record[len(layers[0].earlier) :][: len(layers)] = usage
    with suppress(OSError, ModelError), replacing(_path(layers[0])) as scratch:
        scratch.write_bytes(record.astype("<f4").tobytes())


def _record(layers: Sequence[Experts]) -> NDArray[np.float32]:
    """The whole model's record, which its stages and its draft head share, padded to cover these layers."""
    count = layers[0].count
    stored = np.zeros((0, count), np.float32)
    with suppress(OSError, ValueError):
        stored = np.fromfile(_path(layers[0]), "<f4", _MOST_LAYERS * count).reshape(-1, count)
    record = np.zeros((max(len(stored), len(layers[0].earlier) + len(layers)), count), np.float32)
    record[: len(stored)] = np.where(np.isfinite(stored), stored, 0).clip(0, 1e6)
    return record


def _path(layer: Experts) -> Path:
    """A model is known by some of its weights, so the record follows a file that is moved or renamed."""
    tensor = (*layer.earlier, layer)[0].down.parts[0]
    digest = hashlib.sha256(repr(tensor.shape).encode() + in_memory(tensor.data[0].ravel()[:_SAMPLE_BYTES]).tobytes())
    return cache_folder() / "expert-usage" / f"{digest.hexdigest()[:16]}.f32"
