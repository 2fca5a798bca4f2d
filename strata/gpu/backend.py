"""Steps on the GPU: one copy in, a graph or a run of launches, and one copy out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from strata.cpu.arithmetic import require_ieee
from strata.cpu.workers import Workers
from strata.errors import ConfigError
from strata.formats.progress import Progress, silent
from strata.gpu.batch import Inputs, Shape
from strata.gpu.card import Card
from strata.gpu.graphs import Graphs
from strata.gpu.ops import GpuOps
from strata.kernels.sampling import RESULT_WORDS, sample, unpack_choice
from strata.ops import FEW_ROWS, Capacity, Draw, Network, Operand, Outcome, Span


class GpuBackend:
    def __init__(self, network: Network, capacity: Capacity, card: Card, progress: Progress = silent) -> None:
        require_ieee()
        self._network = network
        self._card = card
        self._workers = Workers(capacity.threads)
        with _vram_errors():
            self._ops = GpuOps(network.inventory, capacity, card, self._workers, progress)
            self._inputs = Inputs(card, capacity, network.head.outputs)
        self._results = card.host_words(capacity.sequences * RESULT_WORDS).view(-1, RESULT_WORDS)
        self._result_words = self._results.numpy()
        self._graphs: Graphs[Operand[Tensor]] | None = (
            Graphs() if card.real and not self._ops.experts.asks_host else None
        )
        if card.real:
            self._warm_up(capacity, progress)

    def run(self, spans: Sequence[Span]) -> list[Outcome]:
        with _vram_errors():
            try:
                self._ops.send_ngrams(spans)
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

    def close(self) -> None:
        self._workers.close()
        if self._card.real:
            torch.cuda.synchronize()

    def _warm_up(self, capacity: Capacity, progress: Progress) -> None:
        """Compile the usual kernels. The largest graph is captured first, so that the others fit in its memory."""
        progress("Preparing kernels", 0, 1)
        few = min(FEW_ROWS, capacity.step_rows)
        draws = min(few, capacity.sequences)
        for lengths in ([min(FEW_ROWS + 1, capacity.step_rows)], [few - draws + 1] + [1] * (draws - 1), [1]):
            self.run([Span([0] * length, 0, np.zeros(1, np.int32), Draw(), slot=i) for i, length in enumerate(lengths)])
        progress("Preparing kernels", 1, 1)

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
    except torch.OutOfMemoryError:
        raise ConfigError(
            "The GPU ran out of memory; another program may have taken some. Close it, or lower --expert-cache, "
            "--max-context or --prefill."
        ) from None
