import errno
import logging
import struct
import warnings
from pathlib import Path

import pytest

from tests.cli.support import MODEL, TINY, edited_model
from tests.formats.samples import entry, gguf_bytes, shard_bytes

WHOLE = MODEL.read_bytes()
BAD_MODELS = {
    "cut": (WHOLE[:-4096], "again"),
    "stub": (WHOLE[:100], "again"),
    "empty": (b"", "is empty"),
    "web-page": (b"<!DOCTYPE html>" * 10, "GGUF"),
    "absurd-count": (WHOLE[:8] + struct.pack("<Q", 2**60) + WHOLE[16:], "tensors"),
    "unknown-type": (gguf_bytes(entries=[entry("odd.weight", type_id=9999)]), "odd.weight"),
    "unknown-architecture": (WHOLE.replace(b"qwen3moe", b"novelmoe"), "novelmoe"),
}


@pytest.fixture(autouse=True)
def nothing_loads(monkeypatch):
    monkeypatch.setattr("strata.engine.stage.CpuBackend", lambda *_: pytest.fail("the weights were loaded"))


@pytest.mark.parametrize("command", [("run", "Hello"), ("score", "--tokens-file", "ids.txt"), ("info",)], ids=min)
@pytest.mark.parametrize("fault", BAD_MODELS)
def test_a_bad_model(strata, command, fault):
    data, phrase = BAD_MODELS[fault]
    Path("bad.gguf").write_bytes(data)
    Path("ids.txt").write_text("1 2 3")
    assert strata(*command, "--model", "bad.gguf").refused("bad.gguf", phrase)


def test_a_missing_model_or_shard(strata):
    Path("m-00001-of-00002.gguf").write_bytes(shard_bytes(1, 2, 2, ["a"]))
    assert strata("run", "Hello", "-m", "m-00001-of-00002.gguf").refused("m-00002-of-00002.gguf is missing")
    assert strata("run", "Hello", "-m", "absent.gguf").refused("absent.gguf")


def test_a_model_without_a_template(strata):
    model = edited_model(b"tokenizer.chat_template", b"tokenizer.chat_templatX")
    assert strata("run", "Hello", "-m", model, "--device", "cpu").refused("--raw")


def test_a_head_or_a_prefix_cache_that_does_not_fit(strata):
    hybrid, other = (MODEL.parents[1] / family / "model.gguf" for family in ("qwen4exp", "qwen35"))
    run = "run", "Hello", "--device", "cpu", "--model"
    assert strata(*run, MODEL, "--mtp", hybrid.with_name("mtp.gguf")).refused("qwen3moe", "Leave out --mtp")
    assert strata(*run, hybrid, "--mtp", other.with_name("mtp.gguf")).refused("'qwen35'", "'qwen4exp'")
    assert strata(*run, hybrid, "--mtp", hybrid).refused("holds no MTP head")
    assert strata(*run, hybrid, "--mtp", "absent.gguf").refused("absent.gguf")
    assert strata(*run, hybrid, "--prompt-cache", "100TiB").refused("--prompt-cache 100TiB needs")


def test_requests_that_the_model_cannot_serve(strata):
    Path("ids.txt").write_text("1, 2, 320")
    assert strata("run", *TINY, "--tokens-file", "ids.txt").refused("320", "0 to 319")
    assert strata("score", *TINY, "--tokens-file", "ids.txt").refused("320", "0 to 319")
    assert strata("run", *TINY, "Hello", "--logit-bias", "320=1").refused("320", "0 to 319")
    assert strata("run", *TINY, "q" * 600).refused("exceeds the context window of 512")
    assert strata("run", *TINY, "caf\udce9").refused("not valid Unicode")


@pytest.mark.parametrize(
    ("line", "phrase", "code"),
    [
        ("run Hi --tokens-file ids.txt", "PROMPT and --tokens-file", 2),
        ("run Hi --prompt-file ids.txt", "PROMPT and --prompt-file", 2),
        ("run Hi --system A --system B", "--system is given 2 times", 2),
        ("run --prompt-file ids.txt --prompt-file other.txt", "--prompt-file is given 2 times", 2),
        ("score --text-file ids.txt --text-file other.txt", "--text-file is given 2 times", 2),
        ("run --prompt-file /dev/null", "/dev/null is empty", 1),
        ("run Hi --raw --system S", "--system and --raw", 2),
        ("run --tokens-file ids.txt --system S", "--system and --tokens-file", 2),
        ("run Hi --greedy --temp 0.5", "--greedy and --temperature", 2),
        ("run Hi --top-k many", "--top-k", 2),
        ("run Hi --colour", "strata run --help", 2),
        ("score", "--text-file or --tokens-file", 2),
        ("score --text-file ids.txt --tokens-file ids.txt", "--text-file and --tokens-file", 2),
        ("info other.gguf", "MODEL and --model", 2),
        ("walk", "walk", 2),
        ("run Why is it blue", "A prompt goes in quotes", 2),
        ("serve other.gguf", "A model goes after -m", 2),
        ("bench other.gguf", "A model goes after -m", 2),
        ("run Hi --device tpu", "--device", 1),
        ("run Hi --device cuda:1", "--devices", 1),
        ("run Hi --expert-cache lots", "--expert-cache", 1),
        ("run Hi --spec 9", "--spec is 9", 1),
        ("run Hi --spec -1", "--spec is -1", 1),
        ("run Hi --spec many", "--spec", 2),
        ("run Hi --spec-min-p -0.1", "--spec-min-p is -0.1", 1),
        ("run Hi --spec-min-p nan", "--spec-min-p is nan", 1),
        ("run Hi --spec-accept always", "match, reject", 1),
        ("run Hi --suffix-draft 65", "--suffix-draft is 65", 1),
        ("run Hi --prompt-cache lots", "--prompt-cache is 'lots'", 1),
        ("run Hi --prompt-cache -1", "--prompt-cache is '-1'", 1),
        ("run Hi --top-p 1.5", "1.5", 1),
        ("run Hi --temp nan", "nan", 1),
        ("run Hi --max-new -2", "-2", 1),
        ("run Hi --logprobs 1000", "1000", 1),
        ("run Hi --logit-bias 17", "17=-2.5", 1),
        ("run Hi --logit-bias 17=1 --logit-bias 17=2", "twice", 1),
        ("run", "Standard input is empty", 1),
        ("run --prompt-file absent.txt", "absent.txt", 1),
        ("run --tokens-file ids.txt", "ids.txt, line 2: 'x'", 1),
        ("score --tokens-file ids.txt", "ids.txt, line 2: 'x'", 1),
        ("info --parallel 0", "--parallel", 1),
    ],
)
def test_flags_and_files_are_checked_before_the_model_is_looked_for(strata, line, phrase, code):
    Path("ids.txt").write_text("1 2\nx")
    result = strata(*line.split(), "--model", "absent.gguf")
    assert result.refused(phrase, code=code) and result.out == ""


@pytest.mark.parametrize(
    ("error", "phrase"),
    [
        (MemoryError(), "lower --ram, --kv-pool"),
        (OSError(errno.EIO, "Input/output error", "a\nb\x1b"), r"a b\x1b: Input"),
    ],
)
def test_the_systems_errors_and_warnings_are_one_line_each(strata, monkeypatch, error, phrase):
    def load(*_):
        warnings.warn("[bold]Low\nmemory.", stacklevel=1)
        raise error

    monkeypatch.setattr("strata.engine.stage.CpuBackend", load)
    result = strata("run", *TINY, "Hello")
    warning, rest = result.err.split("\n", 1)
    assert warning == "warning: [bold]Low memory." and result._replace(err=rest).refused(phrase)


def test_a_models_file_is_not_taken_for_a_prompt_to_the_default_model(strata, monkeypatch):
    monkeypatch.setattr("strata.engine.engine.locate", lambda *_: pytest.fail("the default model was fetched"))
    assert strata("run", MODEL).refused("A model goes after -m", code=2)


def test_flags_for_a_gpu_that_was_not_found_get_a_warning(strata, monkeypatch):
    monkeypatch.setattr("strata.memory.machine.find_gpu", lambda _: None)
    flags = "--vram", "11GiB", "--pin", "0", "--kv-resident", "64", "--pcie-frac", "0.5"
    warning = "warning: No GPU is in use, so these do nothing: --vram, --pin, --kv-resident, --pcie-frac.\n"
    result = strata("info", MODEL, *flags)
    assert (result.code, result.err) == (0, warning)
    assert strata("info", MODEL).err == strata("info", *TINY, *flags).err == ""


def test_a_blank_message_is_refused(strata):
    assert strata("run", " \n", "--model", MODEL).refused("The prompt is empty")


def test_a_download_that_keeps_failing_is_one_line(strata, monkeypatch, caplog):
    def retry_and_fail(*_, **__):
        logging.getLogger("huggingface_hub.file_download").warning("Trying to resume download...")
        raise ConnectionError("peer closed connection")

    monkeypatch.setattr("huggingface_hub.model_info", retry_and_fail)
    assert strata("info", "owner/repo:Q8_0").refused("peer closed connection")
    assert not caplog.records
