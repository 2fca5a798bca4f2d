"""In `match` mode, nothing about drafts reaches an answer: not their number, their source or their quality."""

import random
from dataclasses import replace

import pytest

from strata import Sampling
from tests.spec.support import (
    CONTEXT,
    END,
    GREEDY,
    LOOP,
    PENALISED,
    SEEDED,
    STATELESS,
    ask,
    assert_plain,
    chat,
    code,
    counts,
    noise,
    plain,
    preempt_all,
    reused,
    script_drafts,
    watch_drafts,
)


def batch():
    """The last crosses a page, and outgrows the indexer's budget."""
    return [
        ask(LOOP, 14, logits=True),
        ask(chat(), 12, SEEDED),
        ask(LOOP, 12, replace(PENALISED, temperature=0)),
        ask(code(60), 12, PENALISED),
    ]


def whole(request):
    return plain(request).token_ids


def wrong(tokens):
    return [(token + 1) % END for token in tokens]


@pytest.mark.parametrize("window", range(1, 9))
def test_every_window(engines, monkeypatch, place, window):
    engine = engines(spec=window if place == "numpy" else 8)  # a GPU compiles kernels for each size of the state
    engine.load()
    monkeypatch.setattr(engine, "plan", replace(engine.plan, capacity=replace(engine.plan.capacity, drafts=window - 1)))
    rounds = watch_drafts(engine, monkeypatch)
    answers = assert_plain(engine, batch())
    assert max((len(drafts) for history in rounds.values() for drafts in history), default=0) == window - 1
    assert all(0 < kept <= drafted for drafted, kept in map(counts, answers)) or window == 1


@pytest.mark.parametrize("gate", [0.3, 0.6, 1.0])
def test_every_gate(engines, monkeypatch, gate):
    engine = engines(spec_min_p=gate, suffix_draft=0)
    rounds = watch_drafts(engine, monkeypatch)
    assert_plain(engine, batch()[:2])
    seen = [drafts for history in rounds.values() for drafts in history[:-3]]  # those that had room for a whole window
    assert any(len(drafts) < 3 for drafts in seen) and (any(seen) or gate == 1)
    assert all(confidence >= gate for drafts in seen for _, confidence, *_ in drafts)


@pytest.mark.parametrize("least", [1, 3])
def test_the_lookup_alone(engines, least):
    engine = engines(spec_min_p=2, suffix_draft=least)
    assert engine._network.drafter is None
    assert counts(assert_plain(engine, batch())[0])[1] >= 3


def test_the_lookup_on_a_model_without_state(engines):
    few = Sampling(seed=1, logit_bias={5: 30, 6: 30}, temperature=2)
    answers = assert_plain(engines(STATELESS), [ask(noise(50, seed), 30, few) for seed in range(2)], STATELESS)
    assert all(0 < kept < drafted for drafted, kept in map(counts, answers))


ADVERSARIES = {
    "right": (lambda right: right, [9, 8, 8, 8]),
    "wrong": (wrong, [0] * 4),
    "right-then-wrong": (lambda right: right[:1] + wrong(right[1:]), [6, 5, 5, 5]),
    "wrong-then-right": (lambda right: wrong(right[:1]) + right[1:], [0] * 4),
    "end-tokens": (lambda right: [*right[:1], END, END], [6, 5, 5, 5]),
}


@pytest.mark.parametrize("name", ADVERSARIES)
def test_adversarial_drafts(engines, monkeypatch, name):
    engine, (spoil, kept) = engines(), ADVERSARIES[name]
    script_drafts(engine, monkeypatch, whole, spoil)
    assert [counts(answer)[1] for answer in assert_plain(engine, batch())] == kept


def test_rounds_of_any_length_follow_each_other(engines, monkeypatch):
    """A round that kept drafts and then one with none is where other engines read a stale recurrent state."""
    engine, rng = engines(spec=8), random.Random(0)

    def spoil(right):
        good = rng.choice([0, 0, 1, 2, 7])
        return right[:good] + wrong(right[good:])[: rng.choice([0, 0, 1, 7])]

    script_drafts(engine, monkeypatch, whole, spoil)
    assert_plain(engine, [ask(chat(), None), *batch()[1:]])


def test_a_random_clock(engines, monkeypatch):
    engine, rng = engines(spec_fixed=False), random.Random(0)
    monkeypatch.setattr(engine._runner.speculator, "clock", lambda: rng.choice([0, rng.random(), 1e9 * rng.random()]))
    rounds = watch_drafts(engine, monkeypatch)
    for _ in range(2):
        assert_plain(engine, [ask(chat(), None), *batch()[:2]])
    assert len({len(drafts) for history in rounds.values() for drafts in history}) >= 3


@pytest.mark.parametrize("ending", ["end-token", "end-token-at-the-cap", "stop-string", "max-new"])
def test_an_ending_inside_a_window_and_the_next_turn(engines, monkeypatch, ending):
    """The drafts are right even beyond the end, so only the engine's own checks can hold them back."""
    changes = {
        "end-token": {"max_new": 40},
        "end-token-at-the-cap": {"max_new": 25},
        "stop-string": {"max_new": 40, "stop": ["return self"]},
        "max-new": {"max_new": 20},
    }[ending]
    engine, beyond = engines(spec=8), whole(ask(chat(), 32, ignore_eos=True))
    with monkeypatch.context() as patch:
        script_drafts(engine, patch, lambda _: beyond, lambda right: right[:6])  # rounds end at 8, 15, 22 and 29
        (first,) = assert_plain(engine, [ask(chat(), **changes)])
    assert len(first.choices) == {"stop-string": 19, "max-new": 20}.get(ending, 25)
    assert first.finish.reason == ("length" if ending == "max-new" else "stop")
    (second,) = assert_plain(engine, [ask([*chat(), *first.token_ids, *chat()[-8:]], 4, SEEDED)])
    assert reused(second) == len(chat()) + len(first.choices) - 1


def test_the_contexts_end_inside_a_window(engines):
    engine, text = engines(), (code(150) * 3)[: CONTEXT - 7]
    (first,) = assert_plain(engine, [ask(text, None)])
    assert (len(first.choices), first.finish.reason) == (7, "length") and counts(first)[0]
    assert reused(assert_plain(engine, [ask(text, None)])[0]) == len(text) - 1


@pytest.mark.parametrize("prompt_cache", ["auto", 0])
def test_requests_that_lose_their_pages_between_rounds(engines, prompt_cache):
    engine, steps = engines(prompt_cache=prompt_cache), iter(range(1, 1000))
    assert_plain(engine, batch()[:3], between=lambda: next(steps) % 4 or preempt_all(engine))


def test_steps_too_short_for_every_window(engines):
    assert all(counts(answer)[1] for answer in assert_plain(engines(prefill=9), batch()[:3]))


def test_too_many_edits_for_a_window_mean_no_drafts(engines, monkeypatch):
    monkeypatch.setattr("strata.engine.sampler.DRAFTED_EDITS", 4)
    engine = engines()
    rounds = watch_drafts(engine, monkeypatch)
    assert_plain(engine, [ask(LOOP, 12, replace(GREEDY, frequency_penalty=0.01, penalty_last_n=-1))])
    (history,) = rounds.values()
    assert history[0] and not any(history[3:]) and len(history) > 4
