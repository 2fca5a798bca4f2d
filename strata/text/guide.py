"""Masks that hold a reply to a grammar and its reasoning to a budget, with or without drafts."""

import json
import threading
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from strata.errors import RequestError, one_line
from strata.text.child import Child
from strata.text.dialect import Dialect, Thinking
from strata.text.tokenizer import Tokenizer

Mask = NDArray[np.int32]  # bit i % 32 of word i // 32 allows the id i

_COMPILE_SECONDS, _COMPILE_MEBIBYTES = 10.0, 2048
_WRAP_UP = "\n\nI am out of time to think, so I will answer now.\n"


class Lexicon:
    """A model's vocabulary as llguidance reads it, built on first use. Safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self.tokenizer = tokenizer
        self.vocabulary = vocabulary  # the rows of the head, which may be more than the tokens
        self._lock = threading.Lock()
        self._built: LLTokenizer | None = None
        self._taster = Child("taster.py")

    def compile(self, grammar: str) -> LLMatcher:
        """A matcher at the start of a Lark grammar. Raises RequestError if the grammar is unusable."""
        if not self.tokenizer.stop_ids:
            raise RequestError("This model has no token that ends a turn, so no grammar can end. Use another model.")
        outcome, how = self._taster.ask(json.dumps(grammar), _COMPILE_SECONDS, _COMPILE_MEBIBYTES)
        if outcome != "survived":
            raise RequestError(
                f"The schema or grammar cannot be used: its compiler {how}. "
                "Give a simpler one, with shorter chains of references and smaller numbers."
            )
        with self._lock:
            if self._built is None:
                spelling = TokenizerWrapper(_Spelling(self.tokenizer, self.vocabulary))
                self._built = LLTokenizer(spelling, eos_token=sorted(self.tokenizer.stop_ids))
        matcher = LLMatcher(self._built, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if not matcher.is_error():
            matcher.compute_bitmask()
        if matcher.is_error():
            raise RequestError(f"The schema or grammar cannot be used: {_problem(matcher)}")
        return matcher

    def mask(self, tokens: Collection[int]) -> Mask:
        """Allows `tokens` alone."""
        bits = np.zeros(-(-self.vocabulary // 32) * 32, np.bool_)
        bits[list(tokens)] = True
        return np.packbits(bits, bitorder="little").view(np.int32)


class _Spelling:
    """What llguidance asks of a tokenizer. It starts a marker with 0xFF, so that no text in a grammar matches one."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        markers = {*tokenizer.markers.values(), *tokenizer.stop_ids}
        spelled = [tokenizer.token_bytes(token) if token < tokenizer.size else b"" for token in range(vocabulary)]
        self.tokens = [
            data if data and data[0] != 0xFF and token not in markers else b"\xff<[%d]>" % token
            for token, data in enumerate(spelled)
        ]
        self.eos_token_id = min(tokenizer.stop_ids)
        self._tokenizer = tokenizer
        self._bytes = {data[0]: token for token, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, data: bytes) -> list[int]:
        """Tokens that spell exactly `data`, although encoding may put a space in front or normalise."""
        for lead in ("", "\x02"):
            ids = self._tokenizer.encode(lead + data.decode(errors="replace"), special=False)
            ids = ids[len(self._tokenizer.encode(lead)) :]
            if b"".join(self.tokens[token] for token in ids) == data:
                return ids
        return [self._bytes[byte] for byte in data if byte in self._bytes]


class _State(NamedTuple):
    phase: Literal["start", "thinking", "answer", "over"]
    thought: int = 0  # tokens of reasoning


class Guide:
    """One reply's constraint. The grammar starts where the reasoning ends.

    After `budget` tokens of reasoning it writes a last line and closes the block. With `one_call`, the turn ends at the
    marker that closes a call.
    """

    def __init__(
        self,
        lexicon: Lexicon,
        dialect: Dialect,
        thinking: Thinking,
        *,
        matcher: LLMatcher | None = None,
        budget: int | None = None,
        one_call: bool = False,
    ) -> None:
        tokenizer = lexicon.tokenizer
        self._lexicon = lexicon
        self._dialect = dialect
        self._matcher = matcher.deep_copy() if matcher else None
        self._budget = budget
        self._last_marker = dialect.close_call if one_call and tokenizer.stop_ids else None
        self._wrap_up = [*tokenizer.encode(_WRAP_UP if budget else "\n"), dialect.close_thought or 0]
        self._ends = lexicon.mask(tokenizer.stop_ids)
        self._unfinished = ~self._ends
        self._unfinished[-1] &= lexicon.mask(range((lexicon.vocabulary - 1) // 32 * 32, lexicon.vocabulary))[-1]
        self._state = _State("thinking" if thinking == "open" else "start" if thinking == "possible" else "answer")

    def masks(self, drafts: Sequence[int]) -> list[Mask | None]:
        """For the next token and for the one after each draft, up to the first mask that forbids its draft."""
        state, consumed = self._state, 0
        masks = [self._mask(state)]
        for draft in drafts:
            if (mask := masks[-1]) is not None and not mask[draft // 32] >> draft % 32 & 1:
                break
            state, used = self._advance(state, draft)
            consumed += used
            masks.append(self._mask(state))
        if self._matcher and consumed:
            self._matcher.rollback(consumed)
        return masks

    def accept(self, token: int) -> None:
        self._state, _ = self._advance(self._state, token)

    def _mask(self, state: _State) -> Mask | None:
        if state.phase == "over":
            return self._ends
        if state.phase == "thinking":
            if self._budget is not None and state.thought >= self._budget:
                return self._lexicon.mask([self._wrap_up[state.thought - self._budget]])
            return self._unfinished if self._matcher else None
        if not self._matcher:
            return None
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32)[: len(self._ends)].copy()
        self._check(self._matcher)
        if state.phase == "start" and self._dialect.open_thought is not None:
            mask |= self._lexicon.mask([self._dialect.open_thought])
        return mask

    def _advance(self, state: _State, token: int) -> tuple[_State, bool]:
        """The state after `token`, and whether the matcher consumed it."""
        if state.phase == "thinking":
            closed = token == self._dialect.close_thought
            return _State("answer") if closed else _State("thinking", state.thought + 1), False
        if state.phase == "start" and token == self._dialect.open_thought:
            return _State("thinking"), False
        if state.phase == "over" or token == self._last_marker or token in self._lexicon.tokenizer.stop_ids:
            return _State("over" if self._matcher or self._last_marker is not None else "answer"), False
        if self._matcher:
            self._matcher.consume_token(token)
            self._check(self._matcher)
        return _State("answer"), self._matcher is not None

    @staticmethod
    def _check(matcher: LLMatcher) -> None:
        if matcher.is_error():
            raise RequestError(f"The reply cannot be held to its schema or grammar: {_problem(matcher)}")


def _problem(matcher: LLMatcher) -> str:
    return one_line(matcher.get_error().strip().partition("\n")[0])
