"""Compile the kernels for one of AMD's architectures, without a GPU, and print what came out as JSON.

    python -m tests.amd_audit gfx1201

This is ptx_audit.py's counterpart, and compiles the same launches.
"""

import collections
import json
import re
import sys
from unittest import mock

import torch
import triton

ARCHITECTURES = "gfx1100", "gfx1151", "gfx1201"

# In LLVM's IR, `fdiv` and `llvm.sqrt` are IEEE's unless a flag or `!fpmath` relaxes them.
INEXACT_IR = re.compile(
    r"llvm\.(?:fma|fmuladd|exp|log|sin|cos|pow|amdgcn\.(?:rcp|rsq|sqrt|exp|log|sin|cos|fdiv|fma|fdot))[\w.]*"
    r"|llvm\.amdgcn\.wmma\.b?f[\w.]*|__ocml\w*|!fpmath|atomicrmw f\w+|atomic\.fadd"
    r"|\b(?:fast|contract|afn|arcp|reassoc)(?= [\w <]*(?:float|double|half)\b)"
)
FUSED = re.compile(r"\b[vs]_(?:dual_|pk_)?(?:fma|mad|mac)\w*_f(?:16|32|64)\w*([^:\n]*)")
# The back end fuses after the IR, so the machine code's FMAs are counted too. Exact operations expand to some: a
# division to five, a root to two, and a cast to int64 to one. Each is known by an instruction that nothing else uses.
EXPANSIONS = {"v_div_fixup_f32": 5, "[vs]_(?:s_)?sqrt_f32": 2, "[vs]_floor_f32": 1}
# An FMA fuses nothing if it adds -0, as a product with an f16 does, or multiplies by 2**32, as int64's division does.
HARMLESS = re.compile(r", neg\(0\)(?!,)|0x[4c]f800000")


def pretend_rocm():
    """Before Strata's kernels are imported."""
    torch.version.hip = "7.0"


def describe(kernel):
    code = kernel.asm["amdgcn"]
    fused = sum(not HARMLESS.search(operands) for operands in FUSED.findall(code))
    explained = sum(count * len(re.findall(mark, code)) for mark, count in EXPANSIONS.items())
    inexact = sorted(set(INEXACT_IR.findall(kernel.asm["llir"])))
    if fused > explained:
        inexact.append("fused")
    if re.findall(r"\.amdhsa_float_denorm_mode_\w+ (\d)", code) != ["3", "3"]:  # of f32, and of f16 and f64
        inexact.append("flushes subnormals")
    if re.findall(r"\.amdhsa_float_round_mode_\w+ (\d)", code) != ["0", "0"]:
        inexact.append("does not round to nearest")
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "warp": int(re.search(r"\.wavefront_size: +(\d+)", code)[1]),
        "inexact": inexact,
    }


def compile_share(architecture):
    """Each kernel's first form, and a third of its others: the architectures take those in turn, to save time."""
    from strata.kernels import launch
    from tests.ptx_audit import exercise, pretend_driver

    pretend_driver(architecture)
    run, kernels, forms = triton.JITFunction.run, {}, collections.defaultdict(dict)

    def compile_only(kernel, *args, grid, warmup, **options):
        seen = forms[kernel.fn.__name__]
        index = seen.setdefault(launch._form(kernel, args, options), len(seen))
        if index == 0 or ARCHITECTURES[index % len(ARCHITECTURES)] == architecture:
            compiled = run(kernel, *args, grid=grid, warmup=True, **options)
            kernels[compiled.hash] = compiled

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        exercise()
    return list(kernels.values())


if __name__ == "__main__":
    pretend_rocm()
    print(json.dumps([describe(kernel) for kernel in compile_share(sys.argv[1])]))
