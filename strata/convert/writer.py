"""Write a GGUF file from tensors that are read a few rows at a time."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from strata.errors import ModelError, write_errors
from strata.formats.atomic import replacing
from strata.formats.checkpoint import Chunks
from strata.formats.disk import DiskSpace, require_disk_space
from strata.formats.gguf import ModelFile
from strata.formats.header import read_header
from strata.formats.progress import Progress
from strata.quant.quantize import encode
from strata.quant.types import WeightType

_ALIGNMENT = gguf.GGUF_DEFAULT_ALIGNMENT


class Target(NamedTuple):
    """A tensor to write. `chunks` reads its rows in order, once, and not before it is iterated."""

    name: str
    shape: tuple[int, ...]
    chunks: Chunks


Typed = Sequence[tuple[Target, WeightType]]


def header_only_model(name: Path, architecture: str, keys: Mapping[str, Any], targets: Typed) -> ModelFile:
    """The file that `write_gguf` would write, without its weights, and with a `name` for messages."""
    with tempfile.TemporaryDirectory() as folder:
        _write_header(path := Path(folder, "header"), architecture, keys, targets)
        header = path.read_bytes()
    size = len(header) + _ALIGNMENT + sum(_size_bytes(*typed) + _ALIGNMENT for typed in targets)  # at most
    return ModelFile.from_headers({name: read_header(lambda count: header, size, str(name))})


def write_gguf(
    out: Path, architecture: str, keys: Mapping[str, Any], targets: Typed, label: str, progress: Progress
) -> None:
    """Write each target in its type to `out`, which is replaced whole or left as it was."""
    with write_errors(out, ModelError), replacing(out) as scratch:
        size = sum(starmap(_size_bytes, targets))
        require_disk_space(DiskSpace("the converted model", size, scratch.parent, "use a folder on another disk"))
        _write_header(scratch, architecture, keys, targets)
        _append_tensors(scratch, targets, label, progress)


def check_output(out: Path) -> None:
    """Refuse a path that cannot be written, or that holds anything but a .gguf file. Nothing is created."""
    with write_errors(out, ModelError):
        if out.exists() and not (out.is_file() and out.suffix.lower() == ".gguf"):
            raise ModelError(f"{out} cannot be replaced by the converted model. Give the name of a new .gguf file.")
        tempfile.TemporaryFile(dir=next(folder for folder in out.absolute().parents if folder.exists())).close()


def _size_bytes(target: Target, kind: WeightType) -> int:
    return math.prod(target.shape[:-1]) * kind.row_bytes(target.shape[-1])


def _write_header(path: Path, architecture: str, keys: Mapping[str, Any], targets: Typed) -> None:
    with closing(gguf.GGUFWriter(path, architecture)) as writer:
        for key, value in keys.items():
            # llama.cpp insists on widths: sizes and ids are unsigned, and the sampler's integers and lists are signed.
            unsigned = type(value) is int and not key.startswith("general.sampling.")
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value)
            )
        for target, kind in targets:
            size, ggml_type = _size_bytes(target, kind), gguf.GGMLQuantizationType(kind.ggml_id)
            writer.add_tensor_info(target.name, target.shape, np.dtype(np.float32), size, ggml_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()


def _append_tensors(path: Path, targets: Typed, label: str, progress: Progress) -> None:
    """The gguf writer takes only whole tensors, and a layer's experts can fill gigabytes, so the data is streamed."""
    done, total = 0, sum(starmap(_size_bytes, targets))
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % _ALIGNMENT))
        for target, kind in targets:
            for chunk in target.chunks:
                done += file.write(chunk.tobytes() if chunk.dtype == np.uint8 else encode(chunk, kind))
                progress(label, done, total)
            file.write(bytes(-file.tell() % _ALIGNMENT))
