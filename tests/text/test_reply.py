import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from strata.text.calls.cursor import Cursor
from strata.text.parsing import tool_parser
from strata.text.reply import ReplyParser
from strata.text.stream import Piece, PieceStream, TextStream
from tests.text.reading import CALLS, END, JSON_CALL, QUOTABLE, ROOTS, SHIPPED, SPEAKER, TOOLS, read, shown
from tests.text.speakers import FAMILIES, xml_call

PING = ("ping", {})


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


@pytest.mark.parametrize("style", ["xml", "json", "deepseek"])
def test_a_call_that_was_only_weighed_is_not_made(style):
    call, ping = CALLS[style], SPEAKER[style].reply([PING])
    for thought in (
        f"Either {call} or else {ping}",
        f"Either {call}\n{ping}",
        f"I could run {call}",
        f"Like so:\n```xml\n{call}",
        f"Like so:\n> {call}",
        f"First\n{call} and also {ping}",
        f"Next:\n{call}\n{call.replace('ship', 'sink')}",
        f"Next:\n{call.replace('ship', 'sink')}\n{call}",
    ):
        assert read(thought + END, style, "open") == (thought, "", [])


@pytest.mark.parametrize("style", ["xml", "json"])
@pytest.mark.parametrize(("thinking", "lead"), [("closed", ""), ("possible", "\n"), ("closed", "Wait.\n")])
def test_a_call_in_reasoning_that_the_model_opens_late_is_not_made(style, thinking, lead):
    weighed = f"{lead}<think>\nPerhaps\n{CALLS[style]}\nor not.\n</think>"
    assert read(weighed + END, style, thinking) == ("", weighed, [])
    assert read(f"{weighed}\n{SPEAKER[style].reply([PING])}", style, thinking) == ("", weighed, [PING])


def test_an_opening_marker_in_a_sentence_or_a_value_hides_no_call():
    first = xml_call("ship", zip="<think>")
    assert read(f"A <think> tag.\n{first}\n{CALLS['xml']}")[2] == [("ship", {"zip": "<think>"}), SHIPPED]


@pytest.mark.parametrize(
    "thought",
    [
        "The tag `</think>` ends it.",
        "Both ``<think>x</think>`` and `</think> y`.",
        "So:\n```\n</think>\n```\nand on.",
        "So:\n```\n<think>\nHm\n</think>\n\nYes\n```",
    ],
)
def test_a_closing_marker_in_code_is_a_quotation(thought):
    assert read(f"{thought}\n</think>\n\nYes", thinking="open") == (thought, "Yes", [])


@pytest.mark.parametrize("thought", ["A `stray", "Press `", "`a`", "it`s", "```py\nunclosed", "`a\nb"])
@pytest.mark.parametrize("answer", ["\n\nYes", "Yes", "\n\n`yes`", ""])
def test_a_stray_backtick_does_not_swallow_the_answer(thought, answer):
    assert read(f"{thought}</think>{answer}{END}", thinking="open") == (thought, answer.strip(), [])


def test_mistrals_reasoning_has_markers_of_its_own():
    assert read(f"[THINK]Hm[/THINK]Now.{CALLS['devstral']}", "devstral", "possible") == ("Hm", "Now.", [SHIPPED])


@pytest.mark.parametrize("style", FAMILIES)
def test_calls_amid_text(style):
    speaker = SPEAKER[style]
    assert read(speaker.reply([SHIPPED, PING]), style) == ("", "", [SHIPPED, PING])
    reply = speaker.reply([SHIPPED, PING], "A < b.\n\n") + "\nDone <tool"
    assert read(reply, style) == ("", "A < b.\nDone <tool", [SHIPPED, PING])


@pytest.mark.parametrize("style", FAMILIES)
def test_one_call_that_cannot_be_given_leaves_all_as_text(style):
    speaker = SPEAKER[style]
    for calls in ([("sink", {})], [SHIPPED, ("sink", {})], [("sink", {}), SHIPPED], [("\n", {})]):
        reply = speaker.reply(calls, "So:\n")
        assert read(reply, style) == ("", shown(reply, style), [])
    reply = speaker.reply([SHIPPED, PING], "So:\n")
    assert read(reply, style, tools={}) == ("", shown(reply, style), [])
    assert read(reply, style, accept_calls=lambda count: count == 1) == ("", shown(reply, style), [])


@pytest.mark.parametrize("style", FAMILIES)
def test_calls_cut_anywhere_are_whole_or_text(style):
    tokenizer = SPEAKER[style].tokenizer
    ids, whole = tokenizer.encode(SPEAKER[style].reply([SHIPPED, PING], "Now.\n")), 0
    for cut in range(len(tokenizer.encode(SPEAKER[style].dialect.calls.answer_opening + "Now.\n")), len(ids) + 1):
        _, content, calls = read(ids[:cut], style, widths=[1])
        whole += bool(calls)
        text = re.sub(r"<\|end\|>(<\|start\|>[a-z]*(<\|channel\|>)?)?$", "", shown(ids[:cut], style))  # a bare header
        assert (content, calls) in [("Now.", [SHIPPED]), ("Now.", [SHIPPED, PING]), (text, [])]
    assert 0 < whole < (15 if "harmony" in style else 14)


@pytest.mark.parametrize("style", QUOTABLE)
def test_a_call_in_code_is_a_quotation(style):
    call = SPEAKER[style].reply([SHIPPED], "Like so:\n").partition("Like so:\n")
    for before, after in (("```\n", "\n```"), ("~~~~ xml\n", "\n~~~~"), ("````\n```\n", "")):
        reply = "".join([*call[:2], before, call[2], after])
        assert read(reply, style) == ("", shown(reply, style), [])
    mentions = f"```\n~~~\n```\nI write `{SPEAKER[style].dialect.calls.openings[0]}` next.\n"
    assert read(SPEAKER[style].reply([SHIPPED], mentions), style)[2] == [SHIPPED]


@pytest.mark.parametrize(
    "text",
    [
        "```markdown\n# Use\n```sh\nls\n```\n```\n",
        "Run it (```ls```), or press ` twice.\n",
        'See:```py\nfence = "```"\n```',
        "1. ```c++\nx\n\n```\n",
        "It answers in ```json fences.\nI will strip them.\n",
        "It begins with ```json.\n",
        "x = y / 0\n    ~~~^~~\n",
        'I use <tool_call>, and "</tool_call>" too.',
    ],
)
def test_a_call_counts_after_code_and_after_mentions_of_its_tags(text):
    assert read(text + CALLS["xml"]) == ("", text.strip(), [SHIPPED])


@pytest.mark.parametrize("line", ['r"```(?:json)?"', 'f"```{name}"', '"```\\n"', "/```/g", "# strip the ``` too"])
@pytest.mark.parametrize("opening", ["So:\n```py", "So:```py"])
def test_code_that_handles_fences_does_not_close_its_own(opening, line):
    code = f"{opening}\n{line}\n"
    assert read(f"{code}```\n{CALLS['xml']}") == ("", f"{code}```", [SHIPPED])
    assert read(code + CALLS["xml"]) == ("", code + CALLS["xml"], [])


def test_alternatives_that_multiply_leave_a_value_untyped_at_once():
    choice = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    assert read(xml_call("f", x=7), tools={"f": {"properties": {"x": {"allOf": [choice] * 40}}}})[2] == [
        ("f", {"x": 7})
    ]


def test_a_call_may_start_at_its_function():
    bare = CALLS["xml"].removeprefix("<tool_call>\n")
    for reply in (bare, bare.removesuffix("\n</tool_call>")):
        assert read(f"Let me see.\n\n{reply}") == ("", "Let me see.", [SHIPPED])
        assert read(f"```\n{reply}\n```") == ("", f"```\n{reply}\n```", [])


@pytest.mark.parametrize(
    "reply",
    [
        '{"name": "Ann", "age": 5}',
        '{"name": "ship"}',
        '{"name": "ship", "description": "Ships", "parameters": {"type": "object"}}',
        'You could send {"name": "ship", "parameters": {}}',
        "<|python_tag|>print(1)",
    ],
)
def test_llamas_other_json_is_an_answer(reply):
    assert read(reply + END, "llama3") == ("", shown(reply, "llama3"), [])


@pytest.mark.parametrize(("style", "head"), [("functionary3.1", "<|python_tag|>"), ("functionary3.2", "python\n")])
def test_functionarys_python_tool_takes_raw_code(style, head):
    tools = {"python": {"properties": {"code": {"type": "string"}}}}
    for written in ("print(1)", '{"code": "print(1)"}'):
        assert read(head + written + END, style, tools=tools)[2] == [("python", {"code": "print(1)"})]
    assert read(head + "print(", style, tools=tools)[2] == []


def test_text_is_held_back_only_while_it_may_be_a_call():
    def held(reply, style="xml", thinking="closed"):
        parser, tokenizer = ReplyParser(SPEAKER[style].dialect, thinking, TOOLS), SPEAKER[style].tokenizer
        for position, token in enumerate(tokenizer.encode(reply)):
            parser.push(Piece(position, token, tokenizer.decode([token], special=False)))
        return "".join(event.text for event in parser.flush())

    assert held("A <b> tag") == held("<tool_call> is") == held('{"name": "Ann"}', "llama3") == ""
    assert held(CALLS["xml"] + " or so I might, but first I think on and on.", thinking="open") == ""
    assert held("A <fun") == " <fun"


@pytest.mark.parametrize(
    ("style", "thinking", "reply", "calls"),
    [
        ("xml", "closed", lambda n: CALLS["xml"].replace("</parameter>", "</parameter>" + "\n" * n), 1),
        ("xml", "closed", lambda n: xml_call("ship", zip="<" * n), 1),
        ("xml", "open", lambda n: xml_call("ship", zip="x" * n), 1),
        ("xml", "open", lambda n: "x\n<function=ping>\n<parameter=a>\n" * (n // 30), 0),
        ("xml", "closed", lambda n: xml_call("ping") * (n // 40), None),
        ("untrained", "closed", lambda n: "<" * n, 0),
        ("untrained", "closed", lambda n: "<tool_call>" + " " * n, 0),
        ("json", "closed", lambda n: CALLS["json"].replace("5", str([1] * (n // 3))), 1),
        ("llama3", "closed", lambda n: '{"name": [\n' * (n // 10), 0),
    ],
)
def test_the_work_is_linear(monkeypatch, style, thinking, reply, calls):
    """It counts the characters that are gathered for reading, and those that are passed in search of calls."""
    work, read_more = [], tool_parser.ToolCallParser._read

    class Counting(Cursor):
        def __init__(self, text, at, **options):
            super().__init__(text, at, **options)
            cursors.append((self, at))

    def counted(self, **options):
        work.append(sum(map(len, self._undecided)))
        read_more(self, **options)

    cursors = []
    monkeypatch.setattr(tool_parser, "Cursor", Counting)
    monkeypatch.setattr(tool_parser.ToolCallParser, "_read", counted)
    text = reply(10_000)
    found = read(text + END, style, thinking, widths=[1])[2]
    assert len(found) == (text.count("ping") if calls is None else calls)
    assert sum(work) + sum(cursor.at - start for cursor, start in cursors) < 40 * len(text)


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
        ({}, "'a', 'b'", "'a', 'b'"),
        ({"type": "array"}, "['red', 'blue']", ["red", "blue"]),
        ({"type": "array"}, r"""['it\'s', "\\", '\xe9', None,]""", ["it's", "\\", "é", None]),
        ({"type": "object"}, "{'bold': True}", {"bold": True}),
        ({"type": "string"}, "['red']", "['red']"),
        ({"type": "array", "items": {"$ref": "#/$defs/code"}}, "[90210, 1.10]", ["90210", "1.10"]),
        ({"properties": {"n": {"type": "integer"}}}, '{"n": "5"}', {"n": 5}),
        ({"allOf": [{"type": ["string", "integer"]}, {"type": "string"}]}, "7", "7"),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": "string"}, "Use `<parameter=p>`.", "Use `<parameter=p>`."),
        ({"type": "string"}, f"So:\n{CALLS['xml']}\nOK", f"So:\n{CALLS['xml']}\nOK"),
        (True, "seven", "seven"),
    ],
)
def test_bare_values_take_the_type_of_their_schema(schema, text, value):
    tools = {"f": {"properties": {"x": schema}, "$defs": {"code": {"type": "string"}}}}
    [(_, arguments)] = read(xml_call("f", x=text), tools=tools)[2]
    assert arguments == {"x": value} and type(arguments["x"]) is type(value)


@pytest.mark.parametrize("style", ["xml", "json"])
@pytest.mark.parametrize("schema", ROOTS.values(), ids=ROOTS)
def test_a_schemas_root_may_refer_on_or_offer_a_choice(style, schema):
    reply = SPEAKER[style].reply([("ship", {"zip": 90210, "count": "5"})])
    assert read(reply, style, tools={"ship": schema})[2] == [("ship", {"zip": "90210", "count": 5})]


def test_the_alternative_that_fits_gives_the_types():
    def variant(kind, code):
        return {"properties": {"kind": {"const": kind}, "code": {"type": code}}}

    tools = {"f": {"oneOf": [variant("zip", "string"), variant("pin", "integer")]}}
    for kind, code in (("zip", "90210"), ("pin", 90210)):
        assert read(xml_call("f", code=90210, kind=kind), tools=tools)[2] == [("f", {"code": code, "kind": kind})]


@pytest.mark.parametrize(
    ("style", "reply"),
    [
        ("xml", CALLS["xml"].replace("count", "zip")),
        ("json", CALLS["json"].replace("count", "zip")),
        ("json", '<tool_call>{"name": "ship", "zip": "02134"}</tool_call>'),
        ("json", '<tool_call>{"name": "ship", "arguments": ["02134"]}</tool_call>'),
        ("json", CALLS["json"].replace("5", "NaN")),
        ("json", CALLS["json"].replace("5", "[" * 200 + "]" * 200)),
    ],
)
def test_a_call_whose_arguments_are_in_doubt_stays_text(style, reply):
    assert read(reply, style) == ("", reply, [])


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
        ("llama3", "<|python_tag|>" + CALLS["llama3"]),
        ("llama3", json.dumps({"type": "function", "name": "ship", "parameters": SHIPPED[1]}, indent=2)),
        ("nemo", f"[TOOL_CALLS] [{JSON_CALL}]"),
        ("nemo", '[TOOL_CALLS]ship{"zip": "02134", "count": 5}'),
        *(("mistral", CALLS[style]) for style in ("nemo", "devstral")),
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


@given(st.lists(st.sampled_from(SCRAPS), max_size=14).map("".join), st.sampled_from(list(FAMILIES)))
def test_any_markup_is_a_call_or_is_kept(reply, style):
    _, content, calls = read(reply, style)
    assert all(isinstance(arguments, dict) for _, arguments in calls) and (calls or content == shown(reply, style))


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


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"anyOf": [{"enum": ["None", "Low"]}, {"type": "null"}]}, "None", "None"),
        ({"anyOf": [{"enum": ["Low"]}, {"type": "null"}]}, "None", None),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"pattern": "^[0-9]{5}$"}, "90210", "90210"),
        ({"type": "STRING"}, "90210", "90210"),
    ],
)
def test_a_string_is_known_by_more_than_its_type(schema, written, value):
    for parameters in ({"properties": {"a": schema}}, {"patternProperties": {"^a": schema}}):
        assert read(xml_call("f", a=written), tools={"f": parameters})[2] == [("f", {"a": value})]


def test_the_layout_of_xml_is_never_taken_for_a_part_of_a_value():
    assert read(CALLS["xml"].replace("\n", "\r\n")) == ("", "", [SHIPPED])
    assert read(CALLS["xml"].replace("\n<parameter", "\n  <parameter")) == ("", "", [SHIPPED])
    indented = CALLS["xml"].replace("\n", "\n    ")
    assert read(indented) == ("", indented, [])
