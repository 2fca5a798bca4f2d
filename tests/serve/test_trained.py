"""The server on the real engine: its numbers are the engine's, whatever else goes on."""

import itertools
import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from strata import Config, Engine, Request, Sampling
from strata.cpu.sampling import log_softmax
from tests.serve import traffic
from tests.serve.support import (
    CHAT,
    LLAMA,
    MESSAGES,
    PATIENCE_SECONDS,
    REAL,
    RESPONSES,
    TEXT,
    TRAINED,
    asking,
    eventually,
    finish,
    process,
    serving,
    streamed_gist,
    user,
)

LABELS = [16, 17, 18, 19]
READ = {"max_tokens": 1, "temperature": 0.0, "allowed_token_ids": LABELS, "return_tokens_as_token_ids": True}
QUESTION = user("Return the number of items in the list, or raise an error if it is empty.\n" * 4)
CODE = "def add(self, name, value):\n"
UNAIDED = {"device": "cpu", "threads": 1, "spec": 1, "prompt_cache": 0}


@pytest.fixture(scope="module")
def alone():
    with Engine(TRAINED, Config(**UNAIDED)) as engine:
        yield engine


def decision_reads(client):
    """The bytes of `choices` for one prompt as text, as ids and as a chat."""
    text = client.json("/apply-template", {"messages": QUESTION})["prompt"]
    ids = client.json("/tokenize", {"content": text})["tokens"]
    calls = [(TEXT, {"prompt": prompt, "logprobs": 0}) for prompt in (text, ids)]
    calls.append((CHAT, {"messages": QUESTION, "logprobs": True}))
    replies = [client.call(route, READ | body | {"seed": 0}).data for route, body in calls]
    return [reply[reply.index(b'"choices"') : reply.index(b'"usage"')] for reply in replies]


def test_a_decision_read_has_the_same_bytes_amid_other_clients_and_after_a_restart(trained):
    first, done = decision_reads(trained), threading.Event()

    def chatter(number):
        while not done.is_set():
            trained.json(TEXT, {"prompt": CODE * (1 + number % 3), "max_tokens": 3})

    with ThreadPoolExecutor(26) as pool:
        others = [pool.submit(chatter, number) for number in range(16)]
        try:
            repeats = list(pool.map(decision_reads, [trained] * 10))
        finally:
            done.set()
    assert repeats == [first] * 10 and first[0] == first[1] and not any(other.result() for other in others)
    with process(*REAL, "-m", TRAINED, "--expert-cache", 4, "--prefill", 7, "--parallel", 1) as restarted:
        assert decision_reads(restarted) == first


def test_named_ids_are_raw_in_completions_and_renormalised_in_chat(trained, alone):
    ids = alone.template.encode(QUESTION)
    logprobs = log_softmax(alone.generate(Request(prompt=ids, max_new=0, logits=True)).logits[-1])
    expected = {f"token_id:{label}": float(logprobs[label]) for label in LABELS}
    raw = trained.json(TEXT, READ | {"prompt": ids, "logprobs": 0})["choices"][0]["logprobs"]
    assert raw["top_logprobs"] == [expected] and raw["tokens"] == [max(expected, key=expected.get)]

    (entry,) = trained.json(CHAT, READ | {"messages": QUESTION, "logprobs": True})["choices"][0]["logprobs"]["content"]
    mass = math.log(sum(map(math.exp, expected.values())))
    assert [other["token"] for other in entry["top_logprobs"]] == sorted(expected, key=expected.get, reverse=True)
    assert all(abs(other["logprob"] + mass - expected[other["token"]]) < 1e-5 for other in entry["top_logprobs"])
    assert entry["logprob"] == entry["top_logprobs"][0]["logprob"] and mass < -1


def test_logprobs_round_trip_under_drafts(trained, alone):
    sampling = Sampling(temperature=0.5, seed=4)
    expected = alone.generate(Request(prompt=CODE, max_new=24, sampling=sampling, logprobs=3))
    body = {"prompt": CODE, "n_predict": 24, "n_probs": 3, "temperature": 0.5, "seed": 4}
    reply = trained.json(LLAMA, body | {"top_k": 0, "top_p": 1, "min_p": 0})
    assert reply["content"] == expected.text and reply["timings"]["draft_n_accepted"]
    assert [
        (entry["id"], entry["logprob"], tuple((other["id"], other["logprob"]) for other in entry["top_logprobs"]))
        for entry in reply["completion_probabilities"]
    ] == [(choice.token, choice.logprob, choice.alternatives) for choice in expected.choices]


def test_echo_scores_a_prompt(trained, alone):
    text = "<|im_start|>é = 1\n" + CODE * 30  # more rows of logits than one step reports
    ids = alone.tokenizer.encode(text)
    rows = log_softmax(alone.generate(Request(prompt=ids, max_new=0, logits=True)).logits)
    body = {"prompt": ids, "echo": True, "logprobs": 1, "temperature": 0}
    (scored,), (continued,) = (trained.json(TEXT, body | {"max_tokens": cap})["choices"] for cap in (0, 1))
    logprobs = scored["logprobs"]
    assert logprobs["token_logprobs"] == [None, *(float(row[token]) for row, token in zip(rows, ids[1:], strict=False))]
    assert [max(top.values()) for top in logprobs["top_logprobs"][1:]] == rows[:-1].max(axis=1).tolist()
    assert scored["text"] == text and text[logprobs["text_offset"][-1] :] == logprobs["tokens"][-1]
    assert continued["logprobs"]["token_logprobs"] == [*logprobs["token_logprobs"], rows[-1].max()]
    assert trained.both(TEXT, body | {"prompt": CODE, "max_tokens": 2}).content.startswith(CODE)


def test_other_answers_go_on_while_a_prompt_is_scored(trained, monkeypatch):
    begun, allowed = threading.Event(), threading.Event()

    def held(row):
        begun.set()
        allowed.wait(PATIENCE_SECONDS)
        return log_softmax(row)

    body = {"prompt": [*range(20, 40)], "echo": True, "logprobs": 2, "max_tokens": 0, "seed": 0}
    expected = trained.json(TEXT, body)["choices"]
    monkeypatch.setattr("strata.engine.scoring.log_softmax", held)
    scoring = trained.open(TEXT, body)
    try:
        assert begun.wait(PATIENCE_SECONDS) and trained.json(LLAMA, {"prompt": CODE, "n_predict": 2})["content"]
    finally:
        allowed.set()
    assert finish(scoring).json["choices"] == expected


def test_a_long_prompt_does_not_stall_a_stream():
    """The engine takes no step after the prompt's third until the client has seen what the first three gave."""
    with Engine(TRAINED, Config(**UNAIDED, prefill=8)) as engine, serving(engine) as client:
        step, seen, shared = engine.step, threading.Event(), []

        def stepping():
            if len(shared) == 3:
                seen.wait(PATIENCE_SECONDS)
            updates = step()
            if engine.running == 2:
                shared.append([update.choice.token for update in updates if update.choice and not update.request_id])
            else:
                alone.extend(update.choice.token for update in updates if update.choice)
            return updates

        engine.step, alone = stepping, []
        body = {"prompt": CODE, "stream": True, "ignore_eos": True, "allowed_token_ids": LABELS}
        with closing(client.open(LLAMA, body)) as stream, stream.getresponse() as response:
            tokens = (token for line in response if line.strip() for token in json.loads(line[5:])["tokens"])
            heard = [next(tokens)]
            long = client.open(LLAMA, {"prompt": [20] * 64, "n_predict": 0})
            eventually(lambda: len(shared) == 3)
            expected = [*alone, *(token for (token,) in shared)]
            heard += itertools.islice(tokens, len(expected) - 1)
            assert len(shared) == 3 and heard == expected
            seen.set()
            assert finish(long).json["tokens_evaluated"] == 64 and len(shared) > 7 and all(shared)


def test_a_schema_holds_with_drafts_as_it_does_without(trained):
    item = {"type": "string", "pattern": "^self[.][a-z_]{1,6}$"}
    schema = {"type": "array", "items": item, "minItems": 3, "maxItems": 3}
    body = asking(CHAT, CODE) | {"response_format": {"type": "json_schema", "schema": schema}, "logprobs": True}
    with Engine(TRAINED, Config(**UNAIDED)) as engine, serving(engine) as plain:
        ours, theirs = (client.json(CHAT, body | {"seed": 1}) for client in (trained, plain))
    assert ours["choices"] == theirs["choices"] and ours["timings"]["draft_n"]
    assert [name[:5] for name in json.loads(ours["choices"][0]["message"]["content"])] == ["self."] * 3


def test_a_second_turn_reuses_the_first(trained):
    body = {"messages": user("Return the items in order.\n" * 20), "max_tokens": 4, "temperature": 0, "seed": 0}
    body["messages"] += [trained.json(CHAT, body)["choices"][0]["message"], *user("Again.")]
    warm, cold = (trained.json(CHAT, body | {"cache_prompt": reuse, "logprobs": True}) for reuse in (True, False))
    assert warm["choices"] == cold["choices"] and warm["timings"]["cache_n"] > 0 == cold["timings"]["cache_n"]


def test_the_engines_own_refusal_comes_before_a_stream(trained):
    body = {"prompt": CODE, "stream": True, "logit_bias": dict.fromkeys(range(trained.engine.vocabulary), -100)}
    assert trained.call(TEXT, body).refused(400, "bans every token")


def test_mixed_traffic_leaves_nothing_behind(trained):
    assert len(traffic.mix(trained, range(64), clients=32)) == 6


def test_a_stream_reports_how_much_of_its_prompt_is_read():
    with Engine(TRAINED, Config(device="cpu", threads=1, spec=1, prefill=16)) as engine, serving(engine) as client:
        for route in (LLAMA, TEXT, CHAT, MESSAGES, RESPONSES):
            body = asking(route, CODE * 3) | {"max_tokens": 2, "seed": 0, "cache_salt": route}
            cold, warm = (client.stream(route, body | {"return_progress": True}) for _ in range(2))
            plain = client.stream(route, body)
            assert streamed_gist(route, cold) == streamed_gist(route, plain) and "prompt_progress" not in str(plain)
            cold, warm = ([e["prompt_progress"] for e in events if "prompt_progress" in e] for events in (cold, warm))
            steps, total = [report["processed"] for report in cold], cold[0]["total"]
            assert steps[:2] == [0, 16] and steps == sorted(set(steps)) and steps[-1] == warm[-1]["processed"] == total
            assert cold[-1]["cache"] == 0 and warm[-1]["cache"] >= 16
