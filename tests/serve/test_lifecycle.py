"""Every request ends in one result or one error, and nothing runs for a client that has left."""

import signal
from contextlib import closing

import pytest

from strata import Config, ModelError
from strata.serve import handler, server
from tests.serve.scripted import FOR_EVER, ScriptedEngine, saying
from tests.serve.support import (
    CHAT,
    LLAMA,
    MESSAGES,
    PATIENCE_SECONDS,
    RESPONSES,
    SCRIPTED,
    TEXT,
    asking,
    eventually,
    finish,
    process,
    serving,
)

ENDLESS = {"prompt": FOR_EVER}


def occupied(client, running, waiting=0):
    return eventually(lambda: [client.status()[key] for key in ("running", "waiting")] == [running, waiting])


def test_the_queue_is_bounded_and_a_client_that_leaves_gives_up_its_place():
    with serving(ScriptedEngine(config=Config(parallel=2)), max_queue=2) as client:
        first = client.open(TEXT, ENDLESS | {"n": 2, "stream": True})
        occupied(client, 2)
        whole, short = client.open(TEXT, ENDLESS), client.open(TEXT, {"prompt": saying("Done.")})
        occupied(client, 2, 2)
        full = client.call(MESSAGES, asking(MESSAGES, "Hi"))
        assert full.refused(429, "queue is full") and full.headers["retry-after"]
        assert client.call(TEXT, ENDLESS | {"n": 5}).refused(400, "queue holds 4")
        first.close()
        assert finish(short).json["choices"][0]["text"] == "Done."
        whole.close()
        occupied(client, 0)
        assert client.status()["answers"] == {"stop": 1, "length": 0, "cancelled": 3, "error": 0}


def test_requests_wait_for_the_load_while_health_says_so():
    engine = ScriptedEngine()
    engine.gate.clear()
    with serving(engine) as client:
        early = client.open(TEXT, {"prompt": saying("Up.")})
        assert client.call("/health").status == 503 and not client.status()["loaded"]
        engine.gate.set()
        assert finish(early).json["choices"][0]["text"] == "Up."
        assert client.json("/health") == {"status": "ok", "loaded": True}


def test_a_failed_load_ends_the_server_and_tells_those_who_wait():
    engine = ScriptedEngine()
    engine.gate.clear()

    def load():
        engine.gate.wait()
        raise ModelError("The file is damaged.")

    engine.load = load
    with serving(engine) as client:
        early = client.open(TEXT, ENDLESS)
        client.status()
        engine.gate.set()
        assert finish(early).refused(503, "shutting down")
    assert [str(error) for error in client.errors] == ["The file is damaged."]


def test_a_failed_step_ends_every_request_with_its_apis_error_and_the_next_one_works():
    routes = [CHAT, LLAMA, MESSAGES, RESPONSES]
    with serving(ScriptedEngine()) as client:
        streams = [client.open(route, asking(route, FOR_EVER) | {"stream": True}) for route in routes]
        whole = client.open(TEXT, ENDLESS)
        occupied(client, 4, 1)
        client.engine.failures.append(MemoryError())
        chat, llama, messages, responses = (finish(stream).events[-1] for stream in streams)
        assert finish(whole).refused(500, "MemoryError")
        assert chat["error"]["type"] == llama["error"]["type"] == responses["response"]["error"]["code"]
        assert (messages["type"], responses["type"]) == ("error", "response.failed")
        assert client.both(TEXT, {"prompt": saying("Again.")}).content == "Again."
        occupied(client, 0)
    assert not client.errors and sum("Traceback" in line for line in client.log) == 1


def test_an_engine_that_keeps_failing_ends_the_server():
    with serving(ScriptedEngine()) as client:
        client.engine.failures += [RuntimeError("device lost")] * 9
        assert client.call(TEXT, ENDLESS).refused(500, "RuntimeError")
        client.thread.join(PATIENCE_SECONDS)
        assert "device lost" in str(client.errors[0])


@pytest.mark.parametrize(
    ("route", "sign"),
    [(CHAT, b": keep-alive\n"), (MESSAGES, b"event: ping\n"), (RESPONSES, b"event: response.in_progress\n")],
)
def test_a_silent_stream_shows_life(monkeypatch, route, sign):
    monkeypatch.setattr(handler, "KEEP_ALIVE_SECONDS", 0.01)
    with serving(ScriptedEngine(config=Config(parallel=1))) as client, closing(client.open(TEXT, ENDLESS)):
        occupied(client, 1)
        with closing(client.open(route, asking(route, "Hi") | {"stream": True})) as connection:
            response = connection.getresponse()
            assert response.headers["x-accel-buffering"] == "no"
            assert all(sign in response for _ in range(3))


def test_a_drain_that_takes_too_long_ends_with_errors(monkeypatch):
    monkeypatch.setattr(server, "DRAIN_SECONDS", 0.05)
    with serving(ScriptedEngine()) as client:
        stream = client.open(TEXT, ENDLESS | {"stream": True})
        occupied(client, 1)
        client.server.drain()
        assert "shutting down" in finish(stream).events[-1]["error"]["message"]


@pytest.mark.parametrize(("second", "code"), [(None, 0), (signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_sigterm_lets_open_requests_finish_and_a_second_signal_does_not(second, code):
    with process(*SCRIPTED) as client, closing(client.open("/health")):
        stream = client.open(TEXT, ENDLESS | {"stream": True, "max_tokens": -1 if second else 300})
        eventually(lambda: client.status()["predicted_n"])
        client.process.terminate()
        if second:
            eventually(lambda: "Finishing the open requests" in client.log())
            client.process.send_signal(second)
        last = finish(stream).events[-1]
        assert "shutting down" in last["error"]["message"] if second else last["timings"]["predicted_n"] == 300
        assert client.process.wait(PATIENCE_SECONDS) == code and "Traceback" not in client.log()
