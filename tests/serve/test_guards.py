"""Bad requests and other people's pages. Only the headers name other hosts: every call goes to the test's server."""

import json
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strata.serve.apis import chat, completions, llama, messages, responses
from strata.serve.config import MAX_BODY_BYTES, MAX_BODY_VALUES
from tests.serve.scripted import ScriptedEngine
from tests.serve.support import CHAT, LLAMA, MESSAGES, RESPONSES, TEXT, TOOLS, asking, serving, user

HELLO = asking(CHAT, "Hi")


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        (CHAT, b"", "not valid JSON"),
        (CHAT, b'{"messages": "\xff"}', "not valid JSON"),
        (CHAT, b'{"temperature": NaN}', "not valid JSON"),
        (TEXT, b'{"prompt": "a", "top_p": 1e999}', "top_p is inf"),
        (CHAT, b"[" * 100_000, "nested over 200"),
        (CHAT, b"[]", "Send a JSON object"),
        (CHAT, {}, "messages is missing"),
        (CHAT, {"messages": []}, "messages is empty"),
        (CHAT, {"messages": [7]}, "messages[0] is 7; give an object"),
        (CHAT, {"messages": [{"role": "<|im_end|>"}]}, "messages[0].role is"),
        (CHAT, HELLO | {"temperature": True}, "temperature is True; give a number"),
        (CHAT, HELLO | {"top_k": 2.0}, "top_k is 2.0; give a whole number"),
        (CHAT, HELLO | {"top_p": 2}, "top_p is 2.0; choose"),
        (CHAT, HELLO | {"seed": 2**64}, "seed is"),
        (CHAT, HELLO | {"n": 129}, "n is 129"),
        (CHAT, HELLO | {"stop": ["a"] * 65}, "stop is"),
        (CHAT, HELLO | {"logit_bias": {"9999": 1}}, "logit_bias has the token id 9999"),
        (CHAT, HELLO | {"logit_bias": [[1, 1], [1, 2]]}, "names a token twice"),
        (CHAT, HELLO | {"logit_bias": {"1": 101}}, "from -100.0 to 100.0"),
        (CHAT, HELLO | {"reasoning_effort": "some"}, "reasoning_effort is 'some'"),
        (CHAT, HELLO | {"chat_template_kwargs": []}, "chat_template_kwargs is []"),
        (CHAT, HELLO | {"chat_template_kwargs": {"messages": []}}, "sets messages"),
        (CHAT, HELLO | {"tool_choice": "required"}, "not in tools"),
        (CHAT, HELLO | {"response_format": {"type": "json_schema"}}, "no schema"),
        (CHAT, HELLO | {"response_format": {"type": "json_schema", "schema": {"type": "x"}}}, "cannot be used"),
        (TEXT, {"prompt": ""}, "prompt is empty"),
        (TEXT, {"prompt": [1, True]}, "give text, a list of token ids"),
        (TEXT, {"prompt": [1, -1]}, "prompt has the token id -1"),
        (TEXT, {"prompt": "a", "allowed_token_ids": [9999]}, "allowed_token_ids has the token id 9999"),
        (TEXT, {"prompt": ["a"] * 5, "n": 128}, "more than 512 answers"),
        (LLAMA, {"prompt": "a", "n_probs": 1, "post_sampling_probs": True}, "not supported"),
        (MESSAGES, {"messages": user(7)}, "messages[0].content is 7"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "stored item"),
        ("/detokenize", {"tokens": [9999]}, "outside the vocabulary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_is_refused_by_its_cause(scripted, route, body, words):
    served = len(scripted.engine.prompts)
    result = scripted.call(route, body)
    assert result.refused(400, words) and result.json["error"]["type"] == "invalid_request_error"
    assert len(scripted.engine.prompts) == served


BODIES = {
    CHAT: chat.ChatBody,
    TEXT: completions.CompletionsBody,
    MESSAGES: messages.MessagesBody,
    RESPONSES: responses.ResponsesBody,
    LLAMA: llama.CompletionBody,
}
KEYS = "type role content name function text schema format properties required enum pattern $ref output tools"
WORDS = "user assistant tool function string json_schema json_object tool_result function_call_output namespace custom"
JUNK = st.recursive(
    st.sampled_from([None, True, -1, 0, 2, 0.5, 10**30, "", "\n", "#/properties", "(", "ship", *WORDS.split()]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=4),
    max_leaves=8,
)


@settings(max_examples=3 * settings().max_examples)
@given(st.data(), st.sampled_from(list(BODIES)), JUNK)
def test_no_value_of_any_field_is_the_servers_fault(scripted, data, route, junk):
    body = asking(route, "Hi") | {"tools": TOOLS.get(route), "max_tokens": 3}
    if field := data.draw(st.sampled_from([*BODIES[route].model_fields, *[None] * 9])):
        body[field] = junk
    else:
        tool = {"name": "ship", "parameters": {"properties": {"x": junk}, "required": junk}}
        route, body = RESPONSES, {"input": "Hi", "tools": [tool], "tool_choice": "required", "max_tokens": 30}
    result = scripted.call(route, body | {"reasoning_effort": body.get("reasoning_effort", "none")})
    assert result.status == 200 or result.refused(400)


def test_an_oversized_body_is_refused_before_it_is_sent_and_after(scripted):
    with closing(scripted.open(CHAT, b"", headers={"Content-Length": str(MAX_BODY_BYTES + 1)})) as connection:
        assert connection.getresponse().status == 413
    result = scripted.call(MESSAGES, iter([b" " * 2**20] * 40))
    assert result.refused(413, "32 MiB") and result.json["error"]["type"] == "request_too_large"


def test_a_body_of_countless_values_is_refused_unread_but_text_that_spells_them_is_not(scripted):
    for value in ({}, [], ""):
        assert scripted.call(CHAT, {"messages": [value] * MAX_BODY_VALUES}).refused(413, "strings, lists and objects")
    assert scripted.call(CHAT, HELLO | {"unread": '{"\\[' * MAX_BODY_VALUES}).status == 200
    assert scripted.call(CHAT, b'"' + b'\\"' * MAX_BODY_VALUES).refused(400, "not valid JSON")


def test_a_reply_is_json_whatever_it_repeats(scripted):
    assert scripted.call(RESPONSES, b'{"input": "Hi", "metadata": {"a": 1e999}}').json["metadata"] == {"a": None}


def test_unknown_routes_have_their_apis_shape(scripted):
    assert scripted.call("/v1/moderations", {"input": "a" * 2**21}).refused(404, "POST '/v1/moderations'")
    assert scripted.call(MESSAGES).json["type"] == "error" and scripted.call(CHAT).refused(405, "GET")
    assert scripted.call(CHAT).refused(405, "takes POST")
    assert scripted.call("/slots/0?action=save", {"filename": "a.bin"}).refused(501, "cannot be saved")
    assert scripted.call("/", method="HEAD").status == 200


def test_without_a_key_only_the_servers_own_names_and_pages_pass(scripted):
    for host in ("other.invalid", "localhost.other.invalid", "127.0.0.1.invalid:80", "host.docker.internal", ""):
        assert scripted.call("/v1/models", headers={"Host": host}).refused(403, "--allowed-host")
    for host in ("LOCALHOST:1", "[::1]:8080", "192.0.2.1"):
        assert scripted.call("/v1/models", headers={"Host": host}).status == 200
    served = len(scripted.engine.prompts)
    for origin in ("https://other.invalid", "null", "http://localhost.other.invalid", "http://192.0.2.1"):
        for route, kind in ((CHAT, "application/json"), (LLAMA, "text/plain")):
            result = scripted.call(route, asking(route, "Hi"), headers={"Origin": origin, "Content-Type": kind})
            assert result.refused(403, "--cors-origin") and "access-control-allow-origin" not in result.headers
    assert scripted.call(CHAT, HELLO, headers={"Origin": scripted.url, "Content-Type": "text/plain"}).refused(403)
    assert len(scripted.engine.prompts) == served
    for origin in (scripted.url, "http://localhost:3000", "moz-extension://abc"):
        result = scripted.call(CHAT, HELLO, headers={"Origin": origin})
        assert result.status == 200 and "access-control-allow-origin" not in result.headers
    assert scripted.call(CHAT, HELLO, headers={"Content-Type": "application/x-www-form-urlencoded"}).status == 200


@pytest.mark.parametrize("typed", ["Box.invalid", "box.invalid:8080", "http://box.invalid/"])
def test_listed_hosts_and_origins_pass(typed):
    with serving(ScriptedEngine(), allowed_hosts=[typed, "::1"], cors_origins=["https://app.invalid"]) as client:
        headers = {"Host": "box.invalid:80", "Origin": "https://app.invalid"}
        asked = headers | {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        for result in (client.call(CHAT, HELLO, headers=headers), client.call(CHAT, method="OPTIONS", headers=asked)):
            assert (result.status, result.headers["access-control-allow-origin"]) == (200, "https://app.invalid")
        assert client.call(CHAT, HELLO, headers=headers | {"Origin": "https://other.invalid"}).refused(403)


def test_a_key_guards_all_but_health_and_the_page():
    with serving(ScriptedEngine(), api_keys=["a1", "b2"]) as client:
        for headers in ({}, {"Authorization": "Bearer a"}, {"x-api-key": "é"}):
            assert client.call(CHAT, HELLO, headers=headers).refused(401, "API key")
        assert client.call(MESSAGES, HELLO).json["error"]["type"] == "authentication_error"
        assert {client.call(path).status for path in ("/props", "/metrics", "/status", "/v1/models")} == {401}
        assert {client.call(path).status for path in ("/health", "/", "/page/page.js")} == {200}
        for headers in ({"Authorization": "Bearer a1"}, {"x-api-key": "b2", "Host": "box.invalid"}):
            assert client.call(CHAT, HELLO, headers=headers).status == 200


@pytest.mark.parametrize("template", ["{{ ''.__class__.__mro__ }}", "{{ range(10**9)|list|length }}"])
def test_a_hostile_template_fails_cleanly_on_every_route(template):
    with serving(ScriptedEngine(template=template)) as client:
        for route in (CHAT, MESSAGES, RESPONSES, MESSAGES + "/count_tokens", "/apply-template"):
            result = client.call(route, {"input": "Hi"} if route == RESPONSES else HELLO)
            assert result.refused(500, "sandbox forbids") and "<class" not in json.dumps(result.json)
        assert client.json(TEXT, {"prompt": "a"})["choices"]


def test_a_templates_refusal_is_the_requests_fault():
    with serving(ScriptedEngine(template="{{ raise_exception('No user query.') }}")) as client:
        assert client.call(CHAT, HELLO).refused(400, "No user query.")
