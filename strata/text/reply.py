"""Streaming parser that splits a reply into reasoning, content and tool calls."""

from collections.abc import Callable, Mapping

from strata.text.dialect import Dialect, Thinking
from strata.text.json_values import Schema
from strata.text.parsing.pending import Event, Section
from strata.text.parsing.reasoning import ReasoningState
from strata.text.parsing.tool_parser import ToolCallParser
from strata.text.schema import ValueSchema
from strata.text.stream import Piece


class ReplyParser:
    """Drops only markup and the whitespace around it. Whatever is not a call of one of `tools` stays text.

    The events depend on the tokens alone, so a stream and a whole reply cannot differ. At the reply's end,
    `accept_calls` is given the number of calls, and if it returns False they stay text too.
    """

    def __init__(
        self,
        dialect: Dialect,
        thinking: Thinking,
        tools: Mapping[str, Schema],
        accept_calls: Callable[[int], bool] = lambda count: True,
    ) -> None:
        self._dialect = dialect
        self._tools = {name: ValueSchema.of(schema) for name, schema in tools.items()}
        self._accept_calls = accept_calls
        self._reasoning = ReasoningState.first(thinking)
        self._start_section("reasoning" if thinking == "open" else "content", after_markup=False)
        self._undecided: list[Piece] = []  # a closing marker that may be a quotation, and what follows it
        self._turn_over = False

    def push(self, piece: Piece) -> list[Event]:
        if piece.outside:
            self._turn_over = True
            return []
        before = self._reasoning.phase
        self._reasoning = self._reasoning.after(piece.token, piece.text, self._dialect)
        if before == "start" and self._reasoning.phase == "reasoning":
            self._start_section("reasoning", after_markup=True)
            return []
        self._undecided.append(piece)
        if self._reasoning.phase == "maybe_closed":
            return []
        return self._parse(
            closes_reasoning=before in ("reasoning", "maybe_closed") and self._reasoning.phase == "answer"
        )

    def flush(self) -> list[Event]:
        """End the reply, and return what was held back."""
        events = self._parse(closes_reasoning=self._reasoning.phase == "maybe_closed")
        return events + self._tool_parser.finish(turn_over=self._turn_over, accept=self._accept_calls)

    def _start_section(self, kind: Section, *, after_markup: bool) -> None:
        self._tool_parser = ToolCallParser(kind, self._dialect, self._tools, after_markup=after_markup)

    def _parse(self, *, closes_reasoning: bool) -> list[Event]:
        pieces, self._undecided, events = self._undecided, [], []
        if closes_reasoning:
            events, pieces = self._tool_parser.finish_at_marker(), pieces[1:]
            self._start_section("content", after_markup=True)
        return events + [event for piece in pieces for event in self._tool_parser.push(piece)]
