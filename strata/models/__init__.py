"""Model families, each written once against strata.ops and with no arithmetic of its own."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from types import MappingProxyType

from strata.errors import ModelError
from strata.formats.gguf import ModelFile
from strata.formats.head_layout import ARCHITECTURES
from strata.formats.metadata import Metadata, unsupported
from strata.models.blocks import Style
from strata.models.hyper import HyperTransformer
from strata.models.keys import check_family_keys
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


def check_keys(metadata: Metadata) -> str:
    """Refuse a model for what its metadata alone shows, and return its architecture."""
    if (kind := metadata.string("general.type", "model")) != "model":
        raise ModelError(
            f"{metadata.source} has general.type = {kind[:40]!r}, and is not a model. "
            "Give the model's own file, with any LoRA adapter merged into it."
        )
    architecture = metadata.string("general.architecture")
    if architecture not in FAMILIES:
        raise ModelError(
            f"{metadata.source} has the architecture {architecture[:40]!r}, which Strata does not run. "
            f"Choose a model of one of these: {', '.join(FAMILIES)}."
        )
    for key in metadata:
        if key.startswith("prism.hadamard."):
            raise unsupported(metadata, key, "weights that are rotated for another engine")
        if key.startswith("adapter."):
            raise unsupported(metadata, key, "adapters", "Merge the adapter into its model.")
    check_family_keys(metadata, architecture)
    return architecture


def read_network(file: ModelFile, *, drafting: bool = False) -> Network:
    """Check a file against its family and describe its parts, with its draft head if `drafting`. No matrix is read."""
    architecture = check_keys(file.metadata)
    reader = Reader(file, architecture, drafting=drafting and architecture in ARCHITECTURES)
    network = FAMILIES[architecture](reader)
    reader.require_all_read()
    return network
