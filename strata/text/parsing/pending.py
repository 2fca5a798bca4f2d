"""The parser's output buffer: tokens wait here until it is known which of their text is markup."""

from collections import deque
from typing import Literal, NamedTuple

from strata.text.stream import Piece

Section = Literal["reasoning", "content"]


class Event(NamedTuple):
    """A token of text, or a whole call of the tool `name`, whose text is the JSON of its arguments."""

    kind: Literal["reasoning", "content", "call"]
    text: str
    piece: Piece | None = None
    name: str = ""


class PendingText:
    """The tokens that are not yet shown, by their offsets in the text.

    Line breaks right after markup are dropped, unless they separate the text before it from the text after it, or the
    text `keeps_breaks`. Where nothing but markup separates two passages, such as two messages, a blank line is put
    between them.
    """

    def __init__(self, kind: Section, *, keeps_breaks: bool) -> None:
        self.end = 0
        self._kind = kind
        self._keeps_breaks = keeps_breaks
        self._after_markup = False
        self._has_text = False
        self._ends_in_word = False  # the text that was shown ends without whitespace
        self._needs_gap = False
        self._pieces: deque[tuple[int, int, Piece]] = deque()  # with its start and its end
        self._events: list[Event] = []

    def add(self, piece: Piece, length: int) -> None:
        self._pieces.append((self.end, self.end + length, piece))
        self.end += length

    def events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def show_whole(self, end: int) -> None:
        """Show the tokens that lie wholly before `end`."""
        while self._pieces and self._pieces[0][1] <= end:
            self._show(self._pieces.popleft()[2])

    def replace(self, start: int, end: int, events: list[Event]) -> None:
        """Show the text before `start`, and then `events` in place of the text up to `end`."""
        self.show_whole(start)
        if self._pieces and (first := self._pieces[0])[0] < start:
            self._show(first[2]._replace(text=first[2].text[: start - first[0]]))
        while self._pieces and self._pieces[0][0] < end:
            piece_start, piece_end, piece = self._pieces.popleft()
            if piece_end > end:
                self._pieces.appendleft((end, piece_end, piece._replace(text=piece.text[end - piece_start :])))
        self._events += events
        self.note_markup()
        self._needs_gap &= not events

    def note_markup(self) -> None:
        """Markup was left out after the text that has been shown."""
        self._after_markup = not (self._has_text or self._keeps_breaks)
        self._needs_gap = self._ends_in_word

    def _show(self, piece: Piece) -> None:
        if self._after_markup and piece.text:
            if not (text := piece.text.lstrip("\n")):
                return
            piece, self._after_markup = piece._replace(text=text), False
        if piece.text:
            if self._needs_gap and not piece.text[0].isspace():
                piece = piece._replace(text="\n\n" + piece.text)
            self._needs_gap, self._ends_in_word = False, not piece.text[-1].isspace()
        self._has_text |= bool(piece.text.strip())
        self._events.append(Event(self._kind, piece.text, piece))
