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
from strata.kernels.dispatch import Dispatcher

INTERPRETED: bool = triton.knobs.runtime.interpret
AMD = torch.version.hip is not None  # ROCm's torch, which also calls its devices "cuda"

_KEEP_SUBNORMALS = {"allow_flush_denorm" if AMD else "enable_reflect_ftz": False}

_compiled: ContextVar[dict[Hashable, Any] | None] = ContextVar("compiled", default=None)
_recorded: ContextVar[dict[Hashable, str] | None] = ContextVar("recorded", default=None)
_dispatcher: ContextVar[Dispatcher | None] = ContextVar("dispatcher", default=None)
_dependent = ContextVar("dependent", default=False)


def launch(
    kernel: Any,
    grid: tuple[int, ...],
    *args: object,
    warps: int = 4,
    stages: int = 1,
    registers: int | None = None,
    **constants: object,
) -> None:
    """Launch with IEEE arithmetic: no product is fused into a sum, and no subnormal is flushed.

    A warp has 32 threads, also on RDNA. `registers` caps those of a thread, which only NVIDIA's compiler can do.
    """
    constants.update(_KEEP_SUBNORMALS, num_warps=warps, num_stages=stages, enable_fp_fusion=False)
    if registers and not AMD:
        constants["maxnreg"] = registers
    if not INTERPRETED and kernel.hash is None:
        _hash_in_order()
    if "PDL" in kernel.arg_names:
        constants["PDL"] = _dependent.get()
        if not AMD:
            constants["launch_pdl"] = constants["PDL"]
    if (recorded := _recorded.get()) is not None:
        recorded[_form(kernel, args, constants)] = kernel.fn.__name__
    if (compiled := _compiled.get()) is not None:
        if (form := _form(kernel, args, constants)) not in compiled:
            compiled[form] = kernel.run(*args, **constants, grid=grid, warmup=True)
    elif dispatcher := _dispatcher.get():
        dispatcher.run(kernel, grid, args, constants)
    else:
        kernel.run(*args, **constants, grid=grid, warmup=False)


@contextmanager
def dispatched_by(dispatcher: Dispatcher | None) -> Iterator[None]:
    token = _dispatcher.set(dispatcher)
    try:
        yield
    finally:
        _dispatcher.reset(token)


@contextmanager
def recording() -> Iterator[dict[Hashable, str]]:
    """Yields the forms of the block's launches, each with its kernel's name. An inner block keeps its own."""
    recorded: dict[Hashable, str] = {}
    token = _recorded.set(recorded)
    try:
        yield recorded
    finally:
        _recorded.reset(token)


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


def _form(kernel: Any, args: tuple[object, ...], constants: dict[str, object]) -> Hashable:
    """Launches of one form run the same compiled code."""
    return id(kernel), _specialization(args), *constants.values()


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
def warm_up(threads: int, progress: Progress) -> Iterator[dict[Hashable, Any]]:
    """Launches in the block do not run. Their kernels are compiled side by side, or read from Triton's disk cache.

    Yields the forms of the launches so far. After the block, each has its compiled kernel.
    """
    wanted: dict[Hashable, Any] = {}
    progress("Preparing kernels", 0, 1)
    token, pool = _compiled.set(wanted), ThreadPoolExecutor(threads, "strata-compile")
    try:
        # A garbage collection can crash another thread's parser.
        with collector_paused(), triton.AsyncCompileMode(pool) as mode:
            try:
                yield wanted
                for done, future in enumerate(mode.raw_futures):
                    progress("Preparing kernels", done, len(mode.raw_futures))
                    future.result()
            except BaseException:
                mode.raw_futures.clear()  # Ctrl-C must not wait for the queue
                raise
        wanted.update({form: entry.result() for form, entry in wanted.items() if hasattr(entry, "result")})
        kernels = set(wanted.values())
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


def cdiv(count: int, size: int) -> int:
    """For the host. Triton's is made for kernels too, and takes microseconds."""
    return -(-count // size)


def warps_for(elements: int, per_thread: int, most: int = 16) -> int:
    """For a tile whose size is a power of two."""
    return min(max(elements // (32 * per_thread), 1), most)


@cache
def multiprocessors(device: torch.device) -> int:
    """The interpreter runs one program at a time."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
