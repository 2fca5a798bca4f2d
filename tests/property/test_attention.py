"""Attention: the kernels against numpy, and numpy against the textbook formula."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from strata.cpu import attention as oracle
from strata.cpu.workers import Workers
from strata.gpu.batch import Inputs
from strata.gpu.pinned import PinnedAllocator
from strata.gpu.store import GpuStore
from strata.kernels.attention.kv import HostPages, KvPages
from strata.kernels.attention.paged import attend
from strata.ops import Attention, Span
from tests.property.support import activations, assert_same, examples, seeds, to_gpu
from tests.synthetic import capacity


def layer(kv_heads=2, group=2, width=64, pairs=32, interleaved=False, normed=False):
    rates = (2.0**64 / (2 * np.pi) * 1e4 ** -np.linspace(0, 1, min(pairs, width // 2))).astype(np.int64)
    norm_weight = np.random.default_rng(0).uniform(0.5, 2, (2, width)).astype(np.float32) if normed else None
    shape = {"heads": kv_heads * group, "kv_heads": kv_heads, "width": width, "scale": width**-0.5}
    return Attention(**shape, rates=rates, interleaved=interleaved, norm_weight=norm_weight, epsilon=2.0**-20)


layers = st.builds(
    layer,
    st.integers(1, 2),
    st.sampled_from([1, 2, 3, 12, 18]),
    st.sampled_from([16, 32, 48, 64, 128]),
    st.integers(1, 64),
    st.booleans(),
    st.booleans(),
)


def poisoned_caches(gpu, attention, pages, kv_bytes, spans, rng):
    """Both back ends' caches, with the same random history before each span and NaN everywhere else."""
    ours = oracle.KvPages(attention, pages, kv_bytes)
    ours.codes[...] = rng.integers(-ours.limit, ours.limit + 1, ours.codes.shape)
    ours.scales[...] = np.nan
    for span in spans:
        past = np.arange(span.start)
        spread = np.exp(rng.standard_normal((2, attention.kv_heads, span.start)) * rng.choice([0.1, 2]))
        ours.scales[:, :, span.pages[past // 64], past % 64] = spread * 4 / ours.limit
    theirs = KvPages.allocate(attention, pages, kv_bytes, gpu.device)
    codes = np.moveaxis(ours.codes, 2, 0).reshape(pages, -1, 1, *ours.codes.shape[3:])
    codes = codes if kv_bytes == 1 else np.concatenate([codes + 128 >> 8, codes], axis=2)
    theirs.codes.copy_(torch.from_numpy(codes.astype(np.int8)))
    theirs.scales.copy_(torch.from_numpy(np.moveaxis(ours.scales, 2, 0).reshape(pages, -1, 64)))
    return ours, theirs


@pytest.mark.parametrize("kv_bytes", [1, 2])
@pytest.mark.parametrize("longest", [2, 40], ids=["few", "many"])
@examples(4)
@given(seed=seeds, attention=layers, starts=st.lists(st.integers(0, 600), min_size=1, max_size=2))
@example(seed=0, attention=layer(), starts=[255, 0])
@example(seed=1, attention=layer(1, 12, 256, 32, False, True), starts=[1340])
def test_kernels_equal_numpy(gpu, kv_bytes, longest, seed, attention, starts):
    check_two_steps(gpu, kv_bytes, longest, seed, attention, starts)


def split(gpu, whole, resident):
    """The same cache with all but its first pages on the host, moved through the page store; and its pinned memory."""
    cache = KvPages.allocate(whole.attention, resident, whole.codes.shape[2], gpu.device)
    buffer = PinnedAllocator(gpu, Workers(1)).buffer((whole.pages - resident) * sum(cache.page_bytes))
    cache = replace(cache, host=HostPages(whole.pages - resident, buffer.tensor, buffer.address))
    source, target = (GpuStore(own.runs(), gpu, Workers(1)) for own in (whole, cache))
    for page in range(whole.pages):
        target.load(page, data := source.save(page))
        assert target.save(page).tobytes() == data.tobytes()
    return cache, buffer


@pytest.mark.parametrize("kv_bytes", [pytest.param(1, marks=pytest.mark.gpu), 2])
@pytest.mark.parametrize("longest", [2, 17], ids=["few", "many"])
def test_pages_on_the_host(gpu, kv_bytes, longest):
    check_two_steps(gpu, kv_bytes, longest, 0, layer(), [250, 126], resident=20)


def check_two_steps(gpu, kv_bytes, longest, seed, attention, starts, resident=None):
    """The second reads what the first stored."""
    rng = np.random.default_rng(seed)
    tables = rng.permutation(24 * len(starts)).astype(np.int32).reshape(len(starts), -1)
    spans = [Span([0] * max(longest >> 2 * i, 1), start, tables[i]) for i, start in enumerate(starts)]
    ours, theirs = poisoned_caches(gpu, attention, tables.size, kv_bytes, spans, rng)
    if resident:
        assert {page < resident for span in spans for page in span.pages[: span.start // 64]} == {True, False}
        theirs, _pinned = split(gpu, theirs, resident)
    inputs = Inputs(gpu, capacity(pages=tables.size))
    for step in (spans, [Span([0], span.stop, span.pages) for span in spans]):
        rows = sum(len(span.tokens) for span in step)
        qkv = activations(seed, (rows * (attention.heads + 2 * attention.kv_heads), attention.width), huge=1e3)
        qkv, batch = qkv.reshape(rows, -1), inputs.batch(inputs.send(step))
        got = attend(to_gpu(gpu, qkv), theirs, batch.meta, batch.blocks)
        with np.errstate(all="ignore"):
            want = oracle.attend(qkv, attention, ours, step, Workers(1))
        assert np.isfinite(want).all()
        assert_same(got, want)


@pytest.mark.gpu
@pytest.mark.parametrize("kv_bytes", [1, 2])
@pytest.mark.parametrize("width", [32, 64, 128, 256])
@pytest.mark.parametrize("longest", [2, 200], ids=["few", "many"])
def test_every_tile_shape(gpu, kv_bytes, width, longest):
    """The compiler lays each one out differently."""
    check_two_steps(gpu, kv_bytes, longest, 0, layer(2, 4, width, width // 2, False, True), [700, 3])


def test_a_context_longer_than_its_programs(gpu):
    """More spans than programs that share them, so that each program takes several."""
    attention, rng = layer(1, 1, 32), np.random.default_rng(0)
    spans = [Span([0], 8500, rng.permutation(133).astype(np.int32))]
    ours, theirs = poisoned_caches(gpu, attention, 133, 1, spans, rng)
    qkv, inputs = rng.standard_normal((1, 96), np.float32), Inputs(gpu, capacity(pages=133))
    batch = inputs.batch(inputs.send(spans))
    got = attend(to_gpu(gpu, qkv), theirs, batch.meta, batch.blocks)
    with np.errstate(all="ignore"):
        assert_same(got, oracle.attend(qkv, attention, ours, spans, Workers(1)))


@pytest.mark.parametrize(("kv_bytes", "tolerance"), [(1, 0.02), (2, 2e-4)])
@examples(10)
@given(seed=seeds, attention=layers)
def test_numpy_is_attention(kv_bytes, tolerance, seed, attention):
    tokens, heads, kv_heads, pairs = 300, attention.heads, attention.kv_heads, len(attention.rates)
    qkv = np.random.default_rng(seed).standard_normal((tokens, heads + 2 * kv_heads, attention.width), np.float32)
    q, k, v = np.split(qkv.astype(float), [heads, heads + kv_heads], axis=1)
    turn = np.exp(2j * np.pi * np.arange(tokens)[:, None, None] * (attention.rates / 2**64))
    real, imaginary = (
        np.arange(2 * pairs).reshape(-1, 2).T if attention.interleaved else np.arange(2 * pairs).reshape(2, -1)
    )
    for i, x in enumerate((q, k)):
        if attention.norm_weight is not None:
            x *= attention.norm_weight[i] / np.sqrt((x * x).mean(axis=-1, keepdims=True) + attention.epsilon)
        turned = (x[..., real] + 1j * x[..., imaginary]) * turn
        x[..., real], x[..., imaginary] = turned.real, turned.imag
    q, k, v = (x.repeat(heads // x.shape[1], axis=1).swapaxes(0, 1) for x in (q, k, v))
    weights = np.tril(np.exp(q @ k.swapaxes(1, 2) * attention.scale))
    want = (weights @ v / weights.sum(axis=-1, keepdims=True)).swapaxes(0, 1).reshape(tokens, -1)

    spans = [Span([0] * tokens, 0, np.arange(5, dtype=np.int32))]
    got = oracle.attend(qkv.reshape(tokens, -1), attention, oracle.KvPages(attention, 5, kv_bytes), spans, Workers(2))
    assert np.linalg.norm(got - want) < tolerance * np.linalg.norm(want)
