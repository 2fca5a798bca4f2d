"""The log-probabilities of a prompt's own tokens. Each takes milliseconds, so a thread pool computes them."""

import asyncio
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from strata.cpu.arithmetic import best
from strata.cpu.sampling import log_softmax
from strata.cpu.workers import available_cores
from strata.ops import LOGIT_ROWS, Choice

Logits = NDArray[np.float32]

_MOST_THREADS = 8


class PromptLogprobs:
    """`choices` has an entry for each of the prompt's tokens but the first, once `gather` has returned.

    `pending` is true while the engine has yet to deliver some of the prompt's logits.
    """

    def __init__(self, prompt: Sequence[int], alternatives: int) -> None:
        self.choices: list[Choice | None] = []
        self.futures: list[Future[Choice | None]] = []
        self.cancelled = False
        self.pending = False
        self.prompt = prompt
        self._alternatives = alternatives

    async def gather(self) -> None:
        for future in self.futures[len(self.choices) :]:
            self.choices.append(future.result() if future.done() else await asyncio.wrap_future(future))

    def compute(self, row: Logits, token: int) -> Choice | None:
        if self.cancelled:
            return None
        logprobs = log_softmax(row)
        others = _likeliest(row, min(self._alternatives, len(row)))
        return Choice(token, float(logprobs[token]), tuple((other, float(logprobs[other])) for other in others))


class Scorer:
    """Threads that score one step's rows while the engine goes on. They start on first use."""

    def __init__(self, threads: int | None) -> None:
        self._pool = ThreadPoolExecutor(min(threads or available_cores(), _MOST_THREADS), "scorer")
        self._room = threading.Semaphore(LOGIT_ROWS)

    def add(self, scores: PromptLogprobs, logits: Logits) -> None:
        """Take an answer's next rows. A row can be a megabyte, so this waits while a whole step's are unscored."""
        start = len(scores.futures) + 1
        for row, token in zip(logits, scores.prompt[start : start + len(logits)], strict=False):
            self._room.acquire()
            scores.futures.append(future := self._pool.submit(scores.compute, row, token))
            future.add_done_callback(lambda _: self._room.release())


def _likeliest(row: Logits, count: int) -> list[int]:
    """The result of `best`, which would be slow on a whole vocabulary."""
    if not count:
        return []
    least = row.max() if count == 1 else np.partition(row, -count)[-count]
    candidates = np.flatnonzero(row >= least)
    return [int(token) for token in candidates[best(row[candidates], count)]]
