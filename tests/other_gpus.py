"""Every kernel compiles for Ampere, Ada, Blackwell and AMD's RDNA, to code whose floats all round as numpy's do.

This takes minutes, so `make test-gpus` runs it, and the file's name keeps it out of `make test`.
"""

import pytest

from tests.amd_audit import ARCHITECTURES
from tests.test_ptx import audit_nvidia, compile_in_child, launched_kernels

AMD_SHARED_BYTES = 64 * 1024

CARELESS = """
import json, sys
sys.path.insert(0, '.')
from tests.amd_audit import ARCHITECTURES, describe, pretend_rocm
pretend_rocm()
import torch, triton, triton.language as tl
from tests.ptx_audit import compile_all

@triton.jit
def kernel(p, FAULT: tl.constexpr):
    at = p + tl.arange(0, 32)
    x, y = tl.load(at), tl.load(at + 32)
    total = tl.fma(x, y, x) if FAULT == 'fma' else x * y + x
    if FAULT == 'exp2':
        total = tl.exp2(total)
    tl.store(at, tl.div_rn(tl.sqrt(total) if FAULT == 'sqrt' else tl.sqrt_rn(total), y))

found = {}
for architecture in ARCHITECTURES:
    for fault in ('none', 'fusion', 'flush', 'fma', 'exp2', 'sqrt'):
        options = {'enable_fp_fusion': fault == 'fusion'}
        (compiled,) = compile_all(architecture, lambda: kernel[(1,)](torch.zeros(64), fault, **options))
        if fault == 'flush':  # by hand, since Triton 3.8 keeps subnormals whatever its option says
            compiled.asm['amdgcn'] = compiled.asm['amdgcn'].replace('denorm_mode_32 3', 'denorm_mode_32 0')
        found.setdefault(fault, []).append(' '.join(describe(compiled)['inexact']))
print(json.dumps(found))
"""


@pytest.mark.parametrize("architectures", ["80 86 89", "120"])
def test_every_kernel_for_nvidia(architectures):
    audit_nvidia(architectures)


def test_the_amd_audit_sees_each_planted_fault(tmp_path):
    (script := tmp_path / "careless.py").write_text(CARELESS)
    found = compile_in_child(script)
    assert found.pop("none") == [""] * len(ARCHITECTURES)
    signs = {"fusion": "fused", "flush": "subnormals", "fma": "llvm.fma", "exp2": "exp2", "sqrt": "amdgcn.sqrt"}
    assert [fault for fault, sign in signs.items() if not all(sign in report for report in found[fault])] == []


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_for_amd(architecture):
    kernels = compile_in_child("-m", "tests.amd_audit", architecture)
    assert {kernel["name"] for kernel in kernels} == launched_kernels()
    assert [kernel for kernel in kernels if kernel["inexact"] or kernel["shared"] > AMD_SHARED_BYTES] == []
    assert {kernel["warp"] for kernel in kernels} == {32}
