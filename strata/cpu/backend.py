"""Steps on numpy."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from strata.cpu.arithmetic import require_ieee
from strata.cpu.operands import take_rows
from strata.cpu.ops import CpuOps
from strata.cpu.sampling import sample
from strata.cpu.workers import Workers
from strata.formats.progress import Progress, silent
from strata.ops import Capacity, Network, Outcome, Span


class CpuBackend:
    def __init__(self, network: Network, capacity: Capacity, progress: Progress = silent) -> None:
        require_ieee()
        self._network = network
        self._workers = Workers(capacity.threads)
        self._ops = CpuOps(network.inventory, capacity, self._workers, progress)

    def run(self, spans: Sequence[Span]) -> list[Outcome]:
        with self._workers.engaged():
            hidden = self._network.forward(self._ops, spans)
            ends = np.cumsum([len(span.tokens) for span in spans])
            counts = [len(span.tokens) if span.wants_logits else int(span.draw is not None) for span in spans]
            rows = np.concatenate([np.arange(end - count, end) for end, count in zip(ends, counts, strict=True)])
            if not len(rows):
                return [Outcome(None, None)] * len(spans)
            logits = np.split(
                self._ops.matmul(take_rows(hidden, rows), self._network.head), np.cumsum(counts[:-1], dtype=int)
            )
            return [
                Outcome(
                    sample(own[-1], span.draw, span.stop) if span.draw else None, own if span.wants_logits else None
                )
                for span, own in zip(spans, logits, strict=True)
            ]

    def expert_uses(self) -> tuple[int, int]:
        return self._ops.experts.hits, self._ops.experts.misses

    def expert_map(self) -> NDArray[np.bool_]:
        layers = self._network.inventory.experts
        return np.array([[self._ops.experts.holds(own, i) for i in range(own.count)] for own in layers], bool, ndmin=2)

    def close(self) -> None:
        for reader in self._ops.ngrams.values():
            reader.close()
        self._workers.close()
