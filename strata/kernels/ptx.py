"""The NVIDIA instructions that Triton cannot spell, each with a plain form for AMD's GPUs and the interpreter.

No plain form sums along an axis. Triton may spread a new axis over threads, which is slow, and 3.6 miscompiles some.
"""

import triton
import triton.language as tl

from strata.kernels.launch import AMD, INTERPRETED

_INLINE = tl.constexpr(not (INTERPRETED or AMD))


@triton.jit
def dot4(a: tl.tensor, b: tl.tensor, total: tl.tensor, UNSIGNED: tl.constexpr = False) -> tl.tensor:
    """total + the dot product of two int32's bytes. They are signed, unless those of `a` are UNSIGNED."""
    if _INLINE:
        CODE: tl.constexpr = "dp4a.u32.s32 $0,$1,$2,$3;" if UNSIGNED else "dp4a.s32.s32 $0,$1,$2,$3;"
        total = tl.inline_asm_elementwise(CODE, "=r,r,r,r", [a, b, total], tl.int32, True, 1)
    else:
        for i in tl.static_range(4):
            total += (a >> 8 * i & 255 if UNSIGNED else a << 24 - 8 * i >> 24) * (b << 24 - 8 * i >> 24)
    return total


@triton.jit
def mma(weights: tl.tuple, codes: tl.tuple, totals: tl.tuple) -> tl.tuple:
    """`totals` plus each warp's product of 16 rows of weights and 8 rows of codes, all signed bytes.

    Every tensor has one element for each thread of the program. Thread 4g + q of a warp holds:

    codes    one or two quads of row g
    weights  for each of those, the matching quads of rows g and g + 8
    totals   int32: weight row g with code rows 2q and 2q + 1, then weight row g + 8 with them
    """
    if not _INLINE:
        totals = _plain_mma(weights, codes, totals)
    elif len(codes) == 1:
        totals = tl.inline_asm_elementwise(
            "mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {$0,$1,$2,$3},{$4,$5},{$6},{$7,$8,$9,$10};",
            "=r,=r,=r,=r,r,r,r,r,r,r,r",
            weights + codes + totals,
            (tl.int32,) * 4,
            False,
            1,
        )
    else:
        totals = tl.inline_asm_elementwise(
            "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {$0,$1,$2,$3},{$4,$5,$6,$7},{$8,$9},{$10,$11,$12,$13};",
            "=r,=r,=r,=r,r,r,r,r,r,r,r,r,r,r",
            weights + codes + totals,
            (tl.int32,) * 4,
            False,
            1,
        )
    return totals[0], totals[1], totals[2], totals[3]


@triton.jit
def _plain_mma(weights: tl.tuple, codes: tl.tuple, totals: tl.tuple) -> tl.tuple:
    """Gather each warp's quads into tiles, multiply those, and deal the products out to the threads again."""
    WARPS: tl.constexpr = codes[0].numel // 32
    if len(codes) == 1:  # tl.dot needs 32 bytes in a row
        zero = tl.zeros_like(codes[0])
        weights, codes = (weights[0], weights[1], zero, zero), (codes[0], zero)
    left = _bytes(tl.join(tl.join(weights[0], weights[1]), tl.join(weights[2], weights[3])))
    left = tl.permute(tl.reshape(left, (WARPS, 8, 4, 2, 2, 4)), 0, 3, 1, 4, 2, 5)  # [warp, half, g, quad, q, byte]
    right = _bytes(tl.join(codes[0], codes[1]))
    right = tl.permute(tl.reshape(right, (WARPS, 8, 4, 2, 4)), 0, 3, 2, 4, 1)  # [warp, quad, q, byte, g]
    products = tl.dot(tl.reshape(left, (WARPS, 16, 32)), tl.reshape(right, (WARPS, 32, 8)), out_dtype=tl.int32)
    by_thread = tl.permute(tl.reshape(products, (WARPS, 2, 8, 4, 2)), 0, 2, 3, 4, 1)  # [warp, g, q, code row, half]
    upper, lower = tl.split(tl.reshape(by_thread, (32 * WARPS, 2, 2)))
    parts = tl.split(upper) + tl.split(lower)
    return totals[0] + parts[0], totals[1] + parts[1], totals[2] + parts[2], totals[3] + parts[3]


@triton.jit
def _bytes(words: tl.tensor) -> tl.tensor:
    """int8, along a new last axis."""
    return (tl.expand_dims(words, -1) >> 8 * tl.arange(0, 4)).to(tl.int8)


@triton.jit
def pick4(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Byte i is the byte of (low, high) that nibble i of the selector names; with 8 added, that byte's sign."""
    zero = tl.zeros_like(selector)
    low, high = zero + low, zero + high
    if _INLINE:
        word = tl.inline_asm_elementwise("prmt.b32 $0,$1,$2,$3;", "=r,r,r,r", [low, high, selector], tl.int32, True, 1)
    else:
        word = zero
        for i in tl.static_range(4):
            named = selector >> 4 * i
            on_top = tl.where(named & 4 == 0, low, high) << (~named & 3) * 8
            word |= (on_top >> tl.where(named & 8 == 0, 24, 31) & 255) << 8 * i
    return word


@triton.jit
def blend4(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """`pick4` where nibble i of the selector is i or 4 + i, so that no byte moves. Its plain form is far shorter."""
    if _INLINE:
        word = pick4(low, high, selector)
    else:
        bits = selector >> 2 & 0x1111
        bits = (bits | bits << 8) & 0x00110011
        bits = (bits | bits << 4) & 0x01010101  # each in the byte that it decides
        word = low ^ (low ^ high) & bits * 255
    return word


@triton.jit
def shuffle(x: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """The f32 x of another thread of the same warp. Both tensors have one element for each thread of the program."""
    if _INLINE:
        x = tl.inline_asm_elementwise("shfl.sync.idx.b32 $0,$1,$2,31,-1;", "=r,r,r", [x, lane], tl.float32, False, 1)
    else:
        x = tl.gather(x, tl.arange(0, x.numel) // 32 * 32 + lane, 0)
    return x


@triton.constexpr_function
def _copy_to_shared(size: int) -> str:
    """Each thread copies 16 bytes at a time."""
    return f"""{{
        .shared .align 16 .b8 table[{size}]; .reg .b32 at, stride, to; .reg .b64 from; .reg .pred done;
        mov.u32 $0, table; mov.u32 at, %tid.x; shl.b32 at, at, 4; mov.u32 stride, %ntid.x;
        again: .pragma "nounroll"; setp.ge.u32 done, at, {size}; @done bra end;
        add.u32 to, $0, at; cvt.u64.u32 from, at; add.u64 from, from, $1; cp.async.ca.shared.global [to], [from], 16;
        mad.lo.u32 at, stride, 16, at; bra again;
        end: }}"""


@triton.jit
def fetch_table(words: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Start to copy COUNT int32 to shared memory, once in a kernel. The plain form leaves them where they are."""
    if _INLINE:
        words = tl.inline_asm_elementwise(_copy_to_shared(4 * COUNT), "=r,l", [words], tl.int32, False, 1)
    return words


@triton.jit
def await_table(table: tl.tensor) -> tl.tensor:
    """The table for `look_up`, once it has arrived. All threads of the program must call this."""
    if _INLINE:
        CODE: tl.constexpr = "cp.async.wait_all; bar.sync 0; mov.b32 $0,$1;"
        table = tl.inline_asm_elementwise(CODE, "=r,r", [table], tl.int32, False, 1)
    return table


@triton.jit
def look_up(table: tl.tensor, indices: tl.tensor, byte: tl.tensor, beyond: tl.tensor) -> tl.tensor:
    """The word that one byte of `indices` names, counted from `beyond` bytes into the table."""
    if _INLINE:  # one dp4a takes the byte, multiplies it by four and adds the rest
        CODE: tl.constexpr = "{.reg .b32 a; dp4a.u32.u32 a,$2,$3,$4; add.u32 a,a,$1; ld.shared.b32 $0,[a];}"
        zero = tl.zeros_like(indices)
        operands = [table, indices, zero + 4 << 8 * byte, zero + beyond]
        word = tl.inline_asm_elementwise(CODE, "=r,r,r,r,r", operands, tl.int32, True, 1)
    else:
        word = tl.load(table + ((indices >> 8 * byte & 255) + beyond // 4))
    return word


@triton.jit
def read(pointers: tl.tensor) -> tl.tensor:
    """An int32 that the kernel before this one wrote. A tl.load would move the pointers to another layout.

    They must depend on `wait_for_inputs`.
    """
    if _INLINE:
        word = tl.inline_asm_elementwise("ld.global.b32 $0,[$1];", "=r,l", [pointers], tl.int32, True, 1)
    else:
        word = tl.load(pointers)
    return word


@triton.jit
def _load_pair(pointers: tl.tensor) -> tl.tuple:
    """Two int32 in one load, since Triton's time to compile a kernel grows with its loads times its length."""
    pair = tl.load(pointers.to(tl.pointer_type(tl.int64)))
    return pair.to(tl.int32), (pair >> 32).to(tl.int32)


@triton.jit
def read4(pointers: tl.tensor) -> tl.tuple:
    """Like `read`, for four int32 from an address that is a multiple of 16."""
    if _INLINE:
        a, b, c, d = tl.inline_asm_elementwise(
            "ld.global.v4.b32 {$0,$1,$2,$3},[$4];", "=r,=r,=r,=r,l", [pointers], (tl.int32,) * 4, True, 1
        )
    else:
        a, b, c, d = _load_pair(pointers) + _load_pair(pointers + 2)
    return a, b, c, d


@triton.jit
def stream(pointers: tl.tensor, WORDS: tl.constexpr) -> tl.tuple:
    """Two or four int32 from an address that is a multiple of their size.

    They bypass L1, and L2 fetches the 256 bytes around them.
    """
    if not _INLINE:
        words: tl.tuple = ()
        for i in tl.static_range(0, WORDS, 2):
            words += _load_pair(pointers + i)
    elif WORDS == 2:
        words = tl.inline_asm_elementwise(
            "ld.global.cg.L2::256B.v2.b32 {$0,$1},[$2];", "=r,=r,l", [pointers], (tl.int32,) * 2, False, 1
        )
    else:
        words = tl.inline_asm_elementwise(
            "ld.global.cg.L2::256B.v4.b32 {$0,$1,$2,$3},[$4];", "=r,=r,=r,=r,l", [pointers], (tl.int32,) * 4, False, 1
        )
    return words


@triton.jit
def instruct(instructions: tl.constexpr) -> tl.tensor:
    """Instructions without operands, which no access to memory is moved across. Returns a 0 that follows them."""
    return tl.inline_asm_elementwise(instructions + " mov.b32 $0,0;", "=r,~{memory}", [], tl.int32, False, 1)


@triton.jit
def thread_zero() -> tl.tensor:
    """0, but the assembler takes it to differ between threads. What depends on it stays in their own registers."""
    zero = 0
    if _INLINE:
        CODE: tl.constexpr = "mov.b32 $0,%lanemask_eq; popc.b32 $0,$0; sub.s32 $0,$0,1;"
        zero = tl.inline_asm_elementwise(CODE, "=r", [], tl.int32, False, 1)
    return zero


@triton.jit
def whole_register(x: tl.tensor) -> tl.tensor:
    """A uint16 as a uint32, and any other type as it is. The assembler would pack two of the former into a register."""
    if _INLINE and x.dtype == tl.uint16:
        x = tl.inline_asm_elementwise("cvt.u32.u16 $0,$1;", "=r,h", [x], tl.uint32, True, 1)
    return x


@triton.jit
def warm_line(pointer: tl.tensor) -> None:
    """A hint to bring this address into L2."""
    if _INLINE:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointer], tl.int32, False, 1)
