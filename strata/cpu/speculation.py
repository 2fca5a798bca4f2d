"""Offering a draft and judging one. docs/speculation.md says why neither rule can change the distribution."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from strata import numerics
from strata.cpu.arithmetic import Array, exp, f32, fixed, log
from strata.cpu.sampling import describe, gumbel, philox, sample, survivors, winner
from strata.ops import Choice, Proposal, SamplingParams


def probabilities(logits: Array, draw: SamplingParams) -> tuple[Array, Array]:
    """The tokens that the chain keeps, in rising order, and their f32 probabilities."""
    tokens, scores = survivors(logits, draw)
    order, weights = np.argsort(tokens), fixed(exp(scores))
    return tokens[order].astype(np.int32), weights[order].astype(f32) / weights.sum().astype(f32)


def uniform(seed: int, position: int, purpose: int) -> np.float32:
    """In [0, 1), with 24 bits."""
    return f32(philox((position, 0, purpose, 0), seed)[0] >> 8) * f32(2**-24)


def propose(logits: Array, draw: SamplingParams, position: int) -> Proposal | None:
    """Draw a draft. Its confidence is its distribution's maximum, and so says nothing of the token that was drawn.

    A greedy draw's distribution is one token, so its confidence is that token's probability before the chain.
    """
    if not (choice := sample(logits, draw, position)):
        return None
    tokens, q = probabilities(logits, draw)
    confidence = exp(np.array([choice.logprob], f32))[0] if draw.top_k == 1 else q.max()
    return Proposal(choice.token, float(confidence), tokens, q)


def verify(logits: Array, draw: SamplingParams, position: int) -> Choice | None:
    """The token at a position that may have a draft, which is kept if it is this token.

    Without an offer, that is the target's own draw. With one, whose distribution is q, it is the draft with
    probability min(1, p / q), and otherwise a draw from max(0, p - q). If rounding leaves that empty, p stands in.
    """
    if not ((own := sample(logits, draw, position)) and (offer := draw.distribution)):
        return own
    p, q = np.zeros((2, len(logits)), f32)
    tokens, p[tokens] = probabilities(logits, draw)
    q[offer.tokens] = offer.probabilities
    if uniform(draw.seed, position, numerics.PURPOSE_ACCEPT) * q[draw.draft] < p[draw.draft]:
        return describe(logits, draw, draw.draft)
    if not len(tokens := np.flatnonzero(p - q > f32(numerics.LEAST_SHARE))):
        return own
    noisy = log((p - q)[tokens]) + gumbel(draw.seed, position, tokens, numerics.PURPOSE_RESIDUAL)
    return describe(logits, draw, winner(tokens, noisy))


def chains(rounds: Sequence[Sequence[Proposal | None]]) -> list[list[Proposal]]:
    """Each sequence's drafts up to the first that failed, from each position's."""
    return [[draft for draft in takewhile(bool, chain) if draft] for chain in zip(*rounds, strict=True)]
