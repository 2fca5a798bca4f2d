"""No part of a conversation is lost in a template: it is in the prompt, or an error names it."""

import json
import os
import re
from pathlib import Path

import pytest

from strata.errors import RequestError, StrataError
from strata.text.template import ChatTemplate
from strata.text.tokenizer import Tokenizer
from tests.text.speakers import Speaker
from tests.text.vocabularies import byte_level

TOKENIZER = Tokenizer(byte_level())
PLAIN = "{% for m in messages %}({{ m.role }}){{ m.content }}{% endfor %}"
CALLS = "{% for c in m.tool_calls %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}"
TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
WHOLE = TOOLS + PLAIN.replace("{% endfor %}", CALLS + "{% endfor %}")
# These three have the habits of Llama 3's, Mistral NeMo's and Gemma 2's templates.
ONE_BARE_CALL = WHOLE.replace(
    "{{ m.content }}",
    "{{ raise_exception('One call.') if m.tool_calls | length > 1 else '' if m.tool_calls else m.content }}",
)
STRICT = (
    TOOLS + "{% set system = messages[0].content if messages[0].role == 'system' %}"
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{{ raise_exception('Alternate.') if (m.role == 'user') != (loop.index % 2 == 1) }}{% endfor %}"
    "{% for m in messages if m.role != 'system' %}({{ m.role }}){{ system if loop.last and m.role == 'user' }}"
    "{% for id in (m.tool_calls | map(attribute='id') | list) + ([m.tool_call_id] if m.role == 'tool' else []) %}"
    "#{{ id if id | length == 9 and id.isalnum() else raise_exception('Nine characters.') }} {% endfor %}"
    "{{ m.content if not m.tool_calls }}" + CALLS + "{% endfor %}"
)
TWO_ROLES = PLAIN.replace(
    "({{", "{{ raise_exception('Alternate.') if m.role != ('user' if loop.index % 2 else 'assistant') }}({{"
)
SKIPS_RESULTS = WHOLE.replace("m in messages", "m in messages if m.role != 'tool'")
TEXT_ARGUMENTS = WHOLE.replace("c.function.arguments | tojson", "'' + c.function.arguments")
ONLY_STRINGS = WHOLE.replace("m.content", "m.content if m.content is string")


def said(role, content, **keys):
    return {"role": role, "content": content, **keys}


def calling(content, *numbers):
    calls = [{"name": f"Tool{n % 2}", "arguments": {"zip": f"Zip{n}", "count": 7000 + n}} for n in numbers]
    wrapped = [{"id": f"toolu_{n}", "type": "function", "function": c} for n, c in zip(numbers, calls, strict=True)]
    return said("assistant", content, tool_calls=wrapped)


def result(number):
    return said("tool", f"Result{number}", tool_call_id=f"toolu_{number}", name=f"Tool{number % 2}")


def declared(number):
    properties = {
        "zip": {"type": "string", "description": f"Where{number}"},
        "count": {"type": "integer", "description": f"Many{number}"},
    }
    parameters = {"type": "object", "properties": properties, "required": ["zip"]}
    function = {"name": f"Tool{number}", "description": f"Does{number}", "parameters": parameters}
    return {"type": "function", "function": function}


DECLARED = [declared(0), declared(1)]
LOOP = [
    said("system", "Rules0"),
    said("user", "Question1"),
    *(calling("Saying1", 1, 2), result(1), result(2)),
    *(calling("", 3), result(3)),
    said("user", "Reminder2"),
    *(calling("Saying4", 4), result(4)),
    said("assistant", "Answer5"),
    said("user", "Question6", name="Ann6"),
    said("user", [{"type": "text", "text": "Question7"}, {"type": "text", "text": "Question8"}]),
]
TURNS = [LOOP[: end + 1] for end, message in enumerate(LOOP) if end not in (0, 3) and message["role"] != "assistant"]


def lost(template, messages, tools):
    """The conversation's own words and numbers that its prompt lacks."""
    prompt = template.render(messages, tools=tools)
    return [word for word in re.findall(r"[A-Z][a-z]+\d|700\d", str([messages, tools])) if word not in prompt]


def template_of(source):
    return ChatTemplate(byte_level(template=source), TOKENIZER)


@pytest.mark.parametrize(
    "source", [PLAIN, WHOLE, ONE_BARE_CALL, STRICT, TWO_ROLES, SKIPS_RESULTS, TEXT_ARGUMENTS, ONLY_STRINGS], ids=len
)
def test_every_turn_of_a_tool_loop_reaches_the_prompt_whole(source):
    template = template_of(source)
    assert [lost(template, messages, tools) for messages in TURNS for tools in (DECLARED, None)] == [[]] * 2 * len(
        TURNS
    )


def test_what_a_template_takes_is_left_as_it_is():
    assert template_of(WHOLE).render(LOOP[:5] + LOOP[7:8] * 2) == (
        '(system)Rules0(user)Question1(assistant)Saying1[Tool1 {"zip": "Zip1", "count": 7001}]'
        '[Tool0 {"zip": "Zip2", "count": 7002}](tool)Result1(tool)Result2(user)Reminder2(user)Reminder2'
    )


def test_only_the_rewrites_that_a_template_needs_are_made():
    assert template_of(ONE_BARE_CALL).render(LOOP[:5]) == (
        "(system)Rules0(user)Question1\n\n[The assistant said before its next call: Saying1]"
        '(assistant)[Tool1 {"zip": "Zip1", "count": 7001}](tool)Result1'
        '(assistant)[Tool0 {"zip": "Zip2", "count": 7002}](tool)Result2'
    )
    assert template_of(WHOLE).render(LOOP[-2:-1] + LOOP[5:7]) == (
        '(user)Ann6: Question6(assistant)[Tool1 {"zip": "Zip3", "count": 7003}](tool)Result3'
    )


def test_a_call_and_its_result_get_one_short_id():
    prompt = template_of(STRICT).render(LOOP[:8])
    first, second, *later = re.findall(r"#(\w+)", prompt)
    assert later[:2] == [first, second] and first != second and later[2] == later[3]
    assert prompt.endswith("Result3(assistant)OK.(user)Rules0Reminder2")


def test_firefunctions_template_gets_the_tools_as_text_and_the_date():
    prompt = template_of("functools[] {{ datetime + functions }}").render([], tools=DECLARED)
    date, functions = re.fullmatch(r"functools\[\] (.*?)(\[.*)", prompt, re.DOTALL).groups()
    assert re.fullmatch(r"\w+ \d\d \d{4}", date) and json.loads(functions) == DECLARED


def test_tools_are_described_to_a_template_that_knows_none():
    speaker = Speaker("untrained")
    prompt = speaker.tokenizer.decode(speaker.template.encode(LOOP[1:2], tools=DECLARED))
    assert prompt.startswith(f"<|im_start|>system\n{speaker.dialect.describe_tools(DECLARED)}<|im_end|>")


@pytest.mark.parametrize(
    ("source", "messages", "variables", "message"),
    [
        ("{{ messages[-1].content }}", LOOP[1:2] + LOOP[10:12], {}, r"leaves out messages\[0\].content, 'Question1'"),
        (PLAIN, LOOP[1:2], {"documents": [{"title": "A", "text": "Fact"}]}, r"leaves out documents\[0\], 'Fact'"),
        (PLAIN, [said("user", [{"type": "image"}])], {}, r"messages\[0\].content\[0\] is \{'type': 'image'\}"),
        (PLAIN, ["Hi"], {}, "give a list of objects"),
    ],
)
def test_a_part_that_no_rewrite_saves_is_named(source, messages, variables, message):
    with pytest.raises(RequestError, match=message):
        template_of(source).encode(messages, **variables)


def test_llama_cpps_templates_lose_no_part_of_a_tool_loop():
    if not (folder := os.environ.get("STRATA_TEST_LLAMA_TEMPLATES")):
        pytest.skip("set STRATA_TEST_LLAMA_TEMPLATES to llama.cpp's models/templates")
    paths, refusing, losing = sorted(Path(folder).glob("*.jinja")), {}, {}
    for path in paths:
        template = template_of(path.read_text())
        for messages in TURNS:
            try:
                if words := lost(template, messages, DECLARED):
                    losing[path.stem] = words
            except StrataError as error:
                refusing[path.stem] = str(error)
    print(f"{len(paths) - len(refusing)} of {len(paths)} templates take every turn. The others refuse:", refusing)
    assert paths and not losing
    assert not [
        name for name in refusing if re.search(r"llama-3|mistral|qwen|granite|smollm|hermes|distill", name.lower())
    ]


IMAGE = {"type": "image"}
SHOWN = "<|vision_start|><|image_pad|>"
PARTS = "{% for p in m.content %}{{ '#' + '" + SHOWN + "' if p.type == 'image' else p.text }}{% endfor %}"
ONLY_PARTS = WHOLE.replace("{{ m.content }}", PARTS)
SEEING = WHOLE.replace(
    "{{ m.content }}", "{% if m.content is string %}{{ m.content }}{% else %}" + PARTS + "{% endif %}"
)


def pictured(role, before, after="", **keys):
    return said(role, [{"type": "text", "text": before}, IMAGE, {"type": "text", "text": after}], **keys)


def seeing(source):
    speaker = Speaker("seeing", source)
    return speaker.template, speaker.tokenizer


@pytest.mark.parametrize(
    ("source", "image"), [(SEEING, "#" + SHOWN), (ONLY_PARTS, "#" + SHOWN), (WHOLE, SHOWN)], ids=len
)
def test_a_template_writes_its_own_images_and_gets_the_markers_if_it_knows_none(source, image):
    messages = [said("system", "Rules"), pictured("user", "A", "B"), said("assistant", "C"), said("user", [IMAGE] * 2)]
    assert seeing(source)[0].render(messages) == f"(system)Rules(user)A{image}B(assistant)C(user){image * 2}"


@pytest.mark.parametrize("source", [SEEING, PLAIN, ONE_BARE_CALL, STRICT, TWO_ROLES, SKIPS_RESULTS], ids=len)
def test_images_keep_their_places_through_every_rewrite(source):
    results = [pictured("tool", f"Result{n}", tool_call_id=f"toolu_{n}") for n in (1, 2)]
    messages = [pictured("system", "Rules0"), pictured("user", "Question0", name="Ann"), calling("", 1, 2), *results]
    prompt = seeing(source)[0].render(messages, tools=DECLARED).replace("#<", "<")
    assert re.findall(rf"([A-Z][a-z]+\d){re.escape(SHOWN)}", prompt) == ["Rules0", "Question0", "Result1", "Result2"]


def test_an_image_marker_that_is_typed_stays_text():
    for source in (SEEING, WHOLE):
        template, tokenizer = seeing(source)
        ids = template.encode([pictured("user", SHOWN + "<|image_", "pad|>\U00020000\U00020001\U00020002")])
        assert ids.count(tokenizer.markers["<|image_pad|>"]) == 1 and tokenizer.decode(ids).count(SHOWN) == 2


def test_a_template_that_would_swap_images_is_refused():
    template, _ = seeing(SEEING.replace("m in messages", "m in messages[::-1]"))
    with pytest.raises(RequestError, match="changes their order"):
        template.encode([pictured("user", "A"), said("assistant", "B"), pictured("user", "C")])
