"""Work that is launched before the host has seen its tokens changes nothing, however its requests then end."""

from collections import namedtuple
from dataclasses import replace
from itertools import pairwise

import pytest

from strata import Config, Engine
from strata.spec.costs import CostTable
from strata.spec.policy import Policy
from tests.conftest import COMPILED
from tests.spec.conftest import PLACES
from tests.spec.numpy_model import compute_on_numpy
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
    overlapping,
    plain,
    preempt_all,
    reused,
    together,
    watch_drafts,
    with_free_drafts,
)
from tests.test_families import FIXTURES

Seen = namedtuple("Seen", "spans early")


@pytest.fixture
def start(place):
    """Gives an engine that overlaps, and a list of its steps: how many spans, and whether it was launched early."""
    made = []

    def get(model=TRAINED, **settings):
        made.append(engine := Engine(model, Config(**{"max_context": CONTEXT, "spec": 0, **PLACES[place], **settings})))
        steps, run = [], overlapping(engine)._runner.run

        def watched(backend, step, fail):
            steps.append(Seen(len(step), all(seq.in_flight for seq in step)))
            return run(backend, step, fail)

        engine._runner.run = watched
        return engine, steps

    yield get
    for engine in made:
        audit(engine)
        engine.close()


def early(steps):
    return sum(step.early for step in steps)


@pytest.mark.parametrize("model", [TRAINED, FIXTURES / "qwen4exp/model.gguf"])
def test_answers_of_several_lengths_across_a_page(start, model):
    engine, steps = start(model, parallel=2)
    requests = [ask([7] * 58, 12, PENALISED, ignore_eos=True), ask([8, 9], 5, SEEDED), ask([5], 9, ignore_eos=True)]
    assert_plain(engine, requests, model)
    assert early(steps) >= 6


@pytest.mark.parametrize("kept", [0, 200], ids=["free pages", "pages of the prefix cache"])
def test_answers_overlap_into_new_pages(start, kept):
    engine, steps = start(max_context=256)
    if kept:
        assert_plain(engine, [ask(code(kept, 9), 1)])
    assert_plain(engine, [ask([token] * length, 10, ignore_eos=True) for token, length in ((7, 58), (8, 61))])
    assert early(steps[-8:]) == 8


def test_the_next_turn_goes_on_from_the_end_of_this_one(start):
    engine, steps = start()
    (answer,) = assert_plain(engine, [ask(chat(), 40)])
    turn = [*chat(), *(choice.token for choice in answer.choices)]
    assert turn[-1] == END and steps[-1].early
    (second,) = assert_plain(engine, [ask([*turn, 5, 6], 3)])
    assert reused(second) == len(turn)


def test_one_request_stops_and_the_other_goes_on(start):
    engine, steps = start()
    stopping = ask(code(9), 12, SEEDED)
    text = plain(stopping).text
    assert_plain(engine, [replace(stopping, stop=[text[len(text) // 2 :][:4]]), ask(code(7, 20), 14, ignore_eos=True)])
    assert any(last.spans == 2 and step == (1, True) for last, step in pairwise(steps))


def test_preemption_with_a_step_in_flight(start):
    engine, steps = start()
    in_flight = []

    def preempt():
        if len(steps) in (3, 7):
            in_flight.extend(seq.in_flight for seq in engine._allocator.running)
            preempt_all(engine)

    assert_plain(engine, [ask(code(30), 10)], between=preempt)
    assert in_flight == [True, True] and not steps[3].early


def test_drafts_start_once_the_text_repeats(start):
    engine, steps = start(spec=4, spec_min_p=2.0)
    engine._runner.speculator.clock = lambda: float(len(steps))  # every step costs the same
    (answer,) = assert_plain(engine, [ask(LOOP, 40)])
    assert early(steps) and counts(answer)[1]


@pytest.fixture
def drafting(start, monkeypatch):
    """As `start`, with a step that is launched early being a verification."""
    monkeypatch.setattr("strata.spec.speculator._SETTLED_ROUNDS", 0)

    def get(model=TRAINED, **settings):
        engine, steps = start(model, spec=4, **settings)
        return with_free_drafts(engine), steps

    return get


@pytest.mark.parametrize("family", ["trained", "qwen4exp"])
def test_verifications_follow_each_other_across_a_page(drafting, family):
    """Two tokens are left to choose from, so that even a random head is often right."""
    model, head = FIXTURES / family / "model.gguf", FIXTURES / family / "mtp.gguf"
    engine, steps = drafting(model, parallel=2, mtp=head if family == "qwen4exp" else None)
    two = replace(SEEDED, temperature=2, logit_bias={7: 100.0, 8: 100.0}, top_k=2)
    requests = [ask([7] * 50, 40, two, ignore_eos=True), ask([8, 9], 23, two, ignore_eos=True, logits=True)]
    answers = assert_plain(engine, requests, model)
    assert early(steps) >= len(steps) // 2 and all(counts(answer)[1] > 5 for answer in answers)


@pytest.mark.parametrize("ending", ["stop_ids", "stop"])
def test_an_answer_that_ends_amid_accepted_drafts_leaves_its_own_state(drafting, ending):
    engine, steps = drafting()
    request = ask(chat(), 60, ignore_eos=True)
    tokens = [choice.token for choice in plain(request).choices]
    for at in [at for at in range(18, 60) if tokens[at] not in tokens[:at]][:6]:  # shorter ones get no checkpoint
        engine._allocator.reset(), steps.clear()
        end = tokens[at] if ending == "stop_ids" else plain(replace(request, max_new=at + 1)).text
        (answer,) = assert_plain(engine, [replace(request, **{ending: [end]})])
        assert answer.finish.reason == "stop" and bool(early(steps)) == (ending == "stop_ids")
        turn = [*chat(), *(choice.token for choice in answer.choices)]
        (second,) = assert_plain(engine, [ask([*turn, 5, 6], 3)])
        assert reused(second) == len(turn) - 1


def test_cancelling_one_of_two_verifications_in_flight(drafting):
    engine, steps = drafting(parallel=2)
    cancelled, tokens, in_flight = engine.submit(ask(chat(), 60, ignore_eos=True)), [], []

    def cancel():
        if len(steps) == 9:
            seq = engine._sequences[cancelled]
            in_flight.append(seq.in_flight), tokens.extend(seq.tokens), engine.cancel(cancelled)

    with engine._following({cancelled}):
        assert_plain(engine, [ask(LOOP, 60, ignore_eos=True)], between=cancel)
    assert in_flight == [True] and steps[9] == (1, True)
    (second,) = assert_plain(engine, [ask([*tokens, 5, 6], 3)])
    assert reused(second) == len(tokens)


def test_preemption_with_a_verification_in_flight(drafting):
    engine, steps = drafting()
    in_flight = []

    def preempt():
        if len(steps) in (3, 8):
            in_flight.extend(seq.in_flight for seq in engine._allocator.running)
            preempt_all(engine)

    assert_plain(engine, [ask(code(30), 40, ignore_eos=True)], between=preempt)
    assert in_flight == [True, True]


def test_a_verification_is_launched_early_once_drafts_have_settled_and_then_outlasts_them(start):
    engine, steps = start(spec=4)
    launches = watch_launches(with_free_drafts(engine))

    def give_up():
        if len(steps) == 9:
            engine._runner.speculator.policy = Policy(CostTable.guess(0))

    assert_plain(engine, [ask(code(20), 50, ignore_eos=True)], between=give_up)
    assert "".join(launches).startswith("FSFS" + "DfS" + "dfS" * 7 + "FSfSf")
    assert [step.early for step in steps[:12]] == [False] * 8 + [True, True, False, True]


WHOLE_WINDOWS = {"max_context": CONTEXT, "spec": 3, "spec_fixed": True, "suffix_draft": 0, "prompt_cache": 0}


@pytest.fixture
def on_device(gpu, monkeypatch):
    with Engine(TRAINED, Config(device="cuda", **WHOLE_WINDOWS)) as engine:
        if not COMPILED:
            compute_on_numpy(engine, Engine(TRAINED, Config(device="cpu", **WHOLE_WINDOWS)), monkeypatch)
        engine.load()
        yield engine


@pytest.fixture
def on_numpy():
    with Engine(TRAINED, Config(device="cpu", **WHOLE_WINDOWS)) as engine:
        yield overlapping(engine)


def watch_launches(engine):
    """Fills with a letter for each launch: Draft, Forward or Sample. A small one takes tokens that are in flight."""
    backend, launches = engine._backend, []

    def watch(name, letter, inputs):
        usual = getattr(backend, name)

        def watched(*given, **named):
            launches.append(letter.lower() if len(given) + len(named) > inputs else letter)
            return usual(*given, **named)

        setattr(backend, name, watched)

    watch("draft", "D", 2), watch("launch", "F", 1), watch("sample", "S", 2)
    return launches


@pytest.mark.parametrize("where", ["on_numpy", "on_device"])
def test_from_drafts_to_their_verification_and_on_to_the_next_drafts(request, where, monkeypatch):
    engine, oracle = request.getfixturevalue(where), Engine(TRAINED, Config(device="cpu", **WHOLE_WINDOWS))
    requests, launches = [ask(code(20), 14, SEEDED, ignore_eos=True), ask(LOOP, 14)], watch_launches(engine)
    got, want = (watch_drafts(watched, monkeypatch) for watched in (engine, oracle))
    answers = assert_plain(engine, requests)
    assert_plain(oracle, requests)
    assert got == want and all(counts(answer)[1] for answer in answers)
    assert "".join(launches).startswith("FSDfSdfSd") and "dD" in "".join(launches)  # the last guess was wrong


@pytest.mark.parametrize("where", ["on_numpy", "on_device"])
def test_chains_are_launched_early_into_new_pages(request, where, monkeypatch):
    engine, oracle = request.getfixturevalue(where), Engine(TRAINED, Config(device="cpu", **WHOLE_WINDOWS))
    requests, launches = [ask(code(56), 20, SEEDED, ignore_eos=True)], watch_launches(engine)
    got, want = (watch_drafts(watched, monkeypatch) for watched in (engine, oracle))
    assert_plain(engine, requests)
    assert_plain(oracle, requests)
    assert got == want and "SD" not in "".join(launches[2:])
    audit(engine)


def test_an_early_chain_takes_no_page_that_the_answer_cannot_reach(on_numpy):
    """Its only window ends a token before the page does, and the answer ends with the page."""
    launches = watch_launches(on_numpy)
    assert_plain(on_numpy, [ask(code(60), 4, SEEDED, ignore_eos=True)])
    assert "".join(launches).startswith("FSDfS") and "d" not in launches


def test_no_chain_is_launched_early_under_penalties(on_numpy):
    launches = watch_launches(on_numpy)
    assert_plain(on_numpy, [ask(code(20), 10, replace(SEEDED, presence_penalty=1.5), ignore_eos=True)])
    assert "".join(launches).startswith("FSDfSDfS") and "d" not in launches


def test_an_early_chain_serves_sequences_that_were_preempted_since(on_numpy, monkeypatch):
    config = Config(device="cpu", **WHOLE_WINDOWS | {"prompt_cache": "auto"})
    requests = [ask(code(20), 14, SEEDED, ignore_eos=True), ask(LOOP, 14)]
    monkeypatch.setattr("strata.engine.allocator._FEW_TOKENS", 0)
    with overlapping(Engine(TRAINED, config)) as engine:
        got, want = (watch_drafts(watched, monkeypatch) for watched in (engine, on_numpy))
        launches = watch_launches(engine)
        assert_plain(engine, requests, between=lambda: preempt_all(engine))
        assert_plain(on_numpy, requests)
    assert got == want and "df" in "".join(launches)


def test_a_nan_in_one_verification_leaves_the_other_requests_chain_alone(on_device):
    backend = on_device._backend
    multiply, spoiled = backend._head, []

    def spoiling(hidden):
        logits = multiply(hidden)
        if len(logits) == 6 and not spoiled:
            spoiled.append(logits[:3].fill_(float("nan")))
        return logits

    backend._head = spoiling
    requests = [ask(code(20), 10, SEEDED, ignore_eos=True), ask(LOOP, 10)]
    failed, other = together(on_device, requests)
    assert failed.finish.reason == "error" and other.choices == plain(requests[1]).choices
