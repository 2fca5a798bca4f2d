"""The vision encoder of an idefics3 checkpoint, such as SmolVLM's. It goes into the same file as its Llama."""

from collections.abc import Callable, Iterator
from typing import Any

from strata.convert.writer import Target
from strata.formats.checkpoint import Checkpoint, SourceTensor
from strata.formats.hf_config import HfConfig
from strata.formats.metadata import Metadata
from strata.layers.reader import Shape
from strata.quant.types import WeightType

MODEL_TYPE = "idefics3"
# Some versions of transformers leave out of `text_config` whatever has Llama's default value.
TEXT_DEFAULTS = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "max_position_embeddings": 2048,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "vocab_size": 32000,
}

_LANCZOS = 1  # Pillow's number for it
_STEPS = ("do_resize", "do_rescale", "do_normalize")
_SMALL_WIDTH = 1024  # a narrower text model is small
_SENSITIVE = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_down")


def encoder_keys(checkpoint: Checkpoint, config: HfConfig) -> dict[str, Any]:
    """llama.cpp's keys for the encoder. The defaults are those of transformers."""
    text, vision, images = config.part("text_config"), config.part("vision_config"), _image_settings(checkpoint)
    if text.string("model_type", "llama") != "llama":
        raise text.unsupported("model_type", "a text model other than Llama")
    if vision.string("hidden_act", "gelu_pytorch_tanh") != "gelu_pytorch_tanh":
        raise vision.unsupported("hidden_act", "another activation than GELU's tanh form in its encoder")
    for key, assumed in {"resample": _LANCZOS, "rescale_factor": 1 / 255, **dict.fromkeys(_STEPS, True)}.items():
        if images.get(key, assumed) != assumed:
            raise images.unsupported(key, "this preprocessing of images")
    side = vision.size("image_size", 224)
    if images.part("max_image_size").size("longest_edge", side) != side:
        raise images.unsupported("max_image_size", "tiles of another size than its encoder's")
    split = images.flag("do_image_splitting", True)
    sizes = {
        "embedding_length": vision.size("hidden_size", 1152),
        "feed_forward_length": vision.size("intermediate_size", 3072),
        "block_count": vision.size("num_hidden_layers", 12),
        "attention.head_count": vision.size("num_attention_heads", 16),
        "attention.layer_norm_epsilon": vision.scale("layer_norm_eps", 1e-6),
        "patch_size": vision.size("patch_size", 32),
        "image_size": side,
        "preproc_image_size": images.part("size").size("longest_edge", 4 * side) if split else side,
        "image_mean": images.numbers("image_mean", [0.5] * 3),
        "image_std": images.numbers("image_std", [0.5] * 3),
        "projector.scale_factor": config.size("scale_factor", 2),
        "projection_dim": text.size("hidden_size", TEXT_DEFAULTS["hidden_size"]),
    }
    kind = {"clip.has_vision_encoder": True, "clip.projector_type": MODEL_TYPE, "clip.use_gelu": True}
    return kind | {f"clip.vision.{key}": value for key, value in sizes.items()}


def encoder_targets(keys: Metadata, take: Callable[[str, Shape], SourceTensor]) -> Iterator[tuple[Target, WeightType]]:
    """Matrices become F16, which holds all the precision that Strata's products use. The rest stays F32."""
    for name, source, shape in _tensors(keys):
        kind = WeightType.F16 if len(shape) == 2 and name != "v.position_embd.weight" else WeightType.F32
        yield Target(name, shape, take(source, shape).chunks()), kind


def stays_f16(keys: Metadata, name: str) -> bool:
    """Whether a matrix of the text model is spared Q8_0. In SmolVLM-256M, these few cause most of its error."""
    small = keys.integer("clip.vision.projection_dim") < _SMALL_WIDTH
    return small and name.split(".")[-2] in _SENSITIVE


def _image_settings(checkpoint: Checkpoint) -> HfConfig:
    """transformers 5 saves them within the processor's settings, and earlier versions in a file of their own."""
    processor = checkpoint.settings("processor_config.json")
    if nested := HfConfig(processor, processor.source).part("image_processor"):
        return nested
    settings = checkpoint.settings("preprocessor_config.json", required=True)
    return HfConfig(settings, settings.source)


def _tensors(keys: Metadata) -> Iterator[tuple[str, str, Shape]]:
    """Each tensor's name in GGUF, its name in the checkpoint, and its shape."""

    def size(key: str) -> int:
        return keys.integer(f"clip.vision.{key}")

    def biased(name: str, source: str, *shape: int) -> Iterator[tuple[str, str, Shape]]:
        yield f"v.{name}.weight", f"model.vision_model.{source}.weight", shape
        yield f"v.{name}.bias", f"model.vision_model.{source}.bias", shape[:1]

    width, hidden, patch = size("embedding_length"), size("feed_forward_length"), size("patch_size")
    yield from biased("patch_embd", "embeddings.patch_embedding", width, 3, patch, patch)
    positions = (size("image_size") // patch) ** 2
    yield "v.position_embd.weight", "model.vision_model.embeddings.position_embedding.weight", (positions, width)
    for layer in range(size("block_count")):
        ours, theirs = f"blk.{layer}", f"encoder.layers.{layer}"
        for number in (1, 2):
            yield from biased(f"{ours}.ln{number}", f"{theirs}.layer_norm{number}", width)
        for role in ("q", "k", "v", "out"):
            yield from biased(f"{ours}.attn_{role}", f"{theirs}.self_attn.{role}_proj", width, width)
        yield from biased(f"{ours}.ffn_up", f"{theirs}.mlp.fc1", hidden, width)
        yield from biased(f"{ours}.ffn_down", f"{theirs}.mlp.fc2", width, hidden)
    yield from biased("post_ln", "post_layernorm", width)
    joined = width * size("projector.scale_factor") ** 2
    yield "mm.model.fc.weight", "model.connector.modality_projection.proj.weight", (size("projection_dim"), joined)
