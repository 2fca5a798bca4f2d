"""Benchmarks record their figures in pytest-benchmark's `extra_info`, and the run ends with a list of them."""

from pathlib import Path

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--llama-cpp", type=Path, help="folder with a CUDA build of llama-bench, to compare with")
    parser.addoption("--cpu-model", help="model for the CPU benchmark, as for --model (default: a small random one)")


@pytest.fixture(scope="session")
def card():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    from strata.gpu.card import Card

    return Card.open()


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
