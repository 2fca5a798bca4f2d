"""A model with its MTP head inside it, under one set of names, wherever the head came from."""

import re
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

import numpy as np

from strata.convert import head_layout as layout
from strata.convert.head_layout import EH_HALVES, FAMILIES_WITH_HEADS, INDEXER_QK
from strata.convert.head_sources import locate_head
from strata.errors import ModelError
from strata.formats.gguf import Check, ModelFile
from strata.formats.locate import accept
from strata.formats.metadata import Metadata
from strata.formats.progress import Progress, silent
from strata.quant.planes import read_floats
from strata.quant.types import StoredTensor, WeightType

_BLOCK = re.compile(r"blk\.([0-9]{1,9})\.")


def with_head(main: ModelFile, source: str | Path, progress: Progress = silent, check: Check = accept) -> ModelFile:
    """`main` with the head that `source` names (as for `--mtp`) as its last block, replacing any head that it has.

    The shape of every tensor is checked. Tensors that a file may merge, such as `attn_qkv`, stay as the file has them.
    Before a head is downloaded, `check` is given `main` with the header-only head.
    """
    if (architecture := main.metadata.string("general.architecture")) not in FAMILIES_WITH_HEADS:
        raise ModelError(
            f"{main.paths[0]} has the architecture {architecture[:40]!r}, and only "
            f"{', '.join(FAMILIES_WITH_HEADS)} take an MTP head. Leave out --mtp."
        )
    path = locate_head(source, main.metadata, progress, lambda head: check(_attach(main, head, str(source))))
    return _attach(main, ModelFile.open(path), str(source))


def canonical(main: ModelFile) -> ModelFile:
    """`main` with the head inside it renamed as `with_head` names one. A model without a head is returned as it is."""
    if main.metadata.string("general.architecture") not in FAMILIES_WITH_HEADS:
        return main
    if f"blk.{layout.head_layer(main.metadata)}.nextn.enorm.weight" not in main.tensors:
        return main
    return _attach(main, main, str(main.paths[0]))


def _attach(main: ModelFile, head: ModelFile, source: str) -> ModelFile:
    layer, parts = layout.head_layer(main.metadata), _read_parts(head, main.metadata, source)
    tensors = {
        name: tensor
        for name, tensor in main.tensors.items()
        if not ((block := _BLOCK.match(name)) and int(block[1]) >= layer)
    }
    for part, tensor in parts.items():
        name = f"blk.{layer}.{part}.weight"
        tensors[name] = replace(tensor, name=name)
    metadata = layout.with_head_keys(main.metadata, indexed="indexer.q_proj" in parts)
    return replace(main, metadata=metadata, tensors=MappingProxyType(tensors))


def _read_parts(head: ModelFile, model: Metadata, source: str) -> dict[str, StoredTensor]:
    architecture = model.string("general.architecture")
    from_checkpoint = layout.checkpoint_parts(head.tensors, model, source)
    names = from_checkpoint or layout.gguf_parts(head.tensors, model)
    if not names:
        raise ModelError(f"{source} holds no MTP head. Give a head's own file, or the checkpoint of the model.")
    if not from_checkpoint and (found := head.metadata.string("general.architecture")) != architecture:
        raise layout.refusal(source, model, f"has the architecture {found[:40]!r}, and the model {architecture!r}")

    shapes = layout.fit({part: head.tensors[name].shape for part, name in names.items()}, model, source)
    parts = {part: _reshaped(head.tensors[names[part]], shape) for part, shape in shapes.items()}
    if from_checkpoint:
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
