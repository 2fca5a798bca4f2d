"""What one client does to the server's threads, memory and sockets is kept from the others."""

import asyncio
import socket
import threading
from contextlib import ExitStack, closing
from unittest import mock

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic_core import to_json

from strata.serve import guard
from strata.serve.apis.completions import Completions
from strata.serve.encoding import json_response
from strata.serve.model import ServedModel
from strata.serve.prompt_logprobs import PromptLogprobs
from tests.serve.scripted import FOR_EVER, ScriptedEngine, saying
from tests.serve.support import CHAT, SCRIPTED, TEXT, TOOLS, asking, eventually, finish, limited, process, serving

HELLO = asking(CHAT, saying("Hello."))


@pytest.mark.parametrize(
    "heavy",
    [{"grammar": 'root ::= "a"'}, {"tools": TOOLS[CHAT]}, asking(CHAT, "word " * 20_000)],
    ids=["grammar", "tools", "size"],
)
def test_slow_preparations_hold_up_no_plain_request_and_end_with_their_clients(monkeypatch, heavy):
    usual, started, ended = ServedModel.prepare, [], []

    def prepare(model, request, cancelled):
        if request.options.max_new == 7:
            started.append(request)
            cancelled.wait()
            ended.append(request)
        return usual(model, request, cancelled)

    monkeypatch.setattr(ServedModel, "prepare", prepare)
    with serving(ScriptedEngine()) as client:
        with ExitStack() as connections:
            for _ in range(40):
                connections.enter_context(closing(client.open(CHAT, HELLO | heavy | {"max_tokens": 7})))
            eventually(lambda: len(started) >= 2)
            assert client.json(CHAT, HELLO)["choices"]
            assert len(started) <= 4 and not ended
        eventually(lambda: len(ended) == len(started))
    assert len(client.engine.prompts) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_reply_is_written_off_the_event_loop(scripted, monkeypatch, stream):
    name, threads = "on_finish" if stream else "whole", []
    usual = getattr(Completions, name)
    monkeypatch.setattr(Completions, name, lambda *args: threads.append(threading.current_thread()) or usual(*args))
    assert scripted.call(TEXT, {"prompt": FOR_EVER, "max_tokens": 9, "logprobs": 100, "stream": stream}).status == 200
    assert [thread.name.partition("_")[0] for thread in threads] == ["reply"]


@given(
    st.recursive(
        st.none() | st.floats(-9, 9) | st.text(max_size=2) | st.sampled_from([64, 65, 513]).map(lambda n: [*range(n)]),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2) | st.integers(), inner),
        max_leaves=12,
    )
)
def test_a_reply_is_encoded_in_pieces_as_it_would_be_whole(value):
    assert json_response(value).body == to_json(value)


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_is_read_and_scored_once_for_all_its_answers(trained, stream):
    body = {"prompt": [[7 + stream, *range(40)], [9, 8, 7]], "echo": True, "logprobs": 2, "max_tokens": 1}
    with mock.patch.object(PromptLogprobs, "compute", autospec=True, side_effect=PromptLogprobs.compute) as compute:
        read = trained.status()["prompt_n"]
        replies = trained.stream(TEXT, body | {"n": 3}) if stream else [trained.json(TEXT, body | {"n": 3})]
    assert compute.call_count == 40 + 2 and trained.status()["prompt_n"] - read <= 41 + 2 + 3 * 3
    scores = [[] for _ in range(6)]
    for choice in (choice for reply in replies for choice in reply["choices"] if choice["logprobs"]):
        scores[choice["index"]] += choice["logprobs"]["token_logprobs"]
    alone = [choice["logprobs"]["token_logprobs"][:-1] for choice in trained.json(TEXT, body)["choices"]]
    assert [row[:-1] for row in scores] == [alone[0]] * 3 + [alone[1]] * 3


def test_large_bodies_share_a_budget_that_small_ones_do_not_need(monkeypatch):
    monkeypatch.setattr(guard, "MAX_HELD_BYTES", 150_000)
    padding = {"user": "x" * 100_000}
    with serving(ScriptedEngine()) as client:
        with closing(client.open(TEXT, {"prompt": FOR_EVER} | padding)):
            eventually(lambda: client.status()["running"])
            assert client.call(CHAT, HELLO | padding).refused(429, "bodies")
            assert client.call(CHAT, HELLO | {"user": "x" * 60_000}).status == 200
        eventually(lambda: not client.status()["running"])
        assert client.call(CHAT, HELLO | padding).status == 200


def test_a_closed_connection_leaves_no_task_behind():
    with serving(ScriptedEngine()) as client:
        for _ in range(20):
            client.call("/health")
        eventually(lambda: len(asyncio.all_tasks(client.server._loop)) == 2, patience=10)  # serving, and accepting


def test_the_limit_on_open_files_fails_no_request():
    """Of 256 files, 128 are for connections."""
    with process(*limited("-n", 256), *SCRIPTED) as client, ExitStack() as kept:
        server, body = psutil.Process(client.process.pid), {"prompt": saying("")}
        files = server.num_fds()
        assert {client.call(TEXT, body).status for _ in range(280)} == {200}
        eventually(lambda: server.num_fds() <= files, patience=10)  # the keep-alive is 20 seconds

        for _ in range(280):  # clients that never close
            response = kept.enter_context(closing(client.open(TEXT, body))).getresponse()
            assert response.status == 200 and response.read()

        with ExitStack() as silent:  # and ones that never send
            address = ("127.0.0.1", int(client.url.rpartition(":")[2]))
            while (result := client.call(TEXT, body)).status == 200:
                silent.enter_context(socket.create_connection(address))
            assert result.refused(429, "connections") and client.call("/health").status == 200
            for _ in range(200):
                silent.enter_context(socket.create_connection(address))
            waiting = client.open("/health")
            eventually(lambda: server.num_fds() >= files + 128)
        assert finish(waiting).status == 200
        assert eventually(lambda: client.call(CHAT, HELLO).status == 200)
        assert all(line.startswith(("Serving", "prompt")) for line in client.log().splitlines())


def test_drafts_are_counted_under_llama_servers_names(trained):
    def read():
        lines = trained.call("/metrics").data.decode().splitlines()
        prefix = "llamacpp:spec_decode_num_"
        return {line.split()[0].removeprefix(prefix): int(line.split()[1]) for line in lines if line.startswith(prefix)}

    before = read()
    timings = trained.json(TEXT, {"prompt": "def add(", "max_tokens": 12, "temperature": 0})["timings"]
    gained = {name: count - before.get(name, 0) for name, count in read().items()}
    by_position = [gained[f'accepted_tokens_per_pos_total{{position="{place}"}}'] for place in range(3)]
    assert gained["draft_tokens_total"] == timings["draft_n"] <= 3 * gained["drafts_total"] <= 3 * timings["draft_n"]
    assert gained["accepted_tokens_total"] == timings["draft_n_accepted"] == sum(by_position) > 0
    assert by_position == sorted(by_position, reverse=True)
