"""A warm request equals a cold one, says how much it reused, and keeps within the budget."""

from unittest import mock

import pytest

from strata import Completion, ConfigError
from tests.spec.support import (
    END,
    SEEDED,
    STATELESS,
    TRAINED,
    ask,
    assert_plain,
    audit,
    chat,
    code,
    noise,
    plain,
    reused,
    said,
)

both_kinds = pytest.mark.parametrize("model", [TRAINED, STATELESS], ids=["recurrent", "stateless"])
STATE, PAGE = 92416, 20608  # bytes, of the trained model


def warm(engine, prompt, model=TRAINED, max_new=2, **others):
    """How many tokens were reused, once the answer has been found to be the cold one."""
    return reused(assert_plain(engine, [ask(prompt, max_new, SEEDED, ignore_eos=True, **others)], model)[0])


def side_request(engine, prompt):
    engine.generate(ask(prompt, 0))
    audit(engine)


def spilled(engine):
    return sum(node.stored is not None for node in engine._allocator.cache._roots[""].children)


@both_kinds
def test_repeated_extended_and_edited(engines, model):
    engine, text = engines(model), noise(100, 0)
    edited, edited_again = ([*text[:70], token, *noise(70, token)] for token in (301, 302))
    got = [warm(engine, prompt, model) for prompt in (text, text, text + noise(9, 1), edited, edited_again, text)]
    # Recurrent state is had only where it was saved, which the first edit does where it parts from the text.
    assert got == ([0, 99, 99, 0, 70, 99] if model == TRAINED else [0, 99, 100, 70, 70, 99])


def test_a_chat_resumes_at_the_end_of_its_last_turn(engines):
    """A template may drop or reword the last answer, and what came before it in that turn."""
    engine, turn = engines(), chat().index(END) + 1
    assert [warm(engine, prompt) for prompt in (chat(), [*chat()[:turn], *code(9)], chat())] == [0, turn, turn]


def test_a_long_prompt_leaves_checkpoints_on_its_way(engines):
    engine, text = engines(prefill=9), noise(80, 0)
    assert [warm(engine, prompt) for prompt in (text, [*text[:75], 301])] == [0, 72]


def test_a_cancelled_prompt_is_not_read_again(engines):
    engine, text = engines(prefill=9), noise(40, 0)
    request_id = engine.submit(ask(text))
    for _ in range(3):
        engine.step()
    engine.cancel(request_id)
    engine.step()
    assert warm(engine, text) == 27


@both_kinds
def test_a_request_can_stay_out_of_the_cache(engines, model):
    engine, text = engines(model), noise(9, 0)
    assert [warm(engine, text, model, cache_prompt=wanted) for wanted in (False, True, False, True)] == [0, 0, 0, 8]
    assert warm(engine, text, model, logits=True) == 0  # every row is wanted


@both_kinds
def test_salts_share_nothing(engines, model):
    engine, text = engines(model), noise(70, 0)
    assert [warm(engine, text, model, cache_salt=salt) for salt in ("a", "b", "", "a", "b")] == [0, 0, 0, 69, 69]


@both_kinds
def test_running_requests_share_pages(engines, model):
    """Four of these would need eight pages of their own, and there are five."""
    engine, text, running = engines(model), noise(100, 0), []
    warm(engine, text, model)
    requests = [ask([*text, token], 2, SEEDED, ignore_eos=True) for token in (5, 6, 5, 6)]
    assert_plain(engine, requests, model, between=lambda: (running.append(engine.running), audit(engine)))
    assert running[0] == 4


@both_kinds
def test_pages_go_to_host_memory_and_come_back(engines, model):
    engine, text = engines(model), noise(100, 0)
    warm(engine, text, model)
    for seed in range(1, 6):
        side_request(engine, noise(3, seed))
    assert spilled(engine) == 1
    assert warm(engine, text, model) == 99


def test_a_long_conversation_outlasts_side_requests_but_not_for_ever(engines):
    engine, text = engines(prompt_cache=f"{3 * STATE + 4 * PAGE}B"), noise(100, 0)
    warm(engine, text)
    for seed in range(1, 9):
        side_request(engine, noise(5, seed))
    assert warm(engine, text) == 99
    assert warm(engine, noise(5, 1)) == 0  # the budget did bind
    for seed in range(9, 17):
        side_request(engine, noise(60, seed))
    assert warm(engine, text) == 0


@both_kinds
def test_a_budget_too_small_for_anything(engines, model):
    engine, text = engines(model, prompt_cache="1KiB"), noise(9, 0)
    assert [warm(engine, text, model) for _ in range(2)] == [0, 0 if model == TRAINED else 8]  # from the pool
    for seed in range(1, 6):
        side_request(engine, noise(3, seed))
    assert warm(engine, text, model) == 0


def test_closing_forgets_the_cache(engines):
    engine, text = engines(STATELESS), noise(9, 0)
    warm(engine, text, STATELESS)
    engine.close()
    assert warm(engine, text, STATELESS) == 0


@pytest.mark.parametrize(
    ("part", "method"),
    [("states", "load"), ("pages", "save"), ("pages", "load"), ("backend", "draft"), ("speculator", "stepped")],
)
def test_ctrl_c_loses_no_request_and_spoils_no_state(engines, monkeypatch, part, method):
    engine, request = engines(), ask(chat(), 6, SEEDED)
    engine.generate(ask(chat(), 0))
    backend, updates = engine._backend, []
    owner = {"backend": backend, "speculator": engine._runner.speculator}.get(part) or getattr(backend, part)
    engine.submit(request)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, method, mock.Mock(side_effect=KeyboardInterrupt))
        while engine.busy:
            updates += engine.step()
    audit(engine)
    while engine.busy:
        updates += engine.step()
    assert said(Completion.gather(updates)) == said(plain(request))


def test_ctrl_c_in_a_checkpoint_cancels_the_steps_requests(engines, monkeypatch):
    engine = engines()
    engine.load()
    engine.submit(ask(chat()))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine._backend.states, "save", mock.Mock(side_effect=KeyboardInterrupt))
        engine.step()
    assert [update.finish.reason for update in engine.step()] == ["cancelled"]
    assert warm(engine, chat()) == 0


@pytest.mark.parametrize(("part", "method"), [("states", "load"), ("states", "save"), ("backend", "draft")])
def test_a_failure_ends_its_requests_and_no_later_one(engines, monkeypatch, part, method):
    engine, request = engines(), ask(chat(), 6, SEEDED)
    engine.generate(ask(chat()[:5], 0))
    engine.submit(request)
    with monkeypatch.context() as patch:
        owner = getattr(engine._backend, part, engine._backend)
        patch.setattr(owner, method, mock.Mock(side_effect=ConfigError("out of memory")))
        updates = [update for _ in range(4) for update in engine.step()]
    assert [str(update.finish.error) for update in updates if update.finish] == ["out of memory"]
    assert_plain(engine, [request])
