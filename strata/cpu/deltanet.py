"""Gated DeltaNet: one token-by-token recurrence for prompts and answers alike."""

from collections.abc import Sequence

import numpy as np

from strata.cpu.arithmetic import Array, exp, f32, normalize, sigmoid, silu, softplus
from strata.cpu.convolution import by_span, convolve, keep, new_tails, recall
from strata.cpu.workers import Workers
from strata.ops import Capacity, DeltaNet, Span

_BLOCK_STATE = 1 << 17  # values of state in one thread's task


class DeltaState:
    """For each sequence: a matrix [value, key] for each value head, as of its last token that was no draft; the
    convolution's last inputs; and a ring of the drafts' inputs to the recurrence.
    """

    def __init__(self, layer: DeltaNet, capacity: Capacity) -> None:
        self.matrices = np.zeros((capacity.sequences, layer.value_heads, layer.width, layer.width), f32)
        self.tails = new_tails(layer.convolution.ring(capacity.drafts), layer.convolution.channels, capacity)
        self.log = np.zeros((capacity.sequences, layer.logged(capacity.drafts), layer.inputs), f32)


def delta(projected: Array, layer: DeltaNet, state: DeltaState, spans: Sequence[Span], workers: Workers) -> Array:
    """f32 [rows, value_heads * width], from the spans' rows of [q | k | v | z | beta | alpha]."""
    rows, heads, channels = len(projected), layer.value_heads, layer.convolution.channels
    mixed, z, beta, alpha = np.split(projected, np.cumsum([channels, heads * layer.width, heads]), axis=1)
    mixed = silu(convolve(mixed, layer.convolution, state.tails, spans)).reshape(rows, -1, layer.width)
    for part, weight in zip(np.split(mixed[:, : 2 * layer.key_heads], 2, axis=1), layer.unit_weights, strict=True):
        part[...] = normalize(part, np.array(weight, f32), layer.unit_epsilon)
    decay, padding = exp(layer.decay_rates * softplus(alpha + layer.time_biases)), layer.inputs - channels - 2 * heads
    inputs = np.hstack([mixed.reshape(rows, -1), decay, sigmoid(beta), np.zeros((rows, padding), f32)])
    out, stride = np.empty((rows, heads, layer.width), f32), max(_BLOCK_STATE // layer.width**2, 1)

    tasks = []
    for (span, own), (_, outputs) in zip(by_span(inputs, spans), by_span(out, spans), strict=True):
        tokens = np.concatenate([recall(state.log, span, span.replay), own]) if span.replay else own
        keep(state.log, span, own[len(own) - len(span.judged) :])
        tasks += [(span, tokens, outputs, slice(head, head + stride)) for head in range(0, heads, stride)]
    workers.map(lambda task: _recur(layer, state.matrices, *task), tasks)
    gate = sigmoid(z) if layer.sigmoid_gate else silu(z)
    return np.asarray(normalize(out, layer.norm_weight, layer.epsilon).reshape(rows, -1) * gate + f32(0))


def _recur(layer: DeltaNet, matrices: Array, span: Span, tokens: Array, out: Array, heads: slice) -> None:
    """Commit the replayed tokens and the span's sure ones to some heads' matrices, then run on through its drafts."""
    channels, matrix = layer.convolution.channels, matrices[span.slot, heads]
    q, k, v = np.split(
        tokens[:, :channels].reshape(len(tokens), -1, layer.width), [layer.key_heads, 2 * layer.key_heads], 1
    )
    q, k, v = q[:, layer.key_of_value[heads], None], k[:, layer.key_of_value[heads], None], v[:, heads]
    decay, strength = (own[:, heads, None] for own in np.split(tokens[:, channels:][:, : 2 * layer.value_heads], 2, 1))
    if not span.start:
        matrix[...] = 0
    for row in range(len(tokens)):
        if row == len(tokens) - len(span.judged):
            matrix = matrix.copy()
        matrix *= decay[row, ..., None]
        matrix += ((v[row] - _pair_sum(matrix * k[row])) * strength[row])[..., None] * k[row]
        if row >= span.replay:
            out[row - span.replay, heads] = _pair_sum(matrix * q[row])


def _pair_sum(x: Array) -> Array:
    """Add neighbours along the last axis, then neighbouring sums, until one is left."""
    while x.shape[-1] > 1:
        x = x[..., ::2] + x[..., 1::2]
    return x[..., 0]
