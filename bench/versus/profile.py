"""Where the GPU's time goes, by kernel, from torch's profiler.

Kernels overlap, and one that starts early spends part of its life waiting. So each is charged only the time by which
it ends later than all that ended before it. Gaps are left out, since the profiler slows the launches.
"""

from collections import Counter
from contextlib import contextmanager


@contextmanager
def tracing():
    """Yield a list that holds each kernel's (name, start, end), in microseconds, once the block has ended."""
    import torch

    kernels = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        yield kernels
        torch.cuda.synchronize()
    origin = (trace := profiler.profiler.kineto_results).trace_start_ns()
    for event in trace.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA:
            start = event.start_ns() - origin
            kernels.append((event.name(), start / 1000, (start + event.duration_ns()) / 1000))


def charges(kernels, steps):
    """[microseconds, launches] a step for each of Strata's kernels, and for torch's together."""
    times, launches, reached = Counter(), Counter(), min(start for _, start, _ in kernels)
    for name, start, end in sorted(kernels, key=lambda kernel: kernel[2]):
        own = name[1:] if name.startswith("_") else "torch"
        times[own] += end - max(start, reached)
        launches[own] += 1
        reached = end
    return {name: [time / steps, launches[name] / steps] for name, time in times.most_common()}
