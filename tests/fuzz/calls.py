"""Replies with damaged tool calls, for tools with damaged schemas, in every dialect and cut into tokens anyhow."""

import json
from contextlib import contextmanager

from strata.text.json_values import parse
from strata.text.reply import ReplyParser
from strata.text.stream import PieceStream
from tests.fuzz import mutations
from tests.text.reading import SPEAKER, THOUGHTS
from tests.text.speakers import FAMILIES, SHIP, SPEAKERS, xml_call

SCHEMA = {
    "type": "object",
    "properties": SHIP["properties"]
    | {
        "note": {"type": ["string", "null"], "minLength": 1, "maxLength": 40, "pattern": "^[a-z ]+$"},
        "mode": {"enum": ["air", "", 2]},
        "box": {"$ref": "#/$defs/box"},
        "weight": {"anyOf": [{"type": "number", "minimum": 0, "multipleOf": 0.5}, {"const": True}]},
    },
    "required": ["zip"],
    "additionalProperties": {"type": "boolean"},
    "$defs": {"box": {"type": "array", "maxItems": 3, "items": {"oneOf": [{"$ref": "#/$defs/box"}, {"type": "null"}]}}},
}
ARGUMENTS = {"zip": "02134", "count": 5, "note": 'a "b"\n\\ é', "mode": "air", "box": [[], None], "weight": 1.5}
MARKUP = ["<function=ship>", "</function>", "<parameter=zip>", "<parameter=count>", "</parameter>", '"name"', "5.0"]
MARKUP += ['"arguments":', '"name": "ship",', '"arguments": "{}",', "\\ud83e", "9" * 20, "x" * 200]
MARKUP += ["<|start|>assistant", "<|channel|>", "analysis<|message|>", "<|end|>", " to=", "<|channel>thought", '<|"|>']
DONORS = mutations.donors_of(SCHEMA, ARGUMENTS, {"name": "ping", "parameters": {}, "arguments": '{"count": 5}'})


def call(random, style):
    arguments = mutations.tree(random, ARGUMENTS, DONORS) if random.random() < 0.6 else ARGUMENTS
    if style == "xml":
        bare = {
            key: own if isinstance(own, str) else json.dumps(own) for key, own in arguments.items() if key != "name"
        }
        return xml_call("ship", **bare)
    if style not in SPEAKERS:
        return SPEAKER[style].reply([("ship", arguments)])
    members = [("name", "ship"), ("arguments", random.choice([arguments, arguments, json.dumps(arguments)]))]
    body = dict(random.sample(members, 2))
    body = mutations.tree(random, body, DONORS) if random.random() < 0.2 else body
    source = json.dumps(body, ensure_ascii=random.random() < 0.5, indent=random.choice([None, 1]))
    return f"<|tool_call|>[{source}]" if style == "list" else f"<tool_call>\n{source}\n</tool_call>"


def reply(random, style):
    parts = [random.choice(["", "Well.\n", "Hm</think>\n\n", "<think>Hm</think>", THOUGHTS.get(style, "")])]
    parts += [call(random, random.choice([style] * 30 + [*FAMILIES])) for _ in range(random.randint(1, 2))]
    text = "\n".join(parts)
    for _ in range(random.choice([0, 0, 1, 1, 2, 5])):
        text = mutations.spliced(random, text, mutations.WORDS + MARKUP)
    return text[:6000].encode(errors="replace").decode()


def pieces_of(random, tokenizer, text):
    """Ordinary tokens are joined at random, as a larger vocabulary would."""
    ids = tokenizer.encode(text, special=random.random() < 0.95) + [tokenizer.eos_id] * random.randint(0, 1)
    if random.random() < 0.1:
        ids = mutations.spliced(random, ids, [[random.randrange(tokenizer.size)]])
    stream, markers, share = (
        PieceStream(tokenizer, end_ids=tokenizer.stop_ids),
        {*tokenizer.markers.values()},
        random.random(),
    )
    pieces = []
    for piece in [*(piece for token in ids for piece in stream.push(token)), *stream.flush()]:
        if pieces and random.random() < share and not {piece.token, pieces[-1].token} & markers:
            piece = piece._replace(text=pieces.pop().text + piece.text)
        pieces.append(piece)
    return pieces


def checked_calls(events, tools, most):
    """Checks that each call names a tool, and has a JSON object that a client can read."""
    for event in events:
        event.text.encode()
    calls = [event for event in events if event.kind == "call"]
    assert len(calls) <= most and all(call.name in tools and isinstance(parse(call.text), dict) for call in calls)
    return calls


@contextmanager
def target(folder):
    def attempt(random):
        style, schema = random.choice([*SPEAKER]), mutations.tree(random, SCHEMA, DONORS)
        tools, most = {"ship": random.choice([SCHEMA, schema]), "ping": {}}, random.choice([1, 2**31])
        thinking = random.choice(["open", "possible", "closed", "closed", "never"])
        parser = ReplyParser(SPEAKER[style].dialect, thinking, tools, lambda count: count <= most)
        text = reply(random, style)
        try:
            events = [event for own in pieces_of(random, SPEAKER[style].tokenizer, text) for event in parser.push(own)]
            return "called" if checked_calls(events + parser.flush(), tools, most) else "text"
        except Exception as error:
            error.add_note(f"{style}, {thinking}: {text[:1500]!r}")
            raise

    yield attempt
