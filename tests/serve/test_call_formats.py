"""A tool loop through the server, in the formats whose tags are control markers or no tags at all."""

import pytest

from tests.serve.scripted import ScriptedEngine, saying
from tests.serve.support import CHAT, serving
from tests.text.reading import SHIPPED, SPEAKER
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
