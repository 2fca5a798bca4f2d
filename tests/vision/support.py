"""The tiny models that take images, and random encoders of any size."""

import dataclasses
import io
import math
import zlib
from pathlib import Path

import gguf
import numpy as np
from PIL import Image

from strata import Config, Engine
from strata.quant.types import WeightType
from tests.synthetic import float_tensor, random_tensor, uniform

FIXTURES = Path(__file__).parent.parent / "fixtures" / "vision"
QWENS = ["qwen35", "qwen35moe", "qwen4exp"]


def seeing(family, **settings):
    """An engine with the preprocessing that the family's reference was made with."""
    config = {"device": "cpu", "threads": 1, "vision": True, "image_min_tokens": 4, "image_max_tokens": 256}
    return Engine(FIXTURES / family / "model.gguf", Config(**config | settings))


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)


def saved(image, kind, **options):
    """The bytes of a file, for a Pillow image or an array."""
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@dataclasses.dataclass(frozen=True, kw_only=True)
class QwenEncoder:
    """Random weights in the layout of Qwen's mmproj files. The defaults are the sizes of Qwen3.8-Flash-Next's."""

    kind: WeightType = WeightType.BF16
    layers: int = 27
    width: int = 1152
    hidden: int = 4304
    heads: int = 16
    patch: int = 16
    table_side: int = 48
    model_width: int = 2560

    def tensors(self):
        width, joined = self.width, 4 * self.width
        for name in ("v.patch_embd.weight", "v.patch_embd.weight.1"):
            yield _floats(name, (width, 3, self.patch, self.patch), -1 / self.patch, 1 / self.patch)
        yield _floats("v.patch_embd.bias", (width,), -0.5, 0.5)
        yield _floats("v.position_embd.weight", (self.table_side**2, width), -1, 1)
        norms, matrices = ["v.post_ln"], {"mm.0": (joined, joined), "mm.2": (self.model_width, joined)}
        for block in (f"v.blk.{layer}" for layer in range(self.layers)):
            norms += [f"{block}.ln1", f"{block}.ln2"]
            matrices |= {f"{block}.attn_qkv": (3 * width, width), f"{block}.attn_out": (width, width)}
            matrices |= {f"{block}.ffn_up": (self.hidden, width), f"{block}.ffn_down": (width, self.hidden)}
        for name in norms:
            yield _floats(f"{name}.weight", (width,), 0.5, 1.5)
            yield _floats(f"{name}.bias", (width,), -0.5, 0.5)
        for name, (outputs, inputs) in matrices.items():
            kind = WeightType.F16 if inputs % self.kind.block_values else self.kind  # as llama.cpp chooses
            yield random_tensor(kind, (outputs, inputs), zlib.crc32(name.encode()), 4 / inputs**0.5, f"{name}.weight")
            yield _floats(f"{name}.bias", (outputs,), -0.5, 0.5)

    def write(self, path, edit=lambda tensors: tensors, **keys):
        """`edit` may change the list of tensors, and `keys` add to the metadata or replace it."""
        sizes = {
            "block_count": self.layers,
            "embedding_length": self.width,
            "feed_forward_length": self.hidden,
            "attention.head_count": self.heads,
            "attention.layer_norm_epsilon": 1e-6,
            "patch_size": self.patch,
            "image_size": self.patch * self.table_side,
            "spatial_merge_size": 2,
            "projection_dim": self.model_width,
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
        }
        usual = {"clip.has_vision_encoder": True, "clip.use_gelu": True, "clip.projector_type": "qwen3vl_merger"}
        writer = gguf.GGUFWriter(path, "clip")
        for key, value in (usual | {f"clip.vision.{key}": value for key, value in sizes.items()} | keys).items():
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
        for tensor in edit(list(self.tensors())):
            writer.add_tensor(tensor.name, tensor.data.view(np.int8), tensor.shape, tensor.type.ggml_id)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


TINY = QwenEncoder(layers=1, width=32, hidden=40, heads=1, patch=4, table_side=4, model_width=64)


def _floats(name, shape, low, high):
    values = uniform(np.random.PCG64(zlib.crc32(name.encode())), math.prod(shape), low, high)
    return float_tensor(WeightType.F32, values.reshape(shape), name)
