"""Gated DeltaNet, in three steps: the convolution and gates, the recurrence, and the output's norm.

The recurrence goes token by token in every step. Its sums along the key axis add neighbours, then neighbouring sums,
and so on. Two values have only one sum, so neither the tile nor where a step ends can change a bit.
"""

from collections.abc import Mapping
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.arithmetic import as_float, exp, halvings, norm_factors, sigmoid, silu, softplus
from strata.kernels.batch import BatchMetadata, load_span, load_window
from strata.kernels.convolution import convolve, load_history, write_ring_row
from strata.kernels.launch import cdiv, launch, warps_for
from strata.kernels.pdl import start_next, wait_for_inputs
from strata.kernels.ptx import read, read4, warm_line
from strata.ops import DeltaNet

_TILE = 512  # values for each program, of a row's heads
_THREADS = 128  # in a program, which reads each query and key from L2 once
_SHORT_ROWS = 32  # up to here the recurrence does not look ahead, since more programs then fit on the GPU at once
_LONG_ROWS, _LONG_REGISTERS = 256, 168  # with fewer registers, the assembler loads a token too late to hide the wait
_WARM_AHEAD = tl.constexpr(16)  # how many tokens ahead the inputs are prefetched


def delta(projected: Tensor, layer: DeltaNet, tensors: Mapping[str, Tensor], meta: BatchMetadata) -> Tensor:
    """f32 [rows, value_heads * width], from rows of [q | k | v | z | beta | alpha].

    `tensors` is the layer's state and small weights.
    """
    rows, rings, draft_inputs = len(projected), tensors["conv_inputs"], tensors["draft_inputs"]
    inputs = projected.new_empty((rows + 1, layer.inputs))  # the recurrence may load one token beyond the last
    out = projected.new_empty((rows, layer.value_heads * layer.width))
    block = min(_TILE // layer.width, layer.width)
    shape = {"KEY_HEADS": layer.key_heads, "HEADS": layer.value_heads, "D": layer.width}
    layout = {"INPUTS": layer.inputs, "DRAFT_RING": draft_inputs.shape[1], "LANES": layer.lanes}
    by_row = {**shape, "BLOCK": block, "PITCH": projected.shape[1], "RING": rings.shape[1]}
    by_row["warps"] = warps_for(block * layer.width, 4)

    grid = (rows, cdiv(layer.convolution.channels, block * layer.width))
    weights = (tensors["convolution.weight"], tensors["decay_rates"], tensors["time_biases"])
    arguments = (projected, rings, meta, inputs, draft_inputs, *weights, layer.unit_epsilon, *layer.unit_weights)
    one_warp = {"warps": 1} if rows > _LONG_ROWS else {}
    launch(_prepare, grid, *arguments, **layout, REACH=layer.convolution.reach, **by_row | one_warp)

    values = min(_THREADS // layer.lanes, layer.width)
    sweep = (layer.width // values, layer.value_heads, len(meta.spans))
    tile: dict[str, Any] = {
        "LOOKAHEAD": rows > _SHORT_ROWS,
        "BLOCK": values,
        "warps": warps_for(values * layer.lanes, 1),
    }
    if rows > _LONG_ROWS:
        tile["registers"] = _LONG_REGISTERS
    arrays = inputs, draft_inputs, tensors["matrices"], meta, out
    launch(_recur, sweep, *arrays, **shape, **layout, **tile, KEY_RUN=layer.key_run)

    grid, norm = (rows, cdiv(layer.value_heads, block)), (tensors["norm_weight"], layer.epsilon)
    launch(_gate, grid, projected, rings, meta, out, *norm, SIGMOID=layer.sigmoid_gate, **by_row)
    return out


@triton.jit
def _lane_order(key: tl.tensor, D: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """Where a key's value lies. A thread then reads its D / LANES neighbouring keys in fours, beside other threads'."""
    return (key // 4 % (D // LANES // 4) * LANES + key // (D // LANES)) * 4 + key % 4


@triton.jit
def _prepare(
    projected: tl.tensor,
    rings: tl.tensor,
    meta: tl.tuple,
    inputs: tl.tensor,
    draft_inputs: tl.tensor,
    conv_weight: tl.tensor,
    decay_rates: tl.tensor,
    time_biases: tl.tensor,
    epsilon: tl.float32,
    query_weight: tl.float32,
    key_weight: tl.float32,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    PITCH: tl.constexpr,
    INPUTS: tl.constexpr,
    DRAFT_RING: tl.constexpr,
    LANES: tl.constexpr,
    REACH: tl.constexpr,
    RING: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    start_next(PDL)  # the recurrence loads its matrices and replays accepted drafts before it needs this
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * D
    row, head, i = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, D)[None, :]
    channel, exists = head * D + i, head < HEADS
    history = load_history(conv_weight, rings, meta, row, channel, CHANNELS, REACH, 1, RING)
    rate, bias = tl.load(decay_rates + head, exists, 0.0), tl.load(time_biases + head, exists, 0.0)
    first, length, start, slot = history[0]
    drafted = row >= first + length - load_window(meta, tl.load(meta.owners + row))[0]
    wait_for_inputs(PDL)

    gates = projected + row.to(tl.int64) * PITCH + CHANNELS + HEADS * D + head
    beta, alpha = tl.load(gates, exists, 0.0), tl.load(gates + HEADS, exists, 0.0)
    x = silu(convolve(projected, history, channel, PITCH, CHANNELS))
    shrink, inverse = norm_factors(x, 1, epsilon, D)
    x = tl.where(head < 2 * KEY_HEADS, x * shrink * inverse * tl.where(head < KEY_HEADS, query_weight, key_weight), x)
    decay, strength = exp(rate * softplus(alpha + bias)), sigmoid(beta)
    for to_ring in tl.static_range(2):  # every row goes to this step's inputs, and a draft to the ring as well
        if to_ring:
            at = draft_inputs + (slot * DRAFT_RING + (start + row - first) % DRAFT_RING) * INPUTS
        else:
            at = inputs + row.to(tl.int64) * INPUTS
        if drafted | (to_ring == 0):
            tl.store(at + head * D + _lane_order(i, D, LANES), x, channel < CHANNELS)
            tl.store(at + CHANNELS + head, decay, exists)
            tl.store(at + CHANNELS + HEADS + head, strength, exists)


@triton.jit
def _dot(matrix: tl.tuple, vector: tl.tuple, LANES: tl.constexpr) -> tl.tensor:
    """Each thread adds its own keys, and then the threads of a row add theirs. All of them get the sum."""
    sums: tl.tuple = ()
    for key in tl.static_range(len(matrix)):
        sums += (matrix[key] * vector[key],)
    for _ in tl.static_range(halvings(len(matrix))):
        pairs: tl.tuple = ()
        for pair in tl.static_range(len(sums) // 2):
            pairs += (sums[2 * pair] + sums[2 * pair + 1],)
        sums = pairs
    cube = tl.reshape(sums[0], [sums[0].numel // LANES] + [2] * halvings(LANES))
    total = cube
    for stage in tl.static_range(halvings(LANES)):
        total = tl.sum(total, halvings(LANES) - stage, keep_dims=True)
    return tl.reshape(tl.broadcast_to(total, cube.shape), sums[0].shape)


@triton.jit
def _token(
    inputs: tl.tensor,
    thread: tl.tensor,
    key_head: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tuple:
    """What each thread needs of a token: its part of the query and the key, its row's value, decay and strength."""
    head, words = tl.program_id(1), inputs.to(tl.pointer_type(tl.int32))
    queries = words + key_head * D + thread % LANES * 4
    q: tl.tuple = ()
    k: tl.tuple = ()
    for first in tl.static_range(0, D, 4 * LANES):
        fours = read4(queries + first), read4(queries + KEY_HEADS * D + first)
        for i in tl.static_range(4):
            q += (as_float(fours[0][i]),)
            k += (as_float(fours[1][i]),)
    v = as_float(read(words + (head + 2 * KEY_HEADS) * D + _lane_order(thread // LANES, D, LANES)))
    gates = inputs + (2 * KEY_HEADS + HEADS) * D + head
    return q, k, v, tl.load(gates), tl.load(gates + HEADS)


@triton.jit
def _advance(matrix: tl.tuple, token: tl.tuple, LANES: tl.constexpr) -> tl.tuple:
    """Some value rows of a head's matrix after one more token, and their outputs."""
    q, k, v, decay, strength = token
    decayed: tl.tuple = ()
    for key in tl.static_range(len(matrix)):
        decayed += (matrix[key] * decay,)
    change = (v - _dot(decayed, k, LANES)) * strength
    updated: tl.tuple = ()
    for key in tl.static_range(len(matrix)):
        updated += (decayed[key] + change * k[key],)
    return updated, _dot(updated, q, LANES)


@triton.jit
def _recur(
    inputs: tl.tensor,
    draft_inputs: tl.tensor,
    matrices: tl.tensor,
    meta: tl.tuple,
    out: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    KEY_RUN: tl.constexpr,
    BLOCK: tl.constexpr,
    INPUTS: tl.constexpr,
    DRAFT_RING: tl.constexpr,
    LANES: tl.constexpr,
    LOOKAHEAD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Advance by the last step's accepted drafts and this span's tokens. The matrix is stored before the drafts.

    Each element of a tensor is a thread, and LANES of them share a value row.
    """
    head, thread = tl.program_id(1), tl.program_id(0) * BLOCK * LANES + tl.arange(0, BLOCK * LANES)
    first, length, start, slot = load_span(meta, tl.program_id(2))
    if length == 0:  # padding
        wait_for_inputs(PDL)
        return
    drafts, replay = load_window(meta, tl.program_id(2))
    key_head = head // KEY_RUN % KEY_HEADS
    stored = matrices + (slot * HEADS + head) * D * D + thread
    matrix: tl.tuple = ()
    for key in tl.static_range(D // LANES):
        matrix += (tl.load(stored + key * D * LANES, start > 0, 0.0),)
    for position in range(start - replay, start):
        accepted = draft_inputs + (slot * DRAFT_RING + position % DRAFT_RING) * INPUTS
        matrix = _advance(matrix, _token(accepted, thread, key_head, KEY_HEADS, HEADS, D, LANES), LANES)[0]

    inputs += first.to(tl.int64) * INPUTS + wait_for_inputs(PDL)
    out += (first.to(tl.int64) * HEADS + head) * D + thread // LANES
    remaining = length - drafts
    if LOOKAHEAD:  # a token is loaded during the one before. In pairs, their registers alternate without being copied
        line = (head * tl.num_programs(0) + tl.program_id(0)) * 32 % INPUTS  # between them, the programs cover a row
        token = _token(inputs, thread, key_head, KEY_HEADS, HEADS, D, LANES)
        for _ in range(remaining // 2):
            for i in tl.static_range(2):
                warm_line(inputs + (_WARM_AHEAD + i) * INPUTS + line)
                following = _token(inputs + (i + 1) * INPUTS, thread, key_head, KEY_HEADS, HEADS, D, LANES)
                matrix, output = _advance(matrix, token, LANES)
                tl.store(out + i * HEADS * D, output, thread % LANES == 0)
                token = following
            inputs += 2 * INPUTS
            out += 2 * HEADS * D
        remaining %= 2
    for part in range(2):  # one loop body serves the tokens before the drafts, and then the drafts
        for _ in range(remaining):
            matrix, output = _advance(matrix, _token(inputs, thread, key_head, KEY_HEADS, HEADS, D, LANES), LANES)
            tl.store(out, output, thread % LANES == 0)
            inputs += INPUTS
            out += HEADS * D
        if part == 0:
            for key in tl.static_range(D // LANES):
                tl.store(stored + key * D * LANES, matrix[key])
        remaining = drafts


@triton.jit
def _gate(
    projected: tl.tensor,
    rings: tl.tensor,
    meta: tl.tuple,
    out: tl.tensor,
    norm_weight: tl.tensor,
    epsilon: tl.float32,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    PITCH: tl.constexpr,
    RING: tl.constexpr,
    SIGMOID: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """It also writes the convolution's ring, now that every row has read it."""
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * D
    COVERED: tl.constexpr = (HEADS + BLOCK - 1) // BLOCK * BLOCK * D
    row, i = tl.program_id(0), tl.arange(0, D)[None, :]
    channel = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]) * D + i
    at, exists = out + row.to(tl.int64) * HEADS * D + channel, channel < HEADS * D
    weight, span = tl.load(norm_weight + i + channel * 0), load_span(meta, tl.load(meta.owners + row))
    z = tl.load(projected + row.to(tl.int64) * PITCH + CHANNELS + channel, exists, 0.0, cache_modifier=".cg")
    gate = sigmoid(z) if SIGMOID else silu(z)
    wait_for_inputs(PDL)

    x = tl.load(at, exists, 0.0)
    for part in tl.static_range((CHANNELS + COVERED - 1) // COVERED):
        write_ring_row(projected, rings, span, row, channel + part * COVERED, PITCH, CHANNELS, RING)
    shrink, inverse = norm_factors(x, 1, epsilon, D)
    tl.debug_barrier()
    tl.store(at, x * shrink * inverse * weight * gate + 0.0, exists)
