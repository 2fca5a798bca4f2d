"""Detects how a model writes reasoning and tool calls, from its chat template and its vocabulary."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

from strata.text.calls import (
    deepseek,
    functionary,
    gemma4,
    harmony,
    hermes,
    json_list,
    llama3,
    minicpm,
    mistral,
    qwen_xml,
)
from strata.text.calls.base import CallFormat, ReasoningFormat
from strata.text.json_values import quote
from strata.text.tokenizer import Tokenizer

Thinking = Literal["open", "possible", "closed", "never"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Dialect:
    """A model's tool call format and reasoning format. Without reasoning, its two markers' ids are None too.

    markers      the vocabulary's markers that occur in the call format's tags
    hidden       the text of those that are control tokens, which streamed text leaves out, by token id
    marker_only  openings that start a call only as a single marker token, and not when ordinary tokens spell them
    top_effort   the template's highest `reasoning_effort`
    """

    calls: CallFormat
    markers: Mapping[str, int]
    hidden: Mapping[int, str]
    marker_only: Collection[str]
    reasoning: ReasoningFormat | None
    open_thought: int | None
    close_thought: int | None
    top_effort: str

    @classmethod
    def of(cls, template: str, tokenizer: Tokenizer) -> "Dialect":
        calls = _call_format(template, tokenizer.markers)
        markers = {text: token for text, token in tokenizer.markers.items() if any(text in tag for tag in calls.tags)}
        reasoning = next(
            (form for form in calls.reasoning if {form.open, form.close} <= tokenizer.markers.keys()), None
        )
        writes_calls = "tools" in template and "tool_calls" in template
        return cls(
            calls=calls,
            markers=markers,
            hidden={token: text for text, token in markers.items() if token in tokenizer.control_ids},
            # Otherwise tools are described in a message, whose tags are ordinary tokens that the model may copy.
            marker_only=markers.keys() & calls.openings if writes_calls or not calls.quotable else (),
            reasoning=reasoning,
            open_thought=tokenizer.markers[reasoning.open] if reasoning else None,
            close_thought=tokenizer.markers[reasoning.close] if reasoning else None,
            top_effort="xhigh" if "xhigh" in template else "high",
        )

    def thinking_after(self, prompt: Sequence[int], tokenizer: Tokenizer) -> Thinking:
        """Whether a reply starts inside its reasoning, may open some, follows a closed block, or can have none."""
        if self.reasoning is None:
            return "never"

        def ends_with(markup: str) -> bool:
            ids = tokenizer.encode(markup)
            last = (token for token in reversed(prompt) if tokenizer.token_bytes(token).strip())
            return list(islice(last, len(ids))) == ids[::-1]

        if ends_with(self.reasoning.opening):
            return "open"
        return "closed" if ends_with(self.reasoning.skipped or self.reasoning.close) else "possible"

    def describe_tools(self, tools: Sequence[Mapping[str, Any]]) -> str:
        """Text for the system message, for a template that does not support tools."""
        example = self.calls.write([{"name": "the tool's name", "arguments": {"a parameter": "its value"}}])
        lines = "\n".join(map(quote, tools))
        return f"You can use these tools:\n{lines}\n\nTo use one, write:\n{example}"


def _call_format(template: str, markers: Collection[str]) -> CallFormat:
    """The format that the template writes, or else the one that the vocabulary has markers for."""
    for calls in (harmony.Harmony(), gemma4.Gemma4()):
        if calls.openings[0] in template and all(tag in markers for tag in calls.tags):
            return calls
    if qwen_xml.FUNCTION in template:
        return qwen_xml.QwenXml() if qwen_xml.PARAMETER in template else functionary.FunctionTags()
    if minicpm.FUNCTION in template:
        return minicpm.MiniCpm()
    if ">>>all" in template:
        return functionary.Recipients()
    if deepseek.OPEN_ALL in template:
        return deepseek.DeepSeek()
    if "<|tool_call|>" in template and "<|tool_call|>" in markers:
        return json_list.Granite()
    for opening, closing in (("<tool_calls>", "</tool_calls>"), ("<TOOLCALL>", "</TOOLCALL>"), ("functools[", "")):
        if opening.removesuffix("[") + "[" in template:
            return json_list.JsonList(opening, closing=closing)
    if hermes.OPEN in template:
        return hermes.Hermes()
    if mistral.OPEN in template:
        return mistral.Mistral("id" if mistral.CALL_ID in template else "named" if mistral.ARGS in template else "list")
    if mistral.OPEN in markers:
        return mistral.Mistral("named" if mistral.ARGS in markers else "list")
    if llama3.PYTHON_TAG in markers or llama3.PYTHON_TAG in template or '"parameters": ' in template:
        return llama3.Llama3()
    return hermes.Hermes()
