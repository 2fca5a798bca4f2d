"""A Hugging Face checkpoint: JSON settings beside safetensors weights, which are read a few rows at a time."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from strata.errors import ModelError, read_errors
from strata.formats.metadata import Metadata

if TYPE_CHECKING:
    from strata.formats.hub.tensors import RemoteTensor

T = TypeVar("T", "SourceTensor", "RemoteTensor")

INDEX = "model.safetensors.index.json"
MODULES = "modules.json"  # sentence-transformers' list, which names a folder such as 1_Pooling
POOLING_FOLDERS = "*Pooling"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
REMEDY = "Remove that from a local copy of the checkpoint if you can do without it, or use a ready-made GGUF."

_DTYPES = ("F32", "F16", "BF16")
_MXFP4_ENDINGS = ("_proj_blocks", "_proj_scales")  # of the names of experts in MXFP4, which are stored as bytes
_MAX_WEIGHT = 65504.0  # Q8_0 keeps its scales in f16
_CHUNK_VALUES = 1 << 18  # small enough to stay in the processor's cache
# An open file keeps every page that was read in memory, and each opening parses the header again.
_CHUNKS_PER_OPENING = 16

Chunks = Iterator[NDArray[Any]]  # a tensor's rows in order: f32 values, or the bytes of quantized blocks


@dataclass(frozen=True, slots=True)
class SourceTensor:
    """A tensor of a safetensors file, or the rows from `first_row` on of the matrix at `outer_index` in one."""

    name: str
    path: Path
    shape: tuple[int, ...]
    outer_index: tuple[int, ...] = ()
    first_row: int = 0

    def split(self, rows: int) -> list["SourceTensor"]:
        """Cut a stack of matrices into matrices of `rows` rows each, which must divide their height."""
        count, height, width = self.shape
        return [
            replace(self, shape=(rows, width), outer_index=(index,), first_row=start)
            for index in range(count)
            for start in range(0, height, rows)
        ]

    def chunks(self, rows: int | None = None) -> Iterator[NDArray[np.float32]]:
        """The rows in order, `rows` at a time, or else about a megabyte. The last of a matrix may be fewer."""
        if len(self.shape) == 3:
            yield from (chunk for matrix in self.split(self.shape[1]) for chunk in matrix.chunks(rows))
            return
        rows = rows or max(1, _CHUNK_VALUES // math.prod(self.shape[1:]))
        end = self.first_row + self.shape[0]
        starts = range(self.first_row, end, rows)
        for first in range(0, len(starts), _CHUNKS_PER_OPENING):
            with _opening(self.path) as file:
                stored = file.get_slice(self.name)
                parts = [
                    stored[*self.outer_index, start : min(start + rows, end)]
                    for start in starts[first : first + _CHUNKS_PER_OPENING]
                ]
            yield from (widen(part, self.name, self.path) for part in parts)

    def rows(self, which: range) -> "SourceTensor":
        """Some neighbouring rows of a matrix."""
        return replace(self, shape=(len(which), *self.shape[1:]), first_row=self.first_row + which.start)

    def whole(self) -> Chunks:
        """A small tensor of any shape, as one chunk."""
        with _opening(self.path) as file:
            stored = file.get_tensor(self.name)
        yield widen(stored, self.name, self.path)

    def experts(self) -> Chunks:
        """Each expert's whole slice of a stack: f32 values, or bytes if they are part of MXFP4 weights."""
        for index in range(self.shape[0]):
            with _opening(self.path) as file:
                stored = file.get_slice(self.name)[index]
            yield stored if self.name.endswith(_MXFP4_ENDINGS) else widen(stored, self.name, self.path)


class Conversion(NamedTuple):
    """A tensor that a GGUF file needs, and the name of its `source` in a checkpoint.

    `take` gives any tensor of the checkpoint by its name, after checking it against a shape.
    """

    name: str
    shape: tuple[int, ...]
    source: str
    take: Callable[[str, tuple[int, ...]], SourceTensor]


@dataclass(frozen=True, slots=True)
class Checkpoint:
    folder: Path

    def text(self, name: str) -> str | None:
        """The contents of a file in the folder, or None if there is no such file."""
        path = self.folder / name
        with reading(path):
            return path.read_text(json.detect_encoding(path.read_bytes())) if path.exists() else None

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
        single = self.folder / "model.safetensors"
        if single.exists():
            return [single]
        if index := self.settings(INDEX):
            with reading(self.folder / INDEX):
                return sorted({self.folder / name for name in index["weight_map"].values()})
        raise ModelError(
            f"{self.folder} has neither model.safetensors nor {INDEX}. "
            "Give a checkpoint that was saved as safetensors, or a GGUF file."
        )

    def tensors(self) -> dict[str, SourceTensor]:
        """Every tensor of every shard, each checked to lie inside its file."""
        return gather(tensor for path in self.weight_files() for tensor in list_tensors(path))


def gather(tensors: Iterable[T]) -> dict[str, T]:
    """The tensors of several shards by name, which no two may share."""
    named: dict[str, T] = {}
    for tensor in tensors:
        if (first := named.setdefault(tensor.name, tensor)) is not tensor:
            raise ModelError(
                f"{tensor.path} and {first.path.name} both hold {tensor.name}. Download the checkpoint again."
            )
    return named


def widen(stored: NDArray[Any], name: str, path: Path) -> NDArray[np.float32]:
    """Some values of the tensor `name` as f32, checked to be within the reach of every weight type."""
    values = stored.astype(np.float32, copy=False)
    if not (peak := np.abs(values).max()) <= _MAX_WEIGHT:
        raise ModelError(
            f"{path} has a weight of magnitude {peak:g} in {name}, and weights must be finite and at "
            f"most {_MAX_WEIGHT:g}. Download the checkpoint again, or use another one."
        )
    return values


def section(values: Any, source: str) -> Metadata:
    """A JSON object as Metadata. A null counts as an absent key, as it does in transformers."""
    if not isinstance(values, Mapping):
        raise ModelError(f"{source} is corrupt: a JSON object is needed. Download it again.")
    return Metadata({key: value for key, value in values.items() if value is not None}, source)


def list_tensors(path: Path, wanted: Callable[[str], bool] = lambda name: True) -> Iterator[SourceTensor]:
    with _opening(path) as file:
        for name in filter(wanted, file.keys()):
            stored = file.get_slice(name)
            check_tensor(name, stored.get_dtype(), path)
            yield SourceTensor(name, path, tuple(stored.get_shape()))


def check_tensor(name: str, dtype: str, path: Path) -> None:
    """Check an entry of a safetensors header. Call this while `reading` the file."""
    if not name.isprintable():
        raise ValueError(f"{name!r} is not a tensor's name")
    if name.endswith(_MXFP4_ENDINGS):
        if dtype != "U8":
            raise ValueError(f"{name} is {dtype!r}, where MXFP4 needs U8")
    elif dtype not in _DTYPES:
        raise ModelError(
            f"{path} stores {name} as {dtype!r}, and Strata converts only {', '.join(_DTYPES)}. "
            "Use the unquantized checkpoint, or a GGUF of it."
        )


@contextmanager
def _opening(path: Path) -> Iterator[Any]:
    """Open a safetensors file, whose header the library checks against its size."""
    import ml_dtypes  # noqa: F401 (it gives numpy the bfloat16 that safetensors asks for)

    with reading(path):
        path.open("rb").close()  # safetensors drops the cause of a failed opening
        try:
            with safe_open(path, framework="numpy") as file:
                yield file
        except SafetensorError as error:
            raise ModelError(
                f"{path} is cut short, corrupt or not a safetensors file ({error}). "
                "Download it again; in a Git clone, run `git lfs pull`."
            ) from error


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blame `path` for a failed read, or for contents without the expected structure."""
    with read_errors(path):
        try:
            yield
        except FileNotFoundError as error:
            raise ModelError(f"{path} is missing. Download the whole checkpoint into one folder.") from error
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ModelError(f"{path} is corrupt ({type(error).__name__}: {error}). Download it again.") from error
