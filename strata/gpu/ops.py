"""The operations of strata.ops on Triton kernels. torch only allocates and copies."""

import numpy as np
import torch
from torch import Tensor

from strata.cpu.experts import ExpertRunner
from strata.cpu.weights import DecodedSlabs
from strata.cpu.workers import Workers
from strata.formats.progress import Progress, tally
from strata.formats.tiles import tiled_bytes
from strata.gpu.batch import Batch
from strata.gpu.card import Card
from strata.gpu.expert_cache import CachedExperts, ExpertStore, ResidentExperts, expert_size
from strata.gpu.weights import Packer
from strata.kernels import operands
from strata.kernels.attention import attend
from strata.kernels.delta import DeltaState, delta
from strata.kernels.embed import embed
from strata.kernels.kv import KvPages
from strata.kernels.matmul import matmul
from strata.kernels.matvec import matvec
from strata.kernels.routing import combine, route
from strata.ops import FEW_ROWS, Attention, Capacity, DeltaNet, Experts, Inventory, Matrix, Operand, Vector

_ALIGNMENT = 128


class GpuOps:
    def __init__(
        self, inventory: Inventory, capacity: Capacity, card: Card, workers: Workers, progress: Progress
    ) -> None:
        dense = {matrix: tiled_bytes(matrix.parts) for matrix in (*inventory.tables, *inventory.matrices)}
        routed = sum(layer.count * expert_size(layer) for layer in inventory.experts)
        packer = Packer(card.device, workers, tally(progress, "Loading", sum(dense.values()) + routed))

        strides = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in dense.values()]
        memory = torch.empty(sum(strides), dtype=torch.uint8, device=card.device).split(strides)
        self._weights = {matrix: room[:size] for (matrix, size), room in zip(dense.items(), memory, strict=True)}
        self._panels = {matrix: packer.panels(matrix.parts) for matrix in dense}
        for matrix, weights in self._weights.items():
            packer.add(matrix.parts, weights)
        for layer in inventory.experts:
            self._panels[layer.gate_up] = packer.panels(layer.gate_up.parts)
            self._panels[layer.down] = packer.panels(layer.down.parts, tiled_bytes(layer.gate_up.parts))
        packer.flush()

        self.experts: ExpertStore = (
            CachedExperts(inventory.experts, card, packer, capacity.expert_bytes, capacity.pcie_frac)
            if capacity.expert_bytes < routed
            else ResidentExperts(inventory.experts, card, packer)
        )
        self._vectors = {vector: torch.tensor(vector.values, device=card.device) for vector in inventory.vectors}
        self._kv = {
            layer: KvPages.allocate(layer, capacity.pages, capacity.kv_bytes, card.device)
            for layer in inventory.attention
        }
        self._deltas = {
            layer: DeltaState.allocate(layer, capacity.sequences, card.device) for layer in inventory.delta_nets
        }
        self._workers = workers
        self._host_experts = ExpertRunner(workers, DecodedSlabs(0, evict=False))

    def embed(self, table: Matrix, batch: Batch) -> Tensor:
        out = batch.tokens.new_empty((len(batch.tokens), table.inputs), dtype=torch.float32)
        embed(self._weights[table], self._panels[table][0], batch.tokens, out)
        return out

    def add_norm(
        self, x: Tensor | None, y: Tensor, scale: float, gains: Vector, epsilon: float
    ) -> tuple[Tensor, Operand[Tensor]]:
        return operands.add_norm(x, y, scale, self._vectors[gains], epsilon)

    def swiglu(self, gate_up: Tensor) -> Operand[Tensor]:
        return operands.swiglu(gate_up)

    def matmul(self, x: Operand[Tensor], matrix: Matrix) -> Tensor:
        out = x.scales.new_empty((len(x.codes), matrix.outputs))
        for panel in self._panels[matrix]:
            (matvec if len(out) <= FEW_ROWS else matmul)(x, self._weights[matrix], panel, out)
        return out

    def attend(self, qkv: Tensor, attention: Attention, batch: Batch) -> Operand[Tensor]:
        out = attend(qkv, self._kv[attention], batch.places, batch.blocks)
        return operands.gate_heads(out, qkv, attention.width) if attention.gated else operands.make_operand(out)

    def delta(self, projected: Tensor, layer: DeltaNet, batch: Batch) -> Operand[Tensor]:
        return operands.make_operand(delta(projected, self._deltas[layer], batch.places))

    def mix(self, x: Operand[Tensor], scores: Tensor, experts: Experts, shared: Tensor | None) -> Tensor:
        count = len(scores) * experts.top_k
        grouped = len(scores) > FEW_ROWS and count > 2 * experts.count
        routes = route(scores[:, : experts.count], experts.top_k, listed=grouped or self.experts.counts_routes)
        addresses, partly = self.experts.place(experts, routes)

        def apply(matrix: Matrix, x: Operand[Tensor]) -> Tensor:
            out = scores.new_empty((count, matrix.outputs))
            for panel in self._panels[matrix]:
                if grouped:
                    matmul(x, addresses, panel, out, routes)
                else:
                    matvec(x, addresses, panel, out, routes.choices)
            return out

        routed = apply(experts.down, operands.swiglu(apply(experts.gate_up, x)))
        if partly:
            self._compute_on_host(x, experts, routes.choices, addresses, routed)
        return combine(routed, routes.gates, shared, scores)

    def _compute_on_host(
        self, x: Operand[Tensor], experts: Experts, choices: Tensor, addresses: Tensor, routed: Tensor
    ) -> None:
        """Fill in the routes whose experts have no address, from the model's file."""
        chosen = choices.cpu().numpy().ravel()
        if len(left := np.flatnonzero(addresses.cpu().numpy()[chosen] == 0)):
            operand = Operand(*(field.cpu().numpy() for field in x))
            with self._workers.engaged():
                outputs = self._host_experts.run(operand, experts, left // experts.top_k, chosen[left])
            routed[torch.from_numpy(left)] = torch.from_numpy(outputs).to(routed.device)
