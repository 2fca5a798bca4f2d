"""The log-probability of a prompt's own token, from the row of logits before it. Each takes milliseconds."""

import numpy as np
from numpy.typing import NDArray

from strata.cpu.arithmetic import best
from strata.cpu.sampling import log_softmax
from strata.cpu.workers import available_cores
from strata.ops import Choice

Logits = NDArray[np.float32]

_MOST_THREADS = 8


def scoring_threads(threads: int | None) -> int:
    return min(threads or available_cores(), _MOST_THREADS)


def score(row: Logits, token: int, alternatives: int) -> Choice:
    logprobs = log_softmax(row)
    others = _likeliest(row, min(alternatives, len(row)))
    return Choice(token, float(logprobs[token]), tuple((other, float(logprobs[other])) for other in others))


def _likeliest(row: Logits, count: int) -> list[int]:
    """The result of `best`, which would be slow on a whole vocabulary."""
    if not count:
        return []
    least = row.max() if count == 1 else np.partition(row, -count)[-count]
    candidates = np.flatnonzero(row >= least)
    return [int(token) for token in candidates[best(row[candidates], count)]]
