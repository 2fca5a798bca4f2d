"""The kernels that work a row at a time, against numpy: quantizing, norms and routing."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from strata.cpu import experts
from strata.cpu.activations import quantize_activations
from strata.cpu.arithmetic import normalize
from strata.kernels import activations as kernels
from strata.kernels.moe import routing
from tests.property.support import activations, assert_same, examples, seeds, to_gpu

widths = st.integers(1, 700)


@examples(8)
@given(seed=seeds, width=widths)
@example(seed=0, width=2560)
def test_quantize(gpu, seed, width):
    x = activations(seed, (9, width), huge=3e37)
    assert_same(kernels.quantize_activations(to_gpu(gpu, x)), quantize_activations(x))


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_non_finite_value_spoils_its_row_and_no_other(gpu, bad):
    x, norm_weight = activations(0, (3, 128), huge=1), np.ones(128, np.float32)
    x[1, 70] = bad
    on_device = to_gpu(gpu, x)
    with np.errstate(all="ignore"):
        results = [
            quantize_activations(x),
            quantize_activations(normalize(x, norm_weight, 1e-6)),
        ]
        results += [kernels.quantize_activations(on_device), kernels.glu(on_device, "silu")]
        results += [kernels.add_norm(None, on_device, 1.0, to_gpu(gpu, norm_weight), 1e-6)[1]]
    for result in results:
        assert np.isfinite(result.units.tolist()).tolist() == [[True, True], [False, False], [True, True]]


@examples(8)
@given(seed=seeds, count=st.integers(1, 70), top_k=st.integers(1, 10), rows=st.sampled_from([1, 5, 9]))
@example(seed=0, count=512, top_k=10, rows=9)
@example(seed=0, count=37, top_k=10, rows=8)
def test_route(gpu, seed, count, top_k, rows):
    scores, top_k = activations(seed, (9, count))[-rows:], min(top_k, count)
    routes = routing.route(to_gpu(gpu, scores), to_gpu(gpu, np.arange(rows, dtype=np.int32)), top_k, listed=True)
    routing.weigh(to_gpu(gpu, scores), routes)
    choices, gates = experts.route(scores, top_k)
    assert_same((routes.choices, routes.gates), (choices, gates))
    assert choices.tolist() == np.argsort(-scores, axis=1, kind="stable")[:, :top_k].tolist()
    np.testing.assert_allclose(gates.sum(axis=1), 1, rtol=1e-6)
    for expert, (listed, length) in enumerate(zip(routes.lists.tolist(), routes.counts.tolist(), strict=True)):
        assert sorted(listed[:length]) == np.flatnonzero(choices == expert).tolist()
        if 1 < rows <= 8:
            own = listed[:length]
            wanted = [-1 if index % 2 else [*own, 0][index + 1] for index in range(length)]
            assert routes.partners.ravel()[own].tolist() == wanted


@pytest.mark.parametrize("rows", [2, 9])
def test_routes_stay_in_bounds_on_nan(gpu, rows):
    scores = np.full((rows, 5), -1, np.int32).view(np.float32)
    with np.errstate(all="ignore"):
        routes = routing.route(to_gpu(gpu, scores), to_gpu(gpu, np.zeros(rows, np.int32)), 3, listed=True)
    assert routes.choices.tolist() == [[0, 1, 2]] * rows


def test_padding_gets_no_expert(gpu):
    scores, positions = np.arange(15, dtype=np.float32).reshape(3, 5), np.array([7, -1, -1], np.int32)
    routes = routing.route(to_gpu(gpu, scores), to_gpu(gpu, positions), 2, listed=True)
    assert routes.choices.tolist() == [[4, 3], [-1, -1], [-1, -1]]
    assert routes.counts.tolist() == [0, 0, 0, 1, 1]


@examples(8)
@given(seed=seeds, count=st.integers(2, 40), rows=st.integers(1, 30), size=st.sampled_from([8, 16]))
def test_blocks_hold_each_route_once(gpu, seed, count, rows, size):
    scores = np.random.default_rng(seed).standard_normal((rows, count), np.float32) + np.arange(count, dtype=np.float32)
    routes = routing.route(to_gpu(gpu, scores), to_gpu(gpu, np.zeros(rows, np.int32)), 2, listed=True)
    lists, choices, found = routes.lists.ravel().tolist(), routes.choices.ravel().tolist(), []
    runs_before = 0
    for expert, first, length, runs in routing.in_blocks(routes, size).blocks.tolist():
        found += (own := lists[first : first + length] if length else [])
        assert not length or runs == runs_before
        runs_before += -(-length // 8)
        assert length <= size and [choices[route] for route in own] == [expert] * length
    assert sorted(found) == list(range(2 * rows))
