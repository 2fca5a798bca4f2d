"""Ollama's routes, through its official client."""

import json
from datetime import UTC, datetime, timedelta

import numpy as np
import ollama
import pytest
from ollama._types import ChatRequest, GenerateRequest

from strata.serve import unsupported
from strata.serve.apis.ollama import ChatBody, GenerateBody
from tests.serve.scripted import FOR_EVER, ScriptedEngine, saying
from tests.serve.support import CHAT, GENERATE, OLLAMA, TOOLS, eventually, finish, serving, user
from tests.serve.test_sdks import ERRAND, GREETING, PARCELS, TOO_LONG, Verdict

both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def client(seeing):
    return ollama.Client(seeing.url)


def chat(client, stream, messages, **fields):
    """The whole message, and the last frame."""
    reply = client.chat("x", messages, stream=stream, **fields)
    frames = list(reply) if stream else [reply]
    assert [frame.done for frame in frames] == [False] * (len(frames) - 1) + [True]
    texts = {key: "".join(frame.message.get(key) or "" for frame in frames) for key in ("content", "thinking")}
    calls = [call for frame in frames for call in frame.message.tool_calls or ()]
    return ollama.Message(role="assistant", tool_calls=calls, **texts), frames[-1]


@both_ways
def test_a_chat_with_reasoning_and_without(client, seeing, stream):
    message, last = chat(client, stream, user(GREETING))
    assert (message.thinking, message.content, last.done_reason) == ("Hm.", "Hello 🦩", "stop")
    assert last.prompt_eval_count == len(seeing.engine.requests[-1].prompt)
    assert last.eval_duration == 5_000_000 * last.eval_count > 0 and last.total_duration > 0
    assert chat(client, stream, user(GREETING), think=False)[0].thinking == ""
    assert chat(client, stream, user(GREETING), think="low") and "(low)<think>" in seeing.engine.prompts[-1]
    assert chat(client, stream, user(GREETING), options={"num_predict": 2})[1].done_reason == "length"


@both_ways
def test_a_tool_loop(client, seeing, stream):
    asked, _ = chat(client, stream, user(ERRAND), tools=TOOLS[CHAT])
    assert [call.function.arguments for call in asked.tool_calls] == PARCELS
    results = [{"role": "tool", "tool_name": "ship", "content": f"Sent {n}."} for n in (1, 2)]
    assert chat(client, stream, [*user(ERRAND), asked, *results], tools=TOOLS[CHAT])[0].content == "Both are sent."
    assert seeing.engine.prompts[-1].index("Sent 1.") < seeing.engine.prompts[-1].index("Sent 2.")


def test_results_are_matched_to_calls_by_their_tools_names(client, seeing):
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("ping", "ship", "ping")]
    results = [
        {"role": "tool", "tool_name": name, "content": f"R{n}"} for name, n in (("ship", 2), ("ping", 1), ("", 3))
    ]
    client.chat("x", [*user("Go."), {"role": "assistant", "tool_calls": calls}, *results])
    assert sorted(("R3", "R2", "R1"), key=seeing.engine.prompts[-1].index) == ["R1", "R2", "R3"]


@both_ways
def test_a_format(client, stream):
    schema = Verdict.model_json_schema()
    message, _ = chat(client, stream, user(saying("No.")), think=False, format=schema, options={"seed": 0})
    assert Verdict.model_validate_json(message.content)
    message, _ = chat(client, stream, user(saying('Here: {"a": 1}')), think=False, format="json", options={"seed": 1})
    assert isinstance(json.loads(message.content), dict)


def test_unicodes_line_breaks_do_not_cut_a_stream(client, seeing):
    text = "a\x85b\u2028c\u2029d"
    assert chat(client, True, user(saying(text)), think=False)[0].content == text
    body = {"messages": user(saying(text)), "enable_thinking": False, "stream": True}
    assert seeing.call(CHAT, body).data.isascii()


def test_options_reach_the_sampler(client, seeing):
    options = ollama.Options(temperature=0.5, top_k=7, seed=3, repeat_last_n=9, stop=["!"], num_predict=-2, num_ctx=9)
    reply = client.chat("x", user(saying("Hi! Ho")), think=False, options=options, keep_alive="5m", top_logprobs=2)
    sampling = seeing.engine.requests[-1].sampling
    assert (sampling.temperature, sampling.top_k, sampling.seed, sampling.penalty_last_n) == (0.5, 7, 3, 9)
    assert reply.message.content == "".join(entry.token for entry in reply.logprobs) == "Hi"
    assert len(reply.logprobs[0].top_logprobs) == 2 and not [line for line in seeing.log if "num_ctx" in line]


def test_an_option_may_be_a_whole_float_and_outlasts_a_null_at_the_top(seeing):
    options = {"seed": 5, "top_k": 7.0, "num_predict": 1.0, "temperature": 1.0}
    assert seeing.json(GENERATE, {"prompt": "Hi", "stream": False, "seed": None, "options": options})["seed"] == 5
    assert (seeing.engine.requests[-1].sampling.top_k, seeing.engine.requests[-1].max_new) == (7, 1)


def test_the_running_model_says_when_it_will_sleep(client):
    def left(client):
        return eventually(lambda: client.ps().models)[0].expires_at - datetime.now(UTC)

    assert left(client) > timedelta(days=20 * 366)  # which `ollama ps` shows as "Forever"
    with serving(ScriptedEngine(), sleep_idle=3600) as server:
        (sleepy := ollama.Client(server.url)).generate("x")
        assert timedelta(minutes=30) < left(sleepy) <= timedelta(hours=1)


@pytest.mark.parametrize(("body", "theirs"), [(ChatBody, ChatRequest), (GenerateBody, GenerateRequest)])
def test_every_field_of_the_client_is_accounted_for(body, theirs):
    keys = {*theirs.model_fields, *ollama.Options.model_fields} - {"width", "height", "steps"}  # for drawing images
    assert keys - body.known_keys() - unsupported.REFUSED - unsupported.IGNORED == set()


def test_generate_with_a_template_raw_and_with_a_suffix(client, seeing):
    frames = list(client.generate("x", GREETING, system="Be brief.", stream=True))
    assert "".join(frame.response for frame in frames) == "Hello 🦩" and frames[0].thinking
    assert seeing.engine.prompts[-1].startswith("<|im_start|>system\nBe brief.")
    assert client.generate("x", saying("b"), raw=True).response == "b" and seeing.engine.prompts[-1] == saying("b")
    client.generate("x", "a", suffix="c")
    assert seeing.engine.prompts[-1] == "<|fim_prefix|>a<|fim_suffix|>c<|fim_middle|>"


def test_a_request_streams_unless_it_says_otherwise_and_an_empty_one_loads(client, seeing):
    assert seeing.call(OLLAMA, {"messages": user(GREETING)}).headers["content-type"] == "application/x-ndjson"
    assert client.chat("x").done_reason == client.generate("x").done_reason == "load"
    assert "promt" in GenerateBody.read(b'{"promt": "Hi"}').to_request().extra_keys  # so the log names it


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": TOO_LONG}, "exceeds the context window"),
        ({"options": {"mirostat": 2}}, "mirostat is 2"),
        ({"options": {"top_p": 2}}, "top_p is 2"),
        ({"options": {"top_k": 2.5}}, "top_k is 2.5"),
        ({"options": {"seed": 1e19}}, "seed is 1e+19"),
        ({"think": "hard"}, "think is 'hard'"),
        ({"template": "{{ .Prompt }}"}, "template is not supported"),
        ({"context": [1, 2]}, "context is not supported"),
        ({"raw": True, "system": "Be brief."}, "system needs the chat template"),
        ({"prompt": "", "keep_alive": 0}, "--sleep-idle"),
    ],
)
def test_what_cannot_be_done_is_an_error_of_the_client(client, fields, words):
    with pytest.raises(ollama.ResponseError) as raised:
        client.generate("x", **{"prompt": "Hi"} | fields)
    assert raised.value.status_code == 400 and words in raised.value.error and not raised.value.error.startswith("{")


def test_an_error_in_a_stream_is_its_last_line():
    with serving(ScriptedEngine()) as server:
        connection = server.open(GENERATE, {"prompt": FOR_EVER})
        eventually(lambda: server.engine.running)
        server.engine.failures.append(RuntimeError("no"))
        assert "RuntimeError" in finish(connection).events[-1]["error"]


def test_a_real_model_is_listed_shown_and_embeds(trained):
    client = ollama.Client(trained.url)
    assert client.generate("x").done_reason == "load"
    (listed,), (running,), shown = client.list().models, client.ps().models, client.show("any")
    assert listed.model == running.model == "model" and listed.size == trained.engine.file.weight_bytes
    context = shown.modelinfo[f"{shown.details.family}.context_length"]
    assert context == running.context_length == trained.engine.plan.max_context and "tools" in shown.capabilities
    assert trained.json("/api/version")["version"].count(".") == 2
    expected = [row["embedding"] for row in trained.json("/v1/embeddings", {"input": ["a", "b c"]})["data"]]
    assert client.embed("x", ["a", "b c"]).embeddings == expected and np.shape(expected)[1] > 8
    assert client.embeddings("x", "a").embedding == expected[0]
    with pytest.raises(ollama.ResponseError, match="strata pull"):
        client.pull("other")
