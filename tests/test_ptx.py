"""Every kernel compiles for Hopper, to PTX whose float operations all round as numpy's do.

The interpreter cannot show this: it has no fused, approximate or flushing instructions. See other_gpus.py too.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
SHARED_BYTES = 99 * 1024  # what consumer cards give one program


def compile_in_child(*arguments):
    """Triton chooses between compiling and interpreting when it is imported. Line numbers would only cost time."""
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    environment["MALLOC_TOP_PAD_"] = str(256 << 20)  # or every compilation returns its memory, and faults it in again
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


def launched_kernels():
    source = "".join(path.read_text() for path in (ROOT / "strata/kernels").rglob("*.py"))
    return set(re.findall(r"(?:launch|_produce|_by_part)\(\s*(_\w+)", source))


def audit_nvidia(architectures):
    kernels = compile_in_child("-m", "tests.ptx_audit", *architectures.split())
    assert {kernel["name"] for kernel in kernels} == launched_kernels()
    assert [kernel for kernel in kernels if kernel["inexact"] or kernel["shared"] > SHARED_BYTES] == []
    assert [kernel for kernel in kernels if kernel["moves threads"]] == []
    for architecture in map(int, architectures.split()):
        compiled = [kernel for kernel in kernels if kernel["architecture"] == architecture]
        assert {"_matmul", "_attend"} <= {kernel["name"] for kernel in compiled}
        assert [kernel for kernel in compiled if kernel["starts early"] != kernel["waits"]] == []
        assert any(kernel["starts early"] for kernel in compiled) == (architecture >= 90)


def test_every_kernel():
    audit_nvidia("90")


def test_the_audit_sees_inexact_instructions(tmp_path):
    (script := tmp_path / "careless.py").write_text(
        "import json, sys, torch, triton, triton.language as tl\n"
        "sys.path.insert(0, '.')\n"
        "from tests.ptx_audit import compile_all, describe\n"
        "@triton.jit\n"
        "def careless(p):\n"
        "    x, y = tl.load(p), tl.load(p + 1)\n"
        "    tl.store(p, tl.exp2(x * y + x) / y)\n"
        "print(json.dumps(describe(*compile_all(90, lambda: careless[(1,)](torch.zeros(2))))))\n"
    )
    assert {name.split(".")[0] for name in compile_in_child(script)["inexact"]} >= {"fma", "ex2", "div"}


def test_a_warm_up_compiles_and_loads_each_kernel_once_and_runs_none():
    script = (
        "import json, torch\n"
        "from strata.kernels.launch import warm_up\n"
        "from strata.kernels.activations import EVERY_FORM, scaled_silu\n"
        "from tests.ptx_audit import pretend_driver\n"
        "driver, reports = pretend_driver(90), []\n"
        "counts = lambda: [driver.utils.load_binary.call_count, driver.launcher_cls.return_value.call_count]\n"
        "with warm_up(2, lambda *report: reports.append(report[1:])):\n"
        "    [scaled_silu(torch.zeros(rows, rank), 0.5, EVERY_FORM) for rows in (1, 2) for rank in (4, 8)]\n"
        "warm = counts()\n"
        "scaled_silu(torch.zeros(3, 4), 0.5, EVERY_FORM)\n"
        "print(json.dumps([warm, counts(), reports]))\n"
    )
    assert compile_in_child("-c", script) == [[2, 0], [2, 1], [[0, 1], [0, 2], [1, 2], [1, 1]]]
