"""Steps on the GPU. The model runs first, as a graph if a bucket holds the step, and the host prepares the draws.

Where the engine allows it, the model is set going on drawn or drafted tokens before the host has seen them. The card
then works through all the Python that lies between two steps.

A stage of a model is run in the same way. Its residual rows come from the host, or go there, outside its graphs.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from strata.cpu.arithmetic import require_ieee
from strata.cpu.workers import Workers
from strata.formats.progress import Progress, silent
from strata.gpu.batch import Inputs, SamplerInputs, Shape
from strata.gpu.device import GpuDevice, made_current, vram_errors
from strata.gpu.drafts import Drafter
from strata.gpu.events import Results
from strata.gpu.graphs import Graphs, Pause, Result
from strata.gpu.moe import most_ungrouped_rows
from strata.gpu.ops import GpuOps
from strata.gpu.state import DeviceState
from strata.kernels.launch import warm_up
from strata.kernels.sampling.records import ACCEPTED, unpack_choice
from strata.kernels.sampling.sampler import sample
from strata.kernels.sampling.speculation import verify
from strata.ops import (
    LOGIT_ROWS,
    NGRAM_REACH,
    Capacity,
    Network,
    Outcome,
    Proposal,
    Quantized,
    Residual,
    SamplingParams,
    Span,
)


class _Begun(NamedTuple):
    """A step whose model has been set going: the first row of each slot, and where the rows' results will be."""

    rows: dict[int, int]
    hidden: Quantized[Tensor]


class GpuBackend:
    def __init__(self, network: Network, capacity: Capacity, gpu: GpuDevice, progress: Progress = silent) -> None:
        require_ieee()
        self._network = network
        self._gpu = gpu
        self._workers = Workers(capacity.threads)
        self._begun: _Begun | None = None
        self._scratch_bytes = capacity.scratch_bytes
        self._buckets = capacity.buckets
        self._capped = capacity.vram is not None
        if self._capped:
            gpu.limit(capacity.vram)
        try:
            with vram_errors(), made_current(gpu.device):
                self._state = DeviceState(network.inventory, capacity, gpu, self._workers, progress)
                self._ops = GpuOps(self._state, gpu, self._workers, capacity.graph_rows)
                self._inputs, self._draws = Inputs(gpu, capacity), SamplerInputs(gpu, capacity, network.head.outputs)
                self._results = Results(gpu, capacity.sequences * (1 + capacity.drafts))
                shape = (0 if network.opens else capacity.step_rows, network.residual_width)
                self._received = torch.empty(shape, dtype=torch.float32, device=gpu.device)
                self._graphs = Graphs(gpu)
                self._drafter = Drafter(network, self._ops, (self._inputs, self._draws), self._graphs, gpu, capacity)
                if gpu.is_cuda:
                    self._compile(capacity, progress)
                    self._capture(capacity)
                self._state.experts.open()
        except BaseException:
            self._release()
            raise
        self.pages, self.states = self._state.pages, self._state.states

    def run(self, spans: Sequence[Span], residual: Residual | None = None) -> list[Outcome]:
        with self._stepping():
            begun, self._begun = self._begun, None
            if begun and spans[0].begun:
                hidden, ends = begun.hidden, [begun.rows[span.slot] + len(span.tokens) for span in spans]
            else:
                if begun:  # it was given up, and may still need its n-gram rows
                    self._gpu.wait()
                hidden, begun = self._forward(self._model, self._send(spans, residual), lambda: spans), None
                ends = list(accumulate(len(span.tokens) for span in spans))
            self._results.send(results := self._draw(hidden, spans, ends))

            # The next graph overwrites `hidden`, so it must wait if any logits are still to come from there.
            drafting = False
            if results is not None and not any(span.wants_logits or (span.draw and span.draw.named) for span in spans):
                if self._goes_on(spans, len(spans)):
                    self._begin(
                        [_next(span) for span in spans], results[:, :1], partial(self._drawn_tokens, len(spans))
                    )
                elif begun and spans[0].judged:
                    drafting = self._drafter.go_on(spans, results)
            outcomes = list(self._outcomes(hidden, spans, ends))
            self._drafter.learn(outcomes if drafting else ())
            return outcomes

    def carry(self, spans: Sequence[Span], residual: Residual | None) -> Residual:
        with self._stepping():
            carried = self._forward(self._carried, self._send(spans, residual), lambda: spans)
            return carried[: sum(len(span.tokens) for span in spans)].cpu().numpy()

    @vram_errors()
    def reserve(self) -> None:
        """One block, which torch keeps and cuts temporaries from. Blocks of many sizes would strand its free memory.

        Emptying torch's cache frees it, on every card at once.
        """
        if self._gpu.is_cuda:
            torch.empty(self._scratch_bytes, dtype=torch.uint8, device=self._gpu.device)

    def draft(self, spans: Sequence[Span], length: int) -> list[list[Proposal]]:
        with self._stepping():
            self._begun, drafts = None, self._drafter.start(spans, length)
            if self._goes_on(spans, len(spans) * (1 + length)):
                blank, judged = [0] * length, [SamplingParams()] * length
                windows = [replace(span, tokens=[*span.tokens, *blank], judged=judged) for span in spans]
                self._begin(windows, drafts, self._drafter.tokens)
            return self._drafter.proposals()

    @vram_errors()
    def expert_uses(self) -> tuple[int, int]:
        return self._state.experts.uses()

    @vram_errors()
    def expert_map(self) -> NDArray[np.bool_]:
        return self._state.experts.held()

    @vram_errors()
    def close(self) -> None:
        self._state.close()
        self._release()

    @vram_errors()
    def _release(self) -> None:
        self._workers.close()
        if self._gpu.is_cuda:
            torch.cuda.synchronize(self._gpu.device)
        if self._capped:
            self._gpu.limit(None)

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        with vram_errors(), made_current(self._gpu.device):
            try:
                yield
            except BaseException:  # Ctrl-C too
                self._begun = None
                self._drafter.learn(())
                self._state.experts.clear()
                self._gpu.wait()  # the next step writes to the same buffers
                raise

    def _capture(self, capacity: Capacity) -> None:
        """A graph can neither leave experts to the CPU nor copy memory that is not pinned."""
        pinned = self._results.host.is_pinned() and all(rows.pinned for rows in self._state.ngrams.values())
        if not pinned:
            warnings.warn(
                "A step's buffers could not be pinned in RAM, so steps are not run as graphs. The answers are the "
                "same, but slower.",
                stacklevel=2,
            )
        if not pinned or (capacity.pcie_frac < 1 and self._state.host_experts):
            return
        for rows in reversed(self._buckets):  # the largest first, since the others fit in its memory
            shape = self._inputs.bucket_shape(rows)
            self._graphs.capture(shape, partial(self._model if self._network.closes else self._carried, shape))
        if self._network.closes and self._network.drafter:
            self._drafter.capture()

    def _compile(self, capacity: Capacity, progress: Progress) -> None:
        """Compile every kernel that a request can reach."""

        def spans(lengths: Sequence[int], drafts: int = 0) -> list[Span]:
            pages, judged = np.zeros(capacity.context_pages, np.int32), [SamplingParams()] * drafts
            return [
                Span([0] * rows, 0, pages, SamplingParams(), slot=i, judged=judged[: rows - 1])
                for i, rows in enumerate(lengths)
            ]

        torch.cuda.empty_cache()
        self.reserve()
        closes = self._network.closes

        # Each choice of kernel holds for a doubling of the rows at least, or else starts or ends at one of these.
        counts = {1 << power for power in range(capacity.step_rows.bit_length() + 1)}
        counts |= {*self._buckets, capacity.graph_rows + 1}
        counts |= {most_ungrouped_rows(layer) + more for layer in self._network.inventory.experts for more in (0, 1)}
        with warm_up(capacity.threads, progress):
            for rows in sorted({min(count, capacity.step_rows) for count in counts}):
                shape = self._inputs.send(step := spans([rows], capacity.drafts), self._buckets)
                if not closes:
                    self._carried(shape, lambda: None)
                    continue
                hidden = self._model(shape, lambda: None)
                self._draw(hidden, step, [rows])
                self._logits(hidden, 0, min(rows, LOGIT_ROWS))
                del hidden  # it would split the scratch block
            drafts = closes and self._network.drafter
            for rows in sorted({min(count, capacity.sequences) for count in counts}) if drafts else ():
                self._drafter.warm_up(spans([1] * rows), min(capacity.drafts + 1, 2))

    def _send(self, spans: Sequence[Span], residual: Residual | None) -> Shape:
        if residual is not None:
            self._received[: len(residual)].copy_(torch.from_numpy(residual))
        return self._inputs.send(spans, self._buckets)

    def _forward(
        self, model: Callable[[Shape, Pause], Result], shape: Shape, spans: Callable[[], Sequence[Span]]
    ) -> Result:
        """The host reads the n-gram rows, for which it needs the spans' tokens, while the first layers run."""

        @cache
        def read_rows() -> None:
            known = spans()
            for table in self._state.ngrams.values():
                table.send(known)

        return self._graphs.run(shape, partial(model, shape), read_rows)

    def _model(self, shape: Shape, pause: Pause) -> Quantized[Tensor]:
        with self._ops.dependent_launch(shape.rows), self._state.experts.step(shape.rows):
            return self._network.forward(self._ops, self._inputs.batch(shape, pause), self._residual(shape))

    def _carried(self, shape: Shape, pause: Pause) -> Tensor:
        with self._ops.dependent_launch(shape.rows), self._state.experts.step(shape.rows):
            return self._network.carry(self._ops, self._inputs.batch(shape, pause), self._residual(shape))

    def _residual(self, shape: Shape) -> Tensor | None:
        return None if self._network.opens else self._received[: shape.rows]

    def _draw(self, hidden: Quantized[Tensor], spans: Sequence[Span], ends: list[int]) -> Tensor | None:
        """The sampler's results, if any row draws."""
        if not any(span.draw for span in spans):
            return None
        drawing = self._draws.batch(count := self._draws.send(spans, ends))
        every_row = count == ends[-1] and ends == list(accumulate(len(span.tokens) for span in spans))
        logits = self._multiply(_first(hidden, count) if every_row else _take(hidden, drawing.rows))
        with self._ops.dependent_launch(1):
            drawn = sample(logits, drawing.records, drawing.lists)
            if any(span.judged for span in spans):
                verify(drawn, logits, drawing.records, drawing.lists)
        return drawn.results

    def _goes_on(self, spans: Sequence[Span], rows: int) -> bool:
        """A step that stops for the host would only hold up this one's answer. A later stage must wait its turn."""
        able = self._network.opens and not self._state.experts.needs_host
        return able and rows <= max(self._buckets, default=0) and all(span.onward for span in spans)

    def _begin(self, spans: Sequence[Span], tokens: Tensor, read_tokens: Callable[[], list[list[int]]]) -> None:
        """Spans of one length, whose last `tokens` only the card knows yet. A draw that failed goes on with id 0."""
        shape, length, count = self._send(spans, None), len(spans[0].tokens), tokens.shape[1]
        torch.clamp(tokens, min=0, out=self._inputs.tokens(shape)[: len(spans) * length].view(-1, length)[:, -count:])
        lists = [list(span.tokens) for span in spans]
        filled = [replace(span, tokens=own) for span, own in zip(spans, lists, strict=True)]

        def fill() -> list[Span]:  # the card waits for this, so all that can be is made beforehand
            for own, drawn in zip(lists, read_tokens(), strict=False):
                own[-count:] = [max(token, 0) for token in drawn]
            return filled

        rows = {span.slot: index * length for index, span in enumerate(spans)}
        self._begun = _Begun(rows, self._forward(self._model, shape, fill))

    def _drawn_tokens(self, count: int) -> list[list[int]]:
        return self._results.read(count)[:, :1].tolist()  # type: ignore[no-any-return]

    def _outcomes(self, hidden: Quantized[Tensor], spans: Sequence[Span], ends: Sequence[int]) -> Iterator[Outcome]:
        drawn, results = 0, self._results.read()
        for span, end in zip(spans, ends, strict=True):
            draws, choices = [draw for draw, _ in span.draws], []
            for row, (draw, result) in enumerate(zip(draws, results[drawn:], strict=False), end - len(draws)):
                named = self._logits(hidden, row, row + 1)[0, list(draw.named)].cpu().numpy() if draw.named else None
                choices.append(unpack_choice(result, draw, named))
                if draw.draft < 0 or not result[ACCEPTED.value]:
                    break
            drawn += len(draws)
            logits = self._logits(hidden, end - len(span.tokens), end).cpu().numpy() if span.wants_logits else None
            yield Outcome(choices, logits, begun=self._begun is not None)

    def _logits(self, hidden: Quantized[Tensor], first: int, stop: int) -> Tensor:
        return self._multiply(_take(hidden, torch.arange(first, stop, device=self._gpu.device)))

    def _multiply(self, hidden: Quantized[Tensor]) -> Tensor:
        with self._ops.dependent_launch(len(hidden.units)):
            return self._ops.matmul(hidden, self._network.head)


def _next(span: Span) -> Span:
    """The token that follows, which is yet to be filled in."""
    return Span([0], span.stop, span.pages, slot=span.slot, before=[*span.before, *span.tokens][-NGRAM_REACH:])


def _first(x: Quantized[Tensor], rows: int) -> Quantized[Tensor]:
    return x if rows == len(x.units) else Quantized(*(field[:rows] for field in x))


def _take(x: Quantized[Tensor], rows: Tensor) -> Quantized[Tensor]:
    return Quantized(*(field.index_select(0, rows) for field in x))
