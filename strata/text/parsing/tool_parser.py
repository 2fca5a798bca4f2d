"""The streaming tool call parser. It runs on a reply's reasoning and on its content separately."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

from strata.text.calls.base import WrittenCall
from strata.text.calls.cursor import Cursor, Incomplete, Malformed
from strata.text.dialect import Dialect
from strata.text.json_values import dump, quote
from strata.text.parsing.coercion import typed_arguments
from strata.text.parsing.markdown import Markdown
from strata.text.parsing.pending import Event, PendingText, Section
from strata.text.schema import ValueSchema
from strata.text.stream import Piece

_RECENT = 64  # characters of text that are kept to see what a call follows
_MAX_HELD_BLANKS = 64  # whitespace is held back only up to this, since a model can loop on it
_SHORT = 64  # undecided text up to this size is read again for each token, and longer text once it grows by a quarter


class _Markup(NamedTuple):
    """The offsets of some calls' markup in the text, with the whitespace before it."""

    start: int
    end: int
    calls: list[WrittenCall]


class ToolCallParser:
    """Returns all of the text's calls, or none: one malformed call leaves the others as text too.

    So whatever follows the start of a call is held until `finish`. In reasoning, calls count only if the first starts a
    line and nothing else follows. The result depends on the tokens alone, and takes time linear in their number.
    """

    def __init__(
        self, kind: Section, dialect: Dialect, tools: Mapping[str, ValueSchema], *, keeps_breaks: bool = False
    ) -> None:
        self._kind = kind
        self._dialect = dialect
        self._format = calls = dialect.calls
        self._tools = tools
        self._reads_calls = bool(tools) or (kind == "content" and calls.frames_text)

        self._pending = PendingText(kind, keeps_breaks=keeps_breaks)
        self._marker_offsets: list[int] = []  # in the undecided text
        self._thought_markers: deque[tuple[int, bool]] = deque()  # in the undecided text: (offset, whether it opens)
        self._line_ended = True
        self._undecided: list[str] = []  # the text that may still turn out to be markup
        self._decided = 0  # the offset where that text starts
        self._wait = 0  # how many more characters must arrive before it is parsed again
        self._call_markup: list[_Markup] = []
        self._failed_at = 0  # where the last malformed call ended; no call may start before that

        # What is known of the decided text:
        self._markdown = Markdown()
        self._in_thought = False  # the model has opened a block of reasoning within its content
        self._text_end = 0  # where its trailing whitespace starts
        self._recent = ""  # its last characters since the last call, without whitespace
        self._unclosed = False  # the last call ends with its JSON, and no tag
        self._repaired = False  # a call lacks a tag
        self._quotes_tag = False  # a call has a tag within its arguments
        if calls.prompt_ending and kind == "content":
            self._marker_offsets.append(0)
            self._undecided.append(calls.prompt_ending)
            self._pending.end = len(calls.prompt_ending)

    def push(self, piece: Piece) -> list[Event]:
        text = self._dialect.hidden.get(piece.token, "") + piece.text
        if self._dialect.markers.get(text) == piece.token:
            self._marker_offsets.append(self._pending.end)
        opens_thought = piece.token == self._dialect.open_thought and self._line_ended and self._kind == "content"
        if opens_thought or piece.token == self._dialect.close_thought:
            self._thought_markers.append((self._pending.end, opens_thought))
        self._line_ended = text.endswith("\n") if text else self._line_ended
        self._pending.add(piece, len(text))
        self._undecided.append(text)
        self._wait -= len(text) or 1
        if self._wait < 0:
            self._read(final=False, turn_over=False)
        if self._kind == "content" and not self._reads_calls:
            self._pending.show_whole(self._decided)
        elif not self._call_markup:  # hold back trailing whitespace, since markup may follow it
            self._pending.show_whole(self._blanks_start())
        return self._pending.events()

    def note_markup(self) -> None:
        """The markup of reasoning was left out here."""
        self._pending.note_markup()

    def finish(self, *, turn_over: bool, accept: Callable[[int], bool]) -> list[Event]:
        """Flush. Calls are returned if `accept` allows their number, and in reasoning only if the turn is over."""
        self._read(final=True, turn_over=turn_over)
        count = sum(len(markup.calls) for markup in self._call_markup)
        if count and accept(count) and (turn_over or self._kind == "content"):
            for markup in self._call_markup:
                self._pending.replace(markup.start, markup.end, [self._event(call) for call in markup.calls])
            if not self._recent:
                self._pending.replace(self._text_end, self._decided, [])
        self._pending.show_whole(self._decided)
        return self._pending.events()

    def finish_at_marker(self) -> list[Event]:
        """Flush reasoning that ends at its closing marker. Calls in it were only thoughts, so they stay text."""
        self._read(final=True, turn_over=False)
        self._discard_calls()
        self._reads_calls = bool(self._tools)  # a later block may still end the turn with a call
        self._pending.replace(self._blanks_start(), self._decided, [])
        self._pending.show_whole(self._decided)
        return self._pending.events()

    def _read(self, *, final: bool, turn_over: bool) -> None:
        """Classify as much of the undecided text as possible."""
        text, start, at = "".join(self._undecided), self._decided, 0
        self._marker_offsets = [offset for offset in self._marker_offsets if offset >= start]
        markers = [offset - start for offset in self._marker_offsets]
        try:
            while self._reads_calls and (tag := self._format.any_tag.search(text, at)):
                self._take_text(text[at : tag.start()])
                self._take_tag(tag[0], Cursor(text, tag.start(), final=final, turn_over=turn_over, markers=markers))
                at = self._decided - start
        except Incomplete:
            pass
        else:
            end = self._format.partial_tag_start(text, at) if self._reads_calls else len(text)
            self._take_text(text[at:end])
            if final and end < len(text):
                if self._call_markup and not self._recent:  # cut off within the next call's first tag
                    self._discard_calls()
                self._take_text(text[end:])
        rest = text[self._decided - start :]
        self._undecided = [rest]
        self._wait = len(rest) // 4 if len(rest) > _SHORT else 0

    def _take_tag(self, tag: str, cursor: Cursor) -> None:
        """Take the calls that start at a tag, or else the tag as text. Raises Incomplete if it is too early to tell."""
        start = cursor.at
        following = cursor.text[start + len(tag) : start + len(tag) + 1]
        if not following and not cursor.final:
            raise Incomplete
        is_marker = cursor.next_marker(start) == start
        if self._may_open(tag, is_marker=is_marker):
            try:
                calls = self._format.read(cursor)
                self._check(calls)
            except Incomplete:
                if not cursor.final:
                    raise
                self._failed_at = self._pending.end
            except Malformed:
                self._failed_at = self._decided + cursor.at - start
            else:
                return self._take_calls(calls, cursor.text[start : cursor.at], cursor.repaired)
            from_prompt = self._kind == "content" and self._decided < len(self._format.prompt_ending)
            if from_prompt and not self._format.quotable:
                return self._take_text(tag)  # a continued answer has no header, and a damaged one has stray markers
        elif not (self._format.quotable or is_marker):
            return self._take_text(tag)

        # A stray tag is a sign of a malformed call, unless the text only mentions it.
        in_sentence = self._markdown.last in " (\"'" and following != "" and following in " .,:;)\"'"
        mentioned = in_sentence or (following == " " and tag in self._format.openings)
        harmless = tag in self._format.line_openings or mentioned or self._markdown.in_code or self._in_thought
        if self._call_markup or not self._format.quotable or (self._kind == "content" and not harmless):
            self._discard_calls()
        return self._take_text(tag)

    def _may_open(self, tag: str, *, is_marker: bool) -> bool:
        if self._decided < self._failed_at or (tag in self._dialect.marker_only and not is_marker):
            return False
        if not self._format.quotable:
            return tag in self._format.openings
        if self._markdown.in_code or self._in_thought:
            return False
        if self._format.final_tag.search(self._recent):  # this tag continues markup that was not a call
            return False
        starts_line = self._markdown.last == "\n" or (bool(self._call_markup) and not self._recent)
        if tag in self._format.line_openings:
            return starts_line
        return tag in self._format.openings and (starts_line or self._kind == "content")

    def _check(self, calls: list[WrittenCall]) -> None:
        for call in calls:
            if call.name not in self._tools or (call.code is not None and self._only_key(call) is None):
                raise Malformed

    def _take_calls(self, calls: list[WrittenCall], markup: str, repaired: bool) -> None:
        """Hold `markup` for the end. If it has no calls it only opens plain text, and can be dropped at once."""
        start = self._text_end if self._call_markup else self._blanks_start()
        found = _Markup(start if calls else self._decided, self._decided + len(markup), calls)
        if calls or self._call_markup:
            self._call_markup.append(found)
        else:
            self._pending.replace(found.start, found.end, [])

        self._unclosed = markup.rstrip("]; \n").endswith("}")
        # Where no tag ends a call, JSON beside one is probably another, which has lost its opening.
        follows_json = self._unclosed and self._recent.rstrip(";,]").endswith("}")
        # If one call lacks a tag and some argument contains one, the tag was probably misplaced.
        written = "".join(dump(dict(call.arguments)) + quote(call.code) for call in calls)
        self._quotes_tag |= self._format.quotable and any(tag in written for tag in self._format.tags)
        self._repaired |= repaired

        self._decided = self._text_end = found.end
        self._markdown, self._recent = Markdown(), ""
        if follows_json or (self._repaired and self._quotes_tag):
            self._discard_calls()
            self._recent = self._format.tags[0]  # so that `_may_open` also refuses a call that follows at once

    def _take_text(self, text: str) -> None:
        if words := text.rstrip():
            if self._call_markup and (self._kind == "reasoning" or (self._unclosed and ("{" in text or "}" in text))):
                self._discard_calls()
            self._text_end = self._decided + len(words)
            self._recent = (self._recent + "".join(words.split()))[-_RECENT:]
        while self._thought_markers and self._thought_markers[0][0] < self._decided + len(text):
            offset, opens = self._thought_markers.popleft()
            if offset >= self._decided:  # and so not within a call's arguments
                self._in_thought = opens
        self._decided += len(text)
        if self._reads_calls:
            self._markdown = self._markdown.after(text)

    def _discard_calls(self) -> None:
        """Treat the calls so far as text. Only reasoning that may have quoted them is searched again."""
        self._call_markup, self._repaired, self._quotes_tag = [], False, False
        if self._kind == "content" or not self._format.quotable:
            self._reads_calls = False

    def _blanks_start(self) -> int:
        return max(self._text_end, self._decided - _MAX_HELD_BLANKS)

    def _only_key(self, call: WrittenCall) -> str | None:
        keys = {key for variant in self._tools[call.name].known for key in variant.keys}
        return keys.pop() if len(keys) == 1 else None

    def _event(self, call: WrittenCall) -> Event:
        arguments = call.arguments if call.code is None else {str(self._only_key(call)): call.code}
        return Event("call", dump(typed_arguments(arguments, self._tools[call.name], bare=call.bare)), name=call.name)
