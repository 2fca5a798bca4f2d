"""With a fixed window, drafts too depend on the request alone. `reject` rests on that."""

import itertools
from dataclasses import replace

import pytest

from strata import Engine
from tests.spec.support import (
    LOOP,
    PENALISED,
    SEEDED,
    TRAINED,
    ask,
    chat,
    code,
    counts,
    plain,
    preempt_all,
    reused,
    said,
    together,
    watch_drafts,
)


def on_numpy(engine, request, patch):
    """The answer and the drafts of a fresh engine without a prefix cache."""
    with Engine(TRAINED, replace(engine.config, device="cpu", expert_cache="auto", prompt_cache=0)) as fresh:
        rounds = watch_drafts(fresh, patch)
        return fresh.generate(request), rounds[0]


@pytest.mark.parametrize("prompt_cache", ["auto", 0])
def test_six_identical_requests(engines, monkeypatch, prompt_cache):
    engine, request = engines(prompt_cache=prompt_cache), ask(code(70), 6, SEEDED)
    want, drafts = on_numpy(engine, request, monkeypatch)
    assert said(want) == said(plain(request)) and len(drafts[0][0][2]) > 4  # more than one token has a chance
    rounds = watch_drafts(engine, monkeypatch)
    for repeat in range(6):
        if repeat in (1, 4):
            engine.generate(ask(chat()[repeat:], 3))
        rounds.clear()
        got = engine.generate(request)
        assert (said(got), counts(got), [*rounds.values()]) == (said(want), counts(want), [drafts])
        assert reused(got) == (69 if repeat and prompt_cache else 0)


@pytest.mark.parametrize("shared", [64, 62])
def test_a_shared_page_does_not_depend_on_the_token_after_it(engines, monkeypatch, shared):
    """The first request drafts from there on as well. Only draft probabilities could betray either."""
    engine, request = engines(), ask([*code(shared), 300, 301], 5, SEEDED)
    want, drafts = on_numpy(engine, request, monkeypatch)
    engine.generate(ask(code(shared + 1), 5))
    rounds = watch_drafts(engine, monkeypatch)
    got = engine.generate(request)
    assert (reused(got), said(got), [*rounds.values()]) == (shared, said(want), [drafts])


def test_drafts_after_a_checkpoint_that_has_drafts_to_replay(engines, monkeypatch):
    engine = engines()
    first = engine.generate(ask(LOOP, 21))
    assert any(checkpoint.replay for *_, checkpoint in engine._allocator.cache._checkpoints)
    request = ask([*engine.tokenizer.encode(LOOP), *first.token_ids[:-1], 300], 5, SEEDED)
    want, drafts = on_numpy(engine, request, monkeypatch)
    rounds = watch_drafts(engine, monkeypatch)
    got = engine.generate(request)
    assert (reused(got), said(got), [*rounds.values()]) == (len(request.prompt) - 1, said(want), [drafts])


@pytest.mark.parametrize("gate", [0.0, 0.25])
def test_a_seed_repeats_under_rejection_sampling(engines, monkeypatch, gate):
    engine, request = engines(spec_accept="reject", spec_fixed=False, spec_min_p=gate), ask(chat(), 10, PENALISED)
    want, _ = on_numpy(engine, request, monkeypatch)
    assert 0 < counts(want)[1] < counts(want)[0] and want.token_ids != plain(request).token_ids

    cold, warm = engine.generate(request), engine.generate(request)
    steps, twins = itertools.count(1), [request, replace(request, cache_prompt=False)]
    evicted = together(engine, twins, lambda: next(steps) % 3 or preempt_all(engine))
    monkeypatch.setattr(engine._scheduler, "step_rows", 6)  # too few for two windows
    _, crowded = together(engine, [ask(LOOP, 5), request])
    assert reused(warm)
    for got in (cold, warm, *evicted, crowded):
        assert (said(got), counts(got)) == (said(want), counts(want))


def test_greedy_rejection_is_plain_decoding(engines):
    request = ask(LOOP, 14, logits=True)
    got = engines(spec_accept="reject", spec_fixed=False, spec_min_p=0.0).generate(request)
    assert said(got) == said(plain(request)) and counts(got)[1]
