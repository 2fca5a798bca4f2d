"""Replies in each call format, and what the parser reads from them."""

import json

from strata.text.reply import ReplyParser
from strata.text.stream import PieceStream
from tests.text.speakers import FAMILIES, SHIP, Speaker

SPEAKER = {style: Speaker(style) for style in FAMILIES}
QUOTABLE = [style for style in FAMILIES if SPEAKER[style].dialect.calls.quotable]
END = "<|im_end|>"
TOOLS = {"ship": SHIP, "ping": {}}
SHIPPED = ("ship", {"zip": "02134", "count": 5})
JSON_CALL = '{"name": "ship", "arguments": {"zip": "02134", "count": 5}}'
CALLS = {style: speaker.reply([SHIPPED]) for style, speaker in SPEAKER.items()}
CALLS["json"] = CALLS["untrained"]
THOUGHTS = {  # the reasoning "Hm." in the formats that have channels, up to where the answer begins
    "harmony": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
    "gemma4": "<|channel>thought\nHm.\n<channel|>",
}

_ZIP, _COUNT = ({"properties": {key: SHIP["properties"][key]}, "required": [key]} for key in ("zip", "count"))
ROOTS = {  # each allows what SHIP allows
    "$ref": {"$ref": "#/$defs/a~1b", "$defs": {"a/b": SHIP}},
    "allOf": {"allOf": [_ZIP, {"$ref": "#/definitions/count"}], "definitions": {"count": _COUNT}},
    "oneOf": {"type": "object", "oneOf": [SHIP, {"properties": {"id": {"const": 1}}, "required": ["id"]}]},
    "beside properties": _ZIP | {"anyOf": [_COUNT]},
}


def pieces_of(reply, tokenizer, joins=lambda position: False):
    """Where `joins` says so, an ordinary token is joined to the one before, as a larger vocabulary would have it."""
    stream, markers = PieceStream(tokenizer, end_ids=tokenizer.stop_ids), {*tokenizer.markers.values()}
    ids = tokenizer.encode(reply) if isinstance(reply, str) else reply
    pieces = []
    for piece in [*(piece for token in ids for piece in stream.push(token)), *stream.flush()]:
        if pieces and joins(piece.position) and not {piece.token, pieces[-1].token} & markers:
            piece = piece._replace(text=pieces.pop().text + piece.text)
        pieces.append(piece)
    return pieces


def parse(pieces, dialect, thinking="closed", tools=TOOLS, **options):
    """Reasoning, content and calls."""
    parser = ReplyParser(dialect, thinking, tools, **options)
    events = [*(event for piece in pieces for event in parser.push(piece)), *parser.flush()]
    # Log-probabilities are listed by piece, and must spell the text.
    assert all(event.piece and event.piece.text == event.text for event in events if event.kind != "call")
    texts = ["".join(event.text for event in events if event.kind == kind) for kind in ("reasoning", "content")]
    return *texts, [(event.name, json.loads(event.text)) for event in events if event.kind == "call"]


def read(reply, style="xml", thinking="closed", widths=(1, 3, 7), **options):
    """What `parse` gives, which may not depend on where tokens divide the text."""
    speaker = SPEAKER[style]
    splits = [pieces_of(reply, speaker.tokenizer, width.__rmod__) for width in widths]
    first, *others = [parse(pieces, speaker.dialect, thinking, **options) for pieces in splits]
    assert all(other == first for other in others)
    return first


def shown(reply, style):
    """All of a reply as text, which leaves out control markers and the opening of plain text."""
    tokenizer = SPEAKER[style].tokenizer
    text = tokenizer.decode(tokenizer.encode(reply) if isinstance(reply, str) else reply, special=False)
    return text.removeprefix(SPEAKER[style].dialect.calls.answer_opening)
