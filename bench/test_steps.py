"""Whole steps through the public API, sampling and detokenizing included, on a model of granite's shape.

Drafts and the prefix cache are off, since the rounds repeat their prompts.
"""

import json
import subprocess

import numpy as np
import pytest

from bench.granite import GRANITE
from strata import Config, Engine, Request, Sampling

SAMPLING = Sampling(top_k=40, top_p=0.95, min_p=0.05, temperature=0.8, seed=0)
ANSWER, PROMPT, LONG_PROMPT, ROUNDS = 256, 2048, 8191, 5


@pytest.fixture(scope="module")
def llama_cpp(granite, pytestconfig):
    """llama-bench's best tokens/s for (prompt, answer), with flash attention on or off. It samples nothing."""
    if not (folder := pytestconfig.getoption("--llama-cpp")):
        return {}
    flags = f"-ngl 99 -fa 0,1 -b {PROMPT} -ub {PROMPT} -p {PROMPT} -n {ANSWER} -r {ROUNDS} -o json".split()
    runs = json.loads(subprocess.check_output([folder / "llama-bench", "-m", granite, *flags]))
    assert all("CUDA" in run["backends"] for run in runs)
    speeds = sorted((float(np.median(run["samples_ts"])), run["n_prompt"], run["n_gen"]) for run in runs)
    return {(prompt, answer): speed for speed, prompt, answer in speeds}


def run(benchmark, granite, prompt, answer, streams=1, **config):
    prompts = np.random.default_rng(0).integers(0, GRANITE.vocabulary, (streams, prompt)).tolist()
    with Engine(granite, Config(device="cuda", parallel=streams, spec=0, prompt_cache=0, **config)) as engine:

        def serve():
            for tokens in prompts:
                engine.submit(Request(prompt=tokens, max_new=answer, sampling=SAMPLING, ignore_eos=True))
            chosen = 0
            while engine.busy:
                chosen += sum(update.choice is not None for update in engine.step())
            assert chosen == streams * answer

        benchmark.pedantic(serve, rounds=ROUNDS, warmup_rounds=1)
        return engine.expert_uses()


@pytest.mark.regression
def test_decode(benchmark, report, granite, llama_cpp):
    run(benchmark, granite, 1, ANSWER)
    peer = {"llama_cpp": lambda _: llama_cpp[0, ANSWER]} if llama_cpp else {}
    figures = report(tokens_per_second=lambda seconds: ANSWER / seconds, **peer)
    if "llama_cpp" in figures:
        assert figures["tokens_per_second"] >= figures["llama_cpp"]


def test_prompt(benchmark, report, granite, llama_cpp):
    run(benchmark, granite, PROMPT, 1)
    peer = {"llama_cpp": lambda _: llama_cpp[PROMPT, 0]} if llama_cpp else {}
    report(tokens_per_second=lambda seconds: PROMPT / seconds, **peer)


@pytest.mark.regression
def test_long_prompt(benchmark, report, granite):
    """The shorter one is bound by Python's launches, and so follows the host."""
    run(benchmark, granite, LONG_PROMPT, 1)
    report(tokens_per_second=lambda seconds: LONG_PROMPT / seconds)


@pytest.mark.regression
@pytest.mark.parametrize("prompt", [28, 101, 512])
def test_short_prompt(benchmark, report, granite, prompt):
    run(benchmark, granite, prompt, 1)
    report(tokens_per_second=lambda seconds: prompt / seconds)


@pytest.mark.regression
@pytest.mark.parametrize("streams", [8, 17, 64])
def test_decode_streams(benchmark, report, granite, streams):
    run(benchmark, granite, 1, ANSWER, streams=streams, kv_pool=max(8192, streams * 2 * ANSWER))
    report(tokens_per_second=lambda seconds: streams * ANSWER / seconds)


@pytest.mark.regression
def test_decode_with_half_the_experts_cached(benchmark, report, granite):
    hits, misses = run(benchmark, granite, 1, ANSWER, expert_cache=GRANITE.layers * GRANITE.experts // 2)
    report(tokens_per_second=lambda seconds: ANSWER / seconds, hit_rate=lambda _: hits / (hits + misses))
