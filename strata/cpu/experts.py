"""Choosing each row's experts, and running them."""

import numpy as np

from strata.cpu.activations import quantize_activations
from strata.cpu.arithmetic import Array, activate, best, exp, f32, fixed, unfixed
from strata.cpu.matmul import multiply
from strata.cpu.weights import DecodedSlabs
from strata.cpu.workers import Workers
from strata.ops import Experts, Matrix, Quantized

_BLOCK_VALUES = 1 << 17  # of the hidden rows that a thread activates and quantizes at a time


def route(scores: Array, top_k: int) -> tuple[Array, Array]:
    """int32 choices and f32 gates, [rows, top_k]: the best experts, best first, and the softmax of their scores."""
    choices = best(scores, top_k)
    chosen = scores[np.arange(len(scores))[:, None], choices]
    weights = exp(chosen - chosen[:, :1])
    return choices.astype(np.int32), weights / unfixed(fixed(weights).sum(axis=1, keepdims=True))


class ExpertRunner:
    """Computes routes on numpy. A route is one row's use of one expert, and has an output row of its own."""

    def __init__(self, workers: Workers, decoded: DecodedSlabs) -> None:
        self.hits = self.misses = 0
        self._workers = workers
        self._decoded = decoded

    def holds(self, experts: Experts, expert: int) -> bool:
        return self._decoded.slabs(experts.down, expert)[0] in self._decoded

    def run(self, x: Quantized[Array], experts: Experts, rows: Array, choices: Array) -> Array:
        """f32 [routes, width]: route i is expert choices[i] applied to row rows[i], without `down`'s bias."""
        by_expert: dict[int, list[int]] = {}
        for index, expert in enumerate(choices.tolist()):
            by_expert.setdefault(expert, []).append(index)
        found = sum(self.holds(experts, expert) for expert in by_expert)
        self.hits, self.misses = self.hits + found, self.misses + len(by_expert) - found

        order: list[int] = []  # of the routes: each expert's in turn
        places: dict[int, slice] = {}
        for expert, routes in sorted(by_expert.items(), key=lambda item: -len(item[1])):  # so the short tasks come last
            places[expert] = slice(len(order), len(order) + len(routes))
            order += routes

        gate_up = self._apply(experts.gate_up, x, places, rows[order].tolist())
        if experts.gate_up.bias:
            for expert, place in places.items():
                gate_up[place] += experts.gate_up.bias.values[expert]
        hidden = self._activate(gate_up, experts)
        del gate_up
        out = np.empty((len(rows), experts.down.outputs), f32)
        out[order] = self._apply(experts.down, hidden, places)
        return out

    def _apply(
        self, matrix: Matrix, x: Quantized[Array], places: dict[int, slice], sources: list[int] | None = None
    ) -> Array:
        blocks = [(place, slab) for expert, place in places.items() for slab in self._decoded.slabs(matrix, expert)]
        return multiply(x, blocks, matrix.outputs, self._decoded, self._workers, sources)

    def _activate(self, gate_up: Array, experts: Experts) -> Quantized[Array]:
        width = gate_up.shape[1] // 2
        wide = not all(part.type.quantized for part in experts.down.parts)
        height = max(_BLOCK_VALUES // width, 1)

        def work(first: int) -> Quantized[Array]:
            block = gate_up[first : first + height]
            return quantize_activations(activate(block[:, :width], block[:, width:], experts.activation), wide=wide)

        blocks = self._workers.map(work, range(0, len(gate_up), height))
        return blocks[0] if len(blocks) == 1 else Quantized(*map(np.concatenate, zip(*blocks, strict=True)))
