"""Benchmarks record their figures in pytest-benchmark's `extra_info`, and the run ends with a list of them."""

import re
from importlib import metadata
from pathlib import Path

import pytest
import torch
from pytest_benchmark.plugin import get_cpu_info

from bench.granite import GRANITE

BASELINES = Path(__file__).with_name("baselines")
MOST_LOSS = 0.1


def pytest_addoption(parser):
    parser.addoption("--llama-cpp", type=Path, help="folder with a CUDA build of llama-bench, to compare with")
    parser.addoption("--baseline", choices=("save", "check"), help="save this machine's times, or compare with them")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    """Turn --baseline into pytest-benchmark's options, which know a platform but not a card."""
    config.addinivalue_line("markers", "regression: steady and brief enough to be held to a baseline")
    if not (option := config.option).baseline:
        return
    option.markexpr = option.markexpr or "regression"
    machine = torch.cuda.get_device_name() if torch.cuda.is_available() else get_cpu_info().get("brand_raw", "CPU")
    folder = BASELINES / "-".join(re.findall(r"[a-z0-9]+", machine.lower()))
    option.benchmark_storage = str(folder)
    if option.baseline == "save":
        option.benchmark_save = "baseline"
    elif saved := sorted(folder.glob("*/*.json"), key=lambda path: path.name):
        option.benchmark_compare = str(saved[-1])
    else:
        raise pytest.UsageError(f"There is no baseline for {machine} in {folder}. Make one with `make bench-save`.")


def pytest_benchmark_update_machine_info(machine_info):
    machine_info.pop("node")  # baselines are published
    machine_info["torch"] = torch.__version__
    if torch.cuda.is_available():
        machine_info |= {"card": torch.cuda.get_device_name(), "triton": metadata.version("triton")}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """The best rounds are compared, since noise only adds time. pytest-benchmark would pass one with no baseline."""
    result = yield
    if item.config.option.baseline == "check" and (benchmark := item.funcargs.get("benchmark")):
        if benchmark.disabled:
            pytest.fail("Timing is off, so there is nothing to compare.", pytrace=False)
        (saved,) = item.config._benchmarksession.compared_mapping.values()
        if item.nodeid not in saved:
            pytest.fail("The baseline lacks this benchmark. Make a new one with `make bench-save`.", pytrace=False)
        if (loss := benchmark.stats["min"] / saved[item.nodeid]["stats"]["min"] - 1) > MOST_LOSS:
            pytest.fail(f"It takes {loss:.1%} longer than the baseline.", pytrace=False)
    return result


@pytest.fixture(scope="session")
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    from strata.gpu.device import GpuDevice

    return GpuDevice.open()


@pytest.fixture(scope="session")
def granite(gpu, tmp_path_factory):
    return GRANITE.write(tmp_path_factory.mktemp("granite") / "model.gguf")


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, pytestconfig, tmp_path):
    """An earlier run's record of expert usage must not reach a time that is compared."""
    if pytestconfig.option.baseline:
        monkeypatch.setenv("STRATA_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def report(benchmark, record_property):
    """Call it after the benchmark with figures by name, each a function of the median time in seconds."""

    def record(**figures):
        if not benchmark.disabled:
            benchmark.extra_info |= {
                name: round(figure(benchmark.stats["median"]), 2) for name, figure in figures.items()
            }
            record_property("figures", dict(benchmark.extra_info))
        return benchmark.extra_info

    return record


def pytest_terminal_summary(terminalreporter):
    for outcome in ("passed", "failed"):
        for test in terminalreporter.stats.get(outcome, []):
            if figures := dict(test.user_properties).get("figures"):
                terminalreporter.write_line(f"{test.head_line:44} " + "  ".join(f"{k}={v}" for k, v in figures.items()))
