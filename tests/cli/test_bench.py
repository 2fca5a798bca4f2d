"""`strata bench` on a clock that counts steps, so that every speed is known."""

import itertools
from types import SimpleNamespace

import pytest

from strata import Engine
from strata.cli import speed
from tests.cli.support import MODEL, TINY, tiny_engine


@pytest.fixture
def clock(monkeypatch):
    """Each step takes the next of `costs` seconds."""
    clock, step = SimpleNamespace(now=0, costs=itertools.repeat(1)), Engine.step

    def timed(engine):
        clock.now += next(clock.costs)
        return step(engine)

    monkeypatch.setattr(Engine, "step", timed)
    monkeypatch.setattr(speed, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


def test_each_row_counts_its_own_tokens_and_steps(strata, clock):
    flags = "--prompts 8,12 --depths 12 --streams 2 --max-new 2 --prefill 8 --spec 0 --json"
    results = strata("bench", *TINY, *flags.split()).record["results"]
    assert [
        (result["kind"], result["tokens"], result["streams"], result["tokens_per_second"]) for result in results
    ] == [
        ("prompt", 8, 1, 8),
        ("prompt", 12, 1, 6),
        ("decode", 12, 1, 1),
        ("decode", 1, 2, 2),
    ]


def test_the_median_leaves_out_the_warm_up_and_no_prompt_is_reused(clock, monkeypatch):
    clock.costs, engine, requests = iter([100, 1, 8, 2]), tiny_engine(), []
    monkeypatch.setattr(engine, "submit", lambda request: requests.append(request) or Engine.submit(engine, request))
    reading, decoding = speed.measure(engine, speed.Case(6), itertools.count())
    assert (reading.tokens_per_second, reading.step_ms, decoding) == (3, 2000, None)
    assert len({tuple(request.prompt) for request in requests}) == 4 and not any(
        request.cache_prompt for request in requests
    )


def test_a_warm_up_is_shorter_than_a_long_prompt(clock, monkeypatch):
    engine, requests = tiny_engine(), []
    monkeypatch.setattr(speed, "WARM_UP", 4)
    monkeypatch.setattr(engine, "submit", lambda request: requests.append(request) or Engine.submit(engine, request))
    speed.measure(engine, speed.Case(6), itertools.count())
    assert [len(request.prompt) for request in requests] == [4, 6, 6, 6]


def test_phases_follow_one_prompt_and_no_time_falls_between_them(clock):
    run = speed.Run(tiny_engine(), speed.Case(3, 5), itertools.count())
    phases = [run.prefill(), run.decode(2)]
    clock.now += 10
    phases.append(run.decode())
    assert [(phase.tokens, phase.steps, phase.seconds) for phase in phases] == [(3, 1, 1), (2, 2, 2), (3, 3, 13)]


def test_a_model_without_experts_shows_no_hit_rate(strata, clock):
    dense = MODEL.parents[1] / "llama/model.gguf"
    assert strata("bench", "-m", dense, "--device", "cpu", "--prompts", 2).out.split()[-1] == "-"


def test_a_row_in_which_no_lookup_was_counted_shows_no_hit_rate(strata, clock, monkeypatch):
    monkeypatch.setattr(Engine, "expert_uses", lambda _: (0, 0))  # as in a GPU's long steps
    line = "bench", *TINY, "--prompts", 2, "--expert-cache", 1
    assert strata(*line).out.split()[-1] == "-"
    assert strata(*line, "--json").record["results"][0]["hit_rate"] is None


def test_the_usual_rows_are_those_that_fit(strata, clock):
    header, row = strata("bench", *TINY, "--max-context", 16, "--max-new", 1).out.splitlines()
    assert header.split() == ["On", "cpu", "tokens/s", "expert", "hits"]
    assert row.split()[:-1] == ["Decode", "at", "depth", "1", "1.0"] and row.endswith("%")


@pytest.mark.parametrize(
    ("flags", "phrase", "code"),
    [
        ("--prompts 4k", "--prompts is '4k'", 2),
        ("--depths 1,0", "--depths is '1,0'", 2),
        ("--depths 30 --max-new 2 --max-context 32", "needs a context of 33", 1),
        ("--streams 2 --max-new 2 --max-context 64", "needs a KV pool of 68 tokens, not 64", 1),
        ("--streams 2 --prefill 1", "raise --prefill", 1),
    ],
)
def test_what_cannot_be_measured_is_refused(strata, flags, phrase, code):
    assert strata("bench", *TINY, *flags.split()).refused(phrase, code=code)
