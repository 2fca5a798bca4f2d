"""`generate_many`, and answers that go on from given tokens."""

from dataclasses import replace

import numpy as np
import pytest

from strata import Config, Engine, FatalError, RequestError
from tests.spec.support import CONTEXT, END, PENALISED, SEEDED, TRAINED, ask, code, plain, plain_engine, said


@pytest.fixture(scope="module")
def engine():
    with Engine(TRAINED, Config(device="cpu", max_context=CONTEXT, threads=1, parallel=3, spec_fixed=True)) as engine:
        yield engine


class Rising:
    """A constraint with a state: the token at each place is a multiple of that place."""

    def __init__(self, fails_at=None, error=RequestError):
        self.count, self.fails_at, self.error = 0, fails_at, error

    def masks(self, drafts):
        flags = [np.arange(END + 1) % (self.count + ahead + 1) == 0 for ahead in range(len(drafts) + 1)]
        return [np.packbits(allowed, bitorder="little").view(np.int32) for allowed in flags]

    def accept(self, token):
        self.count += 1
        if self.count == self.fails_at:
            raise self.error("The constraint gave up.")


def test_answers_come_in_order_and_equal_those_of_generate(engine):
    requests, calls = [ask(code(5 + n, 9 * n), max_new, SEEDED) for n, max_new in enumerate([6, 1, 3, 0, 2])], []
    answers = engine.generate_many(iter(requests), progress=lambda *call: calls.append(call))
    assert [*map(said, answers)] == [said(plain(request)) for request in requests]
    assert calls == [("Generating", done, 5) for done in range(6)]
    assert engine.generate_many([]) == [] and not engine.busy


def test_a_bad_request_is_named_before_any_starts(engine):
    with pytest.raises(RequestError, match=r"requests\[1\]: The prompt is empty"):
        engine.generate_many([ask(code(5)), ask([])])
    with pytest.raises(RequestError, match="requests is 'Hi'; give a list"):
        engine.generate_many("Hi")
    assert not (engine.busy or engine.waiting)


def test_a_request_that_fails_leaves_the_others_their_answers(engine):
    failed, whole = engine.generate_many([ask(code(5), 3, constraint=Rising(fails_at=2)), ask(code(5), 3)])
    assert (failed.finish.reason, len(failed.choices)) == ("error", 1) and "gave up" in str(failed.finish.error)
    assert said(whole) == said(plain(ask(code(5), 3)))
    with pytest.raises(FatalError):
        engine.generate_many([ask(code(5), 3, constraint=Rising(1, FatalError)), ask(code(5), 3)])
    assert not (engine.busy or engine.running)


def test_an_error_of_the_callback_cancels_the_rest(engine):
    with pytest.raises(ZeroDivisionError):
        engine.generate_many([ask(code(5), 1), *[ask(code(5), 9)] * 4], progress=lambda _, done, total: 1 / (1 - done))
    assert not (engine.busy or engine.running or engine.waiting)


def pieces(engine, request):
    return [
        (repr(update.choice), update.text, update.finish and update.finish.reason) for update in engine.stream(request)
    ]


def test_an_answer_goes_on_exactly_from_any_token(engine):
    """With penalties, a constraint, and a stop string whose start is held back at some of the cuts."""
    request = ask(code(9), 7, PENALISED)
    whole = plain_engine(TRAINED).generate(replace(request, constraint=Rising()))
    request = replace(request, stop=[whole.text[len(whole.text) // 2 :]])
    wanted = pieces(plain_engine(TRAINED), replace(request, constraint=Rising()))
    assert len(wanted) == 7 and wanted[-2][1] == "" and wanted[-1][2] == "stop"
    for cut in range(1, 7):
        resumed = replace(request, answered=whole.token_ids[:cut], constraint=Rising(), cache_prompt=cut % 2)
        assert pieces(engine, resumed) == wanted[cut:]


def test_the_timings_of_a_resumed_answer_count_the_whole_of_it(engine):
    request = ask(code(30), 4)
    answer = engine.generate(request)
    timings = engine.generate(replace(request, answered=answer.token_ids[:3])).finish.timings
    assert (timings.cache_n + timings.prompt_n, timings.predicted_n) == (30, 4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"answered": [5, 6, 7]}, "answered has 3 tokens, but the answer is complete after 3"),
        ({"answered": [END, 5]}, "complete after 1"),
        ({"answered": [5], "max_new": 0}, "complete after 0"),
        ({"answered": [END + 1]}, "answered has the token id 1024"),
        ({"answered": "so far"}, "give a list of token ids"),
    ],
)
def test_tokens_that_cannot_be_resumed_are_refused(engine, changes, message):
    with pytest.raises(RequestError, match=message):
        engine.submit(replace(ask(code(5), 3), **changes))
