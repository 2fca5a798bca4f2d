"""A shorter way from a launch's arguments to its compiled kernel. A step outside the graphs has thousands of them."""

from collections.abc import Hashable
from typing import Any


class Dispatcher:
    """For one device. Triton's own binder tells which compiled kernel the arguments need.

    Only the first launch of each goes through `JITFunction.run`. That takes about twice as long, since it reads
    Triton's settings, turns the options into text, and checks every global that the kernel uses.
    """

    def __init__(self, device: int) -> None:
        self._device = device
        self._compiled: dict[Hashable, Any] = {}

    def run(self, kernel: Any, grid: tuple[int, ...], args: tuple[object, ...], named: dict[str, object]) -> None:
        bind = kernel.device_caches[self._device][-1]
        arguments, specialization, options = bind(*args, **named)
        if compiled := self._compiled.get(key := (kernel.fn, *specialization, *options.items())):
            compiled[(*grid, 1, 1)](*arguments.values())
        else:
            compiled = kernel.run(*args, **named, grid=grid, warmup=False)
            self._compiled[key] = compiled.result() if hasattr(compiled, "result") else compiled
