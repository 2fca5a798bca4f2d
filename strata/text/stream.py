"""A reply's tokens as text, piece by piece, up to a stop string."""

import codecs
from collections.abc import Sequence

from strata.text.tokenizer import Tokenizer


class TextStream:
    """Shows text as soon as no later token can change it.

    The pieces from `push` and a final `flush` join to `tokenizer.decode(ids, special=False)`, cut before the stop
    string that is complete first (the longest, if several end together). Where tokens divide the text has no effect.
    """

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str] = ()) -> None:
        self.stop: str | None = None  # the stop string that ended the text
        self._tokenizer = tokenizer
        self._stops = [stop for stop in stops if stop]
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    @property
    def stopped(self) -> bool:
        """Whether a stop string has appeared. Nothing is shown after that."""
        return self.stop is not None

    def push(self, token_id: int) -> str:
        """Add a token, and return the text that has become safe to show."""
        if self.stopped or token_id in self._tokenizer.control_ids:
            return ""
        self._extend(self._utf8.decode(self._tokenizer.token_bytes(token_id)))
        return self._release(len(self._held) if self.stopped else self._possible_stop())

    def flush(self) -> str:
        """End the reply, and return what was held back. A character that was cut short becomes U+FFFD."""
        if not self.stopped:
            self._extend(self._utf8.decode(b"", final=True))
        return self._release(len(self._held))

    def _extend(self, text: str) -> None:
        self._held += text
        found = [(start + len(stop), start, stop) for stop in self._stops if (start := self._held.find(stop)) >= 0]
        if found:
            _, start, self.stop = min(found)
            self._held = self._held[:start]

    def _possible_stop(self) -> int:
        """Where the longest tail begins that could still grow into a stop string."""
        for start in range(len(self._held)):
            tail = self._held[start:]
            if any(stop.startswith(tail) for stop in self._stops):
                return start
        return len(self._held)

    def _release(self, count: int) -> str:
        shown, self._held = self._held[:count], self._held[count:]
        return shown
