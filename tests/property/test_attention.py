"""Attention: the kernels against numpy, and numpy against the textbook formula."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from strata.cpu import attention as oracle
from strata.cpu.ops import CpuOps
from strata.cpu.workers import Workers
from strata.formats.progress import silent
from strata.gpu.batch import Inputs
from strata.gpu.ops import GpuOps
from strata.gpu.state import DeviceState
from strata.ops import Attention, Indexer, Inventory, Span
from tests.property.support import activations, assert_same, examples, seeds, to_gpu
from tests.synthetic import capacity


def layer(kv_heads=2, group=2, width=64, pairs=32, interleaved=False, normed=False, sinks=False, **options):
    rates = (2.0**64 / (2 * np.pi) * 1e4 ** -np.linspace(0, 1, min(pairs, width // 2))).astype(np.int64)
    norm_weight = np.random.default_rng(0).uniform(0.5, 2, (2, width)).astype(np.float32) if normed else None
    shape = {"heads": kv_heads * group, "kv_heads": kv_heads, "width": width, "scale": width**-0.5}
    options["sinks"] = np.random.default_rng(1).normal(2, 3, kv_heads * group).astype(np.float32) if sinks else None
    return Attention(**shape, **options, rates=rates, interleaved=interleaved, norm_weight=norm_weight, epsilon=2**-20)


def projected_heads(attention):
    return attention.heads + attention.kv_heads * (1 if attention.keys_as_values else 2)


GEMMA = {"normed": True, "value_norm": True}
GPT_OSS = {"sinks": True, "magnitude": float(np.float32(1.3465736))}


layers = st.builds(
    layer,
    st.integers(1, 2),
    st.sampled_from([1, 2, 3, 12, 18]),
    st.sampled_from([16, 32, 48, 64, 128]),
    st.integers(1, 64),
    st.booleans(),
    st.booleans(),
)


def both(gpu, inventory, **limits):
    limits = capacity(**limits)
    return (
        GpuOps(DeviceState(inventory, limits, gpu, Workers(1), silent), gpu, Workers(1)),
        CpuOps(inventory, limits, Workers(2), silent),
        Inputs(gpu, limits),
    )


def with_history(gpu, attention, spans, rng, **limits):
    """Both back ends, with the same random history before each span and NaN everywhere else."""
    gpu_ops, cpu_ops, inputs = both(gpu, Inventory(stateful=[attention]), **limits)
    codes, scales = oracle.kv_views(cpu_ops.state[attention])
    codes, scales = codes.transpose(3, 1, 2, 0, 4, 5), scales.transpose(1, 2, 0, 3)
    codes[...], scales[...] = rng.integers(-127, 128, codes.shape, np.int8), np.nan
    for span in spans:
        past = np.arange(span.start)
        spread = np.exp(rng.standard_normal((2, attention.kv_heads, span.start)) * rng.choice([0.1, 2]))
        scales[:, :, span.pages[past // 64], past % 64] = spread * 4 / (127 * 256 ** (len(codes) - 1))
    for page in range(limits["pages"]):
        gpu_ops._state.pages.load(page, data := cpu_ops.pages.save(page))
        assert gpu_ops._state.pages.save(page).tobytes() == data.tobytes()
    return gpu_ops, cpu_ops, inputs


@pytest.mark.parametrize("kv_bytes", [1, 2])
@pytest.mark.parametrize("longest", [2, 40], ids=["few", "many"])
@examples(4)
@given(seed=seeds, attention=layers, starts=st.lists(st.integers(0, 600), min_size=1, max_size=2))
@example(seed=0, attention=layer(), starts=[255, 0])
@example(seed=1, attention=layer(1, 12, 256, 32, False, True), starts=[1340])
def test_kernels_equal_numpy(gpu, kv_bytes, longest, seed, attention, starts):
    check_two_steps(gpu, kv_bytes, longest, seed, attention, starts)


@pytest.mark.parametrize("kv_bytes", [pytest.param(1, marks=pytest.mark.gpu), 2])
@pytest.mark.parametrize("longest", [2, 17], ids=["few", "many"])
def test_pages_on_the_host(gpu, kv_bytes, longest):
    check_two_steps(gpu, kv_bytes, longest, 0, layer(), [250, 126], resident=20)


@pytest.mark.parametrize("longest", [2, 33], ids=["few", "many"])
def test_sinks_yarn_and_normed_keys_as_values(gpu, longest):
    attention = layer(2, 2, 32, 8, keys_as_values=True, **GPT_OSS, **GEMMA)
    check_two_steps(gpu, 1, longest, 0, attention, [250])


@pytest.mark.parametrize("kv_bytes", [1, 2])
def test_the_widest_heads_products_fit_an_int32(gpu, kv_bytes):
    """One value in each head becomes 512 equal ones under the Hadamard rotation, so that every code is the largest."""
    attention, spans = layer(1, 1, 512), [Span([0, 0], 0, np.zeros(1, np.int32))]
    gpu_ops, cpu_ops, inputs = both(gpu, Inventory(stateful=[attention]), kv_bytes=kv_bytes)
    qkv = np.zeros((2, 3, 512), np.float32)
    qkv[:, :, 256] = [[9, 9, 1], [9, -9, 2]]
    want = cpu_ops.attend(qkv := qkv.reshape(2, -1), None, attention, spans)
    assert want[1, 256] == pytest.approx(1, abs=0.01)
    assert_same(gpu_ops.attend(to_gpu(gpu, qkv), None, attention, inputs.batch(inputs.send(spans))), want)


@pytest.mark.gpu
@pytest.mark.parametrize("kv_bytes", [1, 2])
@pytest.mark.parametrize("longest", [2, 200], ids=["few", "many"])
@pytest.mark.parametrize(
    "attention",
    [layer(8, 8, 64, **GPT_OSS), layer(2, 8, 512, 256, keys_as_values=True, **GEMMA)],
    ids=["gpt-oss", "gemma4"],
)
def test_full_layers_of_published_sizes(gpu, attention, kv_bytes, longest):
    check_two_steps(gpu, kv_bytes, longest, 0, attention, [1100, 3])


def check_two_steps(gpu, kv_bytes, longest, seed, attention, starts, resident=None):
    """The second reads what the first stored."""
    rng = np.random.default_rng(seed)
    tables = rng.permutation(24 * len(starts)).astype(np.int32).reshape(len(starts), -1)
    spans = [Span([0] * max(longest >> 2 * i, 1), start, tables[i]) for i, start in enumerate(starts)]
    host_pages = tables.size - resident if resident else 0
    limits = {"pages": tables.size, "context_pages": 24, "host_pages": host_pages, "kv_bytes": kv_bytes}
    gpu_ops, cpu_ops, inputs = with_history(gpu, attention, spans, rng, **limits)
    if resident:
        assert {page < resident for span in spans for page in span.pages[: span.start // 64]} == {True, False}
    for step in (spans, [Span([0], span.stop, span.pages) for span in spans]):
        rows = sum(len(span.tokens) for span in step)
        qkv = activations(seed, (rows * projected_heads(attention), attention.width), huge=1e3)
        qkv, batch = qkv.reshape(rows, -1), inputs.batch(inputs.send(step))
        got = gpu_ops.attend(to_gpu(gpu, qkv), None, attention, batch)
        with np.errstate(all="ignore"):
            want = cpu_ops.attend(qkv, None, attention, step)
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
    """More partitions than programs that share them, so that each program takes several."""
    attention, rng = layer(1, 1, 32), np.random.default_rng(0)
    spans = [Span([0], 8500, rng.permutation(133).astype(np.int32))]
    gpu_ops, cpu_ops, inputs = with_history(gpu, attention, spans, rng, pages=133)
    qkv = rng.standard_normal((1, 96), np.float32)
    batch = inputs.batch(inputs.send(spans))
    got = gpu_ops.attend(to_gpu(gpu, qkv), None, attention, batch)
    with np.errstate(all="ignore"):
        assert_same(got, cpu_ops.attend(qkv, None, attention, spans))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [2, 40], ids=["few", "many"])
def test_the_last_pages_of_a_pool_beyond_32_bits(gpu, rows):
    """The codes of the keys and values take 4 GiB, and the indexer's 2 GiB."""
    indexer = Indexer(heads=1, width=256, ratio=2, blocks=8, norm_weight=np.ones((2, 256), np.float32))
    attention, pages = replace(layer(1, 1, 256), indexer=indexer), (1 << 17) + 2
    gpu_ops, cpu_ops, inputs = both(gpu, Inventory(stateful=[attention]), pages=pages, context_pages=2)
    table, rng = np.array([pages - 1, pages - 2], np.int32), np.random.default_rng(0)
    for spans in ([Span([0] * 70, 0, table)], [Span([0] * rows, 70, table)]):
        qkv, index = (rng.standard_normal((len(spans[0].tokens), width), np.float32) for width in (768, 512))
        got = gpu_ops.attend(to_gpu(gpu, qkv), to_gpu(gpu, index), attention, inputs.batch(inputs.send(spans)))
        with np.errstate(all="ignore"):
            assert_same(got, cpu_ops.attend(qkv, index, attention, spans))


@pytest.mark.parametrize(("kv_bytes", "tolerance"), [(1, 0.02), (2, 2e-4)])
@examples(10)
@given(seed=seeds, attention=layers)
@example(seed=0, attention=layer(2, 3, 64, 8, window=20, **GPT_OSS))
@example(seed=0, attention=layer(2, 2, 48, 24, window=1, **GEMMA))
@example(seed=0, attention=layer(1, 2, 512, 256, keys_as_values=True, **GEMMA))
def test_numpy_is_attention(kv_bytes, tolerance, seed, attention):
    tokens, heads, kv_heads, pairs = 300, attention.heads, attention.kv_heads, len(attention.rates)
    qkv = np.random.default_rng(seed).standard_normal((tokens, projected_heads(attention), attention.width), np.float32)
    q, k, v = (qkv[:, part].astype(float) for part in np.s_[:heads, heads : heads + kv_heads, -kv_heads:])
    if attention.value_norm:
        v /= np.sqrt((v * v).mean(axis=-1, keepdims=True) + attention.epsilon)
    turn = attention.magnitude * np.exp(2j * np.pi * np.arange(tokens)[:, None, None] * (attention.rates / 2**64))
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
    weights = np.triu(weights, 1 - (attention.window or tokens))
    sinks = 0 if attention.sinks is None else np.exp(attention.sinks)[:, None, None]
    want = (weights @ v / (weights.sum(axis=-1, keepdims=True) + sinks)).swapaxes(0, 1).reshape(tokens, -1)

    spans = [Span([0] * tokens, 0, np.arange(5, dtype=np.int32))]
    ops = CpuOps(Inventory(stateful=[attention]), capacity(kv_bytes=kv_bytes), Workers(2), silent)
    got = ops.attend(qkv.reshape(tokens, -1), None, attention, spans)
    assert np.linalg.norm(got - want) < tolerance * np.linalg.norm(want)
