"""The kernels that pack weights equal numpy. Other tests in the interpreter rely on this, and pack with numpy."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from strata.errors import ModelError
from strata.kernels.repack import Repacker
from strata.quant.tiles import tiled_bytes
from strata.quant.types import WeightType
from tests.conftest import COMPILED
from tests.property.support import assert_same, awkward_tensor, every_type, examples, pack, seeds, to_gpu
from tests.synthetic import random_tensor
from tests.tiles import repack_on_numpy

KERNELS = Repacker.__call__


def check(gpu, tensor):
    repacker, size = Repacker.make(tensor.type, tensor.shape[-1], gpu.device), tiled_bytes([tensor])
    got, want = torch.full((2, len(tensor.data), size + 16), 7, dtype=torch.uint8)
    got, damaged = got.to(gpu.device), torch.zeros(1, dtype=torch.int32, device=gpu.device)
    KERNELS(repacker, to_gpu(gpu, tensor.data), got[:, 16:], damaged)
    repack_on_numpy(repacker, torch.tensor(tensor.data), want[:, 16:], None)
    assert_same(got, want.numpy())
    assert damaged.item() == 0


@pytest.mark.parametrize(**every_type)
@examples(20 if COMPILED else 1)
@given(seed=seeds, matrices=st.integers(1, 3), rows=st.integers(1, 40), blocks=st.integers(1, 140))
@example(seed=1, matrices=2, rows=17, blocks=2)
def test_tiles_equal_numpy(gpu, kind, seed, matrices, rows, blocks):
    check(gpu, awkward_tensor(kind, (matrices, rows, blocks * (kind.block_values if kind.quantized else 29)), seed))


@pytest.mark.parametrize(
    "kind", [WeightType.Q4_K, WeightType.IQ1_M, WeightType.MXFP4, WeightType.TQ1_0, WeightType.BF16]
)
def test_a_damaged_tensor_is_named(gpu, kind, monkeypatch):
    monkeypatch.setattr(Repacker, "__call__", KERNELS)
    sound, damaged = (random_tensor(kind, (2, 3, 256), 0, name=name) for name in ("sound", "damaged"))
    damaged.data[1, 2] = 0xFF
    with pytest.raises(ModelError, match="Tensor damaged holds a NaN"):
        pack(gpu, [sound, damaged])
