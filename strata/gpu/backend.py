"""Steps on the GPU: one copy in, a graph or a run of launches, and one copy out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from strata.cpu.arithmetic import require_ieee
from strata.cpu.workers import Workers
from strata.errors import ConfigError
from strata.formats.progress import Progress, silent
from strata.gpu.batch import Inputs, Shape
from strata.gpu.card import Card
from strata.gpu.graphs import Graphs
from strata.gpu.ops import GpuOps, most_ungrouped_rows
from strata.kernels.launch import rehearsal
from strata.kernels.sampling import RESULT_WORDS, sample, unpack_choice
from strata.ops import FEW_ROWS, LOGIT_ROWS, Capacity, Draw, Network, Operand, Outcome, Span


class GpuBackend:
    def __init__(self, network: Network, capacity: Capacity, card: Card, progress: Progress = silent) -> None:
        require_ieee()
        self._network = network
        self._card = card
        self._workers = Workers(capacity.threads)
        self._capped = capacity.vram is not None
        if self._capped:
            card.limit(capacity.vram)
        try:
            with _vram_errors():
                self._ops = GpuOps(network.inventory, capacity, card, self._workers, progress)
                self._inputs = Inputs(card, capacity, network.head.outputs)
                self._results = card.host_words(capacity.sequences * RESULT_WORDS).view(-1, RESULT_WORDS)
                self._result_words = self._results.numpy()
                self._graphs = Graphs() if card.real and not self._ops.experts.asks_host else None
                if card.real:
                    self._prepare(capacity, progress)
                self._ops.experts.open()
        except BaseException:
            self._release()
            raise

    def run(self, spans: Sequence[Span]) -> list[Outcome]:
        with _vram_errors():
            try:
                for table in self._ops.ngrams.values():
                    table.send(spans)
                shape = self._inputs.send(spans)
                if self._graphs and shape.rows <= FEW_ROWS:
                    hidden = self._graphs.run(shape, partial(self._step, shape))
                else:
                    hidden = self._step(shape)
            except BaseException:  # Ctrl-C too
                self._ops.experts.clear()
                raise
            finally:
                self._card.wait()  # also after an error, since the next step writes to the same buffers

            outcomes, results, row = [], iter(self._result_words), 0
            for span in spans:
                row, logits = row + len(span.tokens), None
                if span.wants_logits:
                    rows = torch.arange(row - len(span.tokens), row, device=self._card.device)
                    logits = self._ops.matmul(_take(hidden, rows), self._network.head).cpu().numpy()
                outcomes.append(Outcome(unpack_choice(next(results), span.draw) if span.draw else None, logits))
            return outcomes

    def expert_uses(self) -> tuple[int, int]:
        return self._ops.experts.uses()

    def expert_map(self) -> NDArray[np.bool_]:
        return self._ops.experts.held()

    def close(self) -> None:
        self._ops.experts.close()
        for rows in self._ops.ngrams.values():
            rows.reader.close()
        self._release()

    def _release(self) -> None:
        self._workers.close()
        if self._card.real:
            torch.cuda.synchronize()
        if self._capped:
            self._card.limit(None)

    def _prepare(self, capacity: Capacity, progress: Progress) -> None:
        """Compile every kernel that a request can reach, and capture the first graphs."""

        def send(lengths: Sequence[int]) -> Shape:
            self._card.wait()
            pages = np.zeros(capacity.pages, np.int32)
            return self._inputs.send([Span([0] * count, 0, pages, Draw(), slot=i) for i, count in enumerate(lengths)])

        # One block, which torch keeps and cuts temporaries from. Blocks of many sizes would strand its free memory.
        torch.cuda.empty_cache()
        torch.empty(capacity.scratch_bytes, dtype=torch.uint8, device=self._card.device)

        # Each choice of kernel holds for a doubling of the rows at least, unless the rows end or become grouped there.
        counts = {1 << power for power in range(capacity.step_rows.bit_length() + 1)}
        counts |= {most_ungrouped_rows(layer) + more for layer in self._network.inventory.experts for more in (0, 1)}
        with rehearsal(capacity.threads, progress):
            for rows in sorted({min(count, capacity.step_rows) for count in counts}):
                hidden = self._step(send([rows]))
                if rows <= LOGIT_ROWS:
                    self._ops.matmul(hidden, self._network.head)
                del hidden
        few = min(FEW_ROWS, capacity.step_rows)
        draws = min(few, capacity.sequences)
        for lengths in ([few - draws + 1] + [1] * (draws - 1), [1]):  # the largest first: the others fit in its memory
            shape = send(lengths)
            if self._graphs:
                self._graphs.capture(shape, partial(self._step, shape))

    def _step(self, shape: Shape) -> Operand[Tensor]:
        batch = self._inputs.batch(shape)
        hidden = self._network.forward(self._ops, batch)
        if shape.draws:
            drawing = hidden if shape.draws == shape.rows else _take(hidden, batch.drawing)
            results = sample(self._ops.matmul(drawing, self._network.head), batch.records, batch.places.pages)
            self._results[: shape.draws].copy_(results, non_blocking=True)
        return hidden


def _take(x: Operand[Tensor], rows: Tensor) -> Operand[Tensor]:
    return Operand(*(field.index_select(0, rows) for field in x))


@contextmanager
def _vram_errors() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ConfigError(
            "The GPU ran out of memory; another program may have taken some. Close it, or lower --expert-cache, "
            "--max-context or --prefill."
        ) from error
