"""The blocks that families are made of. Each maps normalised rows to an update of the residual stream."""

import math
import warnings
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from strata.models.reader import Reader
from strata.models.rotary import read_rates
from strata.ops import Attention, Batch, Convolution, DeltaNet, Indexer, Matrix, Ops, Quantized, T

_MAX_HEAD_WIDTH = 256
_MAX_EXPERTS = 1024
_MAX_TOP_K = 32
_RATIO = 4


@dataclass(frozen=True, slots=True, kw_only=True)
class Style:
    """What a family fixes, and its files do not record."""

    interleaved: bool = False  # RoPE pairs neighbours, as llama.cpp's converter arranges for llama and granite
    head_norms: bool = False  # queries and keys have an RMS norm for each head
    gated_attention: bool = False
    sigmoid_delta_gate: bool = False  # rather than SiLU
    second_norm: str = "ffn_norm"


@dataclass(frozen=True, slots=True, eq=False)
class Common:
    """What every block of a model is built from."""

    reader: Reader
    style: Style
    width: int
    head_width: int
    epsilon: float
    rates: NDArray[np.int64]

    @classmethod
    def read(cls, reader: Reader, style: Style) -> "Common":
        width = reader.count("embedding_length")
        head = reader.count("attention.key_length", width // reader.count("attention.head_count"), most=_MAX_HEAD_WIDTH)
        return cls(
            reader, style, width, head, reader.positive("attention.layer_norm_rms_epsilon"), read_rates(reader, head)
        )


class SelfAttention:
    def __init__(self, common: Common, prefix: str) -> None:
        reader, style, head = common.reader, common.style, common.head_width
        heads = reader.count("attention.head_count")
        kv_heads = reader.count("attention.head_count_kv", heads, most=heads)
        if heads % kv_heads:
            reader.damaged(f"has {heads} query heads, which its {kv_heads} key heads do not divide")
        outputs = {
            "attn_q": (1 + style.gated_attention) * heads * head,
            "attn_k": kv_heads * head,
            "attn_v": kv_heads * head,
        }
        self.qkv = reader.matrix(common.width, reader.merged(prefix, "attn_qkv", outputs))
        self.output = reader.matrix(heads * head, {f"{prefix}attn_output": common.width})
        norms = [reader.floats(f"{prefix}attn_{name}_norm", head) for name in "qk" if style.head_norms]
        self.index: Matrix | None = None
        indexer = None
        if reader.has(f"{prefix}indexer.q_proj"):
            indexer, self.index = _read_indexer(common, prefix)
        elif any(reader.integers("attention.compress_ratios")[layer_of(prefix) :][:1]):
            reader.damaged(f"lacks the tensor {prefix}indexer.q_proj, which attention.compress_ratios calls for")
        self.attention = Attention(
            heads=heads,
            kv_heads=kv_heads,
            width=head,
            scale=reader.positive("attention.scale", 1 / math.sqrt(head)),
            rates=common.rates,
            interleaved=style.interleaved,
            norm_weight=np.stack(norms) if norms else None,
            epsilon=common.epsilon,
            gated=style.gated_attention,
            indexer=indexer,
        )
        reader.inventory.stateful.append(self.attention)

    def __call__(self, ops: Ops[T, Batch], x: Quantized[T], batch: Batch) -> T:
        index = ops.matmul(x, self.index) if self.index else None
        heads = ops.attend(qkv := ops.matmul(x, self.qkv), index, self.attention, batch)
        if not self.attention.gated:
            return ops.matmul(ops.quantize(heads), self.output)
        logits = qkv.reshape(len(qkv), -1, 2, self.attention.width)[:, : self.attention.heads, 1]
        gated = ops.gate_heads(heads, logits)
        del heads, qkv, logits
        return ops.matmul(gated, self.output)

    def store_kv(self, ops: Ops[T, Batch], x: Quantized[T], batch: Batch) -> None:
        """Cache the rows' keys and values, for later rows to attend to."""
        index = ops.matmul(x, self.index) if self.index else None
        ops.store_kv(ops.matmul(x, self.qkv), index, self.attention, batch)


def _read_indexer(common: Common, prefix: str) -> tuple[Indexer, Matrix]:
    reader, layer = common.reader, layer_of(prefix)
    heads = reader.count("attention.indexer.head_count", most=16)
    width = reader.count("attention.indexer.key_length", least=max(2 * len(common.rates), 32), most=_MAX_HEAD_WIDTH)
    ratio = int(reader.words("attention.compress_ratios", reader.count("block_count"))[layer])
    if not ratio:  # llama.cpp's converter writes zeros for a configuration that it does not understand
        warnings.warn(f"The model has an indexer but no compress ratio. Using the flagship's {_RATIO}.", stacklevel=1)
        ratio = _RATIO
    if width.bit_count() > 1 or ratio not in (2, 4, 8, 16):
        reader.refuse(f"indexes blocks of {ratio} tokens with heads of {width}, where powers of two are needed")
    norm_weight = np.stack([reader.floats(f"{prefix}indexer.{name}_norm", width) for name in "qk"])
    blocks = reader.count("attention.indexer.top_k", least=ratio) // ratio
    projection = reader.matrix(
        common.width, {f"{prefix}indexer.q_proj": heads * width, f"{prefix}indexer.k_proj": width}
    )
    return Indexer(heads=heads, width=width, ratio=ratio, blocks=blocks, norm_weight=norm_weight), projection


class Recurrence:
    """Gated DeltaNet."""

    def __init__(self, common: Common, prefix: str) -> None:
        reader = common.reader
        key_heads, heads = reader.count("ssm.group_count"), reader.count("ssm.time_step_rank")
        width = reader.count("ssm.state_size", least=8, most=_MAX_HEAD_WIDTH)
        if width.bit_count() > 1:
            reader.refuse(f"has DeltaNet heads of {width} values, where a power of two is needed")
        inner, channels = heads * width, (2 * key_heads + heads) * width
        outputs = reader.merged(prefix, "attn_qkv_gate", {"attn_qkv": channels, "attn_gate": inner})
        outputs |= reader.merged(prefix, "ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads})
        self.projection = reader.matrix(common.width, outputs)
        self.output = reader.matrix(inner, {f"{prefix}ssm_out": common.width})
        taps = reader.floats(f"{prefix}ssm_conv1d", channels, reader.count("ssm.conv_kernel", least=2, most=16))
        self.layer = DeltaNet(
            key_heads=key_heads,
            value_heads=heads,
            width=width,
            convolution=Convolution(taps.T.copy()),
            decay_rates=reader.floats(f"{prefix}ssm_a", heads, suffix=""),
            time_biases=reader.floats(f"{prefix}ssm_dt", heads, suffix=".bias"),
            norm_weight=reader.floats(f"{prefix}ssm_norm", width),
            epsilon=common.epsilon,
            sigmoid_gate=common.style.sigmoid_delta_gate,
        )
        reader.inventory.stateful.append(self.layer)

    def __call__(self, ops: Ops[T, Batch], x: Quantized[T], batch: Batch) -> T:
        return ops.matmul(ops.quantize(ops.delta_net(ops.matmul(x, self.projection), self.layer, batch)), self.output)


class FeedForward:
    def __init__(self, common: Common, prefix: str, suffix: str = "", key: str = "feed_forward_length") -> None:
        reader, hidden = common.reader, common.reader.count(key)
        self.gate_up = reader.matrix(common.width, {f"{prefix}ffn_{name}{suffix}": hidden for name in ("gate", "up")})
        self.down = reader.matrix(hidden, {f"{prefix}ffn_down{suffix}": common.width})

    def __call__(self, ops: Ops[T, Batch], x: Quantized[T], batch: Batch) -> T:
        return ops.matmul(ops.swiglu(ops.matmul(x, self.gate_up)), self.down)


class Mixture:
    """Routed experts, and in some families a gated one that every token uses."""

    def __init__(self, common: Common, prefix: str) -> None:
        reader = common.reader
        count = reader.count("expert_count", most=_MAX_EXPERTS)
        top_k = reader.count("expert_used_count", most=min(count, _MAX_TOP_K))
        hidden = reader.count("expert_feed_forward_length", 0, least=0) or reader.count("feed_forward_length")
        scores, self.shared = {f"{prefix}ffn_gate_inp": count}, None
        if reader.has(gate := f"{prefix}ffn_gate_inp_shexp"):
            scores[gate], self.shared = 1, FeedForward(common, prefix, "_shexp", "expert_shared_feed_forward_length")
        self.experts = reader.experts(prefix, count, top_k, hidden, reader.matrix(common.width, scores))

    def __call__(self, ops: Ops[T, Batch], x: Quantized[T], batch: Batch) -> T:
        shared = partial(self.shared, ops, x, batch) if self.shared else None
        return ops.moe(x, self.experts, shared, batch)


Block = SelfAttention | Recurrence | FeedForward | Mixture


def read_layer(common: Common, prefix: str) -> tuple[Block, Block]:
    """The block that mixes tokens and the one that does not, each of the kind that the layer has tensors for."""
    mixer = Recurrence if common.reader.has(f"{prefix}ssm_conv1d") else SelfAttention
    feed = Mixture if common.reader.has(f"{prefix}ffn_gate_inp") else FeedForward
    return mixer(common, prefix), feed(common, prefix)


def layer_of(prefix: str) -> int:
    """The number in a prefix such as `blk.7.`."""
    return int(prefix.split(".")[1])


def layer_prefixes(reader: Reader) -> list[str]:
    """Draft layers, which a file counts among its blocks, are left out, and need not be read."""
    blocks = reader.count("block_count")
    layers = blocks - reader.count("nextn_predict_layers", 0, least=0, most=blocks - 1)
    for draft in range(layers, blocks):
        if reader.pass_over(f"blk.{draft}.") and not reader.has(f"blk.{draft}.nextn.enorm"):
            reader.damaged(f"counts block {draft} as a draft layer, but it is an ordinary one")
    return [f"blk.{layer}." for layer in range(layers)]
