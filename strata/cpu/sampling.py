"""The sampler: bias, penalties, mask, top-k, top-p, min-p, temperature, then Gumbel-max on Philox noise."""

import numpy as np

from strata import numerics
from strata.cpu.arithmetic import Array, best, exp, f32, fixed, log, log_ratio, unfixed
from strata.ops import Choice, SamplingParams


def philox(counter: tuple[Array | int, ...], seed: int) -> tuple[Array, ...]:
    """Philox4x32-10: four random 32-bit words (in uint64) for a counter of four words and a 64-bit key."""
    words: list[Array] = [word.astype(np.uint64) for word in np.broadcast_arrays(*counter)]
    a, b, c, d = words
    low, high, mask = seed & 0xFFFFFFFF, seed >> 32, 0xFFFFFFFF
    for _ in range(numerics.PHILOX_ROUNDS):
        left, right = a * numerics.PHILOX_MULTIPLIERS[0], c * numerics.PHILOX_MULTIPLIERS[1]
        a, b, c, d = right >> 32 ^ b ^ low, right & mask, left >> 32 ^ d ^ high, left & mask
        low, high = low + numerics.PHILOX_KEY_STEPS[0] & mask, high + numerics.PHILOX_KEY_STEPS[1] & mask
    return a, b, c, d


def gumbel(seed: int, position: int, tokens: Array, purpose: int = numerics.PURPOSE_TARGET) -> Array:
    """-log(-log(1 - v)) for uniform v. Small v, which make the tail, keep their precision down to 2**-62."""
    high, low, _, _ = philox((position, tokens, purpose, 0), seed)
    v = (high << 30 | low >> 2 | 1).astype(np.int64).astype(f32) * f32(2**-62)
    wait = np.where(v < 0.25, log_ratio(v / (f32(2) - v)), -log(np.maximum(f32(1) - v, f32(2**-25))))
    return -log(wait)


def log_softmax(logits: Array) -> Array:
    """Along the last axis."""
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - log(unfixed(fixed(exp(shifted)).sum(axis=-1, keepdims=True))) + f32(0))


def usable(logits: Array) -> bool:
    return bool((np.abs(logits) <= numerics.LOGIT_LIMIT).all())


def survivors(logits: Array, params: SamplingParams) -> tuple[Array, Array]:
    """The tokens that top-k, top-p and min-p leave, best first, and their log-weights after temperature."""
    scores = logits.copy()
    edited = scores[params.edited] + params.biases
    damped = np.where(edited > 0, edited / f32(params.repeat_penalty), edited * f32(params.repeat_penalty))
    penalty = params.counts.astype(f32) * f32(params.frequency_penalty) + f32(params.presence_penalty)
    scores[params.edited] = np.where(params.counts > 0, damped - penalty, edited)
    if params.mask is not None:
        scores[np.unpackbits(params.mask.view(np.uint8), count=len(scores), bitorder="little") == 0] = -np.inf

    tokens = best(scores, params.top_k)
    shifted = scores[tokens] - scores[tokens[0]]
    kept = shifted >= f32(params.log_min_p)
    if params.top_p < 1 << numerics.SHARE_BITS:
        running = np.cumsum(fixed(exp(shifted)))
        kept[np.searchsorted(running, int(running[-1]) * params.top_p >> numerics.SHARE_BITS) + 1 :] = False
    return tokens[kept], shifted[kept] * f32(params.inverse_temperature)


def sample(logits: Array, params: SamplingParams, position: int) -> Choice | None:
    """Choose the token at `position` from one row of logits."""
    if not usable(logits):
        return None
    tokens, scores = survivors(logits, params)
    return describe(logits, params, winner(tokens, scores + gumbel(params.seed, position, tokens, params.purpose)))


def winner(tokens: Array, noisy: Array) -> int:
    return int(tokens[noisy == noisy.max()].min())


def describe(logits: Array, params: SamplingParams, token: int) -> Choice:
    logprobs = log_softmax(logits)
    alternatives = tuple((int(other), float(logprobs[other])) for other in best(logits, params.alternatives))
    named = tuple((other, float(logprobs[other])) for other in params.named)
    return Choice(token, float(logprobs[token]), alternatives, named)
