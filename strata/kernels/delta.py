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
from strata.kernels.places import Places, load_span, load_window
from strata.ops import Capacity, DeltaNet

_TILE = 512  # values for each program, of a row's heads or of a head's matrix


@dataclass(frozen=True, slots=True)
class DeltaState:
    """A layer's small weights, and its state for each sequence.

    matrices  f32 [sequences, heads, value, key]  as of the last token that was no draft
    log       f32 [sequences, ring, layer.inputs]  the drafts' inputs to the recurrence, by position
    """

    layer: DeltaNet
    taps: Taps
    decay_rates: Tensor
    time_biases: Tensor
    gains: Tensor
    matrices: Tensor
    log: Tensor

    @classmethod
    def allocate(cls, layer: DeltaNet, capacity: Capacity, device: torch.device) -> "DeltaState":
        small = (layer.decay_rates, layer.time_biases, layer.gains)
        rates, biases, gains = (torch.tensor(values, device=device) for values in small)
        matrices = gains.new_empty((capacity.sequences, layer.value_heads, layer.width, layer.width))
        log = gains.new_empty((capacity.sequences, layer.logged(capacity.drafts), layer.inputs))
        return cls(layer, Taps.allocate(layer.convolution, capacity, device), rates, biases, gains, matrices, log)


def delta(projected: Tensor, state: DeltaState, places: Places) -> Tensor:
    """f32 [rows, value_heads * width], from rows of [q | k | v | z | beta | alpha]."""
    layer, rows = state.layer, len(projected)
    block, channels = min(_TILE // layer.width, layer.width), layer.convolution.channels
    mixed, logged = projected.new_empty((rows, layer.inputs)), {"INPUTS": layer.inputs, "LOG": state.log.shape[1]}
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
        state.log,
        *small,
        **by_row,
        **logged,
        REACH=layer.convolution.reach,
        RING=state.taps.tails.shape[1],
        warps=warps,
    )
    keep_tails(projected, state.taps.tails, places)
    sweep = (layer.width // block, layer.value_heads, len(places.spans))
    launch(
        _recur,
        sweep,
        mixed,
        state.log,
        state.matrices,
        places,
        out,
        **shape,
        **logged,
        STAGES=layer.width.bit_length() - 1,
        warps=1,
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
    log: tl.tensor,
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
    INPUTS: tl.constexpr,
    LOG: tl.constexpr,
    REACH: tl.constexpr,
    RING: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * D
    row, head = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    channel = head * D + tl.arange(0, D)[None, :]
    x = silu(convolve(projected, taps, tails, places, row, channel, PITCH, CHANNELS, REACH, 1, RING))
    shrink, inverse = norm_factors(x, 1, epsilon, D)
    x = tl.where(head < 2 * KEY_HEADS, x * shrink * inverse * tl.where(head < KEY_HEADS, query_gain, key_gain), x)

    beta, exists = projected + row.to(tl.int64) * PITCH + CHANNELS + HEADS * D + head, head < HEADS
    time = softplus(tl.load(beta + HEADS, exists, 0.0) + tl.load(time_biases + head, exists, 0.0))
    decay, strength = exp(tl.load(decay_rates + head, exists, 0.0) * time), sigmoid(tl.load(beta, exists, 0.0))

    span = tl.load(places.owners + row)
    first, length, start, slot = load_span(places, span)
    drafted = row >= first + length - load_window(places, span)[0]
    for logged in tl.static_range(2):
        at = log + (slot * LOG + (start + row - first) % LOG) * INPUTS if logged else mixed + row.to(tl.int64) * INPUTS
        if drafted | (logged == 0):
            tl.store(at + channel, x, channel < CHANNELS)
            tl.store(at + CHANNELS + head, decay, exists)
            tl.store(at + CHANNELS + HEADS + head, strength, exists)


@triton.jit
def _pair_sum(x: tl.tensor, STAGES: tl.constexpr) -> tl.tensor:
    for _ in tl.static_range(STAGES):
        x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    return x


@triton.jit
def _advance(
    matrix: tl.tensor,
    inputs: tl.tensor,
    value: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tuple:
    """Some value rows of a head's matrix after one more token, and their outputs."""
    D: tl.constexpr = 1 << STAGES
    head, key = tl.program_id(1), tl.arange(0, D)[None, :]
    q, k = tl.load(inputs + head % KEY_HEADS * D + key), tl.load(inputs + (head % KEY_HEADS + KEY_HEADS) * D + key)
    v, gates = tl.load(inputs + (head + 2 * KEY_HEADS) * D + value), inputs + (2 * KEY_HEADS + HEADS) * D + head
    matrix *= tl.load(gates)
    matrix += (v - _pair_sum(matrix * k, STAGES)) * tl.load(gates + HEADS) * k
    return matrix, _pair_sum(matrix * q, STAGES)


@triton.jit
def _recur(
    mixed: tl.tensor,
    log: tl.tensor,
    matrices: tl.tensor,
    places: tl.tuple,
    out: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    INPUTS: tl.constexpr,
    LOG: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Commit the last step's kept drafts and this span's sure tokens, then run on through its drafts."""
    head, value = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    first, length, start, slot = load_span(places, tl.program_id(2))
    drafts, replay = load_window(places, tl.program_id(2))
    kept = matrices + ((slot * HEADS + head) * D + value) * D + tl.arange(0, D)[None, :]
    mixed, out = mixed + first.to(tl.int64) * INPUTS, out + (first.to(tl.int64) * HEADS + head) * D + value
    matrix = tl.load(kept, start > 0, 0.0)
    for position in range(start - replay, start):
        matrix = _advance(matrix, log + (slot * LOG + position % LOG) * INPUTS, value, KEY_HEADS, HEADS, STAGES)[0]
    for offset in range(length - drafts):
        matrix, output = _advance(matrix, mixed + offset * INPUTS, value, KEY_HEADS, HEADS, STAGES)
        tl.store(out + offset * (HEADS * D), output)
    tl.store(kept, matrix)
    for offset in range(length - drafts, length):
        matrix, output = _advance(matrix, mixed + offset * INPUTS, value, KEY_HEADS, HEADS, STAGES)
        tl.store(out + offset * (HEADS * D), output)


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
