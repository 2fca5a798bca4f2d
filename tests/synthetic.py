"""Random tensors and models of any weight type. They rest on raw PCG64 output, which no numpy release may change."""

import dataclasses
import math
import zlib

import gguf
import numpy as np

from strata.ops import Capacity
from strata.quant.schemes import SCHEMES
from strata.quant.types import StoredTensor, WeightType

SCALE_FIELDS = {
    "Q4_1": (0, 2),
    "Q5_1": (0, 2),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    "TQ1_0": (52,),
    "TQ2_0": (64,),
}


def raw_bytes(bits, count):
    return bits.random_raw(-(-count // 8)).view(np.uint8)[:count]


def uniform(bits, count, low, high):
    return (low + (high - low) * (raw_bytes(bits, 4 * count).view(np.uint32) / 2**32)).astype(np.float32)


def float_tensor(kind, values, name="weight"):
    if kind is WeightType.BF16:
        stored = (values.view(np.uint32) >> 16).astype(np.uint16)
    else:
        stored = values.astype(f"f{kind.block_bytes}")
    return StoredTensor(name, kind, values.shape, np.ascontiguousarray(stored).view(np.uint8))


def set_scales(kind, blocks, scales):
    """Give uint8 [blocks, bytes] the f16 scales [blocks, 2]: the scale, then the offset's where there is one."""
    if kind is WeightType.MXFP4:  # the power of two at or below the magnitude
        blocks[:, 0] = scales[:, 0].astype(np.float32).view(np.uint32) >> 23 & 255
        return
    if kind is WeightType.IQ1_M:
        nibbles = scales[:, :1].view(np.uint16) >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | (nibbles << 4).astype(np.uint8)
        return
    for i, start in enumerate(SCALE_FIELDS.get(kind.name, (0,))):
        blocks[:, start : start + 2] = np.ascontiguousarray(scales[:, i : i + 1]).view(np.uint8)


def random_tensor(kind, shape, seed, peak=1.0, name="weight"):
    """Random blocks, with scales of both signs, whose values reach about `peak`."""
    bits, count = np.random.PCG64(seed), math.prod(shape) // kind.block_values
    if not kind.quantized:
        return float_tensor(kind, uniform(bits, count, -peak / 2, peak / 2).reshape(shape), name)
    scheme = SCHEMES[kind]
    blocks = raw_bytes(bits, count * kind.block_bytes).reshape(count, -1)
    reach = np.array([scheme.reach * scheme.factor, 2 * max(scheme.offset_reach, 1)], np.float32)
    set_scales(kind, blocks, (uniform(bits, 2 * count, -peak, peak).reshape(-1, 2) / reach).astype(np.float16))
    return StoredTensor(name, kind, shape, blocks.reshape(*shape[:-1], -1))


def capacity(**changes):
    roomy = {"matrix_bytes": 1 << 40, "expert_bytes": 1 << 40, "pcie_frac": 1.0, "threads": 2}
    return Capacity(
        **{
            "kv_bytes": 1,
            "pages": 16,
            "context_pages": changes.get("pages", 16),
            "sequences": 4,
            "step_rows": 512,
            "graph_rows": 32,
            "decoded_bytes": 32 << 20,
            **roomy,
            **changes,
        }
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    """A granitemoe. `types` are dealt out to the matrices in turn, except to the routers, which are F32."""

    types: tuple
    embedding: WeightType = WeightType.Q8_0
    layers: int = 2
    width: int = 256
    hidden: int = 256
    heads: int = 4
    kv_heads: int = 2
    experts: int = 4
    top_k: int = 2
    vocabulary: int = 300
    context: int = 4096

    def tensors(self):
        width, kv = self.width, self.width // self.heads * self.kv_heads
        shapes = {"attn_q": (width, width), "attn_k": (kv, width), "attn_v": (kv, width), "attn_output": (width, width)}
        shapes |= {f"ffn_{name}_exps": (self.experts, self.hidden, width) for name in ("gate", "up")}
        shapes["ffn_down_exps"] = (self.experts, width, self.hidden)
        yield _matrix("token_embd", self.embedding, (self.vocabulary, width))
        yield _norm("output_norm", width)
        for layer in range(self.layers):
            yield _norm(f"blk.{layer}.attn_norm", width)
            yield _norm(f"blk.{layer}.ffn_norm", width)
            yield _matrix(f"blk.{layer}.ffn_gate_inp", WeightType.F32, (self.experts, width))
            for i, (name, shape) in enumerate(shapes.items(), layer * len(shapes)):
                yield _matrix(f"blk.{layer}.{name}", self.types[i % len(self.types)], shape)

    def write(self, path, edit=lambda tensors: tensors, **keys):
        """`edit` may change the list of tensors, and `keys` add to the metadata or replace it."""
        writer = gguf.GGUFWriter(path, "granitemoe")
        for key, value in (self._metadata() | keys).items():
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
        for tensor in edit(list(self.tensors())):
            writer.add_tensor(tensor.name, tensor.data.view(np.int8), tensor.shape, tensor.type.ggml_id)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def _metadata(self):
        visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
        tokens = [*map(chr, visible), *map(chr, range(256, 512 - len(visible))), "th"]
        tokens += [f"w{i}" for i in range(len(tokens), self.vocabulary - 1)] + ["<|end_of_text|>"]
        settings = {
            "block_count": self.layers,
            "context_length": self.context,
            "embedding_length": self.width,
            "feed_forward_length": self.hidden,
            "expert_count": self.experts,
            "expert_used_count": self.top_k,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.layer_norm_rms_epsilon": 1e-6,
            "attention.scale": 0.125,
            "rope.freq_base": 1.5e6,
            "embedding_scale": 0.7,
            "residual_scale": 0.6,
            "logit_scale": 1.5,
        }
        return {f"granitemoe.{key}": value for key, value in settings.items()} | {
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": "refact",
            "tokenizer.ggml.tokens": tokens,
            "tokenizer.ggml.token_type": [1] * (len(tokens) - 1) + [3],
            "tokenizer.ggml.merges": ["t h"],
            "tokenizer.ggml.eos_token_id": len(tokens) - 1,
        }


def _matrix(name, kind, shape):
    return random_tensor(kind, shape, zlib.crc32(name.encode()), 8 / math.sqrt(shape[-1]), f"{name}.weight")


def _norm(name, width):
    norm_weight = uniform(np.random.PCG64(zlib.crc32(name.encode())), width, 0.5, 1.5)
    return float_tensor(WeightType.F32, norm_weight, f"{name}.weight")
