"""One request on its way through the engine."""

import operator
import reprlib
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from strata.cpu.sampling import usable
from strata.engine.requests import Finish, FinishReason, Request, Timings, Update
from strata.engine.sampler import SamplerState
from strata.engine.sampling import Sampling
from strata.errors import NumericsError, RequestError, StrataError
from strata.numerics import PAGE_TOKENS
from strata.ops import NGRAM_REACH, Choice, Outcome, Proposal, SamplingParams, Span
from strata.spec.speculator import Drafting
from strata.text.stream import TextStream
from strata.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True, kw_only=True)
class Terms:
    """What an engine sets for all its jobs."""

    tokenizer: Tokenizer
    sampling: Sampling  # for a request that has none
    vocabulary: int
    context: int
    drafts: int
    reject: bool


class Job:
    """The first `cached` of `tokens` have their state in `pages` and `slot`; the last `replay` of them were drafts.

    While its next step is `begun`, the state has one more token than that.

    The scheduler seats a job there, and plans the `stops` at which it takes checkpoints. Jobs that are submitted
    together form a group, and each is given the one before it as its `sibling`. What they share is checked once.
    """

    def __init__(self, request_id: int, request: Request, terms: Terms, sibling: "Job | None" = None) -> None:
        tokenizer, context = terms.tokenizer, terms.context
        sampling = (request.sampling or terms.sampling).banning(tokenizer.suppressed_ids)
        if sibling and sibling.request.prompt is request.prompt:
            prompt = sibling._prompt
        elif isinstance(request.prompt, str):
            prompt = tokenizer.encode(request.prompt, add_bos=True)
        else:
            prompt = _checked_ids("The prompt", request.prompt, terms.vocabulary)
        _check_length(len(prompt), request.max_new, context)
        self._id_lists: dict[str, Iterable[int]] = {
            "The logit bias": sampling.logit_bias,
            "The list of allowed tokens": request.allowed,
            "The list of stop tokens": request.stop_ids,
        }
        for what, ids in self._id_lists.items():
            if not (sibling and sibling._id_lists[what] is ids):
                _checked_ids(what, ids, terms.vocabulary)

        self.id = request_id
        self.group: int = sibling.group if sibling else request_id
        self.request: Request = request
        self._prompt: list[int] = prompt
        self.drafting = Drafting()
        self.unseat()
        self._terms = terms
        self._sampler = SamplerState(request, sampling, terms.vocabulary, reject=terms.reject)
        self._answer: list[int] = []
        self._room = min(context - len(prompt), context if request.max_new is None else request.max_new)
        self._reported = 0  # rows of logits; a job that loses its pages computes them again
        self._reused: int | None = None
        self._drafts = self._rounds = 0
        self._kept = [0] * terms.drafts  # by a draft's position in its window
        self._real_draws = 0  # of its last span
        self._end_ids = request.end_ids(tokenizer.stop_ids)
        self._text = TextStream(tokenizer, request.end_strings(tokenizer.stop_strings))
        self._started: float | None = None
        self._answered: float | None = None

    @cached_property
    def tokens(self) -> list[int]:
        """The prompt and the answer so far. Siblings that wait far back in line share one list until then."""
        return list(self._prompt)

    @property
    def length(self) -> int:
        return len(self._prompt) + len(self._answer)

    @property
    def answering(self) -> bool:
        """Whether all that is left to read is the token that it has just chosen."""
        return bool(self._answer) and self.cached == len(self.tokens) - 1

    @property
    def chunk(self) -> int:
        """The most tokens to read in one step. An answer that is read again stops short of its last, to draft there."""
        end = len(self.tokens) - bool(self._answer)
        return min([end, *(stop for stop in self.stops if stop > self.cached)]) - self.cached

    @property
    def window(self) -> int:
        """The most drafts after its last token. The answer has room for them, and for the token that follows them."""
        if not (self._answer and self._sampler.takes_drafts(self._answer)):
            return 0
        return min(self._terms.drafts, self._room - len(self._answer) - 1)

    @property
    def can_go_onward(self) -> bool:
        """Whether the token that it chooses next could be read at once, given a page for it."""
        if not self.answering or self.request.logits or len(self.request.allowed):
            return False
        return len(self._answer) + 1 < self._room

    @property
    def pages_needed(self) -> int:
        return -(-(len(self.tokens) + self.window) // PAGE_TOKENS)

    @property
    def reusable(self) -> int:
        """How many tokens need not be read, if their state can be had."""
        return min(len(self.tokens) - 1, self._reported) if self.request.logits else len(self.tokens) - 1

    def heads_for(self, stop: int) -> bool:
        """Whether it is running, and has a checkpoint to come at this place."""
        return self.cached < stop and stop in self.stops

    def checkpoint_places(self, seen: int) -> list[int]:
        """Where later prompts may part from this one, given that it parts from an earlier one after `seen` tokens.

        A chat goes on from the end of its last turn. Any other prompt may come again, and needs its last token read.
        """
        last, ends = len(self.tokens) - 1, self._terms.tokenizer.stop_ids
        turn = next(
            (place for place in range(last, max(last - PAGE_TOKENS, 0), -1) if self.tokens[place - 1] in ends), last
        )
        return [seen, turn] if self.cached + PAGE_TOKENS < seen < turn - PAGE_TOKENS else [turn]

    def start_clock(self) -> None:
        self._started = self._started or time.perf_counter()

    def seat(self, slot: int, pages: Sequence[int], cached: int, replay: int) -> None:
        self.slot, self.pages, self.replay = slot, np.array(pages, np.int32), replay
        self.cached = self.checkpointed = cached
        self.stops: list[int] = []
        self.begun = self.drafting.foregone = False
        if cached and self._reused is None:
            self._reused = cached

    def unseat(self) -> None:
        self.seat(0, [], 0, 0)

    def draft_span(self) -> Span:
        draw, before = self._sampler.for_head(self._answer), self.tokens[-1 - NGRAM_REACH : -1]
        return Span(self.tokens[-1:], self.cached, self.pages, draw, slot=self.slot, before=before, replay=self.replay)

    def span(self, count: int, drafts: Sequence[Proposal] = (), *, onward: bool = False) -> Span:
        """The next `count` tokens. If they are the last, with drafts and draws."""
        stop, self._reused = self.cached + count, self._reused or 0
        draws: list[SamplingParams] = []
        if stop == len(self.tokens) and self._room:
            draws, self._real_draws = self._sampler.draws(self._answer, drafts)
        judged = draws[:-1]
        return Span(
            self.tokens[self.cached : stop] + [draft.token for draft in drafts[: len(judged)]],
            self.cached,
            self.pages,
            draws[-1] if draws else None,
            self.request.logits and stop > self._reported,
            self.slot,
            self.tokens[max(self.cached - NGRAM_REACH, 0) : self.cached],
            self.tokens[stop : stop + count],
            judged,
            self.replay,
            onward=onward,
            begun=self.begun or self.drafting.foregone,
        )

    def advance(self, span: Span, outcome: Outcome) -> Iterator[Update]:
        """Take in the outcome of `span`, a token at a time as plain decoding would, up to the first that ends it."""
        if span.judged:
            self._drafts += len(span.judged)
            self._rounds += 1
        self.begun, self.drafting.foregone = outcome.begun, False
        for kept, choice in enumerate(outcome.choices[: self._real_draws] or [None]):
            self.cached, self.replay, logits = span.stop - len(span.judged) + kept, kept, outcome.logits
            if logits is not None:
                logits, self._reported = logits[self._reported - span.start : self.cached - span.start], self.cached
            if (span.draw and not choice) or (logits is not None and not usable(logits)):
                where = f"The logits are not finite by position {self.cached - 1}."
                yield self.end("error", NumericsError(f"{where} Fetch the model again: it may be damaged."))
                return
            if choice and kept < len(span.judged) and choice.token == span.judged[kept].draft:
                self._kept[kept] += 1
            if update := self._take(choice, logits):
                yield update
                if update.finish:
                    return

    def end(self, reason: FinishReason, error: StrataError | None = None) -> Update:
        """The last update of a job that is cut short."""
        return Update(request_id=self.id, text=self._text.flush(), finish=self._finish(reason, error))

    def _take(self, choice: Choice | None, logits: NDArray[np.float32] | None) -> Update | None:
        """There is no update where the caller has nothing to learn."""
        text, reason = "", None if self.cached < len(self.tokens) else self._accept(choice)
        if choice and choice.token not in self._end_ids and choice.token < self._terms.tokenizer.size:
            text = self._text.push(choice.token)  # a head may have more rows than there are tokens
        if reason:
            text += self._text.flush()
        if self._text.stopped:
            reason = "stop"
        if not (choice or reason or logits is not None):
            return None
        return Update(
            request_id=self.id, choice=choice, text=text, logits=logits, finish=reason and self._finish(reason)
        )

    def _accept(self, choice: Choice | None) -> FinishReason | None:
        self._answered = self._answered or time.perf_counter()
        if choice:
            if self.request.constraint:
                self.request.constraint.accept(choice.token)
            self.tokens.append(choice.token)
            self._answer.append(choice.token)
            if choice.token in self._end_ids:
                return "stop"
        return "length" if len(self._answer) == self._room else None

    def _finish(self, reason: FinishReason, error: StrataError | None = None) -> Finish:
        now, reused = time.perf_counter(), self._reused or 0
        answered = self._answered or now
        timings = Timings(
            prompt_n=max((len(self._prompt) if self._answered else self.cached) - reused, 0),
            prompt_ms=1000 * (answered - (self._started or now)),
            predicted_n=len(self._answer),
            predicted_ms=1000 * (now - answered),
            cache_n=reused,
            draft_n=self._drafts,
            draft_n_accepted=sum(self._kept),
            draft_rounds=self._rounds,
            accepted_by_position=tuple(self._kept),
        )
        return Finish(reason=reason, seed=self._sampler.seed, timings=timings, error=error)


def _check_length(length: int, max_new: int | None, context: int) -> None:
    if not length:
        raise RequestError("The prompt is empty. Give at least one token.")
    if length + (max_new != 0) > context:
        answer = "" if length > context else " with its answer"
        raise RequestError(
            f"The prompt of {length} tokens{answer} exceeds the context window of {context}. "
            "Shorten it, or raise --max-context as far as the model allows."
        )


def _checked_ids(what: str, given: Iterable[int], vocabulary: int) -> list[int]:
    with suppress(TypeError):
        ids = [*map(operator.index, given)]
        if not ids or 0 <= min(ids) <= max(ids) < vocabulary:
            return ids
    index, token = next(
        (index, token)
        for index, token in enumerate(given)
        if not (isinstance(token, Integral) and 0 <= int(token) < vocabulary)
    )
    advice = (
        "Turn messages into ids with `engine.template.encode`" if isinstance(token, dict) else "Use this model's ids"
    )
    raise RequestError(
        f"{what} has the token id {' '.join(reprlib.repr(token).split())} (at index {index}), outside the vocabulary. "
        f"{advice}, 0 to {vocabulary - 1}."
    )
