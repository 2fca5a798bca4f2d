"""A sequence: one request on its way through the engine."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from strata.cache.images import EncodedImages, Encoding, Rows
from strata.cpu.sampling import usable
from strata.engine.pooler import Pooler
from strata.engine.prompt import Prompt, checked_ids
from strata.engine.requests import Finish, FinishReason, PromptProgress, Request, Timings, Update
from strata.engine.sampler import SamplerState
from strata.engine.sampling import Sampling
from strata.errors import NumericsError, RequestError, StrataError
from strata.numerics import PAGE_TOKENS
from strata.ops import NGRAM_REACH, Choice, Outcome, Proposal, SamplingParams, Span
from strata.spec.speculator import DraftState
from strata.text.stream import TextStream
from strata.text.tokenizer import Tokenizer
from strata.vision.image import Image
from strata.vision.processor import ImageProcessor


@dataclass(frozen=True, slots=True, kw_only=True)
class SequenceConfig:
    """What an engine sets for all its sequences."""

    tokenizer: Tokenizer
    image_processor: ImageProcessor | None
    encoded_images: EncodedImages
    sampling: Sampling  # for a request that has none
    vocabulary: int
    context: int
    drafts: int
    reject: bool


class Sequence:
    """A request in the engine: its prompt and its answer so far, which together are its `tokens`.

    scheduled       how many tokens' forward pass has been launched, so that their state is in `pages` and `slot`
    confirmed       how many of those the engine has taken a result for. Drafts count for both only once accepted
    launched        in a pipeline, its spans that are in flight: a prompt's next chunk does not wait for the last
    replay          how many of the last confirmed tokens were drafts (see `Span`)
    checkpoints_at  the lengths at which the prefix cache is to take a checkpoint

    Sequences that are submitted together form a group. Each gets the one before it as its `sibling`, so that what they
    share is checked once.
    """

    def __init__(self, request_id: int, request: Request, config: SequenceConfig, sibling: Self | None = None) -> None:
        tokenizer, context = config.tokenizer, config.context
        sampling = (request.sampling or config.sampling).banning(tokenizer.suppressed_ids)
        if sibling and sibling.request.prompt is request.prompt and sibling.request.images is request.images:
            prompt = sibling._prompt
        else:
            prompt = Prompt.read(request, tokenizer, config.vocabulary, config.image_processor)
        max_new = 0 if request.pooling else request.max_new
        _check_length(len(prompt), max_new, context)
        self._id_lists: dict[str, Iterable[int]] = {
            "The logit bias": sampling.logit_bias,
            "The list of allowed tokens": request.allowed,
            "The list of stop tokens": request.stop_ids,
        }
        for what, ids in self._id_lists.items():
            if not (sibling and sibling._id_lists[what] is ids):
                checked_ids(what, ids, config.vocabulary)

        self.id = request_id
        self.group: int = sibling.group if sibling else request_id
        self.request: Request = request
        self._prompt: Prompt = prompt
        self.draft_state = DraftState()
        self.release()
        self._config = config
        self._sampler = SamplerState(request, sampling, config.vocabulary, reject=config.reject)
        self._answer: list[int] = []
        self._max_new = min(context - len(prompt), context if max_new is None else max_new)
        self._pooler = Pooler(request.pooling, len(prompt)) if request.pooling else None
        self._reported = 0  # rows of logits; a preempted sequence computes them again
        self._reused: int | None = None
        self._drafts = self._rounds = 0
        self._accepted = [0] * config.drafts  # by a draft's position in its window
        self._real_samples = 0  # of its last span (see `SamplerState.for_rows`)
        self._end_ids = request.end_ids(tokenizer.stop_ids)
        self._end_strings = request.end_strings(tokenizer.stop_strings)
        self._text = TextStream(tokenizer, self._end_strings)
        self._started: float | None = None
        self._answered: float | None = None
        self._resume(checked_ids("answered", request.answered, config.vocabulary))

    @cached_property
    def tokens(self) -> list[int]:
        """The prompt and the answer so far. It is copied late, so that waiting siblings share one prompt."""
        return list(self._prompt.tokens)

    @property
    def cache_keys(self) -> list[int]:
        """`tokens` as the prefix cache knows them. Two images of one size have the same ids, but not the same keys."""
        return self._prompt.cache_keys + self._answer if self._prompt.images else self.tokens

    @property
    def answer(self) -> tuple[int, ...]:
        return tuple(self._answer)

    @property
    def seed(self) -> int:
        return self._sampler.seed

    @property
    def length(self) -> int:
        return len(self._prompt) + len(self._answer)

    @property
    def max_length(self) -> int:
        return len(self._prompt) + self._max_new

    @property
    def decoding(self) -> bool:
        """Whether all that is left to compute is the token that it has just sampled."""
        return bool(self._answer) and self.confirmed == len(self.tokens) - 1

    @property
    def max_chunk(self) -> int:
        """The most tokens to prefill in one step. A recomputed answer stops before its last token, to draft there."""
        end = len(self.tokens) - 1 if self._answer else len(self.tokens)
        return min([end, *(stop for stop in self.checkpoints_at if stop > self.scheduled)]) - self.scheduled

    @property
    def window(self) -> int:
        """The most drafts after its last token. The answer has room for them, and for the token that follows them."""
        if not (self._answer and self._sampler.takes_drafts(self._answer)):
            return 0
        return min(self._config.drafts, self._max_new - len(self._answer) - 1)

    @property
    def in_flight(self) -> bool:
        return self.scheduled > self.confirmed

    @property
    def has_next_step(self) -> bool:
        """Whether it is decoding, and has room for another token after the one that this step samples."""
        return self.decoding and len(self._answer) + 1 < self._max_new

    @property
    def pages_needed(self) -> int:
        return -(-(len(self.tokens) + self.window) // PAGE_TOKENS)

    @property
    def reusable(self) -> int:
        """The most tokens that it may take from the prefix cache, which holds neither logits nor hidden rows."""
        most = len(self.tokens) - 1
        if self.request.logits:
            most = min(most, self._reported)
        if self._pooler and self._pooler.missing:
            most = min(most, self._pooler.missing.start)
        return most

    def will_checkpoint_at(self, stop: int) -> bool:
        """Whether it is running, and has a checkpoint to come at this length."""
        return self.confirmed < stop and stop in self.checkpoints_at

    def checkpoint_positions(self, seen: int) -> list[int]:
        """Where later prompts may part from this one, given that it parts from an earlier one after `seen` tokens.

        A chat goes on from the end of its last turn. Any other prompt may come again, and must compute its last token.
        A text to pool is seldom sent again, so it is not worth a copy of the state.
        """
        if self._pooler:
            return []
        last, tokenizer = len(self.tokens) - 1, self._config.tokenizer
        recent = range(last, max(last - PAGE_TOKENS, 0), -1)
        turn = next((position for position in recent if tokenizer.ends_turn(self.tokens, position)), last)
        return [seen, turn] if self.confirmed + PAGE_TOKENS < seen < turn - PAGE_TOKENS else [turn]

    def start_clock(self) -> None:
        self._started = self._started or time.perf_counter()

    def allocate(self, slot: int, pages: list[int], reused: int, replay: int) -> None:
        """Start to run, with the state of the first `reused` tokens already in the slot and the pages."""
        self.slot, self.pages, self.replay = slot, np.array(pages, np.int32), replay
        self.scheduled = self.confirmed = self.checkpointed = reused
        self.checkpoints_at: list[int] = []
        self.launched: list[Span] = []
        if reused and self._reused is None:
            self._reused = reused

    def release(self) -> None:
        self.allocate(0, [], 0, 0)
        self._encodings: dict[Image, Encoding] = {}  # of the images that a chunk has reached, and none has passed

    def draft_span(self) -> Span:
        """Its last token, from which the head starts a chain."""
        return self._span(self.tokens[-1:], self.confirmed, sampling=[self._sampler.for_head(self._answer)])

    def window_span(self, drafts: int) -> Span:
        """Its last token, and placeholders for the drafts that a chain is still sampling."""
        return self._span(self.tokens[-1:] + [0] * drafts, self.confirmed, drafts=drafts)

    def encode_images(self, count: int) -> bool:
        """Work on the images among the next `count` tokens. Returns whether those tokens can now be scheduled."""
        salt = self.request.cache_salt if self.request.cache_prompt else None
        return all(
            self._config.encoded_images.advance(self._encodings.setdefault(image, Encoding(image, salt)))
            for image, _, _ in self._prompt.images_within(self.scheduled, self.scheduled + count)
        )

    def schedule(self, count: int, drafts: list[Proposal]) -> Span:
        """The next `count` tokens. If they are its last, the drafts follow them, and the span samples."""
        start = self.confirmed if self.decoding else self.scheduled  # a decoding token may have been launched early
        stop = start + count
        self.scheduled, self._reused = stop, self._reused or 0
        sampling: list[SamplingParams] = []
        if stop == len(self.tokens) and self._max_new:
            sampling, self._real_samples = self._sampler.for_rows(self._answer, drafts)
        guessed = [params.draft for params in sampling[:-1]]
        tokens, after = self.tokens[start:stop] + guessed, self.tokens[stop : stop + count]
        logits = self.request.logits and stop > self._reported
        hidden = self._pooler is not None and self._pooler.wants(stop)
        embeddings = self._embeddings(start, stop) if self._prompt.images else None
        return self._span(
            tokens,
            start,
            sampling=sampling,
            drafts=len(guessed),
            after=after,
            embeddings=embeddings,
            wants_logits=logits,
            wants_hidden=hidden,
        )

    def schedule_next(self) -> Span:
        """A placeholder for the token that is still being sampled."""
        self.scheduled += 1
        return self._span([0], self.length)

    def goes_on_after(self, taken: list[int], drafts: int) -> bool:
        """Whether it is sure to confirm all these sampled tokens, and then to have room for so many drafts."""
        return (
            len(taken) <= self._real_samples
            and len(self._answer) + len(taken) + drafts < self._max_new
            and taken[-1] >= 0
            and self._end_ids.isdisjoint(taken)
            and not self._end_strings
        )

    def schedule_next_window(self, taken: list[int], drafts: int) -> Span:
        """What `window_span` will be once these sampled tokens have been confirmed."""
        *accepted, last = taken
        start = self.confirmed + len(taken)
        self.scheduled = start + 1
        return Span(
            [last] + [0] * drafts,
            start,
            self.pages,
            slot=self.slot,
            drafts=drafts,
            replay=len(accepted),
            before=(self.tokens[-NGRAM_REACH:] + accepted)[-NGRAM_REACH:],
            rope_deltas=self._prompt.rope_deltas,
        )

    def confirm(self, span: Span, outcome: Outcome) -> Iterator[Update]:
        """Take in the outcome of `span`, a token at a time as plain decoding would, up to the first that ends it."""
        if span.drafts:
            self._drafts += span.drafts
            self._rounds += 1
        for index, choice in enumerate(outcome.choices[: self._real_samples] or [None]):
            self.confirmed, self.replay = span.stop - span.drafts + index, index
            self.scheduled = max(self.scheduled, self.confirmed)
            if (logits := outcome.logits) is not None:
                logits = logits[self._reported - span.start : self.confirmed - span.start]
                self._reported = self.confirmed
            if (span.sampling and not choice) or (logits is not None and not usable(logits)):
                yield self._end_as_not_finite("logits")
                return
            if self._pooler and outcome.hidden is not None and not self._pooler.add(span.start, outcome.hidden):
                yield self._end_as_not_finite("hidden rows")
                return
            if choice and choice.token == span.sampling[index].draft:
                self._accepted[index] += 1
            if update := self._update(choice, logits):
                yield update
                if update.finish:
                    return

    def follow(self, token: int) -> None:
        """Take in a token that a replica has chosen for it."""
        self._answered = self._answered or time.perf_counter()
        self._show(token)
        self._add(token)

    def end(self, reason: FinishReason, error: StrataError | None = None) -> Update:
        """The last update of a sequence that is cut short."""
        return Update(request_id=self.id, text=self._text.flush(), finish=self._finish(reason, error))

    def _end_as_not_finite(self, what: str) -> Update:
        where = f"The {what} are not finite by position {self.confirmed - 1}."
        return self.end("error", NumericsError(f"{where} Fetch the model again: it may be damaged."))

    def _span(self, tokens: list[int], start: int, **others: Any) -> Span:
        before = self.tokens[max(start - NGRAM_REACH, 0) : start]
        replay = self.replay if start == self.confirmed else 0  # a later span follows the step that replays them
        deltas = self._prompt.rope_deltas
        return Span(
            tokens, start, self.pages, slot=self.slot, replay=replay, before=before, rope_deltas=deltas, **others
        )

    def _embeddings(self, start: int, stop: int) -> dict[int, Rows]:
        """The encoder's rows among these tokens, which `encode_images` has made."""
        embeddings: dict[int, Rows] = {}
        last_rows: dict[Image, int] = {}  # a prompt may have one image several times
        for image, wanted, indices in self._prompt.images_within(start, stop):
            rows = self._encodings[image].rows
            assert rows is not None
            embeddings.update(zip(indices, rows[wanted], strict=True))
            last_rows[image] = wanted.stop
        for image, last_row in last_rows.items():
            if last_row == len(image.slots):
                del self._encodings[image]
        return embeddings

    def _resume(self, answered: list[int]) -> None:
        """Take in tokens as if it had just chosen them. It then recomputes them, as after a preemption."""
        for token in answered:
            self._show(token)
            if self._pooler or not self._max_new or self._add(token) or self._text.stopped:
                raise RequestError(
                    f"answered has {len(answered)} tokens, but the answer is complete after {len(self._answer)}. "
                    "Give only the tokens of an answer that was cut short."
                )

    def _update(self, choice: Choice | None, logits: NDArray[np.float32] | None) -> Update | None:
        """None if there is nothing to tell the caller, as in the middle of a prompt."""
        text, reason = "", None
        progress = self._progress() if self.request.progress and not self._answer else None
        if self.confirmed >= len(self.tokens):
            reason = self._append(choice)
        if choice:
            text = self._show(choice.token)
        if reason:
            text += self._text.flush()
        if self._text.stopped:
            reason = "stop"
        if not (choice or reason or progress or logits is not None):
            return None
        finish = self._finish(reason) if reason else None
        pooled = self._pooler.result() if self._pooler and finish else None
        return Update(
            request_id=self.id, choice=choice, text=text, logits=logits, pooled=pooled, progress=progress, finish=finish
        )

    def _progress(self) -> PromptProgress:
        now = time.perf_counter()
        time_ms = round(1000 * (now - (self._started or now)))
        return PromptProgress(
            total=len(self._prompt), cache=self._reused or 0, processed=self.confirmed, time_ms=time_ms
        )

    def _append(self, choice: Choice | None) -> FinishReason | None:
        self._answered = self._answered or time.perf_counter()
        if self._pooler:
            return "stop"
        return self._add(choice.token) if choice else "length"

    def _add(self, token: int) -> FinishReason | None:
        if self.request.constraint:
            self.request.constraint.accept(token)
        self.tokens.append(token)
        self._answer.append(token)
        if token in self._end_ids:
            return "stop"
        return "length" if len(self._answer) == self._max_new else None

    def _show(self, token: int) -> str:
        """The text that a token of the answer releases. A head may have more rows than there are tokens."""
        return self._text.push(token) if token not in self._end_ids and token < self._config.tokenizer.size else ""

    def _finish(self, reason: FinishReason, error: StrataError | None = None) -> Finish:
        return Finish(reason=reason, seed=self.seed, timings=self.timings(), error=error)

    def timings(self) -> Timings:
        now, reused = time.perf_counter(), min(self._reused or 0, len(self._prompt))
        answered = self._answered or now
        return Timings(
            prompt_n=max((len(self._prompt) if self._answered or self._answer else self.confirmed) - reused, 0),
            prompt_ms=1000 * (answered - (self._started or now)),
            predicted_n=len(self._answer),
            predicted_ms=1000 * (now - answered),
            cache_n=reused,
            draft_n=self._drafts,
            draft_n_accepted=sum(self._accepted),
            draft_rounds=self._rounds,
            accepted_by_position=tuple(self._accepted),
        )


def _check_length(length: int, max_new: int | None, context: int) -> None:
    if not length:
        raise RequestError("The prompt is empty. Give at least one token.")
    if length > context or (length == context and max_new != 0):
        answer = "" if length > context else " with its answer"
        raise RequestError(
            f"The prompt of {length} tokens{answer} exceeds the context window of {context}. "
            "Shorten it, or raise --max-context as far as the model allows."
        )
