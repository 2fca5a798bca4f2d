"""Every field of a request is honoured, refused by name, or unable to change an answer."""

import json
import re
from pathlib import Path

import pytest
from anthropic.types import ModelInfo
from anthropic.types.beta import message_create_params
from openai.types import completion_create_params
from openai.types.chat import ChatCompletion
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import Response, response_create_params

from strata import Config
from strata.serve import unsupported
from strata.serve.apis.chat import ChatBody
from strata.serve.apis.completions import CompletionsBody
from strata.serve.apis.llama import CompletionBody
from strata.serve.apis.messages import MessagesBody
from strata.serve.apis.responses import ResponsesBody
from strata.serve.apis.tokens import MAX_PIECES_BYTES
from strata.serve.model import MAX_REPLY_ENTRIES
from tests.serve.scripted import FOR_EVER, ScriptedEngine, saying
from tests.serve.support import CHAT, LLAMA, MESSAGES, RESPONSES, ROOT, TEXT, TOOLS, asking, serving, user
from tests.serve.test_apis import CALL, ENDINGS, PLAIN, ROUTES, SHIPPED, YES_OR_NO, prompt_of
from tests.text.speakers import SHIP, xml_call

BODIES = [ChatBody, CompletionsBody, CompletionBody, MessagesBody, ResponsesBody]


@pytest.mark.parametrize(
    ("body", "parameters"),
    [
        (ChatBody, chat_create_params.CompletionCreateParamsBase),
        (CompletionsBody, completion_create_params.CompletionCreateParamsBase),
        (ResponsesBody, response_create_params.ResponseCreateParamsBase),
        (MessagesBody, message_create_params.MessageCreateParamsBase),
        *((body, other) for body in BODIES for other in BODIES if other is not body),
    ],
)
def test_every_field_of_the_sdks_and_of_the_other_routes_is_accounted_for(body, parameters):
    keys = parameters.known_keys() if parameters in BODIES else parameters.__annotations__.keys()
    assert keys - body.known_keys() - unsupported.REFUSED - unsupported.IGNORED == set()


def test_the_manual_names_every_field_that_is_refused():
    named = set(re.findall(r"`([\w.]+)`", Path(ROOT, "docs/server.md").read_text()))
    read = {key for body in BODIES for key in body.known_keys()}
    assert unsupported.REFUSED - read - named == set() and not unsupported.REFUSED & unsupported.IGNORED


@pytest.mark.parametrize(
    ("route", "field", "value"),
    [
        (LLAMA, "lora", [{"id": 0, "scale": 0.5}]),
        (LLAMA, "samplers", ["temperature", "top_k"]),
        (LLAMA, "samplers", "kkt"),
        (LLAMA, "samplers", ["top_k", "infill"]),
        (LLAMA, "mirostat", 2),
        (LLAMA, "typical_p", 0.9),
        (LLAMA, "tools", TOOLS[CHAT]),
        (LLAMA, "suffix", "end"),
        (TEXT, "best_of", 3),
        (TEXT, "min_tokens", 5),
        (TEXT, "skip_special_tokens", False),
        (TEXT, "truncate_prompt_tokens", 10),
        (CHAT, "dry_multiplier", 0.8),
        (CHAT, "web_search_options", {}),
        (CHAT, "modalities", ["text", "audio"]),
        (CHAT, "chat_template", "{{ messages }}"),
        (CHAT, "system", "Be brief."),
        (CHAT, "structured_outputs", {"structural_tag": "{}"}),
        (MESSAGES, "mcp_servers", [{"name": "a"}]),
        (MESSAGES, "output_config", {"task_budget": {"total": 9}}),
        (MESSAGES, "context_management", {"edits": [{"type": "clear_tool_uses_20250919"}]}),
        (RESPONSES, "context_management", [{"type": "compaction"}]),
        (LLAMA, "adaptive_target", 0.5),
        (RESPONSES, "prompt", {"id": "p"}),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(scripted, route, field, value):
    result = scripted.call(route, asking(route, "Hi") | {field: value})
    assert result.refused(400, field)


def test_fields_that_ask_for_nothing_pass_and_unknown_ones_are_logged_once():
    neutral = {
        **{"typical_p": 1, "mirostat": 0, "mirostat_tau": 5, "top_n_sigma": -1, "xtc_probability": 0.0, "user": "u"},
        **{"lora": [{"id": 0, "scale": 0}], "skip_special_tokens": True, "modalities": ["text"], "best_of": 1},
        **{"samplers": "edskypmxt", "min_tokens": 3, "ignore_eos": True, "max_tokens": 3, "seed": 0},
    }
    with serving(ScriptedEngine()) as client:
        for fields in (neutral, {"temprature": 0}, {"temprature": 1}, {"reasoning": {"efort\n": "low"}}):
            client.json(CHAT, asking(CHAT, "Hi") | fields)
        for batch in "abc":
            client.json(TEXT, {"prompt": "a"} | {f"{batch}{n}": 1 for n in range(200)})
    lines = [line for line in client.log if line.startswith("Ignoring")]
    assert lines[:2] == ["Ignoring the request key 'temprature'.", "Ignoring the request key 'efort\\n'."]
    assert len(lines) == 4 and "".join(lines).count("'") == 2 * unsupported.MAX_LOGGED_KEYS
    assert client.engine.requests[0].sampling == type(client.engine.sampling)(seed=0)


def test_what_clients_send_by_default_passes(scripted):
    silly_tavern = {
        **{"adaptive_target": -0.01, "adaptive_decay": 0.9, "top_n_sigma": 0, "min_keep": 0, "min_tokens": 0},
        **{"typical_p": 1, "mirostat": 0, "dry_multiplier": 0, "xtc_probability": 0, "xtc_threshold": 0.1},
        **{"skip_special_tokens": True, "grammar": "", "logit_bias": [], "repeat_last_n": 0, "top_k": 0},
        "samplers": ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
    }
    claude_code = {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}
    llama_ui = {"reasoning_format": "auto", "reasoning_control": True, "return_progress": True, "max_tokens": -1}
    for route, fields in ((LLAMA, silly_tavern), (MESSAGES, claude_code), (CHAT, llama_ui)):
        assert scripted.call(route, asking(route, "Hi") | fields).status == 200


def test_both_lists_of_stop_strings_count(scripted):
    prompt_of(scripted, MESSAGES, asking(MESSAGES, "Hi") | {"stop": "a", "stop_sequences": ["b", "a"]})
    assert scripted.engine.requests[-1].stop == ["a", "b"]


def test_a_stage_that_samplers_omits_is_off(scripted):
    fields = {"top_k": 5, "top_p": 0.5, "temperature": 0.3, "presence_penalty": 1, "samplers": ["top-k", "dry", "temp"]}
    prompt_of(scripted, LLAMA, {"prompt": "a"} | fields)
    sampling = scripted.engine.requests[-1].sampling
    assert (sampling.top_k, sampling.top_p, sampling.temperature, sampling.presence_penalty) == (5, 1.0, 0.3, 0.0)


def test_a_text_is_biased_token_by_token_as_in_llama_server(scripted):
    for biases, expected in (
        ([["word", False], ["oo7", 1.5], [55, 1]], {"w": -100, "o": -100, "r": -100, "d": -100, "7": 2.5}),
        ({"aa": -1, "66": 2}, {"a": -2, "B": 2}),
    ):
        prompt_of(scripted, LLAMA, {"prompt": "a", "logit_bias": biases})
        assert scripted.engine.requests[-1].sampling.logit_bias == {ord(char): b for char, b in expected.items()}
    assert scripted.call(LLAMA, {"prompt": "a", "logit_bias": [["a", 500]]}).refused(400, "bias of 'a' is 500")


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_json": YES_OR_NO, "response_format": {"type": "json_object"}}, r'\{\s*"ok":\s*(true|false)\s*\}'),
        ({"structured_outputs": {"json": json.dumps(YES_OR_NO)}}, r'\{\s*"ok":\s*(true|false)\s*\}'),
        ({"guided_choice": ["yes", "no (sorry)"]}, r"yes|no \(sorry\)"),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"guided_regex": "[0-9]{3}-x"}, "[0-9]{3}-x"),
        ({"structured_outputs": {"regex": "[0-9]{3}"}}, "[0-9]{3}"),
        ({"guided_grammar": 'root ::= "a" | "b"'}, "a|b"),
        ({"structured_outputs": {"grammar": 'root ::= "a" | "b"'}}, "a|b"),
    ],
)
@pytest.mark.parametrize("route", [CHAT, TEXT])
def test_vllms_formats_bind_the_answer(scripted, route, fields, pattern):
    assert re.fullmatch(pattern, scripted.both(route, asking(route, saying("Prose.")) | PLAIN | fields).content)


def test_two_formats_are_refused(scripted):
    body = asking(CHAT, "Hi") | {"json_schema": YES_OR_NO}
    assert scripted.call(CHAT, body | {"guided_json": SHIP}).refused(400, "guided_json cannot be used with json_schema")
    assert scripted.call(CHAT, body | {"guided_regex": "a"}).refused(400, "guided_regex", "json_schema")


@pytest.mark.parametrize("route", ROUTES)
def test_a_stop_token_ends_the_answer_and_a_bad_word_is_not_written(scripted, route):
    body = asking(route, saying("one, two")) | PLAIN | {"max_tokens": 30, "cache_salt": "mine"}
    assert scripted.both(route, body | {"stop_token_ids": [ord(",")]}) == ("one", "", [], ENDINGS[route][0])
    assert scripted.engine.requests[-1].cache_salt
    text = scripted.both(route, body | {"bad_words": ["two"]}).content
    assert text.startswith("one, ") and "two" not in text


@pytest.mark.parametrize("route", TOOLS)
def test_a_strict_tool_keeps_to_its_enum_in_a_free_call(scripted, route):
    schema = {"type": "object", "properties": {"way": {"enum": ["air", "sea"]}}, "required": ["way"]}
    tool = {"name": "ship", "strict": True, "input_schema" if route == MESSAGES else "parameters": schema}
    tools = [{"type": "function", "function": tool} if route == CHAT else tool]
    body = asking(route, saying(xml_call("ship", way="rail"))) | PLAIN | {"tools": tools, "max_tokens": 99}
    assert scripted.both(route, body).calls[0] in [("ship", {"way": "air"}), ("ship", {"way": "sea"})]


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
def test_only_allowed_tools_are_called_though_all_are_shown(scripted, route):
    def entry(name):
        return {"type": "function"} | ({"function": {"name": name}} if route == CHAT else {"name": name})

    def body(name, mode):
        allowed = {"mode": mode, "tools": [entry(name)]}
        choice = {"type": "allowed_tools"} | ({"allowed_tools": allowed} if route == CHAT else allowed)
        tools = [*TOOLS[route], entry("ping")]
        return asking(route, saying(CALL)) | PLAIN | {"tools": tools, "tool_choice": choice, "max_tokens": 200}

    assert scripted.both(route, body("ship", "auto")).calls == [SHIPPED]
    assert "ship" not in dict(scripted.both(route, body("ping", "auto")).calls)
    assert dict(scripted.both(route, body("ping", "required")).calls).keys() == {"ping"}
    assert '"name": "ship"' in scripted.engine.prompts[-1]
    assert scripted.call(route, body("pong", "auto")).refused(400, "'pong'")


def test_functions_make_a_round_trip_in_their_older_shape(scripted):
    body = asking(CHAT, saying(CALL + CALL)) | PLAIN | {"functions": [{"name": "ship", "parameters": SHIP}]}
    (choice,) = ChatCompletion.model_validate(reply := scripted.json(CHAT, body)).choices
    call = choice.message.function_call
    assert (call.name, json.loads(call.arguments)) == SHIPPED and not choice.message.tool_calls
    chunks = [event["choices"][0] for event in scripted.stream(CHAT, body)]
    deltas = [chunk["delta"]["function_call"] for chunk in chunks if "function_call" in chunk["delta"]]
    assert (deltas[0]["name"], "".join(delta["arguments"] for delta in deltas)) == (call.name, call.arguments)
    assert choice.finish_reason == chunks[-1]["finish_reason"] == "function_call"

    body["messages"] += [reply["choices"][0]["message"], {"role": "function", "name": "ship", "content": "Sent."}]
    prompt = prompt_of(scripted, CHAT, body)
    assert xml_call("ship", zip="02134", count=5) in prompt and "tool\nSent." in prompt
    forced = asking(CHAT, "Hi") | PLAIN | {"functions": [{"name": "ping"}], "function_call": {"name": "ping"}}
    assert scripted.json(CHAT, forced)["choices"][0]["message"]["function_call"]["name"] == "ping"


def test_a_custom_tool_makes_a_round_trip_in_a_chat(scripted):
    def body(said, **keys):
        tools = [{"type": "custom", "custom": {"name": "sql", **keys}}]
        return asking(CHAT, saying(xml_call("sql", input=said))) | PLAIN | {"tools": tools, "max_tokens": 99}

    free = body('SELECT "a"')
    message = scripted.json(CHAT, free)["choices"][0]["message"]
    assert [(c["type"], c["custom"]) for c in message["tool_calls"]] == [
        ("custom", {"name": "sql", "input": 'SELECT "a"'})
    ]
    deltas = [call for e in scripted.stream(CHAT, free) for call in e["choices"][0]["delta"].get("tool_calls", [])]
    assert "".join(delta["custom"]["input"] for delta in deltas) == 'SELECT "a"'
    assert xml_call("sql", input='SELECT "a"') in prompt_of(scripted, CHAT, free | {"messages": [*user("Hi"), message]})

    bound = body("many", format={"type": "grammar", "grammar": {"syntax": "regex", "definition": "[0-9]{2}"}})
    call = scripted.json(CHAT, bound)["choices"][0]["message"]["tool_calls"][0]
    assert re.fullmatch("[0-9]{2}", call["custom"]["input"])


def test_logprobs_of_a_response_are_a_chats(scripted):
    script, fields = saying("Hm.\n</think>\n\né!"), {"top_logprobs": 2}
    expected = scripted.json(CHAT, asking(CHAT, script) | fields)["choices"][0]["logprobs"]["content"]
    reply = scripted.json(RESPONSES, asking(RESPONSES, script) | fields)
    assert reply["output"][1]["content"][0]["logprobs"] == expected and len(expected) == 3
    events = scripted.stream(RESPONSES, asking(RESPONSES, script) | fields)
    assert [entry for e in events if e["type"].endswith("output_text.delta") for entry in e["logprobs"]] == expected
    included = scripted.json(RESPONSES, asking(RESPONSES, script) | {"include": ["message.output_text.logprobs"]})
    assert included["output"][1]["content"][0]["logprobs"] == [entry | {"top_logprobs": []} for entry in expected]


def test_prompt_logprobs_are_those_that_echo_gives(trained):
    body = {"max_tokens": 1, "prompt_logprobs": 2, "return_token_ids": True}
    chat = trained.json(CHAT, asking(CHAT, "Hi") | body)
    ids = chat["prompt_token_ids"]
    (choice,) = trained.json(TEXT, {"prompt": ids, "logprobs": 0} | body)["choices"]
    assert choice["prompt_logprobs"] == chat["prompt_logprobs"] and len(choice["logprobs"]["top_logprobs"][0]) == 1

    echo = {"prompt": ids, "max_tokens": 0, "echo": True, "logprobs": 2, "return_tokens_as_token_ids": True}
    first, *expected = trained.json(TEXT, echo)["choices"][0]["logprobs"]["top_logprobs"]
    nothing, *scores = chat["prompt_logprobs"]
    assert first is nothing is None
    assert [{f"token_id:{token}": entry["logprob"] for token, entry in row.items()} for row in scores] == expected
    assert all(max(row.values(), key=lambda entry: entry["logprob"])["rank"] == 1 for row in scores)
    assert trained.call(TEXT, {"prompt": ids, "stream": True} | body).refused(400, "prompt_logprobs")


@pytest.mark.parametrize(
    "fields", [{"thinking": {"type": "disabled"}}, {"enable_thinking": False}, {"reasoning": {"enabled": False}}]
)
def test_other_servers_switches_for_reasoning(scripted, fields):
    assert prompt_of(scripted, CHAT, asking(CHAT, "Hi") | fields).endswith("</think>\n\n")


def test_replies_have_the_keys_that_the_sdks_require(scripted):
    usage = Response.model_validate(scripted.json(RESPONSES, {"input": "Hi"})).usage
    assert usage.input_tokens_details.cache_write_tokens == 0
    assert ModelInfo.model_validate(scripted.json("/v1/models")["data"][0]).model_dump()["lifecycle"] == "active"
    overflow = scripted.call(CHAT, asking(CHAT, "a" * 2**23))
    assert overflow.refused(400, "exceeds the available context size", "exceeds the context window")


def test_a_reply_that_could_grow_too_large_is_refused_before_any_work():
    with serving(ScriptedEngine(config=Config(max_context=2**15))) as client:
        for fields in (
            {"prompt": "a" * 500, "n": 64, "echo": True, "logprobs": 128, "max_tokens": 0},
            {"prompt": "a" * 500, "n": 64, "prompt_logprobs": 128},
            {"prompt": "a", "n": 64, "logprobs": 128, "max_tokens": 500},
            {"prompt": "a" * 20000, "n": 128, "echo": True, "max_tokens": 1},
        ):
            assert client.call(TEXT, fields).refused(400, f"the limit is {MAX_REPLY_ENTRIES:,}")
        assert not client.engine.requests
        pieces = {"content": "é" * (MAX_PIECES_BYTES // 2 + 1), "with_pieces": True}
        assert client.call("/tokenize", pieces).refused(400, "with_pieces", f"{MAX_PIECES_BYTES:,}")

        for logprobs, cap in ((20, None), (128, MAX_REPLY_ENTRIES // 128)):
            client.json(TEXT, {"prompt": "a", "logprobs": logprobs})
            assert client.engine.requests[-1].max_new == cap


def test_a_prompt_is_tokenized_once_for_all_its_answers(monkeypatch):
    with serving(ScriptedEngine()) as client:
        tokenizer, calls = client.engine.tokenizer, []
        encode = tokenizer.encode_parts
        monkeypatch.setattr(tokenizer, "encode_parts", lambda parts: calls.append("".join(parts)) or encode(parts))
        for route in (CHAT, TEXT):
            assert len(client.json(route, asking(route, FOR_EVER) | {"n": 16, "max_tokens": 1})["choices"]) == 16
    assert sum(FOR_EVER in text for text in calls) == 2


def test_a_chat_can_be_tokenized(scripted):
    prompt_of(scripted, CHAT, asking(CHAT, "Hi"))
    assert scripted.json("/tokenize", asking(CHAT, "Hi")) == {"tokens": scripted.engine.requests[-1].prompt}


@pytest.mark.parametrize("route", TOOLS)
@pytest.mark.parametrize("length", [5000, 2**21])  # the longer is refused before it is tokenized
def test_an_overflow_has_the_words_that_litellm_looks_for(seeing, route, length):
    result = seeing.call(route, asking(route, "a" * length))
    assert result.refused(400, "prompt is too long" if route == MESSAGES else "exceeds the available context size")
