"""A step that is begun before the last one's token has been seen changes nothing, however its requests then end."""

from dataclasses import replace
from itertools import pairwise
from unittest import mock

import pytest

from strata import Config, Engine
from tests.ahead import compute_on_numpy, run_ahead
from tests.conftest import COMPILED
from tests.spec.conftest import PLACES
from tests.spec.support import (
    CONTEXT,
    END,
    LOOP,
    PENALISED,
    SEEDED,
    TRAINED,
    ask,
    assert_plain,
    audit,
    chat,
    code,
    counts,
    evict_all,
    plain,
    reused,
    together,
    watch_drafts,
)
from tests.test_families import FIXTURES


@pytest.fixture
def start(place):
    """Gives an engine that runs ahead, and the list of its steps."""
    made = []

    def get(model=TRAINED, **settings):
        made.append(engine := Engine(model, Config(**{"max_context": CONTEXT, "spec": 0, **PLACES[place], **settings})))
        if place == "numpy":
            return engine, run_ahead(engine)
        steps, usual = [], engine._loaded().run
        engine._backend.run = lambda spans: steps.append(spans) or usual(spans)
        return engine, steps

    yield get
    for engine in made:
        audit(engine)
        engine.close()


def begun(steps):
    return sum(spans[0].begun for spans in steps)


@pytest.mark.parametrize("model", [TRAINED, FIXTURES / "qwen4exp/model.gguf"])
def test_answers_of_several_lengths_across_a_page(start, model):
    engine, steps = start(model, parallel=2)
    requests = [ask([7] * 58, 12, PENALISED, ignore_eos=True), ask([8, 9], 5, SEEDED), ask([5], 9, ignore_eos=True)]
    assert_plain(engine, requests, model)
    assert begun(steps) >= 6


@pytest.mark.parametrize("kept", [0, 200], ids=["free pages", "pages of the prefix cache"])
def test_answers_go_onward_into_new_pages(start, kept):
    engine, steps = start(max_context=256)
    if kept:
        assert_plain(engine, [ask(code(kept, 9), 1)])
    assert_plain(engine, [ask([token] * length, 10, ignore_eos=True) for token, length in ((7, 58), (8, 61))])
    assert begun(steps[-8:]) == 8


def test_the_next_turn_goes_on_from_the_end_of_this_one(start):
    engine, steps = start()
    (answer,) = assert_plain(engine, [ask(chat(), 40)])
    turn = [*chat(), *(choice.token for choice in answer.choices)]
    assert turn[-1] == END and steps[-1][0].onward
    (second,) = assert_plain(engine, [ask([*turn, 5, 6], 3)])
    assert reused(second) == len(turn)


def test_one_request_stops_and_the_other_goes_on(start):
    engine, steps = start()
    stopping = ask(code(9), 12, SEEDED)
    text = plain(stopping).text
    assert_plain(engine, [replace(stopping, stop=[text[len(text) // 2 :][:4]]), ask(code(7, 20), 14, ignore_eos=True)])
    assert any(len(last) == 2 and len(spans) == 1 and spans[0].begun for last, spans in pairwise(steps))


def test_eviction_after_a_step_has_begun(start):
    engine, steps = start()
    assert_plain(engine, [ask(code(30), 10)], between=lambda: len(steps) in (3, 7) and evict_all(engine))
    assert steps[2][0].onward and not steps[3][0].begun


def test_drafts_start_once_the_text_repeats(start):
    engine, steps = start(spec=4, spec_min_p=2.0)
    engine._speculator.clock = lambda: float(len(steps))  # every step costs the same
    (answer,) = assert_plain(engine, [ask(LOOP, 40)])
    assert begun(steps) and counts(answer)[1]


WHOLE_WINDOWS = {"max_context": CONTEXT, "spec": 3, "spec_fixed": True, "suffix_draft": 0, "prompt_cache": 0}


@pytest.fixture
def on_device(gpu, monkeypatch):
    with Engine(TRAINED, Config(device="cuda", **WHOLE_WINDOWS)) as engine:
        if not COMPILED:
            compute_on_numpy(engine, Engine(TRAINED, Config(device="cpu", **WHOLE_WINDOWS)), monkeypatch)
        engine.load()
        yield engine


def test_the_card_goes_from_drafts_to_their_verification_and_on(on_device, monkeypatch):
    """Some chains are launched before they are asked for, and then not again."""
    engine, oracle = on_device, Engine(TRAINED, Config(device="cpu", **WHOLE_WINDOWS))
    drafter = engine._backend._drafter
    requests = [ask(code(20), 14, SEEDED, ignore_eos=True), ask(LOOP, 14)]
    launch, start, unasked = mock.Mock(wraps=drafter._launch), drafter.start, []

    def watched(spans, length):
        launch.reset_mock()
        drafts = start(spans, length)
        unasked.append(not launch.called)
        return drafts

    drafter._launch, drafter.start = launch, watched
    got, want = (watch_drafts(own, monkeypatch) for own in (engine, oracle))
    answers = assert_plain(engine, requests)
    assert_plain(oracle, requests)
    assert got == want and all(counts(answer)[1] for answer in answers)
    assert any(unasked) and not all(unasked)


def test_no_chain_is_guessed_for_a_draw_with_penalties(on_device):
    drafter = on_device._backend._drafter
    drafter._launch, drafter.start = mock.Mock(wraps=drafter._launch), mock.Mock(wraps=drafter.start)
    assert_plain(on_device, [ask(code(20), 10, replace(SEEDED, presence_penalty=1.5), ignore_eos=True)])
    assert drafter._launch.call_count == drafter.start.call_count > 1


def test_a_nan_in_one_verification_leaves_the_other_requests_chain_alone(on_device):
    backend = on_device._backend
    multiply, spoiled = backend._multiply, []

    def spoiling(hidden):
        logits = multiply(hidden)
        if len(logits) == 6 and not spoiled:
            spoiled.append(logits[:3].fill_(float("nan")))
        return logits

    backend._multiply = spoiling
    requests = [ask(code(20), 10, SEEDED, ignore_eos=True), ask(LOOP, 10)]
    failed, other = together(on_device, requests)
    assert failed.finish.reason == "error" and other.choices == plain(requests[1]).choices
