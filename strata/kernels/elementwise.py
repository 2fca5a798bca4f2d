"""Elementwise operations on f32 arrays of up to three axes, with any strides and numpy's broadcasting."""

from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.arithmetic import activate, sigmoid, soft_cap
from strata.kernels.launch import cdiv, launch
from strata.kernels.pdl import wait_for_inputs
from strata.ops import Activation

Operation = Literal["add", "multiply", "sigmoid", "soft_cap"] | Activation

_BLOCK = 1024
_SIZES = ["count", "middle", "last", "x0", "x1", "x2", "y0", "y1", "y2"]


def elementwise(operation: Operation, x: Tensor, y: Tensor | float = 1.0, *, in_place: bool = False) -> Tensor:
    """For an activation, x is the gate and y the up. Only a contiguous x can be changed `in_place`."""
    other, number = None, 0.0
    if isinstance(y, Tensor):
        x, other = torch.broadcast_tensors(x, y)
    else:
        number = float(y)
    out = x if in_place else x.new_empty(x.shape)
    missing = (0,) * (3 - x.ndim)
    sizes = out.numel(), *(1, *x.shape)[-2:], *missing, *x.stride(), *missing, *(x if other is None else other).stride()
    launch(_elementwise, (cdiv(out.numel(), _BLOCK),), out, x, other, number, *sizes, OP=operation, BN=_BLOCK)
    return out


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["x", "y"])
def _elementwise(
    out: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    number: tl.float32,
    count: tl.int32,
    middle: tl.int32,
    last: tl.int32,
    x0: tl.int64,
    x1: tl.int32,
    x2: tl.int32,
    y0: tl.int64,
    y1: tl.int32,
    y2: tl.int32,
    OP: tl.constexpr,
    BN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """x0 to y2 are the strides."""
    index = tl.program_id(0) * BN + tl.arange(0, BN)
    i, j, k, inside = index // last // middle, index // last % middle, index % last, index < count
    wait_for_inputs(PDL)
    a = tl.load(x + i * x0 + (j * x1 + k * x2), inside, 0.0)
    b = number if y is None else tl.load(y + i * y0 + (j * y1 + k * y2), inside, 0.0)
    if OP == "add":
        result = a + b
    elif OP == "multiply":
        result = a * b
    elif OP == "sigmoid":
        result = sigmoid(a)
    elif OP == "soft_cap":
        result = soft_cap(a, b)
    else:
        result = activate(a, b, OP)
    tl.store(out + index, result, inside)
