"""What the sampler's chain means. tests/property/test_sampler.py holds the kernels to the same bytes."""

import numpy as np
import pytest

from strata import RequestError, Sampling
from strata.cpu.sampling import gumbel, philox, sample, survivors

REPORTED = Sampling(top_k=20, top_p=0.95, min_p=0.05, temperature=0.6)


def logits_of(*probabilities):
    return np.log(np.array(probabilities, np.float32))


def distribution(sampling, logits, answer=()):
    tokens, scores = survivors(logits, sampling.params(0, answer, len(logits), 0))
    shares = np.zeros(len(logits))
    shares[tokens] = np.exp(scores.astype(float))
    return shares / shares.sum()


@pytest.mark.parametrize(
    ("sampling", "given", "kept"),
    [
        (REPORTED, (0.5018, 0.4902, 0.0076), (0.509744, 0.490256, 0)),
        (REPORTED, (0.60, 0.25, 0.08, 0.04, 0.02, 0.01), (0.782349, 0.181851, 0.027225, 0.008575, 0, 0)),
        (Sampling(top_k=2, top_p=0.55), (0.4, 0.3, 0.2, 0.1), (1, 0, 0, 0)),  # top-p measures what top-k left
        (Sampling(top_k=2), (0.1, 0.3, 0.3, 0.3), (0, 0.5, 0.5, 0)),  # ties go to the lower id
        (Sampling(top_p=0.5), (0.25, 0.25, 0.25, 0.25), (0.5, 0.5, 0, 0)),
        (Sampling(top_p=0.0), (0.2, 0.8), (0, 1)),
        (Sampling(temperature=0), (0.2, 0.4, 0.4), (0, 1, 0)),
        (Sampling(logit_bias={0: -100, 1: np.log(3)}, top_k=2), (0.7, 0.1, 0.2), (0, 0.6, 0.4)),
    ],
)
def test_chain(sampling, given, kept):
    np.testing.assert_allclose(distribution(sampling, logits_of(*given)), kept, atol=1e-6)


def test_top_k_has_no_ceiling():
    assert np.count_nonzero(distribution(Sampling(top_k=5000), np.linspace(0, 1, 9000, dtype=np.float32))) == 5000


def test_penalties_follow_the_bias_and_count_the_last_tokens():
    sampling = Sampling(
        logit_bias={1: 3}, repeat_penalty=2, frequency_penalty=0.5, presence_penalty=0.25, penalty_last_n=4
    )
    want = np.exp([4 / 2 - 1.25, (-1 + 3) / 2 - 0.75, -1 * 2 - 0.75, 1])
    got = distribution(sampling, np.array([4, -1, -1, 1], np.float32), answer=[3, 0, 0, 1, 2])
    np.testing.assert_allclose(got, want / want.sum(), rtol=1e-6)


def test_logprobs_are_those_before_the_chain():
    draw = Sampling(logit_bias={0: -100}, temperature=0).params(0, [], 3, alternatives=5)
    choice = sample(logits_of(0.6, 0.1, 0.3), draw, 1)
    assert (choice.token, choice.logprob) == (2, pytest.approx(np.log(0.3)))
    assert choice.alternatives == tuple(
        (token, pytest.approx(np.log(p))) for token, p in ((0, 0.6), (2, 0.3), (1, 0.1))
    )


@pytest.mark.parametrize(
    ("counter", "key", "words"),
    [
        ((0, 0, 0, 0), 0, (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        ((0xFFFFFFFF,) * 4, 2**64 - 1, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            0x299F31D0A4093822,
            (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ),
    ],
)
def test_philox_matches_the_known_answers_of_random123(counter, key, words):
    assert tuple(int(word[0]) for word in philox(tuple(np.array([part]) for part in counter), key)) == words


def test_draws_follow_the_distribution():
    """200,000 positions: a bias of half a point is over four standard errors."""
    want = np.array([0.5, 0.3, 0.15, 0.049, 0.001])
    chosen = (np.log(want) + gumbel(3, np.arange(200_000)[:, None], np.arange(5))).argmax(axis=1)
    assert (np.abs(np.bincount(chosen) / 2e5 - want) < 3.5 * np.sqrt(want * (1 - want) / 2e5)).all()


def test_noise_reaches_a_large_vocabularys_tail():
    """The best of n Gumbel draws is a Gumbel draw plus log n, and coarse noise would repeat its values."""
    noise = gumbel(0, np.arange(16)[:, None], np.arange(248320))
    assert abs(noise.max(axis=1).mean() - np.log(248320) - np.euler_gamma) < 1
    assert len(set(np.sort(noise, axis=None)[-200:])) == 200


@pytest.mark.parametrize(
    "setting",
    [
        {"top_k": -1},
        {"top_k": 1.5},
        {"top_p": 2},
        {"temperature": np.nan},
        {"seed": 2**64},
        {"seed": True},
        {"min_p": "1"},
    ],
    ids=repr,
)
def test_bad_settings_are_named(setting):
    with pytest.raises(RequestError, match=next(iter(setting))):
        Sampling(**setting)
