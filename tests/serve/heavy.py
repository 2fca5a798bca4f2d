"""Requests that are within the limits, or just beyond them, and cost far more than most. For a context of 4,096."""

import json
import random
from typing import NamedTuple

from tests.serve.support import CHAT, TEXT, asking


class Heavy(NamedTuple):
    """`bodies` are sent at once, each by a client of its own. A heavy request may get any of `statuses`."""

    route: str
    bodies: list
    statuses: tuple = (200,)

    def send(self, client):
        return [client.open(self.route, body) for body in self.bodies]


def _words(count):
    return [f"w{number * 7919 % 1_000_003:x}" for number in range(count)]


def _gbnf(count):
    return "root ::= " + " | ".join(map(json.dumps, _words(count)))


def _ids(count, draw):
    return [draw.randrange(1, 250) for _ in range(count)]


def _tools(count):
    parameters = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
    return [{"type": "function", "function": {"name": name, "parameters": parameters}} for name in _words(count)]


def heavy_requests():
    """By name. On a busy machine, the large grammars may run out of time."""
    draw, hello = random.Random(0), asking(CHAT, "Hi") | {"max_tokens": 4}
    optional = {"type": "object", "properties": {name: {"type": "integer"} for name in _words(510)}}
    long_answer = {"max_tokens": 100, "ignore_eos": True}
    requests = {
        "long prompt": Heavy(TEXT, [{"prompt": _ids(4000, draw), "max_tokens": 1}]),
        "six long prompts": Heavy(TEXT, [{"prompt": _ids(1100, draw), "max_tokens": 1} for _ in range(6)]),
        "waits for pages": Heavy(
            TEXT, [{"prompt": _ids(200, draw)} | long_answer, {"prompt": _ids(3900, draw), "max_tokens": 1}]
        ),
        "n of 64": Heavy(TEXT, [{"prompt": _ids(500, draw), "n": 64, "max_tokens": 8, "ignore_eos": True}]),
        "512 prompts, one enum": Heavy(
            TEXT, [{"prompt": _words(512), "max_tokens": 2, "json_schema": {"enum": _words(20_000)}}]
        ),
        "six large GBNFs": Heavy(CHAT, [hello | {"grammar": _gbnf(50_000 + i)} for i in range(6)], (200, 400)),
        "510 optional properties": Heavy(CHAT, [hello | {"json_schema": optional, "stream": True}]),
        "2,100 alternatives": Heavy(CHAT, [hello | {"grammar": _gbnf(2100), "stream": True}]),
        "2,000 tools": Heavy(CHAT, [hello | {"tools": _tools(2000), "tool_choice": "required"}], (400,)),
        "echo": Heavy(
            TEXT, [{"prompt": _ids(500, draw), "n": 64, "echo": True, "logprobs": 128, "max_tokens": 1}], (400,)
        ),
        "echo within the limit": Heavy(
            TEXT, [{"prompt": _ids(500, draw), "n": 16, "echo": True, "logprobs": 128, "max_tokens": 1}]
        ),
        "tokenize 4 MB": Heavy("/tokenize", [{"content": "a b\x01" * 2**20, "with_pieces": True}], (400,)),
        "tokenize 1 MB": Heavy("/tokenize", [{"content": "a b\x01" * 2**18, "with_pieces": True}]),
        "30 MB of chat": Heavy(CHAT, [asking(CHAT, "word " * 6_000_000)], (400,)),
    }
    return {
        name: heavy._replace(bodies=[json.dumps(body).encode() for body in heavy.bodies])
        for name, heavy in requests.items()
    }
