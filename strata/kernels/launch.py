"""The one place where kernels are launched."""

import gc
import importlib
import pkgutil
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import torch
import triton

from strata.formats.progress import Progress

INTERPRETED: bool = triton.knobs.runtime.interpret

_compiled: ContextVar[dict[Hashable, Any] | None] = ContextVar("compiled", default=None)
_dependent = ContextVar("dependent", default=False)


def launch(
    kernel: Any, grid: tuple[int, ...], *args: object, warps: int = 4, stages: int = 1, **constants: object
) -> None:
    """Launch with IEEE arithmetic: no product is fused into a sum, and no subnormal is flushed."""
    constants.update(num_warps=warps, num_stages=stages, enable_fp_fusion=False, enable_reflect_ftz=False)
    if not INTERPRETED and kernel.hash is None:
        _hash_in_order()
    if "PDL" in kernel.arg_names:
        constants["PDL"] = constants["launch_pdl"] = _dependent.get()
    if (compiled := _compiled.get()) is None:
        kernel.run(*args, **constants, grid=grid, warmup=False)
    elif (call := (id(kernel), _specialization(args), *constants.values())) not in compiled:
        compiled[call] = kernel.run(*args, **constants, grid=grid, warmup=True)


@contextmanager
def dependent_launch(wanted: bool) -> Iterator[None]:
    """In the block, a kernel that takes PDL starts while the one before it runs. See pdl.py; it needs sm_90."""
    token = _dependent.set(wanted)
    try:
        yield
    finally:
        _dependent.reset(token)


def _hash_in_order() -> None:
    """A kernel's key in Triton's disk cache depends on which of its helpers were hashed before it. Fix that order."""
    for module in pkgutil.walk_packages([str(Path(__file__).parent)], f"{__package__}."):
        for value in vars(importlib.import_module(module.name)).values():
            if isinstance(value, triton.JITFunction):
                value.cache_key  # noqa: B018


def _specialization(value: Any) -> Hashable:
    """All that could make Triton compile anew for an argument. Triton's own test takes ten times as long."""
    if isinstance(value, tuple):
        return tuple(map(_specialization, value))
    if isinstance(value, int):
        return value == 1, value % 16 == 0, value.bit_length() > 31
    return (value.dtype, value.data_ptr() % 16) if hasattr(value, "data_ptr") else type(value).__name__


def warming_up() -> bool:
    """Whether launches are only being compiled. Their outputs then hold garbage, and must not be read."""
    return _compiled.get() is not None


@contextmanager
def warm_up(threads: int, progress: Progress) -> Iterator[None]:
    """Launches in the block do not run. Their kernels are compiled side by side, or read from Triton's disk cache."""
    wanted: dict[Hashable, Any] = {}
    progress("Preparing kernels", 0, 1)
    token, pool = _compiled.set(wanted), ThreadPoolExecutor(threads, "strata-compile")
    try:
        # A garbage collection can crash another thread's parser.
        with collector_paused(), triton.AsyncCompileMode(pool) as mode:
            try:
                yield
                for done, future in enumerate(mode.raw_futures):
                    progress("Preparing kernels", done, len(mode.raw_futures))
                    future.result()
            except BaseException:
                mode.raw_futures.clear()  # Ctrl-C must not wait for the queue
                raise
        kernels = {entry.result() if hasattr(entry, "result") else entry for entry in wanted.values()}
        # Each signature's launcher is built by the C compiler, and cached too.
        list(pool.map(lambda kernel: triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata), kernels))
        for kernel in kernels:
            kernel.run  # noqa: B018  (reading it loads the kernel onto the GPU)
    finally:
        _compiled.reset(token)
        pool.shutdown(cancel_futures=True)
    progress("Preparing kernels", 1, 1)


@contextmanager
def collector_paused() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def warps_for(elements: int, per_thread: int, most: int = 16) -> int:
    """For a tile whose size is a power of two."""
    return min(max(elements // (32 * per_thread), 1), most)


@cache
def multiprocessors(device: torch.device) -> int:
    """The interpreter runs one program at a time."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
