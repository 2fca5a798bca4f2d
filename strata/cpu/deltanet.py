"""Gated DeltaNet: one token-by-token recurrence for prefill and decoding alike."""

from collections.abc import Mapping, Sequence

import numpy as np

from strata.cpu.arithmetic import Array, exp, f32, normalize, sigmoid, silu, softplus
from strata.cpu.convolution import by_span, convolve, read_ring, write_ring
from strata.cpu.workers import Workers
from strata.ops import DeltaNet, Span

_BLOCK_STATE = 1 << 17  # values of state in one thread's task


def delta(
    projected: Array, layer: DeltaNet, state: Mapping[str, Array], spans: Sequence[Span], workers: Workers
) -> Array:
    """f32 [rows, value_heads * width], from the spans' rows of [q | k | v | z | beta | alpha]."""
    rows, heads, channels = len(projected), layer.value_heads, layer.convolution.channels
    qkv, z, beta, alpha = np.split(projected, np.cumsum([channels, heads * layer.width, heads]), axis=1)
    qkv = silu(convolve(qkv, layer.convolution, state["conv_inputs"], spans)).reshape(rows, -1, layer.width)
    for part, weight in zip(np.split(qkv[:, : 2 * layer.key_heads], 2, axis=1), layer.unit_weights, strict=True):
        part[...] = normalize(part, np.array(weight, f32), layer.unit_epsilon)
    decay = exp(layer.decay_rates * softplus(alpha + layer.time_biases))
    padding = np.zeros((rows, layer.inputs - channels - 2 * heads), f32)
    inputs = np.hstack([qkv.reshape(rows, -1), decay, sigmoid(beta), padding])
    out = np.empty((rows, heads, layer.width), f32)

    tasks, stride, fours = [], max(_BLOCK_STATE // layer.width**2, 1), layer.width // layer.lanes // 4
    for (span, tokens), (_, outputs) in zip(by_span(inputs, spans), by_span(out, spans), strict=True):
        if span.replay:
            accepted = read_ring(state["draft_inputs"], span, span.replay)
            tokens = np.concatenate([_regroup(accepted, channels, fours, layer.lanes), tokens])
        if drafts := span.drafts:
            write_ring(state["draft_inputs"], span, _regroup(tokens[-drafts:], channels, layer.lanes, fours))
        tasks += [(span, tokens, outputs, slice(head, head + stride)) for head in range(0, heads, stride)]
    workers.map(lambda task: _recur(layer, state["matrices"], *task), tasks)
    gate = sigmoid(z) if layer.sigmoid_gate else silu(z)
    return np.asarray(normalize(out, layer.norm_weight, layer.epsilon).reshape(rows, -1) * gate + f32(0))


def _regroup(inputs: Array, channels: int, outer: int, inner: int) -> Array:
    """To or from the order of `draft_inputs`: swap the first two axes of each head, seen as [outer, inner, 4]."""
    heads = inputs[:, :channels].reshape(-1, outer, inner, 4).swapaxes(1, 2)
    return np.hstack([heads.reshape(len(inputs), -1), inputs[:, channels:]])


def _recur(layer: DeltaNet, matrices: Array, span: Span, tokens: Array, out: Array, heads: slice) -> None:
    """Advance some heads by the replayed tokens and the span's. The matrices are stored before the span's drafts."""
    channels, width, lanes = layer.convolution.channels, layer.width, layer.lanes
    # With a lane's keys in bit-reversed order, neighbours lie in opposite halves, which numpy adds fastest.
    order = np.arange(width // lanes).reshape([2] * int(np.log2(width // lanes))).T.ravel()
    stored = matrices[span.slot, heads].swapaxes(0, 1)
    matrix = stored[order] if span.start else np.zeros(stored.shape, f32)  # [key, head, value, lane]
    q, k, v = np.split(tokens[:, :channels].reshape(len(tokens), -1, width), [layer.key_heads, 2 * layer.key_heads], 1)
    q, k = (x[:, layer.key_of_value[heads]].reshape(len(tokens), -1, 1, lanes, len(order)) for x in (q, k))
    q, k = (x.transpose(0, 4, 1, 2, 3).take(order, axis=1) for x in (q, k))
    gates = tokens[:, channels : channels + 2 * layer.value_heads].reshape(len(tokens), 2, -1, 1, 1)[:, :, heads]
    for row, (decay, strength) in enumerate(gates):
        key = k[row].repeat(width, axis=2)  # numpy is slow to broadcast an axis as short as the lanes
        matrix *= decay
        key *= ((v[row, heads, :, None] - _sum_keys(matrix * key)) * strength).repeat(lanes, axis=2)
        matrix += key
        if row >= span.replay:
            query = q[row].repeat(width, axis=2)
            out[row - span.replay, heads] = _sum_keys(np.multiply(matrix, query, out=query))[..., 0]
        if row == len(tokens) - span.drafts - 1:
            stored[order] = matrix


def _sum_keys(x: Array) -> Array:
    """[head, value, 1], spoiling x. Order: neighbouring keys, then neighbouring sums, in each lane and then across."""
    while half := len(x) // 2:
        x = np.add(x[:half], x[half:], out=x[:half])
    while x.shape[-1] > 1:
        x = x[..., ::2] + x[..., 1::2]
    return np.asarray(x[0])
