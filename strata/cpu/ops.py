"""The operations of strata.ops on numpy."""

from collections.abc import Callable, Sequence

import numpy as np

from strata import numerics
from strata.cpu import operands
from strata.cpu import streams as hyper
from strata.cpu.arithmetic import Array, f32, normalize, silu
from strata.cpu.attention import KvPages, attend, store_kv
from strata.cpu.convolution import convolve, new_tails, previous
from strata.cpu.decode import dequantize_rows
from strata.cpu.delta import DeltaState, delta
from strata.cpu.experts import ExpertRunner, combine, route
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
    Operand,
    Span,
    Vector,
)


class CpuOps:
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

    def embed(self, table: Matrix, batch: Sequence[Span]) -> Array:
        return dequantize_rows(table.parts[0].rows(np.concatenate([span.tokens for span in batch])))

    def add_norm(
        self, x: Array | None, y: Array, scale: float, gains: Vector, epsilon: float
    ) -> tuple[Array, Operand[Array]]:
        total = y * f32(scale) if x is None else x + y * f32(scale)
        return total, operands.make_operand(normalize(total, gains.values, epsilon))

    def operand(self, x: Array) -> Operand[Array]:
        return operands.make_operand(x)

    def swiglu(self, gate_up: Array) -> Operand[Array]:
        return operands.swiglu(gate_up)

    def matmul(self, x: Operand[Array], matrix: Matrix) -> Array:
        blocks = [(slice(None), slab) for slab in slabs(matrix)]
        return multiply(x, blocks, matrix.outputs, self._dense, self._workers)

    def attend(self, qkv: Array, index: Array | None, attention: Attention, batch: Sequence[Span]) -> Operand[Array]:
        seen = None if index is None else select(index, attention, self._indexes[attention], batch)
        out = attend(qkv, attention, self._kv[attention], batch, self._workers, seen)
        return operands.gate_heads(out, qkv, attention.width) if attention.gated else operands.make_operand(out)

    def remember(self, qkv: Array, index: Array | None, attention: Attention, batch: Sequence[Span]) -> None:
        if index is not None:
            store_blocks(index, attention, self._indexes[attention], batch)
        store_kv(qkv, attention, self._kv[attention], batch)

    def previous(self, x: Array | None, delay: Delay, batch: Sequence[Span]) -> Array:
        return previous(x, self._delays[delay], batch)

    def multiply_pairs(self, first: Array, streams: Array, matrix: Matrix) -> Array:
        apart = streams.reshape(-1, first.shape[1])
        pairs = np.hstack([first.repeat(len(apart) // len(first), axis=0), apart])
        return self.matmul(self.operand(pairs), matrix).reshape(len(first), -1)

    def score(self, x: Operand[Array], head: Matrix, ranges: Sequence[range]) -> Array:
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

    def delta(self, projected: Array, layer: DeltaNet, batch: Sequence[Span]) -> Operand[Array]:
        return operands.make_operand(delta(projected, layer, self._deltas[layer], batch, self._workers))

    def mix(
        self, x: Operand[Array], experts: Experts, shared: Callable[[], Array] | None, batch: Sequence[Span]
    ) -> Array:
        scores = self.matmul(x, experts.router)
        choices, gates = route(scores[:, : experts.count], experts.top_k)
        routed = self.experts.run(x, experts, np.arange(len(scores)).repeat(experts.top_k), choices.ravel())
        return combine(routed.reshape(*choices.shape, -1), gates, shared() if shared else None, scores)

    def stream_norm(self, x: Array, gains: Vector, epsilon: float, streams: int) -> Array:
        return hyper.stream_norm(x, gains.values, epsilon, streams)

    def inject_norm(
        self, x: Array, y: Array | None, low: Array | None, gains: Vector, epsilon: float, streams: int
    ) -> tuple[Array, Array, Operand[Array]]:
        total = x if y is None else hyper.inject(x, y, low, streams)
        normed = self.stream_norm(total, gains, epsilon, streams)
        return total, normed, self.operand(normed)

    def merge(self, x: Array, low: Array, up: Matrix, streams: int) -> Operand[Array]:
        logits = self.matmul(self.operand(hyper.squeeze(low, up.inputs, streams)), up)
        return self.operand(hyper.merge(x, logits, streams))

    def look_up(self, ngrams: Ngrams, batch: Sequence[Span]) -> Array:
        return self.ngrams[ngrams].look_up(batch, self._workers)

    def add_convolved(
        self, x: Array, y: Array, source: Array, convolution: Convolution, streams: int, batch: Sequence[Span]
    ) -> Array:
        return np.asarray(x + y + silu(convolve(source, convolution, self._tails[convolution], batch)))

    inject = staticmethod(hyper.inject)
    match = staticmethod(hyper.match)
