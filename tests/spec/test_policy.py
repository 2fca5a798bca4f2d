"""The lookup, and the window policy in a simulation: a text that is known beforehand, and a clock that we set."""

import random
from collections.abc import Sequence

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from strata.ops import Proposal, Span
from strata.spec.lookup import LONGEST_MATCH, Lookup
from strata.spec.policy import MAX_VERIFY_ROWS
from strata.spec.speculator import DraftState, Rules, Speculator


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


class Writer:
    def __init__(self):
        self.tokens, self.draft_state = [0], DraftState()


class Simulation:
    """Stands in for the engine and its back end. Times are in plain steps."""

    def __init__(self, *, row=0.15, head=0.05, host=0, least_match=0, sequences=1, text=lambda position: position):
        self.host = host  # after a round with drafts; a plain step hides it
        self.row, self.head, self.text, self.now, self.rng = row, head, text, 0.0, random.Random(0)
        rules = Rules(head=bool(head), min_confidence=0, min_match=least_match, fixed=False)
        self.speculator, self.writers = Speculator(rules, lambda: self.now), [Writer() for _ in range(sequences)]

    def draft(self):
        plan = self.speculator.plan(dict.fromkeys(self.writers, 7))
        for length, writers in plan.chains.items():
            self.now += self.head * length
            chains = [[Proposal.sure(self.guess(len(writer.tokens) + i)) for i in range(length)] for writer in writers]
            self.speculator.receive(plan, length, chains)
        return list(plan.drafts.values())

    def guess(self, position):
        return self.text(position) if self.rng.random() < self.acceptance else -1

    def run(self, rounds, acceptance=0.0):
        """The speed relative to plain decoding, and the mean number of drafts in a sequence's round."""
        self.acceptance, started, written, drafted = acceptance, self.now, 0, 0
        for _ in range(rounds):
            drafts = self.draft()
            self.now += (1 + self.row * sum(map(len, drafts))) * self.rng.uniform(0.97, 1.03)
            self.speculator.stepped(
                [Span([], 0, None, drafts=len(proposals)) for proposals in drafts], decode_only=True
            )
            self.now, drafted = self.now + self.host * any(drafts), drafted + sum(map(len, drafts))
            for writer, proposals in zip(self.writers, drafts, strict=True):
                for draft in [*proposals, None]:
                    writer.tokens.append(self.text(len(writer.tokens)))
                    written += 1
                    if not draft or draft.token != writer.tokens[-1]:
                        break
        return written / len(self.writers) / (self.now - started), drafted / len(self.writers) / rounds


def best_speed(acceptance, cost):
    return max(sum(acceptance**i for i in range(length + 1)) / (1 + cost * length) for length in range(8))


def test_a_head_that_is_never_right_costs_a_hundredth_and_is_taken_up_again():
    """One run of 300 rounds varies by 4%, so several are averaged."""
    speeds = []
    for seed in range(10):
        simulation = Simulation()
        simulation.rng.seed(seed)
        assert simulation.run(1000)[0] > 0.99
        simulation.run(100, 0.9)
        speeds.append(simulation.run(300, 0.9)[0])
    assert np.mean(speeds) > 0.95 * best_speed(0.9, 0.2)


def test_a_lookup_that_is_never_right_costs_a_hundredth_and_is_taken_up_again():
    """Every other token is 0, and what follows it is new, until the text starts to go round."""
    simulation = Simulation(head=0, least_match=1, text=lambda at: at % 2 * at if at < 1100 else at % 5)
    assert simulation.run(1000)[0] > 0.99
    simulation.run(150)
    assert simulation.run(100)[0] > 0.9 * best_speed(1, 0.15)


@pytest.mark.parametrize("acceptance", [0.5, 0.8])
def test_dearer_rows_get_shorter_windows(acceptance):
    lengths = []
    for row in (0.03, 0.2, 0.8):
        simulation = Simulation(row=row)
        simulation.run(100, acceptance)
        speed, length = simulation.run(1000, acceptance)
        assert speed > 0.92 * best_speed(acceptance, row + 0.05)
        lengths.append(length)
    assert lengths[0] > 1.3 * lengths[1] > 2 * lengths[2]


@pytest.mark.parametrize("earlier", [0.5, 0.97])
def test_the_time_between_steps_counts(earlier):
    simulation = Simulation(row=0.05, host=1.5)
    simulation.run(1000, earlier)
    simulation.run(500, 0.5)  # until the times of long windows are forgotten
    assert simulation.run(2000, 0.5)[0] > 0.95


def test_the_policy_recovers_from_a_slow_spell():
    simulation = Simulation(row=3)
    assert simulation.run(300, 0.8)[1] < 0.5
    simulation.row = 0.1
    simulation.run(500, 0.8)
    assert simulation.run(500, 0.8)[0] > 0.9 * best_speed(0.8, 0.15)


@pytest.mark.parametrize("sequences", [4, 9])
def test_drafts_keep_a_step_within_the_rows_of_a_graph(sequences):
    _, length = Simulation(row=0.01, sequences=sequences).run(200, 1.0)
    assert 0.9 * (MAX_VERIFY_ROWS // sequences - 1) <= length <= MAX_VERIFY_ROWS // sequences - 1
