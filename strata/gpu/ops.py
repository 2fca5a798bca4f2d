"""The operations of strata.ops on Triton kernels. torch only allocates and copies."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from strata import numerics
from strata.cpu.experts import ExpertRunner
from strata.cpu.weights import DecodedSlabs
from strata.cpu.workers import Workers
from strata.formats.schemes import WIDE, Scheme
from strata.gpu.batch import Batch
from strata.gpu.card import Card
from strata.gpu.holdings import Holdings
from strata.kernels import operands
from strata.kernels import streams as hyper
from strata.kernels.attention import attend
from strata.kernels.convolution import previous
from strata.kernels.delta import delta
from strata.kernels.embed import embed
from strata.kernels.gemm import decoding_pays, gemm
from strata.kernels.indexer import select, store_blocks
from strata.kernels.kv import store_kv
from strata.kernels.launch import chaining, multiprocessors, rehearsing
from strata.kernels.matmul import block_rows, matmul
from strata.kernels.matvec import MATVEC_ROWS, matvec
from strata.kernels.operands import EVERY_FORM, Forms
from strata.kernels.panels import Panel
from strata.kernels.routing import combine, in_blocks, route
from strata.ops import (
    PAIRED_ROWS,
    Attention,
    Convolution,
    Delay,
    DeltaNet,
    Experts,
    Matrix,
    Ngrams,
    Operand,
    Vector,
)

OVERLAP_ROWS = 256  # up to here a step leaves the card partly idle, so its kernels run side by side


def most_ungrouped_rows(experts: Experts) -> int:
    """Up to here each route is a product of its own. Beyond, each expert takes its routes together."""
    return max(MATVEC_ROWS, experts.count // (4 * experts.top_k))


def _forms_by_groups(panels: Iterable[Panel]) -> dict[int, Forms]:
    """What the matrices with each length of row read of an operand."""
    schemes: defaultdict[int, set[Scheme]] = defaultdict(set)
    for panel in panels:
        schemes[panel.layout.groups].add(panel.layout.scheme)
    return {
        groups: Forms(narrow=bool(own - {WIDE}), fine=any(scheme.fine for scheme in own), wide=WIDE in own)
        for groups, own in schemes.items()
    }


class GpuOps:
    def __init__(self, held: Holdings, card: Card, workers: Workers, graph_rows: int = 0) -> None:
        self._held = held
        self._overlap_rows = min(OVERLAP_ROWS, graph_rows)
        self._forms = _forms_by_groups(panel for panels in held.panels.values() for panel in panels)
        self._before_pauses = {ngrams.follows for ngrams in held.ngrams}
        self._side = torch.cuda.Stream(card.device) if card.real and not held.experts.asks_host else None
        self._can_chain = card.real and torch.cuda.get_device_capability(card.device) >= (9, 0)
        self._workers = workers
        self._host_experts = ExpertRunner(workers, DecodedSlabs(0, evict=False))

    def chaining(self, rows: int) -> AbstractContextManager[None]:
        """Overlap a short step's kernels. A long kernel that started early would crowd onto the first free cores."""
        return chaining(self._can_chain and rows <= self._overlap_rows)

    def embed(self, table: Matrix, batch: Batch) -> Tensor:
        out = batch.tokens.new_empty((len(batch.tokens), table.inputs), dtype=torch.float32)
        embed(self._held.weights[table], self._held.panels[table][0], batch.tokens, out)
        return out

    def add_norm(
        self, x: Tensor | None, y: Tensor, scale: float, gains: Vector, epsilon: float
    ) -> tuple[Tensor, Operand[Tensor]]:
        return operands.add_norm(x, y, scale, self._held.vectors[gains], epsilon, self._wanted(y.shape[1]))

    def operand(self, x: Tensor) -> Operand[Tensor]:
        return operands.make_operand(x, self._wanted(x.shape[1]))

    def swiglu(self, gate_up: Tensor) -> Operand[Tensor]:
        return operands.swiglu(gate_up, self._wanted(gate_up.shape[1] // 2))

    def matmul(self, x: Operand[Tensor], matrix: Matrix) -> Tensor:
        return self._multiply(x, matrix, self._held.panels[matrix], x.units.new_empty((len(x.codes), matrix.outputs)))

    def score(self, x: Operand[Tensor], head: Matrix, ranges: Sequence[range]) -> Tensor:
        """Logits, but UNSCORED outside the ranges."""
        (whole,), out = self._held.panels[head], x.units.new_full((len(x.codes), head.outputs), numerics.UNSCORED)
        at = whole.layout.matrix_bytes
        panels = [replace(whole, outputs=len(ids), offset=at(ids.start), column=ids.start) for ids in ranges]
        return self._multiply(x, head, panels, out)

    def multiply_pairs(self, first: Tensor, streams: Tensor, matrix: Matrix) -> Tensor:
        out = first.new_empty((len(first), streams.shape[1] // first.shape[1] * matrix.outputs))
        for own, others, products in zip(*(part.split(PAIRED_ROWS) for part in (first, streams, out)), strict=True):
            apart = others.view(len(own), -1, own.shape[1])
            pairs = self.operand(torch.cat([own[:, None].expand_as(apart), apart], 2).view(-1, matrix.inputs))
            self._multiply(pairs, matrix, self._held.panels[matrix], products.view(-1, matrix.outputs))
        return out

    def previous(self, x: Tensor | None, delay: Delay, batch: Batch) -> Tensor:
        return previous(x, self._held.delays[delay], batch.places)

    def remember(self, qkv: Tensor, index: Tensor | None, attention: Attention, batch: Batch) -> None:
        if index is not None:
            store_blocks(index, self._held.indexes[attention], self._held.kv[attention], batch.places)
        store_kv(qkv, self._held.kv[attention], batch.places)

    def attend(self, qkv: Tensor, index: Tensor | None, attention: Attention, batch: Batch) -> Operand[Tensor]:
        cache = self._held.kv[attention]
        chosen = None if index is None else select(index, self._held.indexes[attention], cache, batch.places)
        out = attend(qkv, cache, batch.places, batch.blocks, chosen)
        if attention.gated:
            return operands.gate_heads(out, qkv, attention.width, self._wanted(out.shape[1]))
        return self.operand(out)

    def delta(self, projected: Tensor, layer: DeltaNet, batch: Batch) -> Operand[Tensor]:
        return self.operand(delta(projected, self._held.deltas[layer], batch.places))

    def mix(self, x: Operand[Tensor], experts: Experts, shared: Callable[[], Tensor] | None, batch: Batch) -> Tensor:
        few, extra, foreseen, positions = len(x.codes) <= self._overlap_rows, None, None, batch.places.positions
        pausing = few and experts in self._before_pauses  # a graph cannot end while a second stream is busy
        following = None if pausing else self._held.experts.following(experts, len(x.codes))
        side = self._side if few and (shared or following) else None
        if side:  # a few rows leave the card half idle, most of all while it waits for an expert
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            if following:
                guessed = self.matmul(x, following.router)[:, : following.count]
                foreseen = route(guessed, positions, following.top_k, listed=True)
                del guessed  # held any longer, it would fragment the scratch block
            if shared:
                extra = shared()
        scores = self.matmul(x, experts.router)
        count, grouped = len(scores) * experts.top_k, len(scores) > most_ungrouped_rows(experts)
        listed = grouped or self._held.experts.counts_routes
        routes = route(scores[:, : experts.count], positions, experts.top_k, listed=listed)
        if grouped:
            routes = in_blocks(routes, block_rows(count, experts.count))
        addresses, partly = self._held.experts.place(experts, routes)
        if following and foreseen:
            self._held.experts.prefetch(following, foreseen, side)

        def apply(matrix: Matrix, x: Operand[Tensor]) -> Tensor:
            out = scores.new_empty((count, matrix.outputs))
            for index, panel in enumerate(self._held.panels[matrix]):
                if grouped:
                    matmul(x, addresses, panel, out, routes, beside=index > 0, settled=matrix is experts.down)
                else:
                    matvec(x, addresses, panel, out, routes.choices, beside=index > 0, settled=matrix is experts.down)
            return out

        routed = apply(experts.down, self.swiglu(apply(experts.gate_up, x)))
        if partly and not rehearsing():
            self._compute_on_host(x, experts, routes.choices, addresses, routed)
        if side:
            torch.cuda.current_stream().wait_stream(side)
        return combine(routed, routes.gates, extra, scores)

    def stream_norm(self, x: Tensor, gains: Vector, epsilon: float, streams: int) -> Tensor:
        return hyper.stream_norm(x, self._held.vectors[gains], epsilon, streams)

    def inject_norm(
        self, x: Tensor, y: Tensor | None, low: Tensor | None, gains: Vector, epsilon: float, streams: int
    ) -> tuple[Tensor, Tensor, Operand[Tensor]]:
        return operands.inject_norm(x, y, low, self._held.vectors[gains], epsilon, streams, self._wanted(x.shape[1]))

    def merge(self, x: Tensor, low: Tensor, up: Matrix, streams: int) -> Operand[Tensor]:
        squeezed = operands.squeeze(low, up.inputs, streams, self._wanted(up.inputs))
        gated = self._multiply(squeezed, up, self._held.panels[up], torch.empty_like(x), x)
        return operands.merge(gated, streams, self._wanted(x.shape[1] // streams))

    def look_up(self, ngrams: Ngrams, batch: Batch) -> Tensor:
        batch.pause()
        return self._held.ngrams[ngrams].look_up(len(batch.tokens))

    def add_convolved(
        self, x: Tensor, y: Tensor, source: Tensor, convolution: Convolution, streams: int, batch: Batch
    ) -> Tensor:
        return hyper.add_convolved(x, y, source, self._held.taps[convolution], batch.places, streams)

    inject = staticmethod(hyper.inject)
    match = staticmethod(hyper.match)

    def _wanted(self, width: int) -> Forms:
        return self._forms.get(numerics.whole_groups(width), EVERY_FORM)

    def _multiply(
        self, x: Operand[Tensor], matrix: Matrix, panels: Sequence[Panel], out: Tensor, gated: Tensor | None = None
    ) -> Tensor:
        """Panels run side by side, and the largest starts first."""
        weights = self._held.weights[matrix]
        for index, panel in enumerate(sorted(panels, key=lambda panel: -panel.outputs)):
            if len(out) <= MATVEC_ROWS:
                matvec(x, weights, panel, out, gated=gated, beside=index > 0)
            elif len(self._held.decoded) and decoding_pays(panel, len(out), multiprocessors(out.device)):
                gemm(x, weights, panel, out, room=self._held.decoded, gated=gated)
            else:
                matmul(x, weights, panel, out, gated=gated, beside=index > 0)
        return out

    def _compute_on_host(
        self, x: Operand[Tensor], experts: Experts, choices: Tensor, addresses: Tensor, routed: Tensor
    ) -> None:
        """Fill in the routes whose experts have no address, from the model's file."""
        chosen = choices.cpu().numpy().ravel()
        if len(left := np.flatnonzero((chosen >= 0) & (addresses.cpu().numpy()[chosen] == 0))):
            operand = Operand(*(field.cpu().numpy() for field in x))
            with self._workers.engaged():
                outputs = self._host_experts.run(operand, experts, left // experts.top_k, chosen[left])
            routed[torch.from_numpy(left)] = torch.from_numpy(outputs).to(routed.device)
