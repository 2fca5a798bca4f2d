"""The one place where kernels are launched."""

from typing import Any

import triton

INTERPRETED: bool = triton.knobs.runtime.interpret


def launch(
    kernel: Any, grid: tuple[int, ...], *args: object, warps: int = 4, stages: int = 1, **constants: object
) -> None:
    """Launch with IEEE arithmetic: no product is fused into a sum, and no subnormal is flushed."""
    kernel[grid](
        *args, **constants, num_warps=warps, num_stages=stages, enable_fp_fusion=False, enable_reflect_ftz=False
    )


def warps_for(elements: int, per_thread: int, most: int = 16) -> int:
    """For a tile whose size is a power of two."""
    return min(max(elements // (32 * per_thread), 1), most)
