"""Models with a sliding window, under the scheduler and the prefix cache. The fixtures' windows are 24 tokens."""

from collections import defaultdict

import pytest

from strata import Completion, Config, Engine, Request, Sampling
from tests.formats.samples import FIXTURES
from tests.spec.support import audit, overlapping
from tests.text.reading import SPEAKER

REPEATING = Sampling(temperature=3, frequency_penalty=0.2, logit_bias={7: 90.0, 8: 90.0}, seed=17)  # lookups often hit


def opened(family, **settings):
    return Engine(FIXTURES / family / "model.gguf", Config(device="cpu", threads=1, max_context=128, **settings))


def request(prompt):
    return Request(prompt=prompt, max_new=14, sampling=REPEATING, ignore_eos=True, logprobs=2)


@pytest.mark.parametrize(("family", "prompt_cache"), [("gemma4", "auto"), ("gpt-oss", 0)])
def test_answers_outlast_preemption_and_cancellation_amid_drafts(family, prompt_cache):
    """The pool has two pages, so the first request takes the second's when it crosses into its next."""
    requests = [request([*range(20, 78)]), request([*range(100, 130)]), request([*range(140, 170)])]
    with opened(family, prompt_cache=0, spec=0) as plain:
        want = [plain.generate(each).choices for each in requests]
    with opened(family, prompt_cache=prompt_cache, spec_fixed=True, suffix_draft=1) as engine:
        overlapping(engine).submit_group(requests)
        updates, preempted = defaultdict(list), False
        while engine.busy:
            for update in engine.step():
                updates[update.request_id].append(update)
            preempted |= any(updates[seq.id] for seq in engine._allocator.waiting)
            if len(updates[2]) >= 6:
                engine.cancel(2)
            audit(engine)
        first, second, cancelled = (Completion.gather(updates[index]) for index in range(3))
        again = engine.generate(requests[2])
    assert preempted and 0 < first.finish.timings.draft_n_accepted < first.finish.timings.draft_n
    assert [first.choices, second.choices, again.choices] == want
    assert cancelled.finish.reason == "cancelled" and bool(again.finish.timings.cache_n) == bool(prompt_cache)


def test_gpt_oss_resumes_a_chat_whose_reasoning_is_off():
    """Each prompt then ends in an empty message, which the next prompt lacks."""
    with opened("gpt-oss") as engine:
        engine.tokenizer = tokenizer = SPEAKER["harmony"].tokenizer
        question = "<|start|>user<|message|>What do rivers carry?<|end|>"
        opening = "<|start|>assistant<|channel|>analysis<|message|><|end|><|start|>assistant"
        answer = "<|start|>assistant<|channel|>final<|message|>Sand.<|end|>"
        engine.generate(Request(prompt=question + opening, max_new=1))
        second = engine.generate(Request(prompt=question + answer + question + opening, max_new=1))
    assert second.finish.timings.cache_n == len(tokenizer.encode(question))


def test_embeddings_evict_no_conversation():
    chat = Request(prompt=[*range(20, 40)], max_new=1)
    with opened("gemma4", prompt_cache="10KiB") as engine:  # room for one checkpoint and its page
        engine.generate(chat)
        engine.embed([[token] * 30 for token in range(3)])
        assert engine.generate(chat).finish.timings.cache_n == 19
