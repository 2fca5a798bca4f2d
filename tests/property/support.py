"""Strategies and comparisons shared by the kernels' tests."""

import numpy as np
import torch
from hypothesis import settings
from hypothesis import strategies as st

from strata.cpu.workers import Workers
from strata.gpu.weights import WeightLoader
from strata.ops import Quantized
from strata.quant.tiles import tile_layout, tiled_bytes
from strata.quant.types import WeightType
from tests.synthetic import float_tensor, random_tensor, set_scales

seeds = st.integers(0, 2**32 - 1)
every_type = {"argnames": "kind", "argvalues": list(WeightType), "ids": lambda kind: kind.name}


def _one_type_for_each_layout():
    """Types with the same tiles run the same kernels, so the first stands for the rest, as F32 does for the floats."""
    kinds = {}
    for kind in WeightType:
        kinds.setdefault(tile_layout(kind, 256), kind)
    return list(kinds.values())


every_layout = every_type | {"argvalues": _one_type_for_each_layout()}


def examples(count):
    """Kernels are slow to interpret or to compile. `--hypothesis-profile thorough` runs ten times as many."""
    return settings(max_examples=count * settings().max_examples // 100)


def activations(seed, shape, huge=1e30):
    """f32 whose rows take turns at being ordinary, spiky, tiny, huge, zero, saturated, and full of rounding ties."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(shape)
    for i, row in enumerate(x, seed):
        match i % 8:
            case 1:
                row *= np.exp(4 * rng.standard_normal(row.shape))
            case 2:
                row *= 10.0 ** rng.choice([-12, -18, -30, -39, -44])
            case 3:
                row *= huge
            case 4:
                row *= rng.random(row.shape) < rng.choice([0, 0.05])
            case 5:
                row[...] = rng.choice([-1, 1])
            case 6:
                row[...] = rng.integers(-254, 255, row.shape) / 2
                row[..., ::16] = 127
    return x.astype(np.float32)


def awkward_tensor(kind, shape, seed):
    """Rows take turns at being ordinary, scaled from f16's subnormals to its largest, all zero bits, and saturated."""
    rng = np.random.default_rng(seed)
    if not kind.quantized:
        values = activations(seed, (np.prod(shape[:-1]), shape[-1]), huge=1e4)
        return float_tensor(kind, values.clip(-65504, 65504).reshape(shape))
    tensor = random_tensor(kind, shape, seed)
    for i, row in enumerate(tensor.data.reshape(-1, shape[-1] // kind.block_values, kind.block_bytes), seed):
        if i % 4 == 1:
            bits = rng.integers(0, rng.choice([0x400, 0x7C00]), (len(row), 2)) | rng.integers(0, 2, (len(row), 2)) << 15
            set_scales(kind, row, bits.astype(np.uint16).view(np.float16))
        elif i % 4 == 2:
            row[...] = rng.choice([0x00, 0x7F, 0x80, 0xFF])
            set_scales(kind, row, np.full((len(row), 2), rng.choice([0, 65504, -1, 1.9990234]), np.float16))
    return tensor


def to_gpu(gpu, value):
    if isinstance(value, Quantized):
        return Quantized(*(to_gpu(gpu, field) for field in value))
    return torch.tensor(value, device=gpu.device)


def pack(gpu, parts):
    """A matrix's, or a stack of experts', bytes on the card, and their panels."""
    loader = WeightLoader(gpu.device, Workers(1), lambda size: None)
    memory = torch.empty((*parts[0].shape[:-2], tiled_bytes(parts)), dtype=torch.uint8, device=gpu.device)
    loader.add(parts, memory)
    loader.flush()
    return memory, loader.panels(parts)


def assert_same(got, want):
    """Byte for byte, except that one NaN is as good as another."""
    if isinstance(want, tuple):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
        return
    got = got.cpu().numpy() if isinstance(got, torch.Tensor) else got
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    bits = f"i{want.itemsize}"
    differs = (np.ascontiguousarray(got).view(bits) != np.ascontiguousarray(want).view(bits)) & ~(
        (got != got) & (want != want)
    )
    where = np.argwhere(differs)[:4].tolist()
    assert not where, f"{differs.sum()} of {differs.size} differ, at {where}: {got[differs][:4]} != {want[differs][:4]}"
