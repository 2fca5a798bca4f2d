"""The primitives of strata.ops on numpy."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from strata import numerics
from strata.cpu import activations
from strata.cpu.arithmetic import Array, activate, const, normalize, sigmoid, silu, similarity_gate, soft_cap
from strata.cpu.attention import attend, store_kv
from strata.cpu.convolution import convolve, previous
from strata.cpu.decode import dequantize_rows
from strata.cpu.deltanet import delta
from strata.cpu.experts import ExpertRunner, route
from strata.cpu.indexer import select, store_blocks
from strata.cpu.matmul import multiply
from strata.cpu.ngrams import NgramReader
from strata.cpu.weights import DecodedSlabs, Slab, decoded_bytes
from strata.cpu.workers import Workers
from strata.formats.progress import Progress, tally
from strata.ops import (
    Attention,
    Capacity,
    Convolution,
    Delay,
    DeltaNet,
    Experts,
    Inventory,
    Matrix,
    Ngrams,
    Ops,
    Quantized,
    Span,
    Vector,
    given_embeddings,
)
from strata.ops.parts import Stateful
from strata.ops.state import ArrayStore, Scope


class CpuOps(Ops[Array, Sequence[Span]]):
    """A batch is the step's spans."""

    def __init__(self, inventory: Inventory, capacity: Capacity, workers: Workers, progress: Progress) -> None:
        self._workers = workers
        self.state: dict[Stateful, dict[str, Array]] = {part: {} for part in inventory.stateful}
        self.pages = self._allocate(inventory, "page", capacity)
        self.states = self._allocate(inventory, "sequence", capacity)
        self.ngrams = {part: NgramReader(part, capacity.table_io, progress) for part in inventory.ngrams}
        self._dense, cached = _weight_caches(inventory, capacity, workers)
        self.experts = ExpertRunner(workers, cached)

        dense = [slab for matrix in inventory.matrices for slab in self._dense.slabs(matrix)]
        routed = [
            slab
            for layer in inventory.experts
            for expert in range(layer.count)
            for slab in cached.slabs(layer.gate_up, expert) + cached.slabs(layer.down, expert)
        ]
        jobs = [(self._dense, slab) for slab in self._dense.fitting(dense)]
        jobs += [(cached, slab) for slab in cached.fitting(routed)]
        advance = tally(progress, "Loading", sum(slab.decoded_bytes for _, slab in jobs))
        workers.map(lambda job: advance(job[0].get(job[1]).nbytes), jobs)
        if workers.processes:
            workers.processes.warm_up()

    def _allocate(self, inventory: Inventory, scope: Scope, capacity: Capacity) -> ArrayStore:
        as_bytes = []
        for part, name, declared in inventory.state(scope, capacity):
            array = self.state[part][name] = np.zeros((declared.entries(capacity), *declared.shape), declared.dtype)
            as_bytes.append([array.reshape(len(array), -1).view(np.uint8)])
        return ArrayStore(as_bytes)

    silu = staticmethod(silu)
    sigmoid = staticmethod(sigmoid)
    activate = staticmethod(activate)
    quantize = staticmethod(activations.quantize_activations)
    similarity_gate = staticmethod(similarity_gate)

    def add(self, x: Array, y: Array | float) -> Array:
        return x + _as_array(y)

    def multiply(self, x: Array, y: Array | float) -> Array:
        return x * _as_array(y)

    def concatenate(self, parts: Sequence[Array]) -> Array:
        return np.concatenate(parts, axis=-1)

    def vector(self, vector: Vector) -> Array:
        return vector.values

    def embed(self, table: Matrix, batch: Sequence[Span]) -> Array:
        rows = dequantize_rows(table.parts[0].rows(np.concatenate([span.tokens for span in batch])))
        for row, values in given_embeddings(batch).items():
            rows[row] = values
        return rows

    def embed_ngrams(self, ngrams: Ngrams, batch: Sequence[Span]) -> Array:
        return self.ngrams[ngrams].look_up(batch, self._workers)

    def rms_norm(self, x: Array, weight: Vector, epsilon: float, parts: int = 1) -> Array:
        return normalize(x.reshape(len(x), parts, -1), weight.values.reshape(parts, -1), epsilon).reshape(x.shape)

    def matmul(self, x: Quantized[Array], matrix: Matrix) -> Array:
        return self._multiply(x, matrix, self._dense.slabs(matrix))

    def run_experts(
        self, x: Quantized[Array], scores: Array, experts: Experts, batch: Sequence[Span]
    ) -> tuple[Array, Array, Array]:
        choices, weights = route(scores, experts.top_k)
        outputs = self.experts.run(x, experts, np.arange(len(scores)).repeat(experts.top_k), choices.ravel())
        return choices, weights, outputs.reshape(*choices.shape, -1)

    def attend(self, qkv: Array, index: Array | None, attention: Attention, batch: Sequence[Span]) -> Array:
        selected = None if index is None else select(index, attention, self.state[attention], batch)
        return attend(qkv, attention, self.state[attention], batch, self._workers, selected)

    def store_kv(self, qkv: Array, index: Array | None, attention: Attention, batch: Sequence[Span]) -> None:
        if index is not None:
            store_blocks(index, attention, self.state[attention], batch)
        store_kv(qkv, attention, self.state[attention], batch)

    def delta_net(self, projected: Array, layer: DeltaNet, batch: Sequence[Span]) -> Array:
        return delta(projected, layer, self.state[layer], batch, self._workers)

    def convolve_silu(self, x: Array, convolution: Convolution, batch: Sequence[Span]) -> Array:
        return silu(convolve(x, convolution, self.state[convolution]["conv_inputs"], batch))

    def previous(self, x: Array | None, delay: Delay, batch: Sequence[Span]) -> Array:
        return previous(x, self.state[delay]["rows"], batch)

    def score(self, x: Quantized[Array], head: Matrix, ranges: Sequence[range]) -> Array:
        """Logits, but UNSCORED outside the ranges."""
        wanted = [
            slab
            for slab in self._dense.slabs(head)
            if any(slab.column < ids.stop and ids.start < slab.column + slab.rows for ids in ranges)
        ]
        logits = self._multiply(x, head, wanted)
        out = np.full_like(logits, numerics.UNSCORED)
        for ids in ranges:
            out[:, ids.start : ids.stop] = logits[:, ids.start : ids.stop]
        return out

    def _sum_in_order(self, x: Array) -> Array:
        """In one call. numpy adds in order along any axis but the fastest."""
        return np.asarray(np.add.reduce(np.ascontiguousarray(x), axis=1, initial=0.0))

    def _multiply(self, x: Quantized[Array], matrix: Matrix, wanted: Sequence[Slab]) -> Array:
        y = multiply(x, [(range(len(x[0])), wanted)], matrix.outputs, self._dense, self._workers)
        if matrix.bias:
            y += matrix.bias.values
        if matrix.soft_cap:
            for row in y:  # one at a time, since each of the cap's temporaries is as large as its input
                row[:] = soft_cap(row, matrix.soft_cap)
        return y


class DeferringOps(CpuOps):
    """What the engine runs. Only a GPU reads activations as integers, so each product is left to quantize its input."""

    @staticmethod
    def quantize(x: Array) -> Quantized[Array]:
        return cast("Quantized[Array]", activations.Deferred(x))


def _as_array(y: Array | float) -> Array:
    return y if isinstance(y, np.ndarray) else const(float(y))


def _weight_caches(inventory: Inventory, capacity: Capacity, workers: Workers) -> tuple[DecodedSlabs, DecodedSlabs]:
    """For the dense weights and for the experts. Helper processes share the experts only if none is ever evicted."""
    dense = min(capacity.matrix_bytes, sum(decoded_bytes(matrix.parts) for matrix in inventory.matrices))
    experts = sum(layer.count * decoded_bytes(layer.gate_up.parts + layer.down.parts) for layer in inventory.experts)
    evict = capacity.expert_bytes < experts
    processes = workers.start_processes(dense if evict else dense + experts)
    # Processes want a slab each. Threads want large ones, since they queue for the GIL between numpy's calls.
    pieces = processes.count if processes else 1
    matrices = DecodedSlabs(capacity.matrix_bytes, evict=False, processes=processes, pieces=pieces)
    if evict:
        return matrices, DecodedSlabs(capacity.expert_bytes, evict=True)
    top_k = min((layer.top_k for layer in inventory.experts), default=1)
    return matrices, DecodedSlabs(capacity.expert_bytes, evict=False, processes=processes, pieces=-(-pieces // top_k))
