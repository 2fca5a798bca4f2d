"""Quantize the `mtp.*` tensors of a checkpoint, on disk or on the Hub, into a GGUF file.

The file keeps the checkpoint's names and norms, as the C++ Strata's heads do, so `with_head` reads both in one way.
"""

import shutil
from collections.abc import Callable, Collection, Mapping
from itertools import chain, count, takewhile
from pathlib import Path

from strata.convert.head_layout import checkpoint_parts, fit, in_head
from strata.convert.writer import Target, Typed, header_only_model, write_gguf
from strata.errors import ModelError
from strata.formats.checkpoint import INDEX, Checkpoint, SourceTensor, gather, list_tensors, reading
from strata.formats.disk import DiskSpace, require_disk_space
from strata.formats.gguf import Check
from strata.formats.hub.cache import CachedFile, download
from strata.formats.hub.client import Revision
from strata.formats.hub.tensors import RemoteTensor, SpooledTensor, list_remote_tensors
from strata.formats.metadata import Metadata
from strata.formats.progress import Progress, tally
from strata.layers.reader import Shape
from strata.quant.types import WeightType

_EXPERTS = "mtp.layers.0.mlp.experts"
_SENSITIVE = ("ffn_gate_inp", "hc_", "nextn.hc_", "indexer.")


def head_type(part: str, shape: Shape) -> WeightType:
    """Routers, indexers and hyper-connections stay BF16, as in published files. So do rows of partial blocks."""
    if len(shape) == 1:
        return WeightType.F32
    kind = WeightType.Q4_0 if part.endswith("_exps") else WeightType.Q8_0
    return WeightType.BF16 if part.startswith(_SENSITIVE) or shape[-1] % kind.block_values else kind


def convert_local(path: Path, model: Metadata, out: Path, progress: Progress) -> None:
    """Write the head in a safetensors file or a folder to `out`. Shards that hold none of it need not be there."""
    files = [path]
    if path.is_dir():
        names = [file.name for file in path.iterdir()]
        files = [path / name for name in _head_files(names, lambda: path)]
    tensors = gather(tensor for file in files for tensor in list_tensors(file, in_head))
    architecture, targets = _describe(tensors, model, str(path))
    write_gguf(out, architecture, {}, targets, f"Converting the MTP head of {path}", progress)


def convert_remote(revision: Revision, model: Metadata, out: Path, progress: Progress, check: Check) -> None:
    """Write a repository's head to `out`. Only its own tensors are fetched, into a folder that lasts until then."""
    repo, spool = revision.repo, out.with_suffix(".download")
    tensors = {name: SpooledTensor(tensor, spool) for name, tensor in _list_remote(revision, progress).items()}
    architecture, targets = _describe(tensors, model, repo)
    check(converted := header_only_model(Path(repo), architecture, {}, targets))
    size = converted.weight_bytes + sum(tensor.missing_bytes() for tensor in tensors.values())
    require_disk_space(DiskSpace("the MTP head", size, out.parent, "set STRATA_CACHE to another disk"))

    total = sum(len(tensor.remote.span) for tensor in tensors.values())
    advance = tally(progress, f"Downloading the MTP head of {repo}", total)
    for tensor in tensors.values():
        tensor.fetch(advance)
    try:
        write_gguf(out, architecture, {}, targets, f"Converting the MTP head of {repo}", progress)
    except ModelError as error:
        if not isinstance(error.__cause__, OSError):  # a weight is damaged, so the next attempt must fetch anew
            shutil.rmtree(spool)
        raise
    shutil.rmtree(spool)


def _list_remote(revision: Revision, progress: Progress) -> dict[str, RemoteTensor]:
    def fetch_index() -> Path:
        index = CachedFile(revision.file(INDEX), progress)
        download([index], f"Downloading the index of {revision.repo}", progress)
        return index.path.parent

    files = map(revision.file, _head_files(revision.listing, fetch_index))
    return gather(tensor for file in files for tensor in list_remote_tensors(file, file.first_bytes, in_head))


def _describe(tensors: Mapping[str, SourceTensor | SpooledTensor], model: Metadata, source: str) -> tuple[str, Typed]:
    """The architecture and the tensors of a head's file, provided that it fits `model`. No weight is read."""
    if not tensors:
        raise ModelError(f"{source} has no mtp.* tensors in safetensors. Give a checkpoint that kept its MTP head.")
    targets = {
        part: Target(name, tensors[name].shape, tensors[name].chunks())
        for part, name in checkpoint_parts(sorted(tensors), model, source).items()
    }
    _stack_experts(targets, source)
    fit({part: target.shape for part, target in targets.items()}, model, source)
    typed = [(target, head_type(part, target.shape)) for part, target in targets.items()]
    return model.string("general.architecture") + "-mtp", typed


def _head_files(files: Collection[str], index_folder: Callable[[], Path]) -> list[str]:
    """The shards that hold the head, by the index. If that lists no head, the files that it does not mention."""
    shard_of: Mapping[str, str] = {}
    if INDEX in files:
        folder = index_folder()
        index = Checkpoint(folder).settings(INDEX)
        with reading(folder / INDEX):
            shard_of = {name: file.strip() for name, file in index["weight_map"].items()}
    unlisted = {file for file in files if file.endswith(".safetensors") and "/" not in file} - set(shard_of.values())
    return sorted({file for name, file in shard_of.items() if in_head(name)} or unlisted)


def _stack_experts(targets: dict[str, Target], source: str) -> None:
    """Replace a tensor for each expert, as Qwen3.5 has, by the two tensors for all experts that later models have."""
    experts = list(takewhile(lambda index: f"{_EXPERTS}.{index}.down_proj" in targets, count()))
    if not experts:
        return
    for fused, roles in {"gate_up": ("gate", "up"), "down": ("down",)}.items():
        names = [f"{_EXPERTS}.{index}.{role}_proj" for index in experts for role in roles]
        if missing := [name for name in names if name not in targets]:
            raise ModelError(f"{source} lacks the tensor {missing[0]}. Download it again.")
        matrices = [targets.pop(name) for name in names]
        if len(matrices[0].shape) != 2 or any(matrix.shape != matrices[0].shape for matrix in matrices):
            raise ModelError(f"The experts of {source} are not matrices of one shape. Download it again.")
        rows, columns = matrices[0].shape
        shape = (len(experts), len(roles) * rows, columns)
        chunks = chain.from_iterable(matrix.chunks for matrix in matrices)
        targets[f"ffn_{fused}_exps"] = Target(f"{_EXPERTS}.{fused}_proj", shape, chunks)
