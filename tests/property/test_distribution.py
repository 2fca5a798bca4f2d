"""Both ways to accept a draft leave the target's distribution as it is, jointly over four positions.

A case decodes 300,000 seeds, over as many rounds as each needs. With a GPU every draw goes through the kernels. Without
one it goes through a vectorised form, which is shown here to equal the kernels and numpy seed for seed.

Power. The events are every beginning of an answer and every token at every position: 132 at most. A case fails if, for
any of them, n KL(frequency || chance) > 20, where the chance comes from a separate sampler chain in float64.

- By Chernoff's bound, a right sampler fails a case with probability below 132 * 2 exp(-20) = 5.5e-7.
- By Pinsker's inequality, any frequency that is 0.58 points off fails. So by Hoeffding's, a bias of one point in any
  event is caught with probability above 1 - exp(-2 n 0.0042**2) = 0.99997. One impossible answer fails too.
- The seeds are fixed and the arithmetic is exact, so a case has the same outcome on every run and machine.
"""

from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from strata import Sampling, numerics
from tests.property.markov import OPENING, PROMPT, Case, Kernels, OneByOne, Vectorised, decode
from tests.property.support import examples

SAMPLES, LIMIT = 300_000, 20

NEAR_TIE = Case(p=[[0.51, 0.49]] * 2, q=[[0.88, 0.12]] * 2, gate=0.5)
THREE_TOKENS = Case(p=[[0.1, 0.6, 0.3]] * 3, q=[[0.5, 0.25, 0.25]] * 3)
PENALISED = Case(
    p=[[0.3, 0.45, 0.25], [0.5, 0.15, 0.35], [0.22, 0.31, 0.47]],
    q=[[0.8, 0.13, 0.07], [0.31, 0.36, 0.33], [0.7, 0.2, 0.1]],
    gate=0.5,
    window=2,
    sampling=Sampling(repeat_penalty=1.3, frequency_penalty=0.4, penalty_last_n=2, min_p=0.05, temperature=0.8),
)
CONSTRAINED = replace(PENALISED, no_repeats=True, gate=0.0, window=3)
LOOKED_UP = replace(PENALISED, q=None, least_match=1, sampling=Sampling(top_p=0.8))

both_modes = {"argnames": "reject", "argvalues": [False, True], "ids": ["match", "reject"]}
named_cases = {
    "argnames": "case",
    "argvalues": [PENALISED, CONSTRAINED, LOOKED_UP, replace(CONSTRAINED, reject=False)],
    "ids": ["penalised", "constrained", "looked up", "constrained match"],
}

probabilities = st.lists(st.integers(1, 100), min_size=3, max_size=3).map(
    lambda row: [weight / sum(row) for weight in row]
)
chains = st.lists(probabilities, min_size=3, max_size=3)
cases = st.builds(
    Case,
    p=chains,
    q=chains,
    gate=st.sampled_from([0.0, 0.4, 0.5, 0.7]),
    window=st.integers(1, 4),
    no_repeats=st.sampled_from([False, False, False, True]),
    sampling=st.builds(
        Sampling,
        logit_bias=st.dictionaries(st.integers(0, 2), st.sampled_from([0.7, -1.1, -100.0]), max_size=1),
        repeat_penalty=st.sampled_from([1.0, 1.3]),
        frequency_penalty=st.sampled_from([0.0, 0.4, -0.3]),
        presence_penalty=st.sampled_from([0.0, 0.6]),
        penalty_last_n=st.sampled_from([-1, 1, 2]),
        top_k=st.sampled_from([0, 0, 2]),
        top_p=st.sampled_from([1.0, 0.95, 0.83]),
        min_p=st.sampled_from([0.0, 0.05, 0.23]),
        temperature=st.sampled_from([1.0, 0.6, 1.7]),
    ),
)


@pytest.fixture(scope="module")
def vectorised():
    return Vectorised(SAMPLES)


@pytest.fixture(scope="module")
def sampler(gpu, vectorised):
    return Kernels(gpu) if gpu.is_cuda else vectorised


def next_chances(case, answer):
    """The sampler chain in float64, and whether a cut is so close that f32 might make it elsewhere."""
    chain, scores = case.sampling, np.log(case.p[answer[-1]])
    for token, bias in chain.logit_bias.items():
        scores[token] += -np.inf if bias == -100 else bias
    recent = answer if chain.penalty_last_n < 0 else answer[max(len(answer) - chain.penalty_last_n, 0) :]
    for token in set(recent):
        scores[token] *= 1 / chain.repeat_penalty if scores[token] > 0 else chain.repeat_penalty
        scores[token] -= recent.count(token) * chain.frequency_penalty + chain.presence_penalty
    if case.no_repeats:
        scores[answer[-1]] = -np.inf
    order = np.argsort(-scores, kind="stable")
    ranked = np.exp(scores[order] - scores.max())
    weights = ranked[: chain.top_k or None]
    before = (np.cumsum(weights) - weights) / weights.sum()
    kept = (before < chain.top_p) & (weights >= chain.min_p)
    tempered = np.zeros(len(scores))
    tempered[order[: len(kept)]] = kept * weights ** (1 / chain.temperature)
    steps, possible = np.diff(ranked), weights > 0
    margins = [*steps[steps != 0], *(before[possible] - chain.top_p), *(weights[possible] - chain.min_p)]
    return tempered / tempered.sum(), np.abs(margins).min() < 2e-6


def distribution(case):
    """The chance of each answer under plain decoding, with an axis for each position; None if a cut is in doubt."""
    joint = np.ones(())
    for length in range(case.length):
        answers = product(range(len(case.p)), repeat=length)
        rows, doubts = zip(*(next_chances(case, (OPENING, *answer)) for answer in answers), strict=True)
        if any(doubts):
            return None
        joint = joint[..., None] * np.reshape(rows, (*joint.shape, -1))
    return joint


def events(joint):
    axes = range(joint.ndim)
    beginnings = [joint.sum(tuple(axes[length + 1 :])) for length in axes]
    tokens = [joint.sum(tuple(other for other in axes if other != axis)) for axis in axes]
    return np.concatenate([table.ravel() for table in beginnings + tokens])


def surprise(answers, want):
    """The greatest n KL of any event."""
    counts = np.bincount(np.ravel_multi_index(answers.T, want.shape), minlength=want.size).reshape(want.shape)
    seen, want = events(counts) / len(answers), events(want)
    terms = [
        share * np.log(np.maximum(share, 1e-300) / np.maximum(chance, 1e-300))
        for share, chance in ((seen, want), (1 - seen, 1 - want))
    ]
    return len(answers) * sum(terms).max()


def first_token(answers, token):
    return (answers[:, 0] == token).mean()


@pytest.mark.parametrize(**both_modes)
@examples(7)
@given(case=cases)
def test_answers_follow_the_target(sampler, reject, case):
    assume((want := distribution(case)) is not None)
    assert surprise(decode(replace(case, reject=reject), sampler, SAMPLES)[0], want) < LIMIT


@pytest.mark.parametrize(**named_cases)
def test_answers_follow_the_target_where_many_drafts_are_kept_and_many_are_not(sampler, case):
    answers, verdicts = decode(case, sampler, SAMPLES)
    assert surprise(answers, distribution(case)) < LIMIT
    assert min(verdicts[True], verdicts[False]) > SAMPLES / 10


def test_match_gives_each_seed_its_plain_answer(sampler):
    plain, drafted = (decode(replace(PENALISED, reject=False, window=window), sampler, SAMPLES)[0] for window in (0, 3))
    assert (plain == drafted).all()


@pytest.mark.parametrize(**named_cases)
def test_the_vectorised_form_equals_numpy(vectorised, case):
    assert_same_answers(case, vectorised, OneByOne(), 40)


@pytest.mark.parametrize(**both_modes)
def test_the_vectorised_form_equals_the_kernels(gpu, vectorised, reject):
    case = replace(PENALISED, reject=reject)
    if gpu.is_cuda:
        assert_same_answers(case, vectorised, Kernels(gpu), SAMPLES)
    else:
        assert_same_answers(replace(case, length=2), vectorised, Kernels(gpu), 4)


def assert_same_answers(case, first, second, count):
    (answers, verdicts), (others, other_verdicts) = decode(case, first, count), decode(case, second, count)
    assert (answers == others).all()
    assert verdicts == other_verdicts
    assert min(verdicts[True], verdicts[False]) > 0


@pytest.mark.parametrize(**both_modes)
def test_a_near_tie_stays_at_51_percent_behind_a_gate(sampler, reject):
    answers, verdicts = decode(replace(NEAR_TIE, reject=reject), sampler, SAMPLES)
    assert verdicts.total() >= 3 * SAMPLES
    assert surprise(answers, distribution(NEAR_TIE)) < LIMIT
    assert first_token(answers, 0) == pytest.approx(0.51, abs=0.004)


def test_a_bias_of_one_point_is_caught(sampler):
    answers, _ = decode(replace(NEAR_TIE, p=[[0.52, 0.48]] * 2, length=1), sampler, SAMPLES)
    assert surprise(answers, distribution(replace(NEAR_TIE, length=1))) > LIMIT


def test_a_gate_on_the_drawn_token_is_caught(sampler):
    def propose(rows):
        return [
            [(replace(draft, confidence=float(draft.probabilities[draft.token])), seeds) for draft, seeds in split]
            for split in sampler.propose(rows)
        ]

    answers, _ = decode(NEAR_TIE, SimpleNamespace(propose=propose, verify=sampler.verify), SAMPLES)
    assert surprise(answers, distribution(NEAR_TIE)) > LIMIT
    assert first_token(answers, 0) == pytest.approx(0.51 + 0.12 * 0.51, abs=0.004)


def test_a_residual_that_shares_the_drafts_noise_is_caught(sampler, monkeypatch):
    """That takes three tokens. Of two, a residual has one, which any noise draws."""
    assert surprise(decode(THREE_TOKENS, sampler, SAMPLES)[0], distribution(THREE_TOKENS)) < LIMIT
    monkeypatch.setattr(numerics, "PURPOSE_DRAFT", numerics.PURPOSE_RESIDUAL)
    answers, _ = decode(THREE_TOKENS, sampler, SAMPLES)
    assert surprise(answers, distribution(THREE_TOKENS)) > LIMIT
    assert first_token(answers, 1) == pytest.approx(0.63, abs=0.004)
    assert surprise(decode(NEAR_TIE, sampler, SAMPLES)[0], distribution(NEAR_TIE)) < LIMIT


def test_noise_that_comes_again_in_a_later_round_is_caught(sampler):
    """Only the joint distribution shows it: the first round is right."""
    first = len(PROMPT) + 1

    def wrapped(rows):
        return [row._replace(position=first + (row.position - first) % 2) for row in rows]

    faulty = SimpleNamespace(
        propose=lambda rows: sampler.propose(wrapped(rows)), verify=lambda rows: sampler.verify(wrapped(rows))
    )
    answers, _ = decode(replace(NEAR_TIE, window=1), faulty, SAMPLES)
    assert surprise(answers[:, :2], distribution(replace(NEAR_TIE, length=2))) < LIMIT
    assert surprise(answers, distribution(NEAR_TIE)) > LIMIT


def test_the_purposes_streams_are_uncorrelated(vectorised):
    """Across purposes, positions, tokens and neighbouring seeds. Six standard errors are a correlation of 0.011."""
    positions = len(PROMPT) + 1, len(PROMPT) + 2
    purposes = numerics.PURPOSE_TARGET, numerics.PURPOSE_DRAFT, numerics.PURPOSE_RESIDUAL
    streams = [np.exp(-np.exp(-vectorised.gumbel(*counter))) for counter in product(positions, range(2), purposes)]
    streams = np.array([*streams, *map(vectorised.uniform, positions)])
    streams = np.concatenate([streams[:, 1:], streams[:, :-1]])
    assert np.abs(np.corrcoef(streams) - np.eye(len(streams))).max() < 6 / np.sqrt(SAMPLES)
