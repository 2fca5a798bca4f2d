"""A tool loop through the server, in the formats whose tags are control markers, channels or no tags at all."""

import pytest

from tests.serve.scripted import ScriptedEngine, saying
from tests.serve.support import CHAT, MESSAGES, TOOLS, asking, serving
from tests.text.reading import SHIPPED, SPEAKER, THOUGHTS
from tests.text.speakers import SHIP


@pytest.mark.parametrize("style", ["llama3", "nemo", "mistral", "functionary3.2"])
def test_a_call_is_given_and_taken_back(style):
    tool = {"type": "function", "function": {"name": "ship", "parameters": SHIP, "strict": True}}
    script = saying(SPEAKER[style].reply([SHIPPED], "Now.\n"), SPEAKER[style].dialect.calls.answer_opening + "Sent.")
    body = {"messages": [{"role": "user", "content": script}], "tools": [tool]}
    with serving(ScriptedEngine(style)) as client:
        assert client.both(CHAT, body) == ("Now.", "", [SHIPPED], "tool_calls")
        message = client.json(CHAT, body)["choices"][0]["message"]
        body["messages"] += [message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "OK"}]
        assert client.both(CHAT, body) == ("Sent.", "", [], "stop")


@pytest.mark.parametrize(("called", "answered"), [(["", ""], ["", ""]), ("ab", ["", "b"]), ("aa", "aa")])
def test_results_without_ids_of_their_own_are_named_after_their_calls_in_order(called, answered):
    template = "{% for m in messages %}{{ m.tool_calls }}{{ m.name }}:{{ m.content }};{% endfor %}"
    calls = [
        {"id": called[i], "function": {"name": name, "arguments": "{}"}} for i, name in enumerate(["ping", "ship"])
    ]
    texts = zip([*answered, ""], ("Pong", "Sent", "Stray"), strict=True)
    results = [{"role": "tool", "tool_call_id": call, "content": text} for call, text in texts]
    with serving(ScriptedEngine(template=template)) as client:
        reply = client.json("/apply-template", {"messages": [{"role": "assistant", "tool_calls": calls}, *results]})
    assert reply["prompt"].endswith("ping:Pong;ship:Sent;:Stray;")


def with_result(route, body, reply):
    """The next request of a tool loop, as a client of that API writes it."""
    if route == CHAT:
        message = reply["choices"][0]["message"]
        more = [message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "OK"}]
    elif route == MESSAGES:
        result = {"type": "tool_result", "tool_use_id": reply["content"][-1]["id"], "content": "OK"}
        more = [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": [result]}]
    else:
        result = {"type": "function_call_output", "call_id": reply["output"][-1]["call_id"], "output": "OK"}
        return body | {"input": [{"role": "user", "content": body["input"]}, *reply["output"], result]}
    return body | {"messages": body["messages"] + more}


@pytest.mark.parametrize("style", THOUGHTS)
def test_channels_on_every_api(style):
    speaker, thought = SPEAKER[style], THOUGHTS[style]
    script = saying(
        thought + speaker.reply([SHIPPED], "Now."), thought + speaker.dialect.calls.answer_opening + "Sent."
    )
    with serving(ScriptedEngine(style)) as client:
        for route, tools in TOOLS.items():
            body = asking(route, script) | {"tools": tools}
            assert client.both(route, body)[:3] == ("Now.", "Hm.", [SHIPPED])
            assert client.both(route, with_result(route, body, client.json(route, body)))[:3] == ("Sent.", "Hm.", [])
            assert "Hm." in client.engine.prompts[-1]

        body = asking(CHAT, script) | {
            "response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 7}}}
        }
        assert client.both(CHAT, body) == ("7", "Hm.", [], "stop")


@pytest.mark.parametrize(
    ("style", "ending"),
    [
        ("harmony", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>It is"),
        ("gemma4", "<|channel>thought\nHm.\n<channel|>It is"),
    ],
)
def test_a_turn_is_continued_in_its_channels(style, ending):
    begun = {"role": "assistant", "reasoning_content": "Hm.", "content": "It is"}
    body = {"messages": [{"role": "user", "content": saying(" so.")}, begun], "continue_final_message": True}
    with serving(ScriptedEngine(style)) as client:
        assert client.both(CHAT, body).content.endswith(" so.") and client.engine.prompts[-1].endswith(ending)
