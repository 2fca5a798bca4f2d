"""The kernels that mask, offer and verify a draft, against numpy."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from strata import Sampling, numerics
from strata.cpu import speculation as oracle
from strata.kernels.sampling.records import ACCEPTED, unpack_choice, unpack_proposal
from strata.kernels.sampling.sampler import sample
from strata.kernels.sampling.speculation import propose, verify
from strata.ops import Proposal
from tests.property.records import pack_records
from tests.property.support import activations, examples, seeds, to_gpu
from tests.property.test_sampler import samplings

KINDS = ("match", "sure", "drawn", "drawn by the target itself", "none")
cases = {"seed": seeds, "key": st.integers(0, 2**64 - 1), "chains": st.lists(samplings, min_size=5, max_size=5)}


@pytest.fixture(autouse=True)
def _quiet():
    """Extreme settings overflow on the way to a probability of zero."""
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("vocabulary", [5, 333])
@examples(3)
@given(**cases)
def test_kernels_equal_numpy(gpu, vocabulary, seed, key, chains):
    check(gpu, vocabulary, seed, key, chains)


@pytest.mark.gpu
@pytest.mark.parametrize("vocabulary", [5, 333])
@examples(150)
@given(**cases)
def test_kernels_equal_numpy_on_many_examples(gpu, vocabulary, seed, key, chains):
    check(gpu, vocabulary, seed, key, chains)


@pytest.mark.gpu
@examples(20)
@given(**cases)
def test_kernels_equal_numpy_on_a_large_vocabulary(gpu, seed, key, chains):
    check(gpu, 248320, seed, key, chains)


def check(gpu, vocabulary, seed, key, chains):
    """A row of each kind, whose head is near its target and scores only some of the vocabulary."""
    rng = np.random.default_rng(seed)
    logits = rng.permutation(activations(seed, (8, vocabulary), huge=4))[: len(KINDS)]
    heads = logits + rng.standard_normal(logits.shape, np.float32)
    heads[rng.random(heads.shape) < 0.2] = numerics.UNSCORED
    heads[KINDS.index("drawn by the target itself")] = logits[KINDS.index("drawn by the target itself")]
    positions = rng.integers(1, 2 ** rng.integers(2, 32, len(KINDS))).tolist()
    draws = [
        replace(
            chain.params(key, rng.integers(0, vocabulary, 200).tolist(), vocabulary, int(rng.integers(6))),
            mask=random_mask(rng, vocabulary),
            named=tuple(rng.integers(0, vocabulary, rng.integers(4)).tolist()),
        )
        for chain in chains
    ]
    drafts = same_proposals(gpu, heads, [*map(for_head, draws, KINDS)], positions)
    assert None not in same_verdicts(gpu, logits, [*map(with_draft, draws, drafts, KINDS)], positions)


def random_mask(rng, vocabulary):
    """None, or from one token to nearly all. Token 0 is never banned, and bits past the vocabulary may be set."""
    if rng.random() < 0.3:
        return None
    allowed = rng.random(-(-vocabulary // 32) * 32) < rng.choice([0, 0.02, 0.5, 0.98])
    allowed[0 if vocabulary <= 5 else rng.integers(5, vocabulary)] = True
    return packed(allowed)


def packed(allowed):
    return np.packbits(allowed, bitorder="little").view(np.int32)


def for_head(draw, kind):
    purpose = numerics.PURPOSE_TARGET if kind == "match" else numerics.PURPOSE_DRAFT
    return replace(draw, top_k=min(draw.top_k, numerics.MAX_DRAFT_TOP_K), alternatives=0, named=(), purpose=purpose)


def with_draft(draw, draft, kind):
    offer = {"match": None, "sure": Proposal.sure(draft.token)}.get(kind, draft)
    return draw if kind == "none" else replace(draw, draft=draft.token, distribution=offer)


def same_proposals(gpu, logits, draws, positions):
    records, lists = pack_records(gpu, draws, positions, logits.shape[1])
    drawn = sample(to_gpu(gpu, logits), records, lists)
    tokens = torch.full((len(draws),), -1, dtype=torch.int32, device=gpu.device)
    propose(drawn, tokens)
    want = [oracle.propose(*row) for row in zip(logits, draws, positions, strict=True)]
    assert [spelt(unpack_proposal(result)) for result in drawn.results.cpu().numpy()] == [*map(spelt, want)]
    assert tokens.tolist() == [draft.token if draft else 0 for draft in want]
    return want


def spelt(draft):
    return draft and (draft.token, draft.confidence.hex(), draft.tokens.tobytes(), draft.probabilities.tobytes())


def same_verdicts(gpu, logits, draws, positions):
    records, lists = pack_records(gpu, draws, positions, logits.shape[1])
    on_device = to_gpu(gpu, logits)
    drawn = sample(on_device, records, lists)
    verify(drawn)
    results, want = [*drawn.results.cpu().numpy()], []
    for result, row, draw, position in zip(results, logits, draws, positions, strict=True):
        got, choice = unpack_choice(result, draw, row[list(draw.named)]), oracle.verify(row, draw, position)
        assert repr((got, got and got.named)) == repr((choice, choice and choice.named))
        assert result[ACCEPTED.value] == (choice is not None and choice.token == draw.draft)
        want.append(choice)
    return want


def logits_of(*probabilities):
    """The rest of five tokens are impossible."""
    return np.log([*probabilities, *[1e-100] * (5 - len(probabilities))]).astype(np.float32)


def offer_of(token, *probabilities):
    return Proposal(
        token, max(probabilities), np.arange(len(probabilities), dtype=np.int32), np.array(probabilities, np.float32)
    )


def test_each_way_out_of_the_rule(gpu):
    plain, greedy = (Sampling(temperature=temperature).params(1, [], 5, 2) for temperature in (1.0, 0.0))
    masked = replace(plain, mask=packed(np.arange(32) != 0))
    rows = [
        (plain, offer_of(1, 0.9, 0.1), {1}),  # p > q
        (plain, offer_of(3, 0.5, 0.3, 0.0, 0.2), {2}),  # p = 0, and one token is left
        (masked, Proposal.sure(0), {1, 2}),
        (plain, offer_of(3, 0.6, 0.4, 0.3, 0.1), {0, 1, 2}),  # nothing is left, as rounding can have it
        (greedy, offer_of(0, 0.9, 0.1), {0}),
        (greedy, offer_of(1, 0.9, 0.1), {0}),
    ]
    draws = [replace(draw, draft=offer.token, distribution=offer) for draw, offer, _ in rows]
    choices = same_verdicts(gpu, np.tile(logits_of(0.5, 0.3, 0.2), (len(rows), 1)), draws, [7] * len(rows))
    assert [choice.token in right for choice, (_, _, right) in zip(choices, rows, strict=True)] == [True] * len(rows)


def test_a_residual_is_drawn_from_the_whole_of_a_long_list(gpu):
    offer = offer_of(0, *[1 / numerics.MAX_DRAFT_TOP_K] * numerics.MAX_DRAFT_TOP_K)
    draws = [replace(Sampling().params(seed, [], 333, 0), draft=0, distribution=offer) for seed in range(4)]
    logits = np.tile(np.linspace(0, 9, 333, dtype=np.float32), (4, 1))
    assert max(choice.token for choice in same_verdicts(gpu, logits, draws, [1] * 4)) >= 256


def test_unusable_logits_fail_their_row_alone(gpu):
    draw = Sampling().params(0, [], 5, 0)
    rows = [*product([np.nan, np.inf, 0.0], [draw, replace(draw, draft=0, distribution=Proposal.sure(0))])]
    logits, draws = np.array([[0, 0, 0, value, 0] for value, _ in rows], np.float32), [params for _, params in rows]
    for same in (same_proposals, same_verdicts):
        assert [choice is None for choice in same(gpu, logits, draws, [1] * 6)] == [True] * 4 + [False] * 2
