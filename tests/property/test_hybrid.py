"""The operations with state between steps, and those on residual streams: the kernels against numpy."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from strata.cpu.ops import CpuOps
from strata.cpu.workers import Workers
from strata.formats.progress import silent
from strata.kernels.attention.indexer import pick
from strata.kernels.sampling.advance import next_position
from strata.kernels.sampling.records import RECORD_WORDS
from strata.numerics import whole_groups
from strata.ops import (
    SPLIT_ROWS,
    Convolution,
    Delay,
    DeltaNet,
    Indexer,
    Inventory,
    Matrix,
    Quantized,
    Span,
    Vector,
)
from strata.quant.types import WeightType
from tests.property.support import activations, assert_same, examples, seeds, to_gpu
from tests.property.test_attention import both
from tests.property.test_attention import layer as attention_layer
from tests.synthetic import capacity, random_tensor

DRAFTS = 3


def random(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def delta_net(key_heads, repeats, width, taps, sigmoid_gate):
    heads = key_heads * repeats
    return DeltaNet(
        key_heads=key_heads,
        value_heads=heads,
        width=width,
        convolution=Convolution(random(0, taps, (2 * key_heads + heads) * width)),
        decay_rates=-np.exp(3 * random(1, heads)),
        time_biases=4 * random(2, heads),
        norm_weight=random(3, width),
        epsilon=2.0**-20,
        sigmoid_gate=sigmoid_gate,
    )


def exchange(first, second, count):
    """Each store gets the other's entries."""
    for index in range(count):
        ours, theirs = first.save(index), second.save(index)
        first.load(index, theirs)
        second.load(index, ours)


def check_steps(gpu, inventory, steps, width, seed, apply, rope_deltas=(None, None)):
    """Each step is the lengths of two sequences' spans. A last one starts afresh on the state that the first left.

    A short span is a token and drafts, and the next one starts after those that were accepted: all, or some.
    After each step the kernels and a second numpy exchange all that they hold, so each goes on from the other's bytes.
    """
    pages, rng, replays = sum(map(sum, steps)) // 64 + 1, np.random.default_rng(seed), [0, 0]
    limits = {"pages": 2 * pages, "context_pages": pages, "drafts": DRAFTS, "kv_bytes": 1 + seed % 2}
    gpu_ops, cpu_ops, inputs = both(gpu, inventory, **limits)
    exchanging = CpuOps(inventory, capacity(**limits), Workers(1), silent)
    tables, starts = np.random.default_rng(seed).permutation(2 * pages).astype(np.int32).reshape(2, -1), [0, 0]
    for index, lengths in enumerate([*steps, (2, 0)]):
        starts, replays, spans = (starts, replays, []) if index < len(steps) else ([0, 0], [0, 0], [])
        for i in np.flatnonzero(lengths).tolist():
            drafts = lengths[i] - 1 if lengths[i] <= 1 + DRAFTS else 0
            state = {"slot": 1 - i, "drafts": drafts, "replay": replays[i], "rope_deltas": rope_deltas[i]}
            spans.append(Span([0] * lengths[i], starts[i], tables[i], **state))
            replays[i] = int(rng.integers(drafts + 1)) if index % 2 else drafts
            starts[i] += lengths[i] - drafts + replays[i]
        x = activations(seed + index, (sum(lengths), width), huge=30)
        with np.errstate(all="ignore"):
            want = apply(cpu_ops, x, spans, np.ascontiguousarray)
            got = apply(gpu_ops, to_gpu(gpu, x), inputs.batch(inputs.send(spans)), lambda part: part.contiguous())
            assert_same(apply(exchanging, x, spans, np.ascontiguousarray), want)
        assert all(np.isfinite(field).all() for field in want)
        assert_same(got, want)
        exchange(gpu_ops._state.pages, exchanging.pages, 2 * pages)
        exchange(gpu_ops._state.states, exchanging.states, 2)


def check_delta(gpu, layer, steps, seed):
    width = layer.convolution.channels + layer.value_heads * (layer.width + 2)
    check_steps(
        gpu, Inventory(stateful=[layer]), steps, width, seed, lambda ops, x, batch, _: ops.delta_net(x, layer, batch)
    )


def check_indexer(gpu, attention, indexer, steps, seed, **options):
    attention = dataclasses.replace(attention, gated=True, indexer=indexer)
    qkv_width = 2 * (attention.heads + attention.kv_heads) * attention.width

    def apply(ops, x, batch, whole):
        heads = ops.attend(qkv := whole(x[:, :qkv_width]), whole(x[:, qkv_width:]), attention, batch)
        return ops.gate_heads(heads, qkv.reshape(len(x), -1, 2, attention.width)[:, : attention.heads, 1])

    width = qkv_width + (indexer.heads + 1) * indexer.width
    check_steps(gpu, Inventory(stateful=[attention]), steps, width, seed, apply, **options)


short_steps = st.lists(st.tuples(st.integers(1, 5), st.integers(0, 3)), min_size=2, max_size=3)


@examples(3)
@given(
    layer=st.builds(
        delta_net, st.integers(1, 2), st.integers(1, 3), st.sampled_from([8, 16, 32]), st.integers(2, 4), st.booleans()
    ),
    steps=short_steps,
    seed=seeds,
)
@example(layer=delta_net(2, 3, 16, 4, True), steps=[(1, 4), (1, 4), (6, 2)], seed=0)
@example(layer=delta_net(1, 1, 64, 4, True), steps=[(3, 0), (1, 0)], seed=0)  # a lane has several fours of keys
@example(layer=dataclasses.replace(delta_net(2, 2, 8, 2, False), key_run=2), steps=[(2, 0), (1, 0)], seed=0)
def test_delta_net(gpu, layer, steps, seed):
    check_delta(gpu, layer, steps, seed)


@pytest.mark.gpu
def test_delta_net_of_the_flagships_size(gpu):
    check_delta(gpu, delta_net(16, 3, 128, 4, True), [(90, 1), (1, 1), (3, 40)], 0)


@examples(2)
@given(heads=st.integers(1, 4), ratio=st.sampled_from([2, 4]), blocks=st.integers(1, 2), steps=short_steps, seed=seeds)
@example(heads=4, ratio=4, blocks=2, steps=[(15, 2), (1, 1), (3, 0)], seed=1)
def test_sparse_attention(gpu, heads, ratio, blocks, steps, seed):
    indexer = Indexer(heads=heads, width=32, ratio=ratio, blocks=blocks, norm_weight=random(0, 2, 32))
    check_indexer(gpu, attention_layer(1, 2, 32, 8, False, True, magnitude=1 + seed % 2 / 8), indexer, steps, seed)


def random_deltas(tokens):
    return np.random.default_rng(0).integers(-9, 9, (tokens, 3), np.int32)


@pytest.mark.parametrize(("ratio", "steps"), [(4, [(6, 1), (1, 3), (3, 0)]), (16, [(15, 0), (1, 1)])])
def test_sparse_attention_with_m_rope(gpu, ratio, steps):
    """A block's first token lies in an earlier step, the deltas end within a step, and plain text runs beside them."""
    indexer = Indexer(heads=1, width=32, ratio=ratio, blocks=1, norm_weight=random(0, 2, 32))
    attention = attention_layer(1, 1, 32, 8, sections=(5, 2, 1))
    check_indexer(gpu, attention, indexer, steps, 0, rope_deltas=(random_deltas(9), None))


def test_a_draft_chain_that_moves_on_finds_the_m_rope_of_its_blocks_first_token(gpu):
    indexer = Indexer(heads=1, width=32, ratio=4, blocks=1, norm_weight=random(0, 2, 32))
    attention = attention_layer(1, 1, 32, 8, sections=(3, 3, 2), indexer=indexer)
    gpu_ops, cpu_ops, inputs = both(gpu, Inventory(stateful=[attention]))
    gpu_ops._state.pages.load(0, cpu_ops.pages.save(0))
    gpu_ops._state.states.load(0, cpu_ops.states.save(0))
    span = Span([0], 21, np.zeros(1, np.int32), rope_deltas=random_deltas(22))
    batch = inputs.batch(inputs.send([span], buckets=[2]))
    for start in (21, 22, 23):
        qkv, projected = random(start, 2, 96), random(start + 9, 2, 64)
        gpu_ops.store_kv(to_gpu(gpu, qkv), to_gpu(gpu, projected), attention, batch)
        cpu_ops.store_kv(qkv[:1], projected[:1], attention, [dataclasses.replace(span, start=start)])
        next_position(batch.meta, to_gpu(gpu, np.zeros((2, RECORD_WORDS.value), np.int32)))
    assert cpu_ops.state[attention]["index_scales"][0, 5]
    assert_same(gpu_ops._state.pages.save(0), cpu_ops.pages.save(0))


@pytest.mark.parametrize("position", [767, 770])
def test_sparse_attention_far_past_its_budget(gpu, position):
    """One row on a blank history. Its 64 blocks fill one partition, and the unfinished block starts another."""
    indexer = Indexer(heads=1, width=32, ratio=4, blocks=64, norm_weight=random(0, 2, 32))
    attention = dataclasses.replace(attention_layer(1, 1, 32, 8), indexer=indexer)
    gpu_ops, cpu_ops, inputs = both(gpu, Inventory(stateful=[attention]))
    for name in cpu_ops.state[attention]:
        gpu_ops._state.tensors[attention][name].zero_()
    spans, qkv, projected = [Span([0], position, np.arange(16, dtype=np.int32))], random(1, 1, 96), random(2, 1, 64)
    got = gpu_ops.attend(to_gpu(gpu, qkv), to_gpu(gpu, projected), attention, inputs.batch(inputs.send(spans)))
    with np.errstate(all="ignore"):
        assert_same(got, cpu_ops.attend(qkv, projected, attention, spans))


@pytest.mark.gpu
@pytest.mark.parametrize(("blocks", "chunks"), [(70, 2), (512, 5)])
def test_sparse_attention_of_the_flagships_size(gpu, blocks, chunks):
    indexer = Indexer(heads=4, width=128, ratio=4, blocks=blocks, norm_weight=random(0, 2, 128))
    attention = attention_layer(2, 12, 256, 32, False, True, sections=(11, 11, 10))
    steps = [(459, 3)] * chunks + [(1, 1), (7, 2)]
    check_indexer(gpu, attention, indexer, steps, 0, rope_deltas=(random_deltas(600), None))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [2, 40], ids=["few", "many"])
def test_sparse_attention_with_yarn_at_a_million_tokens(gpu, rows, context=1 << 20):
    """The history is a few pages, each listed many times."""
    indexer = Indexer(heads=4, width=128, ratio=4, blocks=512, norm_weight=random(0, 2, 128))
    attention = dataclasses.replace(attention_layer(2, 12, 256, 32, False, True, magnitude=1.125), indexer=indexer)
    gpu_ops, cpu_ops, inputs = both(gpu, Inventory(stateful=[attention]), pages=500, context_pages=context // 64)
    rng = np.random.default_rng(0)
    for array in cpu_ops.state[attention].values():
        array[...] = rng.integers(-127, 128, array.shape) if array.dtype == np.int8 else rng.random(array.shape) / 64
    for name, array in cpu_ops.state[attention].items():
        gpu_ops._state.tensors[attention][name].copy_(to_gpu(gpu, array))
    table = np.append(rng.integers(1, 500, context // 64 - 1), 0).astype(np.int32)
    spans, qkv, projected = [Span([0] * rows, context - rows, table)], random(1, rows, 28 * 256), random(2, rows, 640)
    got = gpu_ops.attend(to_gpu(gpu, qkv), to_gpu(gpu, projected), attention, inputs.batch(inputs.send(spans)))
    assert_same(got, cpu_ops.attend(qkv, projected, attention, spans))


@examples(3)
@given(streams=st.integers(1, 4), width=st.integers(1, 70), steps=short_steps, seed=seeds)
@example(streams=4, width=2560, steps=[(1, 2), (11, 1), (1, 1)], seed=0)
def test_streams(gpu, streams, width, steps, seed):
    whole_width = streams * width
    norm_weight, convolution = Vector(random(0, whole_width)), Convolution(random(1, 4, whole_width), stride=3)
    delay = Delay(whole_width)

    def apply(ops, inputs, batch, whole):
        x, other = whole(inputs[:, :whole_width]), whole(inputs[:, whole_width : 2 * whole_width])
        y = whole(inputs[:, -width:])
        return (
            ops.inject(x, y, inputs[:, -streams:]),
            ops.rms_norm(x, norm_weight, 2.0**-20, streams),
            ops.similarity_gate(x, other, y),
            ops.convolve_silu(other, convolution, batch),
            ops.previous(x, delay, batch),
        )

    check_steps(
        gpu,
        Inventory([norm_weight], stateful=[convolution, delay]),
        steps,
        2 * whole_width + width + 5,
        seed,
        apply,
    )


@examples(2)
@given(streams=st.integers(1, 5), groups=st.integers(1, 3), rank=st.integers(1, 40), rows=st.integers(1, 3), seed=seeds)
@example(streams=9, groups=5, rank=5, rows=1, seed=0)
@example(streams=1, groups=1, rank=33, rows=SPLIT_ROWS + 1, seed=1)
def test_hyper_connection(gpu, streams, groups, rank, rows, seed):
    """Each result has only the forms that the model's matrices of its width read."""
    width = 32 * groups
    norm_weight = Vector(random(0, streams * width))
    shapes = (rank + streams, streams * width), (streams * width, rank)
    down, up = (Matrix((random_tensor(WeightType.BF16, shape, 0),)) for shape in shapes)
    gpu_ops, cpu_ops, _ = both(gpu, Inventory([norm_weight], matrices=[down, up]))
    x, y, low = (activations(seed, (rows, size), huge=30) for size in (streams * width, width, rank + streams))

    def apply(ops, x, y, low):
        results = (
            ops.inject_norm(x, (y, low[:, rank:]), norm_weight, 2.0**-20, streams),
            ops.inject_norm(x, None, norm_weight, 1.0, streams),
        )
        merged = ops.merge_streams(x, results[0][2], down, up, streams)
        return [*(result[:2] for result in results), *(result[2] for result in results), *merged]

    with np.errstate(all="ignore"):
        for got, want in zip(
            apply(gpu_ops, *(to_gpu(gpu, array) for array in (x, y, low))), apply(cpu_ops, x, y, low), strict=True
        ):
            if isinstance(want, Quantized) and want.scales.shape[1] in (whole_groups(rank), streams * groups):
                assert not got.codes.numel()
                got, want = got[-2:], want[-2:]
            assert_same(got, want)


@examples(4)
@given(blocks=st.integers(1, 70), count=st.integers(1, 9000), levels=st.sampled_from([1, 3, 1000, 2**32]), seed=seeds)
@example(blocks=512, count=8300, levels=2**32, seed=0)
@example(blocks=5, count=70, levels=3, seed=0)
def test_picking_blocks(gpu, blocks, count, levels, seed):
    """With few levels, the cut falls among equal scores."""
    keys = (np.random.default_rng(seed).integers(levels, size=(1, -(-count // 16) * 16)) - 2**31).astype(np.int32)
    best = np.sort(np.argsort(-keys[0, :count].astype(np.int64), kind="stable")[:blocks])
    chosen = torch.full((1, blocks + 1), -1, dtype=torch.int32, device=gpu.device)
    pick(to_gpu(gpu, keys), to_gpu(gpu, np.array([4 * count], np.int32)), chosen, 4)
    assert chosen[0].tolist() == [*best, count, *[-1] * (blocks - len(best))]


def test_a_draft_heads_products(gpu, monkeypatch):
    """Pairs go in runs of two rows here, and the reduced vocabulary ends inside a tile."""
    monkeypatch.setattr("strata.gpu.ops.PAIRED_ROWS", 2)
    matrix, ranges = Matrix((random_tensor(WeightType.Q4_0, (56, 64), 0),)), (range(16), range(32, 56))
    gpu_ops, cpu_ops, _ = both(gpu, Inventory(matrices=[matrix]))
    first, streams = random(0, 3, 32), random(1, 3, 64)
    got = gpu_ops.multiply_pairs(to_gpu(gpu, first), to_gpu(gpu, streams), matrix)
    assert_same(got, cpu_ops.multiply_pairs(first, streams, matrix))
    want, whole = cpu_ops.score(x := cpu_ops.quantize(streams), matrix, ranges), cpu_ops.matmul(x, matrix)
    assert_same(gpu_ops.score(to_gpu(gpu, x), matrix, ranges), want)
    assert (want == whole).all(axis=0).tolist() == [True] * 16 + [False] * 16 + [True] * 24


def test_scoring_the_later_parts_of_a_matrix():
    matrix = Matrix(tuple(random_tensor(WeightType.Q4_0, (32, 64), seed) for seed in range(3)))
    ops = CpuOps(Inventory(matrices=[matrix]), capacity(), Workers(1), silent)
    x = ops.quantize(random(0, 2, 64))
    assert_same(ops.score(x, matrix, [range(64, 96)])[:, 64:], ops.matmul(x, matrix)[:, 64:])
