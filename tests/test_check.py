"""The check that a GPU makes at its first start: what passes, what fails, and what it leaves behind."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import triton
import triton.language as tl

from strata import Config, Engine
from strata.cpu.experts import ExpertRunner
from strata.errors import NumericsError
from strata.gpu.check import CheckedOps, Record, seeded_spans
from strata.gpu.device import GpuDevice
from strata.kernels import arithmetic
from strata.kernels.launch import INTERPRETED
from strata.quant.types import WeightType
from tests.synthetic import Model, capacity
from tests.test_families import FIXTURES, HYBRIDS, MODELS
from tests.test_tiers import MIXED, answer, experts_bytes, on_numpy

SMALLEST = Model(
    types=(WeightType.Q8_0,), width=32, hidden=32, heads=1, kv_heads=1, layers=1, top_k=1, experts=2, vocabulary=260
)
RECORD_EXISTS = Record.exists  # conftest.py replaces it

pytestmark = pytest.mark.filterwarnings("ignore:Of the experts")


@pytest.fixture(autouse=True)
def records(tmp_path, monkeypatch):
    """Lists the records in a new cache."""
    monkeypatch.setenv("STRATA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Record, "exists", RECORD_EXISTS)
    return lambda: list(tmp_path.glob("cache/*/checked-gpus/*.json"))


@pytest.fixture
def compared(monkeypatch):
    """The names of the operations that numpy has repeated."""
    names, agrees = [], CheckedOps._agrees

    def noting(self, name, *rest):
        names.append(name)
        return agrees(self, name, *rest)

    monkeypatch.setattr(CheckedOps, "_agrees", noting)
    return names


def check(engine, *counts):
    """The interpreter starts without a check."""
    engine.load()
    (stage,) = engine.stages
    spans = seeded_spans(counts, stage.plan.capacity, stage.network.head.outputs)
    engine._backend.check(spans, stage.plan.capacity)


@triton.jit
def truncated(x):
    return x.to(tl.int32)


def test_right_kernels_pass_and_numpy_runs_the_experts_once_for_all_their_forms(gpu, tmp_path, compared, monkeypatch):
    runs, run = [], ExpertRunner.run
    monkeypatch.setattr(ExpertRunner, "run", lambda *arguments: runs.append(1) or run(*arguments))
    with Engine(SMALLEST.write(tmp_path / "model.gguf"), Config(device="cuda", threads=1)) as engine:
        engine.load()  # on a GPU, with a check of its own
        compared.clear()
        runs.clear()
        check(engine, 1, 2)
    assert set(compared) == {"embed", "add_norm", "matmul", "attend", "quantize", "moe", "rms_norm"}
    assert (compared.count("moe"), len(runs)) == (2, 1)


@pytest.mark.skipif(not INTERPRETED, reason="a compiled kernel cannot be edited in place")
def test_a_kernel_that_truncates_is_named(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(arithmetic, "rounded", truncated)
    with (
        Engine(SMALLEST.write(tmp_path / "model.gguf"), Config(device="cuda", threads=1)) as engine,
        pytest.raises(NumericsError, match=r"failed its check: .*add_norm \(kernels: _add_norm\).*--device cpu\.$"),
    ):
        check(engine, 1)


def test_short_steps_share_a_sequence_and_all_fit_the_context():
    steps = [(span.start, len(span.tokens)) for span in seeded_spans([1, 2, 24, 32, 33, 4096], capacity(pages=2), 100)]
    assert steps == [(0, 32), (32, 24), (56, 2), (58, 1), (0, 33), (0, 128)]


def test_a_record_holds_for_one_card_driver_and_set_of_kernels(gpu, records, monkeypatch):
    assert not Record(gpu, {"a", "b"}, [1]).exists()
    Record(gpu, {"a", "b"}, [1]).save()
    assert Record(gpu, ["b", "a"], [1]).exists()
    assert not Record(gpu, {"a", "c"}, [1]).exists()
    assert not Record(gpu, {"a", "b"}, [1, 64]).exists()
    identity = gpu.identity()
    for key in identity:
        with monkeypatch.context() as patch:
            patch.setattr(GpuDevice, "identity", lambda self, key=key: identity | {key: "another"})
            assert not Record(gpu, {"a", "b"}, [1]).exists()
    (path,) = records()
    path.write_bytes(path.read_bytes()[:-1])
    assert not Record(gpu, {"a", "b"}, [1]).exists()


def test_a_cache_that_cannot_be_written_only_forgets(gpu, tmp_path):
    (tmp_path / "cache").touch()
    Record(gpu, {"a"}, [1]).save()
    assert not Record(gpu, {"a"}, [1]).exists()


@pytest.mark.gpu
@pytest.mark.parametrize("family", [*MODELS, *(f"quantized/{family}" for family in HYBRIDS)])
def test_each_family_is_checked_at_its_first_start_only(family, records, compared):
    path, config = FIXTURES / family / "model.gguf", Config(device="cuda", prefill=40)
    with Engine(path, config) as engine:
        assert answer(engine, 9, 3) == on_numpy(path, 9, 3)
    assert {"embed", "matmul", "attend"} <= set(compared) and len(records()) == 1
    compared.clear()
    with Engine(path, config) as engine:
        engine.load()
    assert not compared


@pytest.mark.gpu
def test_stages_and_a_draft_head(records):
    path = FIXTURES / "qwen4exp/model.gguf"
    with Engine(path, Config(devices="cuda:0,cuda:0", mtp=path.with_name("mtp.gguf"), prefill=40)) as engine:
        assert answer(engine, 9) == on_numpy(path, 9)
    assert len(records()) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("tier", ["pinned", "file", "cpu"])
def test_an_expert_cache_keeps_no_trace(tier, tmp_path, compared):
    path = MIXED.write(tmp_path / "model.gguf")
    settings = {"pinned": {}, "file": {"ram": f"{experts_bytes(path) // 2}B"}, "cpu": {"pcie_frac": 0.5}}[tier]

    def start():
        engine = Engine(path, Config(device="cuda", expert_cache=48, prefill=64, **settings))
        engine.load()
        backend = engine._backend
        host = [backend._state.host_experts[layer] for layer in backend._network.inventory.experts]
        in_ram = [(layer.rows.tolist(), layer.routes.tolist()) for layer in host]
        return engine, (backend.expert_uses(), backend.expert_map().tolist(), in_ram)

    engine, after_check = start()
    engine.close()
    assert "moe" in compared and not list(tmp_path.glob("cache/*/expert-usage/*"))
    engine, without_check = start()
    with engine:
        assert after_check == without_check
        assert answer(engine, 9, 3) == on_numpy(path, 9, 3)


@pytest.mark.gpu
def test_a_kernel_that_rounds_once_for_a_product_and_a_sum_refuses_the_start(records, monkeypatch):
    run = triton.JITFunction.run

    def fusing(kernel, *arguments, **options):
        return run(kernel, *arguments, **options | {"enable_fp_fusion": kernel.fn.__name__ == "_combine"})

    monkeypatch.setattr(triton.JITFunction, "run", fusing)
    with (
        Engine(FIXTURES / "granitemoe/model.gguf", Config(device="cuda", prefill=40)) as engine,
        pytest.raises(NumericsError, match=r"the operation moe \(kernels: .*_combine\)"),
    ):
        engine.load()
    assert not records()


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["quantized", "hyper-connections"])
def test_the_plain_forms_that_amd_runs_pass(model, tmp_path, records):
    """In a process of its own, since Triton reads `_INLINE` once."""
    path = FIXTURES / "qwen4exp/model.gguf"
    if model == "quantized":
        types = (WeightType.IQ3_S, WeightType.Q6_K, WeightType.IQ4_XS, WeightType.Q4_K, WeightType.Q8_0)
        path = Model(types=types, layers=1).write(tmp_path / "model.gguf")
    script = (
        "import sys, triton.language as tl\n"
        "from strata import Config, Engine\n"
        "from strata.gpu.device import GpuDevice\n"
        "from strata.kernels import ptx\n"
        "ptx._INLINE, GpuDevice.has_pdl = tl.constexpr(False), False\n"
        "with Engine(sys.argv[1], Config(device='cuda', prefill=16, max_context=128)) as engine:\n"
        "    engine.load()\n"
    )
    environment = {**os.environ, "TRITON_CACHE_DIR": str(tmp_path / "triton"), "TRITON_STORE_BINARY_ONLY": "0"}
    subprocess.run([sys.executable, "-c", script, path], cwd=Path(__file__).parent.parent, env=environment, check=True)
    compiled = list(tmp_path.glob("triton/*/*.ttir"))
    assert {"_matvec", "_matmul"} <= {file.stem for file in compiled} and len(records()) == 1
    assert not any("inline_asm" in file.read_text() for file in compiled)
