"""The log-probabilities of a prompt's own tokens. Each takes milliseconds, so a thread pool computes them."""

import asyncio
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from strata.engine.scoring import Logits, score, scoring_threads
from strata.ops import LOGIT_ROWS, Choice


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
        return None if self.cancelled else score(row, token, self._alternatives)

    def add_scored(self, choices: Sequence[Choice]) -> None:
        """Take the next entries from a replica, which scores its own rows."""
        for choice in choices:
            future: Future[Choice | None] = Future()
            future.set_result(choice)
            self.futures.append(future)


class Scorer:
    """Threads that score one step's rows while the engine goes on. They start on first use."""

    def __init__(self, threads: int | None) -> None:
        self._pool = ThreadPoolExecutor(scoring_threads(threads), "scorer")
        self._room = threading.Semaphore(LOGIT_ROWS)

    def add(self, scores: PromptLogprobs, logits: Logits) -> None:
        """Take an answer's next rows. A row can be a megabyte, so this waits while a whole step's are unscored."""
        start = len(scores.futures) + 1
        for row, token in zip(logits, scores.prompt[start : start + len(logits)], strict=False):
            self._room.acquire()
            scores.futures.append(future := self._pool.submit(scores.compute, row, token))
            future.add_done_callback(lambda _: self._room.release())
