"""Replicas against plain `strata serve`. They start Ray, so they run only in a network namespace:

    python -m tests.cluster.isolated -m pytest bench/test_replicas.py

`test_one_stream_behind_ray` takes STRATA_BENCH_MODEL and STRATA_BENCH_FLAGS, as test_server.py does.
"""

import os
import statistics
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from bench.granite import GRANITE
from bench.test_server import FLAGS, MODEL, ROUNDS, STRATA, stream
from bench.test_stages import whole_cores
from strata import Cluster, Config
from strata.cluster.messages import Report
from strata.serve.answer import Answer
from strata.serve.async_engine import COLLECT_SECONDS
from tests.cluster.isolated import skip_unless_isolated
from tests.serve.support import ROOT, TEXT, eventually, process, serving

REPLICAS, CORES, PARALLEL, LEAST_SPEEDUP = 4, 4, 4, 3
PROMPT, ANSWER, TURNS = 32, 32, 3  # each client sends so many requests, one after another
TINY = ROOT / "tests/fixtures/qwen3moe/model.gguf"
CPU_MODEL = replace(GRANITE, layers=4, vocabulary=4096)  # it has the weights to use four processes


@pytest.fixture(autouse=True)
def _isolated():
    skip_unless_isolated()


@contextmanager
def server(*flags, cores=None):
    """Its processes inherit the cores. It has ended on return, and so have its replicas."""
    usual = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores or usual)
    try:
        with process(*STRATA, "serve", *flags, patience=900) as client:
            os.sched_setaffinity(0, usual)
            try:
                yield client
            finally:
                print(client.log())  # pytest shows it after a failure
            client.process.terminate()
            client.process.wait(120)
    finally:
        os.sched_setaffinity(0, usual)


def throughput(client, clients):
    """Tokens a second while every slot has a client, and the first client's answers."""

    def answers(number, turns):
        prompts = np.random.default_rng([number, turns]).integers(20, 300, (turns, PROMPT)).tolist()
        body = {"max_tokens": ANSWER, "ignore_eos": True, "return_token_ids": True, "seed": number}
        return [client.json(TEXT, body | {"prompt": prompt})["choices"][0]["token_ids"] for prompt in prompts]

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(answers, range(clients), [1] * clients))  # to warm up
        start = time.perf_counter()
        first, *_ = pool.map(answers, range(clients), [TURNS] * clients)
    return clients * TURNS * ANSWER / (time.perf_counter() - start), first


def test_four_replicas(benchmark, report, tmp_path):
    """A machine with fewer than 16 whole cores gives each replica fewer than four."""
    cores = whole_cores()
    if not (each := min(CORES, len(cores) // REPLICAS)):
        pytest.skip(f"needs {REPLICAS} cores")
    model = CPU_MODEL.write(tmp_path / "model.gguf")
    flags = "--model", model, "--device", "cpu", "--threads", each, "--parallel", PARALLEL, "--spec", 0
    with server(*flags, cores=cores[:each]) as client:
        one, want = throughput(client, PARALLEL)
    with server(*flags, "--replicas", REPLICAS, cores=cores[: REPLICAS * each]) as client:
        four, got = benchmark.pedantic(throughput, (client, REPLICAS * PARALLEL), rounds=1)
    report(cores_each=lambda _: each, one=lambda _: one, four=lambda _: four, speedup=lambda _: four / one)
    assert got == want
    assert four / one >= LEAST_SPEEDUP


def test_one_stream_behind_ray(benchmark, report):
    """Both servers give the same answers in the same order, so their caches are equally warm."""

    def streams(*flags):
        with server(*FLAGS, *flags) as client:
            return [stream(client, 512 if MODEL else 64) for _ in range(ROUNDS)]

    plain = streams()
    replicated = benchmark.pedantic(streams, ("--replicas", 1), rounds=1)
    assert [ids for ids, _ in replicated] == [ids for ids, _ in plain]
    alone, behind = (statistics.median(speed for _, speed in side) for side in (plain, replicated))
    figures = report(plain=lambda _: alone, behind_ray=lambda _: behind, percent=lambda _: 100 * behind / alone)
    if figures and MODEL:
        assert figures["percent"] >= 90


CLIENTS = """
import sys
from concurrent.futures import ThreadPoolExecutor
from tests.serve.support import CHAT, Client, user
url, (clients, requests, tokens) = sys.argv[1], map(int, sys.argv[2:])
body = {"messages": user("Hello"), "max_tokens": tokens, "ignore_eos": True}
list(ThreadPoolExecutor(clients).map(lambda _: Client(url).stream(CHAT, body), range(requests)))
"""


def test_the_servers_own_work(benchmark, report, monkeypatch):
    """The CPU time of the process in front of the replicas, for each kind of work.

    A write is one stream's share of a batch of updates. Five loads that mix the four kinds differently, one of them
    with none, are solved for those and for what a second costs.
    """
    counts = Counter()

    def count_calls(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **keys: counts.update([owner]) or method(*args, **keys))

    def cost(clients, requests, tokens, collect_seconds=COLLECT_SECONDS):
        counts.clear()
        monkeypatch.setattr("strata.serve.async_engine.COLLECT_SECONDS", collect_seconds)
        start, cpu = time.perf_counter(), time.process_time()
        command = [sys.executable, "-c", CLIENTS, client.url, *map(str, (clients, requests, tokens))]
        subprocess.run(command, cwd=ROOT, check=True)
        work = counts[Report], counts[Answer], requests * tokens, requests, time.perf_counter() - start
        return time.process_time() - cpu, *work

    monkeypatch.setattr("strata.cluster.engine._STEP_SECONDS", 0.1)  # a saturated server does not wait and wake
    count_calls(Report, "_replace")
    count_calls(Answer, "take")
    config = Config(device="cpu", threads=1, parallel=32, spec=0, max_context=256, kv_pool=8192)
    with Cluster(TINY, config, replicas=1) as cluster, serving(cluster) as client:
        eventually(lambda: client.call("/health").status == 200, pause=0.5)
        cost(1, 1, 1)
        loads = (1, 0, 0), (1, 2, 200), (32, 32, 150), (32, 32, 150, 5.0), (32, 300, 1)
        costs = np.array(benchmark.pedantic(lambda: [cost(*load) for load in loads], rounds=1))
    each = zip(("report", "write", "token", "request"), np.linalg.solve(costs[:, 1:], costs[:, 0]), strict=False)
    report(**{f"{name}_us": lambda _, seconds=seconds: 1e6 * seconds for name, seconds in each})
