"""Steps on the GPU. The model runs first, as a graph if the step is short, and the host prepares the draws meanwhile.

Where the engine allows it, the model is set going on the drawn tokens before the host has seen them. The card then
works through all the Python that lies between two steps.

A stage of a model is run in the same way. Its residual rows come from the host, or go there, outside its graphs.
"""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from strata.cpu.arithmetic import require_ieee
from strata.cpu.speculation import chains
from strata.cpu.workers import Workers
from strata.formats.progress import Progress, silent
from strata.gpu.batch import Draws, Inputs, Shape
from strata.gpu.card import Card, made_current, vram_errors
from strata.gpu.expert_cache import ADMIT_ROWS
from strata.gpu.graphs import Graphs, Pause, Result
from strata.gpu.holdings import Holdings
from strata.gpu.marks import Mark
from strata.gpu.ops import GpuOps, most_ungrouped_rows
from strata.kernels.chain import step_on
from strata.kernels.launch import chaining, rehearsal
from strata.kernels.records import KEPT, RESULT_WORDS, unpack_choice, unpack_proposal
from strata.kernels.sampling import sample
from strata.kernels.speculation import judge, propose
from strata.ops import (
    FEW_ROWS,
    LOGIT_ROWS,
    NGRAM_REACH,
    Capacity,
    Draw,
    Network,
    Operand,
    Outcome,
    Proposal,
    Residual,
    Span,
)


class _Begun(NamedTuple):
    """A step whose model has been set going: the slots of its single rows, and where their results will be."""

    slots: list[int]
    hidden: Operand[Tensor]


class GpuBackend:
    def __init__(self, network: Network, capacity: Capacity, card: Card, progress: Progress = silent) -> None:
        require_ieee()
        self._network = network
        self._card = card
        self._workers = Workers(capacity.threads)
        self._ranges = capacity.draft_ranges or [range(network.head.outputs)]
        self._can_chain = card.real and torch.cuda.get_device_capability(card.device) >= (9, 0)
        self._begun: _Begun | None = None
        self._scratch_bytes = capacity.scratch_bytes
        self._capped = capacity.vram is not None
        if self._capped:
            card.limit(capacity.vram)
        try:
            with vram_errors(), made_current(card.device):
                self._held = Holdings(network.inventory, capacity, card, self._workers, progress)
                self._ops = GpuOps(self._held, card, self._workers)
                self._inputs, self._draws = Inputs(card, capacity), Draws(card, capacity, network.head.outputs)
                draws = capacity.sequences * (1 + capacity.drafts)
                self._results = card.host_words(draws * RESULT_WORDS.value).view(draws, -1)
                self._result_words, self._drawn = self._results.numpy(), Mark(card)
                shape = (0 if network.opens else capacity.step_rows, network.residual_width)
                self._received = torch.empty(shape, dtype=torch.float32, device=card.device)
                self._graphs = Graphs(capacity.graphs) if card.real and self._can_capture() else None
                self._chains = self._graphs and Graphs(capacity.graphs, self._graphs)  # far smaller, so counted apart
                if card.real:
                    self._prepare(capacity, progress)
                self._held.experts.open()
        except BaseException:
            self._release()
            raise
        self.pages, self.states = self._held.pages, self._held.states

    def run(self, spans: Sequence[Span], residual: Residual | None = None) -> list[Outcome]:
        with self._stepping():
            begun, self._begun = self._begun, None
            if spans[0].begun:
                assert begun
                hidden, ends = begun.hidden, [begun.slots.index(span.slot) + 1 for span in spans]
            else:
                if begun:  # it was given up, and may still need its n-gram rows
                    self._card.wait()
                hidden = self._forward(self._model, self._send(spans, residual), lambda: spans)
                ends = list(accumulate(len(span.tokens) for span in spans))
            results = self._draw(hidden, spans, ends)
            self._drawn.set()
            if results is not None and self._goes_on(spans):
                self._begun = self._begin(spans, results)
            self._drawn.wait()
            return list(self._outcomes(hidden, spans, ends))

    def carry(self, spans: Sequence[Span], residual: Residual | None) -> Residual:
        with self._stepping():
            return self._forward(self._carried, self._send(spans, residual), lambda: spans).cpu().numpy()

    @vram_errors()
    def reserve(self) -> None:
        """One block, which torch keeps and cuts temporaries from. Blocks of many sizes would strand its free memory.

        Emptying torch's cache frees it, on every card at once.
        """
        if self._card.real:
            torch.empty(self._scratch_bytes, dtype=torch.uint8, device=self._card.device)

    def draft(self, spans: Sequence[Span], length: int) -> list[list[Proposal]]:
        with self._stepping():
            shape = self._inputs.send(spans)
            self._draws.send(spans, range(1, len(spans) + 1))
            _launch(self._chains, (shape, length), shape.rows, partial(self._chain, shape, length), lambda: None)
            self._card.wait()
        rounds = self._result_words[: length * len(spans)].reshape(length, len(spans), -1)
        return chains([[unpack_proposal(result) for result in results] for results in rounds])

    @vram_errors()
    def expert_uses(self) -> tuple[int, int]:
        return self._held.experts.uses()

    @vram_errors()
    def expert_map(self) -> NDArray[np.bool_]:
        return self._held.experts.held()

    @vram_errors()
    def close(self) -> None:
        self._held.close()
        self._release()

    @vram_errors()
    def _release(self) -> None:
        self._workers.close()
        if self._card.real:
            torch.cuda.synchronize(self._card.device)
        if self._capped:
            self._card.limit(None)

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        with vram_errors(), made_current(self._card.device):
            try:
                yield
            except BaseException:  # Ctrl-C too
                self._held.experts.clear()
                self._card.wait()  # the next step writes to the same buffers
                raise

    def _can_capture(self) -> bool:
        """A graph can neither stop for the host nor copy memory that is not pinned."""
        pinned = self._results.is_pinned() and all(rows.pinned for rows in self._held.ngrams.values())
        if not pinned:
            warnings.warn(
                "A step's buffers could not be pinned in RAM, so steps are not run as graphs. The answers are the "
                "same, but slower.",
                stacklevel=2,
            )
        return pinned and not self._held.experts.asks_host

    def _prepare(self, capacity: Capacity, progress: Progress) -> None:
        """Compile every kernel that a request can reach, and capture the first graphs."""

        def spans(lengths: Sequence[int], drafts: int = 0) -> list[Span]:
            pages, judged = np.zeros(capacity.pages, np.int32), [Draw()] * drafts
            return [
                Span([0] * rows, 0, pages, Draw(), slot=i, judged=judged[: rows - 1]) for i, rows in enumerate(lengths)
            ]

        torch.cuda.empty_cache()
        self.reserve()
        closes = self._network.closes

        # Each choice of kernel holds for a doubling of the rows at least, or else starts or ends at one of these.
        counts = {1 << power for power in range(capacity.step_rows.bit_length() + 1)} | {ADMIT_ROWS + 1}
        counts |= {most_ungrouped_rows(layer) + more for layer in self._network.inventory.experts for more in (0, 1)}
        with rehearsal(capacity.threads, progress):
            for rows in sorted({min(count, capacity.step_rows) for count in counts}):
                shape = self._inputs.send(step := spans([rows], capacity.drafts))
                if not closes:
                    self._carried(shape, lambda: None)
                    continue
                hidden = self._model(shape, lambda: None)
                self._draw(hidden, step, [rows])
                self._logits(hidden, 0, min(rows, LOGIT_ROWS))
            drafts = closes and self._network.drafter
            for rows in sorted({min(count, capacity.sequences) for count in counts}) if drafts else ():
                self._chain(self._inputs.send(spans([1] * rows)), min(capacity.drafts + 1, 2), lambda: None)
        few = min(FEW_ROWS, capacity.step_rows)
        widest = [len(part) for part in np.array_split(range(few), min(few, capacity.sequences))]
        for lengths in (widest, [1]) if self._graphs else ():  # the largest first: the others fit in its memory
            assert self._graphs
            shape = self._inputs.send(spans(lengths, capacity.drafts))
            self._graphs.capture(shape, partial(self._model if closes else self._carried, shape))

    def _chaining(self, rows: int) -> AbstractContextManager[None]:
        """The programs of a long kernel that started early would crowd onto the first cores to come free."""
        return chaining(self._can_chain and rows <= FEW_ROWS)

    def _send(self, spans: Sequence[Span], residual: Residual | None) -> Shape:
        if residual is not None:
            self._received[: len(residual)].copy_(torch.from_numpy(residual))
        return self._inputs.send(spans)

    def _forward(
        self, model: Callable[[Shape, Pause], Result], shape: Shape, spans: Callable[[], Sequence[Span]]
    ) -> Result:
        """The host reads the n-gram rows, for which it needs the spans' tokens, while the first layers run."""

        @cache
        def read_rows() -> None:
            known = spans()
            for table in self._held.ngrams.values():
                table.send(known)

        return _launch(self._graphs, shape, shape.rows, partial(model, shape), read_rows)

    def _model(self, shape: Shape, pause: Pause) -> Operand[Tensor]:
        with self._chaining(shape.rows):
            return self._network.forward(self._ops, self._inputs.batch(shape, pause), self._residual(shape))

    def _carried(self, shape: Shape, pause: Pause) -> Tensor:
        with self._chaining(shape.rows):
            return self._network.carry(self._ops, self._inputs.batch(shape, pause), self._residual(shape))

    def _residual(self, shape: Shape) -> Tensor | None:
        return None if self._network.opens else self._received[: shape.rows]

    def _draw(self, hidden: Operand[Tensor], spans: Sequence[Span], ends: Sequence[int]) -> Tensor | None:
        """The results, which are also on their way to the host."""
        if not any(span.draw for span in spans):
            return None
        drawing = self._draws.drawing(count := self._draws.send(spans, ends))
        logits = self._multiply(hidden if count == len(hidden.units) else _take(hidden, drawing.rows))
        with self._chaining(1):
            drawn = sample(logits, drawing.records, drawing.lists)
            if any(span.judged for span in spans):
                judge(drawn, logits, drawing.records, drawing.lists)
        self._results[:count].copy_(drawn.results, non_blocking=True)
        return drawn.results

    def _goes_on(self, spans: Sequence[Span]) -> bool:
        """A step that stops for the host would only hold up this one's answer. A later stage must wait its turn."""
        able = self._network.opens and not self._held.experts.asks_host
        return able and all(span.onward for span in spans) and len(spans) <= FEW_ROWS

    def _begin(self, spans: Sequence[Span], results: Tensor) -> _Begun:
        """A draw that failed goes on with token 0, and its request ends."""
        blank = [
            Span([0], span.stop, span.pages, slot=span.slot, before=[*span.before, *span.tokens][-NGRAM_REACH:])
            for span in spans
        ]
        torch.clamp(results[:, 0], min=0, out=self._inputs.tokens(shape := self._inputs.send(blank)))

        def filled() -> list[Span]:
            self._drawn.wait()
            tokens = self._result_words[: len(spans), 0].tolist()
            return [replace(span, tokens=[max(token, 0)]) for span, token in zip(blank, tokens, strict=True)]

        return _Begun([span.slot for span in spans], self._forward(self._model, shape, filled))

    def _outcomes(self, hidden: Operand[Tensor], spans: Sequence[Span], ends: Sequence[int]) -> Iterator[Outcome]:
        drawn = 0
        for span, end in zip(spans, ends, strict=True):
            draws, choices = [draw for draw, _ in span.draws], []
            for row, (draw, result) in enumerate(
                zip(draws, self._result_words[drawn:], strict=False), end - len(draws)
            ):
                named = self._logits(hidden, row, row + 1)[0, list(draw.named)].cpu().numpy() if draw.named else None
                choices.append(unpack_choice(result, draw, named))
                if draw.draft < 0 or not result[KEPT.value]:
                    break
            drawn += len(draws)
            logits = self._logits(hidden, end - len(span.tokens), end).cpu().numpy() if span.wants_logits else None
            yield Outcome(choices, logits, begun=self._begun is not None)

    def _logits(self, hidden: Operand[Tensor], first: int, stop: int) -> Tensor:
        return self._multiply(_take(hidden, torch.arange(first, stop, device=self._card.device)))

    def _multiply(self, hidden: Operand[Tensor]) -> Tensor:
        with self._chaining(len(hidden.units)):
            return self._ops.matmul(hidden, self._network.head)

    def _chain(self, shape: Shape, length: int, pause: Pause) -> None:
        """Each position's draw becomes the batch's next token."""
        batch, drawing = self._inputs.batch(shape, pause), self._draws.drawing(shape.rows)
        drafter, hidden, results = self._network.drafter, None, []
        assert drafter
        with self._chaining(shape.rows):
            for _ in range(length):
                x, hidden = drafter.draft(self._ops, batch, hidden)
                drawn = sample(self._ops.score(x, self._network.head, self._ranges), drawing.records, drawing.lists)
                propose(drawn, drawing.records, batch.tokens)
                step_on(batch.places, drawing.records)
                results.append(drawn.results)
                del drawn  # its lists are large
        self._results[: length * shape.rows].copy_(torch.cat(results), non_blocking=True)


def _launch(
    graphs: Graphs | None, key: Hashable, rows: int, work: Callable[[Pause], Result], meanwhile: Pause
) -> Result:
    return graphs.run(key, work, meanwhile) if graphs and rows <= FEW_ROWS else work(meanwhile)


def _take(x: Operand[Tensor], rows: Tensor) -> Operand[Tensor]:
    return Operand(*(field.index_select(0, rows) for field in x))
