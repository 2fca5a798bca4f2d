"""All that a GPU holds for a model: its weights, its KV pool and its sequences' state."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

from strata.cpu.ngrams import NgramReader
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
from strata.kernels.attention.kv import HostPages, KvCache
from strata.numerics import PAGE_TOKENS
from strata.ops import ADMISSION_ROWS, Attention, Capacity, Inventory, Matrix, Ngrams
from strata.ops.parts import Stateful
from strata.ops.state import Scope, StateArray
from strata.quant.tiles import tiled_bytes

_ALIGNMENT = 128


@dataclass(slots=True)
class HostState:
    """What a `DeviceState` keeps in RAM. It is slow to pin and to fill, so it outlasts a sleep."""

    allocator: PinnedAllocator
    experts: HostExperts | None = None
    tables: dict[Matrix, HostBuffer | None] = field(default_factory=dict)  # None if the system refused to pin it
    pages: dict[Attention, HostBuffer] = field(default_factory=dict)
    ngrams: dict[Ngrams, NgramReader] = field(default_factory=dict)

    def close(self) -> None:
        for reader in self.ngrams.values():
            reader.close()


class DeviceState:
    """Each dictionary is keyed by the model's part. `tensors` has a part's state and small weights, by name.

    Given the `host` of an earlier one, it fills only the VRAM.
    """

    def __init__(
        self,
        inventory: Inventory,
        capacity: Capacity,
        gpu: GpuDevice,
        workers: Workers,
        progress: Progress,
        host: HostState | None = None,
    ) -> None:
        self.host = host = host or HostState(PinnedAllocator(gpu, workers, capacity.pin_bytes))
        dense = {matrix: tiled_bytes(matrix.parts) for matrix in (*inventory.tables, *inventory.matrices)}
        on_host = inventory.lookup_tables if capacity.host_embedding else []
        in_vram = {matrix: size for matrix, size in dense.items() if matrix not in on_host}
        strides = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in in_vram.values()]
        memory = torch.empty(sum(strides), dtype=torch.uint8, device=gpu.device).split(strides)

        # Pinned in the order of need. The loader's buffers come before the experts, and leave room for a step's inputs.
        self.allocator, layers = host.allocator, inventory.experts
        cached = capacity.expert_bytes < sum(layer.count * expert_size(layer) for layer in layers)
        bounce = BounceBuffer(layers, capacity.bounce_bytes, self.allocator) if cached and not host.experts else None
        self.tensors: dict[Stateful, dict[str, Tensor]] = {part: {} for part in inventory.stateful}
        self.kv = {layer: self._allocate_kv(layer, capacity, gpu) for layer in inventory.attention}
        self.weights = {matrix: room[:size] for (matrix, size), room in zip(in_vram.items(), memory, strict=True)}
        filled = {table for table, buffer in host.tables.items() if buffer}
        for table in on_host:
            if table not in host.tables:
                new = self.allocator.buffer(dense[table])
                host.tables[table] = new if new.address else None
            if buffer := host.tables[table]:
                self.weights[table] = buffer.tensor
            else:  # the system refuses, so the table takes its VRAM back from the experts
                self.weights[table] = torch.empty(dense[table], dtype=torch.uint8, device=gpu.device)
                capacity = replace(capacity, expert_bytes=capacity.expert_bytes - dense[table])
        loaded = sum(size for matrix, size in dense.items() if matrix not in filled)
        if not host.experts:
            kept = kept_in_ram(layers, capacity.ram_bytes if cached else None)
            loaded += sum(count * expert_size(layer) for count, layer in zip(kept, layers, strict=True))
        loader = WeightLoader(gpu.device, workers, tally(progress, "Loading", loaded), self.allocator)

        self.panels = {matrix: loader.panels(matrix.parts) for matrix in dense}
        for matrix, weights in self.weights.items():
            if matrix not in filled:
                loader.add(matrix.parts, weights)
        for layer in inventory.experts:
            self.panels[layer.gate_up] = loader.panels(layer.gate_up.parts)
            self.panels[layer.down] = loader.panels(layer.down.parts, tiled_bytes(layer.gate_up.parts))
        loader.flush()

        if host.experts:
            host.experts.wake(loader)
        elif bounce:
            host.experts = HostExperts(layers, capacity, self.allocator, bounce, loader)
        self.host_experts = host.experts
        self.experts: ExpertStore = (
            CachedExperts(layers, self.host_experts, gpu, capacity)
            if self.host_experts
            else ResidentExperts(layers, gpu, loader)
        )
        torch.cuda.empty_cache()  # otherwise later tensors would land in the loader's freed blocks, and strand them
        self._decoded_bytes = capacity.decoded_bytes
        self.decoded = torch.empty(0 if cached else capacity.decoded_bytes, dtype=torch.uint8, device=gpu.device)
        self.vectors = {vector: torch.tensor(vector.values, device=gpu.device) for vector in inventory.vectors}
        for kind in get_args(Stateful):  # torch wastes least when arrays of one size are allocated in a row
            for part in inventory.stateful:
                if isinstance(part, kind):
                    self._allocate_rest(part, capacity, gpu)
        self.pages = GpuStore(self._as_bytes(inventory, "page", capacity), gpu, workers)
        self.states = GpuStore(self._as_bytes(inventory, "sequence", capacity), gpu, workers)
        host.ngrams = host.ngrams or {part: NgramReader(part, capacity.table_io, progress) for part in inventory.ngrams}
        self.ngrams = {part: NgramRows(part, reader, capacity, gpu, loader) for part, reader in host.ngrams.items()}

    @contextmanager
    def decoded_weights(self, rows: int) -> Iterator[None]:
        """Around a step. Beside an expert cache, `decoded` is cut from the scratch memory, and only for long steps."""
        usual = self.decoded
        if self.host_experts and rows > ADMISSION_ROWS:
            self.decoded = usual.new_empty(self._decoded_bytes)
        try:
            yield
        finally:
            self.decoded = usual

    def _allocate_kv(self, layer: Attention, capacity: Capacity, gpu: GpuDevice) -> KvCache:
        """The arrays whose last pages may be in pinned RAM. Those pages are kept as bytes, under "host." + name."""
        arrays = {name: array for name, array in layer.state(capacity).items() if array.offloadable}
        for name, array in arrays.items():
            self.tensors[layer][name] = _empty(array, capacity.pages - capacity.host_pages, gpu)
        host = None
        if capacity.host_pages and arrays:
            sizes = [capacity.host_pages * array.entry_bytes for array in arrays.values()]
            buffer = self.host.pages[layer] = self.host.pages.get(layer) or self.allocator.buffer(sum(sizes))
            if not buffer.address:
                raise ConfigError(
                    "The part of the KV cache beyond --kv-resident could not be pinned in RAM. Raise --kv-resident or "
                    "--pin, or lower --max-context or --kv-pool."
                )
            for name, region in zip(arrays, buffer.tensor.split(sizes), strict=True):
                self.tensors[layer][f"host.{name}"] = region.view(capacity.host_pages, -1)
            host = HostPages(capacity.host_pages, buffer.tensor, buffer.address)
        return KvCache(layer, self.tensors[layer], capacity.context_pages * PAGE_TOKENS, host)

    def _allocate_rest(self, part: Stateful, capacity: Capacity, gpu: GpuDevice) -> None:
        for name, values in _small_weights(part):
            self.tensors[part][name] = torch.tensor(values, device=gpu.device)
        for name, array in part.state(capacity).items():
            if not array.offloadable:
                self.tensors[part][name] = _empty(array, array.entries(capacity), gpu)

    def _as_bytes(self, inventory: Inventory, scope: Scope, capacity: Capacity) -> list[list[Tensor]]:
        """Each array's piece in VRAM, and any in pinned RAM."""
        arrays = []
        for part, name, _ in inventory.state(scope, capacity):
            pieces = [self.tensors[part][key] for key in (name, f"host.{name}") if key in self.tensors[part]]
            arrays.append([piece.flatten(1).view(torch.uint8) for piece in pieces])
        return arrays


def _small_weights(part: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A part's numpy arrays, and those of the parts within it, under names such as "convolution.weight"."""
    for member in fields(part):
        if isinstance(value := getattr(part, member.name), np.ndarray):
            yield prefix + member.name, value
        elif is_dataclass(value):
            yield from _small_weights(value, f"{prefix}{member.name}.")


def _empty(array: StateArray, entries: int, gpu: GpuDevice) -> Tensor:
    return torch.empty((entries, *array.shape), dtype=getattr(torch, array.dtype), device=gpu.device)
