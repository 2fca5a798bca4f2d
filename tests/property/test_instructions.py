"""Integer instructions, inline on a GPU and plain elsewhere, against the numpy forms that stand in for them."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from strata.kernels.ptx import blend4, dot4, mma, pick4
from tests import interpreter
from tests.property.support import assert_same, to_gpu

SIZE = 1024


@triton.jit
def _each(words, out, SIZE: tl.constexpr):
    i = tl.arange(0, SIZE)
    a, b, c = tl.load(words + i), tl.load(words + SIZE + i), tl.load(words + 2 * SIZE + i)
    tl.store(out + i, dot4(a, b, c))
    tl.store(out + SIZE + i, dot4(a, b, c, True))
    tl.store(out + 2 * SIZE + i, pick4(a, b, c))
    tl.store(out + 3 * SIZE + i, blend4(a, b, c & ~0xBBBB | 0x3210))


def test_on_random_words(gpu, monkeypatch):
    monkeypatch.setattr(interpreter, "ON_NUMPY", {})
    words = np.random.default_rng(0).integers(-(2**31), 2**31, (3, SIZE), np.int32)
    out = torch.zeros(4, SIZE, dtype=torch.int32, device=gpu.device)
    _each[(1,)](to_gpu(gpu, words), out, SIZE)
    picks = interpreter.pick4(*words), interpreter.pick4(*words[:2], words[2] & ~0xBBBB | 0x3210)
    assert_same(out, np.stack([interpreter.dot4(*words), interpreter.dot4(*words, True), *picks]))


@triton.jit
def _product(words, out, QUADS: tl.constexpr, THREADS: tl.constexpr):
    thread = tl.arange(0, THREADS)
    registers = ()
    for i in tl.static_range(3 * QUADS + 4):
        registers += (tl.load(words + i * THREADS + thread),)
    totals = mma(registers[: 2 * QUADS], registers[2 * QUADS : 3 * QUADS], registers[3 * QUADS :])
    for i in tl.static_range(4):
        tl.store(out + i * THREADS + thread, totals[i])


@pytest.mark.parametrize("quads", [1, 2])
def test_mma_on_random_words(gpu, monkeypatch, quads):
    monkeypatch.setattr(interpreter, "ON_NUMPY", {})
    words = np.random.default_rng(0).integers(-(2**31), 2**31, (3 * quads + 4, 128), np.int32)
    words[-4:] >>= 1  # so that no total overflows
    out = torch.zeros(4, 128, dtype=torch.int32, device=gpu.device)
    _product[(1,)](to_gpu(gpu, words), out, quads, 128)
    assert_same(out, np.stack(interpreter.mma(*np.split(words, [2 * quads, 3 * quads]))))
