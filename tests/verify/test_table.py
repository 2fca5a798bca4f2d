import math
import re
from dataclasses import replace

import numpy as np
import pytest

from strata import ConfigError, Engine
from strata.cpu import backend
from strata.verify.probes import Diff, make_probes
from tests.cli.support import MODEL, ROOT, TINY

FIXTURES = ROOT / "tests/fixtures"
SHORT = ("--length", 2, "--length", 40, "--max-new", 3)
GPU_ROWS = ["CPU share", "CPU against GPU"]
CACHE_ROWS = ["Expert cache at 1/2", "Expert cache at 1/8"]


def table(result):
    """Each row's name, with its two diffs and its note."""
    lines = result.out.split("\n\n")[1].splitlines()[1:]
    return {line[:20].strip(): (*line[20:].split(maxsplit=2), "")[:3] for line in lines}


def having(result, words):
    return [name for name, (*_, note) in table(result).items() if words in note]


@pytest.fixture
def engines(monkeypatch):
    """The configs of the table's engines."""
    made = []

    def make(model, config, progress):
        made.append(config)
        return Engine(model, config, progress=progress)

    monkeypatch.setattr("strata.verify.table.Engine", make)
    return made


@pytest.mark.parametrize("family", ["gemma4", "gpt-oss", "qwen3next"])
def test_other_families_pass(strata, family):
    result = strata("verify", "-m", FIXTURES / family / "model.gguf", "--device", "cpu", *SHORT[:-1], 5)
    assert result.code == 0 and result.out.endswith("No bit differs in 9 rows; 2 not run.\n")


def test_every_disturbance_happens_and_changes_nothing(strata, engines):
    result = strata("verify", "-m", FIXTURES / "quantized/qwen4exp/model.gguf", "--device", "cpu", *SHORT[:-1], 5)
    rows = table(result)
    assert result.code == 0 and result.out.endswith("No bit differs in 9 rows; 2 not run.\n")
    assert having(result, "not run: no GPU") == GPU_ROWS and len(engines) == 3
    for name in rows.keys() - GPU_ROWS:
        assert rows[name][:2] == ("-" if name == "Prefix reuse" else "0", "0")
        assert int(re.search(r"\d+", rows[name][2])[0]) > 0
    verified, accepted = map(int, re.findall(r"\d+", rows["Draft window of 8"][2]))
    assert 0 < accepted < verified


@pytest.mark.gpu
def test_on_a_gpu_every_row_is_run(strata):
    result = strata("verify", "-m", FIXTURES / "quantized/qwen4exp/model.gguf", "--device", "cuda")
    assert result.code == 0 and result.out.endswith("No bit differs in 11 rows.\n"), result.out


def test_a_rounding_that_depends_on_the_rows_is_caught_and_traced(strata, change_rounding):
    change_rounding(lambda rows: rows == 37)
    result = strata("verify", *TINY, *SHORT)
    rows = table(result)
    assert result.code == 3 and "FAILED" in result.out.splitlines()[-1]
    assert {*having(result, "DIFFER")} - {"Other traffic"} == {"Chunks of 37", "Those 3 at once"}
    assert float(rows["Chunks of 37"][0]) > 0 and rows["Draft window of 3"][:2] == ("0", "0")


def test_a_fault_in_plain_decoding_alone_is_caught(strata, monkeypatch):
    usual = backend.verify_span
    monkeypatch.setattr(backend, "verify_span", lambda span, x: usual(span, x if span.wants_logits else x * 1.000001))
    result = strata("verify", *TINY, "--length", 2, "--max-new", 2)
    logits, logprobs, _ = table(result)["Repeats"]
    assert result.code == 3 and logits == "0" and 0 < float(logprobs) < 1e-3


def test_a_device_that_rounds_otherwise_is_caught(strata, monkeypatch, change_rounding):
    """numpy plays the GPU."""
    made = []

    def make(model, config, progress):
        made.append(config)
        engine = Engine(model, replace(config, device="cpu"), progress=progress)
        engine.device = "cpu" if config.device == "cpu" else "a card"
        return engine

    monkeypatch.setattr("strata.verify.table.Engine", make)
    change_rounding(lambda rows: made[-1].device != "cpu")
    result = strata("verify", "-m", MODEL, *SHORT, "--kv-pool", 16384)
    assert result.code == 3 and having(result, "DIFFER") == ["CPU against GPU"] and not having(result, "not run")
    assert [config.pcie_frac for config in made] == [1, 1, 1, 0.5, 1]
    assert [config.kv_pool for config in made] == [16384] * 4 + [None]
    assert table(result)["CPU against GPU"][2].endswith("; 48 tokens on cpu")


def test_what_does_not_happen_is_not_run(strata):
    flags = "--device", "cpu", "--prompt-cache", 0, "--max-new", 1
    result = strata("verify", "-m", FIXTURES / "llama/model.gguf", *flags)
    assert result.code == 0 and having(result, "not run: the model has no experts") == CACHE_ROWS
    assert "prompts of 2, 9, 67 tokens" in result.out
    assert having(result, "not run: 0 ") == ["Prefix reuse", "Draft window of 8", "Draft window of 3"]


def test_a_setting_that_does_not_fit_leaves_the_others_to_run(strata, monkeypatch):
    def make(model, config, progress):
        if config.expert_cache != "auto":
            raise ConfigError("No room.")
        return Engine(model, config, progress=progress)

    monkeypatch.setattr("strata.verify.table.Engine", make)
    result = strata("verify", *TINY, *SHORT)
    assert (
        result.code == 0 and having(result, "not run: No room.") == CACHE_ROWS and len(having(result, "not run")) == 4
    )


def test_diffs_compare_bytes():
    values = np.array([0.0, 1.0, math.nan], np.float32)
    assert Diff.between(values, values.copy()) == Diff(3, 0, 0)
    assert Diff.between(values * np.float32([-1, 1, 1]), values) == Diff(3, 1, 0)
    assert Diff.between(np.nextafter(values[:2], np.float32(2)), values[:2]) == Diff(2, 2, 2**-23)
    assert Diff.between(values[1:2], values[2:]) == Diff(1, 1, math.inf)
    assert Diff.between(values[:2], values).differing


def test_logits_too_large_to_keep_are_not_asked_for():
    probes = make_probes([300, 2500], 24, 248_320)
    assert [(probe.prompt, probe.request.logits) for probe in probes] == [(0, True), (0, False), (1, False)]


def test_bad_flags(strata):
    assert strata("verify", *TINY, "--length", 100_000).refused("100000 tokens", "--length")
    assert strata("verify", *TINY, "--length", 0).refused("--length", code=2)
    assert strata("verify", "r.json", "--max-new", 3).refused("RECEIPT and --max-new", code=2)
