"""A reply's tokens as text, piece by piece, up to a stop string."""

import codecs
from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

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

    @property
    def mid_character(self) -> bool:
        """Whether the last bytes begin a character that is not yet whole."""
        return bool(self._utf8.getstate()[0])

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


class Piece(NamedTuple):
    """A token with its share of the text. A character that spans tokens belongs to the one that completes it."""

    position: int
    token: int
    text: str
    outside: bool = False  # it ends the turn, or lies within the stop string


class PieceStream:
    """`TextStream`'s text, divided by token. Every token comes out once, in order, when its share is certain."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str] = (), end_ids: Collection[int] = ()) -> None:
        self._size = tokenizer.size
        self._end_ids = end_ids
        self._character_boundaries = {*tokenizer.markers.values()} - tokenizer.control_ids | {*end_ids}
        self._full_text = TextStream(tokenizer)
        self._until_stop = TextStream(tokenizer, stops) if stops else None
        self._held: deque[Piece] = deque()
        self._count = 0
        self._shown = 0  # characters of the held pieces that come before any stop string

    @property
    def stop(self) -> str | None:
        """The stop string that ended the text."""
        return self._until_stop.stop if self._until_stop else None

    def push(self, token: int) -> list[Piece]:
        if token in self._character_boundaries:
            self._end_character()
        text = ""
        if token < self._size and token not in self._end_ids:  # a model may have more logits than tokens
            text = self._full_text.push(token)
            self._shown += len(self._until_stop.push(token) if self._until_stop else text)
        self._held.append(Piece(self._count, token, text, token in self._end_ids))
        self._count += 1
        pieces = []
        keep = 1 if self._full_text.mid_character else 0  # the last token gets U+FFFD if its character is cut short
        while len(self._held) > keep and len(self._held[0].text) <= self._shown:
            pieces.append(self._held.popleft())
            self._shown -= len(pieces[-1].text)
        return pieces

    def flush(self) -> list[Piece]:
        """End the reply, and return the tokens that were held back."""
        self._end_character()
        shown = self._shown + (len(self._until_stop.flush()) if self._until_stop else 0)
        pieces = []
        while self._held:
            piece = self._held.popleft()
            outside = piece.outside or (self.stop is not None and not shown)
            pieces.append(piece._replace(text=piece.text[:shown], outside=outside))
            shown -= len(pieces[-1].text)
        return pieces

    def _end_character(self) -> None:
        if rest := self._full_text.flush():
            self._held[-1] = self._held[-1]._replace(text=self._held[-1].text + rest)
            self._shown += 0 if self._until_stop else len(rest)
