"""A reply's tokens sorted into reasoning, content and tool calls, as they come."""

import re
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Literal

from strata.text.arguments import Schema
from strata.text.calls import CallReader, Event
from strata.text.dialect import CLOSE_CALL, OPEN_CALL, Dialect, Thinking
from strata.text.stream import Piece

_HELD_BLANKS = 64  # tokens; a model can fall into writing nothing else
_POSSIBLE_CALL = re.compile(r"(<tool_call>\s*(<\w*|(<function=|\{).*)?)?", re.DOTALL)


class ReplyParser:
    """Drops only markup and the blanks around it. Whatever is not a call of one of `tools` stays text.

    The events depend on the tokens alone, so a stream and a whole reply cannot differ.
    """

    def __init__(
        self, dialect: Dialect, thinking: Thinking, tools: Mapping[str, Schema], most_calls: int = 2**31
    ) -> None:
        self._dialect = dialect
        self._may_think = thinking == "possible"
        self._tools = tools
        self._room = most_calls
        self._kind: Literal["reasoning", "content"] = "reasoning" if thinking == "open" else "content"
        self._after_markup = False
        self._held: list[Piece] = []  # text whose end is blank, or may be the start of <tool_call>
        self._pondered: list[Piece] = []  # calls at the end of the reasoning so far
        self._pondered_text = ""
        self._reader: CallReader | None = None
        self._opening: list[Piece] = []  # of a call that has yielded no event so far
        self._body: list[Piece] = []
        self._unread: deque[Piece] = deque()
        self._events: list[Event] = []

    def push(self, piece: Piece) -> list[Event]:
        if not piece.outside:
            self._unread.append(piece)
        elif self._pondered and self._pondered_text.rstrip().endswith(CLOSE_CALL):  # the reasoning was left open
            self._show(trim=True)
            self._unread.extend(self._pondered)
            self._kind, self._pondered = "content", []
        self._read()
        events, self._events = self._events, []
        return events

    def flush(self) -> list[Event]:
        """End the reply, and return what was held back."""
        while self._reader:
            self._take_call(self._reader, self._reader.close())
            self._read()
        self._keep_thinking()
        self._show()
        events, self._events = self._events, []
        return events

    def _read(self) -> None:
        dialect = self._dialect
        while self._unread:
            piece = self._unread.popleft()
            if self._reader:
                self._body.append(piece)
                self._take_call(self._reader, self._reader.feed(piece.text))
            elif piece.token == dialect.open_thought and self._may_think and not piece.position:
                self._kind, self._after_markup = "reasoning", True
            elif piece.token == dialect.close_thought and self._kind == "reasoning" and piece.text.endswith(">"):
                self._keep_thinking()
                self._show(trim=True)
                self._kind, self._after_markup = "content", True
            elif self._tools and self._kind == "content" and piece.token == dialect.open_call:
                self._open([piece])
            elif self._pondered or (self._tools and piece.token == dialect.open_call):
                self._ponder(piece)
            else:
                self._take_text(piece)

    def _ponder(self, piece: Piece) -> None:
        """Hold calls within the reasoning while nothing else follows them, since the turn may end there."""
        self._pondered.append(piece)
        self._pondered_text += piece.text
        if not _POSSIBLE_CALL.fullmatch(self._pondered_text.rpartition(CLOSE_CALL)[2].lstrip()[:64]):
            self._keep_thinking()

    def _keep_thinking(self) -> None:
        pieces, self._pondered, self._pondered_text = self._pondered, [], ""
        for piece in pieces:
            self._take_text(piece)

    def _take_text(self, piece: Piece) -> None:
        if self._after_markup and piece.text:
            if not (text := piece.text.lstrip("\n")):
                return None
            piece = piece._replace(text=text)
        self._after_markup = False
        self._held.append(piece)
        if self._kind == "content" and not self._tools:
            return self._show()
        text = "".join(piece.text for piece in self._held)
        if self._kind == "content" and self._dialect.spells_calls:
            if (start := text.find(OPEN_CALL)) >= 0:
                self._held, rest = _cut(self._held, start)
                opening, rest = _cut(rest, len(OPEN_CALL))
                self._unread.extendleft(reversed(rest))
                return self._open(opening)
            if "<" in text and OPEN_CALL.startswith(text[text.rindex("<") :]):
                return None
        return None if text[-1:].isspace() and len(self._held) < _HELD_BLANKS else self._show()

    def _open(self, opening: list[Piece]) -> None:
        self._reader = CallReader(self._dialect.style, self._tools, self._room)
        self._opening, self._body = opening, []

    def _take_call(self, reader: CallReader, events: list[Event]) -> None:
        if events:
            self._show(trim=True)
            self._opening = []
            self._room -= sum(event.kind == "call" for event in events)
            self._events += events
        if reader.done:
            _, unused = _cut(self._body, sum(len(piece.text) for piece in self._body) - reader.unused)
            self._reader, self._after_markup = None, not self._opening
            self._held += self._opening
            self._show()
            self._unread.extendleft(reversed(unused))

    def _show(self, trim: bool = False) -> None:
        pieces, self._held = self._held, []
        if trim:
            pieces, _ = _cut(pieces, len("".join(piece.text for piece in pieces).rstrip()))
        self._events += [Event(self._kind, piece.text, piece) for piece in pieces]


def _cut(pieces: Sequence[Piece], length: int) -> tuple[list[Piece], list[Piece]]:
    """The pieces up to a character and from it on. One that lies across it is in both, with its text divided."""
    for index, piece in enumerate(pieces):
        if not length:
            return list(pieces[:index]), list(pieces[index:])
        if length < len(piece.text):
            left, right = (piece._replace(text=text) for text in (piece.text[:length], piece.text[length:]))
            return [*pieces[:index], left], [right, *pieces[index + 1 :]]
        length -= len(piece.text)
    return list(pieces), []
