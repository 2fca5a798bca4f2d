"""Replicas against plain `strata serve`. They start Ray, so they run only in a network namespace:

    python -m tests.cluster.isolated -m pytest bench/test_replicas.py

`test_one_stream_behind_ray` takes STRATA_BENCH_MODEL and STRATA_BENCH_FLAGS, as test_server.py does.
"""

import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from bench.granite import GRANITE
from bench.test_server import FLAGS, MODEL, ROUNDS, STRATA, stream
from bench.test_stages import whole_cores
from tests.cluster.isolated import skip_unless_isolated
from tests.serve.support import TEXT, process

REPLICAS, CORES, PARALLEL, LEAST_SPEEDUP = 4, 4, 4, 3
PROMPT, ANSWER, TURNS = 32, 32, 3  # each client sends so many requests, one after another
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
            yield client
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


def test_four_replicas(benchmark, report, pytestconfig, tmp_path):
    """A machine with fewer than 16 whole cores gives each replica fewer than four."""
    cores = whole_cores()
    if not (each := min(CORES, len(cores) // REPLICAS)):
        pytest.skip(f"needs {REPLICAS} cores")
    model = pytestconfig.getoption("--cpu-model") or CPU_MODEL.write(tmp_path / "model.gguf")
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
