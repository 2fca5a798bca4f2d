"""Fused operations, each defined here as a composition of primitives.

numpy runs these definitions. A GPU overrides them with kernels, which must give the same bytes. So a new operation
works on every device as soon as it is written here, and a kernel for it only adds speed.
"""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple

from strata.ops.parts import Activation, Experts, Matrix, Vector
from strata.ops.primitives import Batch, Primitives, Quantized, T


class Sandwich(NamedTuple, Generic[T]):
    """A block's output that is normed before it joins the residual x, which becomes (x + norm(output)) * scale.

    A block with two branches gives both `outputs`, and a weight for each. Its output is the sum of their norms.
    """

    outputs: tuple[T, ...]
    weight: Vector
    scale: float = 1.0
    branch_weights: tuple[Vector, ...] = ()


class Ops(Primitives[T, Batch]):
    """All that a layer may call."""

    def add_norm(self, x: T | None, y: T, scale: float, weight: Vector, epsilon: float) -> tuple[T, Quantized[T]]:
        """The residual x + scale * y, and its RMSNorm."""
        total = self.multiply(y, scale)
        if x is not None:
            total = self.add(x, total)
        return total, self.quantize(self.rms_norm(total, weight, epsilon))

    def sandwich_norm(
        self, x: T, update: Sandwich[T], weights: Sequence[Vector], epsilon: float
    ) -> tuple[T, tuple[Quantized[T], ...]]:
        """The residual x after the update, and its RMSNorm with each of the weights."""
        y = update.outputs[0]
        if update.branch_weights:
            branches = zip(update.outputs, update.branch_weights, strict=True)
            y = self.add(*(self.rms_norm(output, weight, epsilon) for output, weight in branches))
        total = self.multiply(self.add(x, self.rms_norm(y, update.weight, epsilon)), update.scale)
        return total, tuple(self.quantize(self.rms_norm(total, weight, epsilon)) for weight in weights)

    def glu(self, gate_up: T, activation: Activation) -> Quantized[T]:
        width = gate_up.shape[1] // 2
        return self.quantize(self.activate(gate_up[:, :width], gate_up[:, width:], activation))

    def gate_heads(self, x: T, logits: T) -> Quantized[T]:
        """Attention's output times the sigmoid of `logits` [rows, heads, head width], which may be a slice."""
        return self.quantize(self.multiply(x, self.sigmoid(logits).reshape(x.shape)))

    def moe(self, x: Quantized[T], experts: Experts, shared: Callable[[], T] | None, batch: Batch) -> T:
        """The weighted sum of the routed experts, plus the `shared` one times the sigmoid of one more score."""
        scores = self.matmul(x, experts.router)
        total = self._mix_experts(x, scores[:, : experts.count], experts, batch)
        if shared:
            total = self.add(total, self.multiply(self.sigmoid(scores[:, -1:]), shared()))
        return total

    def moe_beside(
        self, x: Quantized[T], router_input: Quantized[T], experts: Experts, dense: Callable[[], T], batch: Batch
    ) -> tuple[T, T]:
        """The output of a `dense` branch, and the weighted sum of experts whose router has an input of its own."""
        return dense(), self._mix_experts(x, self.matmul(router_input, experts.router), experts, batch)

    def inject(self, x: T, y: T, logits: T) -> T:
        """A hyper-connection's write: add y to each residual stream of x, by `logits` [rows, streams]."""
        rows, streams = logits.shape
        weights = self.multiply(self.sigmoid(self.multiply(logits, 1 / streams)), 2.0)
        total = self.add(x.reshape(rows, streams, -1), self.multiply(weights[:, :, None], y[:, None]))
        return total.reshape(x.shape)  # type: ignore[no-any-return]

    def inject_norm(
        self, x: T, update: tuple[T, T] | None, weight: Vector, epsilon: float, streams: int
    ) -> tuple[T, T, Quantized[T]]:
        """The streams after any `update` (y, logits), then each one's RMSNorm, as values and quantized."""
        if update:
            x = self.inject(x, *update)
        normed = self.rms_norm(x, weight, epsilon, streams)
        return x, normed, self.quantize(normed)

    def mix_streams(self, x: T, quantized: Quantized[T], down: Matrix, up: Matrix, streams: int) -> tuple[T, T]:
        """A hyper-connection's read: the mean of x's streams, each gated by a low-rank function of x.

        `down` may have more outputs than `up` has inputs. Those are returned too, as a slice.
        """
        projected = self.matmul(quantized, down)
        low_rank = self.silu(self.multiply(projected[:, : up.inputs], 1 / streams))
        gated = self.multiply(self.sigmoid(self.matmul(self.quantize(low_rank), up)), x)
        total = self._sum_in_order(gated.reshape(len(x), streams, -1))
        return self.multiply(total, 1 / streams), projected[:, up.inputs :]

    def merge_streams(
        self, x: T, quantized: Quantized[T], down: Matrix, up: Matrix, streams: int
    ) -> tuple[Quantized[T], T]:
        """As `mix_streams`, with the mean quantized."""
        mixed, rest = self.mix_streams(x, quantized, down, up, streams)
        return self.quantize(mixed), rest

    def read_streams(
        self, x: T, update: tuple[T, T] | None, weight: Vector, epsilon: float, down: Matrix, up: Matrix, streams: int
    ) -> tuple[T, Quantized[T], T]:
        """`inject_norm` and then `merge_streams`: the updated streams, their mean, and `down`'s other outputs."""
        x, normed, quantized = self.inject_norm(x, update, weight, epsilon, streams)
        return x, *self.merge_streams(normed, quantized, down, up, streams)

    def multiply_pairs(self, first: T, streams: T, matrix: Matrix) -> T:
        """[first | stream] times the matrix's transpose, for each stream of first's width."""
        rows, width = first.shape
        repeated = self.concatenate([first] * (streams.shape[1] // width))
        pairs = self.concatenate([repeated.reshape(-1, width), streams.reshape(-1, width)])
        return self.matmul(self.quantize(pairs), matrix).reshape(rows, -1)  # type: ignore[no-any-return]

    def _mix_experts(self, x: Quantized[T], scores: T, experts: Experts, batch: Batch) -> T:
        choices, weights, outputs = self.run_experts(x, scores, experts, batch)
        if experts.down.bias:
            outputs = self.add(outputs, self.vector(experts.down.bias)[choices])
        if experts.scales:
            weights = self.multiply(weights, self.vector(experts.scales)[choices])
        return self._sum_in_order(self.multiply(weights[:, :, None], outputs))

    def _sum_in_order(self, x: T) -> T:
        """Over the middle axis of [rows, count, width]. Order: from +0, add 0, 1, ..."""
        total = self.add(x[:, 0], 0.0)
        for index in range(1, x.shape[1]):
            total = self.add(total, x[:, index])
        return total
