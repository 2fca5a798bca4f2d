"""Steps on numpy."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from strata.cpu.activations import take_rows
from strata.cpu.arithmetic import Array, require_ieee
from strata.cpu.ops import CpuOps
from strata.cpu.speculation import chains, propose, verify
from strata.cpu.workers import Workers
from strata.errors import ram_errors
from strata.formats.progress import Progress, silent
from strata.ops import Capacity, Choice, Network, Outcome, Proposal, Residual, Span


class CpuBackend:
    def __init__(self, network: Network, capacity: Capacity, progress: Progress = silent) -> None:
        require_ieee()
        self._network = network
        self._workers = Workers(capacity.threads)
        try:
            with ram_errors():
                self._ops = CpuOps(network.inventory, capacity, self._workers, progress)
        except BaseException:
            self._workers.close()
            raise
        self._ranges = capacity.draft_ranges or [range(network.head.outputs)]
        self.pages, self.states = self._ops.pages, self._ops.states

    @ram_errors()
    def run(self, spans: Sequence[Span], residual: Residual | None = None) -> list[Outcome]:
        with self._workers.engaged():
            hidden = self._network.forward(self._ops, spans, residual)
            ends = np.cumsum([len(span.tokens) for span in spans])
            counts = [len(span.tokens) if span.wants_logits else len(span.draws) for span in spans]
            rows = np.concatenate([np.arange(end - count, end) for end, count in zip(ends, counts, strict=True)])
            if not len(rows):
                return [Outcome((), None)] * len(spans)
            logits = np.split(
                self._ops.matmul(take_rows(hidden, rows), self._network.head), np.cumsum(counts[:-1], dtype=int)
            )
            return [
                Outcome(list(_choices(span, own)), own if span.wants_logits else None)
                for span, own in zip(spans, logits, strict=True)
            ]

    @ram_errors()
    def carry(self, spans: Sequence[Span], residual: Residual | None) -> Residual:
        with self._workers.engaged():
            return self._network.carry(self._ops, spans, residual)

    def reserve(self) -> None:
        """numpy takes its workspace as it goes."""

    @ram_errors()
    def draft(self, spans: Sequence[Span], length: int) -> list[list[Proposal]]:
        drafter, hidden, rounds = self._network.drafter, None, []
        assert drafter
        with self._workers.engaged():
            for _ in range(length):
                x, hidden = drafter.draft(self._ops, spans, hidden)
                logits = self._ops.score(x, self._network.head, self._ranges)
                drafts = [propose(row, *span.draws[0]) for row, span in zip(logits, spans, strict=True)]
                spans = [
                    replace(span, tokens=[draft.token if draft else 0], start=span.stop)
                    for span, draft in zip(spans, drafts, strict=True)
                ]
                rounds.append(drafts)
        return chains(rounds)

    def expert_uses(self) -> tuple[int, int]:
        return self._ops.experts.hits, self._ops.experts.misses

    def expert_map(self) -> NDArray[np.bool_]:
        layers = self._network.inventory.experts
        return np.array([[self._ops.experts.holds(own, i) for i in range(own.count)] for own in layers], bool, ndmin=2)

    def close(self) -> None:
        for reader in self._ops.ngrams.values():
            reader.close()
        self._workers.close()


def _choices(span: Span, logits: Array) -> Iterator[Choice | None]:
    for draw, position in span.draws:
        yield (choice := verify(logits[position - span.stop - 1], draw, position))
        if not choice or choice.token != draw.draft:
            return
