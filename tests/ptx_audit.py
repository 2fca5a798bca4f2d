"""Compile every kernel for one GPU architecture, without a GPU, and print what came out as JSON.

    python -m tests.ptx_audit 80 86 89

Further architectures get only the kernels that took much shared memory on the first.

The back end runs as usual on host memory, under a driver that only names the target, with each launch turned into a
compilation. So the kernels are compiled with the arguments and options that they really get.
"""

import dataclasses
import functools
import json
import re
import sys
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from strata import Sampling
from strata.cpu.workers import Workers
from strata.formats.progress import silent
from strata.gpu.batch import Inputs, SamplerInputs
from strata.gpu.device import GpuDevice
from strata.gpu.ops import GpuOps
from strata.gpu.state import DeviceState
from strata.kernels.activations import Forms
from strata.kernels.launch import dependent_launch
from strata.kernels.sampling.advance import next_position, skip_accepted
from strata.kernels.sampling.sampler import sample
from strata.kernels.sampling.speculation import propose, verify
from strata.kernels.vision import rows as patch_rows
from strata.kernels.vision.attention import attend as attend_patches
from strata.ops import Attention, Convolution, Delay, Experts, Indexer, Inventory, Matrix, Sandwich, Span, Vector
from strata.ops.vision import Heads
from strata.quant.types import WeightType
from tests.property.test_attention import GEMMA, GPT_OSS
from tests.property.test_attention import layer as attention_layer
from tests.property.test_hybrid import delta_net
from tests.synthetic import capacity, random_tensor

MUCH_SHARED = 16 * 1024
KINDS_OF_TERM = {"BF16", "Q8_0", "IQ3_S", "Q6_K", "Q4_K", "Q2_K"}

# A float product or sum without a rounding mode may be fused by the assembler.
INEXACT = re.compile(
    r"\b(?:fma\.\S+|mad\.\S*f(?:16|32|64)\S*|\S+\.(?:approx|full|ftz)\S*|(?:add|sub|mul)\.f32\S*|(?:atom|red)\.\S*f32|\S*mma\S*\.f32\S*)"
)


def exercise(pdl=False):
    """Every operation on few rows and on many, with every weight type, KV format and place for experts."""
    matrices = [Matrix((random_tensor(kind, (64, 512), 0),)) for kind in WeightType]
    shapes = [(16, 8, 64, True, None), (24, 2, 256, False, np.ones((2, 256), np.float32))]
    attention = [
        Attention(
            heads=h,
            kv_heads=kv,
            width=w,
            scale=1,
            rates=np.ones(32, np.int64),
            interleaved=i,
            norm_weight=g,
            epsilon=1e-6,
        )
        for h, kv, w, i, g in shapes
    ]
    stacks = [
        Matrix((random_tensor(kind, (8, 512, inputs), 0),))
        for kind, inputs in ((WeightType.IQ3_S, 512), (WeightType.Q4_K, 256))  # a long step tiles these differently
    ]
    router, large = matrices[0], Matrix((random_tensor(WeightType.IQ3_S, (1024, 512), 0),))
    long = Matrix((random_tensor(WeightType.BF16, (16, 10240), 0),))
    down, up = (Matrix((random_tensor(WeightType.BF16, shape, 0),)) for shape in ((100, 512), (512, 96)))
    inventory = Inventory(
        [norm_weight := Vector(np.ones(512, np.float32))],
        matrices,
        [*matrices, large, long, down, up],
        [Experts(*stacks, 2, router) for _ in range(2)],
        attention,
    )
    *biased, capped = (
        dataclasses.replace(matrix, bias=Vector(np.ones((*matrix.parts[0].shape[:-2], matrix.outputs), np.float32)))
        for matrix in (*stacks, dataclasses.replace(large, soft_cap=30.0))
    )
    inventory.vectors += [matrix.bias for matrix in (*biased, capped)]
    inventory.matrices.append(capped)
    inventory.experts.append(clamped := Experts(*biased, 2, router, "clamped"))
    inventory.experts.append(scaled := Experts(*stacks, 2, router, "gelu", norm_weight))
    indexer = Indexer(heads=4, width=128, ratio=4, blocks=512, norm_weight=np.ones((2, 128), np.float32))
    attention[1] = dataclasses.replace(attention[1], gated=True, indexer=indexer, sections=(11, 11, 10))
    attention += [
        attention_layer(2, 8, 64, window=128, **GPT_OSS),
        attention_layer(2, 2, 256, 128, window=1024, **GEMMA),
        attention_layer(2, 8, 512, 256, keys_as_values=True, **GEMMA),
    ]
    inventory.stateful.append(recurrent := delta_net(16, 3, 128, 4, True))
    inventory.stateful.append(convolution := Convolution(np.ones((4, 512), np.float32), 3))
    inventory.stateful.append(delay := Delay(512))
    gpu, draw = GpuDevice("none", torch.device("cpu")), Sampling().params(0, [], 248320, 0)
    for limits in (capacity(), capacity(kv_bytes=2, drafts=3, expert_bytes=1 << 20, host_pages=2)):
        ops, inputs = (
            GpuOps(DeviceState(inventory, limits, gpu, Workers(1), silent), gpu, Workers(1)),
            Inputs(gpu, limits),
        )
        drawing = SamplerInputs(gpu, limits, 1).batch(1)
        for rows in (1, 40, 250):
            with dependent_launch(pdl and rows == 1):
                batch = inputs.batch(inputs.send([Span([0] * rows, 0, np.zeros(4, np.int32), [draw])]))
                x, normed = ops.add_norm(None, torch.zeros(rows, 512), 1.0, norm_weight, 1e-6)
                ops.add_norm(x, x, 1.0, norm_weight, 1e-6)
                ops.moe(ops.quantize(x), inventory.experts[0], x.clone if rows == 1 else None, batch)
                if rows == 1:
                    ops.moe(normed, clamped, None, batch)
                    outputs = ops.moe_beside(normed, normed, scaled, x.clone, batch)
                    ops.sandwich_norm(x, Sandwich((x,), norm_weight), [norm_weight] * 3, 1e-6)
                    ops.sandwich_norm(x, Sandwich(outputs, norm_weight, 0.5, (norm_weight,) * 2), [norm_weight], 1e-6)
                    ops.matmul(normed, capped)
                for layer in inventory.attention:
                    qkv = torch.zeros(rows, ((1 + layer.gated) * layer.heads + 2 * layer.kv_heads) * layer.width)
                    ops.attend(qkv, layer.indexer and torch.zeros(rows, 640), layer, batch)
                ops.gate_heads(x, x.view(rows, 4, 128))
                ops.delta_net(torch.zeros(rows, 16480), recurrent, batch)
                ops.inject(ops.rms_norm(x, norm_weight, 1e-6, 4), part := torch.zeros(rows, 128), x[:, -4:])
                ops.inject_norm(x, (part, x[:, -4:]), norm_weight, 1e-6, 4)
                ops.merge_streams(x, normed, down, up, 4)
                ops.read_streams(x, (part, x[:, -4:]), norm_weight, 1e-6, down, up, 4)
                ops.silu(ops.convolve_silu(ops.similarity_gate(x, x, part), convolution, batch))
                for matrix in matrices if rows == 1 else ():
                    ops.embed(matrix, batch)
                    ops.matmul(normed, matrix)
                ops.previous(x, delay, batch)
                drawn = sample(torch.zeros(1, 248320), drawing.records, drawing.lists)
                verify(drawn)
                skip_accepted(drawn.results, batch.tokens, batch.meta, drawing.records)
                next_position(batch.meta, drawing.records)
                propose(drawn, batch.tokens)
        pair = inputs.batch(inputs.send([Span([0] * 2, 0, np.zeros(4, np.int32), [draw])]))
        ops.moe(ops.quantize(torch.zeros(2, 512)), inventory.experts[0], None, pair)  # two routes share a program
        # Every type has the smallest tile of the tensor cores. The others are tried on one type for each kind of term.
        products = [(8, large), (40, large), *((rows, long) for rows in (1, 4, 16, 40, 600, 4096))]
        products += [(16, matrix) for matrix in matrices]
        products += [(600, matrix) for matrix in matrices if matrix.parts[0].type.name in KINDS_OF_TERM]
        for rows, matrix in products:
            ops.matmul(ops.quantize(torch.zeros(rows, matrix.inputs)), matrix)
    exercise_vision()


def exercise_vision():
    """The encoders' kernels at the sizes of Qwen's."""
    x, wide, places = torch.zeros(8, 1152), Forms(narrow=False, fine=False), torch.zeros((8, 4), dtype=torch.int32)
    norm = x[0], x[0], 1e-6
    patch_rows.quantize(x, wide, (x[0], x[0]))
    patch_rows.interpolate(x, places, x)
    patch_rows.add_norm(x, x, x[0], norm, wide)
    patch_rows.final_norm(x, x, x[0], norm)
    for form in ("tanh", "erf"):
        patch_rows.gelu(x, x[0], form, wide)
    attend_patches(torch.zeros(8, 3456), x[0], Heads(16, 72), 1, (places, torch.zeros(18, dtype=torch.int64)))


def pretend_driver(architecture):
    driver = mock.Mock()
    driver.get_current_target.return_value = GPUTarget("hip" if torch.version.hip else "cuda", architecture, 32)
    driver.get_current_device.return_value = architecture
    driver.utils.get_device_properties.return_value = {"max_shared_mem": 1 << 20}
    driver.utils.load_binary.return_value = (1, 1, 0, 0, 1024)
    triton.runtime.driver.set_active(driver)
    return driver


def compile_all(architecture, launches, others=()):
    """The compiled kernels of `launches()`."""
    pretend_driver(architecture)
    run, kernels, large = triton.JITFunction.run, {}, {}

    def compile_only(kernel, *args, grid, warmup, **options):
        compiled = run(kernel, *args, grid=grid, warmup=True, **options)
        kernels[compiled.hash] = compiled
        if compiled.metadata.shared >= MUCH_SHARED:
            large[compiled.hash] = functools.partial(run, kernel, *args, grid=grid, warmup=True, **options)

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        launches()
    for other in others:
        pretend_driver(other)
        kernels |= {(compiled := again()).hash: compiled for again in large.values()}
    return list(kernels.values())


def moves_threads(kernel):
    """Whether Triton has given `ptx.mma` a layout in which a thread is not one element, in order."""
    ir = kernel.asm["ttgir"]
    plain = re.findall(r"(#\w+) = #ttg.blocked<{sizePerThread = \[1\], threadsPerWarp = \[32\]", ir)
    used = set(re.findall(r"mma\.sync.* -> tensor<(\d+)xi32, (.*?)>", ir))
    return not used <= {(str(32 * kernel.metadata.num_warps), layout) for layout in plain}


def describe(kernel):
    code = "\n".join(line for line in kernel.asm["ptx"].splitlines() if not line.lstrip().startswith((".", "//")))
    return {
        "name": kernel.name,
        "architecture": kernel.metadata.target.arch,
        "shared": kernel.metadata.shared,
        "inexact": sorted(set(INEXACT.findall(code))),
        "moves threads": moves_threads(kernel),
        "starts early": kernel.metadata.launch_pdl,
        "waits": "griddepcontrol.wait" in code,
    }


if __name__ == "__main__":
    first, *others = map(int, sys.argv[1:])
    kernels = compile_all(first, functools.partial(exercise, pdl=first >= 90), others)
    print(json.dumps([describe(kernel) for kernel in kernels]))
