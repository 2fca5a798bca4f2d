"""Compiles grammars into llguidance matchers for one vocabulary, and makes token bitmasks."""

import json
import re
import threading
import time
from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from strata.errors import RequestError, one_line
from strata.text.parsing.reasoning import QUOTATION_FOLLOWERS
from strata.text.tokenizer import Tokenizer
from strata.text.worker import Cancelled, WorkerPool

Mask = NDArray[np.int32]  # bit i % 32 of word i // 32 allows the id i

_COMPILE_SECONDS, _COMPILE_MEBIBYTES = 10.0, 2048
_HEAVY_SECONDS = 1.0  # grammars that take longer are compiled in this process one at a time, to bound its memory
# Masks are computed on the engine's thread. These bound the work of each, and a request that needs more fails alone.
_LIMITS = {
    "max_items_in_row": 20_000,
    "step_max_items": 500_000,
    "step_lexer_fuel": 2_000_000,
    "initial_lexer_fuel": 20_000_000,
}
_REGEX_ERROR = re.compile(r"regex parse error:\n +(?P<pattern>.*)\n.*\nerror: (?P<reason>.*)")


class GrammarBackend:
    """Safe to share between threads. Methods that take `cancelled` raise Cancelled soon after it is set."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self.tokenizer = tokenizer
        self.vocabulary = vocabulary  # the number of logits, which may exceed the tokenizer's size
        self._workers = WorkerPool("structured/compile_worker.py")
        self._building = threading.Lock()
        self._built: LLTokenizer | None = None
        self._heavy = threading.Lock()

    def compile(self, grammar: str, cancelled: threading.Event | None = None) -> LLMatcher:
        """A matcher at the start of a Lark grammar. Raises RequestError if the grammar is unusable."""
        if not self.tokenizer.stop_ids:
            raise RequestError("This model has no token that ends a turn, so no grammar can end. Use another model.")
        started = time.monotonic()
        if problem := self.problems([grammar], cancelled)[0]:
            raise RequestError(f"The schema or grammar cannot be used: {problem}")
        if time.monotonic() - started < _HEAVY_SECONDS:
            return self.matcher(grammar)
        while not (cancelled and cancelled.is_set()):
            if self._heavy.acquire(timeout=0.02):
                try:
                    return self.matcher(grammar)
                finally:
                    self._heavy.release()
        raise Cancelled

    def problems(self, grammars: Sequence[str], cancelled: threading.Event | None = None) -> list[str]:
        """What is wrong with each Lark grammar, or "" if nothing is."""
        return [error_summary(problem) for problem in json.loads(self._ask("check", grammars, cancelled))]

    def from_gbnf(self, source: str, cancelled: threading.Event | None = None) -> str:
        """A grammar in llama.cpp's notation as Lark. One in Lark already stays as it is."""
        return self._ask("convert", source, cancelled)

    def exact_tokens(self, text: str) -> list[int]:
        """Ordinary tokens for exactly `text`."""
        return self._llguidance().tokenize_str(text)

    def text(self, token: int) -> str:
        """What a token shows in a reply, with U+FFFD for a part of a character."""
        return self.tokenizer.decode([token], special=False) if token < self.tokenizer.size else ""

    def mask(self, tokens: Collection[int]) -> Mask:
        """A mask that allows only `tokens`."""
        bits = np.zeros(-(-self.vocabulary // 32) * 32, np.bool_)
        bits[list(tokens)] = True
        return np.packbits(bits, bitorder="little").view(np.int32)

    @cached_property
    def all_tokens(self) -> Mask:
        return self.mask(range(self.vocabulary))

    @cached_property
    def quotation_tokens(self) -> Mask:
        """The tokens that, after a `</think>` in Markdown code, may show that it was only quoted."""
        starts = tuple(char.encode() for char in QUOTATION_FOLLOWERS)
        spellings = enumerate(map(self.tokenizer.token_bytes, range(self.tokenizer.size)))
        return self.mask([token for token, data in spellings if data.startswith(starts)])

    def matcher(self, grammar: str) -> LLMatcher:
        """`compile` without its trial in a worker, for a grammar that has passed that."""
        limits = LLParserLimits(**_LIMITS, verbose_errors=False, precompute_large_lexemes=True)
        matcher = LLMatcher(self._llguidance(), grammar, log_level=0, limits=limits)
        if not matcher.is_error():
            matcher.compute_bitmask()
        if matcher.is_error():
            raise RequestError(f"The schema or grammar cannot be used: {error_summary(matcher.get_error())}")
        return matcher

    def _llguidance(self) -> LLTokenizer:
        with self._building:
            if self._built is None:
                adapter = TokenizerWrapper(_TokenizerAdapter(self.tokenizer, self.vocabulary))
                self._built = LLTokenizer(adapter, eos_token=sorted(self.tokenizer.stop_ids))
            return self._built

    def _ask(self, task: str, given: object, cancelled: threading.Event | None) -> str:
        if cancelled and cancelled.is_set():
            raise Cancelled
        request = json.dumps([task, given, _LIMITS])
        outcome, text = self._workers.ask(request, _COMPILE_SECONDS, _COMPILE_MEBIBYTES, cancelled)
        if outcome == "invalid":
            raise RequestError(f"The grammar is not valid GBNF: {one_line(' '.join(text.split()))}")
        if outcome != "done":
            raise RequestError(
                f"The schema or grammar cannot be used: its compiler {text}. "
                "Give a simpler one, with shorter chains of references and smaller numbers."
            )
        return text


class _TokenizerAdapter:
    """The tokenizer interface of llguidance. A marker's bytes start with 0xFF, so no text in a grammar matches one."""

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


def error_summary(problem: str) -> str:
    """One line for the user from an llguidance error, which goes on to quote the whole grammar."""
    if "max is" in problem or "too expensive" in problem or "Too many items" in problem:
        return "it leaves too many ways open at once. Give one with fewer alternatives, or less ambiguous ones."
    if regex := _REGEX_ERROR.search(problem):
        return one_line(f"{regex['reason']}, in the regex {regex['pattern']}")
    line = problem.strip().partition("\n")[0]
    return one_line(line.rpartition("failed to compile JSON schema: ")[2])  # without its place in our own grammar
