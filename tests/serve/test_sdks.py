"""The official clients, against `strata serve` in a process of its own with a scripted model."""

import json

import anthropic
import openai
import pydantic
import pytest

from tests.serve.scripted import saying
from tests.serve.support import CHAT, MESSAGES, RESPONSES, SCRIPTED, TOOLS, process, user
from tests.text.speakers import xml_call

GREETING = saying("Hm.\n</think>\n\nHello 🦩")
ERRAND = saying(
    f"Two.\n</think>\n\n{xml_call('ship', zip='02134', count=1)}\n{xml_call('ship', zip='94105', count=2)}",
    "Good.\n</think>\n\nBoth are sent.",
)
PARCELS = [{"zip": "02134", "count": 1}, {"zip": "94105", "count": 2}]
TOO_LONG = "a" * 5000


class Verdict(pydantic.BaseModel):
    ok: bool


@pytest.fixture(scope="module")
def url():
    with process(*SCRIPTED, "--max-context", 4096, environment={"STRATA_API_KEY": "a1,b2"}) as client:
        yield client.url
        assert "Traceback" not in client.log()


@pytest.fixture(scope="module")
def gpt(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="a1", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def claude(url):
    with anthropic.Anthropic(base_url=url, api_key="b2", max_retries=0) as client:
        yield client


def chat(gpt, streamed, **body):
    if not streamed:
        return gpt.chat.completions.create(model="x", **body)
    with gpt.chat.completions.stream(model="x", stream_options={"include_usage": True}, **body) as stream:
        return stream.get_final_completion()


def respond(gpt, streamed, **body):
    if not streamed:
        return gpt.responses.create(model="x", **body)
    with gpt.responses.stream(model="x", **body) as stream:
        return stream.get_final_response()


def message(claude, streamed, **body):
    body |= {"model": "x", "max_tokens": 2000, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    if not streamed:
        return claude.messages.create(**body)
    with claude.messages.stream(**body) as stream:
        return stream.get_final_message()


@pytest.mark.parametrize("streamed", [False, True])
def test_chat_completions(gpt, streamed):
    reply = chat(gpt, streamed, messages=user(GREETING), logprobs=True, n=2)
    assert [(c.message.content, c.message.reasoning_content) for c in reply.choices] == [("Hello 🦩", "Hm.")] * 2
    assert "".join(entry.token for entry in reply.choices[1].logprobs.content) == "Hello 🦩"
    assert (reply.usage.completion_tokens, reply.system_fingerprint) == (30, "scripted")

    turns = user(ERRAND)
    (choice,) = chat(gpt, streamed, messages=turns, tools=TOOLS[CHAT]).choices
    calls = choice.message.tool_calls
    assert [json.loads(call.function.arguments) for call in calls] == PARCELS and calls[0].id != calls[1].id
    assert choice.finish_reason == "tool_calls"
    turns += [choice.message, *({"role": "tool", "tool_call_id": call.id, "content": "Sent."} for call in calls)]
    assert chat(gpt, streamed, messages=turns, tools=TOOLS[CHAT]).choices[0].message.content == "Both are sent."


@pytest.mark.parametrize("streamed", [False, True])
def test_responses(gpt, streamed):
    reply = respond(gpt, streamed, input=GREETING)
    assert (reply.output_text, reply.output[0].content[0].text, reply.status) == ("Hello 🦩", "Hm.", "completed")

    items = user(ERRAND)
    output = respond(gpt, streamed, input=items, tools=TOOLS[RESPONSES]).output
    assert [json.loads(call.arguments) for call in output[1:]] == PARCELS
    items += [*output, *({"type": "function_call_output", "call_id": c.call_id, "output": "Sent."} for c in output[1:])]
    assert respond(gpt, streamed, input=items, tools=TOOLS[RESPONSES]).output_text == "Both are sent."


@pytest.mark.parametrize("streamed", [False, True])
def test_messages(claude, streamed):
    reply = message(claude, streamed, messages=user(GREETING))
    assert (reply.content[0].thinking, reply.content[1].text, reply.stop_reason) == ("Hm.", "Hello 🦩", "end_turn")
    counted = claude.messages.count_tokens(
        model="x", messages=user(GREETING), thinking={"type": "enabled", "budget_tokens": 1024}
    )
    assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == counted.input_tokens

    turns = user(ERRAND)
    reply = message(claude, streamed, messages=turns, tools=TOOLS[MESSAGES])
    assert [block.input for block in reply.content[1:]] == PARCELS and reply.stop_reason == "tool_use"
    results = [{"type": "tool_result", "tool_use_id": block.id, "content": "Sent."} for block in reply.content[1:]]
    turns += [{"role": "assistant", "content": reply.content}, *user(results)]
    assert message(claude, streamed, messages=turns, tools=TOOLS[MESSAGES]).content[1].text == "Both are sent."


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's opinion of /v1/completions
def test_completions_models_and_parsed_output(gpt, claude):
    body = {"model": "x", "prompt": saying("Hello 🦩"), "logprobs": 0}
    (choice,) = gpt.completions.create(**body).choices
    chunks = [chunk.choices[0] for chunk in gpt.completions.create(**body, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == choice.text == "Hello 🦩"
    assert [offset for chunk in chunks for offset in chunk.logprobs.text_offset] == choice.logprobs.text_offset
    assert [model.id for client in (gpt, claude) for model in client.models.list()] == ["scripted"] * 2
    parsed = gpt.chat.completions.parse(model="x", messages=user(GREETING), response_format=Verdict)
    assert isinstance(parsed.choices[0].message.parsed, Verdict)
    assert isinstance(gpt.responses.parse(model="x", input=GREETING, text_format=Verdict).output_parsed, Verdict)


@pytest.mark.parametrize("streamed", [False, True])
def test_errors_are_the_sdks_own(gpt, claude, streamed):
    with pytest.raises(openai.BadRequestError, match="exceeds the context window") as caught:
        respond(gpt, streamed, input=TOO_LONG)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")
    with pytest.raises(openai.BadRequestError, match="top_p is 7"):
        chat(gpt, streamed, messages=user("Hi"), top_p=7)
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 50\d\d tokens > 4096 maximum"):
        message(claude, streamed, messages=user(TOO_LONG))
    with pytest.raises(openai.AuthenticationError):
        chat(gpt.with_options(api_key="c3"), streamed, messages=user("Hi"))
    with pytest.raises(anthropic.AuthenticationError):
        message(claude.with_options(api_key="c3"), streamed, messages=user("Hi"))
