"""Masks that hold a reply to a grammar and its reasoning to a budget, with or without drafts."""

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
from strata.text.structured.backend import GrammarBackend, Mask, first_line
from strata.text.structured.bad_words import BadWords

_WRAP_UP = "\n\nI am out of time to think, so I will answer now.\n"
_WINDOW = LONGEST_NAME + 64  # characters of free text, enough for any trigger

_MASK_SECONDS, _RESERVE_SECONDS = 0.02, 2.0


class MaskTime:
    """Masks are computed on the engine's thread, so their time is everybody's.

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
    """What the answers to one prompt are held to.

    matcher     a grammar at its start, which holds from the end of the reasoning
    free_calls  the tools' names, if the grammar instead holds only from where the model begins a call
    budget      tokens of reasoning, after which a last line is written and the block is closed
    """

    matcher: LLMatcher | None = None
    free_calls: Collection[str] | None = None
    budget: int | None = None
    bad_words: BadWords | None = None
    mask_time: MaskTime = field(default_factory=MaskTime, compare=False)


class _State(NamedTuple):
    """`grammar` is "waiting" for a free call, "on", "off", or "ended" with the turn."""

    stage: ReasoningState
    grammar: Literal["waiting", "on", "off", "ended"]
    thought: int = 0  # tokens of reasoning
    forced: tuple[int, ...] = ()  # the next tokens
    recent: tuple[int, ...] = ()  # the last tokens, as far as bad words reach
    window: str = ""  # the last free text
    markdown: Markdown = Markdown()  # before that
    opening: str = ""  # of a call, if the next token goes on with one


class Guide:
    """One reply's constraint."""

    def __init__(
        self, backend: GrammarBackend, dialect: Dialect, thinking: Thinking, restrictions: Restrictions
    ) -> None:
        self._backend = backend
        self._dialect = dialect
        self._rules = restrictions
        self._trigger = dialect.calls.trigger
        self._own_matcher: LLMatcher | None = None
        self._ends = backend.mask(backend.tokenizer.stop_ids)
        state = _State(ReasoningState.first(thinking), "off", window=dialect.calls.prompt_ending)
        if restrictions.matcher:
            state = state._replace(grammar="on" if restrictions.free_calls is None else "waiting")
        self._state = self._within_budget(state)

    @property
    def held_to_grammar(self) -> bool:
        """Whether the grammar has come to hold. If it has not, no call in the reply was constrained."""
        return self._state.grammar in ("on", "ended") and self._state.stage.phase == "answer"

    def masks(self, drafts: Sequence[int]) -> list[Mask | None]:
        """For the next token and for the one after each draft, up to the first mask that forbids its draft."""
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
            self._own_matcher = None

    def _mask(self, state: _State) -> Mask | None:
        if state.forced:
            return self._backend.mask(state.forced[:1])
        mask = self._grammar_mask(state)
        if not self._rules.bad_words:
            return mask
        permitted = self._rules.bad_words.mask(state.recent)
        return permitted if mask is None else mask & permitted

    def _grammar_mask(self, state: _State) -> Mask | None:
        if state.grammar == "ended":
            return self._ends
        if state.stage.phase == "reasoning" and state.grammar != "off":
            return self._backend.everything & ~self._ends  # or the turn could end before the grammar starts
        if state.grammar != "on":
            return None
        mask = np.frombuffer(self._rules.mask_time.compute(self._matcher()), np.int32)[: len(self._ends)].copy()
        self._check()
        if state.stage.phase == "start" and self._dialect.open_thought is not None:
            mask |= self._backend.mask([self._dialect.open_thought])
        if state.stage.phase == "doubt":
            mask |= self._backend.quotation_tokens
        return mask

    def _advance(self, state: _State, token: int) -> tuple[_State, int]:
        """The state after `token`, and how many tokens the matcher consumed."""
        before, text = state.stage.phase, self._backend.text(token)
        state = state._replace(stage=state.stage.after(token, text, self._dialect), forced=state.forced[1:])
        if self._rules.bad_words and self._rules.bad_words.reach:
            state = state._replace(recent=(*state.recent, token)[-self._rules.bad_words.reach :])

        if token in self._backend.tokenizer.stop_ids and state.grammar in ("on", "ended"):
            return state._replace(grammar="ended", stage=ReasoningState("answer")), 0
        if state.stage.phase != "answer" or before == "reasoning":
            thought = state.thought if before == "start" else state.thought + 1
            return self._within_budget(state._replace(thought=thought)), 0
        if state.grammar == "waiting":
            return self._watch(state, token, self._dialect.hidden.get(token, text))
        if state.grammar != "on":
            return state, 0
        self._matcher().consume_token(token)
        self._check()
        return state, 1

    def _within_budget(self, state: _State) -> _State:
        budget, close = self._rules.budget, self._dialect.close_thought
        if budget is None or close is None or state.thought < budget:
            return state
        if state.stage.phase != "reasoning" or state.forced:
            return state
        last_words = state.stage.markdown.closing_fences() + (_WRAP_UP if budget else "\n")
        return state._replace(forced=(*self._backend.tokenizer.encode(last_words), close))

    def _watch(self, state: _State, token: int, text: str) -> tuple[_State, int]:
        """Start the grammar if `text` completes the opening of a call, outside Markdown code."""
        if state.opening:
            return self._start_call(state, state.opening + text)
        window = state.window + text
        for found in self._trigger.finditer(window):
            name = found.groupdict().get("name")
            if (
                found.end() > len(state.window)
                and (name is None or name in (self._rules.free_calls or ()))
                and (found[0] not in self._dialect.marker_only or token == self._dialect.markers[found[0]])
                and not state.markdown.after(window[: found.start()]).in_code
            ):
                if window[: found.start()].endswith((" ", "(", '"', "'")):
                    # A sentence may only be naming the tag, so the next token is still the model's own.
                    return state._replace(opening=window[found.start() :]), 0
                return self._start_call(state, window[found.start() :])
        return state._replace(window=window[-_WINDOW:], markdown=state.markdown.after(window[:-_WINDOW])), 0

    def _start_call(self, state: _State, written: str) -> tuple[_State, int]:
        """Hold the rest of the reply to the grammar, unless what is `written` has already departed from it."""
        markers, tokens = self._dialect.markers, []
        for part in self._backend.tokenizer.split(written):
            tokens += [markers[part]] if part in markers else self._backend.spell(part)
        if self._matcher().validate_tokens(tokens) < len(tokens):
            return state._replace(grammar="off"), 0
        self._matcher().consume_tokens(tokens)
        return state._replace(grammar="on"), len(tokens)

    def _matcher(self) -> LLMatcher:
        """Copied on first use, so that answers that wait in the queue cost no memory."""
        if self._own_matcher is None:
            assert self._rules.matcher
            self._own_matcher = self._rules.matcher.deep_copy()
        return self._own_matcher

    def _check(self) -> None:
        if self._matcher().is_error():
            problem = first_line(self._matcher().get_error())
            raise RequestError(f"The reply cannot be held to its schema or grammar: {problem}")
