"""Steps on the GPU. The forward pass is a CUDA graph if a bucket holds it, and the head and the sampler follow it.

In a pipeline, a stage's residual rows come from the host, or go there, outside its graphs.
"""

import gc
import traceback
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from strata.cpu.arithmetic import require_ieee
from strata.cpu.workers import Workers
from strata.formats.progress import Progress, silent
from strata.gpu.batch import Batch, Embeddings, Inputs, SamplerInputs, Shape
from strata.gpu.check import CheckedOps, Record, check_encoder, seeded_residual, seeded_spans, with_sampling
from strata.gpu.device import GpuDevice, made_current, vram_errors
from strata.gpu.drafts import Drafter
from strata.gpu.events import Event, Results
from strata.gpu.graphs import Graphs, Pause, Result
from strata.gpu.moe import most_ungrouped_rows
from strata.gpu.ops import GpuOps
from strata.gpu.pinned import PinnedAllocator
from strata.gpu.state import DeviceState, HostState
from strata.gpu.vision import GpuEncoder
from strata.kernels.dispatch import Dispatcher
from strata.kernels.launch import dispatched_by, warm_up
from strata.kernels.sampling.records import ACCEPTED, unpack_choice
from strata.kernels.sampling.sampler import sample
from strata.kernels.sampling.speculation import verify
from strata.ops import (
    LOGIT_ROWS,
    Capacity,
    Drafted,
    Forward,
    Network,
    Outcome,
    Pending,
    Quantized,
    Residual,
    Sampled,
    SamplingParams,
    Span,
    given_embeddings,
)

_SAMPLED_ROWS = 8  # the check tries the sampler after steps of up to so many rows
_HEAD_ROWS = 64  # logits for the host come so many rows at a time. More might find no gap in the scratch memory
_IN_VRAM = "_state", "pages", "states", "_ops", "_inputs", "_sampler_inputs", "_received", "_graphs", "_drafter"
_Layers = Callable[[GpuOps, Batch, Tensor | None], Result]  # one of the network's methods


class GpuBackend:
    def __init__(self, network: Network, capacity: Capacity, gpu: GpuDevice, progress: Progress = silent) -> None:
        require_ieee()
        self._network = network
        self._gpu = gpu
        self._workers = Workers(capacity.threads)
        self._dispatcher = Dispatcher(gpu.device.index) if gpu.is_cuda else None
        self._buckets = capacity.buckets
        self._head_rows = min(max(capacity.sequences * (1 + capacity.drafts), _HEAD_ROWS), LOGIT_ROWS)
        self._capacity = capacity
        self._host = HostState(PinnedAllocator(gpu, self._workers, capacity.pin_bytes))
        self._capped = capacity.vram is not None
        if self._capped:
            gpu.limit(capacity.vram)
        try:
            with vram_errors(), made_current(gpu.device):
                self._fill_vram(progress)
                self._encoder = network.encoder and GpuEncoder(
                    network.encoder, self._state.allocator, self._workers, progress
                )
                if gpu.is_cuda:
                    self._reserve_scratch()
                    kernels, counts = self._compile(capacity, progress)
                    self._capture(capacity)
                    spans = seeded_spans(counts, capacity, network.head.outputs)
                    if not (record := Record(gpu, kernels, [len(span.tokens) for span in spans])).exists():
                        self.check(spans, capacity, progress)
                        record.save()
                self._state.experts.open()
        except BaseException:
            self._release()
            raise
        self._asleep = False
        # A step that keeps the host busy until its last layer would only delay the result of the step before it.
        last = [layer for layer in network.inventory.experts if not layer.drafting][-1:]
        self.overlap_rows = 0 if any(map(self._state.experts.stops_for_host, last)) else max(self._buckets, default=0)

    def launch(
        self, spans: Sequence[Span], source: Sampled | Drafted | None = None, residual: Residual | None = None
    ) -> Forward:
        with self._stepping():
            if any(span.wants_hidden for span in spans):
                hidden = self._forward(self._network.hidden_rows, spans, source, residual)
                return Forward(spans, self._ops.quantize(hidden), hidden)
            return Forward(spans, self._forward(self._network.forward, spans, source, residual))

    def carry(self, spans: Sequence[Span], residual: Residual | None) -> Residual:
        with self._stepping():
            carried = self._forward(self._network.carry, spans, None, residual)
            return carried[: sum(len(span.tokens) for span in spans)].cpu().numpy()

    def sample(self, forward: Forward, spans: Sequence[Span]) -> Sampled:
        with self._stepping():
            self._results.send(results := self._sample(forward, spans))
            result = cache(lambda: self._outcomes(forward, spans))
            if any(span.wants_logits or span.wants_hidden or any(row.named for row in span.sampling) for span in spans):
                result()  # now, since the next graph overwrites the rows that these come from
            return Pending(result, partial(self._tokens, spans), results[:, None])

    def draft(self, spans: Sequence[Span], length: int, after: Sampled | None = None) -> Drafted:
        with self._stepping():
            self._state.experts.make_room(len(spans))
            return self._drafter.launch(spans, length, after)

    def encode(self, tiles: NDArray[np.uint8]) -> NDArray[np.float32]:
        assert self._encoder
        with self._stepping():
            self._make_room_for_image(tiles)
            return self._encoder.encode(tiles)

    def check(self, spans: Sequence[Span], capacity: Capacity, progress: Progress = silent) -> None:
        """Run a step for each span, beside numpy. Only before the first request: it uses their pages and slot."""
        network = self._network
        checked = CheckedOps(self._ops, self._state, network, capacity, self._gpu, self._workers)

        def step(span: Span, layers: _Layers[Any]) -> None:
            checked.begin(span)
            residual = None if network.opens else seeded_residual(span, network.residual_width)
            rows = self._forward(lambda _, *inputs: layers(cast(GpuOps, checked), *inputs), [span], None, residual)
            if isinstance(rows, Quantized):
                scored = _first(rows, min(len(span.tokens), self._head_rows))
                with self._ops.dependent_launch(len(scored.units)):
                    checked.matmul(scored, network.head)
                if len(span.tokens) <= _SAMPLED_ROWS:
                    sampling = [with_sampling(span, capacity, network.head.outputs)]
                    (outcome,) = self.sample(Forward(sampling, rows), sampling).result()
                    checked.compare_samples(sampling[0], outcome)

        with self._stepping(), self._state.experts.rehearsal():
            for done, span in enumerate(spans):
                progress("Checking the GPU", done, len(spans))
                step(span, network.forward if network.closes else network.carry)
            if network.closes:
                step(spans[0], network.hidden_rows)
            if self._encoder:
                self._make_room_for_image(self._encoder.sample_image())
                check_encoder(self._encoder, self._gpu, self._workers)
            self._gpu.wait()
        progress("Checking the GPU", len(spans), len(spans))

    @vram_errors()
    def expert_uses(self) -> tuple[int, int]:
        return self._state.experts.uses()

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        with self._state.experts.uncounted():
            yield
        with self._stepping():
            self._gpu.wait()
            self._state.experts.open()

    @vram_errors()
    def expert_map(self) -> NDArray[np.bool_]:
        return self._state.experts.held()

    @vram_errors()
    def sleep(self) -> None:
        """The kernels stay loaded, and all that is in RAM stays there."""
        if not self._asleep:
            self._state.experts.close()  # so that the experts in use now are those that come back
            self._asleep = True
            self._free_vram()

    def wake(self) -> None:
        """The graphs are captured again, since every address is new."""
        if not self._asleep:
            return
        with vram_errors(), made_current(self._gpu.device):
            try:
                self._fill_vram(silent)
                if self._gpu.is_cuda:
                    self._reserve_scratch()
                    self._capture(self._capacity)
                self._state.experts.open()
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)  # they hold what has been allocated so far
                self._free_vram()
                raise
        self._asleep = False

    @vram_errors()
    def close(self) -> None:
        if not self._asleep:
            self._state.experts.close()
        self._host.close()
        self._release()

    def _fill_vram(self, progress: Progress) -> None:
        """An attribute that holds any must be named in _IN_VRAM, for `sleep` to drop it."""
        network, capacity, gpu = self._network, self._capacity, self._gpu
        self._state = DeviceState(network.inventory, capacity, gpu, self._workers, progress, self._host)
        self.pages, self.states = self._state.pages, self._state.states
        self._ops = GpuOps(self._state, gpu, self._workers, capacity.graph_rows)
        self._inputs = Inputs(gpu, capacity)
        self._sampler_inputs = SamplerInputs(gpu, capacity, network.head.outputs)
        self._results = Results(gpu, capacity.sequences * (1 + capacity.drafts))
        shape = (0 if network.opens else capacity.step_rows, network.residual_width)
        self._received = torch.empty(shape, dtype=torch.float32, device=gpu.device)
        self._graphs = Graphs(gpu)
        self._forward_done = Event(gpu)
        self._drafter = Drafter(network, self._ops, (self._inputs, self._sampler_inputs), self._graphs, gpu, capacity)

    def _free_vram(self) -> None:
        if self._gpu.is_cuda:
            torch.cuda.synchronize(self._gpu.device)
        for name in _IN_VRAM:
            vars(self).pop(name, None)
        if self._host.experts:
            self._host.experts.sleep()
        gc.collect()
        torch.cuda.empty_cache()

    def _reserve_scratch(self) -> None:
        """One block, which torch caches and cuts temporaries from. Blocks of many sizes would fragment its memory."""
        torch.cuda.empty_cache()
        size = self._capacity.scratch_bytes - self._state.experts.lent_bytes
        torch.empty(size, dtype=torch.uint8, device=self._gpu.device)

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
                self._state.experts.clear()
                self._gpu.wait()  # the next step writes to the same buffers
                raise

    def _capture(self, capacity: Capacity) -> None:
        """A graph can neither leave experts to the CPU nor copy memory that is not pinned."""
        pinned = self._results.host.is_pinned() and all(rows.pinned for rows in self._state.ngrams.values())
        pinned = pinned and self._state.experts.buffers_pinned
        if not pinned:
            warnings.warn(
                "A step's buffers could not be pinned in RAM, so steps are not run as graphs. The answers are the "
                "same, but slower.",
                stacklevel=2,
            )
        if not pinned or (capacity.pcie_frac < 1 and self._state.host_experts):
            return
        layers = self._network.forward if self._network.closes else self._network.carry
        for rows in reversed(self._buckets):  # the largest first, since the others fit in its memory
            shape = self._inputs.bucket_shape(rows)
            self._graphs.capture(shape, partial(self._model, layers, shape, {}))
        if self._network.closes and self._network.drafter:
            self._drafter.capture()

    def _compile(self, capacity: Capacity, progress: Progress) -> tuple[set[str], list[int]]:
        """Compile every kernel that a request can reach.

        Returns their hashes, and the rows of some steps that launch all those of the model between them.
        """

        def make_span(rows: int, slot: int = 0) -> Span:
            drafts, pages = min(capacity.drafts, rows - 1), np.zeros(capacity.context_pages, np.int32)
            return Span([0] * rows, 0, pages, [SamplingParams()] * (1 + drafts), slot, drafts)

        network = self._network

        # Each choice of kernel holds for a doubling of the rows at least, or else starts or ends at one of these.
        counts = {1 << power for power in range(capacity.step_rows.bit_length() + 1)}
        counts |= {*self._buckets, capacity.graph_rows + 1}
        counts |= {most_ungrouped_rows(layer) + more for layer in network.inventory.experts for more in (0, 1)}
        step_of_form: dict[Hashable, int] = {}
        with warm_up(capacity.threads, progress) as compiled:
            for rows in sorted({min(count, capacity.step_rows) for count in counts}):
                shape = self._inputs.send(spans := [make_span(rows)], self._buckets)
                self._state.experts.make_room(shape.rows)
                if network.closes:
                    forward = Forward(spans, self._model(network.forward, shape, {}, lambda: None))
                    self._sample(forward, spans)
                    self._logits(forward, range(min(rows, self._head_rows)))
                    del forward  # it would split the scratch block
                    self._ops.quantize(self._model(network.hidden_rows, shape, {}, lambda: None))  # as `launch` does
                else:
                    self._model(network.carry, shape, {}, lambda: None)
                step_of_form = dict.fromkeys(compiled, rows) | step_of_form
            if network.closes and network.drafter:
                for rows in sorted({min(count, capacity.sequences) for count in counts}):
                    self._drafter.warm_up([make_span(1, slot) for slot in range(rows)], min(capacity.drafts + 1, 2))
            if self._encoder:
                self.encode(self._encoder.sample_image())
        return {kernel.hash for kernel in compiled.values()}, sorted(set(step_of_form.values()))

    def _forward(
        self, layers: _Layers[Result], spans: Sequence[Span], source: Pending[Any] | None, residual: Residual | None
    ) -> Result:
        """The host reads the n-gram rows while the first layers run."""
        if residual is not None:
            self._received[: len(residual)].copy_(torch.from_numpy(residual))
        shape = self._inputs.send(spans, self._buckets)
        self._state.experts.make_room(shape.rows)
        if source:
            tokens = source.on_device[..., 0]
            torch.clamp(tokens, min=0, out=self._inputs.last_tokens(spans, tokens.shape[1]))  # a failed one becomes 0
        else:
            self._forward_done.wait()  # a pass that nobody waited for may not have fetched its n-gram rows yet

        @cache
        def read_ngram_rows() -> None:
            if source:
                source.fill(spans)
            for table in self._state.ngrams.values():
                table.send(spans)

        embeddings = given_embeddings(spans)
        work = partial(self._model, layers, shape, embeddings)
        eager = embeddings or any(span.wants_hidden for span in spans)  # no graph holds these
        result = work(read_ngram_rows) if eager else self._graphs.run(shape, work, read_ngram_rows)
        self._forward_done.record()
        return result

    def _make_room_for_image(self, tiles: NDArray[np.uint8]) -> None:
        """The encoder takes the scratch memory of a step, which an expert cache gives up as it would for a prompt."""
        assert self._encoder
        self._state.experts.make_room(self._capacity.rows_with_scratch(self._encoder.scratch_bytes(tiles)))

    def _model(self, layers: _Layers[Result], shape: Shape, embeddings: Embeddings, pause: Pause) -> Result:
        residual = None if self._network.opens else self._received[: shape.rows]
        with (
            dispatched_by(self._dispatcher),
            self._ops.dependent_launch(shape.rows),
            self._state.decoded_weights(shape.rows),
        ):
            return layers(self._ops, self._inputs.batch(shape, pause, embeddings), residual)

    def _sample(self, forward: Forward, spans: Sequence[Span]) -> Tensor:
        """The sampler's results, int32 [rows that sample, RESULT_WORDS]."""
        rows = [row for span in spans for row in forward.rows(span, len(span.sampling))]
        if not rows:
            return self._results.host[:0]
        self._sampler_inputs.send(spans, rows)
        batch, leading = self._sampler_inputs.batch(len(rows)), rows == list(range(len(rows)))
        logits = self._head(_first(forward.quantized, len(rows)) if leading else _take(forward.quantized, batch.rows))
        with self._ops.dependent_launch(1):
            samples = sample(logits, batch.records, batch.lists)
            if any(span.drafts for span in spans):
                verify(samples)
        return samples.results

    def _tokens(self, spans: Sequence[Span]) -> list[list[int]]:
        results = self._results.read()
        tokens = results[:, 0].tolist()
        return [tokens[kept] for kept in _kept_results(results, spans)]

    @vram_errors()
    def _outcomes(self, forward: Forward, spans: Sequence[Span]) -> list[Outcome]:
        results, outcomes = self._results.read(), []
        for span, kept in zip(spans, _kept_results(results, spans), strict=True):
            rows, choices = forward.rows(span), []
            for index, (params, result) in enumerate(zip(span.sampling, results[kept], strict=False)):
                row, named = rows[index - len(span.sampling)], None
                if params.named:
                    named = self._logits(forward, range(row, row + 1))[0, list(params.named)].cpu().numpy()
                choices.append(unpack_choice(result, params, named))
            logits = self._logits_on_host(forward, rows) if span.wants_logits else None
            hidden = forward.hidden[rows.start : rows.stop].cpu().numpy() if span.wants_hidden else None
            outcomes.append(Outcome(choices, logits, hidden))
        return outcomes

    def _logits_on_host(self, forward: Forward, rows: range) -> NDArray[np.float32]:
        logits = np.empty((len(rows), self._network.head.outputs), np.float32)
        for first in range(0, len(rows), self._head_rows):
            piece = slice(first, first + self._head_rows)
            torch.from_numpy(logits[piece]).copy_(self._logits(forward, rows[piece]))
        return logits

    def _logits(self, forward: Forward, rows: range) -> Tensor:
        return self._head(_take(forward.quantized, torch.arange(rows.start, rows.stop, device=self._gpu.device)))

    def _head(self, x: Quantized[Tensor]) -> Tensor:
        with self._ops.dependent_launch(len(x.units)):
            return self._ops.matmul(x, self._network.head)


def _kept_results(results: NDArray[np.int32], spans: Sequence[Span]) -> Iterator[slice]:
    """Where each span's accepted drafts are among the sampler's results, with the token after them."""
    accepted, first = results[:, ACCEPTED.value].tolist(), 0
    for span in spans:
        stop = first
        for params in span.sampling:
            stop += 1
            if params.draft < 0 or not accepted[stop - 1]:
                break
        yield slice(first, stop)
        first += len(span.sampling)


def _first(x: Quantized[Tensor], rows: int) -> Quantized[Tensor]:
    return x if rows == len(x.units) else Quantized(*(field[:rows] for field in x))


def _take(x: Quantized[Tensor], rows: Tensor) -> Quantized[Tensor]:
    return Quantized(*(field.index_select(0, rows) for field in x))
