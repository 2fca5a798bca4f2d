"""Matrix products: a task for each slab of weights, done by helper processes, by threads or by the caller alone."""

from collections.abc import Sequence

import numpy as np

from strata import numerics
from strata.cpu.arithmetic import Array, const, f32
from strata.cpu.products import Product, Task
from strata.cpu.weights import DecodedSlabs, Slab
from strata.cpu.workers import Workers
from strata.ops import Quantized
from strata.quant.schemes import SCHEMES, WIDE, Scheme

_LEAST_SHARED = 1 << 16  # weights in a slab. Handing over a smaller one would take longer than multiplying by it


def multiply(
    x: Quantized[Array],
    blocks: Sequence[tuple[slice, Slab]],
    outputs: int,
    decoded: DecodedSlabs,
    workers: Workers,
    sources: list[int] | None = None,
) -> Array:
    """f32 [rows, outputs], where each block is some rows times one slab. Row i is made from row sources[i] of x."""
    rows = len(x.units if sources is None else sources)
    factors: list[Array] = []
    tasks: list[tuple[Task, Slab]] = []
    forms: dict[tuple[bool, bool], int] = {}  # the index in `factors` of each that is needed
    tensor, form, largest = None, 0, 0
    for which, slab in blocks:
        if slab.tensor is not tensor:
            tensor, scheme = slab.tensor, SCHEMES[slab.tensor.type]
            form = forms.setdefault((scheme is WIDE, scheme.fine), len(forms))
            if form == len(factors):
                factors.append(_as_floats(x, scheme))
            largest = max(largest, slab.rows * tensor.shape[-1])
        start, stop, _ = which.indices(rows)
        tasks.append(((form, start, stop, slab.column), slab))
    product = Product(factors, sources, np.empty((rows, outputs), f32))

    def work(task: tuple[Task, Slab]) -> None:
        product.compute(task[0], decoded.get(task[1]), workers.scratch())

    if len(tasks) == 1 or largest < _LEAST_SHARED:
        for task in tasks:
            work(task)
        return product.out
    handles = decoded.handles
    if decoded.processes and (shared := [(task, handles[slab]) for task, slab in tasks if slab in handles]):
        decoded.processes.compute(product, shared)
        tasks = [task for task in tasks if task[1] not in handles] if len(shared) < len(tasks) else []
    workers.map(work, tasks)
    return product.out


def _as_floats(x: Quantized[Array], scheme: Scheme) -> Array:
    """One of `Product.factors`."""
    if scheme is WIDE:
        planes = x.wide.astype(f32)
        return np.concatenate([planes[:, 0] * const(256.0) + planes[:, 1], x.units[:, 1:]], axis=1, dtype=np.float64)
    codes = x.codes
    if scheme.fine:
        codes = x.rests.astype(f32)
        codes *= const(1 / numerics.FINE)
        codes += x.codes
    return np.concatenate([codes, x.scales, x.sums.reshape(len(codes), -1), x.units[:, :1]], axis=1, dtype=f32)
