"""No request holds up the others, and sharing the engine costs no work. Waits are counted in steps and rows."""

from dataclasses import replace
from unittest import mock

import pytest

from strata import Completion, Config, Engine
from strata.cache import prefix as prefixes
from strata.engine.sampling import _Biases
from tests.spec.support import GREEDY, SEEDED, STATELESS, TRAINED, ask, audit, noise, plain, reused, said
from tests.test_engine import MODEL

both_kinds = pytest.mark.parametrize("model", [TRAINED, STATELESS], ids=["recurrent", "stateless"])


class Run:
    """An engine whose steps are recorded, each as the lengths of its spans."""

    def __init__(self, model, **settings):
        self.engine = Engine(model, Config(**{"device": "cpu", "threads": 1, "spec": 0} | settings))
        self.steps, self.updates, self.ended = [], {}, {}
        usual = self.engine._loaded().launch
        self.engine._backend.launch = lambda spans: self.steps.append([len(s.tokens) for s in spans]) or usual(spans)

    def submit(self, *requests):
        ids = self.engine.submit_group(requests)
        self.updates |= {request_id: [] for request_id in ids}
        return ids

    def step(self):
        for update in self.engine.step():
            self.updates[update.request_id].append(update)
            if update.finish:
                self.ended[update.request_id] = len(self.steps)
        audit(self.engine)

    def finish(self, *ids):
        """The steps that it takes until these have ended, or all."""
        start = len(self.steps)
        while not {*(ids or self.updates)} <= {*self.ended}:
            self.step()
        return self.steps[start:]

    def answer(self, request_id):
        return Completion.gather(self.updates[request_id])


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A quick model without recurrent state, for a context of 4,096."""
    return MODEL.write(tmp_path_factory.mktemp("fairness") / "model.gguf")


def job(length, max_new=1, seed=None, **others):
    return ask(noise(length, length if seed is None else seed), max_new, GREEDY, ignore_eos=True, **others)


def test_a_tiny_request_has_steps_of_its_own_while_long_prompts_queue(small):
    run = Run(small, max_context=1024, prefill=256)
    for seed in range(6):  # more than there are slots, and the first will take every page
        run.submit(job(1000, seed=seed))
    run.step()
    assert run.finish(*run.submit(job(5, 3))) == [[5], [1], [1]]
    assert run.finish(0) == [[256], [256], [232]]


def test_a_shorter_prompt_gets_half_of_each_step(small):
    run = Run(small, max_context=2048, prefill=128)
    run.submit(job(1500))
    run.step()
    assert run.finish(*run.submit(job(150))) == [[64, 64], [64, 64], [106, 22]]


def test_groups_beyond_the_queue_s_limit_join_in_their_order(small, monkeypatch):
    monkeypatch.setattr("strata.engine.fair_queue.WAITING_GROUPS", 1)
    run = Run(small, max_context=64, parallel=1)
    (first,), (second,), (third,), (cancelled,), pair = (
        run.submit(*map(job, lengths)) for lengths in ([9], [8], [7], [6], [5, 4])
    )
    run.engine.cancel(cancelled)
    assert [seq.id for seq in run.engine._allocator._queue.ranks] == [first, second]
    run.finish()
    assert list(run.ended) == [cancelled, first, second, third, *pair]
    assert said(run.answer(pair[1])) == said(plain(job(4), small))


def test_a_long_prompt_cannot_starve(small):
    run = Run(small, max_context=1024, prefill=64)
    (long,) = run.submit(job(320))
    for seed in range(10):
        run.submit(job(40, seed=seed))
        run.step()
    assert run.ended[long] <= 10 and len(run.ended) > 5


@pytest.mark.parametrize("prompt_cache", ["auto", 0])
def test_requests_pass_one_that_waits_for_pages_and_do_not_delay_it(small, prompt_cache):
    """The second needs all four pages. The one that passes it has to give its own up, and ends as it would alone."""
    ends = []
    for passing in (False, True):
        run = Run(small, max_context=256, prompt_cache=prompt_cache)
        run.submit(job(70, 12))
        (large,) = run.submit(job(200))
        run.step()
        if passing:
            assert len(run.finish(*run.submit(job(5, 3)))) == 3
            (slow,) = run.submit(job(6, 30))
        run.finish()
        ends.append(run.ended[large])
    assert ends == [13, 13] and said(run.answer(slow)) == said(plain(job(6, 30), small))


@both_kinds
def test_a_group_that_fills_every_slot_makes_room(model):
    run, tiny = Run(model, max_context=320, parallel=3), job(3, 2)
    many = [job(4, 9, seed) for seed in range(5)]
    alone, ids = len(run.finish(*run.submit(job(3, 2, seed=9)))), run.submit(*many)
    for _ in range(3):
        run.step()
    assert (run.engine.running, run.engine.waiting) == (3, 2)
    assert len(run.finish(*run.submit(tiny))) == alone
    run.finish()
    assert [said(run.answer(i)) for i in ids] == [said(plain(request, model)) for request in many]


def test_groups_take_turns(small):
    run = Run(small, parallel=1)
    first, second = (run.submit(*(job(3, seed=seed) for seed in range(3))) for _ in range(2))
    run.finish()
    assert [*run.ended] == [first[0], second[0], first[1], second[1], first[2], second[2]]


@both_kinds
@pytest.mark.parametrize(("prefill", "parallel"), [(320, 4), (50, 4), (50, 2)])
def test_a_cold_prompt_is_read_once_for_all_its_answers(model, prefill, parallel):
    run, request = Run(model, max_context=320, prefill=prefill, parallel=parallel), ask(noise(120, 0), 2, SEEDED)
    ids = run.submit(*[request] * 4)
    assert sum(map(sum, run.finish())) == 120 + 3 + 4  # the others' last tokens, and one of each answer
    assert [reused(run.answer(i)) for i in ids] == [0, 119, 119, 119]
    assert all(said(run.answer(i)) == said(plain(request, model)) for i in ids)


@both_kinds
def test_so_is_an_opening_that_separate_requests_share_unless_their_salts_differ(model):
    run = Run(model, max_context=320)
    requests = [
        ask([*noise(40, 0), *noise(length, length)], 1, SEEDED, cache_salt=salt)
        for length, salt in ((90, "a"), (5, "a"), (6, "b"))
    ]
    ids = [run.submit(request)[0] for request in requests]
    run.finish()
    assert [reused(run.answer(i)) for i in ids] == [0, 40, 0]
    assert [said(run.answer(i)) for i in ids] == [said(plain(request, model)) for request in requests]


def test_a_logit_bias_is_read_once_for_all_its_answers(small, monkeypatch):
    reads = []
    for name in ("__iter__", "items", "values", "__or__"):
        usual = getattr(dict, name)
        monkeypatch.setattr(_Biases, name, lambda *given, usual=usual: reads.append(1) or usual(*given), raising=False)

    def cost(answers):
        engine, biased = Run(small).engine, replace(SEEDED, logit_bias={5: -100, 6: 1})
        engine.tokenizer.suppressed_ids = frozenset({7})
        reads.clear()
        engine.submit_group([ask([1, 2], 1, replace(biased, seed=seed)) for seed in range(answers)])
        return len(reads)

    assert cost(20) == cost(1) > 0


def test_a_follower_goes_on_when_its_leader_is_cancelled(small):
    run = Run(small, prefill=64)
    leader, follower = run.submit(job(200), job(200))
    run.step()
    run.engine.cancel(leader)
    assert run.finish(follower) == [[64], [64], [8]]


def test_drafts_that_never_come_take_no_rows(small):
    run = Run(small, parallel=32, prefill=64, spec=4, suffix_draft=20)  # longer than any repeat
    for seed in range(32):
        run.submit(job(2, 20, seed))
    assert run.finish() == [[2] * 32] + [[1] * 32] * 19


def test_a_batch_of_prompts_fills_its_steps(small):
    run = Run(small, prefill=256, parallel=16)
    for length in (300, 30, 31, 500, 32, 33, 90, 200):
        run.submit(job(length, 0))
    assert [sum(step) for step in run.finish()] == [256] * 4 + [192]


def test_a_request_costs_the_prefix_cache_no_more_when_it_is_full(monkeypatch):
    """Every node that is compared, and every checkpoint that is weighed, is read through these attributes."""
    backend, reads = mock.Mock(), []
    backend.states.save.return_value = backend.pages.save.return_value = mock.Mock(nbytes=1)
    for kind, name in ((prefixes._Node, "tokens"), (prefixes._Checkpoint, "priority")):
        slot = getattr(kind, name)
        counted = property(lambda self, slot=slot: reads.append(1) or slot.__get__(self), slot.__set__)
        monkeypatch.setattr(kind, name, counted)

    def cost(entries):
        cache = prefixes.PrefixCache(4, 2 * entries, True, lambda: backend)
        for number in range(entries + 200):
            if number == entries + 100:
                reads.clear()
            tokens = [1, 2, number * 7919 % 10007, 3]
            assert not cache.find("", tokens).length
            cache.keep("", tokens, [page := cache.take()], 0, 0)
            cache.pages.release(page)
        assert entries <= len([*cache._checkpoints]) <= entries + 4
        return len(reads)

    assert cost(4000) < 1.3 * cost(500)
