"""Sliding windows: their rings give the bytes of one long step, on numpy, in the kernels and in an engine."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from strata import Config, Engine
from strata.cpu.ops import CpuOps
from strata.cpu.workers import Workers
from strata.formats.progress import silent
from strata.layers.attention import SelfAttention
from strata.layers.rope import read_rope
from strata.models.qwen3 import Qwen3
from strata.numerics import PAGE_TOKENS
from strata.ops import Inventory, Span
from strata.verify.table import Table
from tests.property.support import activations, assert_same, examples, seeds, to_gpu
from tests.property.test_attention import GEMMA, GPT_OSS, both, layer, projected_heads
from tests.synthetic import capacity

MODEL = Path(__file__).parent.parent / "fixtures/qwen3/model.gguf"
DRAFTS = 3
NO_PAGES = np.zeros(0, np.int32)


def projections(seed, attention, rows):
    return activations(seed, (rows * projected_heads(attention), attention.width), huge=1e3).reshape(rows, -1)


def numpy_ops(attention, **limits):
    ops = CpuOps(Inventory(stateful=[attention]), capacity(drafts=DRAFTS, **limits), Workers(1), silent)
    ops.state[attention]["scales"][...] = np.nan
    return ops


@examples(8)
@given(seed=seeds, window=st.integers(1, 300), lengths=st.lists(st.integers(1, 280), min_size=2, max_size=4))
@example(seed=0, window=2, lengths=[255, 1, 1, 1, 1])
def test_neither_chunks_nor_rejected_drafts_change_a_bit(seed, window, lengths):
    attention, kv_bytes = layer(1, 2, 32, window=window, sinks=True), 1 + seed % 2
    qkv, rejected = projections(seed, attention, sum(lengths)), projections(seed + 1, attention, DRAFTS)
    want = numpy_ops(attention, kv_bytes=kv_bytes).attend(qkv, None, attention, [Span([0] * len(qkv), 0, NO_PAGES)])
    assert np.isfinite(want).all()
    ops, start = numpy_ops(attention, kv_bytes=kv_bytes), 0
    for length in lengths:
        span, rows = Span([0] * (length + DRAFTS), start, NO_PAGES, slot=1), slice(start, start + length)
        assert_same(ops.attend(np.concatenate([qkv[rows], rejected]), None, attention, [span])[:length], want[rows])
        start += length


def check_kernels(gpu, attention, kv_bytes, starts, steps, buckets=()):
    """Each step is the lengths of two sequences' spans. Ring slots that no window covers hold NaN."""
    limits = {"kv_bytes": kv_bytes, "host_pages": 2, "step_rows": 2048}
    limits["context_pages"] = -(-int(max(starts + np.sum(steps, 0))) // PAGE_TOKENS)  # it sizes the partial results
    gpu_ops, _, inputs = both(gpu, Inventory(stateful=[attention]), drafts=DRAFTS, **limits)
    cpu_ops, rng = numpy_ops(attention, **limits), np.random.default_rng(0)
    codes, scales = cpu_ops.state[attention].values()
    codes[...] = rng.integers(-127, 128, codes.shape, np.int8)
    for slot, start in enumerate(starts, 1):
        seen = np.arange(max(start - attention.window + 1, 0), start) % scales.shape[1]
        scales[slot, seen] = rng.uniform(0.01, 0.1, scales[slot, seen].shape) / 256 ** (kv_bytes - 1)
    for slot in range(len(scales)):
        gpu_ops._state.states.load(slot, cpu_ops.states.save(slot))

    for seed, lengths in enumerate(steps):
        spans = [Span([0] * lengths[i], starts[i], NO_PAGES, slot=1 + i) for i in (1, 0) if lengths[i]]
        shape = inputs.send(spans, buckets)
        qkv, rows = projections(seed, attention, shape.rows), sum(lengths)
        want = cpu_ops.attend(qkv[:rows], None, attention, spans)
        assert np.isfinite(want).all()
        with gpu_ops.dependent_launch(shape.rows):
            assert_same(gpu_ops.attend(to_gpu(gpu, qkv), None, attention, inputs.batch(shape))[:rows], want)
        for slot in range(len(scales)):
            assert_same(gpu_ops._state.states.save(slot), cpu_ops.states.save(slot))
        starts = np.add(starts, lengths).tolist()


@pytest.mark.parametrize(
    ("attention", "kv_bytes", "starts", "steps"),
    [
        (layer(1, 2, 32, window=5, **GPT_OSS), 1, [253, 0], [(2, 1), (12, 0), (1, 1)]),
        (layer(2, 1, 24, window=20, **GEMMA), 2, [500, 7], [(70, 2), (1, 0)]),
        (layer(1, 1, 32, window=258), 1, [1024, 0], [(2, 0)]),
    ],
    ids=["few", "many", "three partitions"],
)
def test_kernels_equal_numpy(gpu, attention, kv_bytes, starts, steps):
    check_kernels(gpu, attention, kv_bytes, starts, steps, buckets=(2, 4, 12, 80))


@pytest.mark.gpu
@pytest.mark.parametrize("kv_bytes", [1, 2])
@pytest.mark.parametrize(
    "attention",
    [layer(8, 8, 64, window=128, **GPT_OSS), layer(8, 2, 256, 128, window=1024, **GEMMA)],
    ids=["gpt-oss", "gemma4"],
)
def test_layers_of_published_sizes(gpu, attention, kv_bytes):
    steps = [(1, 1), (4, 27), (attention.window + 70, 200), (3, 0), (0, 40), (1, 1)]
    check_kernels(gpu, attention, kv_bytes, [1_000_190, 0], steps, buckets=(2, 4, 32, 48))


@pytest.fixture
def first_layer_slides(monkeypatch):
    def read_attention(reader):
        return SelfAttention(reader, read_rope(reader), qk_norm=True, window=None if reader.layer else 10)

    monkeypatch.setattr(Qwen3, "read_attention", read_attention)


@pytest.mark.usefixtures("first_layer_slides")
def test_the_plan_counts_a_ring_for_each_sequence_and_no_pages():
    token_bytes = 2 * 2 * (32 + 4)
    for context, prefill in ((64, 16), (512, 512)):
        with Engine(MODEL, Config(device="cpu", max_context=context, prefill=prefill, parallel=2, spec=4)) as engine:
            assert engine.plan.kv_cache == (context + 2 * (10 + DRAFTS)) * token_bytes


@pytest.mark.usefixtures("first_layer_slides")
def test_an_engine_keeps_the_promise_in_a_pipeline(cluster):
    """The first stage has rings, and nothing in its pages."""
    config = Config(devices="cpu,cpu", split="1,1", threads=1)
    rows = list(Table(MODEL, config, lengths=[3, 70], max_new=8, loading=silent, progress=silent).rows())
    assert {"Prefix reuse", "Chunks of 13", "Draft window of 8"} <= {row.name for row in rows if row.run}
    assert [row.name for row in rows if row.differing] == []
