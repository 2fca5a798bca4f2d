"""Each fusion gives the same bytes three ways: as its kernels, composed from the GPU's primitives, and on numpy."""

from functools import partial
from typing import get_args

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from strata.gpu.ops import GpuOps
from strata.ops import Activation, Experts, Inventory, Matrix, Ops, Sandwich, Span, Vector
from strata.quant.types import WeightType
from tests.property.support import activations, assert_same, awkward_tensor, examples, seeds, to_gpu
from tests.property.test_attention import both
from tests.synthetic import random_tensor

widths = st.integers(1, 700)


def matrix(*shape):
    return Matrix((random_tensor(WeightType.Q8_0, shape, 0),))


def vector(seed, *shape):
    return Vector(np.random.default_rng(seed).standard_normal(shape, np.float32))


def check(gpu, name, call, *arrays, inventory=None):
    """`call(fusion, ops, batch, *arrays)` applies the fusion."""
    gpu_ops, cpu_ops, inputs = both(gpu, inventory or Inventory())
    gpu_ops._forms = {}  # make every form of the quantized results, as numpy does
    spans = [Span([0] * len(arrays[0]), 0, np.zeros(1, np.int32))]
    batch = inputs.batch(inputs.send(spans))
    with np.errstate(all="ignore"):
        want = call(getattr(cpu_ops, name), cpu_ops, spans, *arrays)
        for definition in (GpuOps, Ops):
            fusion = partial(getattr(definition, name), gpu_ops)
            assert_same(call(fusion, gpu_ops, batch, *(to_gpu(gpu, array) for array in arrays)), want)


def test_every_override_is_tested():
    overridden = {name for name in vars(Ops) if name in vars(GpuOps) and not name.startswith("_")}
    assert overridden and {f"test_{name}" for name in overridden} <= set(globals())


@examples(6)
@given(seed=seeds, width=widths, activation=st.sampled_from(get_args(Activation)))
@example(seed=0, width=640, activation="silu")
@example(seed=0, width=704, activation="gelu")
@example(seed=0, width=2880, activation="clamped")
def test_glu(gpu, seed, width, activation):
    check(gpu, "glu", lambda fusion, _, __, x: fusion(x, activation), activations(seed, (9, 2 * width), huge=1e15))


@pytest.mark.parametrize(("branches", "readers", "width"), [(1, 1, 70), (1, 3, 2816), (2, 1, 2816)])
def test_sandwich_norm(gpu, branches, readers, width):
    weights = [vector(seed, width) for seed in range(3 + readers)]

    def call(fusion, _, __, x, *outputs):
        update = Sandwich(outputs, weights[0], 0.75, tuple(weights[1:3]) if branches == 2 else ())
        return fusion(x, update, weights[3:], 2.0**-20)

    arrays = (activations(seed, (8, width)) for seed in range(1 + branches))
    check(gpu, "sandwich_norm", call, *arrays, inventory=Inventory(vectors=weights))


@pytest.mark.parametrize("rows", [1, 8, 9])
def test_a_product_with_a_bias_and_a_soft_cap(gpu, rows):
    """Its two panels have different types. A row that is not finite must stay so, for the sampler to see."""
    parts = (random_tensor(WeightType.Q8_0, (20, 64), 0), random_tensor(WeightType.Q4_0, (7, 64), 0))
    head = Matrix(parts, vector(0, 27), soft_cap=3.0)
    gpu_ops, cpu_ops, _ = both(gpu, Inventory(vectors=[head.bias], matrices=[head]))
    x = activations(0, (rows, 64), huge=30)
    x[7:8, 0] = np.inf
    with np.errstate(all="ignore"):
        want = cpu_ops.matmul(cpu_ops.quantize(x), head)
        got = gpu_ops.matmul(gpu_ops.quantize(to_gpu(gpu, x)), head).cpu().numpy()
    assert_same(np.delete(got, np.s_[7:8], 0), np.delete(want, np.s_[7:8], 0))
    assert np.abs(want[:7]).max() <= 3 and not np.isfinite([got[7:8], want[7:8]]).any()


@examples(6)
@given(seed=seeds, width=widths, first=st.booleans(), epsilon=st.sampled_from([1e-6, 1e-5, 1.0]))
@example(seed=0, width=1024, first=False, epsilon=1e-6)
def test_add_norm(gpu, seed, width, first, epsilon):
    weight, scale, epsilon = Vector(activations(1, (1, width))[0]), float(np.float32(0.22)), float(np.float32(epsilon))
    x, y = activations(seed, (9, width), huge=1e37), activations(seed + 8, (9, width))

    def call(fusion, _, __, x, y):
        return fusion(None if first else x, y, scale, weight, epsilon)

    check(gpu, "add_norm", call, x, y, inventory=Inventory(vectors=[weight]))


@examples(3)
@given(seed=seeds, heads=st.integers(1, 5), width=st.integers(1, 70))
def test_gate_heads(gpu, seed, heads, width):
    def call(fusion, _, __, x, qkv):
        return fusion(x, qkv.reshape(9, -1, 2, width)[:, :heads, 1])

    x, qkv = activations(seed, (9, heads * width)), activations(seed, (9, (2 * heads + 2) * width), huge=30)
    check(gpu, "gate_heads", call, x, qkv)


@pytest.mark.parametrize(("with_shared", "top_k", "width"), [(False, 1, 32), (True, 3, 288)])
def test_moe(gpu, with_shared, top_k, width):
    experts = Experts(matrix(4, 64, width), matrix(4, width, 32), top_k, matrix(4 + with_shared, width))

    def call(fusion, ops, batch, x, shared):
        return fusion(ops.quantize(x), experts, (lambda: shared) if with_shared else None, batch)

    x, shared = activations(0, (2, width), huge=30), activations(1, (2, width))
    check(gpu, "moe", call, x, shared, inventory=Inventory(matrices=[experts.router], experts=[experts]))


@pytest.mark.parametrize(
    ("kind", "rows", "width"),
    [
        ("Q8_0", 1, 32),
        *(pytest.param(kind, rows, 2880, marks=pytest.mark.gpu) for kind in ("MXFP4", "Q8_0") for rows in (1, 40)),
    ],
)
def test_moe_with_biases(gpu, kind, rows, width):
    def biased(kind, *shape):
        return Matrix((random_tensor(WeightType[kind], shape, 0, 0.5),), vector(0, *shape[:-1]))

    matrices = biased(kind, 4, 2 * width, width), biased(kind, 4, width, width), biased("F32", 4, width)
    experts = Experts(*matrices[:2], 2, matrices[2], "clamped")
    inventory = Inventory([matrix.bias for matrix in matrices], matrices=[experts.router], experts=[experts])

    def call(fusion, ops, batch, x):
        return fusion(ops.quantize(x), experts, None, batch)

    check(gpu, "moe", call, activations(0, (rows, width), huge=30), inventory=inventory)


@pytest.mark.parametrize(
    ("kind", "rows", "hidden"),
    [("Q8_0", 1, 32), *(pytest.param("Q5_0", rows, 704, marks=pytest.mark.gpu) for rows in (1, 40))],
)
def test_moe_beside(gpu, kind, rows, hidden):
    down = Matrix((random_tensor(WeightType[kind], (4, 32, hidden), 0),))
    experts = Experts(matrix(4, 2 * hidden, 32), down, 2, matrix(4, 32), "gelu", vector(0, 4))

    def call(fusion, ops, batch, x, router_input):
        return fusion(ops.quantize(x), ops.quantize(router_input), experts, lambda: x, batch)

    arrays = (activations(seed, (rows, 32), huge=30) for seed in (0, 8))
    inventory = Inventory([experts.scales], matrices=[experts.router], experts=[experts])
    check(gpu, "moe_beside", call, *arrays, inventory=inventory)


def test_inject_norm(gpu):
    weight = Vector(activations(0, (1, 192))[0])

    def call(fusion, _, __, x, y, low):
        return fusion(x, (y, low[:, -3:]), weight, 2.0**-20, 3)

    arrays = (activations(1, (8, width), huge=30) for width in (192, 64, 7))
    check(gpu, "inject_norm", call, *arrays, inventory=Inventory(vectors=[weight]))


def connection(kind, width, rank, streams):
    shapes = (rank + streams, streams * width), (streams * width, rank)
    return [Matrix((awkward_tensor(kind, shape, 0),)) for shape in shapes]


@pytest.mark.parametrize(("kind", "rows"), [(WeightType.Q8_0, 1), (WeightType.BF16, 5)])
def test_merge_streams(gpu, kind, rows):
    down, up = connection(kind, 32, 32, 3)

    def call(fusion, ops, _, x):
        return fusion(x, ops.quantize(x), down, up, 3)

    check(gpu, "merge_streams", call, activations(0, (rows, 96), huge=30), inventory=Inventory(matrices=[down, up]))


@pytest.mark.parametrize(
    ("kind", "rows", "width", "rank", "streams", "updated"),
    [
        ("BF16", 1, 32, 20, 2, False),
        ("BF16", 9, 32, 96, 4, True),
        *(pytest.param("BF16", rows, 2560, 320, 4, True, marks=pytest.mark.gpu) for rows in (1, 2, 3, 24, 128, 129)),
        pytest.param("F32", 7, 608, 96, 8, False, marks=pytest.mark.gpu),
    ],
)
def test_read_streams(gpu, kind, rows, width, rank, streams, updated):
    """Short steps with float weights have kernels of their own."""
    down, up = connection(WeightType[kind], width, rank, streams)
    weight = vector(0, streams * width)

    def call(fusion, _, __, x, y, low):
        return fusion(x, (y, low[:, -streams:]) if updated else None, weight, 2.0**-20, down, up, streams)

    arrays = (activations(1, (rows, size), huge=30) for size in (streams * width, width, 11))
    check(gpu, "read_streams", call, *arrays, inventory=Inventory([weight], matrices=[down, up]))


def test_multiply_pairs(gpu):
    pairs = matrix(32, 64)

    def call(fusion, _, __, first, streams):
        return fusion(first, streams, pairs)

    arrays = (activations(0, (2, width)) for width in (32, 96))
    check(gpu, "multiply_pairs", call, *arrays, inventory=Inventory(matrices=[pairs]))
