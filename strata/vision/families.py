"""The families of vision encoders, by llama.cpp's `clip.projector_type`."""

import math
from collections.abc import Mapping

from strata.errors import ConfigError, ModelError
from strata.formats.gguf import ModelFile
from strata.formats.metadata import Metadata, unsupported
from strata.layers.rope import rotation_rates
from strata.ops import Quantized, T
from strata.ops.vision import VisionOps
from strata.text.tokenizer import Tokenizer
from strata.vision.encoder import EncoderReader, VisionEncoder
from strata.vision.processor import GridProcessor, ImageProcessor, TileProcessor

_MIN_TOKENS, _MAX_TOKENS = 64, 4096  # of an image for Qwen: the checkpoints' least, and llama.cpp's most
_MOST_TILES_ACROSS = 6  # that idefics3's vocabulary has markers for


class QwenEncoder(VisionEncoder):
    """Of Qwen3.5 and its successors: 2-D RoPE, and an MLP that merges the patches."""

    architectures = ("qwen35", "qwen35moe", "qwen4exp")
    markers = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
    merge_key = "spatial_merge_size"

    def __init__(self, reader: EncoderReader, model_width: int) -> None:
        if reader.skip("v.deepstack."):
            reader.refuse("is an encoder of Qwen3-VL, whose deepstack layers Strata does not support")
        super().__init__(reader, model_width)
        self.rope_rates = rotation_rates(10000.0, (1.0,) * (self.heads.width // 4))
        area = (self.patch_size * self.merge) ** 2
        least, most = (reader.count(f"image_{end}_pixels", 0, least=0, most=2**32) // area for end in ("min", "max"))
        self._min_tokens, self._max_tokens = least or _MIN_TOKENS, min(most or _MAX_TOKENS, _MAX_TOKENS)
        joined = reader.width * self.merge**2
        self._up, self._down = reader.linear(joined, {"mm.0": joined}), reader.linear(joined, {"mm.2": model_width})

    def processor(self, tokenizer: Tokenizer, min_tokens: int | None, max_tokens: int | None) -> ImageProcessor:
        most = max_tokens or self._max_tokens
        if min_tokens and min_tokens > most:
            raise ConfigError(
                f"--image-min-tokens is {min_tokens}, but --image-max-tokens is {most}. Raise the latter."
            )
        return GridProcessor(
            placeholder=_marker_ids(tokenizer, self.markers)[1],
            marker="".join(self.markers),
            side=self.patch_size * self.merge,
            min_tokens=min_tokens or min(self._min_tokens, most),
            max_tokens=most,
        )

    def most_patches(self, max_tokens: int | None) -> int:
        return (max_tokens or self._max_tokens) * self.merge**2

    def project(self, ops: VisionOps[T], squares: Quantized[T]) -> T:
        hidden = ops.gelu(ops.matmul(squares, self._up.matrix), self._up.bias, "erf")
        return ops.add_bias(ops.matmul(hidden, self._down.matrix), self._down.bias)


class Idefics3Encoder(VisionEncoder):
    """Of SmolVLM: SigLIP on square tiles, and one matrix that merges the patches."""

    architectures = ("llama",)
    markers = ("<image>", "<fake_token_around_image>")
    merge_key = "projector.scale_factor"

    def __init__(self, reader: EncoderReader, model_width: int) -> None:
        super().__init__(reader, model_width)
        longest = reader.count("preproc_image_size", 4 * self.image_size)  # llama.cpp's first files lack the key
        self._across, self._tile_tokens = longest // self.image_size, (self.table_side // self.merge) ** 2
        if self.table_side % self.merge or longest % self.image_size or self._across > _MOST_TILES_ACROSS:
            reader.refuse(f"does not cut an image into up to {_MOST_TILES_ACROSS} tiles across, each of whole tokens")
        self._projection = reader.matrix(reader.width * self.merge**2, {"mm.model.fc": model_width})

    def processor(self, tokenizer: Tokenizer, min_tokens: int | None, max_tokens: int | None) -> ImageProcessor:
        if max_tokens and max_tokens < self._tile_tokens:
            raise ConfigError(f"--image-max-tokens is {max_tokens}, but this model needs {self._tile_tokens} or more.")
        return TileProcessor(
            placeholder=_marker_ids(tokenizer, self.markers)[0],
            marker=self.markers[0],
            side=self.image_size,
            across=self._tiles_across(max_tokens),
            tile_tokens=self._tile_tokens,
            encode=tokenizer.encode,
        )

    def most_patches(self, max_tokens: int | None) -> int:
        across = self._tiles_across(max_tokens)
        return (across**2 + 1 if across > 1 else 1) * self.table_side**2

    def project(self, ops: VisionOps[T], squares: Quantized[T]) -> T:
        return ops.matmul(squares, self._projection)

    def _tiles_across(self, max_tokens: int | None) -> int:
        """As many as leave room for a square image's tiles and its thumbnail."""
        if max_tokens is None:
            return self._across
        return min(math.isqrt(max(max_tokens // self._tile_tokens - 1, 1)), self._across)


ENCODERS: Mapping[str, type[VisionEncoder]] = {"qwen3vl_merger": QwenEncoder, "idefics3": Idefics3Encoder}


def holds_encoder(file: ModelFile) -> bool:
    return file.metadata.flag("clip.has_vision_encoder", False)


def require_seeing(metadata: Metadata) -> None:
    """Refuse a model that no encoder could serve, so that none is looked for."""
    architecture, tokens = metadata.string("general.architecture"), metadata.strings("tokenizer.ggml.tokens")
    if not any(architecture in kind.architectures and kind.markers[0] in tokens for kind in ENCODERS.values()):
        raise ModelError(
            f"Strata has no vision encoder for this {architecture} model. For images, choose SmolVLM, or Qwen3.5 or a "
            "successor."
        )


def read_encoder(file: ModelFile, architecture: str, model_width: int) -> VisionEncoder:
    """Check an encoder against a model of this architecture and width, and describe its parts. No matrix is read."""
    metadata, remedy = file.metadata, "Give --mmproj the encoder that was published with this model."
    if not holds_encoder(file):
        raise ModelError(f"{file.paths[0]} holds no vision encoder. {remedy}")
    key = "clip.projector_type" if "clip.projector_type" in metadata else "clip.vision.projector_type"
    if not (family := ENCODERS.get(metadata.string(key))):
        raise unsupported(metadata, key, "this kind of encoder", f"It runs {' and '.join(ENCODERS)}.")
    if not metadata.flag("clip.use_gelu", False):
        raise ModelError(f"{file.paths[0]} does not set clip.use_gelu, and Strata's encoders use GELU. {remedy}")
    width = metadata.integer("clip.vision.projection_dim")
    if architecture not in family.architectures or width != model_width:
        raise ModelError(
            f"{file.paths[0]} is an encoder for a {' or '.join(family.architectures)} model of width {width}, but the "
            f"model is a {architecture} of width {model_width}. {remedy}"
        )
    encoder = family(reader := EncoderReader(file), model_width)
    reader.require_all_read()
    return encoder


def _marker_ids(tokenizer: Tokenizer, markers: tuple[str, ...]) -> list[int]:
    if missing := [marker for marker in markers if marker not in tokenizer.markers]:
        raise ModelError(
            f"The model's vocabulary lacks {missing[0]}, so it cannot take this encoder's images. Use the model that "
            "was published with the encoder."
        )
    return [tokenizer.markers[marker] for marker in markers]
