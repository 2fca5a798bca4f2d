"""N-gram embeddings on the GPU. The host only fetches the table's stored rows, and kernels decode them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from strata.cpu.ngrams import NgramReader
from strata.gpu.device import GpuDevice
from strata.gpu.weights import WeightLoader
from strata.kernels.embed import embed
from strata.ops import Capacity, Ngrams, Span


class NgramRows:
    def __init__(
        self, ngrams: Ngrams, reader: NgramReader, capacity: Capacity, gpu: GpuDevice, loader: WeightLoader
    ) -> None:
        self._ngrams = ngrams
        self.reader = reader
        reader.map_cached()  # the GPU waits for every read
        shape = (capacity.step_rows * len(ngrams.sizes), ngrams.table.data.shape[1])
        self._host = gpu.host_zeros(shape, torch.uint8)
        self._rows = self._host.numpy()
        self._order = torch.arange(shape[0], dtype=torch.int32, device=gpu.device)
        self._damaged = self._order.new_zeros(1)
        self._repack, (self._panel,) = loader.repacker(ngrams.table), loader.panels([ngrams.table])

    @property
    def pinned(self) -> bool:
        return self._host.is_pinned()

    def send(self, spans: Sequence[Span]) -> None:
        """Before a step."""
        self.reader.read(spans, self._rows)

    def look_up(self, tokens: int) -> Tensor:
        """f32 [tokens, width]. A damaged row decodes to values that are not finite, and so fails its request alone."""
        count = tokens * len(self._ngrams.sizes)
        stored = self._host[None, :count].to(self._order.device, non_blocking=True)
        tiles = stored.new_empty(self._panel.layout.matrix_bytes(count))
        self._repack(stored, tiles[None], self._damaged)
        out = self._order.new_empty((count, self._ngrams.table.shape[1]), dtype=torch.float32)
        embed(tiles, self._panel, self._order[:count], out)
        return out.view(tokens, -1)
