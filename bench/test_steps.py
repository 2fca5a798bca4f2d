"""Whole steps through the public API, sampling and detokenizing included, on a model of granite's shape.

Drafts and the prefix cache are off, since the rounds repeat their prompts.
"""

import json
import subprocess

import numpy as np
import pytest

from strata import Config, Engine, Request, Sampling
from strata.formats.types import WeightType
from tests.synthetic import Model

GRANITE = Model(
    types=(WeightType.IQ3_S,),
    embedding=WeightType.Q6_K,  # as llama-quantize leaves it
    layers=24,
    width=1024,
    hidden=512,
    heads=16,
    kv_heads=8,
    experts=32,
    top_k=8,
    vocabulary=49155,
    context=131072,
)
SAMPLING = Sampling(top_k=40, top_p=0.95, min_p=0.05, temperature=0.8, seed=0)
ANSWER, PROMPT, ROUNDS = 256, 2048, 5


@pytest.fixture(scope="module")
def model(card, tmp_path_factory):
    return GRANITE.write(tmp_path_factory.mktemp("granite") / "model.gguf")


@pytest.fixture(scope="module")
def llama_cpp(model, pytestconfig):
    """llama-bench's best tokens/s for (prompt, answer), with flash attention on or off. It samples nothing."""
    if not (folder := pytestconfig.getoption("--llama-cpp")):
        return {}
    flags = f"-ngl 99 -fa 0,1 -b {PROMPT} -ub {PROMPT} -p {PROMPT} -n {ANSWER} -r {ROUNDS} -o json".split()
    runs = json.loads(subprocess.check_output([folder / "llama-bench", "-m", model, *flags]))
    assert all("CUDA" in run["backends"] for run in runs)
    speeds = sorted((float(np.median(run["samples_ts"])), run["n_prompt"], run["n_gen"]) for run in runs)
    return {(prompt, answer): speed for speed, prompt, answer in speeds}


def run(benchmark, model, prompt, answer, streams=1, **config):
    prompts = np.random.default_rng(0).integers(0, GRANITE.vocabulary, (streams, prompt)).tolist()
    with Engine(model, Config(device="cuda", parallel=streams, spec=0, prompt_cache=0, **config)) as engine:

        def serve():
            for tokens in prompts:
                engine.submit(Request(prompt=tokens, max_new=answer, sampling=SAMPLING, ignore_eos=True))
            chosen = 0
            while engine.busy:
                chosen += sum(update.choice is not None for update in engine.step())
            assert chosen == streams * answer

        benchmark.pedantic(serve, rounds=ROUNDS, warmup_rounds=1)
        return engine.expert_uses()


def test_decode(benchmark, report, model, llama_cpp):
    run(benchmark, model, 1, ANSWER)
    peer = {"llama_cpp": lambda _: llama_cpp[0, ANSWER]} if llama_cpp else {}
    figures = report(tokens_per_second=lambda seconds: ANSWER / seconds, **peer)
    if "llama_cpp" in figures:
        assert figures["tokens_per_second"] >= figures["llama_cpp"]


def test_prompt(benchmark, report, model, llama_cpp):
    run(benchmark, model, PROMPT, 1)
    peer = {"llama_cpp": lambda _: llama_cpp[PROMPT, 0]} if llama_cpp else {}
    report(tokens_per_second=lambda seconds: PROMPT / seconds, **peer)


def test_decode_eight_streams(benchmark, report, model):
    run(benchmark, model, 1, ANSWER, streams=8)
    report(tokens_per_second=lambda seconds: 8 * ANSWER / seconds)


def test_decode_with_half_the_experts_cached(benchmark, report, model):
    hits, misses = run(benchmark, model, 1, ANSWER, expert_cache=GRANITE.layers * GRANITE.experts // 2)
    report(tokens_per_second=lambda seconds: ANSWER / seconds, hit_rate=lambda _: hits / (hits + misses))
