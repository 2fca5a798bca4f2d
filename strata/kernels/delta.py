"""Gated DeltaNet, in three steps: the convolution and gates, the recurrence, and the output's norm.

The recurrence goes token by token in every step. Its sums along the key axis add neighbours, then neighbouring sums,
and so on. Two values have only one sum, so neither the tile nor where a step ends can change a bit.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.arithmetic import exp, norm_factors, sigmoid, silu, softplus
from strata.kernels.convolution import Taps, convolve, keep_tails
from strata.kernels.launch import launch, warps_for
from strata.kernels.places import Places, load_span
from strata.ops import DeltaNet

_TILE = 512  # values for each program, of a row's heads or of a head's matrix


@dataclass(frozen=True, slots=True)
class DeltaState:
    """A layer's small weights, and its state for each sequence: matrices f32 [sequences, heads, value, key]."""

    layer: DeltaNet
    taps: Taps
    decay_rates: Tensor
    time_biases: Tensor
    gains: Tensor
    matrices: Tensor

    @classmethod
    def allocate(cls, layer: DeltaNet, sequences: int, device: torch.device) -> "DeltaState":
        small = (layer.decay_rates, layer.time_biases, layer.gains)
        rates, biases, gains = (torch.tensor(values, device=device) for values in small)
        matrices = gains.new_empty((sequences, layer.value_heads, layer.width, layer.width))
        return cls(layer, Taps.allocate(layer.convolution, sequences, device), rates, biases, gains, matrices)


def delta(projected: Tensor, state: DeltaState, places: Places) -> Tensor:
    """f32 [rows, value_heads * width], from rows of [q | k | v | z | beta | alpha]."""
    layer, rows = state.layer, len(projected)
    block, channels = min(_TILE // layer.width, layer.width), layer.convolution.channels
    mixed, gates = projected.new_empty((rows, channels)), projected.new_empty((rows, 2, layer.value_heads))
    out = projected.new_empty((rows, layer.value_heads * layer.width))
    shape = {"KEY_HEADS": layer.key_heads, "HEADS": layer.value_heads, "D": layer.width, "BLOCK": block}
    by_row = {**shape, "PITCH": projected.shape[1]}
    grid, warps = (rows, triton.cdiv(channels, block * layer.width)), warps_for(block * layer.width, 4)
    small = (state.taps.weights, state.decay_rates, state.time_biases, layer.unit_epsilon, *layer.unit_gains)
    launch(
        _prepare,
        grid,
        projected,
        state.taps.tails,
        places,
        mixed,
        gates,
        *small,
        **by_row,
        REACH=layer.convolution.reach,
        warps=warps,
    )
    keep_tails(projected, state.taps, places)
    sweep = (layer.width // block, layer.value_heads, len(places.spans))
    launch(
        _recur, sweep, mixed, gates, state.matrices, places, out, **shape, STAGES=layer.width.bit_length() - 1, warps=1
    )
    grid = (rows, triton.cdiv(layer.value_heads, block))
    launch(_gate, grid, projected, out, state.gains, layer.epsilon, **by_row, SIGMOID=layer.sigmoid_gate, warps=warps)
    return out


@triton.jit
def _prepare(
    projected: tl.tensor,
    tails: tl.tensor,
    places: tl.tuple,
    mixed: tl.tensor,
    gates: tl.tensor,
    taps: tl.tensor,
    decay_rates: tl.tensor,
    time_biases: tl.tensor,
    epsilon: tl.float32,
    query_gain: tl.float32,
    key_gain: tl.float32,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    PITCH: tl.constexpr,
    REACH: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * D
    row, head = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    channel = head * D + tl.arange(0, D)[None, :]
    x = silu(convolve(projected, taps, tails, places, row, channel, PITCH, CHANNELS, REACH, 1))
    shrink, inverse = norm_factors(x, 1, epsilon, D)
    x = tl.where(head < 2 * KEY_HEADS, x * shrink * inverse * tl.where(head < KEY_HEADS, query_gain, key_gain), x)
    tl.store(mixed + row.to(tl.int64) * CHANNELS + channel, x, channel < CHANNELS)

    beta, exists = projected + row.to(tl.int64) * PITCH + CHANNELS + HEADS * D + head, head < HEADS
    time = softplus(tl.load(beta + HEADS, exists, 0.0) + tl.load(time_biases + head, exists, 0.0))
    tl.store(gates + 2 * row * HEADS + head, exp(tl.load(decay_rates + head, exists, 0.0) * time), exists)
    tl.store(gates + (2 * row + 1) * HEADS + head, sigmoid(tl.load(beta, exists, 0.0)), exists)


@triton.jit
def _pair_sum(x: tl.tensor, STAGES: tl.constexpr) -> tl.tensor:
    for _ in tl.static_range(STAGES):
        x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    return x


@triton.jit
def _recur(
    mixed: tl.tensor,
    gates: tl.tensor,
    matrices: tl.tensor,
    places: tl.tuple,
    out: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    head, value, key = (
        tl.program_id(1),
        tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None],
        tl.arange(0, D)[None, :],
    )
    first, length, start, slot = load_span(places, tl.program_id(2))
    kept = matrices + ((slot * HEADS + head) * D + value) * D + key
    matrix = tl.load(kept, start > 0, 0.0)
    for offset in range(length):
        row = first.to(tl.int64) + offset
        heads = mixed + row * (2 * KEY_HEADS + HEADS) * D
        q, k = tl.load(heads + head % KEY_HEADS * D + key), tl.load(heads + (head % KEY_HEADS + KEY_HEADS) * D + key)
        v = tl.load(heads + (head + 2 * KEY_HEADS) * D + value)
        matrix *= tl.load(gates + 2 * row * HEADS + head)
        matrix += (v - _pair_sum(matrix * k, STAGES)) * tl.load(gates + (2 * row + 1) * HEADS + head) * k
        tl.store(out + (row * HEADS + head) * D + value, _pair_sum(matrix * q, STAGES))
    tl.store(kept, matrix)


@triton.jit
def _gate(
    projected: tl.tensor,
    out: tl.tensor,
    gains: tl.tensor,
    epsilon: tl.float32,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    PITCH: tl.constexpr,
    SIGMOID: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * D
    row, i = tl.program_id(0), tl.arange(0, D)[None, :]
    channel = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]) * D + i
    at, exists = out + row.to(tl.int64) * HEADS * D + channel, channel < HEADS * D
    x, z = tl.load(at, exists, 0.0), tl.load(projected + row.to(tl.int64) * PITCH + CHANNELS + channel, exists, 0.0)
    shrink, inverse = norm_factors(x, 1, epsilon, D)
    tl.debug_barrier()
    tl.store(at, x * shrink * inverse * tl.load(gains + i) * (sigmoid(z) if SIGMOID else silu(z)) + 0.0, exists)
