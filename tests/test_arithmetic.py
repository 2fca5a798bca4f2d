"""The elementary functions against float64, and the guard against a process that is not IEEE."""

import numpy as np
import pytest
import torch

from strata import NumericsError
from strata.cpu import arithmetic
from strata.cpu.sampling import log_softmax


def sweep(low, high):
    return np.linspace(low, high, 200_001).astype(np.float32)


def test_exp2():
    x = sweep(-125, 127)
    np.testing.assert_allclose(arithmetic.exp2(x), np.exp2(x.astype(float)), rtol=2.5e-7)
    with np.errstate(invalid="ignore"):
        edges = arithmetic.exp2(np.array([-np.inf, -127, 0, 3, 128, np.inf, np.nan], np.float32))
    np.testing.assert_array_equal(edges, [0, 0, 1, 8, np.inf, np.inf, np.nan])


def test_log():
    x = np.concatenate([np.exp(sweep(-80, 80)), sweep(0.5, 2)])
    np.testing.assert_allclose(arithmetic.log(x), np.log(x.astype(float)), rtol=3e-7)


def test_silu():
    x = sweep(-30, 30)
    np.testing.assert_allclose(arithmetic.silu(x), x / (1 + np.exp(-x.astype(float))), rtol=2.5e-6)


def test_rotations_are_as_exact_at_the_end_of_a_long_context_as_at_its_start():
    positions, rates = np.array([0, 1, 77, 262143, 2**24 - 1]), np.random.default_rng(0).integers(0, 2**62, 500)
    turns = np.array([[int(position) * int(rate) % 2**64 / 2**64 for rate in rates] for position in positions])
    cos, sin = arithmetic.cos_sin(positions, rates)
    np.testing.assert_allclose(cos + 1j * sin, np.exp(2j * np.pi * turns), atol=2e-7)


@pytest.mark.parametrize("size", [1e-30, 1e-3, 1, 1e30])
def test_norm(size):
    x = np.random.default_rng(0).standard_normal((4, 2560), np.float32) * np.float32(size)
    x[0, 0] *= 3000
    want = x / np.sqrt((x.astype(float) ** 2).mean(axis=1, keepdims=True) + 1e-6)
    np.testing.assert_allclose(arithmetic.normalize(x, np.float32(1), 1e-6), want, rtol=4e-7)


def test_log_softmax_counts_a_long_tail():
    logits = np.full(248320, -17, np.float32)
    logits[0] = 0
    want = logits - np.log(np.exp(logits.astype(float)).sum())
    np.testing.assert_allclose(log_softmax(logits), want, rtol=5e-5)


def test_flushing_subnormals_is_refused():
    arithmetic.require_ieee()
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush subnormals")
    try:
        with pytest.raises(NumericsError, match="flushes subnormal"):
            arithmetic.require_ieee()
    finally:
        torch.set_flush_denormal(False)
