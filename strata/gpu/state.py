"""All that the card holds for a model: its weights, its caches and its sequences' state."""

from dataclasses import replace

import torch

from strata.cpu.workers import Workers
from strata.errors import ConfigError
from strata.formats.progress import Progress, tally
from strata.gpu.device import GpuDevice
from strata.gpu.experts.cache import CachedExperts
from strata.gpu.experts.host import BounceBuffer, HostExperts, expert_size, kept_in_ram
from strata.gpu.experts.store import ExpertStore, ResidentExperts
from strata.gpu.ngrams import NgramRows
from strata.gpu.pinned import HostBuffer, PinnedAllocator
from strata.gpu.store import GpuStore
from strata.gpu.weights import WeightLoader
from strata.kernels.attention.indexer import IndexPages
from strata.kernels.attention.kv import HostPages, KvPages
from strata.kernels.convolution import Taps, new_tails
from strata.kernels.deltanet import DeltaState
from strata.ops import Attention, Capacity, Inventory
from strata.quant.tiles import tiled_bytes

_ALIGNMENT = 128


class DeviceState:
    """Each dictionary is keyed by the model's part."""

    def __init__(
        self, inventory: Inventory, capacity: Capacity, gpu: GpuDevice, workers: Workers, progress: Progress
    ) -> None:
        dense = {matrix: tiled_bytes(matrix.parts) for matrix in (*inventory.tables, *inventory.matrices)}
        strides = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in dense.values()]
        memory = torch.empty(sum(strides), dtype=torch.uint8, device=gpu.device).split(strides)

        # Pinned in the order of need. The loader's buffers come before the experts, and leave room for a step's inputs.
        self.allocator, layers = PinnedAllocator(gpu, workers, capacity.pin_bytes), inventory.experts
        cached = capacity.expert_bytes < sum(layer.count * expert_size(layer) for layer in layers)
        bounce = BounceBuffer(layers, capacity.bounce_bytes, self.allocator) if cached else None
        self._host_kv: list[HostBuffer] = []
        self.kv = {layer: self._allocate_kv(layer, capacity, gpu) for layer in inventory.attention}
        kept = kept_in_ram(layers, capacity.ram_bytes if cached else None)
        loaded = sum(dense.values()) + sum(n * expert_size(layer) for n, layer in zip(kept, layers, strict=True))
        loader = WeightLoader(gpu.device, workers, tally(progress, "Loading", loaded), self.allocator)

        self.weights = {matrix: room[:size] for (matrix, size), room in zip(dense.items(), memory, strict=True)}
        self.panels = {matrix: loader.panels(matrix.parts) for matrix in dense}
        for matrix, weights in self.weights.items():
            loader.add(matrix.parts, weights)
        for layer in inventory.experts:
            self.panels[layer.gate_up] = loader.panels(layer.gate_up.parts)
            self.panels[layer.down] = loader.panels(layer.down.parts, tiled_bytes(layer.gate_up.parts))
        loader.flush()

        self.host_experts = bounce and HostExperts(layers, capacity, self.allocator, bounce, loader)
        self.experts: ExpertStore = (
            CachedExperts(layers, self.host_experts, gpu, capacity)
            if self.host_experts
            else ResidentExperts(layers, gpu, loader)
        )
        torch.cuda.empty_cache()  # or what follows would settle in the loader's blocks, and keep them
        self.decoded = torch.empty(capacity.decoded_bytes, dtype=torch.uint8, device=gpu.device)
        self.vectors = {vector: torch.tensor(vector.values, device=gpu.device) for vector in inventory.vectors}
        self.deltas = {own: DeltaState.allocate(own, capacity, gpu.device) for own in inventory.delta_nets}
        self.indexes = {
            own: IndexPages.allocate(own.indexer, capacity, gpu.device) for own in inventory.attention if own.indexer
        }
        self.taps = {own: Taps.allocate(own, capacity, gpu.device) for own in inventory.convolutions}
        self.delays = {own: new_tails(1 + capacity.drafts, own.width, capacity, gpu.device) for own in inventory.delays}
        paged = [runs for own in self.kv.values() for runs in own.runs()]
        paged += [
            [tensor.view(capacity.pages, -1)] for own in self.indexes.values() for tensor in (own.codes, own.scales)
        ]
        self.pages = GpuStore(paged, gpu, workers)
        recurrent = [tensor for own in self.deltas.values() for tensor in (own.matrices, own.taps.tails, own.log)]
        rings = [own.tails for own in (*self.taps.values(), *(index.pooling for index in self.indexes.values()))]
        states = [[tensor.view(capacity.sequences, -1)] for tensor in (*recurrent, *rings, *self.delays.values())]
        self.states = GpuStore(states, gpu, workers)
        self.ngrams = {own: NgramRows(own, capacity, gpu, loader, progress) for own in inventory.ngrams}

    def close(self) -> None:
        self.experts.close()
        for rows in self.ngrams.values():
            rows.reader.close()

    def _allocate_kv(self, layer: Attention, capacity: Capacity, gpu: GpuDevice) -> KvPages:
        cache = KvPages.allocate(layer, capacity.pages - capacity.host_pages, capacity.kv_bytes, gpu.device)
        if not capacity.host_pages:
            return cache
        self._host_kv.append(buffer := self.allocator.buffer(capacity.host_pages * sum(cache.page_bytes)))
        if not buffer.address:
            raise ConfigError(
                "The part of the KV cache beyond --kv-resident could not be pinned in RAM. Raise --kv-resident or "
                "--pin, or lower --max-context."
            )
        return replace(cache, host=HostPages(capacity.host_pages, buffer.tensor, buffer.address))
