"""The sampler's kernels against numpy."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from strata import Sampling
from strata.cpu import sampling as oracle
from strata.gpu.batch import SamplerInputs
from strata.kernels.sampling.records import unpack_choice
from strata.kernels.sampling.sampler import sample
from strata.ops import Span
from tests.property.support import activations, examples, seeds, to_gpu
from tests.synthetic import capacity

samplings = st.builds(
    Sampling,
    logit_bias=st.dictionaries(st.integers(1, 4), st.sampled_from([-100.0, -3.5, 2.25, 100.0])),
    repeat_penalty=st.sampled_from([1.0, 1.3, 0.01]),
    frequency_penalty=st.sampled_from([0.0, 0.7, -2.0]),
    presence_penalty=st.sampled_from([0.0, 1.5]),
    penalty_last_n=st.sampled_from([-1, 0, 3, 64]),
    top_k=st.sampled_from([0, 1, 2, 5, 20, 200, 1500, 10**6]),
    top_p=st.sampled_from([1.0, 0.95, 0.5, 0.9999, 0.0]),
    min_p=st.sampled_from([0.0, 0.05, 1e-9, 1.0]),
    temperature=st.sampled_from([1.0, 0.6, 30.0, 1e-20, 0.0]),
)


def on_device(gpu, logits, draws, positions):
    buffer = SamplerInputs(gpu, capacity(sequences=len(draws), pages=1), logits.shape[1])
    spans = [Span([0], at - 1, np.zeros(1, np.int32), [draw]) for draw, at in zip(draws, positions, strict=True)]
    buffer.send(spans, range(len(spans)))
    batch = buffer.batch(len(spans))
    results = sample(to_gpu(gpu, logits), batch.records, batch.lists).results.cpu().numpy()
    return [unpack_choice(result, draw) for result, draw in zip(results, draws, strict=True)]


@pytest.mark.parametrize("vocabulary", [5, 333, 2100])
@examples(8)
@given(seed=seeds, key=st.integers(0, 2**64 - 1), chains=st.lists(samplings, min_size=4, max_size=4))
@example(seed=0, key=2**63, chains=[Sampling(top_k=k, top_p=0.9, temperature=9.0) for k in (0, 3, 17, 300)])
def test_kernels_equal_numpy(gpu, vocabulary, seed, key, chains):
    check(gpu, activations(seed, (4, vocabulary), huge=4), seed, key, chains)


@pytest.mark.gpu
@examples(100)
@given(seed=seeds, key=st.integers(0, 2**64 - 1), chains=st.lists(samplings, min_size=4, max_size=4))
def test_kernels_equal_numpy_on_a_large_vocabulary(gpu, seed, key, chains):
    check(gpu, activations(seed, (4, 248320), huge=4), seed, key, chains)


def check(gpu, logits, seed, key, chains):
    rng, vocabulary = np.random.default_rng(seed), logits.shape[1]
    draws = [
        chain.params(key, rng.integers(0, vocabulary, 200).tolist(), vocabulary, int(rng.integers(6)))
        for chain in chains
    ]
    positions = rng.integers(1, 64, len(chains)).tolist()
    with np.errstate(all="ignore"):
        want = [oracle.sample(*row) for row in zip(logits, draws, positions, strict=True)]
        assert None not in want
        assert repr(on_device(gpu, logits, draws, positions)) == repr(want)


def test_unusable_logits_fail_their_row_alone(gpu):
    logits = np.zeros((5, 200), np.float32)
    logits[1:, 150] = np.nan, np.inf, -np.inf, 1e30
    draws = [Sampling().params(0, [], 200, 2)] * 5
    with np.errstate(all="ignore"):
        for choices in (on_device(gpu, logits, draws, [1] * 5), [oracle.sample(row, draws[0], 1) for row in logits]):
            assert [choice is None for choice in choices] == [False, True, True, True, True]
