import itertools
import json
import random
import re
import threading
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import strata.text.guide
from strata.errors import RequestError
from strata.serve.constraints import ReplyRules
from strata.serve.errors import ApiError
from strata.serve.request import Conversation, GenerationRequest, Tool, ToolGrammar
from strata.text.guide import Guide, Restrictions
from strata.text.stream import PieceStream
from strata.text.structured.backend import GrammarBackend
from strata.text.structured.lark import MAX_PROPERTIES
from strata.text.structured.lark_regex import as_regex
from strata.text.tokenizer import Tokenizer
from tests.text.reading import CALLS, QUOTABLE, ROOTS, SHIPPED, SPEAKER, read
from tests.text.speakers import FAMILIES, SHIP, xml_call
from tests.text.vocabularies import metadata

BACKEND = {style: GrammarBackend(speaker.tokenizer, speaker.tokenizer.size + 40) for style, speaker in SPEAKER.items()}
for _backend in BACKEND.values():
    _backend._workers = BACKEND["xml"]._workers  # one child process will do for all
TOKENIZER = SPEAKER["xml"].tokenizer
PING = Tool(name="ping")
PARCEL = {
    "type": "object",
    "properties": {
        "zip": {"type": "string", "pattern": r"^\d{5}$"},
        "speed": {"enum": ["air", "sea", ""]},
        "size": {"$ref": "#/$defs/size"},
        "note": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
    },
    "required": ["zip", "speed", "size"],
    "additionalProperties": False,
    "$defs": {"size": {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 9}, "maxItems": 2}},
}


def answers(style="xml", thinking="closed", tools=(), cancelled=None, **fields):
    """A maker of an answer's constraint and parser. `fields` are those of a conversation and a generation request."""
    own = {key: fields.pop(key) for key in list(fields) if key in Conversation.__slots__}
    conversation = Conversation(turns=(), tools=tools, **own)
    request = GenerationRequest(prompts=[conversation], prompt_field="messages", **fields)
    rules = ReplyRules(request, SPEAKER[style].dialect, BACKEND[style], cancelled)
    return lambda: rules.for_answer(conversation, thinking)


def guide(*arguments, **options):
    return answers(*arguments, **options)()[0]


def forced(style="xml", many_calls=False, **schemas):
    tools = [Tool(name=name, parameters=schema) for name, schema in schemas.items()]
    return guide(style, tools=tools, must_call=True, many_calls=many_calls)


def steered(answer, reply, style="xml"):
    """The content and calls of a model that writes `reply`, but a random token wherever that is forbidden."""
    (constraint, parser), tokenizer, draw = answer, SPEAKER[style].tokenizer, random.Random(0)
    stream, script, events, token = (
        PieceStream(tokenizer, end_ids=tokenizer.stop_ids),
        tokenizer.encode(reply),
        [],
        None,
    )
    while token not in tokenizer.stop_ids:
        (mask,), token = constraint.masks([]), script.pop(0) if script else tokenizer.eos_id
        if mask is not None and token not in allowed(mask):
            token = draw.choice(allowed(mask))
        constraint.accept(token)
        events += [event for piece in stream.push(token) for event in parser.push(piece)]
    events += parser.flush()
    calls = [(event.name, json.loads(event.text)) for event in events if event.kind == "call"]
    return "".join(event.text for event in events if event.kind == "content"), calls


def allowed(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def wander(guide, tokenizer, seed):
    """A reply of random allowed tokens."""
    draw, ids = random.Random(seed), []
    while (token := draw.choice(allowed(guide.masks([])[0]))) not in tokenizer.stop_ids:
        guide.accept(token)
        ids.append(token)
    return ids


def admits(guide, text):
    tokenizer = guide._backend.tokenizer
    ids = [*tokenizer.encode(text), tokenizer.eos_id]
    return len(guide.masks(ids)) == len(ids) + 1


def check_parcel(parcel):
    assert re.fullmatch(r"[0-9]{5}", parcel.pop("zip")) and parcel.pop("speed") in ("air", "sea", "")
    assert len(size := parcel.pop("size")) <= 2 and all(type(side) is int and 1 <= side <= 9 for side in size)
    assert len(parcel.pop("note", None) or "") <= 3 and not parcel


@pytest.mark.parametrize("style", FAMILIES)
def test_random_tokens_make_a_valid_call_or_valid_json(style):
    tokenizer = SPEAKER[style].tokenizer
    call = answers(style, tools=[Tool(name="send", parameters=PARCEL)], must_call="send")
    answer = answers(style, schema=PARCEL)
    for seed in range(6):
        _, content, [(name, parcel)] = read(wander(call()[0], tokenizer, seed), style, tools={"send": PARCEL})
        assert (content, name) == ("", "send")
        check_parcel(parcel)
        check_parcel(json.loads(read(wander(answer()[0], tokenizer, seed), style, tools={})[1]))


@pytest.mark.parametrize("style", FAMILIES)
def test_a_models_own_way_to_call_is_allowed(style):
    call = CALLS[style].replace(" functools", "functools")
    one, many = forced(style, ship=SHIP, ping={}), forced(style, True, ship=SHIP, ping={})
    assert admits(one, call)
    for wrong in (call.replace("ship", "sink"), call.replace("5", "x"), call[: call.index("5")], "Hello", ""):
        assert not admits(one, wrong)
    speaker = SPEAKER["untrained" if style == "json" else style]  # with the line breaks of Qwen3's own template
    two = speaker.reply([("ship", {"zip": "a\n<b>", "count": 1}), ("ping", {})]).replace(" functools", "functools")
    two = two.replace("</tool_call><tool_call>", "</tool_call>\n<tool_call>")
    one_a_turn = style == "llama3" or "harmony" in style
    assert admits(many, two) != one_a_turn and not admits(one, two)


@pytest.mark.parametrize("style", FAMILIES)
def test_a_strict_tool_is_constrained_in_a_free_call(style):
    speed = {"properties": {"speed": {"enum": ["air", "sea"]}}, "required": ["speed"]}
    tools = [Tool(name="send", parameters=speed, strict=True), Tool(name="ship", parameters=speed)]
    answer, reply = answers(style, tools=tools), SPEAKER[style].reply
    content, [(name, arguments)] = steered(answer(), reply([("send", {"speed": "owl"})], "Now.\n"), style)
    assert (content, name) == ("Now.", "send") and arguments in ({"speed": "air"}, {"speed": "sea"})
    assert steered(answer(), reply([SHIPPED]), style) == ("", [SHIPPED])  # another tool's arguments are free

    quotation = reply([("send", {"speed": "owl"})], "Like so:\n```\n") + "\n```"
    assert admits(answer()[0], quotation) == (style in QUOTABLE)
    assert admits(answer()[0], reply([], '{"name": "Ann"}\n>>> 1 + 1').partition("+ 1")[0])


@pytest.mark.parametrize("style", FAMILIES)
def test_free_calls_keep_to_the_allowed_tools_and_to_one(style):
    tools, reply = [Tool(name="ship", parameters=SHIP), PING], SPEAKER[style].reply
    assert steered(answers(style, tools=tools, many_calls=False)(), reply([SHIPPED] * 2), style)[1] == [SHIPPED]
    limited = answers(style, tools=tools, allowed_tools=["ship"])
    assert steered(limited(), reply([SHIPPED]), style)[1] == [SHIPPED]
    assert all(name == "ship" for name, _ in steered(limited(), reply([("ping", {})]), style)[1])
    assert not admits(guide(style, tools=tools, allowed_tools=["ping"], must_call=True), CALLS[style])


def test_a_sentence_that_names_the_tag_is_not_forced_into_a_call():
    answer, sentence = answers(tools=[Tool(name="ship", parameters=SHIP)], many_calls=False), "I use <tool_call> tags."
    assert steered(answer(), sentence) == (sentence, [])
    assert steered(answer(), f"Sure. {CALLS['xml']}") == ("Sure.", [SHIPPED])


@pytest.mark.parametrize("style", ["xml", "untrained", "llama3", "harmony", "gemma4"])
def test_drafts_may_span_the_start_of_a_free_call(style):
    answer, tokenizer = (
        answers(style, tools=[Tool(name="ship", parameters=SHIP, strict=True)]),
        SPEAKER[style].tokenizer,
    )
    ids, plain, drafting, expected = (
        tokenizer.encode(SPEAKER[style].reply([SHIPPED], "Now.\n")),
        answer()[0],
        answer()[0],
        [],
    )
    for token in ids:
        expected += [mask if mask is None else allowed(mask) for mask in plain.masks([])]
        plain.accept(token)
    for position, token in enumerate(ids[:-4]):
        masks = drafting.masks(ids[position : position + 4])
        assert [mask if mask is None else allowed(mask) for mask in masks] == expected[position : position + 5]
        drafting.accept(token)
    assert expected[0] is None and expected[-1] is not None


def test_a_call_that_slips_past_the_grammar_stays_text():
    answer = answers("llama3", tools=[Tool(name="ship", parameters=SHIP, strict=True)])
    slip = '{"name" : "ship", "parameters": {"zip": "x"}}'
    assert read(slip, "llama3")[2] and steered(answer(), slip, "llama3") == (slip, [])
    bare = xml_call("ship", zip="02134", count=5).removeprefix("<tool_call>\n")
    assert steered(answers(tools=[Tool(name="ship", parameters=SHIP, strict=True)])(), bare) == ("", [SHIPPED])


@pytest.mark.parametrize("style", ["xml", "json", "gemma4"])
@pytest.mark.parametrize("schema", ROOTS.values(), ids=ROOTS)
def test_a_root_that_refers_on_or_offers_a_choice_is_constrained_like_a_plain_one(style, schema):
    constraint = forced(style, ship=schema)
    assert admits(constraint, CALLS[style]) and not admits(constraint, CALLS[style].replace("5", '"x"'))
    assert not admits(constraint, SPEAKER["untrained" if style == "json" else style].reply([("ship", {})]))


@pytest.mark.parametrize("style", ["xml", "json", "gemma4"])
@pytest.mark.parametrize("fields", [{"must_call": True}, {"schema": {"type": "integer"}}])
def test_a_pattern_that_no_grammar_can_express_is_passed_over_alone(style, fields):
    patterns = {"to": r"^(?!\.)(?!.*\.\.)\S+@\S+$", "word": r"\b(a)\1", "zip": r"^\d{5}$|^none$"}
    schema = {"properties": {key: {"type": "string", "pattern": pattern} for key, pattern in patterns.items()}}
    constraint = guide(style, tools=[Tool(name="mail", parameters=schema)], **fields)
    for code, fits in (("02134", True), ("none", True), ("021345", False)):
        call = SPEAKER["untrained" if style == "json" else style].reply(
            [("mail", {"to": "a", "word": "b", "zip": code})]
        )
        assert admits(constraint, call) == fits


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "format": "date"}, "2024-02-29", "2024-04-31"),
        ({"type": ["integer", "string"], "maximum": 9, "maxLength": 1}, "7", "77"),
        ({"type": "array", "items": {"$ref": "#/properties/x"}}, "[[], [[]]]", "[1]"),
        ({"type": "string", "maxLength": 100_000}, "a", "a</parameter>b"),
        ({"type": "string", "maxLength": 1, "nullable": True}, "null", "ab"),
        ({"anyOf": [{"not": {}}, {"type": "integer"}]}, "7", "a"),
        ({"type": "string"}, "a `</parameter>` b", "a</parameter><parameter=y>b"),
    ],
)
def test_bare_values_are_held_to_their_schema(schema, good, bad):
    constraint = forced(f={"properties": {"x": schema}})
    assert admits(constraint, xml_call("f", x=good)) and not admits(constraint, xml_call("f", x=bad))


@pytest.mark.parametrize("style", ["xml", "json", "gemma4"])
def test_a_tool_whose_schema_does_not_compile_takes_any_arguments_unless_it_is_strict(style):
    broken, call = {"properties": {"n": {"type": "float"}}}, CALLS[style]
    constraint = forced(style, send=broken, ship=SHIP)
    assert admits(constraint, call.replace("ship", "send")) and not admits(constraint, call.replace("5", "x"))
    with pytest.raises(ApiError, match=r"'send'.*float"):
        guide(style, tools=[PING, Tool(name="send", parameters=broken, strict=True)])


@pytest.mark.parametrize("style", ["xml", "json", "gemma4"])
def test_a_tool_that_names_no_keys_takes_those_that_its_schema_allows(style):
    def call(**arguments):
        return SPEAKER[style].dialect.calls.write([{"name": "f", "arguments": arguments}])

    assert admits(forced(style, f={"type": "object"}), call(**{"first name": "Ann"}))
    by_pattern = {"type": "object", "patternProperties": {"^x": {"type": "integer"}}, "additionalProperties": False}
    taken = [admits(forced(style, f=by_pattern), reply) for reply in (call(x1=5), call(x1="a"), call(y=5))]
    assert taken == [True, False, False]


def test_a_grammar_whose_rules_multiply_is_not_written_out():
    rules = "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(60))
    assert as_regex(f'start: r57\n{rules}r60: "a"') and as_regex(f'start: r0\n{rules}r60: "a"') is None


def test_a_json_string_may_escape_any_character():
    constraint = guide(schema={"type": "string"})
    assert admits(constraint, json.dumps("é🦩")) and not admits(constraint, r'"\ud83e"')


PATCH = 'start: "*** Begin" LF line+ "*** End" LF?\nline: "+" /(.*)/ LF\n%import common.LF'
SCRIPT = r"""
?start: head? "never"  // a comment
    | head SOURCE -> script
head: "// run: " /a\/b/i [".." | "."] NEWLINE{1,2}
SOURCE: /[\s\S]+/
%import common.NEWLINE
"""


@pytest.mark.parametrize(
    ("style", "syntax", "definition", "good", "bad"),
    [
        ("xml", "regex", r'^a"\d+$', 'a"12', 'a"12x'),
        ("json", "regex", r'a"\d+', 'a"12', 'a"12x'),
        ("xml", "lark", PATCH, "*** Begin\n+a <b>\n+\n*** End", "*** Begin\n-a\n*** End"),
        ("xml", "lark", PATCH, "*** Begin\n+a\n*** End\n", "*** Begin\n+a\n"),
        ("xml", "lark", PATCH, "*** Begin\n+</function>\n*** End", "*** Begin\n*** End"),
        ("json", "lark", PATCH, '*** Begin\n+"a" \\\n*** End', "*** Begin\n-a\n*** End"),
        ("llama3", "lark", SCRIPT, "// run: a/b.\nx = 1\ny", "// run: a/bc\nx"),
        ("xml", "lark", SCRIPT, "// run: A/B.\nx = 1\ny", "x"),
        ("xml", "lark", 'start: "(" start ")" | /[a-z\\n]+/', "a\nb", "(a"),
        ("gemma4", "lark", PATCH, '*** Begin\n+"a" \\\n*** End', "*** Begin\n-a\n*** End"),
        ("gemma4", "lark", 'start: "(" start ")" | "a"', "((a))", "(a"),
        ("minicpm", "lark", 'start: "(" start ")" | "a"', "((a))", "(a"),
    ],
)
def test_a_custom_tools_input_follows_its_grammar(style, syntax, definition, good, bad):
    parameters = {"properties": {"input": {"type": "string"}}, "required": ["input"]}
    tool = Tool(name="run", parameters=parameters, grammar=ToolGrammar(syntax=syntax, definition=definition))
    answer, reply = answers(style, tools=[tool]), SPEAKER[style].reply
    assert steered(answer(), reply([("run", {"input": good})]), style) == ("", [("run", {"input": good})])
    assert not admits(answer()[0], reply([("run", {"input": bad})]))


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"regex": r"^\d{2}/[ab]$|x"}, ["12/a", "x"], ["12/", "xx", ""]),
        ({"choices": ["yes", "yes, é", 'a"\n.']}, ["yes", "yes, é", 'a"\n.'], ["ye", 'a"\nb', ""]),
        ({"gbnf": 'root ::= "a"* word\nword ::= "a" | "ab"'}, ["a", "aab"], ["", "b"]),
        ({"gbnf": 'root ::= "(" root ")" | ""'}, ["", "(())"], ["(()"]),
        ({"gbnf": 'start: "a" | "b"'}, ["b"], ["ab"]),
        ({"bad_words": ["cat", "x", "<think>"]}, ["ca t", "cut"], ["cat", "a cat.", "x", "<think>"]),
        ({"bad_words": ["no"], "regex": "[a-z]+"}, ["on"], ["no", "ON"]),
    ],
)
def test_an_answer_keeps_to_its_form(fields, good, bad):
    constraint = guide(**fields)
    assert [text for text in good + bad if admits(constraint, text)] == good


def test_one_compilation_serves_all_prompts_and_answers(monkeypatch):
    compiled, compile_one = [], BACKEND["xml"].compile
    monkeypatch.setattr(BACKEND["xml"], "compile", lambda *given: compiled.append(1) or compile_one(*given))
    request = GenerationRequest(
        prompts=[["a"]] * 512, prompt_field="prompt", schema={"enum": [f"w{i}" for i in range(20_000)]}
    )
    rules = ReplyRules(request, SPEAKER["xml"].dialect, BACKEND["xml"], None)
    guides = [rules.for_answer(None, "never")[0] for _ in request.prompts]
    guides[0].accept(ord('"'))
    assert len(compiled) == 1 and admits(guides[0], 'w7"') and admits(guides[1], '"w19999"')


def test_a_slow_grammar_holds_up_no_other_and_ends_when_its_client_leaves():
    backend, cancelled, faults = GrammarBackend(TOKENIZER, TOKENIZER.size), threading.Event(), []
    request = GenerationRequest(
        prompts=[["a"]], prompt_field="prompt", gbnf="root ::= " + "|".join(['"a"'] * 3_000_000)
    )
    before = set(psutil.Process().children())

    def prepare():
        with pytest.raises(ApiError) as caught:
            ReplyRules(request, SPEAKER["xml"].dialect, backend, cancelled).for_answer(None, "never")
        faults.append(caught.value.status)

    (slow := threading.Thread(target=prepare)).start()
    while not (working := set(psutil.Process().children()) - before):
        slow.join(0.01)
    assert backend.compile('start: "a"').compute_ff_bytes() == b"a" and slow.is_alive()
    cancelled.set()
    slow.join()
    assert faults == [499] and not any(process.is_running() for process in working)


@pytest.mark.parametrize("style", ["xml", "json", "gemma4"])
def test_wide_grammars_work_or_are_refused_at_once(style):
    def optional(count):
        return {"properties": {f"p{i}": {"type": "integer"} for i in range(count)}}

    reply = SPEAKER["untrained" if style == "json" else style].reply
    assert admits(forced(style, f=optional(510)), reply([("f", {"p0": 1, "p509": 2})]))
    assert admits(forced(style, **{f"t{i}": SHIP for i in range(2000)}), reply([("t1999", SHIPPED[1])]))
    with pytest.raises(RequestError, match="1,001 properties"):
        forced(style, f={"properties": {"inner": optional(MAX_PROPERTIES + 1) | {"type": "object"}}})


@pytest.mark.parametrize("recursion", ["", ' | "(" root ")"'])
def test_a_grammar_may_have_thousands_of_alternatives(recursion):
    constraint = guide(gbnf="root ::= " + " | ".join(f'"w{i}"' for i in range(25_000)) + recursion)
    assert admits(constraint, "w24999") and not admits(constraint, "w25000")


def test_a_grammar_whose_masks_stay_slow_fails_its_request(monkeypatch):
    def masks_of(seconds):
        clock = itertools.count(step=seconds)
        monkeypatch.setattr(strata.text.guide, "time", SimpleNamespace(thread_time=lambda: next(clock)))
        return admits(guide(regex="a*"), "a" * 300)

    assert masks_of(0.015)
    with pytest.raises(RequestError, match="more than 20 ms"):
        masks_of(0.1)


def test_a_quoted_closing_marker_does_not_start_the_grammar():
    constraint = guide(thinking="open", schema={"type": "integer"})
    assert admits(constraint, "The tag `</think>` ends it.\n</think>\n\n12") and admits(
        constraint, "A `b</think>\n\n12"
    )
    assert not admits(constraint, "A `b</think>Yes") and not admits(constraint, "A `</think>` tag")


def test_a_budget_closes_an_open_fence_first():
    limited = answers(thinking="open", thinking_budget=6, bad_words=["I"])
    assert steered(limited(), "```\nab" + "." * 99 + " Yes")[0].endswith(" Yes")


@pytest.mark.parametrize("style", ["json", "gemma4"])
def test_a_form_holds_if_the_model_could_reason_and_does_not(style):
    assert steered(answers(style, "possible", choices=["yes", "no"])(), "\n\nyes", style) == ("yes", [])
    assert steered(answers(style, "closed", regex=r"\n+yes")(), "\n\nyes", style) == ("\n\nyes", [])
    assert steered(answers(style, "possible", tools=[PING], many_calls=False)(), "\n\nyes", style) == ("\n\nyes", [])


@pytest.mark.parametrize("style", ["xml", "json", "gemma4", "harmony", "functionary3.2"])
@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r"\n+yes"}, r"\n+yes"),
        ({"regex": r"[a\n]{4}"}, r"[a\n]{4}"),
        ({"choices": ["\nyes", "no"]}, r"\nyes|no"),
        ({"gbnf": r'root ::= "\n- yes"'}, r"\n- yes"),
        ({"gbnf": 'root ::= "yes"'}, "yes"),
    ],
    ids=range(5),
)
def test_the_content_is_what_the_form_matched_whatever_line_breaks_follow_markup(style, form, pattern):
    dialect = SPEAKER[style].dialect
    beginnings = [("never", "")]
    if reasoning := dialect.reasoning:
        end = "Hm." + reasoning.close + reasoning.bridge
        beginnings = [("closed", ""), ("possible", ""), ("possible", reasoning.opening + end), ("open", "```\n" + end)]
    for (thinking, thought), breaks in itertools.product(beginnings, range(4)):
        reply = thought + dialect.calls.answer_opening + "\n" * breaks + "yes"
        assert re.fullmatch(pattern, steered(answers(style, thinking, **form)(), reply, style)[0]), reply


def test_the_grammar_starts_after_the_reasoning_which_cannot_end_the_turn():
    assert admits(guide(thinking="open", schema={"type": "integer"}), "Any {text.\n</think>\n\n12")
    assert not admits(guide(thinking="open", schema={"type": "integer"}), "Any text.")
    assert admits(guide("json", "possible", schema={"type": "integer"}), "<think>Hm</think>12")
    assert admits(guide("json", "possible", schema={"type": "integer"}), "12")
    assert max(allowed(guide(thinking="open", schema=SHIP).masks([])[0])) == BACKEND["xml"].vocabulary - 1


@pytest.mark.parametrize("budget", [0, 5])
def test_a_budget_closes_the_reasoning(budget):
    limited, ids = guide(thinking="open", thinking_budget=budget), []
    while ids[-1:] != [TOKENIZER.markers["</think>"]]:
        (mask,) = limited.masks([])
        (token,) = b"a" if mask is None else allowed(mask)
        limited.accept(token)
        ids.append(token)
    assert re.fullmatch(r"a{5}\n\nI .*\n</think>" if budget else r"\n</think>", TOKENIZER.decode(ids))
    assert limited.masks([1, 2]) == [None] * 3


@pytest.mark.parametrize("seed", range(4))
def test_masks_for_drafts_are_those_of_one_token_at_a_time(seed):
    tools = [Tool(name="send", parameters=PARCEL)]
    answer = answers(thinking="open", tools=tools, must_call="send", thinking_budget=2, bad_words=["12"])

    def fresh():
        return answer()[0]

    ids, plain, expected = [*wander(fresh(), TOKENIZER, seed), TOKENIZER.eos_id], fresh(), []
    for token in ids:
        expected.append(allowed(plain.masks([])[0]))
        plain.accept(token)
    drafting = fresh()
    for position, token in enumerate(ids):
        drafts = ids[position : min(position + 5, len(ids) - 1)]
        assert [allowed(mask) for mask in drafting.masks(drafts)] == expected[position : position + len(drafts) + 1]
        wrong = min({*range(999)} - {*expected[position + len(drafts)]})
        assert len(drafting.masks([*drafts, wrong, 0, 0])) == len(drafts) + 1
        drafting.accept(token)


@pytest.mark.parametrize("schema", [{"type": "thing"}, {"$ref": "http://localhost/x"}, {"not": {"type": "null"}}])
def test_a_schema_that_cannot_be_enforced_is_refused(schema):
    with pytest.raises(RequestError, match=r"^The schema or grammar cannot be used: .+$"):
        guide(schema=schema)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": SHIP}, {}, {"a": 1}),
        ({"type": "string", "format": "ends_with", "pattern": r".*\.py$"}, "a.py", "a.js"),
        ({"type": "string", "format": "ends_with", "allOf": [{"pattern": "^a"}, {"pattern": "b$"}]}, "ab", "b"),
        ({"type": "string", "format": "date", "pattern": "^2024"}, "2024-02-29", "2024"),
        ({"type": "string", "format": "path"}, "/a", 1),
        ({"anyOf": [{"anyOf": [{"not": {}}, {"type": "string"}]}, {"type": "null"}]}, "a", 1),
        ({"type": "integer", "nullable": True}, None, "a"),
    ],
)
def test_an_answer_is_held_to_a_schema_as_pydantic_and_zod_write_it(schema, good, bad):
    constraint = guide(schema={"properties": {"format": schema}})
    assert admits(constraint, json.dumps({"format": good})) and not admits(constraint, json.dumps({"format": bad}))


@pytest.mark.parametrize("fields", [{"schema": {"type": "string", "pattern": "(?!x)y"}}, {"regex": "(?!x)y"}])
def test_a_refusal_names_the_regex_and_what_is_wrong_with_it(fields):
    with pytest.raises(RequestError, match=r"look-around.* is not supported, in the regex .*\(\?!x\)y"):
        guide(**fields)


def chain(length):
    links = {f"a{i}": {"$ref": f"#/$defs/a{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/a0", "$defs": links | {f"a{length}": {"type": "null"}}}


@pytest.mark.parametrize("schema", [{"const": -(2**63)}, chain(20_000)], ids=["least integer", "long chain"])
def test_a_schema_that_overflows_the_compilers_stack_is_refused(schema):
    with pytest.raises(RequestError, match="cannot be used"):
        guide(schema=schema)
    assert guide(schema=chain(50)).masks([])[0].any()


def test_a_refusal_quotes_no_control_character():
    for refuse in (lambda: guide(schema={"type": "a\x1b[2Jb"}), lambda: guide(gbnf="root ::= \x1b[2J")):
        with pytest.raises(RequestError) as caught:
            refuse()
        assert "[2J" in str(caught.value) and str(caught.value).isprintable()


def test_gbnf_with_a_vocabulary_that_puts_a_space_before_text():
    tokens = ["<unk>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "\u2581", "y", "e", "s", "ye", "\u2581y"]
    types = [2, 3, *[6] * 256, *[1] * 6]
    tokenizer = Tokenizer(metadata(model="llama", tokens=tokens, token_type=types, scores=[0.0] * 264, eos_token_id=1))
    backend = GrammarBackend(tokenizer, tokenizer.size)
    matcher = backend.compile(backend.from_gbnf('root ::= "yes " [0-9]'))
    ids = wander(Guide(backend, SPEAKER["untrained"].dialect, "never", Restrictions(matcher=matcher)), tokenizer, 0)
    assert re.fullmatch(r"yes \d", tokenizer.decode(ids)) and ids[0] == tokens.index("ye")
    with pytest.raises(RequestError, match="not valid GBNF"):
        backend.from_gbnf("root ::= (")
