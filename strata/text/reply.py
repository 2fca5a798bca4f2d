"""Streaming parser that splits a reply into reasoning, content and tool calls."""

from collections.abc import Callable, Mapping
from typing import Literal

from strata.text.dialect import Dialect, Thinking
from strata.text.json_values import Schema
from strata.text.parsing.pending import Event
from strata.text.parsing.reasoning import ReasoningState
from strata.text.parsing.tool_parser import ToolCallParser
from strata.text.schema import ValueSchema
from strata.text.stream import Piece

LeadingBreaks = Literal["dropped_after_markup", "dropped", "kept"]  # line breaks at the start of the content


class ReplyParser:
    """Drops only markup and the whitespace around it. Whatever is not a call of one of `tools` stays text.

    The events depend on the tokens alone, so a stream and a whole reply cannot differ. At the reply's end,
    `accept_calls` is given the number of calls, and if it returns False they stay text too.

    The content of a constrained answer must be just what its form matched. So its `leading_breaks` are kept if the form
    can begin with one. Otherwise they are dropped even if the model chose not to reason, which a grammar cannot tell.
    """

    def __init__(
        self,
        dialect: Dialect,
        thinking: Thinking,
        tools: Mapping[str, Schema],
        accept_calls: Callable[[int], bool] = lambda count: True,
        *,
        leading_breaks: LeadingBreaks = "dropped_after_markup",
    ) -> None:
        self._dialect = dialect
        self._accept_calls = accept_calls
        self._keeps_breaks = leading_breaks == "kept"
        self._state = ReasoningState.first(thinking, dialect)
        schemas = {name: ValueSchema.of(schema) for name, schema in tools.items()}
        self._reasoning = ToolCallParser("reasoning", dialect, schemas)
        self._content = ToolCallParser("content", dialect, schemas, keeps_breaks=self._keeps_breaks)
        if leading_breaks == "dropped" and thinking == "possible":
            self._content.note_markup()
        self._undecided: list[Piece] = []  # a marker that may open or close the reasoning, and what follows it
        self._turn_over = False

    def push(self, piece: Piece) -> list[Event]:
        if piece.outside:
            self._turn_over = True
            return []
        was_reasoning = self._state.in_reasoning
        self._state = self._state.after(piece.token, piece.text, self._dialect)
        self._undecided.append(piece)
        if self._state.phase in ("label", "maybe_closed"):
            return []
        pieces, self._undecided = self._undecided, []
        if not self._state.in_reasoning:
            if was_reasoning and self._keeps_breaks:
                del pieces[1:-1]  # a line break after a marker that might have been quoted, which the grammar skips
            return self._close_reasoning(pieces) if was_reasoning else _pushed(self._content, pieces)
        if not was_reasoning:
            self._reasoning.note_markup()
            pieces = [piece._replace(text=self._state.written)] if self._state.written else []
        return _pushed(self._reasoning, pieces)

    def flush(self) -> list[Event]:
        """End the reply, and return what was held back. The opening of reasoning is dropped even if it is cut short."""
        events = []
        if self._state.phase == "maybe_closed":
            events = self._close_reasoning(self._undecided)
        elif not self._state.rest_of_label(self._dialect):
            events = _pushed(self._content, self._undecided)
        for parser in (self._reasoning, self._content):
            events += parser.finish(turn_over=self._turn_over, accept=self._accept_calls)
        return events

    def _close_reasoning(self, pieces: list[Piece]) -> list[Event]:
        """`pieces` start with the closing marker."""
        self._content.note_markup()
        return self._reasoning.finish_at_marker() + _pushed(self._content, pieces[1:])


def _pushed(parser: ToolCallParser, pieces: list[Piece]) -> list[Event]:
    return [event for piece in pieces for event in parser.push(piece)]
