"""Steps on numpy, which does the work at launch."""

import ctypes
import itertools
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from strata.cpu.activations import take_rows
from strata.cpu.arithmetic import require_ieee
from strata.cpu.ops import DeferringOps
from strata.cpu.speculation import propose, token_ids, until_failure, verify_span
from strata.cpu.vision import CpuVisionOps
from strata.cpu.workers import Workers
from strata.errors import ram_errors
from strata.formats.progress import Progress, silent
from strata.ops import Capacity, Drafted, Forward, Network, Outcome, Pending, Residual, Sampled, Span


class CpuBackend:
    overlap_rows = 0  # the host does the work itself, so launching early could only waste it

    def __init__(self, network: Network, capacity: Capacity, progress: Progress = silent) -> None:
        require_ieee()
        self._network = network
        self._capacity = capacity
        self._ranges = capacity.draft_ranges or [range(network.head.outputs)]
        self._asleep = False
        self._load(progress)

    @ram_errors()
    def launch(
        self, spans: Sequence[Span], source: Sampled | Drafted | None = None, residual: Residual | None = None
    ) -> Forward:
        if source:
            source.fill(spans)
        with self._workers.engaged():
            if any(span.wants_hidden for span in spans):
                hidden = self._network.hidden_rows(self._ops, spans, residual)
                return Forward(spans, self._ops.quantize(hidden), hidden)
            return Forward(spans, self._network.forward(self._ops, spans, residual))

    @ram_errors()
    def sample(self, forward: Forward, spans: Sequence[Span]) -> Sampled:
        wanted = [forward.rows(span, None if span.wants_logits else len(span.sampling)) for span in spans]
        logits, outcomes = np.empty(0, np.float32), []
        with self._workers.engaged():
            if rows := list(itertools.chain(*wanted)):
                logits = self._ops.matmul(take_rows(forward.quantized, np.array(rows)), self._network.head)
            for span, part in zip(spans, np.split(logits, np.cumsum([*map(len, wanted)])), strict=False):
                hidden = forward.hidden[forward.rows(span)] if span.wants_hidden else None
                outcomes.append(Outcome(verify_span(span, part), part if span.wants_logits else None, hidden))
        return Pending(lambda: outcomes, lambda: [token_ids(outcome.choices) for outcome in outcomes])

    @ram_errors()
    def carry(self, spans: Sequence[Span], residual: Residual | None) -> Residual:
        with self._workers.engaged():
            return self._network.carry(self._ops, spans, residual)

    @ram_errors()
    def draft(self, spans: Sequence[Span], length: int, after: Sampled | None = None) -> Drafted:
        drafter, hidden, rounds = self._network.drafter, None, []
        assert drafter
        if after:
            spans = [_moved(span, ids[-1], len(ids) - 1) for span, ids in zip(spans, after.tokens(), strict=True)]
        with self._workers.engaged():
            for _ in range(length):
                x, hidden = drafter.draft(self._ops, spans, hidden)
                logits = self._ops.score(x, self._network.head, self._ranges)
                drafts = [propose(row, span.sampling[0], span.stop) for row, span in zip(logits, spans, strict=True)]
                spans = [_moved(span, token, 1) for span, token in zip(spans, token_ids(drafts), strict=True)]
                rounds.append(drafts)
        chains = list(zip(*rounds, strict=True))
        return Pending(lambda: [*map(until_failure, chains)], lambda: [*map(token_ids, chains)])

    @ram_errors()
    def encode(self, tiles: NDArray[np.uint8]) -> NDArray[np.float32]:
        assert self._network.encoder
        with self._workers.engaged():
            return self._network.encoder.encode(CpuVisionOps(self._workers), tiles)

    def encode_in_parts(self, tiles: NDArray[np.uint8]) -> Generator[None, None, NDArray[np.float32]]:
        """As `encode`, but steps may run whenever it yields."""
        assert self._network.encoder
        parts = self._network.encoder.encode_in_parts(CpuVisionOps(self._workers), tiles)
        while True:
            with ram_errors(), self._workers.engaged():
                try:
                    next(parts)
                except StopIteration as done:
                    return np.asarray(done.value)
            yield

    def expert_uses(self) -> tuple[int, int]:
        return self._ops.experts.hits, self._ops.experts.misses

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        yield
        self._ops.experts.hits = self._ops.experts.misses = 0

    def expert_map(self) -> NDArray[np.bool_]:
        layers, holds = self._network.inventory.experts, self._ops.experts.holds
        return np.array([[holds(layer, i) for i in range(layer.count)] for layer in layers], bool, ndmin=2)

    def sleep(self) -> None:
        """Frees the decoded weights and the KV pool."""
        if not self._asleep:
            self.close()
            self._asleep = True
            del self._ops, self._workers, self.pages, self.states
            with suppress(AttributeError):  # only glibc has this. It keeps freed heap from the system until it is asked
                ctypes.CDLL(None).malloc_trim(0)

    def wake(self) -> None:
        if self._asleep:
            self._load(silent)
            self._asleep = False

    def close(self) -> None:
        if not self._asleep:
            for reader in self._ops.ngrams.values():
                reader.close()
            self._workers.close()

    def _load(self, progress: Progress) -> None:
        self._workers = Workers(self._capacity.threads)
        try:
            with ram_errors():
                self._ops = DeferringOps(self._network.inventory, self._capacity, self._workers, progress)
        except BaseException:
            self._workers.close()
            raise
        self.pages, self.states = self._ops.pages, self._ops.states


def _moved(span: Span, token: int, distance: int) -> Span:
    return replace(span, tokens=[max(token, 0)], start=span.start + distance)
