"""Streams through `strata serve`, timed by their clients.

`test_one_stream` compares a chat with `strata run`. `test_waking` measures --sleep-idle, and nothing else may use
the GPU meanwhile.

STRATA_BENCH_MODEL names a model, as for --model, and STRATA_BENCH_FLAGS adds engine flags for both. Without a model,
the small trained one runs on the CPU. Each of STRATA_BENCH_ROUNDS (3) loads the model twice, or wakes it once.
"""

import json
import os
import shlex
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
import torch

from bench.resume import vram_gib
from tests.serve.support import CHAT, ROOT, TEXT, TRAINED, eventually, process, user

MODEL = os.environ.get("STRATA_BENCH_MODEL")
FLAGS = [
    *(("--model", MODEL) if MODEL else ("--model", str(TRAINED), "--device", "cpu", "--threads", "1")),
    *shlex.split(os.environ.get("STRATA_BENCH_FLAGS", "")),
    *("--seed", "0"),
]
STRATA = (sys.executable, "-m", "strata")
PROMPT = "Explain how a hash table grows."
ROUNDS = int(os.environ.get("STRATA_BENCH_ROUNDS", 3))


def run_alone(tokens):
    """`strata run`'s own record of the answer, whose speed leaves out the first token."""
    command = [*STRATA, "run", *FLAGS, "--json", "--ignore-eos", "--max-new", str(tokens), PROMPT]
    return json.loads(subprocess.check_output(command, cwd=ROOT, stderr=subprocess.DEVNULL))


def stream(client, tokens):
    """The answer's ids, and its tokens a second from the first piece of text to the last event."""
    body = {"messages": user(PROMPT), "max_tokens": tokens, "ignore_eos": True, "return_token_ids": True}
    with closing(client.open(CHAT, body | {"stream": True})) as connection:
        events = [(time.perf_counter(), line) for line in connection.getresponse() if line.startswith(b"data: {")]
    return json.loads(events[-1][1][6:])["choices"][0]["token_ids"], (tokens - 1) / (events[-1][0] - events[1][0])


def test_one_stream(benchmark, report):
    tokens, rounds = (8, 1) if benchmark.disabled else (1024 if MODEL else 128, ROUNDS)
    records, streams = [], []
    with ExitStack() as server:

        def restart():
            """Each answer is the first of its process on both sides, or warm caches would favour the server."""
            server.close()
            records.append(run_alone(tokens))
            return [server.enter_context(process(*STRATA, "serve", *FLAGS, patience=900))], {}

        benchmark.pedantic(lambda client: streams.append(stream(client, tokens)), setup=restart, rounds=rounds)
    assert all(ids == records[0]["token_ids"] for ids, _ in streams)
    alone = statistics.median(record["timings"]["predicted_per_second"] for record in records)
    served = statistics.median(speed for _, speed in streams)
    figures = report(tokens_per_second=lambda _: served, run=lambda _: alone, percent=lambda _: 100 * served / alone)
    if figures and MODEL:
        assert figures["percent"] >= 95


def test_waking(benchmark, report):
    """A round is a whole answer of four tokens from a sleeping server. Its log-probabilities rest on every logit."""
    body = {"messages": user(PROMPT), "max_tokens": 4, "ignore_eos": True, "cache_prompt": False}
    body |= {"logprobs": True, "top_logprobs": 20, "chat_template_kwargs": {"enable_thinking": False}}
    device = "cuda" if MODEL and torch.cuda.is_available() else "cpu"
    before, held, answers = vram_gib(device), [], []
    with process(*STRATA, "serve", *FLAGS, "--sleep-idle", 0.1 if benchmark.disabled else 2, patience=900) as client:

        def answer():
            answers.append(client.json(CHAT, body)["choices"])

        def fall_asleep():
            sleeps = client.log().count("Asleep")
            answer()
            eventually(lambda: client.log().count("Asleep") > sleeps and client.json("/props")["is_sleeping"])
            held.append(vram_gib(device) - before)

        benchmark.pedantic(answer, setup=fall_asleep, rounds=ROUNDS)
    assert answers[0][0]["logprobs"]["content"] and all(found == answers[0] for found in answers)
    if figures := report(seconds=lambda seconds: seconds, vram_asleep_gib=lambda _: max(held)):
        assert max(held) < 1 and figures["seconds"] <= 5


@pytest.fixture(scope="module")
def server(request):
    """With a model of granite's shape on a GPU, and the small trained one without."""
    on_gpu = torch.cuda.is_available()
    model = (
        [request.getfixturevalue("granite"), "--device", "cuda"]
        if on_gpu
        else [TRAINED, "--device", "cpu", "--threads", 1]
    )
    with process(*STRATA, "serve", "--model", *model, "--spec", 0, "--parallel", 4, patience=900) as client:
        yield client, 256 if on_gpu else 32


@pytest.mark.regression
@pytest.mark.parametrize("streams", [1, 4])
def test_streams(benchmark, report, server, streams):
    client, tokens = server[0], 4 if benchmark.disabled else server[1]
    body = {"prompt": [1], "max_tokens": tokens, "ignore_eos": True, "return_token_ids": True}

    def answer(seed):
        return client.stream(TEXT, body | {"seed": seed})[-1]["choices"][0]["token_ids"]

    with ThreadPoolExecutor(streams) as clients:
        answers = benchmark.pedantic(lambda: [*clients.map(answer, range(streams))], rounds=8, warmup_rounds=2)
    assert [len(ids) for ids in answers] == [tokens] * streams
    report(tokens_per_second=lambda seconds: streams * tokens / seconds)
