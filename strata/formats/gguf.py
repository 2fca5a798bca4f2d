"""A GGUF model, single or sharded, as read-only views of the mapped files."""

import stat
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType

import numpy as np

from strata.errors import ModelError, read_errors
from strata.formats.header import Header, TensorEntry, parse_header
from strata.formats.metadata import Metadata
from strata.formats.shards import shard_names
from strata.mapping import MappedFile
from strata.quant.types import StoredTensor

_FILLER = 0x3F  # a positive, finite number in every float type
_MAX_FILLED_BYTES = 1 << 22


@dataclass(frozen=True, slots=True, eq=False)
class ModelFile:
    """The metadata of a model's first shard and the tensors of all its shards.

    There is nothing to close: a file stays mapped for as long as any array refers to it.
    """

    paths: tuple[Path, ...]
    metadata: Metadata = field(repr=False)
    tensors: Mapping[str, StoredTensor] = field(repr=False)

    @classmethod
    def open(cls, path: Path) -> "ModelFile":
        """Open a model from any one of its shards. Headers are read and checked in full; weights are not touched."""
        given = _Shard.open(path)
        names = shard_names(path.name)
        shards = [given if name == path.name else _open_sibling(path.with_name(name), len(names)) for name in names]
        return cls._join(shards)

    @classmethod
    def from_headers(cls, headers: Mapping[Path, Header]) -> "ModelFile":
        """A header-only model, from its shards' headers in order. It can be checked and planned before a download.

        Its tensors have their true types and shapes. Their data is a placeholder, which takes the memory of one row.
        """
        shards = [_Shard(path, head.metadata, [*map(_placeholder, head.entries)]) for path, head in headers.items()]
        return cls._join(shards)

    @classmethod
    def _join(cls, shards: list["_Shard"]) -> "ModelFile":
        _check_membership(shards)
        return cls(tuple(shard.path for shard in shards), shards[0].metadata, MappingProxyType(_merge(shards)))

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.data.nbytes for tensor in self.tensors.values())

    def tensor(self, name: str, shape: tuple[int, ...] | None = None) -> StoredTensor:
        """The tensor called `name`, which must exist and, if `shape` is given, have that shape."""
        tensor = self.tensors.get(name)
        if tensor is None:
            problem = f"lacks the tensor {name}"
        elif shape is not None and tensor.shape != shape:
            problem = f"has {name} in the shape {list(tensor.shape)}, but its metadata calls for {list(shape)}"
        else:
            return tensor
        raise ModelError(f"{self.paths[0]} {problem}. Download or convert the model again.")


Check = Callable[[ModelFile], object]
"""Is given a header-only model before its weights are downloaded, and raises a StrataError to refuse it."""


@dataclass(frozen=True, slots=True)
class _Shard:
    path: Path
    metadata: Metadata
    tensors: Sequence[StoredTensor]

    @classmethod
    def open(cls, path: Path) -> "_Shard":
        mapped = _map(path)
        header = parse_header(mapped, str(path))
        data = np.frombuffer(mapped, np.uint8)[header.data_start :]
        tensors = tuple(
            StoredTensor(entry.name, entry.type, entry.shape, data[entry.offset : entry.end].reshape(entry.byte_shape))
            for entry in header.entries
        )
        return cls(path, header.metadata, tensors)

    @property
    def position(self) -> tuple[int, int]:
        """Which shard of how many this one claims to be, counting from 1. A merged file has a count of 0."""
        count = self.metadata.integer("split.count", 0)
        return (self.metadata.integer("split.no") + 1, count) if count > 1 else (1, 1)


def _placeholder(entry: TensorEntry) -> StoredTensor:
    """Repeat one real row, since only contiguous bytes can be viewed as floats. An absurdly long row is never read."""
    width = entry.byte_shape[-1]
    row = np.full(width if width <= _MAX_FILLED_BYTES else 1, _FILLER, np.uint8)
    return StoredTensor(entry.name, entry.type, entry.shape, np.broadcast_to(row, entry.byte_shape))


def _map(path: Path) -> MappedFile:
    with read_errors(path):
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file"
            raise ModelError(f"{path} is {kind}. Give the path of a .gguf file.")
        if status.st_size == 0:
            raise ModelError(f"{path} is empty. Download or convert it again.")
        return MappedFile.open(path)


def _open_sibling(path: Path, count: int) -> _Shard:
    if not path.exists():
        raise ModelError(f"{path} is missing. Download all {count} shards of the model into one folder.")
    return _Shard.open(path)


def _check_membership(shards: list[_Shard]) -> None:
    """Check that the files are the shards that their names promise, all of one model."""
    if len(shards) == 1:
        number, count = shards[0].position
        if count > 1:
            raise ModelError(
                f"{shards[0].path} is shard {number} of {count}, but its name does not say so. "
                f"Restore the ending -{number:05}-of-{count:05}.gguf, so that the other shards can be found."
            )
        return

    for number, shard in enumerate(shards, 1):
        if shard.position != (number, len(shards)):
            claim = "a whole model" if shard.position == (1, 1) else "shard {} of {}".format(*shard.position)
            raise ModelError(
                f"{shard.path} should be shard {number} of {len(shards)}, but holds {claim}. Download it again."
            )

    # Blame the shard whose tensor count is in the minority. In a tie, trust the count that matches the files.
    found = sum(len(shard.tensors) for shard in shards)
    counts = [shard.metadata.integer("split.tensors.count") for shard in shards]
    expected = max(counts, key=lambda count: (counts.count(count), count == found))
    for shard, count in zip(shards, counts, strict=True):
        if count != expected:
            raise ModelError(
                f"{shard.path} belongs to a model of {count} tensors, "
                f"and the other shards to one of {expected}. Download all shards from one source."
            )
    if found != expected:
        raise ModelError(
            f"{shards[0].path} and its sibling shards hold {found} tensors, but the model has {expected}. "
            "Download all shards from one source."
        )


def _merge(shards: list[_Shard]) -> dict[str, StoredTensor]:
    paths: dict[str, Path] = {}
    for shard in shards:
        for tensor in shard.tensors:
            if paths.setdefault(tensor.name, shard.path) != shard.path:
                raise ModelError(
                    f"{shard.path} and {paths[tensor.name].name} both hold tensor {tensor.name}. "
                    "Download all shards from one source."
                )
    return {tensor.name: tensor for shard in shards for tensor in shard.tensors}
