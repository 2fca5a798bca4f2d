"""The primitives of strata.ops on numpy."""

from collections.abc import Sequence

import numpy as np

from strata import numerics
from strata.cpu import activations
from strata.cpu.arithmetic import Array, f32, normalize, sigmoid, silu, similarity_gate
from strata.cpu.attention import KvPages, attend, store_kv
from strata.cpu.convolution import convolve, new_tails, previous
from strata.cpu.decode import dequantize_rows
from strata.cpu.deltanet import DeltaState, delta
from strata.cpu.experts import ExpertRunner, route
from strata.cpu.indexer import IndexPages, select, store_blocks
from strata.cpu.matmul import multiply
from strata.cpu.ngrams import NgramReader
from strata.cpu.store import CpuStore
from strata.cpu.weights import DecodedSlabs, slabs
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
)


class CpuOps(Ops[Array, Sequence[Span]]):
    """A batch is the step's spans."""

    def __init__(self, inventory: Inventory, capacity: Capacity, workers: Workers, progress: Progress) -> None:
        self._workers = workers
        self._dense = DecodedSlabs(capacity.matrix_bytes, evict=False)
        self._kv = {layer: KvPages(layer, capacity.pages, capacity.kv_bytes) for layer in inventory.attention}
        self._deltas = {layer: DeltaState(layer, capacity) for layer in inventory.delta_nets}
        self._indexes = {own: IndexPages(own.indexer, capacity) for own in inventory.attention if own.indexer}
        self._tails = {
            own: new_tails(own.ring(capacity.drafts), own.channels, capacity) for own in inventory.convolutions
        }
        self._delays = {own: new_tails(1 + capacity.drafts, own.width, capacity) for own in inventory.delays}
        self.pages = CpuStore(
            [np.moveaxis(array, 2, 0) for own in self._kv.values() for array in (own.codes, own.scales)]
            + [array for own in self._indexes.values() for array in (own.codes, own.scales)]
        )
        recurrent = [array for own in self._deltas.values() for array in (own.matrices, own.tails, own.log)]
        rings = [*self._tails.values(), *self._delays.values(), *(own.tails for own in self._indexes.values())]
        self.states = CpuStore(recurrent + rings)
        self.ngrams = {own: NgramReader(own, capacity.table_io, progress) for own in inventory.ngrams}
        cached = DecodedSlabs(capacity.expert_bytes, evict=True)
        self.experts = ExpertRunner(workers, cached)

        dense = [slab for matrix in inventory.matrices for slab in slabs(matrix)]
        routed = [
            slab
            for layer in inventory.experts
            for expert in range(layer.count)
            for slab in slabs(layer.gate_up, expert) + slabs(layer.down, expert)
        ]
        jobs = [
            (kept, slab) for kept, wanted in ((self._dense, dense), (cached, routed)) for slab in kept.fitting(wanted)
        ]
        advance = tally(progress, "Loading", sum(slab.decoded_bytes for _, slab in jobs))
        workers.map(lambda job: advance(job[0].get(job[1]).nbytes), jobs)

    silu = staticmethod(silu)
    sigmoid = staticmethod(sigmoid)
    quantize = staticmethod(activations.quantize_activations)
    similarity_gate = staticmethod(similarity_gate)

    def add(self, x: Array, y: Array | float) -> Array:
        return x + np.asarray(y, f32)

    def multiply(self, x: Array, y: Array | float) -> Array:
        return x * np.asarray(y, f32)

    def concatenate(self, parts: Sequence[Array]) -> Array:
        return np.concatenate(parts, axis=-1)

    def vector(self, vector: Vector) -> Array:
        return vector.values

    def embed(self, table: Matrix, batch: Sequence[Span]) -> Array:
        return dequantize_rows(table.parts[0].rows(np.concatenate([span.tokens for span in batch])))

    def embed_ngrams(self, ngrams: Ngrams, batch: Sequence[Span]) -> Array:
        return self.ngrams[ngrams].look_up(batch, self._workers)

    def rms_norm(self, x: Array, weight: Vector, epsilon: float, parts: int = 1) -> Array:
        return normalize(x.reshape(len(x), parts, -1), weight.values.reshape(parts, -1), epsilon).reshape(x.shape)

    def matmul(self, x: Quantized[Array], matrix: Matrix) -> Array:
        blocks = [(slice(None), slab) for slab in slabs(matrix)]
        return multiply(x, blocks, matrix.outputs, self._dense, self._workers)

    def run_experts(
        self, x: Quantized[Array], scores: Array, experts: Experts, batch: Sequence[Span]
    ) -> tuple[Array, Array]:
        choices, weights = route(scores, experts.top_k)
        outputs = self.experts.run(x, experts, np.arange(len(scores)).repeat(experts.top_k), choices.ravel())
        return weights, outputs.reshape(*choices.shape, -1)

    def attend(self, qkv: Array, index: Array | None, attention: Attention, batch: Sequence[Span]) -> Array:
        seen = None if index is None else select(index, attention, self._indexes[attention], batch)
        return attend(qkv, attention, self._kv[attention], batch, self._workers, seen)

    def store_kv(self, qkv: Array, index: Array | None, attention: Attention, batch: Sequence[Span]) -> None:
        if index is not None:
            store_blocks(index, attention, self._indexes[attention], batch)
        store_kv(qkv, attention, self._kv[attention], batch)

    def delta_net(self, projected: Array, layer: DeltaNet, batch: Sequence[Span]) -> Array:
        return delta(projected, layer, self._deltas[layer], batch, self._workers)

    def convolve_silu(self, x: Array, convolution: Convolution, batch: Sequence[Span]) -> Array:
        return silu(convolve(x, convolution, self._tails[convolution], batch))

    def previous(self, x: Array | None, delay: Delay, batch: Sequence[Span]) -> Array:
        return previous(x, self._delays[delay], batch)

    def score(self, x: Quantized[Array], head: Matrix, ranges: Sequence[range]) -> Array:
        """Logits, but UNSCORED outside the ranges."""
        wanted = [
            own
            for own in slabs(head)
            if any(own.first < ids.stop and ids.start < own.first + own.rows for ids in ranges)
        ]
        logits = multiply(x, [(slice(None), slab) for slab in wanted], head.outputs, self._dense, self._workers)
        out = np.full_like(logits, numerics.UNSCORED)
        for ids in ranges:
            out[:, ids.start : ids.stop] = logits[:, ids.start : ids.stop]
        return out
