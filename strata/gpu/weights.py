"""Packing weights into tiles, on all threads, and describing them to the kernels."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from strata.cpu.workers import Workers
from strata.formats.mapping import release
from strata.formats.tiles import TILE_ROWS, tile_layout, tiled_bytes, write_tiles
from strata.formats.types import StoredTensor, WeightType
from strata.kernels.decode import packed_codebook
from strata.kernels.panels import Panel

_TASK_BYTES = 4 << 20


class Packer:
    """Writes tiles to the card or to host memory, a few megabytes at a time, and lets go of the file's pages."""

    def __init__(self, device: torch.device, workers: Workers, advance: Callable[[int], None]) -> None:
        self._device = device
        self._workers = workers
        self._advance = advance
        self._books: dict[WeightType, Tensor] = {}
        self._tasks: list[tuple[StoredTensor, Tensor]] = []

    def panels(self, parts: Sequence[StoredTensor], offset: int = 0) -> list[Panel]:
        """For parts that lie end to end from `offset`. Neighbours of one type make one panel, and so one launch."""
        panels: list[Panel] = []
        column = 0
        for part in parts:
            rows, layout = part.shape[-2], tile_layout(part.type, part.shape[-1])
            if panels and panels[-1].layout == layout and panels[-1].outputs % TILE_ROWS == 0:
                panels[-1] = replace(panels[-1], outputs=panels[-1].outputs + rows)
            else:
                panels.append(
                    Panel(layout=layout, outputs=rows, offset=offset, column=column, book=self._book(part.type))
                )
            offset, column = offset + layout.matrix_bytes(rows), column + rows
        return panels

    def add(self, parts: Sequence[StoredTensor], out: Tensor) -> None:
        """Queue matrices for uint8 [bytes], or stacks of experts for uint8 [experts, bytes]."""
        for part, target in zip(parts, out.split([tiled_bytes([part]) for part in parts], dim=-1), strict=True):
            stride = max(_TASK_BYTES // part.data[0].size, 1)
            if out.ndim == 1:
                stride = -(-stride // TILE_ROWS) * TILE_ROWS
                targets = target.split(tile_layout(part.type, part.shape[-1]).matrix_bytes(stride))
            else:
                targets = target.split(stride)
            self._tasks += [(part.rows(slice(i * stride, (i + 1) * stride)), piece) for i, piece in enumerate(targets)]

    def flush(self) -> None:
        tasks, self._tasks = self._tasks, []
        self._workers.map(self._write, tasks)

    def _write(self, task: tuple[StoredTensor, Tensor]) -> None:
        source, target = task
        tiles: NDArray[np.uint8] = np.empty(target.shape, np.uint8) if target.is_cuda else target.numpy()
        write_tiles(source, tiles)
        release(source.data)
        if target.is_cuda:
            target.copy_(torch.from_numpy(tiles))
        self._advance(tiles.size)

    def _book(self, kind: WeightType) -> Tensor:
        if kind not in self._books:
            self._books[kind] = torch.tensor(packed_codebook(kind), device=self._device)
        return self._books[kind]
