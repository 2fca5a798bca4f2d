"""Conversations as clients send them, put into the form that chat templates take."""

import contextlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Any, NamedTuple

from strata.errors import ConfigError
from strata.serve.body import parse_json
from strata.serve.config import MAX_TOOLS, ServerConfig
from strata.serve.encoding import Json
from strata.serve.errors import ApiError, invalid
from strata.serve.fields import effort_of
from strata.serve.request import Attachment, Call, Conversation, Turn, joined
from strata.text.dialect import Dialect, Thinking
from strata.text.tokenizer import Tokenizer
from strata.vision.image import Image

_RESERVED = ("self", "messages", "tools", "add_generation_prompt")
_MAX_ARGUMENT_DEPTH = 64  # well within what `ChatTemplate` takes


class TemplateInputs(NamedTuple):
    arguments: Json  # of `ChatTemplate.encode`
    images: list[Image]  # in the order of their parts
    continued: Turn  # the assistant's turn, as far as the client has written it


def template_inputs(conversation: Conversation, dialect: Dialect, defaults: Json) -> TemplateInputs:
    """`defaults` are the server's variables, as `default_variables` gives them."""
    _check(conversation)
    turns, continued = list(conversation.turns), Turn(role="assistant")
    variables = _template_variables(conversation.variables, conversation.effort, dialect)
    if variables.get("enable_thinking") is False:
        defaults = {name: value for name, value in defaults.items() if name != "reasoning_effort"}
    if conversation.ending == "continue" and turns and turns[-1].role == "assistant" and not turns[-1].calls:
        continued = turns.pop()
        if not turns:
            raise invalid("messages", "has only the assistant's turn, which is continued. Put a user's before it.")
        if any(attachment.image for attachment in continued.attachments):
            raise invalid("messages", "ends in a turn to continue that has an image. Put it in a turn of the user's.")
        if continued.reasoning or continued.text:
            variables["enable_thinking"] = bool(continued.reasoning)
    if not turns:
        raise invalid("messages", "is empty. Give at least one message.")

    tools = [
        {"type": "function", "function": {"name": t.name, "description": t.description, "parameters": t.parameters}}
        for t in conversation.tools
    ]
    opening = list(takewhile(lambda turn: turn.role == "system", turns))
    turns = _normalized(turns[len(opening) :])
    if opening or conversation.notes:
        turns.insert(0, _system_turn(opening, conversation.notes))
    messages = [*map(_message, turns)]
    images = [attachment.image for turn in turns for attachment in turn.attachments if attachment.image]
    inputs = {"messages": messages, "tools": tools or None, "add_generation_prompt": conversation.ending != "none"}
    return TemplateInputs(defaults | variables | inputs, images, continued)


def continuation(
    continued: Turn, thinking: Thinking, dialect: Dialect, tokenizer: Tokenizer
) -> tuple[list[int], Thinking]:
    """The ids of the turn to continue, after a prompt that ends in `thinking`, and the state of reasoning after them.

    Reasoning is left open until the turn has text.
    """

    def text(words: str) -> list[int]:
        return tokenizer.encode(words, special=False)

    markup, form = tokenizer.encode, dialect.reasoning
    lead = markup(dialect.calls.answer_opening) if continued.text else []
    if form is None:
        return lead + text("\n\n".join(filter(None, [continued.reasoning, continued.text]))), thinking
    if not continued.reasoning and not (continued.text and thinking == "open"):
        return lead + text(continued.text), "never" if continued.text and thinking == "possible" else thinking
    opening, padding = ([], "") if thinking == "open" else (markup(form.opening), form.padding)
    if not continued.text:
        return opening + text(padding + continued.reasoning), "open"
    reasoning = text(padding + continued.reasoning.rstrip("\n") + form.padding)
    return [*opening, *reasoning, *markup(form.close + form.bridge), *lead, *text(form.gap + continued.text)], "closed"


def _check(conversation: Conversation) -> None:
    if len(conversation.tools) > MAX_TOOLS:
        raise invalid("tools", f"has {len(conversation.tools)} entries; give {MAX_TOOLS} at most.")
    declared = {tool.name for tool in conversation.tools}
    if undeclared := [name for name in conversation.allowed_tools or () if name not in declared]:
        raise invalid("tool_choice", f"allows {undeclared[0][:100]!r}, which is not in tools. Declare it.")


def default_variables(config: ServerConfig, dialect: Dialect) -> Json:
    """The template's variables that the server's flags set."""
    try:
        return _template_variables(config.template_variables, "off" if config.reasoning_budget == 0 else None, dialect)
    except ApiError as error:
        raise ConfigError(str(error).replace("chat_template_kwargs", "--chat-template-kwargs", 1)) from None


def _template_variables(given: Mapping[str, Any], effort: str | None, dialect: Dialect) -> Json:
    """The variables that were `given`, over those that ask the template for an `effort`."""
    variables = {name: value for name, value in given.items() if value is not None}
    if reserved := [name for name in _RESERVED if name in variables]:
        raise invalid("chat_template_kwargs", f"sets {reserved[0]}, which the server sets. Leave it out.")
    if "reasoning_effort" in variables:
        try:
            effort = effort_of(variables.pop("reasoning_effort"))
        except ValueError as error:
            raise invalid("chat_template_kwargs.reasoning_effort", f"is unknown; {error}.") from None
    with contextlib.suppress(ValueError):  # its other words, such as "enabled", leave the effort as it is
        effort = effort_of(variables.get("thinking_mode", ""))
    if not isinstance(variables.get("enable_thinking", True), bool):
        raise invalid("chat_template_kwargs.enable_thinking", "is not a boolean. Give true or false.")
    if effort in (None, "off"):
        return ({"enable_thinking": False} if effort else {}) | variables
    return {"enable_thinking": True, "reasoning_effort": dialect.top_effort if effort == "high" else effort} | variables


def _normalized(turns: Sequence[Turn]) -> list[Turn]:
    """Templates refuse a late system turn, and match results to calls by their order alone.

    A late system turn becomes the user's where it stands, since moving it to the top would lose the cached prefix.
    """
    ordered: list[Turn] = []
    for results, run in groupby(turns, lambda turn: turn.role == "tool"):
        if results:
            ordered += _matched(ordered[-1].calls if ordered else [], [*run])
        else:
            said = (turn for turn in run if turn.role == "user" or turn.text or turn.reasoning or turn.calls)
            ordered += [replace(turn, role="user") if turn.role == "system" else turn for turn in said]
    return ordered


def _matched(calls: Sequence[Call], results: Sequence[Turn]) -> list[Turn]:
    """Results in their calls' order, with their names. Those whose id is missing or shared take the calls left over."""
    vague = {"", *(name for name, count in Counter(call.id for call in calls).items() if count > 1)}
    by_id = {call.id: rank for rank, call in enumerate(calls)}
    answered = {turn.call_id for turn in results} - vague
    left, last = (rank for rank, call in enumerate(calls) if call.id not in answered), len(calls)
    ranks = [next(left, last) if turn.call_id in vague else by_id.get(turn.call_id, last) for turn in results]
    names = [*(call.name for call in calls), ""]
    ranked = sorted(zip(ranks, results, strict=True), key=lambda pair: pair[0])
    return [replace(turn, name=turn.name or names[rank]) for rank, turn in ranked]


def _system_turn(opening: Sequence[Turn], notes: Sequence[str]) -> Turn:
    """One turn, with a paragraph for each of the opening turns and the notes. Their images come last."""
    texts = [(turn.name, joined(part for part in turn.content if not _is_image(part))) for turn in opening]
    paragraphs = [f"{name}: {text}" if name else text for name, text in texts]
    images = [part for turn in opening for part in turn.content if _is_image(part)]
    return Turn(role="system", content=["\n\n".join(filter(None, [*paragraphs, *notes])), *images])


def _is_image(part: str | Attachment) -> bool:
    return isinstance(part, Attachment) and part.image is not None


def _content(turn: Turn) -> str | list[Json]:
    """Plain text, which every template takes, unless the turn has an image."""
    if not any(map(_is_image, turn.content)):
        return turn.text
    parts: list[Json] = []
    for is_image, run in groupby(filter(None, turn.content), _is_image):
        alike = list(run)
        parts += [{"type": "image"}] * len(alike) if is_image else [{"type": "text", "text": joined(alike)}]
    return parts


def _message(turn: Turn) -> Json:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": _arguments(call.arguments)}}
        for call in turn.calls
    ]
    more = {"name": turn.name, "reasoning_content": turn.reasoning, "tool_call_id": turn.call_id, "tool_calls": calls}
    return {"role": turn.role, "content": _content(turn)} | {key: value for key, value in more.items() if value}


def _arguments(given: object) -> Json:
    """Templates need a mapping. Anything else, such as JSON that is cut short or too deep, is kept as text."""
    value = given
    if isinstance(given, str):
        with contextlib.suppress(ValueError):
            value = parse_json(given.strip().encode() or b"{}")
    if value is None or (isinstance(value, dict) and not _deeper_than(_MAX_ARGUMENT_DEPTH, value)):
        return value or {}
    return {"arguments": given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)}


def _deeper_than(levels: int, value: object) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_deeper_than(levels - 1, item) for item in items)
