"""Convert a safetensors checkpoint to a Q8_0 GGUF file. Equal checkpoints give equal bytes on every machine."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from strata.convert import idefics3
from strata.convert.sentence_transformers import pooling_keys, with_model_prefix
from strata.convert.vocabulary import text_keys
from strata.convert.writer import Target, Typed, check_output, header_only_model, write_gguf
from strata.errors import ModelError
from strata.formats.checkpoint import Checkpoint, Chunks, Conversion, SourceTensor
from strata.formats.gguf import ModelFile
from strata.formats.hf_config import HfConfig
from strata.formats.metadata import Metadata
from strata.formats.progress import Progress, silent
from strata.layers.reader import Shape, ShapeRecorder
from strata.models import FAMILIES
from strata.quant.types import WeightType

# Settings that the families have no GGUF key for: the one value that they assume, and what any other would mean.
_FIXED_SETTINGS: dict[str, tuple[Any, str]] = {
    "quantization_config": ({}, "weights that are already quantized"),
    "hidden_act": ("silu", "an activation other than SiLU"),
    "hidden_activation": ("silu", "an activation other than SiLU"),
    "is_causal": (True, "attention that is not causal"),
    "use_bidirectional_attention": (False, "attention that is not causal"),
    "attention_chunk_size": (0, "chunked attention"),
    "full_attention": ({}, "RoPE settings for each kind of layer"),
    "rope_interleaved": (False, "interleaved RoPE"),
    "no_rope_layers": ([], "layers without RoPE"),
    "clip_qkv": (0, "clamped activations"),
    "attn_logit_softcapping": (0, "soft caps on logits"),
    "final_logit_softcapping": (0, "soft caps on logits"),
    "scoring_func": ("softmax", "routing other than by softmax"),
    "routed_scaling_factor": (1, "scaled expert weights"),
    "n_group": (1, "routing by groups of experts"),
    "attention_bias": (False, "biases"),
    "mlp_bias": (False, "biases"),
    "partial_rotary_factor": (1, "partial RoPE"),
    "decoder_sparse_step": (1, "dense layers among the expert layers"),
    "mlp_only_layers": ([], "dense layers among the expert layers"),
    **dict.fromkeys(
        ("embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale", "scale_emb"),
        (1, "such a scale in this family"),
    ),
}

_EXACT = (".bias", "ffn_gate_inp.weight", "ffn_gate_inp_shexp.weight", "ssm_conv1d.weight")


def convert(checkpoint: Path, out: Path, progress: Progress = silent) -> None:
    """Write the checkpoint in the folder `checkpoint` to `out`, which is replaced whole or left as it was."""
    check_output(out)
    write_gguf(out, *_plan(Checkpoint(checkpoint)), "Converting", progress)


def preview(checkpoint: Checkpoint, name: Path) -> ModelFile:
    """The header-only model that a checkpoint would become, with a `name` for messages."""
    return header_only_model(name, *_plan(checkpoint))


def read_config(checkpoint: Checkpoint) -> tuple[str, HfConfig, dict[str, Any]]:
    """A checkpoint's architecture, its config.json, and the GGUF keys for that. What they cannot express is refused."""
    settings = checkpoint.settings("config.json", required=True)
    architectures = {
        model_type: name
        for name, family in FAMILIES.items()
        if family.model_type
        for model_type in (family.model_type, *family.other_model_types)
    } | {idefics3.MODEL_TYPE: "llama"}
    if (model_type := settings.string("model_type")) not in architectures:
        raise ModelError(
            f"{settings.source} describes a {model_type!r} model, and Strata converts only {', '.join(architectures)}. "
            "Choose a model of one of those types."
        )
    family = FAMILIES[architecture := architectures[model_type]]
    multimodal = family.other_model_types or model_type == idefics3.MODEL_TYPE
    text_settings = HfConfig(settings, settings.source).part("text_config") if multimodal else {}
    defaults = idefics3.TEXT_DEFAULTS if model_type == idefics3.MODEL_TYPE else family.config_defaults
    config = HfConfig({**defaults, **settings, **text_settings}, settings.source)
    for section in (config, config.rope):
        for key, (assumed, meaning) in _FIXED_SETTINGS.items():
            if section.get(key, assumed) != assumed and key not in family.config_settings:
                raise section.unsupported(key, meaning)
    converted = {**family.convert_config(config), **config.yarn_keys()}
    keys = {f"{architecture}.{key}": value for key, value in converted.items()}
    if model_type == idefics3.MODEL_TYPE:
        keys |= idefics3.encoder_keys(checkpoint, HfConfig(settings, settings.source))
    if config.get("rope_scaling") and config.get("rope_parameters", config["rope_scaling"]) != config["rope_scaling"]:
        raise config.unsupported("rope_scaling", "different rope_parameters beside it")
    return architecture, config, keys


def _plan(checkpoint: Checkpoint) -> tuple[str, dict[str, Any], Typed]:
    """The architecture, keys and tensors that a checkpoint becomes. All is checked, but no weight is read."""
    architecture, config, model_keys = read_config(checkpoint)
    if (checkpoint.folder / "adapter_config.json").exists():
        raise ModelError(
            f"{checkpoint.folder} has an adapter_config.json, and Strata does not apply adapters. "
            "Merge the adapter into the weights, or remove that file if it is merged already."
        )
    model_keys |= pooling_keys(checkpoint, architecture)
    metadata = Metadata({"general.architecture": architecture, **model_keys}, config.source)
    targets = list(_targets(checkpoint, config, metadata))
    keys = {
        "general.type": "model",
        "general.file_type": int(gguf.LlamaFileType.MOSTLY_Q8_0),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        **model_keys,
        **text_keys(checkpoint, config.size("vocab_size")),
    }
    return architecture, keys, targets


def _targets(checkpoint: Checkpoint, config: HfConfig, metadata: Metadata) -> Iterator[tuple[Target, WeightType]]:
    family = FAMILIES[metadata["general.architecture"]]
    stored = with_model_prefix(checkpoint.tensors())
    # A multimodal model holds its text model one level deeper.
    tensors = {re.sub(r"model\.(language|text)_model\.", "model.", name): tensor for name, tensor in stored.items()}
    used: set[str] = set()

    def take(source: str, shape: Shape) -> SourceTensor:
        if source not in tensors:
            raise ModelError(f"{checkpoint.folder} lacks the tensor {source}. Download it again.")
        if (tensor := tensors[source]).shape != shape:
            raise ModelError(
                f"{tensor.path} has {source} in the shape {list(tensor.shape)}, but config.json calls for "
                f"{list(shape)}. Use the config.json that was saved with these weights."
            )
        used.add(source)
        return tensor

    only_embeds = any(key.endswith(".pooling_type") for key in metadata)
    sources: dict[str, str] = {}
    for name, spellings in family.checkpoint_names(config):
        if found := [source for source in spellings.split(" or ") if source.format(expert=0) in tensors]:
            sources[name] = found[0]
        elif name != "output.weight" or not (only_embeds or config.flag("tie_word_embeddings", False)):
            raise ModelError(f"{checkpoint.folder} lacks the tensor {spellings.format(expert=0)}. Download it again.")

    recorder = ShapeRecorder(metadata, set(sources))
    # llama.cpp's RoPE pairs neighbouring values in some families, where transformers always pairs a head's two halves.
    interleaved = any(layer.interleaved for layer in family(recorder).inventory.attention)

    def as_stored(name: str, shape: Shape, source: str) -> Chunks:
        if "{expert}" in source:
            matrices = [take(source.format(expert=expert), shape[1:]) for expert in range(shape[0])]
        elif len(shape) == 3:  # one tensor may hold each expert's gate, followed by its up
            sharing = [other for other in sources if sources[other] == source]
            stack = take(source, (shape[0], len(sharing) * shape[1], shape[2]))
            matrices = stack.split(shape[1])[sharing.index(name) :: len(sharing)]
        else:
            matrices = [take(source, shape)]
        if interleaved and name.split(".")[-2] in ("attn_q", "attn_k"):
            return map(_interleave, matrices[0].chunks(config.head_dim))
        return (chunk for matrix in matrices for chunk in matrix.chunks())

    sees = "clip.has_vision_encoder" in metadata
    for name, source in sources.items():
        shape = recorder.shapes[name]
        chunks = family.convert_tensor(Conversion(name, shape, source, take), config) or as_stored(name, shape, source)
        kind = WeightType.F16 if sees and idefics3.stays_f16(metadata, name) else _weight_type(name, shape, source)
        yield Target(name, shape, chunks), kind
    for name, values in family.computed_tensors(config).items():
        yield Target(name, values.shape, iter([values])), WeightType.F32
    if sees:
        yield from idefics3.encoder_targets(metadata, take)

    # Old checkpoints saved RoPE's frequencies, which follow from the settings.
    unused = (name for name in tensors.keys() - used if not name.endswith("rotary_emb.inv_freq"))
    if unknown := sorted(name for name in unused if not name.startswith(family.skipped_tensors)):
        raise ModelError(
            f"{checkpoint.folder} has tensors that a {family.model_type} model has no place for ({len(unknown)} in "
            f"all, such as {unknown[0]}). Choose a checkpoint of the plain architecture."
        )


def _interleave(head: NDArray[np.float32]) -> NDArray[np.float32]:
    """Reorder one head's rows from [first half, second half] to alternate between the halves."""
    return head.reshape(2, len(head) // 2, -1).swapaxes(0, 1).reshape(head.shape)


def _weight_type(name: str, shape: Shape, source: str) -> WeightType:
    """llama.cpp's choices: small weights and MXFP4 stay exact, and rows that do not fill whole blocks become F16."""
    if source.endswith("_blocks"):
        return WeightType.MXFP4
    if len(shape) == 1 or name.endswith(_EXACT):
        return WeightType.F32
    return WeightType.F16 if shape[-1] % WeightType.Q8_0.block_values else WeightType.Q8_0
