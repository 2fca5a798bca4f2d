"""What drafts gain on the small trained model, whose head and text are real."""

import pytest

from strata import Config, Engine, Request, Sampling
from tests.spec.support import TRAINED

PROMPTS = ("import os\n\n\ndef ", "class Reader:\n", 'def parse(text):\n    """', "    for name in ")
ANSWER = 128
DRAFTS = {"plain": {"spec": 0}, "one": {"spec": 2, "spec_fixed": True, "suffix_draft": 0}, "default": {}}


@pytest.mark.parametrize("drafts", DRAFTS)
def test_trained_model(benchmark, report, gpu, drafts):
    sampling, timings = Sampling(temperature=0.8, top_k=20, seed=0), []
    requests = [Request(prompt=prompt, max_new=ANSWER, sampling=sampling, ignore_eos=True) for prompt in PROMPTS]
    with Engine(TRAINED, Config(device="cuda", parallel=1, max_context=320, **DRAFTS[drafts])) as engine:

        def answer_all():
            timings[:] = [engine.generate(request).finish.timings for request in requests]

        benchmark.pedantic(answer_all, rounds=3, warmup_rounds=1)
    drafted, kept = sum(timing.draft_n for timing in timings), sum(timing.draft_n_accepted for timing in timings)
    assert bool(kept) == (drafts != "plain")
    report(
        tokens_per_second=lambda seconds: len(PROMPTS) * ANSWER / seconds, drafts=lambda _: drafted, kept=lambda _: kept
    )
