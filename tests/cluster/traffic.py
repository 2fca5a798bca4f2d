"""Seeded requests that use every part of an answer's state, and what of their replies must be the same everywhere."""

import json
import random
import re

from tests.serve.support import CHAT, LLAMA, MESSAGES, RESPONSES, TEXT, asking, streamed_gist, user

TOPICS = ["def add(a, b):", "Return the sum of the items.", "class Node:\n    ", "щё 🦩 ", "import os\n" * 6]
NUMBERS = {"type": "array", "items": {"type": "integer"}, "minItems": 4}
PLACE = {
    "type": "object",
    "properties": {"to": {"enum": ["a", "b"]}},
    "required": ["to"],
    "additionalProperties": False,
}
GO = {"type": "function", "function": {"name": "go", "strict": True, "parameters": PLACE}}
KINDS = [
    (CHAT, {"logprobs": True, "top_logprobs": 3}),
    (CHAT, {"tools": [GO], "tool_choice": "required", "parallel_tool_calls": False}),
    (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"name": "numbers", "schema": NUMBERS}}}),
    (CHAT, {"n": 2, "frequency_penalty": 1.5, "presence_penalty": 0.5}),
    (TEXT, {"echo": True, "logprobs": 2}),
    (TEXT, {"stop": ["import s", "self.x", "):\n"], "bad_words": ["return", "if not"]}),
    (TEXT, {"logit_bias": {"200": 9, "130": 9}, "logprobs": 0}),  # bytes, whose characters span tokens
    (LLAMA, {"grammar": 'root ::= ([a-z]+ " "){20}', "repeat_penalty": 1.3, "n_probs": 2}),
    (MESSAGES, {"temperature": 0}),
    (RESPONSES, {"top_p": 0.9}),
]
# The keys that differ between any two runs: ids, times, and how much the cache and the drafts happened to save.
VARYING = re.compile(r"id|call_id|created(_at)?|completed_at|timings|tokens_cached|(prompt|input)_tokens_details")


def numbered(number, tokens):
    route, options = KINDS[number % len(KINDS)]
    topic = random.Random(number).choice(TOPICS)
    body = asking(route, topic) | {"seed": number, "max_tokens": tokens} | options
    if "tools" in options and number % (3 * len(KINDS)) < len(KINDS):  # some get room for the whole call
        body["max_tokens"] = 100
    return route, body | {"stream": number // len(KINDS) % 2 == 1 and "n" not in options}


def outcome(client, route, body):
    """The reply as bytes. Of a stream, whose frames are cut by the clock: its text, calls and log-probabilities."""
    result = client.call(route, body)
    assert result.status == 200 and b'"error":{' not in result.data, result
    if body.get("stream"):
        return json.dumps([streamed_gist(route, result.events), _lists(result.events)]).encode()
    reply = json.loads(result.data, object_hook=lambda keys: {k: v for k, v in keys.items() if _stays(k, v)})
    if route == MESSAGES:
        reply["usage"] = sum(count for count in reply["usage"].values() if isinstance(count, int))
    return json.dumps(reply).encode()


def _stays(key, value):
    return not VARYING.fullmatch(key) or (key == "id" and isinstance(value, int))  # a token's id


def _lists(events):
    joined = {}
    for event in events:
        lists = {"completion_probabilities": event.get("completion_probabilities")}
        for choice in event.get("choices", []):
            lists |= choice.get("logprobs") or {}
        for key, entries in lists.items():
            if entries:
                joined.setdefault(key, []).extend(entries)
    return joined


def converse(client, number, turns=3):
    """A chat that goes on from its own answers. Returns how many tokens came from the prefix cache."""
    messages, reused = [{"role": "system", "content": "Write Python. " * 8}], 0
    for turn in range(turns):
        messages += user(f"Return item {number} of list {turn}, or raise an error if it has too few. " * 2)
        reply = client.json(CHAT, {"messages": messages, "seed": number, "max_tokens": 4})
        messages.append(reply["choices"][0]["message"])
        reused += reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reused
