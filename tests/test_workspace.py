"""The memory plan's bound on a step's temporaries, against what the GPU's operations allocate. No kernel runs."""

import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from strata.cpu.workers import Workers
from strata.formats.gguf import ModelFile
from strata.formats.progress import silent
from strata.gpu.batch import Inputs
from strata.gpu.ops import GpuOps
from strata.gpu.state import DeviceState
from strata.kernels import activations
from strata.memory.workspace import _row_bytes
from strata.models import read_network
from strata.ops import Span
from tests.synthetic import capacity
from tests.test_families import FIXTURES

ROWS = 512  # too many for attention to be split, which the plan counts apart


class Allocations(TorchDispatchMode):
    """The most bytes that tensors which were made in the block have held at once."""

    def __init__(self):
        super().__init__()
        self.held = self.peak = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not (operation.is_view or operation._schema.is_mutable):
            storage = result.untyped_storage()
            self.count(storage.nbytes())
            weakref.finalize(storage, self.count, -storage.nbytes())
        return result

    def count(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


def peak_for_a_row(gpu, network, patch):
    patch.setattr(type(activations._quantize), "run", lambda *args, **options: None)
    patch.setattr("strata.gpu.weights.WeightLoader.flush", lambda loader: None)
    limits = capacity(step_rows=ROWS)
    ops = GpuOps(DeviceState(network.inventory, limits, gpu, Workers(1), silent), gpu, Workers(1))
    inputs = Inputs(gpu, limits)
    batch = inputs.batch(inputs.send([Span([0] * ROWS, 0, np.arange(8, dtype=np.int32))]))
    with Allocations() as allocations:
        network.forward(ops, batch)
    return allocations.peak / ROWS


@pytest.mark.parametrize("family", ["gemma4", "gemma4-dense", "gpt-oss", "qwen3next"])
def test_a_long_step_stays_within_the_plans_bound(gpu, monkeypatch, family):
    network = read_network(ModelFile.open(FIXTURES / family / "model.gguf"))
    assert _row_bytes(network) / 3 < peak_for_a_row(gpu, network, monkeypatch) <= _row_bytes(network)
