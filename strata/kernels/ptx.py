"""The NVIDIA instructions that Triton cannot spell, each with a plain form for the interpreter and other GPUs."""

import torch
import triton
import triton.language as tl

from strata.kernels.launch import INTERPRETED

_INLINE = tl.constexpr(not INTERPRETED and torch.version.hip is None)


@triton.jit
def dot4(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + the dot product of two int32's signed bytes."""
    if _INLINE:
        total = tl.inline_asm_elementwise("dp4a.s32.s32 $0,$1,$2,$3;", "=r,r,r,r", [a, b, total], tl.int32, True, 1)
    else:
        lifts = 8 * tl.arange(0, 4)
        total += tl.sum((tl.expand_dims(a, -1) << lifts >> 24) * (tl.expand_dims(b, -1) << lifts >> 24), -1)
    return total


@triton.jit
def pick4(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Byte i is the byte of (low, high) that nibble i of the selector names; with 8 added, that byte's sign."""
    zero = tl.zeros_like(selector)
    low, high = zero + low, zero + high
    if _INLINE:
        word = tl.inline_asm_elementwise("prmt.b32 $0,$1,$2,$3;", "=r,r,r,r", [low, high, selector], tl.int32, True, 1)
    else:
        places = tl.arange(0, 4)
        named = tl.expand_dims(selector, -1) >> 4 * places & 15
        source = tl.where(named & 4 == 0, tl.expand_dims(low, -1), tl.expand_dims(high, -1)) << (~named & 3) * 8
        word = tl.sum((source >> tl.where(named < 8, 24, 31) & 255) << 8 * places, -1)
    return word


@triton.jit
def gather(words: tl.tensor, index: tl.tensor) -> tl.tensor:
    """words[index], of int32 that no running kernel writes. A tl.load would move the indices to another layout."""
    if _INLINE:
        word = tl.inline_asm_elementwise("ld.global.nc.b32 $0,[$1];", "=r,l", [words + index], tl.int32, True, 1)
    else:
        word = tl.load(words + index)
    return word


@triton.jit
def read(pointers: tl.tensor) -> tl.tensor:
    """Like `gather`, for what the kernel before this one wrote. The pointers must depend on `await_turn`."""
    if _INLINE:
        word = tl.inline_asm_elementwise("ld.global.b32 $0,[$1];", "=r,l", [pointers], tl.int32, True, 1)
    else:
        word = tl.load(pointers)
    return word


@triton.jit
def read4(pointers: tl.tensor) -> tl.tuple:
    """Like `read`, for four int32 from an address that is a multiple of 16."""
    if _INLINE:
        a, b, c, d = tl.inline_asm_elementwise(
            "ld.global.v4.b32 {$0,$1,$2,$3},[$4];", "=r,=r,=r,=r,l", [pointers], (tl.int32,) * 4, True, 1
        )
    else:
        a, b, c, d = tl.load(pointers), tl.load(pointers + 1), tl.load(pointers + 2), tl.load(pointers + 3)
    return a, b, c, d


@triton.jit
def instruct(instructions: tl.constexpr) -> tl.tensor:
    """Instructions without operands, which no access to memory is moved across. Returns a 0 that follows them."""
    return tl.inline_asm_elementwise(instructions + " mov.b32 $0,0;", "=r,~{memory}", [], tl.int32, False, 1)


@triton.jit
def warm_line(pointer: tl.tensor) -> None:
    """A hint to bring this address into L2."""
    if _INLINE:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointer], tl.int32, False, 1)
