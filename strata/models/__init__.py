"""Model families, each written once against strata.ops and with no arithmetic of its own."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from types import MappingProxyType

from strata.errors import ModelError
from strata.formats.gguf import ModelFile
from strata.formats.head_layout import ARCHITECTURES
from strata.models.blocks import Style
from strata.models.hyper import HyperTransformer
from strata.models.reader import Reader
from strata.models.transformer import Transformer
from strata.ops import Network

_QWEN35 = Style(head_norms=True, gated_attention=True, second_norm="post_attention_norm")

FAMILIES: Mapping[str, Callable[[Reader], Network]] = MappingProxyType(
    {
        "granitemoe": partial(Transformer, style=Style(interleaved=True)),
        "llama": partial(Transformer, style=Style(interleaved=True)),
        "qwen3": partial(Transformer, style=Style(head_norms=True)),
        "qwen3moe": partial(Transformer, style=Style(head_norms=True)),
        "qwen35": partial(Transformer, style=_QWEN35),
        "qwen35moe": partial(Transformer, style=_QWEN35),
        "qwen4exp": partial(HyperTransformer, style=replace(_QWEN35, sigmoid_delta_gate=True)),
    }
)


def read_network(file: ModelFile, *, drafting: bool = False) -> Network:
    """Check a file against its family and describe its parts, with its draft head if `drafting`. No matrix is read."""
    architecture = file.metadata.string("general.architecture")
    if architecture not in FAMILIES:
        raise ModelError(
            f"{file.paths[0]} has the architecture {architecture[:40]!r}, which Strata does not run. "
            f"Choose a model of one of these: {', '.join(FAMILIES)}."
        )
    reader = Reader(file, architecture, drafting=drafting and architecture in ARCHITECTURES)
    if "prism.hadamard.version" in file.metadata:
        reader.refuse("has weights that are rotated for another engine (prism.hadamard.version)")
    network = FAMILIES[architecture](reader)
    reader.require_all_read()
    return network
