"""Matrix products on the GPU. Each round replays a CUDA graph of many launches."""

import dataclasses
from functools import partial

import pytest
import torch

from strata.ops import PACKED_ROWS
from strata.quant.types import WeightType
from tests.property.support import pack
from tests.synthetic import random_tensor

FLAGSHIP = {
    "BF16",
    "F32",
    "F16",
    "Q6_K",
    "IQ4_NL",
    "Q4_K",
    "IQ4_XS",
    "IQ2_S",
    "Q5_K",
    "IQ3_XXS",
    "IQ3_S",
    "Q2_0",
    "Q8_0",
}
LEAST_GB_PER_SECOND = dict.fromkeys(FLAGSHIP, 1800) | {"IQ3_S": 2000, "MXFP4": 2500}  # for one row, on an H100
INPUTS, LAUNCHES, COPIES = 2560, 24, 3
regression = pytest.mark.regression


def product(gpu, rows):
    """These, and `pack`, are all that the benchmarks know of the kernels: an operand's maker, and its product."""
    from strata.kernels.activations import quantize_activations
    from strata.kernels.matmul.gemm import gemm
    from strata.kernels.matmul.matvec import MATVEC_ROWS, matvec
    from strata.kernels.matmul.mma import matmul

    if rows > PACKED_ROWS:
        return quantize_activations, partial(gemm, buffer=torch.empty(64 << 20, dtype=torch.uint8, device=gpu.device))
    return quantize_activations, matvec if rows <= MATVEC_ROWS else matmul


def replay(benchmark, gpu, kind, rows, outputs):
    """Launches take turns at several copies of the matrix, so none finds its weights in L2. Returns one's bytes."""
    (quantize_activations, kernel), rounds = product(gpu, rows), 50 if rows < 256 else 8
    piece = random_tensor(kind, (2560, INPUTS), 0)
    tiles, (panel,) = pack(gpu, [piece])
    copies = [tiles.repeat(outputs // 2560) for _ in range(COPIES)]
    panel = dataclasses.replace(panel, outputs=outputs)
    x = quantize_activations(torch.randn(rows, INPUTS, device=gpu.device))
    out = torch.full((rows, outputs), torch.nan, device=gpu.device)
    kernel(x, copies[0], panel, out)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for i in range(LAUNCHES):
            kernel(x, copies[i % COPIES], panel, out)
    benchmark.pedantic(lambda: (graph.replay(), torch.cuda.synchronize()), rounds=rounds, warmup_rounds=rounds // 2)
    assert torch.equal(out, out[:, :2560].repeat(1, outputs // 2560))
    return min(piece.data.size, len(tiles)) * (outputs // 2560)  # F32 is read as int16; padding does not count


@regression
@pytest.mark.parametrize("kind", WeightType, ids=lambda kind: kind.name)
def test_one_row(benchmark, report, gpu, kind):
    """The shape of the flagship's output head: 139 MB or more."""
    size = replay(benchmark, gpu, kind, 1, 248320)
    figures = report(gb_per_second=lambda seconds: LAUNCHES * size / seconds / 1e9)
    if figures and kind.name in LEAST_GB_PER_SECOND and ("H100" in gpu.name or "H200" in gpu.name):
        assert figures["gb_per_second"] >= LEAST_GB_PER_SECOND[kind.name]


@regression
@pytest.mark.parametrize("rows", [4, 8])
def test_few_rows(benchmark, report, gpu, rows):
    size = replay(benchmark, gpu, WeightType.IQ3_S, rows, 248320)
    report(gb_per_second=lambda seconds: LAUNCHES * size / seconds / 1e9)


@regression
@pytest.mark.parametrize("kind", ["IQ3_S", "IQ2_S", "Q4_K", "Q6_K", "Q8_0", "BF16"])
def test_many_rows(benchmark, report, gpu, kind):
    replay(benchmark, gpu, WeightType[kind], 4096, 12800)
    report(tera_ops_per_second=lambda seconds: LAUNCHES * 2 * 4096 * 12800 * INPUTS / seconds / 1e12)
