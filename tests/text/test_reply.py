import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from strata.text.calls import HELD_CHARACTERS
from strata.text.reply import ReplyParser
from strata.text.stream import Piece, PieceStream, TextStream
from tests.text.speakers import SHIP, SPEAKERS, Speaker, xml_call

SPEAKER = {style: Speaker(style) for style in SPEAKERS}
TOOLS = {"ship": SHIP, "ping": {}}
SHIPPED = ("ship", {"zip": "02134", "count": 5})
JSON_CALL = '{"name": "ship", "arguments": {"zip": "02134", "count": 5}}'
CALLS = {
    "xml": xml_call("ship", zip="02134", count=5),
    "json": f"<tool_call>\n{JSON_CALL}\n</tool_call>",
    "list": f"<|tool_call|>[{JSON_CALL}]",
    "untrained": f"<tool_call>\n{JSON_CALL}\n</tool_call>",
}


def events_of(reply, style="xml", thinking="closed", tools=TOOLS, width=1, **options):
    """`width` joins that many ordinary tokens into one, as a larger vocabulary would."""
    tokenizer = SPEAKER[style].tokenizer
    stream = PieceStream(tokenizer, end_ids=tokenizer.stop_ids)
    parser = ReplyParser(SPEAKER[style].dialect, thinking, tools, **options)
    ids = tokenizer.encode(reply) if isinstance(reply, str) else reply
    pieces = []
    for piece in [*(piece for token in ids for piece in stream.push(token)), *stream.flush()]:
        if piece.position % width and pieces and not {piece.token, pieces[-1].token} & {*tokenizer.markers.values()}:
            piece = piece._replace(text=pieces.pop().text + piece.text)
        pieces.append(piece)
    return [*(event for piece in pieces for event in parser.push(piece)), *parser.flush()]


def read(*arguments, **options):
    """Reasoning, content and calls, which may not depend on where tokens divide the text."""
    results = []
    for width in (1, 3, 7):
        texts, calls = {"reasoning": "", "content": ""}, []
        for event in events_of(*arguments, width=width, **options):
            if event.kind == "call":
                calls.append((event.text, ""))
            elif event.kind == "arguments":
                calls[-1] = (calls[-1][0], calls[-1][1] + event.text)
            elif event.kind == "called":
                calls[-1] = (calls[-1][0], json.loads(calls[-1][1]))
            else:
                texts[event.kind] += event.text
        results.append((*texts.values(), calls))
    assert results[0] == results[1] == results[2]
    return results[0]


def test_reasoning_is_divided_from_content():
    assert read("Let me see.\n</think>\n\n  Yes.\n", thinking="open") == ("Let me see.", "  Yes.\n", [])
    assert read("<think>\nHm 🦩\n</think>\n\nYes", "json", "possible") == ("Hm 🦩", "Yes", [])
    assert read("Still thinking \n", thinking="open") == ("Still thinking \n", "", [])
    assert read("A <think> tag</think>", "json", "possible") == ("", "A <think> tag</think>", [])
    assert read(CALLS["xml"] + "</think>No.", thinking="open") == (CALLS["xml"], "No.", [])


@pytest.mark.parametrize("style", ["xml", "json"])
def test_calls_that_end_the_turn_count_even_if_the_reasoning_was_left_open(style):
    call, end = CALLS[style], "<|im_end|>"
    assert read(f"Hm.\n\n{call}\n{call}\n{end}", style, "open") == ("Hm.", "", [SHIPPED] * 2)
    assert read(f"Say {call}? No.\n{call}{end}", style, "open") == (f"Say {call}? No.", "", [SHIPPED])
    for thought, ending in ((call, ""), (call[:30], end), (f"{call} or not", end), ("A <tool_call> tag", end)):
        assert read(thought + ending, style, "open") == (thought, "", [])

    parser, tokenizer = ReplyParser(SPEAKER[style].dialect, "open", TOOLS), SPEAKER[style].tokenizer
    events = [e for i in tokenizer.encode("<tool_call> is") for e in parser.push(Piece(1, i, tokenizer.decode([i])))]
    assert "".join(event.text for event in events) == "<tool_call> is"


def test_ordinary_tokens_that_spell_a_marker_only_quote_it():
    quoted = SPEAKER["xml"].tokenizer.encode("</think>" + CALLS["xml"], special=False)
    assert read(quoted, thinking="open") == ("</think>" + CALLS["xml"], "", [])
    assert read(quoted) == ("", "</think>" + CALLS["xml"], [])


@pytest.mark.parametrize("style", CALLS)
def test_calls_amid_text(style):
    call = CALLS[style]
    assert read(f"A < b.\n\n{call}\n{call}\nDone <tool", style) == ("", "A < b.Done <tool", [SHIPPED] * 2)
    assert read(call + call, style, most_calls=1) == ("", call.removeprefix("<|tool_call|>"), [SHIPPED])


@pytest.mark.parametrize("style", CALLS)
def test_what_is_no_declared_call_stays_text(style):
    for reply in (CALLS[style].replace("ship", "sink"), CALLS[style].replace("ship", "\n"), "<tool_call> is a tag"):
        assert read(f"So:\n{reply}\n", style) == ("", f"So:\n{reply}\n".replace("<|tool_call|>", ""), [])
    assert read(CALLS[style], style, tools={})[2] == []


@pytest.mark.parametrize("style", CALLS)
def test_a_call_cut_anywhere_is_whole_or_text(style):
    tokenizer = SPEAKER[style].tokenizer
    ids, whole = tokenizer.encode("Now.\n" + CALLS[style]), 0
    for cut in range(len(ids)):
        _, content, calls = read(ids[:cut], style)
        whole += bool(calls)
        assert calls == [SHIPPED] or (content, calls) == (tokenizer.decode(ids[:cut], special=False), [])
    assert 0 < whole < 14


@pytest.mark.parametrize("style", ["xml", "json"])
def test_a_long_call_flows_and_is_never_completed_for_the_model(style):
    long = "x" * 2 * HELD_CHARACTERS
    reply = CALLS[style].replace("02134", long)
    assert read(reply, style)[2] == [("ship", {"zip": long, "count": 5})]
    cut = reply[: reply.index("count") + 3]
    _, content, [(_, arguments)] = read(cut, style)
    assert arguments == f'{{"zip":"{long}"' and cut.endswith(content) and content.endswith("cou")

    parser = ReplyParser(SPEAKER[style].dialect, "closed", TOOLS)
    tokenizer = SPEAKER[style].tokenizer
    early = [parser.push(Piece(0, i, tokenizer.decode([i]))) for i in tokenizer.encode(cut)[: HELD_CHARACTERS + 99]]
    assert [(event.kind, event.text) for event in early[-1]] == [("arguments", "x")]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        *(({"type": "string"}, text, text) for text in ("02134", "1e5", "true", "", "  a\n    b\n", '"q" \\n')),
        ({"type": "string"}, "a</parameter>b</function> <", "a</parameter>b</function> <"),
        ({"type": "integer"}, "5.0", 5),
        ({"type": "integer"}, "1" * 30, int("1" * 30)),
        ({"type": "integer"}, "five", "five"),
        ({"type": "number"}, " 1e5", 1e5),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "array"}, "[1e999]", "[1e999]"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '[1, "a"]', [1, "a"]),
        ({"type": "object"}, '{"a": ', '{"a": '),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/code"}, "7", "7"),
        ({"$ref": "#/properties/x"}, "7", 7),
        ({}, "[7]", [7]),
        (True, "seven", "seven"),
    ],
)
def test_bare_values_take_the_type_of_their_schema(schema, text, value):
    tools = {"f": {"properties": {"x": schema}, "$defs": {"code": {"type": "string"}}}}
    [(_, arguments)] = read(xml_call("f", x=text), tools=tools)[2]
    assert arguments == {"x": value} and type(arguments["x"]) is type(value)


@pytest.mark.parametrize(
    ("style", "reply"),
    [
        ("xml", CALLS["xml"].replace("\n", "")),
        ("xml", CALLS["xml"].removesuffix("</tool_call>")),
        ("xml", CALLS["xml"].replace("</function>", "")),
        ("xml", CALLS["xml"].replace("</parameter>\n</function>", "</function>")),
        ("xml", CALLS["xml"].replace("=ship", '="ship"')),
        ("json", f"<tool_call>{JSON_CALL}"),
        ("json", CALLS["json"].replace("arguments", "parameters").replace("5}", '"5",}')),
        ("json", '<tool_call>{"name": "ship", "arguments": "{\\"zip\\": \\"02134\\", \\"count\\": 5}"}</tool_call>'),
        ("list", '<tool_call>[{"arguments": {"zip": "02134", "count": 5}, "name": "ship"}]'),  # as Granite 3.1 writes
        ("list", f"<|tool_call|>{JSON_CALL}"),
    ],
)
def test_near_misses_are_read(style, reply):
    assert read(reply, style) == ("", "", [SHIPPED])


@pytest.mark.parametrize(
    ("written", "value"),
    [
        (r"\ud83e\uDDA9", "🦩"),
        (r"\ud83e", r"\ud83e"),
        (r"\udda9\ud83e\ud83e\udda9\ud83e\n", "\\udda9\\ud83e🦩\\ud83e\n"),
    ],
)
def test_half_a_surrogate_pair_stays_text(written, value):
    assert read(CALLS["json"].replace("02134", written), "json")[2] == [("ship", {"zip": value, "count": 5})]


def test_json_values_are_mended_and_typed():
    reply = '<|tool_call|>[{"name": "ping"}, {"name": "ship", "arguments": {"zip": 94105, "x": "\\d\n\\ud83e\\udda9"}}]'
    assert read(reply, "list") == ("", "", [("ping", {}), ("ship", {"zip": "94105", "x": "\\d\n🦩"})])


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('a"\\\n{}[],: <é🦩', max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('k"}', max_size=2), inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(st.sampled_from("abc"), VALUES), st.sampled_from([None, 2]))
def test_any_arguments_come_back_as_they_were_written(arguments, indent):
    call = json.dumps({"name": "f", "arguments": arguments}, indent=indent)
    assert read(f"<tool_call>{call}</tool_call>", "json", tools={"f": {}}) == ("", "", [("f", arguments)])
    schema = {"properties": {key: {"type": "string"} for key, value in arguments.items() if isinstance(value, str)}}
    bare = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    assert read(xml_call("f", **bare), tools={"f": schema}) == ("", "", [("f", arguments)])


SCRAPS = ["<tool_call>", "</tool_call>", "<function=ship>", "<parameter=zip>", "</parameter>", "</function>", "\n"]
SCRAPS += ['{"name":', '"ship"', ',"arguments":', "{", "}", "[", "]", '"', "\\", ",", "a", "<"]


@given(st.lists(st.sampled_from(SCRAPS), max_size=14).map("".join), st.sampled_from(list(SPEAKERS)))
def test_any_markup_is_a_call_or_is_kept(reply, style):
    _, content, calls = read(reply, style)
    assert all(isinstance(arguments, dict) for _, arguments in calls) and (calls or content == reply)


TOKENS = [*"a.\n🦩".encode(), *range(256, SPEAKER["xml"].tokenizer.size)]


@given(st.lists(st.sampled_from(TOKENS), max_size=12), st.lists(st.sampled_from(["a.", "\n\n", "ink", "\ufffd"])))
def test_pieces_are_the_streams_text_with_every_token_once(ids, stops):
    tokenizer = SPEAKER["xml"].tokenizer
    text, pieces = TextStream(tokenizer, stops), PieceStream(tokenizer, stops)
    expected, found, read_ids = "", [], []
    for token in ids:
        expected += text.push(token)
        found += pieces.push(token)
        read_ids.append(token)
        if text.stopped:
            break
    found += pieces.flush()
    assert "".join(piece.text for piece in found) == expected + text.flush() and pieces.stop == text.stop
    assert [(piece.position, piece.token) for piece in found] == list(enumerate(read_ids))
