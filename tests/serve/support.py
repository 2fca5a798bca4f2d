"""Servers on free loopback ports, on threads or in a process, and a plain client that reads streams strictly."""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from strata.serve.config import ServerConfig
from strata.serve.listener import bind
from strata.serve.server import Server
from tests.text.speakers import SHIP

ROOT = Path(__file__).parents[2]
TRAINED = ROOT / "tests/fixtures/trained/model.gguf"
SCRIPTED = (sys.executable, "-m", "tests.serve.scripted")
REAL = (sys.executable, "-m", "strata", "serve", "--device", "cpu", "--threads", "1")
PATIENCE_SECONDS = 120

CHAT, TEXT, MESSAGES, RESPONSES, LLAMA = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/messages",
    "/v1/responses",
    "/completion",
)
OLLAMA, GENERATE, INFILL = "/api/chat", "/api/generate", "/infill"
TOOLS = {
    CHAT: [{"type": "function", "function": {"name": "ship", "parameters": SHIP}}],
    MESSAGES: [{"name": "ship", "input_schema": SHIP}],
    RESPONSES: [{"type": "function", "name": "ship", "parameters": SHIP}],
}


def user(text):
    return [{"role": "user", "content": text}]


def asking(route, text):
    """The least body that puts `text` before the model."""
    return {"input": text} if route == RESPONSES else {"messages": user(text)} if route in TOOLS else {"prompt": text}


def eventually(condition, patience=PATIENCE_SECONDS, pause=0.01):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return result


class Result(NamedTuple):
    status: int
    headers: dict
    data: bytes

    @property
    def json(self):
        return json.loads(self.data)

    @property
    def events(self):
        """The JSON of each event. A name, where there is one, must be its type."""
        if self.headers["content-type"] == "application/x-ndjson":
            assert self.data.endswith(b"\n"), self
            return [*map(json.loads, self.data.splitlines())]
        assert self.status == 200 and self.data.endswith(b"\n\n"), self
        found = [re.fullmatch(r"(?:event: (.+)\n)?data: (.+)|:.*", f) for f in self.data.decode().split("\n\n")[:-1]]
        events = [(frame[1], json.loads(frame[2])) for frame in found if frame[2] not in (None, "[DONE]")]
        assert all(name == event.get("type") for name, event in events)
        return [event for _, event in events]

    def refused(self, status, *phrases):
        error = self.json["error"]
        message = error if isinstance(error, str) else error["message"]  # Ollama's is only the message
        assert self.status == status and message.isprintable() and all(str(p) in message for p in phrases), self
        return True


class Client:
    def __init__(self, url, **more):
        self.url = url
        vars(self).update(more)

    def open(self, path, body=None, method=None, headers=None):
        """A connection on which the request has been sent."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=PATIENCE_SECONDS)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {"Content-Type": "application/json"} | (headers or {})
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def call(self, path, body=None, method=None, headers=None):
        return finish(self.open(path, body, method, headers))

    def json(self, path, body=None):
        result = self.call(path, body)
        assert result.status == 200, result
        return result.json

    def stream(self, path, body):
        return self.call(path, body | {"stream": True}).events

    def status(self):
        return self.json("/status")

    def both(self, route, body):
        """The gist of the reply, which has to be the same whole and streamed."""
        body = {"seed": 0} | body
        whole = gist(route, self.json(route, body))
        assert streamed_gist(route, self.stream(route, body)) == whole
        return whole


def finish(connection):
    with closing(connection):
        response = connection.getresponse()
        return Result(response.status, {k.lower(): v for k, v in response.getheaders()}, response.read())


class Gist(NamedTuple):
    content: str
    reasoning: str
    calls: list  # of (name, arguments), which are parsed if they are whole
    ending: str


def _parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def _joined(items, key):
    return "".join(item.get(key) or "" for item in items)


def gist(route, reply):
    if route == LLAMA:
        return Gist(reply["content"], "", [], reply["stop_type"])
    if route == MESSAGES:
        blocks = reply["content"]
        calls = [(block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"]
        return Gist(_joined(blocks, "text"), _joined(blocks, "thinking"), calls, reply["stop_reason"])
    if route == RESPONSES:
        items = reply["output"]
        texts = (_joined((i["content"][0] for i in items if i["type"] == t), "text") for t in ("message", "reasoning"))
        calls = [(item["name"], _parsed(item["arguments"])) for item in items if item["type"] == "function_call"]
        return Gist(*texts, calls, reply["status"])
    choice = reply["choices"][0]
    message = choice.get("message") or {"content": choice["text"]}
    calls = [(c["function"]["name"], _parsed(c["function"]["arguments"])) for c in message.get("tool_calls", [])]
    return Gist(message["content"] or "", message.get("reasoning_content", ""), calls, choice["finish_reason"])


def streamed_gist(route, events):
    """From the deltas alone."""
    if route == LLAMA:
        return Gist(_joined(events, "content"), "", [], events[-1]["stop_type"])
    if route == MESSAGES:
        deltas = [event["delta"] | event for event in events if event["type"] == "content_block_delta"]
        starts = [event | event["content_block"] for event in events if "content_block" in event]
        calls = [
            (start["name"], _parsed(_joined((d for d in deltas if d["index"] == start["index"]), "partial_json")))
            for start in starts
            if start["type"] == "tool_use"
        ]
        assert events[-1]["type"] == "message_stop"
        return Gist(_joined(deltas, "text"), _joined(deltas, "thinking"), calls, events[-2]["delta"]["stop_reason"])
    if route == RESPONSES:
        assert [event["sequence_number"] for event in events] == [*range(len(events))]
        texts = (
            _joined((event for event in events if event["type"] == f"response.{kind}_text.delta"), "delta")
            for kind in ("output", "reasoning")
        )
        items = [event["item"] for event in events if event["type"] == "response.output_item.added"]
        calls = [
            (item["name"], _parsed(_joined((e for e in events if e.get("item_id") == item["id"]), "delta")))
            for item in items
            if item["type"] == "function_call"
        ]
        return Gist(*texts, calls, events[-1]["type"].removeprefix("response."))
    choices = [choice for event in events for choice in event["choices"] if not choice["index"]]
    deltas = [choice["delta"] if "delta" in choice else {"content": choice["text"]} for choice in choices]
    pieces = [call | call["function"] for delta in deltas for call in delta.get("tool_calls", [])]
    calls = [
        (first["name"], _parsed(_joined((p for p in pieces if p["index"] == first["index"]), "arguments")))
        for first in pieces
        if "id" in first
    ]
    return Gist(_joined(deltas, "content"), _joined(deltas, "reasoning_content"), calls, choices[-1]["finish_reason"])


@contextmanager
def serving(engine, **settings):
    """A client with the `engine`, the `server`, its `thread`, its `log`, and the `errors` that ended it."""
    settings, log, errors = ServerConfig(**{"port": 0} | settings), [], []
    server = Server(engine, settings, listener := bind(settings), log.append)
    listener.listen()

    def run():
        try:
            server.run()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        yield Client(server.url, engine=engine, server=server, thread=thread, log=log, errors=errors)
    finally:
        server.drain()
        thread.join(PATIENCE_SECONDS)
        assert not thread.is_alive()


def limited(flag, value):
    """Goes before a command, to run it under that hard limit of `ulimit`."""
    return "sh", "-c", f'ulimit {flag} {value} && exec "$@"', "sh"


@contextmanager
def process(*command, environment=None, patience=PATIENCE_SECONDS):
    """A client with the `process`, and a function for its `log` so far."""
    with tempfile.NamedTemporaryFile() as file:
        arguments = [*map(str, command), "--port", "0"]
        with subprocess.Popen(arguments, stderr=file, cwd=ROOT, env=os.environ | (environment or {})) as child:
            try:
                log = Path(file.name).read_text
                eventually(lambda: child.poll() is not None or re.search(r"at http://.*\n", log()), patience)
                assert child.poll() is None, log()
                yield Client(re.search(r"at (http://.*)", log())[1], process=child, log=log)
            finally:
                child.kill()
