"""The operations of strata.ops on Triton kernels. torch only allocates and copies."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from strata import numerics
from strata.cpu.workers import Workers
from strata.gpu.batch import Batch
from strata.gpu.device import GpuDevice
from strata.gpu.moe import GpuMoe
from strata.gpu.state import DeviceState
from strata.kernels import activations, low_rank, norms
from strata.kernels.activations import EVERY_FORM, Forms
from strata.kernels.attention.indexer import select, store_blocks
from strata.kernels.attention.kv import store_kv
from strata.kernels.attention.paged import attend
from strata.kernels.convolution import convolve_silu, previous
from strata.kernels.deltanet import delta
from strata.kernels.elementwise import elementwise
from strata.kernels.embed import embed
from strata.kernels.launch import dependent_launch, multiprocessors
from strata.kernels.matmul.gemm import decoding_pays, gemm
from strata.kernels.matmul.matvec import MATVEC_ROWS, matvec
from strata.kernels.matmul.mma import matmul
from strata.kernels.matmul.panels import Panel
from strata.ops import (
    PAIRED_ROWS,
    Activation,
    Attention,
    Convolution,
    Delay,
    DeltaNet,
    Experts,
    Matrix,
    Ngrams,
    Ops,
    Quantized,
    Sandwich,
    Vector,
)
from strata.quant.schemes import Scheme

CONCURRENT_ROWS = 256  # up to here a step leaves the GPU partly idle, so its kernels run side by side


def _forms_by_groups(panels: Iterable[Panel]) -> dict[int, Forms]:
    """What the matrices with each length of row read of the quantized activations."""
    schemes: defaultdict[int, set[Scheme]] = defaultdict(set)
    for panel in panels:
        schemes[panel.layout.groups].add(panel.layout.scheme)
    return {groups: Forms.read_by(used) for groups, used in schemes.items()}


class GpuOps(Ops[Tensor, Batch]):
    """The primitives come first, and then the fusions that have kernels of their own."""

    def __init__(self, state: DeviceState, gpu: GpuDevice, workers: Workers, graph_rows: int = 0) -> None:
        self._state = state
        self._concurrent_rows = min(CONCURRENT_ROWS, graph_rows)
        self._forms = _forms_by_groups(panel for panels in state.panels.values() for panel in panels)
        self._has_pdl = gpu.has_pdl
        self._moe = GpuMoe(state, gpu, workers, self._concurrent_rows)

    def dependent_launch(self, rows: int) -> AbstractContextManager[None]:
        """PDL for a short step. A long kernel that started early would crowd onto the first free multiprocessors."""
        return dependent_launch(self._has_pdl and rows <= self._concurrent_rows)

    add = staticmethod(partial(elementwise, "add"))
    multiply = staticmethod(partial(elementwise, "multiply"))
    silu = staticmethod(partial(elementwise, "silu"))
    sigmoid = staticmethod(partial(elementwise, "sigmoid"))
    similarity_gate = staticmethod(norms.similarity_gate)

    def activate(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        return elementwise(activation, gate, up)

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=-1)

    def vector(self, vector: Vector) -> Tensor:
        return self._state.vectors[vector]

    def embed(self, table: Matrix, batch: Batch) -> Tensor:
        out = batch.tokens.new_empty((len(batch.tokens), table.inputs), dtype=torch.float32)
        embed(self._state.weights[table], self._state.panels[table][0], batch.tokens, out)
        if batch.embeddings:
            out[list(batch.embeddings)] = torch.from_numpy(np.stack(list(batch.embeddings.values()))).to(out.device)
        return out

    def embed_ngrams(self, ngrams: Ngrams, batch: Batch) -> Tensor:
        batch.pause()
        return self._state.ngrams[ngrams].look_up(len(batch.tokens))

    def rms_norm(self, x: Tensor, weight: Vector, epsilon: float, parts: int = 1) -> Tensor:
        return norms.rms_norm(x, self.vector(weight), epsilon, parts)

    def quantize(self, x: Tensor) -> Quantized[Tensor]:
        return activations.quantize_activations(x, self._wanted(x.shape[1]))

    def matmul(self, x: Quantized[Tensor], matrix: Matrix) -> Tensor:
        return self._multiply(x, matrix, self._state.panels[matrix], x.units.new_empty((len(x.codes), matrix.outputs)))

    def score(self, x: Quantized[Tensor], head: Matrix, ranges: Sequence[range]) -> Tensor:
        """Logits, but UNSCORED outside the ranges."""
        (whole,), out = self._state.panels[head], x.units.new_full((len(x.codes), head.outputs), numerics.UNSCORED)
        at = whole.layout.matrix_bytes
        panels = [replace(whole, outputs=len(ids), offset=at(ids.start), column=ids.start) for ids in ranges]
        return self._multiply(x, head, panels, out)

    def run_experts(
        self, x: Quantized[Tensor], scores: Tensor, experts: Experts, batch: Batch
    ) -> tuple[Tensor, Tensor, Tensor]:
        routes = self._moe.route(scores, experts, batch)
        outputs = self._moe.compute(x, scores, experts, routes, self._state.experts.place(experts, routes))
        return routes.choices, routes.gates, outputs.view(*routes.gates.shape, -1)

    def attend(self, qkv: Tensor, index: Tensor | None, attention: Attention, batch: Batch) -> Tensor:
        cache = self._state.kv[attention]
        chosen = None if index is None else select(index, cache, batch.meta)
        return attend(qkv, cache, batch.meta, batch.blocks, chosen, batch.positions_for(attention))

    def store_kv(self, qkv: Tensor, index: Tensor | None, attention: Attention, batch: Batch) -> None:
        if index is not None:
            store_blocks(index, self._state.kv[attention], batch.meta)
        store_kv(qkv, self._state.kv[attention], batch.meta)

    def delta_net(self, projected: Tensor, layer: DeltaNet, batch: Batch) -> Tensor:
        return delta(projected, layer, self._state.tensors[layer], batch.meta)

    def convolve_silu(self, x: Tensor, convolution: Convolution, batch: Batch) -> Tensor:
        return convolve_silu(x, convolution, self._state.tensors[convolution], batch.meta)

    def previous(self, x: Tensor | None, delay: Delay, batch: Batch) -> Tensor:
        return previous(x, self._state.tensors[delay]["rows"], batch.meta)

    def add_norm(
        self, x: Tensor | None, y: Tensor, scale: float, weight: Vector, epsilon: float
    ) -> tuple[Tensor, Quantized[Tensor]]:
        return activations.add_norm(x, y, scale, self.vector(weight), epsilon, self._wanted(y.shape[1]))

    def sandwich_norm(
        self, x: Tensor, update: Sandwich[Tensor], weights: Sequence[Vector], epsilon: float
    ) -> tuple[Tensor, tuple[Quantized[Tensor], ...]]:
        block = update.outputs, tuple(map(self.vector, update.branch_weights)), self.vector(update.weight), update.scale
        return activations.sandwich_norm(x, *block, tuple(map(self.vector, weights)), epsilon, self._wanted(x.shape[1]))

    def glu(self, gate_up: Tensor, activation: Activation) -> Quantized[Tensor]:
        return activations.glu(gate_up, activation, self._wanted(gate_up.shape[1] // 2))

    def gate_heads(self, x: Tensor, logits: Tensor) -> Quantized[Tensor]:
        return activations.gate_heads(x, logits, self._wanted(x.shape[1]))

    def moe(self, x: Quantized[Tensor], experts: Experts, shared: Callable[[], Tensor] | None, batch: Batch) -> Tensor:
        return self._moe(self, x, x, experts, shared, batch)[1]

    def moe_beside(
        self,
        x: Quantized[Tensor],
        router_input: Quantized[Tensor],
        experts: Experts,
        dense: Callable[[], Tensor],
        batch: Batch,
    ) -> tuple[Tensor, Tensor]:
        dense_output, mixed = self._moe(self, x, router_input, experts, dense, batch)
        assert dense_output is not None
        return dense_output, mixed

    def inject_norm(
        self, x: Tensor, update: tuple[Tensor, Tensor] | None, weight: Vector, epsilon: float, streams: int
    ) -> tuple[Tensor, Tensor, Quantized[Tensor]]:
        return activations.inject_norm(x, update, self.vector(weight), epsilon, streams, self._wanted(x.shape[1]))

    def merge_streams(
        self, x: Tensor, quantized: Quantized[Tensor], down: Matrix, up: Matrix, streams: int
    ) -> tuple[Quantized[Tensor], Tensor]:
        projected = self.matmul(quantized, down)
        activated = activations.scaled_silu(projected[:, : up.inputs], 1 / streams, self._wanted(up.inputs))
        gated = self._multiply(activated, up, self._state.panels[up], torch.empty_like(x), x)
        mixed = activations.mean_of_streams(gated, streams, self._wanted(x.shape[1] // streams))
        return mixed, projected[:, up.inputs :]

    def read_streams(
        self,
        x: Tensor,
        update: tuple[Tensor, Tensor] | None,
        weight: Vector,
        epsilon: float,
        down: Matrix,
        up: Matrix,
        streams: int,
    ) -> tuple[Tensor, Quantized[Tensor], Tensor]:
        weights, panels = self._state.weights, self._state.panels
        if not low_rank.fits(len(x), panels[down], panels[up], up.inputs, streams):
            return super().read_streams(x, update, weight, epsilon, down, up, streams)
        x, normed, peaks = low_rank.norm_streams(x, update, self.vector(weight), epsilon, streams)
        activated, rest = low_rank.project_down(normed, peaks, weights[down], panels[down][0], up.inputs)
        return x, self.quantize(low_rank.gate_up(activated, weights[up], panels[up][0], normed, streams)), rest

    def multiply_pairs(self, first: Tensor, streams: Tensor, matrix: Matrix) -> Tensor:
        """At most PAIRED_ROWS at a time, since the pairs are twice as large as the streams.

        The pieces are of one size. A short last one would need kernels that no long step has compiled.
        """
        pieces = -(-len(first) // PAIRED_ROWS)
        out = first.new_empty((len(first), streams.shape[1] // first.shape[1] * matrix.outputs))
        for left, right, products in zip(*(part.tensor_split(pieces) for part in (first, streams, out)), strict=True):
            apart = right.view(len(left), -1, left.shape[1])
            pairs = self.quantize(torch.cat([left[:, None].expand_as(apart), apart], 2).view(-1, matrix.inputs))
            self._multiply(pairs, matrix, self._state.panels[matrix], products.view(-1, matrix.outputs))
        return out

    def _wanted(self, width: int) -> Forms:
        return self._forms.get(numerics.whole_groups(width), EVERY_FORM)

    def _multiply(
        self, x: Quantized[Tensor], matrix: Matrix, panels: Sequence[Panel], out: Tensor, gated: Tensor | None = None
    ) -> Tensor:
        """Panels run side by side, and the largest starts first."""
        weights = self._state.weights[matrix]
        bias = self.vector(matrix.bias) if matrix.bias else None
        for index, panel in enumerate(sorted(panels, key=lambda panel: -panel.outputs)):
            if len(out) <= MATVEC_ROWS:
                matvec(x, weights, panel, out, bias=bias, gated=gated, beside=index > 0)
            elif len(self._state.decoded) and decoding_pays(panel, len(out), multiprocessors(out.device)):
                gemm(x, weights, panel, out, buffer=self._state.decoded, gated=gated)
            else:
                matmul(x, weights, panel, out, gated=gated, beside=index > 0)
        if bias is not None and len(out) > MATVEC_ROWS:  # one more launch matters only to the shortest steps
            elementwise("add", out, bias, in_place=True)
        if matrix.soft_cap:
            elementwise("soft_cap", out, matrix.soft_cap, in_place=True)
        return out
