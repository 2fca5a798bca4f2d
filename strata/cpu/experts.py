"""Routing, the experts themselves and the mixing of their outputs."""

import numpy as np

from strata.cpu.arithmetic import Array, best, exp, f32, fixed, unfixed
from strata.cpu.matmul import product
from strata.cpu.operands import swiglu, take_rows
from strata.cpu.weights import DecodedSlabs, Slab, slabs
from strata.cpu.workers import Workers
from strata.ops import Experts, Matrix, Operand


def route(scores: Array, top_k: int) -> tuple[Array, Array]:
    """int32 choices and f32 gates, [rows, top_k]: the best experts, best first, and the softmax of their scores."""
    choices = best(scores, top_k)
    chosen = np.take_along_axis(scores, choices, axis=1)
    weights = exp(chosen - chosen[:, :1])
    return choices.astype(np.int32), weights / unfixed(fixed(weights).sum(axis=1, keepdims=True))


def combine(routed: Array, gates: Array) -> Array:
    """From +0, add gates[:, r] * routed[:, r] for ranks r = 0, 1, ..., rounding each product first."""
    total = np.zeros((len(routed), routed.shape[-1]), f32)
    for rank in range(gates.shape[1]):
        total += gates[:, rank, None] * routed[:, rank]
    return total


class ExpertRunner:
    """Computes routes on numpy. A route is one row's use of one expert, and has an output row of its own."""

    def __init__(self, workers: Workers, decoded: DecodedSlabs) -> None:
        self.hits = self.misses = 0
        self._workers = workers
        self._decoded = decoded

    def run(self, x: Operand[Array], experts: Experts, rows: Array, choices: Array) -> Array:
        """f32 [routes, width]: route i is expert choices[i] applied to row rows[i]."""
        routes = {int(expert): np.flatnonzero(choices == expert) for expert in np.unique(choices)}
        found = sum(slabs(experts.down, expert)[0] in self._decoded for expert in routes)
        self.hits, self.misses = self.hits + found, self.misses + len(routes) - found
        hidden = swiglu(self._apply(experts.gate_up, x, rows, routes))
        return self._apply(experts.down, hidden, np.arange(len(rows)), routes)

    def _apply(self, matrix: Matrix, x: Operand[Array], rows: Array, routes: dict[int, Array]) -> Array:
        out = np.empty((len(rows), matrix.outputs), f32)

        def work(task: tuple[Slab, Array]) -> None:
            slab, mine = task
            out[mine, slab.column : slab.column + slab.rows] = product(
                take_rows(x, rows[mine]), self._decoded.get(slab)
            )

        busiest_first = sorted(routes.items(), key=lambda item: -len(item[1]))
        self._workers.each(work, [(slab, mine) for expert, mine in busiest_first for slab in slabs(matrix, expert)])
        return out
