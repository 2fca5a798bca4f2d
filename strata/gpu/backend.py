"""Steps on the GPU: one copy in, a graph or a run of launches, and one copy out."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from strata.cpu.arithmetic import require_ieee
from strata.cpu.speculation import chains
from strata.cpu.workers import Workers
from strata.formats.progress import Progress, silent
from strata.gpu.batch import Inputs, Shape
from strata.gpu.card import Card, vram_errors
from strata.gpu.expert_cache import ADMIT_ROWS
from strata.gpu.graphs import Graphs, Result
from strata.gpu.holdings import Holdings
from strata.gpu.ops import GpuOps, most_ungrouped_rows
from strata.kernels.chain import step_on
from strata.kernels.launch import rehearsal
from strata.kernels.records import KEPT, RESULT_WORDS, unpack_choice, unpack_proposal
from strata.kernels.sampling import sample
from strata.kernels.speculation import judge, propose
from strata.ops import FEW_ROWS, LOGIT_ROWS, Capacity, Draw, Network, Operand, Outcome, Proposal, Span


class GpuBackend:
    def __init__(self, network: Network, capacity: Capacity, card: Card, progress: Progress = silent) -> None:
        require_ieee()
        self._network = network
        self._card = card
        self._workers = Workers(capacity.threads)
        self._ranges = capacity.draft_ranges or [range(network.head.outputs)]
        self._capped = capacity.vram is not None
        if self._capped:
            card.limit(capacity.vram)
        try:
            with vram_errors():
                self._held = Holdings(network.inventory, capacity, card, self._workers, progress)
                self._ops = GpuOps(self._held, card, self._workers)
                self._inputs = Inputs(card, capacity, network.head.outputs)
                draws = capacity.sequences * (1 + capacity.drafts)
                self._results = card.host_words(draws * RESULT_WORDS.value).view(draws, -1)
                self._result_words = self._results.numpy()
                self._graphs = Graphs(capacity.graphs) if card.real and not self._held.experts.asks_host else None
                self._chains = self._graphs and Graphs(capacity.graphs, self._graphs)  # far smaller, so counted apart
                if card.real:
                    self._prepare(capacity, progress)
                self._held.experts.open()
        except BaseException:
            self._release()
            raise
        self.pages, self.states = self._held.pages, self._held.states

    def run(self, spans: Sequence[Span]) -> list[Outcome]:
        with self._stepping():
            for table in self._held.ngrams.values():
                table.send(spans)
            shape = self._inputs.send(spans)
            hidden = _launch(self._graphs, shape, shape.rows, partial(self._step, shape))

        outcomes, row, drawn = [], 0, 0
        with vram_errors():
            for span in spans:
                row, draws, logits = row + len(span.tokens), [draw for draw, _ in span.draws], None
                if span.wants_logits:
                    logits = self._logits(hidden, row - len(span.tokens), row).cpu().numpy()
                choices = []
                for index, (draw, result) in enumerate(zip(draws, self._result_words[drawn:], strict=False)):
                    own = row - len(draws) + index
                    named = (
                        self._logits(hidden, own, own + 1)[0, list(draw.named)].cpu().numpy() if draw.named else None
                    )
                    choices.append(unpack_choice(result, draw, named))
                    if draw.draft < 0 or not result[KEPT.value]:
                        break
                outcomes.append(Outcome(choices, logits))
                drawn += len(draws)
        return outcomes

    def draft(self, spans: Sequence[Span], length: int) -> list[list[Proposal]]:
        with self._stepping():
            shape = self._inputs.send(spans)
            _launch(self._chains, (shape, length), shape.rows, partial(self._chain, shape, length))
        rounds = self._result_words[: length * len(spans)].reshape(length, len(spans), -1)
        return chains([[unpack_proposal(result) for result in results] for results in rounds])

    def expert_uses(self) -> tuple[int, int]:
        return self._held.experts.uses()

    def expert_map(self) -> NDArray[np.bool_]:
        return self._held.experts.held()

    def close(self) -> None:
        self._held.close()
        self._release()

    def _release(self) -> None:
        self._workers.close()
        if self._card.real:
            torch.cuda.synchronize()
        if self._capped:
            self._card.limit(None)

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        with vram_errors():
            try:
                yield
            except BaseException:  # Ctrl-C too
                self._held.experts.clear()
                raise
            finally:
                self._card.wait()  # also after an error, since the next step writes to the same buffers

    def _prepare(self, capacity: Capacity, progress: Progress) -> None:
        """Compile every kernel that a request can reach, and capture the first graphs."""

        def spans(lengths: Sequence[int], drafts: int = 0) -> list[Span]:
            self._card.wait()  # for the last ones to have been sent
            pages, judged = np.zeros(capacity.pages, np.int32), [Draw()] * drafts
            return [
                Span([0] * rows, 0, pages, Draw(), slot=i, judged=judged[: rows - 1]) for i, rows in enumerate(lengths)
            ]

        # One block, which torch keeps and cuts temporaries from. Blocks of many sizes would strand its free memory.
        torch.cuda.empty_cache()
        torch.empty(capacity.scratch_bytes, dtype=torch.uint8, device=self._card.device)

        # Each choice of kernel holds for a doubling of the rows at least, or else starts or ends at one of these.
        counts = {1 << power for power in range(capacity.step_rows.bit_length() + 1)} | {ADMIT_ROWS + 1}
        counts |= {most_ungrouped_rows(layer) + more for layer in self._network.inventory.experts for more in (0, 1)}
        with rehearsal(capacity.threads, progress):
            for rows in sorted({min(count, capacity.step_rows) for count in counts}):
                self._logits(self._step(self._inputs.send(spans([rows], capacity.drafts))), 0, min(rows, LOGIT_ROWS))
            for rows in sorted({min(count, capacity.sequences) for count in counts}) if self._network.drafter else ():
                self._chain(self._inputs.send(spans([1] * rows)), min(capacity.drafts + 1, 2))
        few = min(FEW_ROWS, capacity.step_rows)
        widest = [len(part) for part in np.array_split(range(few), min(few, capacity.sequences))]
        for lengths in (widest, [1]) if self._graphs else ():  # the largest first: the others fit in its memory
            assert self._graphs
            shape = self._inputs.send(spans(lengths, capacity.drafts))
            self._graphs.capture(shape, partial(self._step, shape))

    def _step(self, shape: Shape) -> Operand[Tensor]:
        batch = self._inputs.batch(shape)
        hidden = self._network.forward(self._ops, batch)
        if shape.draws:
            drawing = hidden if shape.draws == shape.rows else _take(hidden, batch.drawing)
            logits = self._ops.matmul(drawing, self._network.head)
            drawn = sample(logits, batch.records, batch.places.pages)
            if shape.drafted:
                judge(drawn, logits, batch.records, batch.places.pages)
            self._results[: shape.draws].copy_(drawn.results, non_blocking=True)
        return hidden

    def _logits(self, hidden: Operand[Tensor], first: int, stop: int) -> Tensor:
        rows = torch.arange(first, stop, device=self._card.device)
        return self._ops.matmul(_take(hidden, rows), self._network.head)

    def _chain(self, shape: Shape, length: int) -> None:
        """Each position's draw becomes the batch's next token."""
        batch, drafter, hidden, results = self._inputs.batch(shape), self._network.drafter, None, []
        assert drafter
        for _ in range(length):
            x, hidden = drafter.draft(self._ops, batch, hidden)
            drawn = sample(self._ops.score(x, self._network.head, self._ranges), batch.records, batch.places.pages)
            propose(drawn, batch.records, batch.tokens)
            step_on(batch.places, batch.records)
            results.append(drawn.results)
            del drawn  # its lists are large
        self._results[: length * shape.rows].copy_(torch.cat(results), non_blocking=True)


def _launch(graphs: Graphs | None, key: Hashable, rows: int, work: Callable[[], Result]) -> Result:
    return graphs.run(key, work) if graphs and rows <= FEW_ROWS else work()


def _take(x: Operand[Tensor], rows: Tensor) -> Operand[Tensor]:
    return Operand(*(field.index_select(0, rows) for field in x))
