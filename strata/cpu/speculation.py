"""Proposing a draft and verifying one. docs/speculation.md says why neither rule can change the distribution."""

from collections.abc import Iterable
from itertools import takewhile

import numpy as np

from strata import numerics
from strata.cpu.arithmetic import Array, exp, f32, fixed, log
from strata.cpu.sampling import describe, gumbel, philox, sample, survivors, winner
from strata.ops import Choice, Proposal, SamplingParams, Span


def probabilities(logits: Array, params: SamplingParams) -> tuple[Array, Array]:
    """The tokens that can be sampled, in rising order, and their f32 probabilities."""
    tokens, scores = survivors(logits, params)
    order, weights = np.argsort(tokens), fixed(exp(scores))
    return tokens[order].astype(np.int32), weights[order].astype(f32) / weights.sum().astype(f32)


def uniform(seed: int, position: int, purpose: int) -> np.float32:
    """In [0, 1), with 24 bits."""
    return f32(philox((position, 0, purpose, 0), seed)[0] >> 8) * f32(2**-24)


def propose(logits: Array, params: SamplingParams, position: int) -> Proposal | None:
    """Sample a draft. Its confidence is its distribution's maximum, and so says nothing of the token that was sampled.

    A greedy distribution is one token, so its confidence is that token's unedited probability.
    """
    if not (choice := sample(logits, params, position)):
        return None
    tokens, q = probabilities(logits, params)
    confidence = exp(np.array([choice.logprob], f32))[0] if params.top_k == 1 else q.max()
    return Proposal(choice.token, float(confidence), tokens, q)


def verify(logits: Array, params: SamplingParams, position: int) -> Choice | None:
    """The token at a position that may have a draft, which is accepted if it is this token.

    Without a draft distribution, it is the model's own sample. With one, q, it is the draft with probability
    min(1, p / q), and otherwise a sample of max(0, p - q). If rounding leaves that empty, p is used.
    """
    if not ((choice := sample(logits, params, position)) and (distribution := params.distribution)):
        return choice
    p, q = np.zeros((2, len(logits)), f32)
    tokens, p[tokens] = probabilities(logits, params)
    q[distribution.tokens] = distribution.probabilities
    if uniform(params.seed, position, numerics.PURPOSE_ACCEPT) * q[params.draft] < p[params.draft]:
        return describe(logits, params, params.draft)
    if not len(tokens := np.flatnonzero(p - q > f32(numerics.LEAST_SHARE))):
        return choice
    noisy = log((p - q)[tokens]) + gumbel(params.seed, position, tokens, numerics.PURPOSE_RESIDUAL)
    return describe(logits, params, winner(tokens, noisy))


def verify_span(span: Span, logits: Array) -> list[Choice | None]:
    """From the logits of a span's last rows, up to the first choice that is not an accepted draft."""
    choices = []
    for position, params in span.samples:
        choices.append(choice := verify(logits[position - span.stop - 1], params, position))
        if not choice or choice.token != params.draft:
            break
    return choices


def token_ids(sampled: Iterable[Choice | Proposal | None]) -> list[int]:
    return [each.token if each else -1 for each in sampled]


def until_failure(chain: Iterable[Proposal | None]) -> list[Proposal]:
    return [draft for draft in takewhile(bool, chain) if draft]
