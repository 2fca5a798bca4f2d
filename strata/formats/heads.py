"""A model with its MTP head inside it, under one set of names, wherever the head came from."""

import re
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

import numpy as np

from strata.errors import ModelError
from strata.formats.gguf import Check, ModelFile
from strata.formats.head_layout import (
    ARCHITECTURES,
    EH_HALVES,
    INDEXER_QK,
    checkpoint_parts,
    fit,
    gguf_parts,
    trunk_layers,
)
from strata.formats.head_sources import locate_head
from strata.formats.locate import accept
from strata.formats.metadata import Metadata
from strata.formats.progress import Progress, silent
from strata.quant.planes import read_floats
from strata.quant.types import StoredTensor, WeightType

_BLOCK = re.compile(r"blk\.([0-9]{1,9})\.")


def with_head(main: ModelFile, source: str | Path, progress: Progress = silent, check: Check = accept) -> ModelFile:
    """`main` as if the head of `source`, which is what `--mtp` takes, were its last block, in place of any that it has.

    Every tensor of the head is checked for its shape. Those that `Reader.merged` reads come merged or apart.
    Before a head is downloaded, `check` is given `main` with the head's outline.
    """
    if (architecture := main.metadata.string("general.architecture")) not in ARCHITECTURES:
        raise ModelError(
            f"{main.paths[0]} has the architecture {architecture[:40]!r}, and only {', '.join(ARCHITECTURES)} take an "
            "MTP head. Leave out --mtp."
        )
    path = locate_head(source, main.metadata, progress, lambda outline: check(_attach(main, outline, str(source))))
    return _attach(main, ModelFile.open(path), str(source))


def canonical(main: ModelFile) -> ModelFile:
    """`main` with its own head as `with_head` would give it. A model with no head that can run is returned as it is."""
    if main.metadata.string("general.architecture") not in ARCHITECTURES:
        return main
    if f"blk.{trunk_layers(main.metadata)}.nextn.enorm.weight" not in main.tensors:
        return main
    return _attach(main, main, str(main.paths[0]))


def _attach(main: ModelFile, head: ModelFile, source: str) -> ModelFile:
    layer, parts = trunk_layers(main.metadata), _read_parts(head, main.metadata, source)
    tensors = {
        name: tensor
        for name, tensor in main.tensors.items()
        if not ((block := _BLOCK.match(name)) and int(block[1]) >= layer)
    }
    for part, tensor in parts.items():
        name = f"blk.{layer}.{part}.weight"
        tensors[name] = replace(tensor, name=name)
    metadata = _with_draft_layer(main.metadata, layer, indexed="indexer.q_proj" in parts)
    return replace(main, metadata=metadata, tensors=MappingProxyType(tensors))


def _with_draft_layer(model: Metadata, layer: int, *, indexed: bool) -> Metadata:
    prefix = model.string("general.architecture")
    values = {**model, f"{prefix}.block_count": layer + 1, f"{prefix}.nextn_predict_layers": 1}
    if ratios := model.integers(key := f"{prefix}.attention.compress_ratios", [])[:layer]:
        values[key] = [*ratios, max(ratios) if indexed else 0]
    if isinstance(recurrent := model.get(key := f"{prefix}.attention.recurrent_layers"), list):
        values[key] = [*recurrent[:layer], False]
    return Metadata(values, model.source)


def _read_parts(head: ModelFile, model: Metadata, source: str) -> dict[str, StoredTensor]:
    architecture = model.string("general.architecture")
    as_trained = checkpoint_parts(head.tensors)
    names = as_trained or gguf_parts(head.tensors)
    if not names:
        raise ModelError(f"{source} holds no MTP head. Give a head's own file, or the checkpoint of the model.")
    if not as_trained and (found := head.metadata.string("general.architecture")) != architecture:
        raise ModelError(
            f"The MTP head of {source} has the architecture {found[:40]!r}, and the model {architecture!r}. "
            f"Give a head that was made for {model.source}."
        )

    shapes = fit({part: head.tensors[name].shape for part, name in names.items()}, model, source)
    parts = {part: _reshaped(head.tensors[names[part]], shape) for part, shape in shapes.items()}
    if as_trained:
        parts |= {part: _plus_one(tensor) for part, tensor in parts.items() if part.endswith("norm")}
    if EH_HALVES[0] in parts:
        parts["nextn.eh_proj"] = _side_by_side(parts.pop(EH_HALVES[0]), parts.pop(EH_HALVES[1]), source)
    if INDEXER_QK in parts:
        both, (key,) = parts.pop(INDEXER_QK), shapes["indexer.k_norm"]
        parts["indexer.q_proj"], parts["indexer.k_proj"] = both.rows(slice(-key)), both.rows(slice(-key, None))
    return parts


def _reshaped(tensor: StoredTensor, shape: tuple[int, ...]) -> StoredTensor:
    return replace(tensor, shape=shape, data=tensor.data.reshape(*shape[:-1], -1))


def _plus_one(norm: StoredTensor) -> StoredTensor:
    """A checkpoint's norms multiply by 1 + weight."""
    return replace(norm, type=WeightType.F32, data=(read_floats(norm) + np.float32(1)).view(np.uint8))


def _side_by_side(left: StoredTensor, right: StoredTensor, source: str) -> StoredTensor:
    """One matrix for the inputs of two. Rows are whole blocks, so nothing is quantized again."""
    if left.type is not right.type:
        raise ModelError(
            f"The MTP head of {source} has {left.name} as {left.type.name} and {right.name} as {right.type.name}, "
            "which cannot make one matrix. Give another quantization of the head."
        )
    shape = (left.shape[0], left.shape[1] + right.shape[1])
    return replace(left, shape=shape, data=np.concatenate([left.data, right.data], axis=1))
