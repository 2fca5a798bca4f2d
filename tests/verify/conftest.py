import numpy as np
import pytest

from strata.cpu import experts
from tests.cli.conftest import isolated, strata  # noqa: F401


@pytest.fixture
def change_rounding(monkeypatch):
    """From the call on, experts' outputs are mixed in f64 and rounded once, in steps whose rows `when` accepts."""

    def change(when=lambda rows: True):
        def combine(routed, gates, shared, scores):
            if not when(len(routed)):
                return experts.combine(routed, gates, shared, scores)
            mixed = (routed.astype(np.float64) * gates[:, :, None]).sum(axis=1, keepdims=True).astype(np.float32)
            return experts.combine(mixed, np.ones_like(gates[:, :1]), shared, scores)

        monkeypatch.setattr("strata.cpu.ops.combine", combine)

    return change
