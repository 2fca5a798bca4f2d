"""Choosing each row's experts, and running them."""

import numpy as np

from strata.cpu.activations import Deferred
from strata.cpu.arithmetic import Array, activate, exp, fixed, ordered, unfixed
from strata.cpu.matmul import multiply
from strata.cpu.weights import DecodedSlabs
from strata.cpu.workers import Workers
from strata.ops import Experts, Matrix, Quantized


def route(scores: Array, top_k: int) -> tuple[Array, Array]:
    """int32 choices and f32 gates, [rows, top_k]: the best experts, best first, and the softmax of their scores."""
    choices = (~ordered(scores)).argsort(kind="stable")[:, :top_k]
    chosen = scores[np.arange(len(scores))[:, None], choices]
    weights = exp(chosen - chosen[:, :1])
    return choices.astype(np.int32), weights / unfixed(np.add.reduce(fixed(weights), axis=1, keepdims=True))


class ExpertRunner:
    """Computes routes on numpy. A route is one row's use of one expert, and has an output row of its own."""

    def __init__(self, workers: Workers, decoded: DecodedSlabs) -> None:
        self.hits = self.misses = 0
        self._workers = workers
        self._decoded = decoded

    def holds(self, experts: Experts, expert: int) -> bool:
        return self._decoded.slabs(experts.down, expert)[0] in self._decoded

    def run(self, x: Quantized[Array] | Deferred, experts: Experts, rows: Array, choices: Array) -> Array:
        """f32 [routes, width]: route i is expert choices[i] applied to row rows[i], without `down`'s bias."""
        by_expert: dict[int, list[int]] = {}
        for index, expert in enumerate(choices.tolist()):
            by_expert.setdefault(expert, []).append(index)
        found = sum(self.holds(experts, expert) for expert in by_expert)
        self.hits, self.misses = self.hits + found, self.misses + len(by_expert) - found

        order: list[int] = []  # of the routes: each expert's in turn
        places: dict[int, range] = {}
        for expert, routes in sorted(by_expert.items(), key=lambda item: -len(item[1])):  # so the short tasks come last
            places[expert] = range(len(order), len(order) + len(routes))
            order += routes

        gate_up = self._apply(experts.gate_up, x, places, rows[order].tolist())
        if experts.gate_up.bias:
            for expert, place in places.items():
                gate_up[place.start : place.stop] += experts.gate_up.bias.values[expert]
        width = experts.down.inputs
        hidden = self._workers.map_rows(lambda x: activate(x[:, :width], x[:, width:], experts.activation), gate_up)
        del gate_up
        outputs = self._apply(experts.down, Deferred(hidden), places)
        if order == sorted(order):
            return outputs
        unsorted = np.empty_like(outputs)
        unsorted[order] = outputs
        return unsorted

    def _apply(
        self, matrix: Matrix, x: Quantized[Array] | Deferred, places: dict[int, range], sources: list[int] | None = None
    ) -> Array:
        blocks = [(place, self._decoded.slabs(matrix, expert)) for expert, place in places.items()]
        return multiply(x, blocks, matrix.outputs, self._decoded, self._workers, sources)
