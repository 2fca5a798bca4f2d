"""The kernels that work a row at a time, against numpy: operands, norms, routing and mixing."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from strata.cpu import experts, operands
from strata.cpu.arithmetic import normalize
from strata.kernels import operands as kernels
from strata.kernels import routing
from tests.property.support import activations, assert_same, examples, seeds, to_card

widths = st.integers(1, 700)


@examples(8)
@given(seed=seeds, width=widths)
@example(seed=0, width=2560)
def test_operand(card, seed, width):
    x = activations(seed, (9, width), huge=3e37)
    assert_same(kernels.make_operand(to_card(card, x)), operands.make_operand(x))


@examples(8)
@given(seed=seeds, width=widths)
@example(seed=0, width=640)
def test_swiglu(card, seed, width):
    x = activations(seed, (9, 2 * width), huge=1e15)
    with np.errstate(over="ignore"):
        assert_same(kernels.swiglu(to_card(card, x)), operands.swiglu(x))


@examples(8)
@given(seed=seeds, width=widths, first=st.booleans(), epsilon=st.sampled_from([1e-6, 1e-5, 1.0]))
@example(seed=0, width=1024, first=False, epsilon=1e-6)
def test_add_norm(card, seed, width, first, epsilon):
    x, y = activations(seed, (9, width), huge=1e37), activations(seed + 8, (9, width))
    gains, scale, epsilon = activations(1, (1, width))[0], np.float32(0.22), np.float32(epsilon)
    total = y * scale if first else x + y * scale
    got = kernels.add_norm(
        None if first else to_card(card, x), to_card(card, y), float(scale), to_card(card, gains), float(epsilon)
    )
    assert_same(got, (total, operands.make_operand(normalize(total, gains, epsilon))))


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_non_finite_value_spoils_its_row_and_no_other(card, bad):
    x, gains = activations(0, (3, 128), huge=1), np.ones(128, np.float32)
    x[1, 70] = bad
    on_card = to_card(card, x)
    with np.errstate(all="ignore"):
        results = [operands.make_operand(x), operands.swiglu(x), operands.make_operand(normalize(x, gains, 1e-6))]
        results += [kernels.make_operand(on_card), kernels.swiglu(on_card)]
        results += [kernels.add_norm(None, on_card, 1.0, to_card(card, gains), 1e-6)[1]]
    for operand in results:
        assert np.isfinite(operand.units.tolist()).tolist() == [[True, True], [False, False], [True, True]]


@examples(8)
@given(seed=seeds, count=st.integers(1, 70), top_k=st.integers(1, 10))
@example(seed=0, count=512, top_k=10)
def test_route(card, seed, count, top_k):
    scores, top_k = activations(seed, (9, count)), min(top_k, count)
    routes = routing.route(to_card(card, scores), to_card(card, np.arange(9, dtype=np.int32)), top_k, listed=True)
    choices, gates = experts.route(scores, top_k)
    assert_same((routes.choices, routes.gates), (choices, gates))
    assert choices.tolist() == np.argsort(-scores, axis=1, kind="stable")[:, :top_k].tolist()
    np.testing.assert_allclose(gates.sum(axis=1), 1, rtol=1e-6)
    for expert, (listed, length) in enumerate(zip(routes.lists.tolist(), routes.counts.tolist(), strict=True)):
        assert sorted(listed[:length]) == np.flatnonzero(choices == expert).tolist()


def test_routes_stay_in_bounds_on_nan(card):
    scores = np.full((2, 5), -1, np.int32).view(np.float32)
    with np.errstate(all="ignore"):
        routes = routing.route(to_card(card, scores), to_card(card, np.zeros(2, np.int32)), 3, listed=True)
    assert routes.choices.tolist() == [[0, 1, 2]] * 2


def test_padding_gets_no_expert(card):
    scores, positions = np.arange(15, dtype=np.float32).reshape(3, 5), np.array([7, -1, -1], np.int32)
    routes = routing.route(to_card(card, scores), to_card(card, positions), 2, listed=True)
    assert routes.choices.tolist() == [[4, 3], [-1, -1], [-1, -1]]
    assert routes.counts.tolist() == [0, 0, 0, 1, 1]


@examples(8)
@given(seed=seeds, count=st.integers(2, 40), rows=st.integers(1, 30), size=st.sampled_from([8, 16]))
def test_blocks_hold_each_route_once(card, seed, count, rows, size):
    scores = np.random.default_rng(seed).standard_normal((rows, count), np.float32) + np.arange(count, dtype=np.float32)
    routes = routing.route(to_card(card, scores), to_card(card, np.zeros(rows, np.int32)), 2, listed=True)
    lists, choices, found = routes.lists.ravel().tolist(), routes.choices.ravel().tolist(), []
    for expert, first, length in routing.in_blocks(routes, size).blocks.tolist():
        found += (own := lists[first : first + length] if length else [])
        assert length <= size and [choices[route] for route in own] == [expert] * length
    assert sorted(found) == list(range(2 * rows))


@examples(5)
@given(seed=seeds, width=widths, top_k=st.integers(1, 10))
@pytest.mark.parametrize("with_shared", [False, True])
def test_combine(card, with_shared, seed, width, top_k):
    routed, gates = activations(seed, (3 * top_k, width)), np.random.default_rng(seed).random((3, top_k), np.float32)
    shared, scores = activations(seed + 1, (3, width)) if with_shared else None, activations(seed, (3, 5), huge=30)
    got = routing.combine(*(part if part is None else to_card(card, part) for part in (routed, gates, shared, scores)))
    with np.errstate(over="ignore"):
        assert_same(got, experts.combine(routed.reshape(3, top_k, width), gates, shared, scores))
