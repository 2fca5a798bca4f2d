"""A matrix product, and the gated MLP."""

from strata.layers.reader import Reader
from strata.ops import Activation, Batch, Ops, Quantized, T


class Linear:
    """Several projections of one input, by name and number of outputs, as one product."""

    def __init__(self, reader: Reader, inputs: int, outputs: dict[str, int], *, bias: bool = False) -> None:
        self.matrix = reader.matrix(inputs, outputs, bias=bias)

    def __call__(self, ops: Ops[T, Batch], x: Quantized[T]) -> T:
        return ops.matmul(x, self.matrix)


class MLP:
    """down(activation(gate x, up x)), which is SwiGLU by default."""

    def __init__(
        self,
        reader: Reader,
        hidden_key: str = "feed_forward_length",
        suffix: str = "",
        *,
        activation: Activation = "silu",
    ) -> None:
        self.activation = activation
        hidden = reader.count(hidden_key, per_layer=True)
        self.gate_up = Linear(reader, reader.width, {f"ffn_gate{suffix}": hidden, f"ffn_up{suffix}": hidden})
        self.down = Linear(reader, hidden, {f"ffn_down{suffix}": reader.width})

    def __call__(self, ops: Ops[T, Batch], x: Quantized[T], batch: Batch) -> T:
        return self.down(ops, ops.glu(self.gate_up(ops, x), self.activation))
