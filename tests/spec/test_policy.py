"""The lookup, and the policy on a modelled GPU and clock."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from strata import Config, Engine
from strata.spec.costs import CostTable, time_costs
from strata.spec.lookup import LONGEST_MATCH, Lookup
from strata.spec.policy import Policy, Prospect
from tests.spec.conftest import PLACES
from tests.spec.simulation import CAPPED, RESIDENT, Simulation
from tests.spec.support import CONTEXT, LOOP, SEEDED, TRAINED, ask, assert_plain, audit


@given(st.lists(st.integers(0, 2), min_size=1, max_size=60), st.integers(1, 4), st.integers(1, 5))
def test_the_lookup_continues_the_latest_match(text, least, stride):
    lookup = Lookup(least)
    for length in range(1, len(text) + 1, stride):
        tokens = text[:length]
        ends = [end for end in range(least, length) if tokens[end - least : end] == tokens[-least:]]
        want = [], 0
        if ends:
            reach = min(ends[-1], LONGEST_MATCH)
            matched = max(n for n in range(reach + 1) if tokens[ends[-1] - n : ends[-1]] == tokens[length - n :])
            want = (tokens[ends[-1] :] * 5)[:5], matched
        assert lookup.propose(tokens, 5) == want


class Counted(Sequence):
    """Tokens that count how many of them are read."""

    def __init__(self, tokens):
        self.tokens, self.reads = tokens, 0

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        self.reads += np.size(self.tokens[index])
        return self.tokens[index]


def test_a_lookup_reads_no_more_tokens_in_a_longer_context():
    def reads(length):
        lookup, tokens = Lookup(3), [1, 2] * length
        lookup.propose(tokens, 7)
        counted = Counted([*tokens, 1])
        assert lookup.propose(counted, 7) == ([2, 1, 2, 1, 2, 1, 2], LONGEST_MATCH)
        return counted.reads

    assert reads(20) == reads(20_000) < 60


def plain_speed(machine=RESIDENT, streams=1):
    return Simulation(machine, enabled=False).run(0, streams, 96)


@pytest.mark.parametrize(("streams", "acceptance", "window"), [(1, 0.5, 2), (1, 0.8, 4), (4, 0.8, 4), (8, 0.8, 4)])
def test_the_first_request_is_about_as_fast_as_with_the_best_fixed_window(streams, acceptance, window):
    tokens = 384 if streams == 1 else 128
    best = Simulation(window=window, fixed=True, min_match=0).run(acceptance, streams, tokens)
    assert Simulation().run(acceptance, streams, tokens) > 0.97 * best > 1.1 * plain_speed(streams=streams)


@pytest.mark.parametrize("acceptance", [0, 0.8])
def test_drafts_that_do_not_pay_under_a_cap_cost_little(acceptance):
    assert Simulation(CAPPED).run(acceptance) > 0.98 * Simulation(CAPPED, enabled=False).run(acceptance)


def test_a_head_that_is_never_right_costs_a_hundredth_and_is_taken_up_again():
    simulation, plain = Simulation(), plain_speed()
    assert simulation.run(0) > 0.975 * plain
    assert simulation.run(0) > 0.99 * plain
    simulation.run(0.9)
    assert simulation.run(0.9) > 1.85 * plain


def test_a_lookup_that_is_never_right_costs_a_hundredth_and_is_taken_up_again():
    """At first every other token is 0, and what follows it is new. Then the text goes round."""
    simulation, plain = Simulation(head=False, min_match=1), plain_speed()
    simulation.gpu.text = lambda slot, position: position % 2 * position
    simulation.run(0, tokens=64)
    assert simulation.run(0) > 0.99 * plain
    simulation.gpu.text = lambda slot, position: position % 5
    assert simulation.run(0) > 1.9 * plain


def test_trials_find_drafts_that_are_cheaper_than_they_were_at_load():
    machine = replace(CAPPED, shared_misses=0.6)
    simulation = Simulation(machine)
    simulation.run(0.8), simulation.run(0.8)
    assert simulation.run(0.8) > 1.25 * plain_speed(machine)


def test_trials_find_drafts_that_are_dearer_than_they_were_at_load():
    simulation = Simulation()
    simulation.gpu.machine = machine = replace(CAPPED, miss_ms=20, noise=0.03)
    simulation.run(0.6), simulation.run(0.6)
    assert simulation.run(0.6) > 0.97 * plain_speed(machine)


@pytest.mark.parametrize("graph_rows", [32, 64])
def test_drafts_keep_a_step_within_the_rows_of_a_graph(graph_rows):
    simulation = Simulation(replace(RESIDENT, graph_rows=graph_rows))
    simulation.gpu.longest_step = 0
    simulation.run(1.0, 16, 24)
    assert simulation.gpu.longest_step == graph_rows


def test_windows_stop_short_of_a_dearer_bucket():
    steps = [10 + rows / 10 + 10 * (rows > 16) for rows in range(33)]
    option = Policy(CostTable(steps, [0.1] * 33)).choose([Prospect(3, 0.8, 0, 0)] * 5)
    assert option.from_head == [2] * 5


def test_only_the_sequences_with_good_repeats_get_the_lookups_drafts():
    prospects = [Prospect(0, 0, 3, 0.1), Prospect(0, 0, 3, 0.95), Prospect(0, 0, 0, 0.95)]
    assert Policy(CostTable.guess(32)).choose(prospects).from_lookup == [0, 3, 0]


@pytest.mark.parametrize("machine", [RESIDENT, CAPPED], ids=["resident", "capped"])
def test_timing_the_costs_takes_under_a_second(machine):
    assert Simulation(machine).load_seconds < 1


def test_timing_the_costs_leaves_no_trace(place):
    """A GPU times them as it loads. numpy is made to, with a clock that lets it reach the longest step."""
    with Engine(TRAINED, Config(max_context=CONTEXT, parallel=2, threads=1, **PLACES[place])) as engine:
        engine.load()
        table = engine._runner.speculator.policy.costs.table
        if place == "numpy":
            capacity, ticks = replace(engine.plan.capacity, graph_rows=32), itertools.count(step=1e-3)
            table = time_costs(engine._backend, capacity, engine.vocabulary, ticks.__next__, head=True)
        assert len(table.steps) == 9 and 0 < table.steps[1] <= table.steps[8] < 1 and table.drafts[2] > 0
        assert engine.expert_uses() == (0, 0)
        assert_plain(engine, [ask(LOOP, 8), ask([5], 8, SEEDED)])
        audit(engine)
