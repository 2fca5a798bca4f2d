"""How a model writes reasoning and tool calls, as its chat template and its vocabulary show."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from strata.text.tokenizer import Tokenizer

Style = Literal["xml", "json", "list"]
Thinking = Literal["open", "possible", "closed", "never"]

OPEN_CALL, CLOSE_CALL = "<tool_call>", "</tool_call>"
_OPEN_LIST = "<|tool_call|>"


@dataclass(frozen=True, slots=True, kw_only=True)
class Dialect:
    """A token id is None where the vocabulary has no such marker.

    style         xml   <tool_call><function=N><parameter=P>V</parameter></function></tool_call>, as from Qwen3.5 on
                  json  <tool_call>{"name": N, "arguments": {P: V}}</tool_call>, as Qwen3 and the untrained are asked to
                  list  <|tool_call|>[{"name": N, "arguments": {P: V}}], as Granite 3
    spells_calls  whether ordinary tokens that spell <tool_call> open a call. Where that is a marker, they only quote it
    shows_tools   whether the template puts `tools` in the prompt
    shows_calls   whether it writes an earlier turn's `tool_calls`
    top_effort    the template's word for the most reasoning
    """

    style: Style
    open_call: int | None
    close_call: int | None
    open_thought: int | None
    close_thought: int | None
    spells_calls: bool
    shows_tools: bool
    shows_calls: bool
    top_effort: str

    @classmethod
    def of(cls, template: str, tokenizer: Tokenizer) -> "Dialect":
        markers = tokenizer.markers
        style: Style = "xml" if "<function=" in template else "json"
        if _OPEN_LIST in template and _OPEN_LIST in markers:
            style = "list"
        thinks = "<think>" in markers and "</think>" in markers
        return cls(
            style=style,
            open_call=markers.get(_OPEN_LIST if style == "list" else OPEN_CALL),
            close_call=None if style == "list" else markers.get(CLOSE_CALL),
            open_thought=markers["<think>"] if thinks else None,
            close_thought=markers["</think>"] if thinks else None,
            spells_calls=OPEN_CALL not in markers,
            shows_tools="tools" in template,
            shows_calls="tool_calls" in template,
            top_effort="xhigh" if "xhigh" in template else "high",
        )

    def thinking_after(self, prompt: Sequence[int], tokenizer: Tokenizer) -> Thinking:
        """Whether a reply starts inside its reasoning, may open some, follows a closed block, or can have none."""
        if self.open_thought is None:
            return "never"
        last = next((token for token in reversed(prompt) if tokenizer.token_bytes(token).strip()), None)
        return "open" if last == self.open_thought else "closed" if last == self.close_thought else "possible"

    def describe_tools(self, tools: Sequence[Mapping[str, Any]]) -> str:
        """Words for the system message, where the template has none of its own."""
        example = self.spell_calls([{"name": "the tool's name", "arguments": {"a parameter": "its value"}}])
        lines = "\n".join(map(_dump, tools))
        return f"You can use these tools:\n{lines}\n\nTo use one, write:\n{example}"

    def spell_calls(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """An earlier turn's calls, where the template would leave them out."""
        if self.style == "list":
            return OPEN_CALL + _dump(calls)
        return "\n".join(f"{OPEN_CALL}\n{_dump(call)}\n{CLOSE_CALL}" for call in calls)


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
