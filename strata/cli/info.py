"""`strata info`: what a model's file holds, and where it would go in memory."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from strata.cli.flags import ModelFlag, flag_group, refuse_together
from strata.cli.progress import showing_progress
from strata.cli.tables import Row, print_table
from strata.config import Config
from strata.errors import StrataError
from strata.formats.locate import DEFAULT_MODEL, locate
from strata.numerics import PAGE_TOKENS
from strata.sizes import format_size

if TYPE_CHECKING:
    from strata.formats.gguf import ModelFile
    from strata.memory.partition import Stage
    from strata.quant.types import StoredTensor

_DIMENSIONS = {
    "layers": "block_count",
    "width": "embedding_length",
    "experts per layer": "expert_count",
    "experts per token": "expert_used_count",
    "trained context": "context_length",
}


def info(
    named: Annotated[str | None, typer.Argument(metavar="MODEL", help="Short for --model.")] = None,
    *,
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor.")] = False,
    model: ModelFlag = DEFAULT_MODEL,
    config: Annotated[Config, flag_group(Config, "Engine", parallel=1)],
) -> None:
    """Show a model's contents, and its memory plan for the given flags, without loading it."""
    refuse_together({"MODEL": named, "--model": model != DEFAULT_MODEL})

    from strata.engine.preflight import preflight
    from strata.formats.gguf import ModelFile

    with showing_progress() as progress:

        def check(header_only: ModelFile) -> None:
            try:
                preflight(header_only, config, progress)
            except StrataError:
                _print_contents(header_only, tensors=tensors)
                raise

        file = ModelFile.open(locate(model if named is None else named, progress, check))
        _print_contents(file, tensors=tensors)
        checked = preflight(file, config, progress)
    if checked.encoder_file:
        print_table(("Vision encoder", ""), [("file", str(checked.encoder_file.paths[0]))])
    if len(checked.stages) == 1:
        print_table(("Memory plan", "", ""), _plan(checked.stages[0], config))
        return
    for stage in checked.stages:
        print_table(("Memory plan", stage.site.name, stage.layers), _plan(stage, config))
    if checked.plan.prompt_cache is not None:
        print_table(("Shared", "", ""), [_prefix_cache(checked.plan.prompt_cache)])


def _print_contents(file: "ModelFile", *, tensors: bool) -> None:
    print_table(("Model", ""), _summary(file))
    print_table(("Type", "Tensors", "Parameters", "Size", "Bits each"), _types(file), text_columns=1)
    if tensors:
        print_table(("Tensor", "Type", "Shape", "Size"), map(_tensor, file.tensors.values()), text_columns=3)


def _summary(file: "ModelFile") -> Iterator[Row]:
    """Whatever the header has: a file that Strata cannot run is shown too."""
    metadata, architecture = file.metadata, file.metadata.get("general.architecture")
    for number, path in enumerate(file.paths, 1):
        yield "file" if len(file.paths) == 1 else f"shard {number}", str(path)
    keys = {"name": "general.name", "architecture": "general.architecture"}
    keys |= {label: f"{architecture}.{key}" for label, key in _DIMENSIONS.items()}
    yield from ((label, str(metadata[key])[:100]) for label, key in keys.items() if key in metadata)
    if isinstance(tokens := metadata.get("tokenizer.ggml.tokens"), list):
        yield "vocabulary", str(len(tokens))
    yield "chat template", "yes" if metadata.get("tokenizer.chat_template") else "no"


def _types(file: "ModelFile") -> Iterator[Row]:
    groups: defaultdict[str, list[StoredTensor]] = defaultdict(list)
    for tensor in file.tensors.values():
        groups[tensor.type.name].append(tensor)
    largest_first = sorted(groups.items(), key=lambda group: -_bytes(group[1]))
    for name, tensors in (*largest_first, ("all", [*file.tensors.values()])):
        parameters, size = sum(math.prod(tensor.shape) for tensor in tensors), _bytes(tensors)
        yield name, f"{len(tensors):,}", f"{parameters:,}", format_size(size), f"{8 * size / max(parameters, 1):.2f}"


def _bytes(tensors: Iterable["StoredTensor"]) -> int:
    return sum(tensor.data.nbytes for tensor in tensors)


def _tensor(tensor: "StoredTensor") -> Row:
    return tensor.name, tensor.type.name, " x ".join(map(str, tensor.shape)), format_size(tensor.data.nbytes)


def _plan(stage: "Stage", config: Config) -> Iterator[Row]:
    plan, capacity = stage.plan, stage.plan.capacity
    yield "device", stage.site.title, "1 CPU thread" if capacity.threads == 1 else f"{capacity.threads} CPU threads"
    rest = f"of {format_size(plan.all_weights)}; the rest is decoded at each use"
    yield "dense weights", format_size(capacity.matrix_bytes), rest if capacity.matrix_bytes < plan.all_weights else ""
    if plan.expert_count:
        lent = f", with {format_size(capacity.lent_bytes)} of idle workspace" if capacity.lent_bytes else ""
        slots = f"{plan.expert_slots} of {plan.expert_count} experts{lent}"
        yield "expert cache", format_size(capacity.expert_bytes), slots
    each = f", up to {plan.max_context} for one request" if config.kv_pool else ""
    yield "KV cache", format_size(plan.kv_cache), f"{config.kv_pool or plan.max_context} tokens in {config.kv}{each}"
    yield "workspace", format_size(plan.workspace), f"steps of {capacity.step_rows} tokens"
    if plan.driver:
        yield "driver", format_size(plan.driver), "its context, kernels, graphs and page tables"
    yield "total", format_size(plan.total), f"of {format_size(plan.budget)} of {'VRAM' if plan.on_gpu else 'RAM'}"
    if plan.reserve:
        yield "reserve", format_size(plan.reserve), "of VRAM stays free for the desktop; see --vram-reserve-mib"
    if plan.host_kv:
        yield "KV cache in RAM", format_size(plan.host_kv), f"{capacity.host_pages * PAGE_TOKENS} of its tokens, pinned"
    if plan.host_embedding:
        yield "embedding in RAM", format_size(plan.host_embedding), "pinned, to leave its VRAM to experts"
    if plan.encoder:
        yield "encoder in RAM", format_size(plan.encoder), "the vision encoder, which runs in the workspace"
    if plan.pinned:
        which = "the most used experts" if plan.on_file else "every expert"
        cap = "" if capacity.pin_bytes is None else f"; {format_size(capacity.pin_bytes)} at most is pinned in all"
        yield "RAM" if cap else "pinned RAM", format_size(plan.pinned), f"{which}, to fill the cache from{cap}"
    if plan.on_file:
        yield "left in the file", format_size(plan.on_file), "experts that are read when they are needed"
    if plan.prompt_cache is not None:
        yield _prefix_cache(plan.prompt_cache)
    if plan.tables:
        yield "n-gram table", format_size(plan.tables), "in RAM"


def _prefix_cache(size: int) -> Row:
    return "prefix cache", format_size(size), "of RAM, at most"
