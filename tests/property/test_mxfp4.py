"""What only MXFP4 has: scales beyond f16's range, and a second layout in Hugging Face checkpoints."""

import numpy as np
import pytest
import torch

from strata.cpu.activations import quantize_activations
from strata.cpu.decode import decode, dequantize
from strata.errors import ModelError
from strata.kernels.embed import embed
from strata.kernels.matmul.matvec import MatvecTiling, matvec
from strata.kernels.matmul.mma import MatmulTiling, matmul
from strata.quant.blocks import mxfp4_rows
from strata.quant.types import StoredTensor, WeightType
from tests.property.support import assert_same, pack, to_gpu
from tests.property.test_products import buffered_gemm, check_dense, product, reference_values
from tests.property.test_repack import check as check_tiles
from tests.synthetic import random_tensor

pytestmark = pytest.mark.filterwarnings("ignore:overflow")  # the largest weights are infinite in an f32, as in ggml


def with_exponents(exponents):
    rows, groups = exponents.shape
    tensor = random_tensor(WeightType.MXFP4, (rows, 32 * groups), 0)
    tensor.data[:, ::17] = exponents
    return tensor


def every_exponent():
    """Row e has e as its largest exponent, with one just below it, one half as large, and the least."""
    largest = np.arange(255)
    return with_exponents(np.stack([np.maximum(largest - 3, 0), largest, largest // 2, 0 * largest], axis=1))


def test_every_exponent_decodes_as_in_gguf(gpu):
    tensor = with_exponents(np.arange(255)[None, :])
    assert_same(dequantize(tensor), reference_values(tensor))
    weights, (panel,) = pack(gpu, [tensor])
    embed(weights, panel, to_gpu(gpu, np.zeros(1, np.int32)), out := torch.empty(tensor.shape, device=gpu.device))
    assert_same(out, reference_values(tensor))


@pytest.mark.parametrize(("rows", "size"), [(slice(0, 128), 2.0**40), (slice(128, 240), 2.0**-40)])
def test_products_are_right_at_every_exponent(rows, size):
    """To half a unit for each group. A row's unit follows its largest scale, down to 2**-100."""
    tensor = every_exponent().rows(rows)
    x = quantize_activations(np.random.default_rng(0).standard_normal((2, 128), np.float32) * np.float32(size))
    values = x.codes * x.scales.repeat(32, axis=1).astype(float) * x.units[:, :1]
    weights, units = reference_values(tensor).astype(float), decode(tensor).units.astype(float)
    assert_same(units, np.ldexp(1.0, np.maximum(np.arange(255)[rows] - 140, -100)))
    slack = 2 * np.outer(x.units[:, 0], units) + 1e-6 * np.abs(values) @ np.abs(weights).T
    assert (np.abs(product(x, tensor) - values @ weights.T) <= slack).all()


@pytest.mark.parametrize(
    ("kernel", "tiling"),
    [(matvec, MatvecTiling(1, 16, 4, 1)), (matmul, MatmulTiling(8, 32, 4, 1)), (buffered_gemm, None)],
)
def test_kernels_equal_numpy_at_every_exponent(gpu, kernel, tiling):
    check_dense(gpu, kernel, every_exponent(), 1, 0, tiling)


def test_tiles_equal_numpy_at_every_exponent(gpu):
    tensor = every_exponent()
    check_tiles(gpu, StoredTensor(tensor.name, tensor.type, (1, *tensor.shape), tensor.data[None]))


def test_the_exponent_of_nan_is_refused():
    with pytest.raises(ModelError, match="Tensor weight holds a NaN"):
        decode(with_exponents(np.array([[120, 255, 254]])))


def test_a_checkpoints_blocks_keep_their_values():
    unpack = pytest.importorskip("transformers.integrations.mxfp4").convert_moe_packed_tensors
    rng = np.random.default_rng(0)
    pairs, scales = rng.integers(0, 256, (2, 6, 3, 16), np.uint8), rng.integers(100, 150, (2, 6, 3), np.uint8)
    want = unpack(torch.tensor(pairs), torch.tensor(scales), dtype=torch.float32).mT.numpy()
    rows = mxfp4_rows(pairs[:, 1::2], scales[:, 1::2])  # gpt-oss interleaves the rows of its gate and up projections
    up = StoredTensor("up", WeightType.MXFP4, (2, 3, 96), rows)
    assert np.array_equal([dequantize(up[0]), dequantize(up[1])], want[:, 1::2])
