"""A mixture-of-experts layer on the GPU: route, place, prefetch, compute and combine."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from strata.cpu.experts import ExpertRunner
from strata.cpu.weights import DecodedSlabs
from strata.cpu.workers import Workers
from strata.gpu.batch import Batch
from strata.gpu.device import GpuDevice
from strata.gpu.experts.store import Placement
from strata.gpu.state import DeviceState
from strata.kernels.activations import Forms, glu
from strata.kernels.launch import warming_up
from strata.kernels.matmul.matvec import MATVEC_ROWS, matvec
from strata.kernels.matmul.mma import block_rows, matmul
from strata.kernels.matmul.panels import Routes
from strata.kernels.moe.routing import combine, in_blocks, route, weigh
from strata.ops import Experts, Matrix, Quantized, Vector

if TYPE_CHECKING:
    from strata.gpu.ops import GpuOps


def most_ungrouped_rows(experts: Experts) -> int:
    """Up to here each route is a product of its own. Beyond, each expert takes its routes together."""
    return max(MATVEC_ROWS, experts.count // (4 * experts.top_k))


class GpuMoe:
    def __init__(self, state: DeviceState, gpu: GpuDevice, workers: Workers, concurrent_rows: int) -> None:
        self._panels, self._store = state.panels, state.experts
        self._vectors = state.vectors
        self._concurrent_rows = concurrent_rows
        self._before_graph_breaks = {ngrams.follows for ngrams in state.ngrams}
        self._side_stream = torch.cuda.Stream(gpu.device) if gpu.is_cuda else None
        self._workers = workers
        self._cpu_experts = ExpertRunner(workers, DecodedSlabs(0, evict=False))

    def __call__(
        self,
        ops: "GpuOps",
        x: Quantized[Tensor],
        router_input: Quantized[Tensor],
        experts: Experts,
        shared: Callable[[], Tensor] | None,
        batch: Batch,
    ) -> tuple[Tensor | None, Tensor]:
        """The output of `shared`, and the experts' sum. That includes the former if the router has a score for it.

        A short step leaves the GPU half idle, so `shared` and the next layer's router run beside the experts.
        """
        scores = ops.matmul(router_input, experts.router)  # first, so that the side stream does not slow it
        short = len(x.codes) <= self._concurrent_rows
        following = self._store.following(experts, len(x.codes))
        if short and experts in self._before_graph_breaks:  # a graph cannot end while a prefetch is running
            following = None
        side = self._side_stream if short and (shared or following) else None
        if side:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            predicted = self._predict(ops, router_input, following, batch) if following else None
            predicted_event = side.record_event() if side else None
            shared_output = shared() if shared else None

        routes = self.route(scores[:, : experts.count], experts, batch)
        if side and self._store.stops_for_host(experts):
            torch.cuda.current_stream().wait_stream(side)
            side = predicted_event = None
        placed = self._store.place(experts, routes, predicted)
        if following and predicted:
            self._store.prefetch(following, predicted, predicted_event)
        outputs = self.compute(x, scores, experts, routes, placed)
        if side:
            torch.cuda.current_stream().wait_stream(side)
        biases, scales = self._vector(experts.down.bias), self._vector(experts.scales)
        gated = shared_output if experts.router.outputs > experts.count else None
        return shared_output, combine(outputs, routes, biases, scales, gated, scores)

    def route(self, scores: Tensor, experts: Experts, batch: Batch) -> Routes:
        grouped = len(scores) > most_ungrouped_rows(experts)
        routes = route(scores, batch.positions_for(experts), experts.top_k, listed=grouped or self._store.counts_routes)
        return in_blocks(routes, block_rows(routes.choices.numel(), experts.count)) if grouped else routes

    def compute(
        self, x: Quantized[Tensor], scores: Tensor, experts: Experts, routes: Routes, placed: Placement
    ) -> Tensor:
        """f32 [routes, width], without `down`'s bias. The routes get their gates meanwhile."""

        def multiply(x: Quantized[Tensor], matrix: Matrix) -> Tensor:
            out = routes.gates.new_empty((routes.gates.numel(), matrix.outputs))
            for index, panel in enumerate(self._panels[matrix]):
                beside, routes_ready = index > 0, matrix is experts.down
                kernel = matvec if routes.blocks is None else matmul
                kernel(x, placed.addresses, panel, out, routes, beside=beside, routes_ready=routes_ready)
            return out

        forms = Forms.read_by({panel.layout.scheme for panel in self._panels[experts.down]})
        biases = self._vector(experts.gate_up.bias)
        gate_up = multiply(x, experts.gate_up)
        weigh(scores, routes)
        hidden = glu(gate_up, experts.activation, forms, biases, routes.choices)
        del gate_up  # the memory plan counts on this
        outputs = multiply(hidden, experts.down)
        if placed.some_on_cpu and not warming_up():
            self._compute_on_cpu(x, experts, routes.choices, placed.addresses, outputs)
        return outputs

    def _vector(self, vector: Vector | None) -> Tensor | None:
        return self._vectors[vector] if vector else None

    def _predict(self, ops: "GpuOps", x: Quantized[Tensor], following: Experts, batch: Batch) -> Routes:
        """The next layer's routes, as its router would choose them for this layer's input."""
        scores = ops.matmul(x, following.router)[:, : following.count]
        return route(scores, batch.positions_for(following), following.top_k, listed=True)

    def _compute_on_cpu(
        self, x: Quantized[Tensor], experts: Experts, choices: Tensor, addresses: Tensor, outputs: Tensor
    ) -> None:
        """Fill in the routes whose experts have no address, from the model's file."""
        chosen = choices.cpu().numpy().ravel()
        if len(left := np.flatnonzero((chosen >= 0) & (addresses.cpu().numpy()[chosen] == 0))):
            on_host = Quantized(*(field.cpu().numpy() for field in x))
            with self._workers.engaged():
                computed = self._cpu_experts.run(on_host, experts, left // experts.top_k, chosen[left])
            outputs[torch.from_numpy(left)] = torch.from_numpy(computed).to(outputs.device)
