"""A reply's tokens sorted into reasoning, content and tool calls, as they come."""

from collections.abc import Callable, Mapping

from strata.text.dialect import Dialect, Thinking
from strata.text.json_values import Schema
from strata.text.parsing.pending import Event
from strata.text.parsing.reasoning import ReasoningState
from strata.text.parsing.tool_parser import ToolCallParser
from strata.text.schema import ValueSchema
from strata.text.stream import Piece


class ReplyParser:
    """Drops only markup and the blanks around it. Whatever is not a call of one of `tools` stays text.

    The events depend on the tokens alone, so a stream and a whole reply cannot differ. At the reply's end,
    `accept_calls` is asked with the number of calls, and if it refuses them they stay text too.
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
        self._stage = ReasoningState.first(thinking)
        self._tool_parser = ToolCallParser(
            "reasoning" if thinking == "open" else "content", dialect, self._tools, after_markup=False
        )
        self._doubtful: list[Piece] = []  # a closing marker that may be a quotation, and what follows it
        self._turn_over = False

    def push(self, piece: Piece) -> list[Event]:
        if piece.outside:
            self._turn_over = True
            return []
        before, self._stage = self._stage.phase, self._stage.after(piece.token, piece.text, self._dialect)
        if before == "start" and self._stage.phase == "reasoning":
            self._tool_parser = ToolCallParser("reasoning", self._dialect, self._tools, after_markup=True)
            return []
        self._doubtful.append(piece)
        if self._stage.phase == "doubt":
            return []
        return self._sort(closes_reasoning=before in ("reasoning", "doubt") and self._stage.phase == "answer")

    def flush(self) -> list[Event]:
        """End the reply, and return what was held back."""
        events = self._sort(closes_reasoning=self._stage.phase == "doubt")
        return events + self._tool_parser.finish(turn_over=self._turn_over, accept=self._accept_calls)

    def _sort(self, *, closes_reasoning: bool) -> list[Event]:
        pieces, self._doubtful, events = self._doubtful, [], []
        if closes_reasoning:
            events, pieces = self._tool_parser.finish_at_marker(), pieces[1:]
            self._tool_parser = ToolCallParser("content", self._dialect, self._tools, after_markup=True)
        return events + [event for piece in pieces for event in self._tool_parser.push(piece)]
