"""A matrix product with an optional bias, and the gated MLP."""

import numpy as np

from strata.layers.reader import Reader
from strata.ops import Batch, Ops, Quantized, T


class Linear:
    """Several projections of one input, by name and number of outputs, as one product."""

    def __init__(self, reader: Reader, inputs: int, outputs: dict[str, int], *, bias: bool = False) -> None:
        self.matrix = reader.matrix(inputs, outputs)
        self.bias = None
        if bias:
            biases = [reader.floats(name, rows, suffix=".bias") for name, rows in outputs.items()]
            self.bias = reader.vector(np.concatenate(biases))

    def __call__(self, ops: Ops[T, Batch], x: Quantized[T]) -> T:
        y = ops.matmul(x, self.matrix)
        return ops.add(y, ops.vector(self.bias)) if self.bias else y


class MLP:
    """SwiGLU: down(silu(gate x) * up x)."""

    def __init__(self, reader: Reader, hidden_key: str = "feed_forward_length", suffix: str = "") -> None:
        hidden = reader.count(hidden_key, per_layer=True)
        self.gate_up = Linear(reader, reader.width, {f"ffn_gate{suffix}": hidden, f"ffn_up{suffix}": hidden})
        self.down = Linear(reader, hidden, {f"ffn_down{suffix}": reader.width})

    def __call__(self, ops: Ops[T, Batch], x: Quantized[T], batch: Batch) -> T:
        return self.down(ops, ops.swiglu(self.gate_up(ops, x)))
