"""A vision encoder on the GPU.

Its matrices stay in RAM, so they take no VRAM from the experts. For each image they cross PCIe on a second stream,
while the layers before them are computed.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from strata import numerics
from strata.cpu.workers import Workers
from strata.formats.progress import Progress, tally
from strata.gpu.events import Event
from strata.gpu.pinned import PinnedAllocator
from strata.gpu.weights import WeightLoader
from strata.kernels.activations import Forms
from strata.kernels.elementwise import elementwise
from strata.kernels.launch import multiprocessors
from strata.kernels.matmul.gemm import GemmTiling, gemm
from strata.kernels.vision import attention, rows
from strata.ops import Matrix, Quantized, Vector, vision
from strata.ops.vision import Encoder, Gelu, Heads, LayerNorm
from strata.quant.tiles import tiled_bytes

_TYPICAL_PATCHES = 4096  # every image gets the tiling for so many, so that none needs a kernel of its own


class _Place(NamedTuple):
    """Of a matrix. A bundle is some consecutive matrices that cross PCIe in one copy."""

    bundle: int
    span: slice


class GpuEncoder:
    """What lasts between images: the matrices as tiles in RAM, and the small weights in VRAM."""

    def __init__(self, encoder: Encoder, allocator: PinnedAllocator, workers: Workers, progress: Progress) -> None:
        self.encoder, self.gpu = encoder, allocator.gpu
        self.slot_bytes = vision.weight_slot_bytes(encoder)
        self.places: dict[Matrix, _Place] = {}
        sizes = [0]  # of the bundles
        for matrix in encoder.inventory.matrices:
            size = tiled_bytes(matrix.parts)
            if sizes[-1] + size > self.slot_bytes:
                sizes.append(0)
            self.places[matrix] = _Place(len(sizes) - 1, slice(sizes[-1], sizes[-1] + size))
            sizes[-1] += -(-size // vision.ALIGNMENT) * vision.ALIGNMENT
        self._memory = allocator.buffer(sum(sizes))
        self.bundles = self._memory.tensor.split(sizes)

        total = sum(place.span.stop - place.span.start for place in self.places.values())
        loader = WeightLoader(self.gpu.device, workers, tally(progress, "Loading the vision encoder", total), allocator)
        self.panels = {matrix: loader.panels(matrix.parts) for matrix in self.places}
        for matrix, place in self.places.items():
            loader.add(matrix.parts, self.bundles[place.bundle][place.span])
        loader.flush()
        torch.cuda.empty_cache()  # otherwise the vectors would land in the loader's freed blocks, and strand them
        self.vectors = {
            vector: torch.tensor(vector.values, device=self.gpu.device) for vector in encoder.inventory.vectors
        }
        self.forms = Forms.read_by({panel.layout.scheme for panels in self.panels.values() for panel in panels})
        self.stream = torch.cuda.Stream(self.gpu.device) if self.gpu.is_cuda else None

    def scratch_bytes(self, tiles: NDArray[np.uint8]) -> int:
        return vision.scratch_bytes(self.encoder, self._patches(tiles))

    def sample_image(self) -> NDArray[np.uint8]:
        """Seeded noise, for the warm-up and the check. Its patches fill one segment of attention and begin another."""
        merge, side = self.encoder.merge, self.encoder.merge * self.encoder.patch_size
        columns = numerics.PATCH_SEGMENT // (3 * merge**2) + 1
        return np.random.default_rng(0).integers(256, size=(1, 3 * side, columns * side, 3), dtype=np.uint8)

    def encode(
        self, tiles: NDArray[np.uint8], wrap: Callable[["GpuVisionOps"], "GpuVisionOps"] = lambda ops: ops
    ) -> NDArray[np.float32]:
        """The check uses `wrap` to put its own operations around the GPU's."""
        ops = GpuVisionOps(self, self._patches(tiles))
        try:
            return self.encoder.encode(wrap(ops), tiles).cpu().numpy()
        finally:
            if self.stream:  # after an error, a copy may still be writing to a slot
                self.stream.synchronize()

    def _patches(self, tiles: NDArray[np.uint8]) -> int:
        return math.prod(tiles.shape[:3]) // self.encoder.patch_size**2


class GpuVisionOps:
    """The operations for one image, with its buffers."""

    def __init__(self, weights: GpuEncoder, patches: int) -> None:
        self._weights, self._device = weights, weights.gpu.device
        self._vectors, self._forms = weights.vectors, weights.forms
        self._slots = torch.empty((2, weights.slot_bytes), dtype=torch.uint8, device=self._device)
        self._decoded = self._slots.new_empty(vision.decoded_bytes(weights.encoder, patches))
        self._bundle = -1  # whose matrices are in use
        self._vacated, self._arrived = Event(weights.gpu), Event(weights.gpu)

    def array(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(np.require(values, requirements=["C", "W"])).to(self._device)

    def scale_pixels(self, pixels: Tensor, scale: Vector, shift: Vector) -> Quantized[Tensor]:
        return rows.quantize(pixels.float(), self._forms, (self._vectors[scale], self._vectors[shift]))

    def interpolate(self, table: Vector, corners: Tensor, weights: Tensor) -> Tensor:
        return rows.interpolate(self._vectors[table], corners, weights)

    def quantize(self, x: Tensor) -> Quantized[Tensor]:
        return rows.quantize(x, self._forms)

    def matmul(self, x: Quantized[Tensor], matrix: Matrix) -> Tensor:
        bundle, span = self._weights.places[matrix]
        if bundle != self._bundle:
            self._advance(bundle)
        out = x.units.new_empty((len(x.units), matrix.outputs))
        for panel in self._weights.panels[matrix]:
            tiling = GemmTiling.choose(panel, _TYPICAL_PATCHES, multiprocessors(self._device))
            gemm(x, self._slots[bundle % 2, span], panel, out, tiling, buffer=self._decoded)
        return out

    def add_bias(self, x: Tensor, bias: Vector) -> Tensor:
        return elementwise("add", x, self._vectors[bias])

    def add_norm(self, x: Tensor, y: Tensor, bias: Vector, norm: LayerNorm) -> tuple[Tensor, Quantized[Tensor]]:
        return rows.add_norm(x, y, self._vectors[bias], self._norm(norm), self._forms)

    def final_norm(self, x: Tensor, y: Tensor, bias: Vector, norm: LayerNorm) -> Tensor:
        return rows.final_norm(x, y, self._vectors[bias], self._norm(norm))

    def gelu(self, x: Tensor, bias: Vector, form: Gelu) -> Quantized[Tensor]:
        return rows.gelu(x, self._vectors[bias], form, self._forms)

    def attend(self, qkv: Tensor, bias: Vector, heads: Heads, tiles: int, rope: tuple[Tensor, Tensor] | None) -> Tensor:
        return attention.attend(qkv, self._vectors[bias], heads, tiles, rope)

    def _norm(self, norm: LayerNorm) -> rows.Norm:
        return self._vectors[norm.weight], self._vectors[norm.bias], norm.epsilon

    def _advance(self, bundle: int) -> None:
        """Wait for a bundle, and send for the next one in place of the last."""
        assert bundle == self._bundle + 1
        self._bundle = bundle
        if bundle == 0:
            self._send(0)
        self._arrived.wait_on_stream()
        if bundle + 1 < len(self._weights.bundles):
            self._send(bundle + 1)

    def _send(self, bundle: int) -> None:
        """The copy follows all the kernels that have been launched, since they may read its slot."""
        source = self._weights.bundles[bundle]
        self._vacated.record()
        with torch.cuda.stream(self._weights.stream):
            self._vacated.wait_on_stream()
            self._slots[bundle % 2, : len(source)].copy_(source, non_blocking=True)
            self._arrived.record()
