"""One request on its way through the engine."""

import secrets
import time
from collections.abc import Sequence
from numbers import Integral

import numpy as np

from strata.cpu.sampling import usable
from strata.engine.requests import Finish, FinishReason, Request, Timings, Update
from strata.engine.sampling import BAN, Sampling
from strata.errors import NumericsError, RequestError, StrataError
from strata.ops import NGRAM_REACH, Choice, Outcome, Span
from strata.text.stream import TextStream
from strata.text.tokenizer import Tokenizer


class Job:
    """The first `cached` of `tokens` have their state in `pages` and `slot`. The scheduler owns those three."""

    def __init__(
        self, request_id: int, request: Request, sampling: Sampling, tokenizer: Tokenizer, vocabulary: int, context: int
    ) -> None:
        prompt = tokenizer.encode(request.prompt, add_bos=True) if isinstance(request.prompt, str) else request.prompt
        _check_length(len(prompt), request.max_new, context)
        _check_ids("The prompt", prompt, vocabulary)
        _check_ids("The logit bias", list(sampling.logit_bias), vocabulary)
        if sum(bias == BAN for bias in sampling.logit_bias.values()) == vocabulary:
            raise RequestError("The logit bias bans every token. Leave at least one.")

        self.id = request_id
        self.request = request
        self.tokens = [int(token) for token in prompt]
        self.cached = 0
        self.pages = np.empty(0, np.int32)
        self.slot = 0
        self._answer: list[int] = []
        self._room = min(context - len(prompt), context if request.max_new is None else request.max_new)
        self._reported = 0  # rows of logits; a job that loses its pages computes them again
        self._sampling = sampling
        self._seed = secrets.randbits(32) if sampling.seed is None else int(sampling.seed)
        self._vocabulary = vocabulary
        self._end_ids = frozenset() if request.ignore_eos else tokenizer.stop_ids
        self._spelled = tokenizer.size  # a head may have more rows than there are tokens
        self._text = TextStream(tokenizer, request.stop)
        self._started: float | None = None
        self._answered: float | None = None

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.cached

    def span(self, count: int) -> Span:
        """The next `count` tokens, with a draw if they are the last."""
        self._started = self._started or time.perf_counter()
        draw = None
        if count == self.unread and self._room:
            draw = self._sampling.draw(self._seed, self._answer, self._vocabulary, self.request.logprobs)
        stop = self.cached + count
        return Span(
            self.tokens[self.cached : stop],
            self.cached,
            self.pages,
            draw,
            self.request.logits and stop > self._reported,
            self.slot,
            self.tokens[max(self.cached - NGRAM_REACH, 0) : self.cached],
            self.tokens[stop : stop + count],
        )

    def advance(self, span: Span, outcome: Outcome) -> Update | None:
        """Take in the outcome of `span`. There is no update where the caller has nothing to learn."""
        self.cached = span.stop
        logits, choice = outcome.logits, outcome.choice
        if logits is not None:
            logits, self._reported = logits[self._reported - span.start :], span.stop
        if (span.draw and not choice) or (logits is not None and not usable(logits)):
            problem = (
                f"The logits are not finite by position {span.stop - 1}. Fetch the model again: it may be damaged."
            )
            return self.end("error", NumericsError(problem))

        text, reason = "", None if self.unread else self._accept(choice)
        if choice and choice.token not in self._end_ids and choice.token < self._spelled:
            text = self._text.push(choice.token)
        if reason:
            text += self._text.flush()
        if self._text.stopped:
            reason = "stop"
        if not (choice or reason or logits is not None):
            return None
        return Update(
            request_id=self.id, choice=choice, text=text, logits=logits, finish=reason and self._finish(reason)
        )

    def end(self, reason: FinishReason, error: StrataError | None = None) -> Update:
        """The last update of a job that is cut short."""
        return Update(request_id=self.id, text=self._text.flush(), finish=self._finish(reason, error))

    def _accept(self, choice: Choice | None) -> FinishReason | None:
        self._answered = self._answered or time.perf_counter()
        if choice:
            self.tokens.append(choice.token)
            self._answer.append(choice.token)
            if choice.token in self._end_ids:
                return "stop"
        return "length" if len(self._answer) == self._room else None

    def _finish(self, reason: FinishReason, error: StrataError | None = None) -> Finish:
        now = time.perf_counter()
        answered = self._answered or now
        timings = Timings(
            prompt_n=len(self.tokens) - len(self._answer) if self._answered else self.cached,
            prompt_ms=1000 * (answered - (self._started or now)),
            predicted_n=len(self._answer),
            predicted_ms=1000 * (now - answered),
        )
        return Finish(reason=reason, seed=self._seed, timings=timings, error=error)


def _check_length(length: int, max_new: int | None, context: int) -> None:
    if not length:
        raise RequestError("The prompt is empty. Give at least one token.")
    if length + (max_new != 0) > context:
        answer = "" if length > context else " with its answer"
        raise RequestError(
            f"The prompt of {length} tokens{answer} exceeds the context window of {context}. "
            "Shorten it, or raise --max-context as far as the model allows."
        )


def _check_ids(what: str, ids: Sequence[int], vocabulary: int) -> None:
    for index, token in enumerate(ids):
        if not (isinstance(token, Integral) and 0 <= int(token) < vocabulary):
            raise RequestError(
                f"{what} has the token id {token!r} (at index {index}), outside the vocabulary. "
                f"Use this model's ids, 0 to {vocabulary - 1}."
            )
