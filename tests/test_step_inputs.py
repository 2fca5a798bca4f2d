"""A step can take embeddings and RoPE positions, and return hidden rows: the same bytes on every back end."""

from dataclasses import replace

import numpy as np
import pytest

from strata import Config, Engine
from strata.ops import SamplingParams, Span
from tests.conftest import COMPILED
from tests.property.test_promise import HEAD, HYBRID, MODEL

TOKENS, OTHERS = [5, 6, 7, 8, 9], [1, 2]
DELTAS = np.array([[0, 0, 0], [0, 0, 0], [0, -1, 0], [-2, 1, 40]], np.int32)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return MODEL.write(tmp_path_factory.mktemp("inputs") / "model.gguf")


def step(engine, tokens=TOKENS, **fields):
    """The outcome of the step's second span, so that its rows are not the first."""
    backend, pages = engine._loaded(), np.arange(2, dtype=np.int32)
    spans = [Span(OTHERS, 0, pages[:1]), Span(tokens, 0, pages[1:], slot=1, wants_logits=True, **fields)]
    return backend.sample(backend.launch(spans), spans).result()[1]


def opened(model, **settings):
    return Engine(model, Config(max_context=128, prefill=16, threads=1, spec=0, **settings))


def table_rows(engine, tokens):
    return engine._loaded()._ops.embed(engine._network.embedding, [Span(tokens, 0, None)])


@pytest.fixture(scope="module", params=["small", "hybrid"])
def oracle(request, small):
    with opened(small if request.param == "small" else HYBRID, device="cpu") as engine:
        yield engine


def test_embeddings_take_the_place_of_the_tables_rows(oracle):
    want, rows = step(oracle).logits, table_rows(oracle, TOKENS)
    assert step(oracle, embeddings={1: rows[1], 3: rows[3]}).logits.tobytes() == want.tobytes()
    changed = step(oracle, embeddings={3: rows[0]}).logits
    assert (changed != want).any(axis=1).tolist() == [False, False, False, True, True]
    if not oracle._network.inventory.ngrams:  # which go by the ids
        assert step(oracle, [5, 0, 7, 0, 9], embeddings={1: rows[1], 3: rows[3]}).logits.tobytes() == want.tobytes()


def test_only_m_rope_takes_positions_apart_from_the_caches(oracle):
    want, m_rope = step(oracle).logits, oracle._network.inventory.attention[0].sections is not None
    assert step(oracle, rope_deltas=0 * DELTAS).logits.tobytes() == want.tobytes()
    shifted = step(oracle, rope_deltas=DELTAS).logits
    assert (shifted != want).any(axis=1).tolist() == [False, False, m_rope, m_rope, m_rope]
    assert step(oracle, rope_deltas=DELTAS[[0, 1, 2, 3, 3]]).logits.tobytes() == shifted.tobytes()


def test_hidden_rows_times_the_head_are_the_logits(oracle):
    want, got, ops = step(oracle), step(oracle, wants_hidden=True), oracle._loaded()._ops
    assert want.hidden is None and got.hidden.dtype == np.float32
    logits = ops.matmul(ops.quantize(got.hidden), oracle._network.head)
    assert logits.tobytes() == got.logits.tobytes() == want.logits.tobytes()


def assert_equals_numpy(oracle, engine, *steps):
    fields = {"embeddings": dict(enumerate(table_rows(oracle, [3, 4]), 2)), "rope_deltas": DELTAS}
    for wants_hidden in steps:
        got, want = (step(runner, wants_hidden=wants_hidden, **fields) for runner in (engine, oracle))
        assert got.logits.tobytes() == want.logits.tobytes()
        assert not wants_hidden or got.hidden.tobytes() == want.hidden.tobytes()


def test_through_a_pipeline(cluster):
    with opened(HYBRID, device="cpu") as oracle, opened(HYBRID, devices="cpu,cpu") as engine:
        assert len(engine.stages) == 2
        assert_equals_numpy(oracle, engine, False, True)


def test_on_the_kernels(gpu, small):
    with opened(small, device="cpu") as oracle, opened(small, device="cuda") as engine:
        assert_equals_numpy(oracle, engine, True)


def test_logits_reach_the_host_in_pieces(gpu, small, monkeypatch):
    monkeypatch.setattr("strata.gpu.backend._HEAD_ROWS", 1)
    with opened(small, device="cpu") as oracle, opened(small, device="cuda", parallel=2) as engine:
        backend, pieces = engine._loaded(), []
        monkeypatch.setattr(backend, "_head", lambda x, head=backend._head: pieces.append(len(x.units)) or head(x))
        assert step(engine).logits.tobytes() == step(oracle).logits.tobytes()
    assert pieces == [2, 2, 1]


@pytest.mark.gpu
def test_beside_graphs_of_the_same_shape(oracle):
    with Engine(oracle.file.paths[0], replace(oracle.config, device="cuda")) as engine:
        assert_equals_numpy(oracle, engine, False, True)
        for fields in ({}, {"rope_deltas": DELTAS}):  # these are graphs
            assert step(engine, **fields).logits.tobytes() == step(oracle, **fields).logits.tobytes()


def test_the_last_layer_fetches_experts_only_for_rows_that_are_read(oracle, gpu):
    if oracle._network.inventory.ngrams and not COMPILED:
        pytest.skip("needs a CUDA GPU, since the interpreter would take a minute")
    last, pages = oracle._network.inventory.experts[-1], np.arange(2, dtype=np.int32)
    sampling = Span(TOKENS, 0, pages[:1], [SamplingParams(alternatives=4)])
    spans = [sampling, Span(OTHERS, 0, pages[1:], slot=1, wants_logits=True)]
    with opened(oracle.file.paths[0], device="cuda", expert_cache=3) as engine:
        backend, routed = engine._loaded(), {}
        place = backend._state.experts.place

        def watched(experts, routes, predicted=None):
            routed[experts.final] = (routes.choices >= 0).all(1).tolist()[:7]
            return place(experts, routes, predicted)

        backend._state.experts.place, backend._buckets = watched, ()  # a graph would not call it
        got, want = (each.sample(each.launch(spans), spans).result() for each in (backend, oracle._loaded()))
    assert got[0].choices == want[0].choices and got[1].logits.tobytes() == want[1].logits.tobytes()
    assert last.final and routed == {False: [True] * 7, True: [False] * 4 + [True] * 3}


def test_no_layer_is_final_beside_a_draft_head():
    parts = Engine(HYBRID, Config(device="cpu", mtp=HEAD))._network.inventory
    assert parts.experts and not any(part.final for part in (*parts.experts, *parts.attention))
