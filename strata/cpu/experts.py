"""Routing, the experts themselves and the mixing of their outputs."""

import numpy as np

from strata.cpu.arithmetic import Array, best, exp, f32, fixed, unfixed
from strata.cpu.matmul import multiply
from strata.cpu.operands import swiglu, take_rows
from strata.cpu.weights import DecodedSlabs, slabs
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
        order = np.argsort(choices)
        used, starts, counts = (
            array.tolist() for array in np.unique(choices[order], return_index=True, return_counts=True)
        )
        runs = sorted(zip(counts, used, starts, strict=True), reverse=True)  # the busiest first, to finish together
        found = sum(slabs(experts.down, expert)[0] in self._decoded for expert in used)
        self.hits, self.misses = self.hits + found, self.misses + len(used) - found

        def apply(matrix: Matrix, x: Operand[Array]) -> Array:
            blocks = [
                (slice(start, start + count), slab) for count, expert, start in runs for slab in slabs(matrix, expert)
            ]
            return multiply(x, blocks, matrix.outputs, self._decoded, self._workers)

        routed = apply(experts.down, swiglu(apply(experts.gate_up, take_rows(x, rows[order]))))
        return np.asarray(routed[np.argsort(order)])
