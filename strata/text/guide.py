"""Guided decoding: token masks that enforce a grammar, bad words and a reasoning budget, on drafts too."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from llguidance import LLMatcher

from strata.errors import RequestError
from strata.text.calls.cursor import LONGEST_NAME
from strata.text.dialect import Dialect, Thinking
from strata.text.parsing.markdown import Markdown
from strata.text.parsing.reasoning import ReasoningState
from strata.text.structured.backend import GrammarBackend, Mask, error_summary
from strata.text.structured.bad_words import BadWords

_WRAP_UP = "\n\nI am out of time to think, so I will answer now.\n"
_WINDOW = LONGEST_NAME + 64  # characters of free text, enough for any trigger

_MASK_SECONDS, _RESERVE_SECONDS = 0.02, 2.0


class MaskTime:
    """A request's CPU time budget for masks. They are computed on the engine's thread, so a slow one delays everyone.

    A request may spend `_MASK_SECONDS` on each, and go over that by `_RESERVE_SECONDS`, which quick masks earn back. It
    is the thread's CPU time that counts, so a busy machine fails no request.
    """

    def __init__(self) -> None:
        self._reserve = _RESERVE_SECONDS

    def compute(self, matcher: LLMatcher) -> bytes:
        if self._reserve < 0:
            raise RequestError(
                "The reply cannot be held to its schema or grammar: finding the allowed tokens takes more than "
                f"{_MASK_SECONDS * 1000:g} ms each time. Give one with fewer alternatives, or less ambiguous ones."
            )
        started = time.thread_time()
        mask = matcher.compute_bitmask()
        self._reserve = min(self._reserve + _MASK_SECONDS - (time.thread_time() - started), _RESERVE_SECONDS)
        return mask


@dataclass(frozen=True, slots=True, kw_only=True)
class Restrictions:
    """The constraints that all the replies to one prompt share.

    matcher     a compiled grammar in its initial state, which applies from the end of the reasoning
    grammar     its source
    free_calls  the tools' names, if the grammar is lazy: it then applies only once the model begins a call
    budget      tokens of reasoning, after which a last line is written and the block is closed
    """

    matcher: LLMatcher | None = None
    grammar: str | None = None
    free_calls: Collection[str] | None = None
    budget: int | None = None
    bad_words: BadWords | None = None
    mask_time: MaskTime = field(default_factory=MaskTime, compare=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class GuideRecipe:
    """What another process needs to make a `Guide` again, since a compiled grammar cannot be pickled."""

    dialect: Dialect = field(compare=False)
    thinking: Thinking
    grammar: str | None
    free_calls: frozenset[str] | None
    budget: int | None
    bad_words: tuple[str, ...]

    def restrictions(self, backend: GrammarBackend) -> Restrictions:
        return Restrictions(
            matcher=None if self.grammar is None else backend.matcher(self.grammar),
            grammar=self.grammar,
            free_calls=self.free_calls,
            budget=self.budget,
            bad_words=BadWords(self.bad_words, backend) if self.bad_words else None,
        )


class _State(NamedTuple):
    """Immutable, so that drafts can be tried on it. A lazy grammar is "waiting" until the model begins a call."""

    reasoning: ReasoningState
    grammar: Literal["waiting", "on", "off", "ended"]
    reasoning_tokens: int = 0
    may_reason: bool = True  # the first block of reasoning is still to come, so a grammar allows it to open
    held: tuple[int, ...] = ()  # the opening marker and its label so far, which may yet turn out to begin the answer
    forced: tuple[int, ...] = ()  # tokens that must come next, to close reasoning that is over its budget
    recent: tuple[int, ...] = ()  # the last tokens, as many as bad words look back
    window: str = ""  # the end of the unconstrained text, in which a call's trigger is looked for
    markdown: Markdown = Markdown()  # the state before `window`
    opening: str = ""  # a trigger within a sentence; the next token shows whether a call follows


class Guide:
    """One reply's grammar matcher: it gives the engine a mask for each token, and follows the tokens it accepts."""

    def __init__(
        self, backend: GrammarBackend, dialect: Dialect, thinking: Thinking, restrictions: Restrictions
    ) -> None:
        self._backend = backend
        self._dialect = dialect
        self._thinking = thinking
        self._restrictions = restrictions
        self._trigger = dialect.calls.trigger
        self._matcher_copy: LLMatcher | None = None
        self._stop_mask = backend.mask(backend.tokenizer.stop_ids)
        state = _State(
            ReasoningState.first(thinking, dialect),
            "off",
            may_reason=thinking == "possible",
            window=dialect.calls.prompt_ending,
        )
        if restrictions.matcher:
            state = state._replace(grammar="on" if restrictions.free_calls is None else "waiting")
        self._state = self._enforce_budget(state)

    @property
    def recipe(self) -> GuideRecipe:
        """For this guide as it was before its first token."""
        rules = self._restrictions
        assert (rules.matcher is None) == (rules.grammar is None)
        return GuideRecipe(
            dialect=self._dialect,
            thinking=self._thinking,
            grammar=rules.grammar,
            free_calls=None if rules.free_calls is None else frozenset(rules.free_calls),
            budget=rules.budget,
            bad_words=rules.bad_words.words if rules.bad_words else (),
        )

    @property
    def held_to_grammar(self) -> bool:
        """Whether the grammar has started to apply. If not, no call in the reply was constrained."""
        return self._state.grammar in ("on", "ended") and self._state.reasoning.phase == "answer"

    def masks(self, drafts: Sequence[int]) -> list[Mask | None]:
        """Masks for the next token and the one after each draft, up to the first mask that forbids its draft."""
        state, consumed = self._state, 0
        masks = [self._mask(state)]
        for draft in drafts:
            if (mask := masks[-1]) is not None and not mask[draft // 32] >> draft % 32 & 1:
                break
            state, count = self._advance(state, draft)
            consumed += count
            masks.append(self._mask(state))
        if consumed:
            self._matcher().rollback(consumed)
        return masks

    def accept(self, token: int) -> None:
        self._state, _ = self._advance(self._state, token)
        if self._state.grammar == "ended":
            self._matcher_copy = None

    def _mask(self, state: _State) -> Mask | None:
        if state.forced:
            return self._backend.mask(state.forced[:1])
        mask = self._grammar_mask(state)
        if (reopening := self._banned_reopening(state)) is not None:
            mask = (self._backend.all_tokens if mask is None else mask) & ~self._backend.mask([reopening])
        if not self._restrictions.bad_words:
            return mask
        permitted = self._restrictions.bad_words.mask(state.recent)
        return permitted if mask is None else mask & permitted

    def _grammar_mask(self, state: _State) -> Mask | None:
        if state.grammar == "ended":
            return self._stop_mask
        if state.reasoning.phase == "reasoning" and state.grammar != "off":
            return self._backend.all_tokens & ~self._stop_mask  # or the turn could end before the grammar starts
        if state.grammar != "on":
            return None
        mask = self._mask_after(list(state.held))
        if state.may_reason and (opening := self._next_of_opening(state.reasoning)) is not None:
            mask |= self._backend.mask([opening])
        if state.reasoning.phase == "maybe_closed":
            mask |= self._backend.quotation_tokens
            if state.reasoning.markdown.last != "\n":  # one line break decides nothing, and a second begins the answer
                mask |= self._backend.mask(self._backend.exact_tokens("\n"))
        return mask

    def _mask_after(self, tokens: list[int]) -> Mask:
        """What the grammar would allow after `tokens`, which it does not keep."""
        matcher = self._matcher()
        if tokens:
            if matcher.validate_tokens(tokens) < len(tokens):
                return self._backend.mask(())
            matcher.consume_tokens(tokens)
        bits = self._restrictions.mask_time.compute(matcher)
        self._raise_if_failed()
        if tokens:
            matcher.rollback(len(tokens))
        return np.frombuffer(bits, np.int32)[: len(self._stop_mask)].copy()

    def _next_of_opening(self, reasoning: ReasoningState) -> int | None:
        """The token that would begin to open the reasoning here, or go on with its usual label."""
        if rest := reasoning.rest_of_label(self._dialect):
            return self._backend.tokenizer.encode(rest)[0]
        return self._dialect.open_thought if reasoning.may_open(self._dialect) else None

    def _banned_reopening(self, state: _State) -> int | None:
        """Once the budget is spent, the token with which the model would choose to reason again."""
        budget, form = self._restrictions.budget, self._dialect.reasoning
        if budget is None or form is None or state.may_reason or state.reasoning_tokens < budget:
            return None
        shared = 1 if self._dialect.calls.answer_opening.startswith(form.open) else 0  # the answer needs the marker too
        return self._next_of_opening(state.reasoning) if len(state.held) == shared else None

    def _advance(self, state: _State, token: int) -> tuple[_State, int]:
        """The state after `token`, and how many tokens the matcher consumed."""
        before, text = state.reasoning, self._backend.text(token)
        state = state._replace(reasoning=state.reasoning.after(token, text, self._dialect), forced=state.forced[1:])
        if self._restrictions.bad_words and self._restrictions.bad_words.lookback:
            state = state._replace(recent=(*state.recent, token)[-self._restrictions.bad_words.lookback :])

        if token in self._backend.tokenizer.stop_ids and state.grammar in ("on", "ended"):
            return state._replace(grammar="ended", reasoning=ReasoningState("answer")), 0
        if state.reasoning.phase == "label":
            return state._replace(held=(*state.held, token)), 0
        tokens, state = (*state.held, token), state._replace(held=(), may_reason=False)
        if state.reasoning.in_reasoning or before.phase == "reasoning":
            if before.in_reasoning:
                state = state._replace(reasoning_tokens=state.reasoning_tokens + 1)
            return self._enforce_budget(state), 0
        consumed = 0
        for answer_token in tokens:
            state, count = self._advance_answer(state, answer_token)
            consumed += count
        return state, consumed

    def _advance_answer(self, state: _State, token: int) -> tuple[_State, int]:
        if state.grammar == "waiting":
            return self._watch_for_call(state, token, self._dialect.hidden.get(token, self._backend.text(token)))
        if state.grammar != "on":
            return state, 0
        self._matcher().consume_token(token)
        self._raise_if_failed()
        return state, 1

    def _enforce_budget(self, state: _State) -> _State:
        budget, close = self._restrictions.budget, self._dialect.close_thought
        if budget is None or close is None or state.reasoning_tokens < budget:
            return state
        if state.reasoning.phase != "reasoning" or state.forced:
            return state
        last_words = state.reasoning.markdown.closing_fences() + (_WRAP_UP if budget else "\n")
        return state._replace(forced=(*self._backend.tokenizer.encode(last_words), close))

    def _watch_for_call(self, state: _State, token: int, text: str) -> tuple[_State, int]:
        """Start the grammar if `text` completes the opening of a call, outside Markdown code."""
        if state.opening:
            return self._start_call(state, state.opening + text)
        window = state.window + text
        for tag in self._dialect.marker_only:
            if token != self._dialect.markers[tag]:  # ordinary tokens that spell it only quote it
                start = max(len(state.window) - len(tag) + 1, 0)
                window = window[:start] + window[start:].replace(tag, "?" * len(tag))
        quotable = self._dialect.calls.quotable
        for found in self._trigger.finditer(window):
            name = found.groupdict().get("name")
            if (
                found.end() > len(state.window)
                and (name is None or name in (self._restrictions.free_calls or ()))
                and not (quotable and state.markdown.after(window[: found.start()]).in_code)
            ):
                if quotable and window[: found.start()].endswith((" ", "(", '"', "'")):
                    # A sentence may only be naming the tag, so leave the next token unconstrained.
                    return state._replace(opening=window[found.start() :]), 0
                return self._start_call(state, window[found.start() :])
        return state._replace(window=window[-_WINDOW:], markdown=state.markdown.after(window[:-_WINDOW])), 0

    def _start_call(self, state: _State, written: str) -> tuple[_State, int]:
        """Apply the grammar to the rest of the reply, unless what is `written` already breaks it."""
        markers, tokens = self._dialect.markers, []
        for part in self._backend.tokenizer.split(written):
            tokens += [markers[part]] if part in markers else self._backend.exact_tokens(part)
        if self._matcher().validate_tokens(tokens) < len(tokens):
            return state._replace(grammar="off"), 0
        self._matcher().consume_tokens(tokens)
        return state._replace(grammar="on"), len(tokens)

    def _matcher(self) -> LLMatcher:
        """Copied on first use, so that sequences that wait in the queue cost no memory."""
        if self._matcher_copy is None:
            assert self._restrictions.matcher
            self._matcher_copy = self._restrictions.matcher.deep_copy()
        return self._matcher_copy

    def _raise_if_failed(self) -> None:
        if self._matcher().is_error():
            problem = error_summary(self._matcher().get_error())
            raise RequestError(f"The reply cannot be held to its schema or grammar: {problem}")
