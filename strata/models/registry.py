"""The families that Strata runs."""

from collections.abc import Mapping
from pkgutil import resolve_name

from strata.errors import ModelError
from strata.formats.gguf import ModelFile
from strata.formats.metadata import Metadata, unsupported
from strata.layers.reader import Reader
from strata.models.base import Model
from strata.models.keys import check_family_keys
from strata.vision.encoder import TENSOR_PREFIXES
from strata.vision.families import holds_encoder, read_encoder

# Each GGUF architecture, which also names its module, and the class in that module.
_REGISTRY = {
    "gemma4": "Gemma4",
    "gpt-oss": "GptOss",
    "granitemoe": "GraniteMoe",
    "llama": "Llama",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "qwen3moe": "Qwen3Moe",
    "qwen35": "Qwen35",
    "qwen35moe": "Qwen35Moe",
    "qwen3next": "Qwen3Next",
    "qwen4exp": "Qwen4Exp",
}
FAMILIES: Mapping[str, type[Model]] = {
    architecture: resolve_name(f"strata.models.{architecture.replace('-', '_')}:{name}")
    for architecture, name in _REGISTRY.items()
}


def check_keys(metadata: Metadata) -> type[Model]:
    """Refuse a model for what its metadata alone shows, or else return its family."""
    if metadata.string("general.architecture") == "clip":
        raise ModelError(f"{metadata.source} is a vision encoder. Give it to --mmproj, and its model to --model.")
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
    check_family_keys(metadata, architecture, FAMILIES[architecture])
    return FAMILIES[architecture]


def read_network(file: ModelFile, *, drafting: bool = False, encoder_file: ModelFile | None = None) -> Model:
    """Check a file against its family and describe its parts. No matrix is read.

    It gets its draft head if `drafting`, and the vision encoder in `encoder_file`, which may be `file` itself.
    """
    family = check_keys(file.metadata)
    reader = Reader(file)
    network = family(reader, drafting=drafting)
    if holds_encoder(file):
        reader.skip(*TENSOR_PREFIXES)
    reader.require_all_read()
    if encoder_file:
        network.encoder = read_encoder(encoder_file, file.metadata.string("general.architecture"), reader.width)
    return network
