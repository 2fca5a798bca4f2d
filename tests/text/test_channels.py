"""What harmony and Gemma 4 have beyond the other formats: channels, headers, and Gemma's own values."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strata.serve.request import Tool
from tests.text.reading import CALLS, SHIPPED, SPEAKER, THOUGHTS, read, shown
from tests.text.speakers import SHIP, Speaker
from tests.text.test_guide import admits, allowed, answers, forced, guide, steered, wander

ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
PREAMBLE, NEXT = "<|channel|>commentary<|message|>", "<|end|><|start|>assistant"
ARGUMENTS = json.dumps(SHIPPED[1])
GEMMA = SPEAKER["gemma4"]


def gemma_call(members):
    """A call of `f`, where ' stands for the mark around a string."""
    return "<|tool_call>call:f{" + members.replace("'", '<|"|>') + "}<tool_call|>"


@pytest.mark.parametrize(
    ("reply", "reasoning", "content"),
    [
        (f"{ANALYSIS}Hm 🦩{NEXT}{FINAL}Yes.\n<|return|>", "Hm 🦩", "Yes.\n"),
        (f"{FINAL}to<|return|>", "", "to"),
        (f"{ANALYSIS}One.{NEXT}{ANALYSIS}Two.{NEXT}{FINAL}Yes.", "One.\n\nTwo.", "Yes."),
        (f"{PREAMBLE}Wait.{NEXT}{ANALYSIS}Hm.{NEXT}{FINAL}Yes.<|end|>", "Hm.", "Wait.\n\nYes."),
        (f"{ANALYSIS}```\nopen `{NEXT}{FINAL}`x`", "```\nopen `", "`x`"),
        (f"<|channel|>commentary to=assistant{ANALYSIS}Hm.{NEXT}<|channel|>commentary{FINAL}Yes.", "Hm.", "Yes."),
        (f"{ANALYSIS}Hm.<|end|>{FINAL}Yes.", "Hm.", "Yes."),
        ("<|channel|>final <|constrain|>JSON<|message|>{}", "", "{}"),
        ("No header.", "", "No header."),
    ],
)
@pytest.mark.parametrize("tools", [{}, {"ship": SHIP}])
def test_harmonys_channels_divide_a_reply(reply, reasoning, content, tools):
    assert read(reply, "harmony", "possible", tools=tools) == (reasoning, content, [])


@pytest.mark.parametrize(
    ("thinking", "reply", "reasoning", "content"),
    [
        ("possible", "<|channel>thought\nHm 🦩\n<channel|>Yes.<turn|>", "Hm 🦩", "Yes."),
        ("possible", "<|channel><|channel>thought\nHm `<channel|>`x`", "Hm `", "`x`"),
        ("open", "Hm.<channel|>Yes.", "Hm.", "Yes."),
        ("closed", "Yes.<|channel>thought\n<channel|>", "", "Yes."),
        ("closed", "Yes.<|channel>thought\nOr not.<channel|>No.<channel|>", "Or not.", "Yes.\n\nNo."),
        ("closed", "A <|channel>name", "", "A <|channel>name"),
    ],
)
def test_gemmas_thought_channel_divides_a_reply(thinking, reply, reasoning, content):
    assert read(reply, "gemma4", thinking, tools={}) == (reasoning, content, [])


@pytest.mark.parametrize("rest", [" so on.", "\n\njson", ""])
def test_more_messages_may_follow_an_answer_that_the_prompt_began(rest):
    assert read(f"{rest}<|end|>", "harmony") == ("", rest, [])
    assert read(f"{rest}{NEXT}{ANALYSIS}Hm.{NEXT}{CALLS['harmony']}", "harmony") == ("Hm.", rest, [SHIPPED])


@pytest.mark.parametrize("style", THOUGHTS)
def test_a_reply_that_is_cut_anywhere_shows_no_header(style):
    speaker = SPEAKER[style]
    ids = speaker.tokenizer.encode(THOUGHTS[style] + speaker.dialect.calls.answer_opening + "Yes.")
    for cut in range(len(ids) + 1):
        reasoning, content, _ = read(ids[:cut], style, "possible", widths=[1])
        assert "Hm.\n".startswith(reasoning) and "Yes.".startswith(content)
    assert (reasoning, content) == ("Hm.", "Yes.")


@pytest.mark.parametrize("style", THOUGHTS)
def test_markers_count_even_in_code_and_ordinary_tokens_never_do(style):
    speaker, lead = SPEAKER[style], SPEAKER[style].dialect.calls.answer_opening
    assert read(speaker.reply([SHIPPED], "```\nso `"), style) == ("", "```\nso `", [SHIPPED])

    quotation = THOUGHTS[style] + speaker.reply([("ship", {"zip": 1})], "Like so: ")
    spelled = speaker.tokenizer.encode(lead) + speaker.tokenizer.encode(quotation, special=False)
    call = speaker.tokenizer.encode(speaker.reply([SHIPPED], ".").removeprefix(lead))
    assert read(spelled + call, style, "possible") == ("", quotation + ".", [SHIPPED])
    strict = guide(style, tools=[Tool(name="ship", parameters=SHIP, strict=True)])
    assert strict.masks(spelled) == [None] * (len(spelled) + 1)


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.ship <|constrain|>json",
        "<|channel|>commentary to=functions.ship<|constrain|>json",
        "<|channel|>analysis to=functions.ship",
        " to=functions.ship<|channel|>commentary json",
        " to=functions.ship<|channel|>analysis",
        "<|channel|>commentary to=functions.ship<|channel|>commentary code",
        "<|channel|>commentary to=ship",
    ],
)
def test_harmonys_recipient_may_stand_before_or_after_any_channel(header):
    reply = f"{ANALYSIS}Hm.{NEXT}{PREAMBLE}Now.{NEXT}{header}<|message|>{ARGUMENTS}<|call|>"
    assert read(reply, "harmony", "possible") == ("Hm.", "Now.", [SHIPPED])
    assert read(f"{header}<|message|>{ARGUMENTS}<|call|>", "harmony", "possible") == ("", "", [SHIPPED])


@pytest.mark.parametrize(
    "reply",
    [
        "<|channel|>analysis to=browser.search code<|message|>{}",
        " to=functions.ping<|channel|>commentary to=functions.ship<|message|>{}",
        "<|channel|>commentary <|constrain|>to=functions.ping json<|message|>{}",
        "<|channel|>commentary<|message|> to=functions.ping {}",
        "<|channel|>commentary to=functions.ping<|message|>now",
    ],
)
def test_a_message_to_a_doubtful_recipient_stays_text(reply):
    assert read(reply, "harmony", "possible") == ("", reply, [])


# It has the habits of Gemma 4's template: turns that end in a line break, parts for images, and names that it skips.
GEMMAS_HABITS = """{# <|tool_call> #}
{%- for tool in tools or [] %}{{ tool.function.name }}
  {%- for name in tool.function.parameters.properties | sort if name not in ['description', 'type'] %},{{ name }}
  {%- endfor %}
{%- endfor %}
{%- for m in messages %}
  {{- '<|turn>' + m.role + '\\n' + (m.content if m.content is string else 'image') + '<turn|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|turn>model\\n' }}{% endif %}"""
GREETING, GREETED = [{"role": "user", "content": "Hi"}], "<|turn>user\nHi<turn|>\n<|turn>model\n"


def test_gemmas_template_may_know_of_images():
    assert Speaker("gemma4", GEMMAS_HABITS).template.render(GREETING) == GREETED


def test_gemma_is_told_of_parameters_that_are_named_like_keywords():
    properties = {name: {"type": "string"} for name in ("type_id", "type", "description", "command")}
    tools = [{"type": "function", "function": {"name": "run", "parameters": {"properties": properties}}}]
    prompt = Speaker("gemma4", GEMMAS_HABITS).template.render(GREETING, tools=tools)
    assert prompt == "run,command,description,type,type_id" + GREETED


def test_gemma_may_call_without_closing_its_thought():
    assert read(f"<|channel>thought\nHm.{CALLS['gemma4']}<|tool_response>", "gemma4", "possible") == (
        "Hm.",
        "",
        [SHIPPED],
    )


def test_gemma_may_call_in_its_second_thought_too():
    reply = f"<|channel>thought\n<channel|>Now.<|channel>thought\nHm.{CALLS['gemma4']}<|tool_response>"
    assert read(reply, "gemma4", "possible") == ("Hm.", "Now.", [SHIPPED])


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('a"\\\n{}[],: <é🦩', max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('k"}: [', max_size=2), inner, max_size=3),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def any_arguments():
    return answers("gemma4", tools=[Tool(name="f")], must_call=True)


@settings(max_examples=settings().max_examples // 2)
@given(arguments=st.dictionaries(st.sampled_from(["a", "B", "c d", "e[0]"]), VALUES))
def test_gemmas_values_come_back_as_they_were_written(any_arguments, arguments):
    call = GEMMA.dialect.calls.write([{"name": "f", "arguments": arguments}])
    assert read(call, "gemma4", tools={"f": {}}) == ("", "", [("f", arguments)])
    assert admits(any_arguments()[0], call) or '<|"|>:' in call  # a key that no schema names has no marks


def test_only_the_marker_ends_one_of_gemmas_strings():
    value = 'x<|"|>,b:<|"|><tool_call|>'
    before, after = (GEMMA.tokenizer.encode(half) for half in gemma_call("a:'VALUE'").split("VALUE"))
    ids = before + GEMMA.tokenizer.encode(value, special=False) + after
    assert read(ids, "gemma4", tools={"f": {}}) == ("", "", [("f", {"a": value})])


@pytest.mark.parametrize("members", ["a: 'x',\n b: [None, ],", '"a":"x",\'b\':[null]'])
def test_gemmas_near_misses_are_read(members):
    assert read(gemma_call(members), "gemma4", tools={"f": {}})[2] == [("f", {"a": "x", "b": [None]})]


@pytest.mark.parametrize("members", ["a:x", "a:'x,b:'y'", "a:x',b:'y'", "a:''x'", "a:1,a:2", "a,b:1", "a:" + "[" * 200])
def test_gemmas_doubtful_values_stay_text(members):
    assert read(gemma_call(members), "gemma4", tools={"f": {}}) == ("", shown(gemma_call(members), "gemma4"), [])


TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/properties/x"}}}}
PAIR = {"type": "array", "prefixItems": [{"type": "string"}, {"type": "integer"}], "items": False, "minItems": 1}
SORTED = {"type": "object", "properties": {key: {"type": "null"} for key in "cBa"}, "required": ["B"]}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "maxLength": 2}, ["''", "'\"\n'"], ["'abc'", '"a"', "5"]),
        ({"type": ["number", "null"], "minimum": 1}, ["1.5", "null"], ["0", "'1'", "true"]),
        ({"enum": ["a", 2, [1], {"k": "v"}]}, ["'a'", "2", "[1]", "{k:'v'}"], ["'b'", "1", "[]"]),
        ({"type": "array", "minItems": 2, "maxItems": 3}, ["[1,'a']", "[[],{},1]"], ["[1]", "[1,2,3,4]", "[1,2,]"]),
        ({"type": "array", "maxItems": 0}, ["[]"], ["[1]"]),
        (PAIR, ["['a']", "['a',1]"], ["[]", "[1]", "['a',1,1]"]),
        (SORTED, ["{B:null}", "{a:null,B:null,c:null}"], ["{}", "{a:null}", "{,B:null}", "{B:null,d:null}"]),
        (TREE, ["{}", "{kids:[{kids:[]},{}]}"], ["{kids:[1]}"]),
        ({"type": "object", "additionalProperties": {"type": "integer"}}, ["{}", "{p:1,q r:2}"], ["{p:'a'}"]),
    ],
)
def test_gemmas_values_are_held_to_their_schema(schema, good, bad):
    constraint = forced("gemma4", f={"properties": {"x": schema}})
    assert [value for value in good + bad if admits(constraint, gemma_call(f"x:{value}"))] == good


@pytest.mark.parametrize("style", THOUGHTS)
@pytest.mark.parametrize("fields", [{"schema": {"type": "integer"}}, {"gbnf": 'root ::= "1" [0-9]'}])
def test_a_format_follows_one_block_of_reasoning_or_none(style, fields):
    thought, lead = THOUGHTS[style], SPEAKER[style].dialect.calls.answer_opening
    constraint = guide(style, "possible", **fields)
    assert admits(constraint, thought + lead + "12") and admits(constraint, lead + "12")
    for wrong in (thought, thought + lead + "x", thought + thought + lead + "12", thought[:13] + lead + "12"):
        assert not admits(constraint, wrong)
    assert not admits(guide(style, "closed", **fields), thought + lead + "12")


@pytest.mark.parametrize("style", THOUGHTS)
def test_calls_are_constrained_after_reasoning(style):
    tools, reply = [Tool(name="ship", parameters=SHIP, strict=True)], THOUGHTS[style] + CALLS[style]
    for must_call in (True, False):
        answer = answers(style, "possible", tools=tools, must_call=must_call)
        assert steered(answer(), reply, style) == ("", [SHIPPED])
        assert not admits(answer()[0], reply.replace("5", "x"))


@pytest.mark.parametrize("style", THOUGHTS)
def test_a_budget_closes_the_channel_for_good(style):
    tokenizer, form = SPEAKER[style].tokenizer, SPEAKER[style].dialect.reasoning
    limited, ids = guide(style, "possible", thinking_budget=3), tokenizer.encode(form.opening + "abc")
    for token in ids:
        limited.accept(token)
    while ids[-1] != tokenizer.markers[form.close]:
        ids += allowed(limited.masks([])[0])
        limited.accept(ids[-1])
    assert read(ids, style, "possible")[0].startswith("abc\n\nI am out of time")
    assert admits(limited, form.bridge + SPEAKER[style].dialect.calls.answer_opening + "An analysis.")
    assert not admits(limited, form.bridge + form.opening + "a")


@pytest.mark.parametrize("style", THOUGHTS)
def test_a_budget_holds_where_the_prompt_has_closed_the_channel(style):
    thought, answer = THOUGHTS[style], SPEAKER[style].dialect.calls.answer_opening + "Yes."
    none, little, enough = (guide(style, "closed", thinking_budget=budget) for budget in (0, 1, 9))
    assert admits(none, answer) and admits(none, CALLS[style]) and admits(enough, thought + answer)
    assert not admits(none, thought + answer) and not admits(little, thought + answer)


@pytest.mark.parametrize("style", THOUGHTS)
def test_drafts_may_span_a_header(style):
    tokenizer = SPEAKER[style].tokenizer
    answer = answers(style, "possible", tools=[Tool(name="f")], schema={"type": "boolean"}, thinking_budget=2)
    replies = [wander(answer()[0], tokenizer, seed) for seed in range(3)]
    replies += [tokenizer.encode(THOUGHTS[style].replace("Hm.", "").replace("\n", ""))]
    for ids in replies:
        plain, drafting, expected = answer()[0], answer()[0], []
        for token in ids[:60]:
            expected.append(allowed(plain.masks([])[0]))
            plain.accept(token)
        for position, token in enumerate(ids[: len(expected) - 3]):
            assert [*map(allowed, drafting.masks(ids[position : position + 3]))] == expected[position : position + 4]
            drafting.accept(token)
