"""`make bench-save` and `make bench-check`, on a benchmark whose clock is scripted."""

import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest

BENCHMARKS = """
import itertools, os, pytest

@pytest.mark.regression
@pytest.mark.benchmark(timer=itertools.count(0, float(os.environ["SECONDS_A_ROUND"])).__next__)
@pytest.mark.parametrize("name", os.environ["NAMES"].split())
def test_steady(benchmark, name):
    benchmark.pedantic(int, rounds=3)

def test_unmarked(benchmark):
    raise AssertionError
"""


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    """Runs a copy of bench/ that has only these benchmarks. Returns the exit code and the output."""
    shutil.copy(Path(__file__).parents[1] / "bench/conftest.py", tmp_path)
    (tmp_path / "test_scripted.py").write_text(BENCHMARKS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # it turns timing off
    monkeypatch.setattr("pytest_benchmark.plugin.get_cpu_info", lambda: {"brand_raw": "Some CPU"})

    def run(baseline, seconds, names="old"):
        with mock.patch.dict(os.environ, SECONDS_A_ROUND=str(seconds), NAMES=names, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"):
            flags = f"-p pytest_benchmark.plugin -p no:cacheprovider --basetemp=scratch --baseline={baseline}"
            code = pytest.main([".", *flags.split()])
        for module in ("conftest", "test_scripted"):
            sys.modules.pop(module, None)
        return code, "".join(capsys.readouterr())

    monkeypatch.setattr(sys, "path", [*sys.path])
    return run


def test_a_loss_of_a_tenth_fails_and_so_does_what_has_no_baseline(bench):
    code, text = bench("check", 1)
    assert code == pytest.ExitCode.USAGE_ERROR and "There is no baseline" in text
    assert bench("save", 1)[0] == 0 and len([*Path("baselines").glob("*/*/0001_baseline.json")]) == 1
    assert bench("check", 1.09)[0] == 0
    code, text = bench("check", 1 / 0.9, "old new")
    assert code == 1 and "2 failed" in text and "11.1% longer" in text and "lacks this benchmark" in text
