"""Every weight type: the numpy decoder against `gguf`, and the four kernels that read weights against numpy."""

import math
from functools import partial

import gguf
import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from strata.cpu.activations import quantize_activations, take_rows
from strata.cpu.decode import decode, dequantize
from strata.cpu.matmul import multiply
from strata.cpu.weights import DecodedSlabs, slabs
from strata.cpu.workers import Workers
from strata.kernels.embed import embed
from strata.kernels.launch import AMD
from strata.kernels.matmul.gemm import GemmTiling, gemm
from strata.kernels.matmul.matvec import MatvecTiling, matvec
from strata.kernels.matmul.mma import MatmulTiling, matmul
from strata.kernels.matmul.panels import Panel
from strata.kernels.moe.routing import in_blocks, route
from strata.numerics import power_of_two
from strata.ops import Matrix
from strata.quant.tiles import tile_layout, tiled_bytes
from strata.quant.types import WeightType
from tests.property.support import (
    activations,
    assert_same,
    awkward_tensor,
    every_layout,
    every_type,
    examples,
    pack,
    seeds,
    to_gpu,
)
from tests.synthetic import random_tensor

matvec_tilings = st.builds(
    MatvecTiling, *map(st.sampled_from, ([2, 1, 4], [32, 16, 4], [16, 4, 64], [2, 1, 4], [False, True]))
)
matmul_tilings = st.builds(
    MatmulTiling, *map(st.sampled_from, ([16, 8, 32, 24], [32, 16], [2, 1], [2, 1, 4], [2, 1], [True, False]))
)


def product(x, tensor):
    blocks = [(range(len(x.units)), slabs(Matrix((tensor,))))]
    return multiply(x, blocks, tensor.shape[0], DecodedSlabs(0, evict=False), Workers(1))


def inputs_of(kind, blocks):
    return blocks * kind.block_values if kind.quantized else 29 * blocks


def reference_values(tensor):
    if tensor.type is WeightType.Q2_0:  # unknown to gguf 0.19
        blocks = tensor.data.reshape(-1, 18)
        codes = blocks[:, 2:, None] // 4 ** np.arange(4) % 4
        return (blocks[:, :2].view(np.float16).astype(np.float32) * (codes.reshape(-1, 64) - 1)).reshape(tensor.shape)
    return gguf.dequantize(tensor.data, gguf.GGMLQuantizationType[tensor.type.name])


@pytest.mark.parametrize(**every_type)
@examples(10)
@given(seed=seeds, blocks=st.integers(1, 5))
def test_decoder_equals_gguf(kind, seed, blocks):
    """Quantized values exactly; floats to half a step of their row's int16."""
    tensor = awkward_tensor(kind, (9, inputs_of(kind, blocks)), seed)
    want = reference_values(tensor)
    slack = 0 if kind.quantized else np.maximum(np.abs(want).max(axis=1, keepdims=True) / 32512, 2.0**-101)
    assert (np.abs(dequantize(tensor) - want) <= slack).all()


# The rows of Gemma 4's experts and of gpt-oss hold no whole number of 256, so their files use these types.
uneven_rows = pytest.mark.parametrize(
    ("kind", "inputs"),
    [(name, inputs) for name in ("Q4_0", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "MXFP4", "BF16") for inputs in (704, 2880)],
)


@uneven_rows
def test_uneven_rows_on_numpy(kind, inputs):
    tensor, x = random_tensor(WeightType[kind], (20, inputs), 0), activations(0, (1, inputs))
    want = x @ reference_values(tensor).T
    assert np.linalg.norm(product(quantize_activations(x), tensor) - want) < 0.02 * np.linalg.norm(want)


@pytest.mark.gpu
@uneven_rows
def test_uneven_rows_on_kernels(gpu, kind, inputs):
    tensor = random_tensor(WeightType[kind], (20, inputs), 0)
    weights, (panel,) = pack(gpu, [tensor])
    for kernel, rows in ((matvec, 1), (matmul, 9)):
        x, out = quantize_activations(activations(0, (rows, inputs))), torch.empty(rows, 20, device=gpu.device)
        kernel(to_gpu(gpu, x), weights, panel, out)
        assert_same(out, product(x, tensor))


def test_every_ternary_byte_decodes_as_in_gguf():
    """Also the 13 bytes that no quantizer writes."""
    tensor = random_tensor(WeightType.TQ1_0, (256, 256), 0)
    tensor.data[:, :52] = np.arange(256)[:, None]
    assert np.array_equal(dequantize(tensor), reference_values(tensor))


@pytest.mark.parametrize(**every_layout)
@pytest.mark.parametrize("inputs", [256, 17408, 65536])
def test_product_is_right_and_cannot_overflow(kind, inputs):
    """Against float64 on the same quantized activations, with saturated rows and past 512 groups."""
    tensor, x = awkward_tensor(kind, (48, inputs), 0), quantize_activations(activations(0, (8, inputs), huge=1e9))
    if kind.quantized:
        values = (
            (x.codes + x.rests / 32 * (kind is WeightType.Q8_0))
            * x.scales.repeat(32, axis=1).astype(float)
            * x.units[:, :1]
        )
    else:
        values = (256.0 * x.wide[:, 0] + x.wide[:, 1]) * x.units[:, 1:]
    weights, groups = dequantize(tensor).astype(float), decode(tensor)
    rounding = inputs / 32 * np.outer(x.units[:, 0].astype(float), groups.units) * kind.quantized
    error = np.abs(product(x, tensor) - values @ weights.T)
    assert (error <= rounding + 1e-5 * np.abs(values) @ np.abs(weights).T + 1e-37).all()


@pytest.mark.parametrize(**every_type)
def test_product_keeps_its_precision(kind):
    tensor, x = random_tensor(kind, (64, 2560), 1), np.random.default_rng(1).standard_normal((4, 2560), np.float32)
    want = x.astype(float) @ reference_values(tensor).T
    error = np.linalg.norm(product(quantize_activations(x), tensor) - want) / np.linalg.norm(want)
    assert error < (3e-4 if kind is WeightType.Q8_0 else 0.007 if kind.quantized else 1e-4)


@pytest.mark.parametrize(**every_type)
def test_tiles_stay_packed(kind):
    """TQ1_0's base-3 digits take two bits each in a tile, as in TQ2_0."""
    tensor = random_tensor(kind, (640, 512), 0)
    stored = 640 * WeightType.TQ2_0.row_bytes(512) if kind is WeightType.TQ1_0 else tensor.data.size
    assert tiled_bytes([tensor]) <= 1.05 * stored


@pytest.mark.parametrize(**every_type)
@examples(2)
@given(seed=seeds, blocks=st.integers(1, 5))
@example(seed=3, blocks=5)
def test_embed(gpu, kind, seed, blocks):
    tensor, tokens = awkward_tensor(kind, (21, inputs_of(kind, blocks)), seed), np.array([20, 1, 2, 15, 16], np.int32)
    weights, (panel,) = pack(gpu, [tensor])
    out = torch.full((5, tensor.shape[1]), torch.nan, device=gpu.device)
    embed(weights, panel, to_gpu(gpu, tokens), out)
    assert_same(out, dequantize(tensor.rows(tokens)))


def buffered_gemm(x, weights, *arguments, size=1 << 23, **options):
    gemm(x, weights, *arguments, **options, buffer=weights.new_empty(size))


def check_dense(gpu, kernel, tensor, rows, seed, tiling):
    x = quantize_activations(activations(seed, (rows, tensor.shape[1])))
    weights, (panel,) = pack(gpu, [tensor])
    out = torch.full((rows, tensor.shape[0]), torch.nan, device=gpu.device)
    kernel(to_gpu(gpu, x), weights, panel, out, tiling=tiling)
    with np.errstate(over="ignore"):
        assert_same(out, product(x, tensor))


@pytest.mark.parametrize(**every_layout)
@examples(3)
@given(seed=seeds, rows=st.integers(1, 7), outputs=st.integers(1, 50), blocks=st.integers(1, 5), tiling=matvec_tilings)
@example(seed=0, rows=8, outputs=37, blocks=3, tiling=MatvecTiling(8, 16, 32, 4))
@example(seed=1, rows=1, outputs=16, blocks=10, tiling=None)
@example(seed=2, rows=1, outputs=21, blocks=3, tiling=MatvecTiling(1, 16, 4, 1, lookahead=True))
def test_matvec(gpu, kind, seed, rows, outputs, blocks, tiling):
    if tiling and tiling.outputs > 16:
        outputs += -outputs % tiling.outputs
    check_dense(gpu, matvec, awkward_tensor(kind, (outputs, inputs_of(kind, blocks)), seed), rows, seed, tiling)


@pytest.mark.parametrize(**every_layout)
@examples(3)
@given(seed=seeds, rows=st.integers(1, 40), outputs=st.integers(1, 70), turns=st.integers(1, 2), tiling=matmul_tilings)
@example(seed=0, rows=35, outputs=131, turns=2, tiling=MatmulTiling(24, 32, 4, 4))
def test_matmul(gpu, kind, seed, rows, outputs, turns, tiling):
    inputs = math.lcm(32 * tiling.group_warps * tiling.unroll * turns, kind.block_values) - 3 * (not kind.quantized)
    check_dense(gpu, matmul, awkward_tensor(kind, (outputs, inputs), seed), rows, seed, tiling)


@pytest.mark.parametrize(**every_layout)
@examples(2)
@given(seed=seeds, rows=st.integers(1, 70), outputs=st.integers(1, 70), blocks=st.integers(1, 2))
@example(seed=0, rows=67, outputs=131, blocks=1)
def test_gemm(gpu, kind, seed, rows, outputs, blocks):
    check_dense(gpu, buffered_gemm, awkward_tensor(kind, (outputs, inputs_of(kind, blocks)), seed), rows, seed, None)


@pytest.mark.parametrize(
    "tiling", [GemmTiling(128, 64, 2, 8, 3 if AMD else 4), GemmTiling(64, 64, 1, 4, 4), GemmTiling(64, 32, 4, 4, 3)]
)
def test_gemm_decodes_a_large_matrix_in_pieces(gpu, tiling):
    check_dense(
        gpu, partial(buffered_gemm, size=2 * 256 * 200), awkward_tensor(WeightType.BF16, (300, 256), 0), 9, 0, tiling
    )


@pytest.mark.parametrize("kind", [WeightType.Q4_0, WeightType.BF16], ids=lambda kind: kind.name)
@given(groups=st.integers(1, 400), outputs=st.integers(1, 20000), rows=st.integers(1, 4096), cores=st.integers(1, 200))
def test_chosen_tilings_divide_the_groups_and_hold_between_buckets(kind, groups, outputs, rows, cores):
    panel = Panel(layout=tile_layout(kind, 32 * groups), outputs=outputs, offset=0, column=0, codebook=None)
    dense = MatmulTiling.dense(panel, rows, cores)
    warmed_up = next(count for count in (16, 24, 32, 48, power_of_two(rows)) if count >= rows)
    assert dense == MatmulTiling.dense(panel, warmed_up, cores)
    for tiling in (dense, MatmulTiling.routed(panel, rows, cores)):
        assert groups % (tiling.group_warps * tiling.unroll) == 0
        assert 4 <= tiling.output_warps * tiling.group_warps <= 16


@pytest.mark.parametrize(
    ("kernel", "rows", "tiling"),
    [(matvec, 1, None), (matvec, 3, None), (matmul, 6, MatmulTiling(8, 16, 1, 1)), (buffered_gemm, 6, None)],
)
def test_rows_past_512_groups(gpu, kernel, rows, tiling):
    check_dense(gpu, kernel, awkward_tensor(WeightType.Q4_1, (12, 32 * 515), 0), rows, 0, tiling)


@pytest.mark.parametrize(
    "tiling",
    [None, MatmulTiling(16, 16, 2, 4, 2), MatmulTiling(16, 16, 2, 1, 2, arranged=True)],
    ids=["apart", "grouped", "arranged"],
)
@examples(4)
@given(seed=seeds, kinds=st.tuples(*[st.sampled_from(WeightType)] * 2), rows=st.integers(1, 4), shared=st.booleans())
@example(seed=2, kinds=(WeightType.IQ3_S, WeightType.Q4_K), rows=3, shared=True)
@example(seed=3, kinds=(WeightType.BF16, WeightType.Q8_0), rows=1, shared=False)
def test_routed_products(gpu, tiling, seed, kinds, rows, shared):
    """Two panels of each expert, one expert left to the CPU, and one so popular that it has several blocks."""
    grouped = tiling is not None
    experts, top_k, rows = 16, 2, rows * (11 if grouped else 1)
    parts = [awkward_tensor(kind, (experts, outputs, 256), seed) for kind, outputs in zip(kinds, (16, 7), strict=True)]
    weights, panels = pack(gpu, parts)
    scores = np.random.default_rng(seed).standard_normal((rows, experts), np.float32) + 9 * (np.arange(experts) == 5)
    scores[:, 4:] += 9 * (np.arange(4, experts) < 8)
    routes = route(to_gpu(gpu, scores.astype(np.float32)), to_gpu(gpu, np.zeros(rows, np.int32)), top_k, listed=grouped)
    addresses = (weights.data_ptr() + weights.shape[1] * np.arange(experts)) * (np.arange(experts) != 6)
    x = quantize_activations(activations(seed, (rows * (1 if shared else top_k), 256), huge=1e9))

    out = torch.full((rows * top_k, 23), 7.0, device=gpu.device)
    for panel in panels:
        if grouped:
            matmul(to_gpu(gpu, x), to_gpu(gpu, addresses), panel, out, in_blocks(routes, 16), tiling)
        else:
            matvec(to_gpu(gpu, x), to_gpu(gpu, addresses), panel, out, routes)
    want = np.full(out.shape, 7, np.float32)
    for i, expert in enumerate(routes.choices.ravel().tolist()):
        if expert != 6:
            row = take_rows(x, np.array([i // top_k if shared else i]))
            want[i] = np.hstack([product(row, part[expert]) for part in parts])
    assert_same(out, want)
