"""The blocks that families are made of. Each maps normalised rows to an update of the residual stream."""

import math

import numpy as np
from numpy.typing import NDArray

from strata.models.reader import Reader
from strata.ops import Attention, Batch, Operand, Ops, T

_MAX_HEAD_WIDTH = 256
_MAX_EXPERTS = 1024
_MAX_TOP_K = 32


class SelfAttention:
    def __init__(
        self,
        reader: Reader,
        prefix: str,
        width: int,
        *,
        rates: NDArray[np.int64],
        epsilon: float,
        interleaved: bool,
        head_norms: bool,
    ) -> None:
        heads, head = reader.count("attention.head_count"), head_width(reader, width)
        kv_heads = reader.count("attention.head_count_kv", heads, most=heads)
        if heads % kv_heads:
            reader.refuse(f"has {heads} query heads, which its {kv_heads} key heads do not divide")
        outputs = {"q": heads * head, "k": kv_heads * head, "v": kv_heads * head}
        self.qkv = reader.matrix(width, {f"{prefix}attn_{name}": rows for name, rows in outputs.items()})
        self.output = reader.matrix(heads * head, {f"{prefix}attn_output": width})
        self.attention = Attention(
            heads=heads,
            kv_heads=kv_heads,
            width=head,
            scale=reader.positive("attention.scale", 1 / math.sqrt(head)),
            rates=rates,
            interleaved=interleaved,
            gains=np.stack([reader.floats(f"{prefix}attn_{name}_norm", head) for name in "qk"]) if head_norms else None,
            epsilon=epsilon,
        )
        reader.inventory.attention.append(self.attention)

    def __call__(self, ops: Ops[T, Batch], x: Operand[T], batch: Batch) -> T:
        return ops.matmul(ops.operand(ops.attend(ops.matmul(x, self.qkv), self.attention, batch)), self.output)


class FeedForward:
    def __init__(self, reader: Reader, prefix: str, width: int) -> None:
        hidden = reader.count("feed_forward_length")
        self.gate_up = reader.matrix(width, {f"{prefix}ffn_gate": hidden, f"{prefix}ffn_up": hidden})
        self.down = reader.matrix(hidden, {f"{prefix}ffn_down": width})

    def __call__(self, ops: Ops[T, Batch], x: Operand[T], batch: Batch) -> T:
        return ops.matmul(ops.swiglu(ops.matmul(x, self.gate_up)), self.down)


class Mixture:
    def __init__(self, reader: Reader, prefix: str, width: int) -> None:
        count = reader.count("expert_count", most=_MAX_EXPERTS)
        top_k = reader.count("expert_used_count", most=min(count, _MAX_TOP_K))
        hidden = reader.count("expert_feed_forward_length", 0, least=0) or reader.count("feed_forward_length")
        self.router = reader.matrix(width, {f"{prefix}ffn_gate_inp": count})
        self.experts = reader.experts(prefix, count, top_k, width, hidden)

    def __call__(self, ops: Ops[T, Batch], x: Operand[T], batch: Batch) -> T:
        return ops.mix(x, ops.matmul(x, self.router), self.experts)


def head_width(reader: Reader, width: int) -> int:
    return reader.count("attention.key_length", width // reader.count("attention.head_count"), most=_MAX_HEAD_WIDTH)
