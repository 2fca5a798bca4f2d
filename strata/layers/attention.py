"""Causal self-attention with grouped queries."""

import math
import warnings

import numpy as np

from strata.layers.linear import Linear
from strata.layers.reader import Reader
from strata.layers.rope import MAX_HEAD_WIDTH, Rope
from strata.ops import Attention, Batch, Indexer, Ops, Quantized, T

_DEFAULT_RATIO = 4  # Qwen3.8-Flash-Next's


class SelfAttention:
    """Attention over earlier tokens: all, those in a window, or those that the layer's indexer chooses, if it has one.

    qkv_bias        the projections to queries, keys and values have biases
    output_bias     so has the projection of the heads' output
    qk_norm         each head's query and key get an RMSNorm before RoPE
    value_norm      with `qk_norm`, each value gets one too, without a weight
    keys_as_values  one projection gives both
    gated           the query projection also gives logits, whose sigmoid scales the heads' output
    window          a token sees only so many keys, counting its own
    sinks           each head has a learned logit that joins its softmax's denominator
    scale           of the scores, unless the file gives one. By default 1 / sqrt(head width)
    """

    def __init__(
        self,
        reader: Reader,
        rope: Rope,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: bool = False,
        value_norm: bool = False,
        keys_as_values: bool = False,
        gated: bool = False,
        window: int | None = None,
        sinks: bool = False,
        scale: float | None = None,
    ) -> None:
        width, heads = rope.head_width, reader.count("attention.head_count", per_layer=True)
        kv_heads = reader.count("attention.head_count_kv", heads, most=heads, per_layer=True)
        if heads % kv_heads:
            reader.damaged(f"has {heads} query heads, which its {kv_heads} key heads do not divide")
        queries = 2 * heads * width if gated else heads * width
        outputs = {"attn_q": queries, "attn_k": kv_heads * width}
        if not keys_as_values:
            outputs["attn_v"] = kv_heads * width
        self.qkv = Linear(reader, reader.width, reader.merged("attn_qkv", outputs), bias=qkv_bias)
        self.output = Linear(reader, heads * width, {"attn_output": reader.width}, bias=output_bias)
        indexer, self.index = (None, None) if window else _read_indexer(reader, rope)
        self.attention = Attention(
            heads=heads,
            kv_heads=kv_heads,
            width=width,
            scale=reader.positive("attention.scale", scale or 1 / math.sqrt(width)),
            rates=rope.rates,
            interleaved=rope.interleaved,
            norm_weight=np.stack([reader.floats(f"attn_{role}_norm", width) for role in "qk"]) if qk_norm else None,
            epsilon=reader.epsilon,
            sections=rope.sections,
            magnitude=rope.magnitude,
            value_norm=value_norm,
            keys_as_values=keys_as_values,
            gated=gated,
            window=window,
            sinks=reader.floats("attn_sinks", heads) if sinks else None,
            indexer=indexer,
            final=reader.final,
        )
        reader.inventory.stateful.append(self.attention)

    def __call__(self, ops: Ops[T, Batch], x: Quantized[T], batch: Batch) -> T:
        index = self.index(ops, x) if self.index else None
        qkv = self.qkv(ops, x)
        heads = ops.attend(qkv, index, self.attention, batch)
        if not self.attention.gated:
            return self.output(ops, ops.quantize(heads))
        logits = qkv.reshape(len(qkv), -1, 2, self.attention.width)[:, : self.attention.heads, 1]
        gated = ops.gate_heads(heads, logits)
        del heads, qkv, logits  # the memory plan counts on these being freed before the next product
        return self.output(ops, gated)

    def store_kv(self, ops: Ops[T, Batch], x: Quantized[T], batch: Batch) -> None:
        """Only cache the rows' keys and values, for later rows to attend to."""
        index = self.index(ops, x) if self.index else None
        ops.store_kv(self.qkv(ops, x), index, self.attention, batch)


def _read_indexer(reader: Reader, rope: Rope) -> tuple[Indexer | None, Linear | None]:
    """The layer's indexer, and the projection to its queries and key."""
    if not reader.has("indexer.q_proj"):
        if any(reader.integers("attention.compress_ratios")[reader.layer : reader.layer + 1]):
            reader.damaged(f"lacks the tensor {reader.prefix}indexer.q_proj, which attention.compress_ratios calls for")
        return None, None
    heads = reader.count("attention.indexer.head_count", most=16)
    width = reader.count("attention.indexer.key_length", least=max(2 * len(rope.rates), 32), most=MAX_HEAD_WIDTH)
    ratio = int(reader.unsigned("attention.compress_ratios", reader.count("block_count"))[reader.layer])
    if not ratio:  # llama.cpp's converter writes zeros for a configuration that it does not understand
        ratio = _DEFAULT_RATIO
        warnings.warn(f"The model has an indexer but no compress ratio. Using the flagship's {ratio}.", stacklevel=1)
    if width.bit_count() > 1 or ratio not in (2, 4, 8, 16):
        reader.refuse(f"indexes blocks of {ratio} tokens with heads of {width}, where powers of two are needed")
    norm_weight = np.stack([reader.floats(f"indexer.{role}_norm", width) for role in "qk"])
    blocks = reader.count("attention.indexer.top_k", least=ratio) // ratio
    projection = Linear(reader, reader.width, {"indexer.q_proj": heads * width, "indexer.k_proj": width})
    return Indexer(heads=heads, width=width, ratio=ratio, blocks=blocks, norm_weight=norm_weight), projection
