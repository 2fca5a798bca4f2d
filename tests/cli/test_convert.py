from pathlib import Path

import pytest

from strata.formats.gguf import ModelFile
from tests.cli.support import CHECKPOINT, MODEL


def test_a_checkpoint_converts_to_the_same_file_by_hand_and_on_first_use(strata):
    assert strata("convert", CHECKPOINT) == (0, "checkpoint-Q8_0.gguf\n", "Converting...\n")
    run = ("run", "Hello", "--model", CHECKPOINT, "--device", "cpu", "--max-new", 1)
    assert ["Converting" in strata(*run).err for _ in range(2)] == [True, False]
    (cached,) = Path("cache").rglob("*.gguf")
    assert cached.read_bytes() == Path("checkpoint-Q8_0.gguf").read_bytes()


def test_the_output_can_be_named(strata):
    assert strata("convert", CHECKPOINT, "out.gguf").out == "out.gguf\n"
    assert ModelFile.open(Path("out.gguf")).tensors["token_embd.weight"].type.name == "Q8_0"


def test_the_output_can_be_a_folder_old_or_new(strata):
    for folder in ("models/", "models"):
        assert strata("convert", CHECKPOINT, folder).out == "models/checkpoint-Q8_0.gguf\n"


def test_what_cannot_be_converted_or_written(strata):
    Path("file").touch()
    assert strata("convert", MODEL).refused("not a safetensors checkpoint")
    assert strata("convert", CHECKPOINT, "file/out.gguf").refused("file/out.gguf cannot be written")


def test_the_output_is_checked_before_any_download(strata, monkeypatch):
    monkeypatch.setattr("strata.formats.hub.fetch.fetch_checkpoint", lambda *_: pytest.fail("The download began."))
    Path("notes.txt").touch()
    assert strata("convert", "owner/repo", "notes.txt").refused("notes.txt cannot be replaced")
    assert strata("convert", "owner/repo", "notes.txt/new/out.gguf").refused("out.gguf cannot be written")


def test_an_interrupted_conversion_leaves_nothing_in_the_cache(strata, monkeypatch):
    def interrupt(text):
        raise KeyboardInterrupt

    monkeypatch.setattr("strata.cli.terminal.note", interrupt)  # at the first report of progress
    assert strata("run", "Hello", "--model", CHECKPOINT) == (130, "", "")
    assert [path for path in Path("cache").rglob("*") if path.is_file()] == []
