"""A Hugging Face checkpoint: JSON settings beside safetensors weights, which are read a few rows at a time."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.errors import ModelError
from strata.formats.metadata import Metadata

_STORAGE: dict[str, np.dtype[Any]] = {"F32": np.dtype("<f4"), "F16": np.dtype("<f2"), "BF16": np.dtype("<u2")}
_MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit
_MAX_WEIGHT = 65504.0  # Q8_0 keeps its scales in f16
_CHUNK_VALUES = 1 << 18


@dataclass(frozen=True, slots=True)
class SourceTensor:
    """A tensor of a safetensors file, or a contiguous part of one. `offset` counts bytes from the file's start."""

    name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * _STORAGE[self.dtype].itemsize

    def split(self, rows: int) -> list["SourceTensor"]:
        """Cut into matrices of `rows` rows each, across all leading axes. The last may be shorter."""
        total, columns = math.prod(self.shape[:-1]), self.shape[-1]
        row_bytes = self.size_bytes // total
        return [
            replace(self, shape=(min(rows, total - start), columns), offset=self.offset + start * row_bytes)
            for start in range(0, total, rows)
        ]

    def chunks(self) -> Iterator[NDArray[np.float32]]:
        """All rows in order, about a megabyte at a time."""
        return (part.read() for part in self.split(max(1, _CHUNK_VALUES // self.shape[-1])))

    def read(self) -> NDArray[np.float32]:
        with reading(self.path), self.path.open("rb") as file:
            file.seek(self.offset)
            stored = np.frombuffer(file.read(self.size_bytes), _STORAGE[self.dtype]).reshape(self.shape)
        values = (stored.astype(np.uint32) << 16).view(np.float32) if self.dtype == "BF16" else stored
        if not (peak := np.abs(values).max()) <= _MAX_WEIGHT:
            raise ModelError(
                f"{self.path} has a weight of magnitude {peak:g} in {self.name}, and weights must be finite and at "
                f"most {_MAX_WEIGHT:g}. Download the checkpoint again, or use another one."
            )
        return values.astype(np.float32, copy=False)


@dataclass(frozen=True, slots=True)
class Checkpoint:
    folder: Path

    def text(self, name: str) -> str | None:
        """The contents of a file in the folder, or None if there is no such file."""
        path = self.folder / name
        with reading(path):
            return path.read_text(encoding="utf-8-sig") if path.exists() else None

    def require(self, name: str) -> str:
        text = self.text(name)
        if text is None:
            raise ModelError(f"{self.folder} has no {name}. Give the folder of a complete safetensors checkpoint.")
        return text

    def settings(self, name: str, *, required: bool = False) -> Metadata:
        """A JSON file's top-level object. An absent file has no keys."""
        text = self.require(name) if required else self.text(name)
        with reading(self.folder / name):
            values = {} if text is None else json.loads(text)
            json.dumps(values, ensure_ascii=False).encode()  # JSON can spell lone surrogates, and UTF-8 cannot
        return section(values, str(self.folder / name))

    def weight_files(self) -> list[Path]:
        single, index_name = self.folder / "model.safetensors", "model.safetensors.index.json"
        if single.exists():
            return [single]
        if index := self.settings(index_name):
            with reading(self.folder / index_name):
                return sorted({self.folder / name for name in index["weight_map"].values()})
        raise ModelError(
            f"{self.folder} has neither model.safetensors nor {index_name}. "
            "Give a checkpoint that was saved as safetensors, or a GGUF file."
        )

    def tensors(self) -> dict[str, SourceTensor]:
        """Every tensor of every shard, each checked to lie inside its file."""
        tensors: dict[str, SourceTensor] = {}
        for path in self.weight_files():
            for tensor in _list_tensors(path):
                if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
                    raise ModelError(
                        f"{path} and {first.path.name} both hold {tensor.name}. Download the checkpoint again."
                    )
        return tensors


def section(values: Any, source: str) -> Metadata:
    """A JSON object as Metadata. A null counts as an absent key, as it does in transformers."""
    if not isinstance(values, Mapping):
        raise ModelError(f"{source} is corrupt: a JSON object is needed. Download it again.")
    return Metadata({key: value for key, value in values.items() if value is not None}, source)


def _list_tensors(path: Path) -> list[SourceTensor]:
    with reading(path), path.open("rb") as file:
        file_bytes = path.stat().st_size
        header_bytes = int.from_bytes(file.read(8), "little")
        if not 0 < header_bytes <= min(file_bytes - 8, _MAX_HEADER_BYTES):
            raise ModelError(
                f"{path} is cut short or is not a safetensors file. Download it again; in a Git clone, "
                "run `git lfs pull`."
            )
        header = json.loads(file.read(header_bytes))
        header.pop("__metadata__", None)

        tensors = []
        for name, entry in header.items():
            shape, (start, end) = tuple(entry["shape"]), entry["data_offsets"]
            if not (name.isprintable() and all(type(size) is int and size >= 0 for size in (*shape, start, end))):
                raise ValueError(f"the entry for {name!r} is malformed")
            if entry["dtype"] not in _STORAGE:
                raise ModelError(
                    f"{path} stores {name} as {entry['dtype']!r}, and Strata converts only {', '.join(_STORAGE)}. "
                    "Use the unquantized checkpoint, or a GGUF of it."
                )
            tensor = SourceTensor(name, path, entry["dtype"], shape, 8 + header_bytes + start)
            if end - start != tensor.size_bytes:
                raise ValueError(f"the shape of {name} does not match its size")
            if tensor.offset + tensor.size_bytes > file_bytes:
                raise ModelError(f"{path} is cut short: {name} runs past its {file_bytes:,} bytes. Download it again.")
            tensors.append(tensor)
        return tensors


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blame `path` for a failed read, or for contents without the expected structure."""
    try:
        yield
    except FileNotFoundError as error:
        raise ModelError(f"{path} is missing. Download the whole checkpoint into one folder.") from error
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ModelError(f"{path} is corrupt ({type(error).__name__}: {error}). Download it again.") from error
