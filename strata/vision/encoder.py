"""The vision transformer that all families share, read from a GGUF file in llama.cpp's `clip` layout."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from strata import numerics
from strata.formats.gguf import ModelFile
from strata.layers.reader import Reader
from strata.ops import Matrix, Quantized, T, Vector
from strata.ops.vision import Heads, LayerNorm, VisionOps
from strata.quant.types import StoredTensor, WeightType
from strata.text.tokenizer import Tokenizer
from strata.vision.decode import Pixels
from strata.vision.processor import ImageProcessor

TENSOR_PREFIXES = ("v.", "mm.")
PART_PATCHES = 8192  # times blocks: about the work of a long step on numpy


class Linear(NamedTuple):
    matrix: Matrix
    bias: Vector


class EncoderReader(Reader):
    section = "clip.vision"
    block_prefix = "v.blk"
    epsilon_key = "attention.layer_norm_epsilon"

    def __init__(self, file: ModelFile) -> None:
        super().__init__(file)
        if file.metadata.string("general.architecture") != "clip":  # the other tensors are those of its model
            self.skip(*(name for name in file.tensors if not name.startswith(TENSOR_PREFIXES)))

    def linear(self, inputs: int, outputs: dict[str, int]) -> Linear:
        biases = [self.floats(name, count, suffix=".bias") for name, count in outputs.items()]
        return Linear(self.matrix(inputs, outputs), self.vector(np.concatenate(biases)))

    def norm(self, name: str) -> LayerNorm:
        weight, bias = (self.vector(self.floats(name, self.width, suffix=suffix)) for suffix in (".weight", ".bias"))
        return LayerNorm(weight, bias, self.epsilon)

    def outputs(self, name: str) -> int:
        return self._file.tensor(f"{self.prefix}{name}.weight").shape[0]

    def per_channel(self, key: str) -> NDArray[np.float64]:
        if len(values := self._file.metadata.numbers(self._key(key))) != 3 or not 0 < min(values) <= max(values) <= 1:
            self.damaged(f"does not give {self._key(key)} as three numbers above 0 and up to 1")
        return np.array(values)


@dataclass(frozen=True, slots=True)
class Block:
    attention_norm: LayerNorm
    qkv: Linear
    attention_output: Linear
    mlp_norm: LayerNorm
    up: Linear
    down: Linear

    @classmethod
    def read(cls, reader: EncoderReader) -> "Block":
        width, up, down = reader.width, "ffn_up", "ffn_down"
        if reader.outputs(down) != width:  # llama.cpp's first files have the two names swapped
            up, down = down, up
        hidden = reader.outputs(up)
        return cls(
            attention_norm=reader.norm("ln1"),
            qkv=reader.linear(width, reader.merged("attn_qkv", {f"attn_{role}": width for role in "qkv"})),
            attention_output=reader.linear(width, {"attn_out": width}),
            mlp_norm=reader.norm("ln2"),
            up=reader.linear(width, {up: hidden}),
            down=reader.linear(hidden, {down: width}),
        )


class VisionEncoder(ABC):
    """Patches with learned positions, pre-norm blocks, and a family's projection of each square of patches to a token.

    Patches are ordered by those squares, so that joining a square is a reshape.
    """

    architectures: ClassVar[tuple[str, ...]]  # of the models that it serves
    markers: ClassVar[tuple[str, ...]]  # the tokens that those models have for an image
    merge_key: ClassVar[str]
    rope_rates: NDArray[np.int64] | None = None

    def __init__(self, reader: EncoderReader, model_width: int) -> None:
        """A family goes on to read its projection to `model_width`."""
        self.inventory = reader.inventory
        self.patch_size = reader.count("patch_size", most=64)
        self.merge = reader.count(self.merge_key, 2, most=8)
        self.image_size = reader.count("image_size", least=self.patch_size * self.merge)
        self.table_side = self.image_size // self.patch_size
        count = reader.count("attention.head_count")
        self.heads = Heads(count, reader.width // count)
        if reader.width % (4 * count) or self.heads.width > numerics.MAX_PATCH_HEAD_WIDTH:
            reader.refuse(
                f"has {count} heads in a width of {reader.width}, where a head needs a multiple of 4 values, up to "
                f"{numerics.MAX_PATCH_HEAD_WIDTH}"
            )
        mean, deviation = reader.per_channel("image_mean"), reader.per_channel("image_std")
        self._scale, self._shift = (
            reader.vector(np.tile(values.astype(np.float32), self.patch_size**2))
            for values in (1 / (255 * deviation), -mean / deviation)
        )
        self._embedding = self._read_embedding(reader)
        self._positions = reader.vector(reader.floats("v.position_embd", self.table_side**2, reader.width))
        self._blocks = []
        for layer in map(reader.at, range(reader.count("block_count"))):
            layer.inventory = self.inventory
            self._blocks.append(Block.read(layer))
        self._norm = reader.norm("v.post_ln")

    @abstractmethod
    def processor(self, tokenizer: Tokenizer, min_tokens: int | None, max_tokens: int | None) -> ImageProcessor:
        """The preprocessing, given `--image-min-tokens` and `--image-max-tokens`."""

    @abstractmethod
    def most_patches(self, max_tokens: int | None) -> int: ...

    @abstractmethod
    def project(self, ops: VisionOps[T], squares: Quantized[T]) -> T:
        """A token's embedding for each square of patches."""

    def encode(self, ops: VisionOps[T], tiles: Pixels) -> T:
        parts = self.encode_in_parts(ops, tiles)
        try:
            while True:
                next(parts)
        except StopIteration as done:
            return cast(T, done.value)

    def encode_in_parts(self, ops: VisionOps[T], tiles: Pixels) -> Generator[None, None, T]:
        rows, columns = (side // self.patch_size for side in tiles.shape[1:3])
        places = self._in_squares(np.moveaxis(np.indices((rows, columns), np.int32), 0, -1)[None], 1)
        corners, weights = (ops.array(np.tile(part, (len(tiles), 1))) for part in self._bilinear(places))
        rope = None if self.rope_rates is None else (ops.array(places), ops.array(self.rope_rates))
        pixels = ops.scale_pixels(ops.array(self._in_squares(tiles, self.patch_size)), self._scale, self._shift)

        x = ops.interpolate(self._positions, corners, weights)
        y, bias = ops.matmul(pixels, self._embedding.matrix), self._embedding.bias
        blocks_in_part = -(-PART_PATCHES // (len(tiles) * len(places)))
        for index, block in enumerate(self._blocks):
            if index and index % blocks_in_part == 0:
                yield
            x, inputs = ops.add_norm(x, y, bias, block.attention_norm)
            y = ops.attend(ops.matmul(inputs, block.qkv.matrix), block.qkv.bias, self.heads, len(tiles), rope)
            y = ops.matmul(ops.quantize(y), block.attention_output.matrix)
            x, inputs = ops.add_norm(x, y, block.attention_output.bias, block.mlp_norm)
            inputs = ops.gelu(ops.matmul(inputs, block.up.matrix), block.up.bias, "tanh")
            y, bias = ops.matmul(inputs, block.down.matrix), block.down.bias
        x = ops.final_norm(x, y, bias, self._norm)
        return self.project(ops, ops.quantize(x.reshape(len(x) // self.merge**2, -1)))

    def _read_embedding(self, reader: EncoderReader) -> Linear:
        """A second kernel is for a video's second frame. A still image is both frames, so the two are added."""
        shape = reader.width, 3, self.patch_size, self.patch_size
        kernel = reader.floats("v.patch_embd", *shape)
        if reader.has("v.patch_embd", ".weight.1"):
            kernel = kernel + reader.floats("v.patch_embd", *shape, suffix=".weight.1")
        rows = np.moveaxis(kernel, 1, -1).reshape(reader.width, -1)  # in the order of a patch's bytes
        matrix = Matrix((StoredTensor("v.patch_embd.weight", WeightType.F32, rows.shape, rows.view(np.uint8)),))
        self.inventory.matrices.append(matrix)
        return Linear(matrix, reader.vector(reader.floats("v.patch_embd", reader.width, suffix=".bias")))

    def _in_squares(self, tiles: NDArray[np.generic], size: int) -> NDArray[np.generic]:
        """[tiles, height, width, channels] as a row for each patch of `size` x `size`. Any margin is dropped."""
        count, height, width, channels = tiles.shape
        side = size * self.merge
        whole = tiles[:, : height // side * side, : width // side * side]
        cut = whole.reshape(count, height // side, self.merge, size, width // side, self.merge, size * channels)
        return cut.transpose(0, 1, 4, 2, 5, 3, 6).reshape(-1, size * size * channels)

    def _bilinear(self, places: NDArray[np.generic]) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """Each patch's four rows of the table of positions, and their weights. The corners of the two grids align."""
        last, spans = self.table_side - 1, np.maximum(places.max(axis=0), 1)
        before, remainder = np.divmod(places.astype(np.int64) * last, spans)
        indices = np.stack([before, np.minimum(before + 1, last)], axis=-1)  # [patches, row or column, 2]
        shares = np.stack([spans - remainder, remainder], axis=-1)
        corners = indices[:, 0, :, None] * self.table_side + indices[:, 1, None, :]
        weights = shares[:, 0, :, None] * shares[:, 1, None, :] / spans.prod()
        return corners.reshape(-1, 4).astype(np.int32), weights.reshape(-1, 4).astype(np.float32)
