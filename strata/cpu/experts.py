"""Choosing each row's experts, and running them."""

from itertools import accumulate, pairwise

import numpy as np

from strata.cpu.activations import quantize_activations, take_rows
from strata.cpu.arithmetic import Array, activate, best, exp, f32, fixed, unfixed
from strata.cpu.matmul import multiply
from strata.cpu.weights import DecodedSlabs, slabs
from strata.cpu.workers import Workers
from strata.ops import Experts, Matrix, Quantized

_BUSY_ROUTES = 16


def route(scores: Array, top_k: int) -> tuple[Array, Array]:
    """int32 choices and f32 gates, [rows, top_k]: the best experts, best first, and the softmax of their scores."""
    choices = best(scores, top_k)
    chosen = np.take_along_axis(scores, choices, axis=1)
    weights = exp(chosen - chosen[:, :1])
    return choices.astype(np.int32), weights / unfixed(fixed(weights).sum(axis=1, keepdims=True))


class ExpertRunner:
    """Computes routes on numpy. A route is one row's use of one expert, and has an output row of its own."""

    def __init__(self, workers: Workers, decoded: DecodedSlabs) -> None:
        self.hits = self.misses = 0
        self._workers = workers
        self._decoded = decoded

    def holds(self, experts: Experts, expert: int) -> bool:
        return slabs(experts.down, expert)[0] in self._decoded

    def run(self, x: Quantized[Array], experts: Experts, rows: Array, choices: Array) -> Array:
        """f32 [routes, width]: route i is expert choices[i] applied to row rows[i], without `down`'s bias."""
        groups = [(expert, np.flatnonzero(choices == expert)) for expert in np.unique(choices).tolist()]
        groups.sort(key=lambda group: -len(group[1]))  # the busiest first, so that the threads finish together
        found = sum(self.holds(experts, expert) for expert, _ in groups)
        self.hits, self.misses = self.hits + found, self.misses + len(groups) - found
        out = np.empty((len(rows), experts.down.outputs), f32)

        def work(bundle: list[tuple[int, Array]]) -> None:
            routes = np.concatenate([routes for _, routes in bundle])
            gate_up = self._apply(experts.gate_up, take_rows(x, rows[routes]), bundle)
            if experts.gate_up.bias:
                gate_up += experts.gate_up.bias.values[choices[routes]]
            gate, up = np.hsplit(gate_up, 2)
            out[routes] = self._apply(
                experts.down, quantize_activations(activate(gate, up, experts.activation)), bundle
            )

        # With many routes, each expert is a thread's task. With few, the threads split each product instead.
        busy = len(rows) >= _BUSY_ROUTES * len(groups) and len(groups) >= self._workers.threads
        self._workers.map(work, [[group] for group in groups] if busy else [groups])
        return out

    def _apply(self, matrix: Matrix, x: Quantized[Array], bundle: list[tuple[int, Array]]) -> Array:
        """x has each expert's rows in turn."""
        bounds = pairwise(accumulate((len(routes) for _, routes in bundle), initial=0))
        blocks = [
            (slice(*rows), slab)
            for (expert, _), rows in zip(bundle, bounds, strict=True)
            for slab in slabs(matrix, expert)
        ]
        return multiply(x, blocks, matrix.outputs, self._decoded, self._workers)
