"""Conversations as clients send them, put into the form that chat templates take."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, takewhile

from strata.serve.faults import invalid
from strata.serve.fields import effort_of
from strata.serve.order import Conversation, Turn
from strata.serve.settings import MAX_TOOLS
from strata.serve.wire import Json
from strata.text.arguments import parse
from strata.text.dialect import Dialect

_RESERVED = ("self", "messages", "tools", "add_generation_prompt")


def template_inputs(conversation: Conversation, dialect: Dialect) -> tuple[Json, str]:
    """The arguments of `ChatTemplate.encode`, and the text with which the answer is to begin."""
    if len(conversation.tools) > MAX_TOOLS:
        raise invalid("tools", f"has {len(conversation.tools)} entries; give {MAX_TOOLS} at most.")
    turns, begun, variables = list(conversation.turns), "", _variables(conversation, dialect)
    if conversation.ending == "continue" and turns and turns[-1].role == "assistant" and not turns[-1].calls:
        begun = turns.pop().text
        variables |= {"enable_thinking": False} if begun else {}
    if not turns:
        raise invalid("messages", "is empty. Give at least one message.")

    tools = [
        {"type": "function", "function": {"name": t.name, "description": t.description, "parameters": t.parameters}}
        for t in conversation.tools
    ]
    system = [turn.text for turn in takewhile(lambda turn: turn.role == "system", turns)]
    messages = [_message(turn, dialect) for turn in _in_order(turns[len(system) :])]
    if tools and not dialect.shows_tools:
        system.append(dialect.describe_tools(tools))
    if system:
        messages.insert(0, {"role": "system", "content": "\n\n".join(filter(None, system))})
    inputs = {"messages": messages, "tools": tools or None, "add_generation_prompt": conversation.ending != "none"}
    return variables | inputs, begun


def _variables(conversation: Conversation, dialect: Dialect) -> Json:
    variables = {name: value for name, value in conversation.variables.items() if value is not None}
    if reserved := [name for name in _RESERVED if name in variables]:
        raise invalid("chat_template_kwargs", f"sets {reserved[0]}, which the server sets. Leave it out.")
    effort = conversation.effort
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


def _in_order(turns: Sequence[Turn]) -> list[Turn]:
    """Templates refuse a late system turn, and match results to calls by their order alone.

    Such a turn becomes the user's where it stands, since moving it to the top would lose the cached prefix.
    """
    ordered: list[Turn] = []
    for results, run in groupby(turns, lambda turn: turn.role == "tool"):
        if results:
            ranks = {call.id: rank for rank, call in enumerate(ordered[-1].calls if ordered else [])}
            ordered += sorted(run, key=lambda turn: ranks.get(turn.call_id, len(ranks)))
        else:
            said = (turn for turn in run if turn.role == "user" or turn.text or turn.reasoning or turn.calls)
            ordered += [replace(turn, role="user") if turn.role == "system" else turn for turn in said]
    return ordered


def _message(turn: Turn, dialect: Dialect) -> Json:
    message: Json = {"role": turn.role, "content": turn.text}
    if turn.reasoning:
        message["reasoning_content"] = turn.reasoning
    if turn.call_id:
        message["tool_call_id"] = turn.call_id
    calls = [{"name": call.name, "arguments": _arguments(call.arguments)} for call in turn.calls]
    if calls and dialect.shows_calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": function}
            for call, function in zip(turn.calls, calls, strict=True)
        ]
    elif calls:
        message["content"] = "\n".join(filter(None, [turn.text, dialect.spell_calls(calls)]))
    return message


def _arguments(given: object) -> Json:
    """Templates need a mapping. What is none, such as JSON that was cut short, is kept as its text."""
    value = given
    if isinstance(given, str):
        with contextlib.suppress(ValueError):
            value = parse(given.strip() or "{}")
    if isinstance(value, dict) or value is None:
        return value or {}
    return {"arguments": given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)}
