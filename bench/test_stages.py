"""A long prompt on one numpy stage with four cores, and on two stages with four cores each."""

import os
import time
from dataclasses import replace

import numpy as np
import pytest

from bench.granite import GRANITE
from strata import Config, Engine, Request, Sampling
from strata.cluster.cores import physical_cores

CORES, PROMPT, LEAST_SPEEDUP = 4, 6144, 1.6
MODEL = replace(GRANITE, layers=2, experts=96, vocabulary=4096)  # each layer has the weights to use four processes


def whole_cores():
    """One hardware thread of each core that this process may use."""
    return [core[0] for core in physical_cores()]


def read_prompt(model, stages, cores):
    """The seconds that it takes, and the token that follows. The stages' processes inherit the cores."""
    prompt = np.random.default_rng(0).integers(20, 300, PROMPT).tolist()
    config = Config(devices=",".join(["cpu"] * stages), threads=CORES, max_context=PROMPT + 1, parallel=1, spec=0)
    usual = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores[: stages * CORES])
    try:
        with Engine(model, config) as engine:
            engine.generate(Request(prompt=prompt[:64], max_new=1, cache_prompt=False))
            start = time.perf_counter()
            answer = engine.generate(Request(prompt=prompt, max_new=1, sampling=Sampling(temperature=0), logprobs=8))
            return time.perf_counter() - start, answer.choices
    finally:
        os.sched_setaffinity(0, usual)


def test_two_stages_read_a_long_prompt(benchmark, report, tmp_path):
    if len(cores := whole_cores()) < 2 * CORES:
        pytest.skip(f"needs {2 * CORES} cores")
    model = MODEL.write(tmp_path / "model.gguf")
    one, want = read_prompt(model, 1, cores)
    two, got = benchmark.pedantic(read_prompt, (model, 2, cores), rounds=1)
    report(one_stage=lambda _: PROMPT / one, two_stages=lambda _: PROMPT / two, speedup=lambda _: one / two)
    assert got == want
    assert one / two >= LEAST_SPEEDUP
