"""Gated DeltaNet: one token-by-token recurrence for prompts and answers alike."""

from collections.abc import Sequence

import numpy as np

from strata.cpu.arithmetic import Array, exp, f32, normalize, sigmoid, silu, softplus
from strata.cpu.convolution import convolve, new_tails
from strata.cpu.workers import Workers
from strata.ops import DeltaNet, Span

_BLOCK_STATE = 1 << 17  # values of state in one thread's task


class DeltaState:
    """For each sequence: a matrix [value, key] for each value head, and the convolution's last inputs."""

    def __init__(self, layer: DeltaNet, sequences: int) -> None:
        self.matrices = np.zeros((sequences, layer.value_heads, layer.width, layer.width), f32)
        self.tails = new_tails(layer.convolution, sequences)


def delta(projected: Array, layer: DeltaNet, state: DeltaState, spans: Sequence[Span], workers: Workers) -> Array:
    """f32 [rows, value_heads * width], from the spans' rows of [q | k | v | z | beta | alpha]."""
    rows, heads, channels = len(projected), layer.value_heads, layer.convolution.channels
    mixed, z, beta, alpha = np.split(projected, np.cumsum([channels, heads * layer.width, heads]), axis=1)
    mixed = silu(convolve(mixed, layer.convolution, state.tails, spans)).reshape(rows, -1, layer.width)
    q, k, v = np.split(mixed, [layer.key_heads, 2 * layer.key_heads], axis=1)
    q, k = (
        normalize(x, np.array(gain, f32), layer.unit_epsilon)[:, layer.key_of_value]
        for x, gain in zip((q, k), layer.unit_gains, strict=True)
    )
    decay, strength = exp(layer.decay_rates * softplus(alpha + layer.time_biases)), sigmoid(beta)
    out = np.empty(v.shape, f32)

    def work(task: tuple[Span, int, slice]) -> None:
        span, first, own = task
        matrix = state.matrices[span.slot, own]
        if not span.start:
            matrix[...] = 0
        for row in range(first, first + len(span.tokens)):
            key = k[row, own, None]
            matrix *= decay[row, own, None, None]
            matrix += ((v[row, own] - _pair_sum(matrix * key)) * strength[row, own, None])[..., None] * key
            out[row, own] = _pair_sum(matrix * q[row, own, None])

    stride, firsts = max(_BLOCK_STATE // layer.width**2, 1), np.cumsum([0] + [len(span.tokens) for span in spans])
    blocks = [slice(head, head + stride) for head in range(0, heads, stride)]
    workers.map(work, [(span, int(first), own) for span, first in zip(spans, firsts, strict=False) for own in blocks])
    gate = sigmoid(z) if layer.sigmoid_gate else silu(z)
    return np.asarray(normalize(out, layer.gains, layer.epsilon).reshape(rows, -1) * gate + f32(0))


def _pair_sum(x: Array) -> Array:
    """Add neighbours along the last axis, then neighbouring sums, until one is left."""
    while x.shape[-1] > 1:
        x = x[..., ::2] + x[..., 1::2]
    return x[..., 0]
