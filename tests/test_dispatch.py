"""The dispatcher launches what Triton's own dispatch would. Compiled kernels are stand-ins, so no GPU is needed."""

import itertools
from types import SimpleNamespace
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from strata.kernels.dispatch import Dispatcher


def source(pair, optional, count, WIDTH: tl.constexpr):
    pass


def test_each_launch_gets_tritons_kernel_grid_and_arguments(monkeypatch):
    target, launches = GPUTarget("cuda", 90, 32), []
    driver = SimpleNamespace(get_current_device=lambda: 0, get_current_stream=int, get_current_target=lambda: target)
    for module in (triton.runtime.jit, triton.compiler.compiler):
        monkeypatch.setattr(module, "driver", SimpleNamespace(active=driver))

    def pretend_to_compile(kernel, key, signature, device, *_):
        compiled = kernel.device_caches[device][0][key] = object.__new__(CompiledKernel)
        compiled.module = compiled.function = compiled.packed_metadata = key
        compiled.launch_metadata = lambda *_: None
        compiled._run = lambda *given: launches.append([*map(repr, given)])
        compiled._init_handles = lambda: None
        return compiled

    monkeypatch.setattr(triton.JITFunction, "_do_compile", pretend_to_compile)
    monkeypatch.setattr(CompiledKernel, "__del__", lambda _: None, raising=False)
    kernel, dispatcher, floats = triton.JITFunction(source), Dispatcher(0), torch.arange(8.0)
    pairs = (floats, floats), (floats, floats[1:]), (floats.int(), floats), (floats + 1, floats)
    cases = [*itertools.product(pairs, (None, floats), (1, 16, 17, 19, 2**40), (2, 4), (1, 4), ((3,), (2, 5)))]
    with mock.patch.object(kernel, "run", wraps=kernel.run) as slow:
        for *args, width, warps, grid in cases:
            dispatcher.run(kernel, grid, tuple(args), {"WIDTH": width, "num_warps": warps})
    dispatched, launches[:] = launches[:], []
    for *args, width, warps, grid in cases:
        kernel.run(*args, WIDTH=width, num_warps=warps, grid=grid, warmup=False)
    assert dispatched == launches and len(launches) == len(cases)
    assert slow.call_count == len(kernel.device_caches[0][0]) < len(cases) / 2
