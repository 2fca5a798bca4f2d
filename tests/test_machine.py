"""The settings' types, the driver's faults, and what the plan leaves to a desktop."""

import ctypes
import warnings
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from strata import Config
from strata.errors import ConfigError, FatalError
from strata.formats.gguf import ModelFile
from strata.gpu import amd, driver, runtime
from strata.gpu.batch import Inputs, SamplerInputs
from strata.gpu.device import GpuDevice, vram_errors
from strata.memory import machine
from strata.memory.machine import DeviceInfo, find_devices
from strata.memory.partition import plan_stages
from strata.memory.plan import make_plan
from strata.models import read_network
from strata.models.yarn import with_rope_scale
from tests import flagship

MIB, GIB = 1 << 20, 1 << 30
ODD_VALUES = [None, True, 0, -1, 3, 8 << 30, 10**30, 0.5, float("nan"), float("inf"), "", "x", b"1", [], {}, Path("a")]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    metadata = {f"qwen4exp.{name}": value for name, value in flagship.SETTINGS.items()}
    tensors = flagship.typed(flagship.shapes(), {"conv1d": "F32", "exps": "IQ4_NL", "": "Q8_0"})
    folder = tmp_path_factory.mktemp("flagship")
    paths = flagship.write_pack(folder, metadata | {"general.architecture": "qwen4exp"}, [tensors[:-1], tensors[-1:]])
    return ModelFile.open(paths[0])


@pytest.fixture(scope="module")
def network(file):
    return read_network(file)


@pytest.fixture(autouse=True)
def _native_linux(monkeypatch):
    monkeypatch.setattr("platform.release", lambda: "6.8.0-45-generic")
    monkeypatch.delenv("WSL_DISTRO_NAME", raising=False)


def plan(network, *, desktop=False, vram=24 * GIB, ram=128 * GIB, names=("cuda:0",), **settings):
    sites = [DeviceInfo(name, mock.Mock(), vram, 0, desktop) for name in names]
    return plan_stages(network, Config(devices=",".join(names), **settings), sites, ram)[0]


def test_yarn_takes_the_flagship_to_a_million_tokens_on_a_small_card(file):
    network = read_network(with_rope_scale(file, Config(rope_scale=4)))
    planned = plan(network, vram=16 * GIB, max_context=0, kv_resident=32768, parallel=1)
    assert planned.max_context == 1 << 20 and planned.total <= 16 * GIB and planned.expert_slots > 512
    with pytest.raises(ConfigError, match="--rope-scale 4 takes the model only to 1048576"):
        plan(network, max_context=1 << 21, rope_scale=4)


@pytest.mark.parametrize("name", [field.name for field in fields(Config)])
def test_any_value_of_a_setting_is_planned_or_refused_by_name(name, network):
    for value in [*ODD_VALUES, np.arange(2)]:
        try:
            config = Config(**{name: value})
        except ConfigError as error:
            assert f"--{name.replace('_', '-')}" in str(error)
            continue
        try:
            assert make_plan(network, config, 128 * GIB, 24 * GIB).total <= 24 * GIB
        except ConfigError as error:
            assert f"--{name.replace('_', '-')}" in str(error)


def test_a_size_may_be_a_number_of_bytes():
    config = Config(ram=8 << 30, vram=11 << 30, pin=1 << 30)
    assert (config.ram_bytes(), config.vram_bytes(), config.pin_bytes()) == (8 * GIB, 11 * GIB, GIB)
    with pytest.raises(ConfigError, match="--parallel is None; choose a whole number"):
        Config(parallel=None)


def test_a_context_of_0_is_the_model_s_own(network):
    assert [plan(network, max_context=count).max_context for count in (None, 0, 100)] == [8192, 262_144, 100]


@pytest.mark.parametrize(("parallel", "spec", "pool"), [(8, 4, None), (3, 8, 100_000), (1, 0, None)])
def test_the_plan_bounds_the_buffers_of_a_step_s_inputs(network, parallel, spec, pool):
    """The few words for each row are part of the workspace's slack."""
    planned = plan(network, parallel=parallel, spec=spec, kv_pool=pool, prefill=1 + spec)
    gpu, capacity = GpuDevice("host", torch.device("cpu")), planned.capacity
    buffers = (Inputs(gpu, capacity), SamplerInputs(gpu, capacity, network.head.outputs))
    assert 0 < sum(inputs._buffer.device.nbytes for inputs in buffers) - planned.inputs < 1024


def test_the_sampler_s_buffers_are_in_the_plan(network):
    wide = plan(network, parallel=64, vram=96 * GIB)
    assert wide.inputs // MIB == 183
    with mock.patch("strata.ops.Capacity.sampler_words", return_value=-wide.capacity.span_words):
        assert wide.workspace - plan(network, parallel=64, vram=96 * GIB).workspace == wide.inputs


def test_a_larger_pool_takes_only_its_pages(network):
    one, four = (plan(network, max_context=8192, kv_pool=pool) for pool in (None, 32768))
    assert four.kv_cache == plan(network, max_context=32768).kv_cache
    assert (four.workspace, four.capacity.context_pages, four.capacity.pages) == (one.workspace, 128, 512)
    assert plan(network, max_context=8192, kv_pool=32768, kv_resident=16384).capacity.host_pages == 256


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_pool": 4096}, "--kv-pool is 4096 tokens, .* context of 8192. Raise --kv-pool or lower --max-context"),
        ({"kv_pool": 1 << 30}, "of KV cache for 1073741824 tokens .* Lower --kv-pool"),
        ({"kv_pool": 1 << 20, "kv_resident": 64, "pin": "1GiB"}, "--pin leaves 1 GiB. .* or lower --kv-pool"),
    ],
)
def test_a_pool_that_cannot_serve_is_refused(network, settings, message):
    with pytest.raises(ConfigError, match=message):
        plan(network, **settings)


@pytest.mark.parametrize("ram", [32 * GIB, 1024 * GIB])
def test_the_helpers_page_tables_are_in_the_plan(network, ram):
    """They map the experts only if all fit, and eight bytes map 4 KiB."""
    alone, team = (make_plan(network, Config(threads=threads), ram, None) for threads in (1, 33))
    fits = team.capacity.expert_bytes == team.all_experts
    mapped = team.all_weights + fits * team.all_experts
    assert fits == (ram > team.all_experts)
    assert team.workspace - alone.workspace == 32 * (32 * MIB + mapped // 512)


def test_a_headless_card_loses_nothing(network):
    planned = plan(network)
    assert (planned.budget, planned.reserve, planned.capacity.vram, planned.capacity.pin_bytes) == (
        24 * GIB,
        0,
        None,
        None,
    )


def test_a_desktop_keeps_vram_and_unpinned_ram(network):
    planned = plan(network, desktop=True)
    assert planned.total == planned.budget == 24 * GIB - 1536 * MIB
    assert (planned.capacity.vram, planned.capacity.pin_bytes) == (planned.budget - planned.driver, 124 * GIB)
    assert plan(network, desktop=True, vram=40 * GIB, names=["cuda:0"] * 2).budget == 40 * GIB - 1536 * MIB
    assert plan(network, desktop=True, names=["cuda:0", "cuda:1"]).budget == 48 * GIB - 2 * 1536 * MIB


def test_flags_set_the_reserves(network):
    assert plan(network, desktop=True, vram_reserve_mib=0).budget == 24 * GIB
    assert plan(network, vram_reserve_mib=700).budget == 24 * GIB - 700 * MIB
    assert plan(network, desktop=True, pin="127GiB").capacity.pin_bytes == 127 * GIB
    with pytest.raises(ConfigError, match=r"lower --vram-reserve-mib, which keeps 1\.5 GiB"):
        plan(network, desktop=True, vram=7 * GIB)


@pytest.mark.parametrize(
    ("release", "display", "desktop"),
    [("6.8.0-generic", False, False), ("6.8.0-generic", True, True), ("6.6.87.2-microsoft-standard-WSL2", False, True)],
)
def test_a_desktop_is_a_display_or_wsl(release, display, desktop, monkeypatch):
    monkeypatch.setattr("platform.release", lambda: release)
    monkeypatch.setattr(GpuDevice, "open", lambda index: mock.Mock(drives_display=lambda: display))
    assert [site.desktop for site in find_devices(Config(device="cuda"))] == [desktop]


def test_wsl_s_limit_is_named_where_it_costs(network, monkeypatch):
    with warnings.catch_warnings(action="error"):
        assert plan(network, ram=31 * GIB).on_file
        monkeypatch.setenv("WSL_DISTRO_NAME", "Ubuntu")
        assert not plan(network).on_file
    with pytest.warns(UserWarning, match=r"GiB of experts do not fit in RAM.*\.wslconfig"):
        plan(network, ram=31 * GIB)
    with pytest.raises(ConfigError, match=r"--ple-io ram needs.*\.wslconfig"):
        plan(network, ram=31 * GIB, ple_io="ram")


def install(monkeypatch, **functions):
    """NVIDIA's libraries, with these functions. Without any, they are absent."""
    library = mock.Mock(side_effect=None if functions else OSError, return_value=SimpleNamespace(**functions))
    monkeypatch.setattr(ctypes, "CDLL", library)
    monkeypatch.setattr(amd, "_SYSFS", Path("/nonexistent"))


def answering(value):
    return lambda *arguments: setattr(arguments[-1]._obj, "value", value) or 0


@pytest.mark.parametrize(
    ("status", "cuda", "cause"),
    [
        (0, "13.0", r"too old: it supports CUDA 12\.4, and torch \S+ needs CUDA 13\. Update the driver to 580"),
        (0, None, "built without CUDA"),
        (803, "13.0", "do not match.*Restart"),
        (999, "13.0", "CUDA error 999"),
    ],
)
def test_a_card_that_torch_cannot_use_is_explained(status, cuda, cause, monkeypatch):
    install(monkeypatch, cuInit=lambda flags: status, cuDriverGetVersion=answering(12040))
    monkeypatch.setattr("strata.gpu.device.INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(ConfigError, match=cause):
        machine.find_gpu("cuda")
    with pytest.warns(UserWarning, match=f"Running on the CPU.*{cause}"):
        assert machine.find_gpu("auto") is None


@pytest.mark.parametrize("functions", [{}, {"cuInit": lambda flags: 100}])
def test_a_machine_without_a_card_is_not_warned(functions, monkeypatch):
    install(monkeypatch, **functions)
    with warnings.catch_warnings(action="error"):
        assert machine.find_gpu("auto") is None
    assert "no NVIDIA GPU" in driver.why_no_gpu("2.11", "13.0")


@pytest.mark.parametrize("active", [0, 1])
def test_the_driver_tells_of_a_display(active, monkeypatch):
    calls = {"nvmlDeviceGetHandleByUUID": answering(7), "nvmlDeviceGetDisplayActive": answering(active)}
    install(monkeypatch, nvmlInit_v2=lambda: 0, nvmlShutdown=lambda: 0, **calls)
    assert driver.drives_display("GPU-1") is bool(active)
    install(monkeypatch)
    assert not driver.drives_display("GPU-1")


@pytest.fixture
def radeon(tmp_path, monkeypatch):
    """A function that gives the machine one AMD GPU, and a torch for ROCm or for CUDA."""

    def plug_in(target=110000, hip="7.1"):
        install(monkeypatch)
        (node := tmp_path / "class/kfd/kfd/topology/nodes/1").mkdir(parents=True)
        (node / "properties").write_text(f"simd_count 192\ngfx_target_version {target}\nvendor_id 4098\n")
        monkeypatch.setattr(amd, "_SYSFS", tmp_path)
        monkeypatch.setattr(amd, "_COMPUTE_DEVICE", tmp_path / "kfd")
        monkeypatch.setattr("strata.gpu.device.INTERPRETED", False)
        monkeypatch.setattr("strata.gpu.device.AMD", hip is not None)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    return plug_in


@pytest.mark.parametrize(("hip", "cause"), [(None, "built without ROCm"), ("7.1", "no .*kfd. Load the amdgpu driver")])
@pytest.mark.parametrize("target", [110000, 110501, 120001])
def test_a_radeon_that_torch_cannot_use_is_explained(radeon, target, hip, cause):
    radeon(target, hip)
    with pytest.warns(UserWarning, match=f"Running on the CPU.*{cause}"):
        assert machine.find_gpu("auto") is None


def test_a_processors_older_graphics_bring_no_warning(radeon):
    radeon(100306, hip=None)
    with warnings.catch_warnings(action="error"):
        assert machine.find_gpu("auto") is None


def test_only_rdna3_and_rdna4_open_and_they_use_no_pdl(radeon, tmp_path, monkeypatch):
    radeon()
    card = SimpleNamespace(gcnArchName="gfx1201", pci_domain_id=0, pci_bus_id=10, pci_device_id=0)
    monkeypatch.setattr(driver, "can_build_launchers", lambda: True)
    answers = {"is_available": True, "device_count": 1, "get_device_name": "Radeon", "get_device_properties": card}
    for name, value in (answers | {"get_device_capability": (12, 0)}).items():
        monkeypatch.setattr(torch.cuda, name, mock.Mock(return_value=value))
    gpu = machine.find_gpu("auto")
    assert not gpu.has_pdl and not gpu.drives_display()
    (connector := tmp_path / "bus/pci/devices/0000:0a:00.0/drm/card1/card1-DP-1").mkdir(parents=True)
    (connector / "enabled").write_text("enabled\n")
    assert gpu.drives_display()
    card.gcnArchName = "gfx90a:sramecc+:xnack-"
    with pytest.raises(ConfigError, match=r"gfx90a.*only RDNA3 and RDNA4"):
        machine.find_gpu("cuda")


def test_hip_forgets_a_refusal_to_pin(monkeypatch):
    forget = mock.Mock()
    calls = {
        "hipHostRegister": mock.Mock(side_effect=[0, 2]),
        "hipHostGetDevicePointer": lambda out, *_: answering(4096)(out),
    }
    install(monkeypatch, hipMemcpyAsync=mock.Mock(return_value=700), hipGetLastError=forget, **calls)
    hip = runtime.Hip()
    assert hip.pin(8192, 64) and hip.mapped(8192) == 4096 and not forget.called
    assert not hip.pin(8192, 64) and forget.called
    with pytest.raises(FatalError, match="status 700"), vram_errors():
        hip.copy(0, 4096, 8192, 64)
