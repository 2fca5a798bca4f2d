"""All that the card holds for a model: its weights, its caches and its sequences' state."""

import torch

from strata.cpu.workers import Workers
from strata.formats.progress import Progress, tally
from strata.formats.tiles import tiled_bytes
from strata.gpu.card import Card
from strata.gpu.expert_cache import CachedExperts, ExpertStore, ResidentExperts, expert_size
from strata.gpu.ngrams import NgramRows
from strata.gpu.store import GpuStore
from strata.gpu.weights import Packer
from strata.kernels.convolution import Taps, new_tails
from strata.kernels.delta import DeltaState
from strata.kernels.indexer import IndexPages
from strata.kernels.kv import KvPages
from strata.ops import Capacity, Inventory

_ALIGNMENT = 128


class Holdings:
    """Each dictionary is keyed by the model's part."""

    def __init__(
        self, inventory: Inventory, capacity: Capacity, card: Card, workers: Workers, progress: Progress
    ) -> None:
        dense = {matrix: tiled_bytes(matrix.parts) for matrix in (*inventory.tables, *inventory.matrices)}
        routed = sum(layer.count * expert_size(layer) for layer in inventory.experts)
        packer = Packer(card.device, workers, tally(progress, "Loading", sum(dense.values()) + routed))

        strides = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in dense.values()]
        memory = torch.empty(sum(strides), dtype=torch.uint8, device=card.device).split(strides)
        self.weights = {matrix: room[:size] for (matrix, size), room in zip(dense.items(), memory, strict=True)}
        self.panels = {matrix: packer.panels(matrix.parts) for matrix in dense}
        for matrix, weights in self.weights.items():
            packer.add(matrix.parts, weights)
        for layer in inventory.experts:
            self.panels[layer.gate_up] = packer.panels(layer.gate_up.parts)
            self.panels[layer.down] = packer.panels(layer.down.parts, tiled_bytes(layer.gate_up.parts))
        packer.flush()

        self.experts: ExpertStore = (
            CachedExperts(inventory.experts, card, packer, capacity.expert_bytes, capacity.pcie_frac)
            if capacity.expert_bytes < routed
            else ResidentExperts(inventory.experts, card, packer)
        )
        torch.cuda.empty_cache()  # or what follows would settle in the loader's blocks, and keep them
        self.vectors = {vector: torch.tensor(vector.values, device=card.device) for vector in inventory.vectors}
        self.kv = {
            layer: KvPages.allocate(layer, capacity.pages, capacity.kv_bytes, card.device)
            for layer in inventory.attention
        }
        self.deltas = {own: DeltaState.allocate(own, capacity, card.device) for own in inventory.delta_nets}
        self.indexes = {
            own: IndexPages.allocate(own.indexer, capacity, card.device) for own in inventory.attention if own.indexer
        }
        self.taps = {own: Taps.allocate(own, capacity, card.device) for own in inventory.convolutions}
        self.delays = {own: new_tails(1, own.width, capacity, card.device) for own in inventory.delays}
        paged: list[KvPages | IndexPages] = [*self.kv.values(), *self.indexes.values()]
        self.pages = GpuStore([tensor for own in paged for tensor in (own.codes, own.scales)], capacity.pages, workers)
        recurrent = [tensor for own in self.deltas.values() for tensor in (own.matrices, own.taps.tails, own.log)]
        rings = [own.tails for own in (*self.taps.values(), *(index.pooling for index in self.indexes.values()))]
        self.states = GpuStore([*recurrent, *rings, *self.delays.values()], capacity.sequences, workers)
        self.ngrams = {own: NgramRows(own, capacity, card, packer, progress) for own in inventory.ngrams}

    def close(self) -> None:
        self.experts.close()
        for rows in self.ngrams.values():
            rows.reader.close()
