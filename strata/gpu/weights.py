"""Bringing weights from the file into tiles, and describing them to the kernels."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from queue import SimpleQueue
from typing import NamedTuple

import torch
from torch import Tensor

from strata.cpu.workers import Workers
from strata.gpu.device import made_current
from strata.gpu.pinned import HostBuffer, PinnedAllocator
from strata.kernels.decode import packed_codebook
from strata.kernels.matmul.panels import Panel
from strata.kernels.repack import Repacker
from strata.mapping import read_into
from strata.quant.planes import damage
from strata.quant.tiles import TILE_ROWS, tile_layout, tiled_bytes
from strata.quant.types import StoredTensor, WeightType

_TASK_BYTES = 16 << 20


def aligned(size: int) -> int:
    """A kernel is compiled anew for a pointer that is no multiple of 16."""
    return -(-size // 16) * 16


class _Task(NamedTuple):
    """Some experts' slice of each part, or some rows of one matrix, and uint8 [matrices, bytes] for their tiles."""

    parts: Sequence[StoredTensor]
    target: Tensor

    @property
    def sizes(self) -> list[int]:
        """What each part takes of a buffer."""
        return [aligned(part.data.size) for part in self.parts]


class WeightLoader:
    """Threads read the file into small buffers. The GPU makes the tiles, also those that go back to RAM."""

    def __init__(
        self,
        device: torch.device,
        workers: Workers,
        advance: Callable[[int], None],
        pinned: PinnedAllocator | None = None,
    ) -> None:
        self._device = device
        self._allocate = pinned.buffer if pinned else HostBuffer
        self._memory = HostBuffer(0)
        self.workers = workers
        self._advance = advance
        self._codebooks: dict[WeightType, Tensor] = {}
        self._repackers: dict[tuple[WeightType, int], Repacker] = {}
        self._tasks: list[_Task] = []
        self._launching = threading.Lock()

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
                    Panel(layout=layout, outputs=rows, offset=offset, column=column, codebook=self._codebook(part.type))
                )
            offset, column = offset + layout.matrix_bytes(rows), column + rows
        return panels

    def repacker(self, tensor: StoredTensor) -> Repacker:
        if (key := (tensor.type, tensor.shape[-1])) not in self._repackers:
            self._repackers[key] = Repacker.make(*key, self._device)
        return self._repackers[key]

    def add(self, parts: Sequence[StoredTensor], out: Tensor) -> None:
        """Queue matrices for uint8 [bytes], or stacks of experts for uint8 [experts, bytes]."""
        if out.ndim == 2:
            stride = max(_TASK_BYTES // out.shape[1], 1)
            pieces = (slice(first, first + stride) for first in range(0, len(out), stride))
            self._tasks += [_Task([part.rows(piece) for part in parts], out[piece]) for piece in pieces]
            return
        for part, target in zip(parts, out.split([tiled_bytes([part]) for part in parts]), strict=True):
            tile = tile_layout(part.type, part.shape[-1]).size
            tiles = max(_TASK_BYTES // tile, 1)
            for i, piece in enumerate(target.split(tiles * tile)):
                rows = slice(i * tiles * TILE_ROWS, (i + 1) * tiles * TILE_ROWS)
                self._tasks.append(_Task([part.rows(rows)], piece[None]))

    def flush(self) -> None:
        tasks, self._tasks = self._tasks, []
        if not tasks:
            return
        damaged = torch.zeros(
            (len(tasks), max(len(task.parts) for task in tasks)), dtype=torch.int32, device=self._device
        )
        buffers: SimpleQueue[Tensor] = SimpleQueue()
        size, count = max(sum(task.sizes) for task in tasks), min(len(tasks), self.workers.threads)
        if len(self._memory.array) < count * size:
            self._memory = HostBuffer(0)  # unpin the old one first
            self._memory = self._allocate(count * size)
        for buffer in self._memory.tensor[: count * size].view(count, size):
            buffers.put(buffer)

        def work(index: int) -> None:
            buffer = buffers.get()
            try:
                self._write(tasks[index], buffer, damaged[index])
            finally:
                buffers.put(buffer)

        self.workers.map(work, range(len(tasks)))
        for index, part in damaged.cpu().nonzero().tolist():
            raise damage(tasks[index].parts[part])

    def _write(self, task: _Task, buffer: Tensor, damaged: Tensor) -> None:
        buffer, target = buffer[: sum(task.sizes)], task.target
        for part, piece in zip(task.parts, buffer.split(task.sizes), strict=True):
            read_into(part.data, piece.numpy()[: part.data.size])
        with self._launching, made_current(self._device):
            stored = buffer.to(self._device, non_blocking=True).split(task.sizes)
            tiles = target if target.device == self._device else torch.empty_like(target, device=self._device)
            outs = tiles.split([tiled_bytes([part]) for part in task.parts], dim=1)
            for i, part in enumerate(task.parts):
                rows = stored[i][: part.data.size].view(len(target), -1, part.data.shape[-1])
                self.repacker(part)(rows, outs[i], damaged[i:])
            target.copy_(tiles, non_blocking=True)
            done = torch.cuda.current_stream().record_event() if tiles.is_cuda else None
            del stored, tiles, outs, rows  # the next thread's task can then reuse their memory
        if done:
            done.synchronize()
        self._advance(target.numel())

    def _codebook(self, kind: WeightType) -> Tensor:
        if kind not in self._codebooks:
            self._codebooks[kind] = torch.tensor(packed_codebook(kind), device=self._device)
        return self._codebooks[kind]
