"""Every part of a conversation reaches the model, or gets a 400 that names it, and a history never locks one out."""

import json
import re

import pytest

from tests.serve.scripted import ScriptedEngine, saying
from tests.serve.support import CHAT, MESSAGES, RESPONSES, TEXT, TOOLS, asking, serving, user
from tests.serve.test_apis import PLAIN, prompt_of
from tests.text.test_coverage import STRICT

NOTE = "left out: only text can be read]"
CALLED = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "ship", "arguments": "{}"}}]}
USED = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "ship", "input": {}}]}
ANSWERED = [{"role": "assistant", "content": "I see."}, *user("And now?")]


def history(route, messages):
    return {"input" if route == RESPONSES else "messages": messages}


def tool_loop(route, result):
    """A question, a call and its result."""
    if route == CHAT:
        return [*user("Go."), CALLED, {"role": "tool", "tool_call_id": "a", "content": result}]
    if route == MESSAGES:
        return [*user("Go."), USED, *user([{"type": "tool_result", "tool_use_id": "a", "content": result}])]
    call = {"type": "function_call", "call_id": "a", "name": "ship", "arguments": "{}"}
    return [*user("Go."), call, {"type": "function_call_output", "call_id": "a", "output": result}]


@pytest.mark.parametrize("route", TOOLS)
def test_text_parts_are_kept_apart(scripted, route):
    parts = [{"type": "text", "text": "Amount: 12"}, {"type": "text", "text": "34 items"}]
    messages = [*user(parts), {"role": "assistant", "content": parts}, *tool_loop(route, parts)]
    assert prompt_of(scripted, route, history(route, messages)).count("Amount: 12\n34 items") == 3


@pytest.mark.parametrize(
    ("route", "part", "kind"),
    [
        (CHAT, {"type": "image_url", "image_url": {"url": "data:,"}}, "image_url"),
        (CHAT, {"image_url": {"url": "data:,"}}, "image_url"),
        (CHAT, {"type": "audio_url", "audio_url": {"url": "data:,"}}, "audio_url"),
        (CHAT, {"type": "document", "source": {}}, "document"),
        (CHAT, {"text": "", "inline_data": {}}, "inline_data"),
        (CHAT, {"type": "hologram"}, "hologram"),
        (CHAT, {"type": "text", "value": "Words."}, "value"),
        (MESSAGES, {"type": "image", "source": {"type": "base64", "data": "AA=="}}, "image"),
        (MESSAGES, {"type": "document", "source": {"type": "base64", "data": "AA=="}}, "document"),
        (MESSAGES, {"type": "document", "source": {"type": "content", "content": [{"type": "image"}]}}, "image"),
        (MESSAGES, {"type": "container_upload", "file_id": "f"}, "container_upload"),
        (RESPONSES, {"type": "input_image", "image_url": "data:,"}, "input_image"),
        (RESPONSES, {"type": "input_file", "file_id": "f"}, "input_file"),
    ],
)
def test_an_attachment_is_refused_while_it_is_new_and_noted_afterwards(scripted, route, part, kind):
    parts = [{"type": "text", "text": "Look."}, part]
    for more in ([], [{"role": "system", "content": "It is late."}]):
        assert scripted.call(route, history(route, user(parts) + more)).refused(400, f"'{kind}' in the newest user")
    for messages in (user(parts) + ANSWERED, tool_loop(route, parts), tool_loop(route, "Here.") + user(parts)):
        prompt = prompt_of(scripted, route, history(route, messages))
        assert f"Look.\n[{kind} {NOTE}" in prompt and "AA==" not in prompt


@pytest.mark.parametrize("route", TOOLS)
@pytest.mark.parametrize("key", ["images", "image_url", "attachments"])
def test_attachments_beside_the_content(scripted, route, key):
    question = {"role": "user", "content": "Look.", key: ["AA=="]}
    assert scripted.call(route, history(route, [question])).refused(400, f"'{key}'")
    assert f"[{key} {NOTE}\nLook." in prompt_of(scripted, route, history(route, [question, *ANSWERED]))


def test_an_image_beside_a_raw_prompt(scripted):
    assert scripted.call("/completion", {"prompt": "[img-1]", "image_data": [{"id": 1}]}).refused(400, "image_data")


@pytest.mark.parametrize("route", TOOLS)
def test_words_under_another_key_than_content_are_refused(scripted, route):
    for role in ("user", "assistant"):
        assert scripted.call(route, history(route, [{"role": role, "parts": ["Hi"]}])).refused(400, "[0]", "'parts'")


@pytest.mark.parametrize("route", [MESSAGES, RESPONSES])
def test_calls_in_another_apis_form_are_refused(scripted, route):
    assert scripted.call(route, history(route, [*user("Go."), CALLED])).refused(400, "[1]", "'tool_calls'")


@pytest.mark.parametrize("route", TOOLS)
def test_broken_unicode_in_a_history_locks_nobody_out(scripted, route):
    cut = history(route, tool_loop(route, "a\ud83e b\udda9 \ud83e\udda9 \\ud83e \\\ud83e\ud83e\udda9"))
    assert "a\ufffd b\ufffd 🦩 \\ud83e \\\ufffd🦩" in prompt_of(scripted, route, cut)

    def sent(messages):
        return scripted.call(route, json.dumps(history(route, messages), ensure_ascii=False).encode("cp1252"))

    assert sent(tool_loop(route, "café")).status == 200 and "caf\ufffd" in scripted.engine.prompts[-1]
    for messages in (user("café"), [*user("Hi"), ANSWERED[0], *user("café")]):
        assert sent(messages).refused(400, "not UTF-8")


@pytest.mark.parametrize("route", TOOLS)
@pytest.mark.parametrize(
    "data",
    [
        {"content": "é", "success": True},
        {"type": "ok", "file": "a"},
        [1, {"a": None}],
        [{"text": "A hit.", "url": "kb/7"}],
        [{"title": "A hat", "image_url": "shop/7.png"}],
        {"title": "A hat", "image_url": "shop/7.png"},
        [{"name": "a.py", "type": "file", "url": "repo/a.py"}, {"name": "src", "type": "directory"}],
        [{"id": 7, "type": "comment", "text": "Agreed.", "author": "Ada"}],
        {"path": "a.py", "type": "file", "size": 3},
        42,
    ],
)
def test_a_result_that_is_data_reaches_the_model_as_json(scripted, route, data):
    prompt = prompt_of(scripted, route, history(route, tool_loop(route, data)))
    assert f"tool\n{json.dumps(data, ensure_ascii=False)}<|im_end|>" in prompt


@pytest.mark.parametrize("result", [{"image_url": "a.png"}, {"image_url": {"url": "data:;base64,AA"}, "title": "A"}])
def test_a_result_that_is_an_image_without_a_type_is_not_given_as_json(scripted, result):
    assert "tool\n[image_url left out" in prompt_of(scripted, CHAT, history(CHAT, tool_loop(CHAT, result)))


@pytest.mark.parametrize("route", TOOLS)
def test_parts_that_have_ids_are_still_parts(scripted, route):
    text, image = {"type": "text", "text": "Found.", "id": "a"}, {"type": "image", "data": "AA==", "id": "b"}
    for part, shown in ((text, "Found."), (image, f"[image {NOTE}")):
        assert f"tool\n{shown}<|im_end|>" in prompt_of(scripted, route, history(route, tool_loop(route, [part])))


def test_a_part_outside_a_message_is_the_users(scripted):
    part = {"type": "input_text", "text": "Look."}
    assert prompt_of(scripted, RESPONSES, {"input": [part]}) == prompt_of(scripted, RESPONSES, {"input": user([part])})
    image = {"type": "input_image", "image_url": "data:,"}
    assert scripted.call(RESPONSES, {"input": [image]}).refused(400, "--mmproj")


def test_a_turn_to_continue_needs_one_before_it(scripted):
    assert scripted.call(MESSAGES, {"messages": ANSWERED[:1]}).refused(400, "only the assistant's turn")


def test_arguments_too_deep_for_a_template_are_kept_as_text(scripted):
    arguments = '{"a": ' + "[" * 150 + "]" * 150 + "}"
    call = {"id": "a", "function": {"name": "ship", "arguments": arguments}}
    assert arguments in prompt_of(scripted, CHAT, {"messages": [*user("Go."), CALLED | {"tool_calls": [call]}]})


def test_broken_unicode_in_arguments_and_a_byte_order_mark(scripted):
    call = {"id": "a", "function": {"name": "ship", "arguments": json.dumps({"zip": "1\ud83e"})}}
    messages = [*user("Go."), CALLED | {"tool_calls": [call]}]
    assert "<parameter=zip>\n1\ufffd\n" in prompt_of(scripted, CHAT, {"messages": messages})
    assert scripted.json(TEXT, json.dumps({"prompt": saying("Hi")}).encode("utf-8-sig"))["choices"][0]["text"] == "Hi"


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        (CHAT, {"messages": [{"role": "user", "name": "Ann", "content": "Hi"}]}, ["Ann: Hi"]),
        (CHAT, {"messages": [*user("Hi"), ANSWERED[0] | {"name": "Bo"}, *user("So?")]}, ["answers as Bo"]),
        (CHAT, {"messages": [*user("Hi"), {"role": "assistant", "refusal": "Never."}, *user("So?")]}, ["Never."]),
        (
            CHAT,
            {"messages": [*user("Hi"), {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}]}]},
            ["<think>\nHm."],
        ),
        (CHAT, {"verbosity": "low"}, ["brief"]),
        (
            CHAT,
            {"response_format": {"type": "json_schema", "json_schema": {"description": "A poem.", "schema": {}}}},
            ["A poem."],
        ),
        (
            MESSAGES,
            {"messages": [USED, *user([{"type": "tool_result", "content": "No file.", "is_error": True}])]},
            ["Error: No file."],
        ),
        (
            MESSAGES,
            asking(MESSAGES, [{"type": "document", "context": "Old.", "source": {"type": "content", "content": "A."}}]),
            ["Old.\nA."],
        ),
        (
            MESSAGES,
            asking(MESSAGES, [{"type": "search_result", "title": "T", "source": "kb/7", "content": [{"text": "A."}]}]),
            ["T\nkb/7\nA."],
        ),
        (MESSAGES, asking(MESSAGES, [{"type": "compaction", "content": "So far."}]), ["So far."]),
        (
            MESSAGES,
            asking(MESSAGES, [{"type": "tool_addition", "tool": {"definition": TOOLS[MESSAGES][0]}}]),
            ["The tool ship is available.", '"required": ["zip", "count"]'],
        ),
        (MESSAGES, {"tools": [TOOLS[MESSAGES][0] | {"input_examples": [{"zip": "90210"}]}]}, ["90210"]),
        (MESSAGES, {"tools": [{"name": "ping"}]}, ['"name": "ping"']),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "x"}]}, ["cannot be used here: web search."]),
        (RESPONSES, {"input": [{"type": "agent_message", "content": [{"text": "Done."}]}]}, ["user\nDone."]),
        (RESPONSES, {"input": [{"role": "user", "name": "Ann", "content": "Hi"}]}, ["Ann: Hi"]),
        (RESPONSES, {"tools": [{"type": "file_search"}]}, ["cannot be used here: file search."]),
        (
            RESPONSES,
            {"tools": [{"type": "namespace", "name": "post", "description": "Mail.", "tools": TOOLS[RESPONSES]}]},
            ["post.ship", "Mail."],
        ),
        (
            RESPONSES,
            {"input": [{"type": "compaction", "encrypted_content": "x"}, {"type": "web_search_call"}, *user("Hi")]},
            [f"[compaction {NOTE}", f"[web_search_call {NOTE}"],
        ),
    ],
)
def test_the_smaller_parts_reach_the_prompt(scripted, route, body, words):
    prompt = prompt_of(scripted, route, asking(route, "Hi") | body)
    assert [word for word in words if word not in prompt] == []


@pytest.mark.parametrize(
    ("route", "body", "name"),
    [
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        (MESSAGES, {"tools": [{"type": "text_editor_20250728", "name": "edit"}]}, "text_editor_20250728"),
        (RESPONSES, {"tools": [{"type": "local_shell"}]}, "local_shell"),
        (RESPONSES, {"tools": TOOLS[CHAT]}, "without a name"),
        (RESPONSES, {"input": [*user("Hi"), {"type": "compaction_trigger"}]}, "compaction_trigger"),
        (CHAT, {"tools": TOOLS[RESPONSES]}, "without function"),
        (CHAT, {"tools": TOOLS[CHAT], "tool_choice": {"type": "function", "name": "ship"}}, "tool_choice.function"),
        (RESPONSES, {"tools": TOOLS[RESPONSES], "tool_choice": {"type": "function"}}, "tool_choice.name"),
        (CHAT, {"documents": [{"text": "A fact."}]}, "documents[0]"),
        (CHAT, {"chat_template_kwargs": {"documents": [{"text": "A fact."}]}}, "documents[0]"),
        (CHAT, {"continue_final_message": True}, "continue_final_message"),
    ],
)
def test_a_part_that_cannot_reach_the_model_is_named(scripted, route, body, name):
    assert scripted.call(route, asking(route, "Hi") | body).refused(400, name)


def test_documents_reach_a_template_that_reads_them():
    template = "{% for d in documents or [] %}{{ d.text }} {% endfor %}{{ messages[0].content }}"
    with serving(ScriptedEngine(template=template)) as client:
        assert prompt_of(client, CHAT, asking(CHAT, "So?") | {"documents": [{"text": "A fact."}]}) == "A fact. So?"


@pytest.mark.parametrize("style", ["xml", "json"])  # one prompt opens the reasoning, and the other leaves that open
def test_a_turn_is_continued_with_its_reasoning(style):
    def body(script, **turn):
        messages = [*user(saying(script)), {"role": "assistant", "reasoning_content": "First, </think>"} | turn]
        return {"messages": messages, "continue_final_message": True}

    with serving(ScriptedEngine(style)) as client:
        assert client.both(CHAT, body("add.\n</think>\n\nTwo.")) == ("Two.", "add.", [], "stop")
        assert client.engine.prompts[-1].endswith("<think>\nFirst, </think>")
        assert client.engine.tokenizer.markers["</think>"] not in client.engine.requests[-1].prompt

        assert client.both(CHAT, body("wo.", content="T")) == ("wo.", "", [], "stop")
        assert client.engine.prompts[-1].endswith("<think>\nFirst, </think>\n</think>\n\nT")
        assert client.json("/apply-template", body("wo.", content="T")) == {"prompt": client.engine.prompts[-1]}


@pytest.mark.parametrize("route", TOOLS)
def test_mistrals_rules_for_ids_and_turns_refuse_no_agent(route):
    late = {"role": "system", "content": "It is late."}
    messages = json.loads(json.dumps([late, *tool_loop(route, "Sent."), late]).replace('"a"', f'"call_{"0" * 24}"'))
    with serving(ScriptedEngine(template=STRICT)) as client:
        prompt = prompt_of(client, route, history(route, messages) | PLAIN)
        assert prompt_of(client, route, history(route, [*user("Hi"), late])) == "(user)Hi\n\nIt is late."
    call_id, result_id = re.findall(r"#(\w{9}) ", prompt)
    assert call_id == result_id and prompt.count("It is late.") == 2 and "Sent." in prompt
