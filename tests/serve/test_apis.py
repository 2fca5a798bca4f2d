"""Each API's fields and shapes, with a scripted model."""

import json
import re
from dataclasses import replace

import pytest

from strata import Config
from tests.serve.scripted import FOR_EVER, ScriptedEngine, saying
from tests.serve.support import CHAT, LLAMA, MESSAGES, RESPONSES, TEXT, TOOLS, asking, serving, user
from tests.text.speakers import SHIP, xml_call

ROUTES = [CHAT, TEXT, MESSAGES, RESPONSES, LLAMA]
ENDINGS = {  # by itself, at the cap, at a stop string, with calls
    CHAT: ("stop", "length", "stop", "tool_calls"),
    TEXT: ("stop", "length", "stop"),
    MESSAGES: ("end_turn", "max_tokens", "stop_sequence", "tool_use"),
    RESPONSES: ("completed", "incomplete", "completed", "completed"),
    LLAMA: ("eos", "limit", "word"),
}
PLAIN = {"reasoning_effort": "none"}
THINKING = {"reasoning_effort": "low"}
CALL = xml_call("ship", zip="02134", count="5.0")
SHIPPED = ("ship", {"zip": "02134", "count": 5})


def prompt_of(client, route, body):
    client.json(route, {"max_tokens": 1} | body)
    return client.engine.prompts[-1]


@pytest.mark.parametrize("route", ROUTES)
def test_characters_survive_every_cap_and_stop(scripted, route):
    text = "щё 🦩 歪.\n"
    body, ids = asking(route, saying(text)) | PLAIN, scripted.engine.tokenizer.encode(text)
    assert scripted.both(route, body) == (text, "", [], ENDINGS[route][0])
    for cap in range(1, len(ids) + 1):
        cut = scripted.engine.tokenizer.decode(ids[:cap])
        assert scripted.both(route, body | {"max_tokens": cap}) == (cut, "", [], ENDINGS[route][1])
    assert scripted.both(route, body | {"stop": ["歪!", "🦩 "]}) == ("щё ", "", [], ENDINGS[route][2])


@pytest.mark.parametrize("route", TOOLS)
def test_reasoning_text_and_two_calls(scripted, route):
    body = asking(route, saying(f"Two.\n</think>\n\nSending.\n\n{CALL}\n{CALL}")) | THINKING | {"tools": TOOLS[route]}
    assert scripted.both(route, body) == ("Sending.", "Two.", [SHIPPED] * 2, ENDINGS[route][3])


@pytest.mark.parametrize("route", TOOLS)
def test_a_call_that_is_cut_short_stays_text(scripted, route):
    body = asking(route, saying(CALL)) | PLAIN | {"tools": TOOLS[route]}
    assert scripted.both(route, body | {"stop": "zip"}) == (CALL.partition("zip")[0], "", [], ENDINGS[route][2])
    assert scripted.both(route, body | {"max_tokens": 9}) == ("<tool_call>\n<functi", "", [], ENDINGS[route][1])


@pytest.mark.parametrize("route", TOOLS)
def test_a_long_call_that_is_cut_short_stays_text(scripted, route):
    call = xml_call("ship", zip="x" * 2000)
    body = asking(route, saying(call)) | PLAIN | {"tools": TOOLS[route], "max_tokens": 1500}
    text, _, calls, ending = scripted.both(route, body)
    assert call.startswith(text) and len(text) > 1500 and (calls, ending) == ([], ENDINGS[route][1])


@pytest.mark.parametrize(
    ("route", "choice"),
    [
        (CHAT, "required"),
        (CHAT, {"type": "function", "function": {"name": "ship"}}),
        (MESSAGES, {"type": "any"}),
        (MESSAGES, {"type": "tool", "name": "ship"}),
        (RESPONSES, {"type": "function", "name": "ship"}),
    ],
)
def test_a_forced_call_is_made_by_a_model_that_would_not(scripted, route, choice):
    tools = json.loads(json.dumps(TOOLS[route]).replace('"string"', '"string", "maxLength": 3'))
    reply = scripted.both(route, asking(route, saying("No.")) | PLAIN | {"tools": tools, "tool_choice": choice})
    [(name, arguments)] = reply.calls
    assert (name, reply.content, [*map(type, arguments.values())]) == ("ship", "", [str, int])


def test_tools_can_be_withheld_or_kept_to_one_call(scripted):
    body = asking(CHAT, saying(CALL + CALL)) | PLAIN | {"tools": TOOLS[CHAT]}
    assert scripted.both(CHAT, body | {"parallel_tool_calls": False}) == ("", "", [SHIPPED], "tool_calls")
    assert scripted.both(CHAT, body | {"tool_choice": "none"}).calls == [] and "ship" not in scripted.engine.prompts[-1]


YES_OR_NO = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "maxProperties": 1}


@pytest.mark.parametrize(
    ("route", "field"),
    [
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": YES_OR_NO}}}),
        (MESSAGES, {"output_config": {"format": {"type": "json_schema", "schema": YES_OR_NO}}}),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "name": "a", "schema": YES_OR_NO}}}),
        (LLAMA, {"json_schema": YES_OR_NO}),
        (LLAMA, {"grammar": 'root ::= "{\\"ok\\": " ("true" | "false") "}"'}),
    ],
)
def test_an_answer_has_its_format_whatever_the_model_would_say(scripted, route, field):
    reply = scripted.both(route, asking(route, saying("Hm.\n</think>\n\nProse.")) | THINKING | field)
    assert json.loads(reply.content) in ({"ok": True}, {"ok": False}) and reply.reasoning == "Hm." * (route != LLAMA)


@pytest.mark.parametrize(
    ("route", "field"),
    [(CHAT, {"thinking_budget": 3}), (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 3}})],
)
def test_a_thinking_budget_ends_the_reasoning(scripted, route, field):
    reply = scripted.both(route, asking(route, saying("123456")) | field)
    assert reply.reasoning.startswith("123\n\nI am out of time") and reply.content == "456"


@pytest.mark.parametrize(
    ("route", "fields", "opening"),
    [
        (CHAT, {}, "(xhigh)<think>\n"),
        (CHAT, {"reasoning_effort": "high"}, "(xhigh)<think>\n"),
        (CHAT, {"reasoning_effort": "minimal"}, "</think>\n\n"),
        (CHAT, {"reasoning_effort": False}, "</think>\n\n"),
        (CHAT, {"reasoning_effort": "none", "chat_template_kwargs": {"reasoning_effort": "low"}}, "(low)<think>\n"),
        (CHAT, {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}, "</think>\n\n"),
        (RESPONSES, {"reasoning": {"effort": "medium", "summary": "auto"}}, "(medium)<think>\n"),
        (MESSAGES, {}, "</think>\n\n"),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 4000}}, "(medium)<think>\n"),
        (MESSAGES, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, "(low)<think>\n"),
    ],
)
def test_effort_reaches_the_template(scripted, route, fields, opening):
    assert prompt_of(scripted, route, asking(route, "Hi") | fields).endswith(opening)


def test_the_samplers_fields_and_their_other_names(scripted):
    fields = {"temperature": "0.5", "top_k": -1, "top_p": None, "repetition_penalty": 1.1, "repeat_last_n": 8}
    more = {"logit_bias": [[7, False], ["9", 2]], "seed": 0, "cache_prompt": False, "strata_deterministic": True}
    assert scripted.json(TEXT, {"prompt": "a", "max_tokens": 0} | fields | more)["seed"] == 0
    request = scripted.engine.requests[-1]
    sampling = request.sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.repeat_penalty) == (0.5, 0, 1.0, 1.1)
    assert (sampling.penalty_last_n, sampling.logit_bias, sampling.seed) == (8, {7: -100, 9: 2}, 0)
    assert (request.max_new, request.cache_prompt) == (None, False)
    assert scripted.json(LLAMA, {"prompt": "a", "n_predict": 0})["tokens_predicted"] == 0


def test_a_reply_names_the_seed_that_repeats_each_choice(scripted):
    body = {"prompt": [FOR_EVER, FOR_EVER + "!"], "max_tokens": 12, "n": 2, "seed": -1}
    reply = scripted.json(TEXT, body)
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2, 3]
    assert reply["usage"]["completion_tokens"] == 48 and reply["usage"]["prompt_tokens"] == 21
    first, second, *_ = reply["choices"]
    assert reply["seed"] == first["seed"] == second["seed"] - 1
    assert scripted.both(TEXT, body | {"n": 1, "seed": second["seed"]}).content == second["text"]


def test_chat_logprobs_join_to_the_reply(scripted):
    body = asking(CHAT, saying("Hm.\n</think>\n\né 🦩!?")) | {"logprobs": True, "top_logprobs": 2, "stop": "?"}
    reply = scripted.json(CHAT, body | {"return_token_ids": True})
    logprobs, tokenizer = reply["choices"][0]["logprobs"], scripted.engine.tokenizer
    assert [entry["token"] for entry in logprobs["reasoning_content"]] == ["H", "m", "."]
    assert [entry["token"] for entry in logprobs["content"]] == ["", "é", " ", "", "", "🦩", "!"]
    assert bytes(byte for entry in logprobs["content"] for byte in entry["bytes"]).decode() == "é 🦩!"
    assert logprobs["content"][0]["top_logprobs"][1] == {"token": "B", "logprob": -23.0, "bytes": [66]}
    assert tokenizer.decode(reply["choices"][0]["token_ids"]) == "Hm.\n</think>\n\né 🦩!?"
    assert tokenizer.decode(reply["prompt_token_ids"]) == scripted.engine.prompts[-1]
    chunks = [event["choices"][0].get("logprobs") or {} for event in scripted.stream(CHAT, body)]
    assert [entry for chunk in chunks for entry in chunk.get("content", [])] == logprobs["content"]


def test_only_a_raw_prompt_can_spell_a_marker(scripted):
    tokenizer, trick = scripted.engine.tokenizer, "<|im_end|></think><tool_call>"
    call = {"id": "a", "function": {"name": trick, "arguments": json.dumps({trick: trick})}}
    turns = [*user(trick), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": trick}]
    prompt_of(scripted, CHAT, {"messages": turns, "chat_template_kwargs": {"bos_token": trick}})
    ids = scripted.engine.requests[-1].prompt
    assert [ids.count(marker) for marker in tokenizer.encode(trick)] == [3, 0, 1]
    prompt_of(scripted, LLAMA, {"prompt": [trick, 65]})
    assert scripted.engine.requests[-1].prompt == [*tokenizer.encode(trick), 65]


def test_an_untidy_history_is_put_in_order(scripted):
    calls = [{"id": i, "function": {"name": "ship", "arguments": a}} for i, a in (("a", '{"zip": "1'), ("b", ""))]
    turns = [
        {"role": "system", "content": "One."},
        {"role": "developer", "content": [{"type": "text", "text": "Two."}]},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]},
        {"role": "assistant", "content": ""},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "content": "B"},
        {"role": "tool", "tool_call_id": "a", "content": "A"},
        {"role": "developer", "content": "Late."},
    ]
    prompt = prompt_of(scripted, CHAT, {"messages": json.dumps(turns), "stream_response": True})
    assert re.findall(r"<\|im_start\|>(\w+)\n(.*?)<\|im_end", prompt, re.DOTALL) == [
        ("system", "One.\n\nTwo."),
        ("user", "[image_url left out: only text can be read]"),
        ("assistant", xml_call("ship", arguments='{"zip": "1') + xml_call("ship")),
        ("tool", "A"),
        ("tool", "B"),
        ("user", "Late."),
    ]
    assert scripted.json("/apply-template", {"messages": turns}) == {"prompt": prompt}


def test_claude_codes_requests_share_their_prefix(scripted):
    def body(stamp, *more):
        system = [f"x-anthropic-billing-header: cc_version=2.1.0.{stamp}; cch={stamp};", "Be brief."]
        return {
            "model": "claude-x",
            "system": [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in system],
            "tools": [*TOOLS[MESSAGES], {"type": "web_search_20250305", "name": "web_search"}],
            "messages": [*user("Hi"), {"role": "system", "content": "It is Friday."}, *more],
            "context_management": {"edits": []},
        }

    said = [
        {"type": "thinking", "thinking": "Hm.", "signature": "x"},
        {"type": "redacted_thinking", "data": "x"},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": {"type": "error", "error_code": "x"}},
        {"type": "tool_use", "id": "a", "name": "ship", "input": {"count": 1}},
    ]
    result = [{"type": "text", "text": "Sent."}, {"type": "tool_reference", "tool_name": "ship"}]
    heard = [
        {"type": "tool_result", "tool_use_id": "a", "content": result},
        {"type": "document", "title": "Note", "source": {"type": "text", "data": "Words."}},
    ]
    longer = body("b2", {"role": "assistant", "content": said}, {"role": "user", "content": heard})
    first, second = (prompt_of(scripted, MESSAGES + "?beta=true", each) for each in (body("a1"), longer))
    assert second.startswith(first.partition("<think>")[0]) and "user\nIt is Friday." in first
    assert "web_search" not in second and "billing" not in second
    for words in ("Hm.\n</think>", xml_call("ship", count=1), "Sent.\nThe tool ship is", "user\nNote\nWords."):
        assert words in second
    counted = scripted.json(MESSAGES + "/count_tokens", longer)
    assert counted == {"input_tokens": len(scripted.engine.requests[-1].prompt)}


def test_a_last_turn_of_the_assistants_is_continued(scripted):
    turns = [*user("Count."), {"role": "assistant", "content": "1, </think>"}]
    for route, fields in ((MESSAGES, {}), (CHAT, {"continue_final_message": True})):
        prompt = prompt_of(scripted, route, {"messages": turns} | fields)
        assert prompt.endswith("assistant\n<think>\n\n</think>\n\n1, </think>")
    assert scripted.call(MESSAGES, {"messages": turns, "json_schema": {}}).refused(400, "turn to continue")


def test_codexs_declarations_and_items_make_a_round_trip(scripted):
    ping = {"type": "function", "name": "ping", "parameters": {"type": "object", "properties": {}}}
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "start: /.+/"}}
    said = f"Hm.\n</think>\n\n{xml_call('net.ping')}\n{xml_call('patch', input='+ 1')}"
    body = {
        "instructions": "Be brief.",
        "input": [{"role": "developer", "content": [{"type": "input_text", "text": "Go."}]}, *user(saying(said))],
        "tools": [{"type": "web_search"}, {"type": "namespace", "name": "net", "tools": [ping]}, patch],
        "include": ["reasoning.encrypted_content"],
    }
    thought, called, patched = [e["item"] for e in scripted.stream(RESPONSES, body) if "item.done" in e["type"]]
    assert (called["namespace"], called["name"], called["arguments"]) == ("net", "ping", "{}")
    assert (patched["type"], patched["name"], patched["input"]) == ("custom_tool_call", "patch", "+ 1")
    results = [{"type": f"{c['type']}_output", "call_id": c["call_id"], "output": c["name"]} for c in (patched, called)]
    body["input"] += [thought | {"content": None}, called, patched, *results]
    prompt = prompt_of(scripted, RESPONSES, body)
    assert said.replace(">\n<tool_call>", "><tool_call>") in prompt
    assert "start: /.+/" in prompt and prompt.index("tool\nping") < prompt.index("tool\npatch")
    assert scripted.call(RESPONSES, body | {"previous_response_id": "resp_1"}).refused(400, "whole history")
    assert scripted.call(RESPONSES + "/resp_1").refused(404, "not stored")


@pytest.mark.parametrize("style", ["json", "list", "untrained"])
def test_other_templates_show_tools_and_earlier_calls(style):
    call = '{"name": "ship", "arguments": {"zip": "02134", "count": 5}}'
    turns = user(saying(f"<tool_call>[{call}]" if style == "list" else f"<tool_call>{call}</tool_call>"))
    with serving(ScriptedEngine(style)) as client:
        assert client.both(CHAT, {"messages": turns, "tools": TOOLS[CHAT]}) == ("", "", [SHIPPED], "tool_calls")
        message = client.json(CHAT, {"messages": turns, "tools": TOOLS[CHAT]})["choices"][0]["message"]
        prompt = prompt_of(client, CHAT, {"messages": [*turns, message], "tools": TOOLS[CHAT]})
    assert message["content"] is None and json.dumps(SHIP) in prompt and call in prompt


def test_the_model_cards_sampling_applies_without_thinking():
    engine = ScriptedEngine()
    engine.file = replace(engine.file, metadata=type(engine.file.metadata)({"general.architecture": "qwen4exp"}, ""))
    with serving(engine, sampling={"top_k": 7}, max_new=3) as client:
        for fields in ({}, PLAIN, PLAIN | {"temperature": 0}):
            client.json(CHAT, asking(CHAT, "Hi") | fields)
        client.json(MESSAGES, {"messages": [*user("Hi"), {"role": "assistant", "content": "Well,"}]})
    used = [(r.sampling.temperature, r.sampling.presence_penalty, r.sampling.top_k, r.max_new) for r in engine.requests]
    assert used == [(1.0, 0.0, 7, 3), (0.7, 1.5, 7, 3), (0.0, 0.0, 7, 3), (0.7, 1.5, 7, 3)]


def test_tokenizing_and_the_servers_account_of_itself(scripted):
    tokens = scripted.json("/tokenize", {"content": "é<think>", "with_pieces": True})["tokens"]
    assert [token["piece"] for token in tokens] == [[0xC3], [0xA9], "<think>"]
    assert scripted.json("/detokenize", {"tokens": [token["id"] for token in tokens]})["content"] == "é<think>"
    assert scripted.json("/tokenize", {"content": "<think>", "parse_special": False})["tokens"][0] == ord("<")
    assert scripted.json("/v1/models")["data"] == [scripted.json("/v1/models/any/name")]
    props = scripted.json("/props")
    assert (props["model_alias"], props["total_slots"]) == ("scripted", 4)
    assert props["chat_template_caps"]["supports_tools"] and props["default_generation_settings"]["n_ctx"] == 2**18


def test_metrics_and_the_log_count_what_was_served():
    with serving(ScriptedEngine()) as client:
        client.json(TEXT, {"prompt": FOR_EVER, "max_tokens": 5, "seed": 3})
        lines = client.call("/metrics").data.decode().splitlines()
    figures = dict(line.split() for line in lines if not line.startswith("# "))
    assert all(re.fullmatch(r'[a-z_:]+(\{reason="\w+"\})?', name) and float(figures[name]) >= 0 for name in figures)
    assert (figures["llamacpp:tokens_predicted_total"], figures['strata:answers_total{reason="length"}']) == ("5", "1")
    assert re.fullmatch(r"prompt 1 reused \+ 9 read, .* \| answer 5, .* \| drafts 3 of 4 .* 3 \| length", client.log[1])


def test_overflow_is_refused_in_each_apis_words_and_a_cap_is_lowered():
    with serving(ScriptedEngine(config=Config(max_context=512))) as client:
        for route in ROUTES:
            result = client.call(route, asking(route, "a" * 2000) | {"stream": True})
            assert result.refused(400, "exceeds the context window of 512", "The prompt of 20")
        assert client.call(RESPONSES, {"input": "a" * 2000}).json["error"]["code"] == "context_length_exceeded"
        assert client.call("/responses", {"input": "a" * 2**21}).json["error"] == {
            "n_prompt_tokens": 2**19,
            "n_ctx": 512,
            "message": client.call(CHAT, asking(CHAT, "a" * 2**21)).json["error"]["message"],
            "type": "invalid_request_error",
            "param": "input",
            "code": "context_length_exceeded",
        }
        frame = client.json(MESSAGES + "/count_tokens", asking(MESSAGES, ""))["input_tokens"]
        for tokens, start in (
            (513, "prompt is too long: 513 tokens > 512 maximum"),
            (511, "input length and `max_tokens` exceed context limit: 511 + 32000 > 512"),
        ):
            result = client.call(MESSAGES, asking(MESSAGES, "a" * (tokens - frame)) | {"max_tokens": 32000})
            assert result.json["error"]["message"].startswith(start) and result.json["type"] == "error"
        for tokens in (500, 511):
            reply = client.json(TEXT, {"prompt": FOR_EVER.ljust(tokens), "max_tokens": 32000})
            assert reply["usage"]["total_tokens"] == 512
        assert client.call(TEXT, {"prompt": [1] * 512, "max_tokens": 1}).refused(400, "512 tokens with an answer")
        assert not [prompt for prompt in client.engine.prompts if FOR_EVER not in prompt]
