import numpy as np
import pytest

from strata.cpu.ops import CpuOps
from strata.ops import Ops
from tests.cli.conftest import isolated, strata  # noqa: F401


@pytest.fixture
def change_rounding(monkeypatch):
    """From the call on, experts' outputs are added in f64 and rounded once, in steps whose rows `when` accepts."""

    def change(when=lambda rows: True):
        def sum_in_order(ops, x):
            if when(len(x)):
                return x.sum(axis=1, dtype=np.float64).astype(np.float32)
            return Ops._sum_in_order(ops, x)

        monkeypatch.setattr(CpuOps, "_sum_in_order", sum_in_order)

    return change
