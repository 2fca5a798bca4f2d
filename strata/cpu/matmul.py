"""Matrix products: a task for each slab of weights, done by helper processes, by threads or by the caller alone."""

from collections.abc import Sequence

import numpy as np

from strata.cpu.activations import Deferred, Form, to_factors, unpack_factors
from strata.cpu.arithmetic import Array, f32
from strata.cpu.products import Task, multiply_slab
from strata.cpu.weights import LEAST_WEIGHTS, DecodedSlabs, Slab
from strata.cpu.workers import Workers
from strata.ops import Quantized

# Weights in a slab, times its rows of activations. Handing over less would take longer than multiplying. Cutting a
# matrix into slabs never leaves one so small.
_LEAST_SHARED = LEAST_WEIGHTS // 2


def multiply(
    x: Quantized[Array] | Deferred,
    blocks: Sequence[tuple[range, Sequence[Slab]]],
    outputs: int,
    decoded: DecodedSlabs,
    workers: Workers,
    sources: list[int] | None = None,
) -> Array:
    """f32 [rows, outputs], where each block is some rows times some slabs. Row i is made from row sources[i] of x."""
    first = blocks[0][1]  # the blocks are experts of one matrix, so their slabs are alike
    forms = [*{slab.form for slab in first}]
    out = np.empty((blocks[-1][0].stop, outputs), f32)
    arrays = [_factors(x, form, workers) for form in forms] + [out]
    tasks = [
        ((forms.index(slab.form), rows.start, rows.stop, slab.column), slab) for rows, slabs in blocks for slab in slabs
    ]

    def work(task: tuple[Task, Slab]) -> None:
        multiply_slab(arrays, sources, workers.scratch(), task[0], decoded.get(task[1]))

    if len(tasks) == 1 or first[0].weights * len(blocks[0][0]) < _LEAST_SHARED:
        for task in tasks:
            work(task)
        return out
    handles = decoded.handles
    if decoded.processes and (shared := [(task, handles[slab]) for task, slab in tasks if slab in handles]):
        decoded.processes.run(multiply_slab, arrays, sources, shared)
        if len(shared) == len(tasks):
            return out
        tasks = [task for task in tasks if task[1] not in handles]
    workers.map(work, tasks)
    return out


def _factors(x: Quantized[Array] | Deferred, form: Form, workers: Workers) -> Array:
    if isinstance(x, Deferred):
        return workers.map_rows(lambda rows: to_factors(rows, form), x.rows)
    return unpack_factors(x, form)
