"""The prefix cache on disk: every engine here is a restart, and must give the bytes of a cold one."""

import errno
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors import safe_open

from strata import Config, ConfigError, Engine, ModelError, NumericsError
from strata.cache.entries import Entry
from strata.cache.folder import NAME, Folder
from tests.spec.support import (
    CONTEXT,
    SEEDED,
    STATELESS,
    TRAINED,
    ask,
    assert_plain,
    audit,
    code,
    counts,
    noise,
    plain,
    reused,
    said,
    script_drafts,
    together,
)
from tests.test_families import FIXTURES

WINDOWED = FIXTURES / "gpt-oss/model.gguf"
FIRST = ask(noise(140, 0), 2)
SECOND = ask([*FIRST.prompt, *noise(5, 1)], 2, SEEDED)  # the next turn
KEPT = 139  # all of the first turn's prompt but its last token


def opened(folder, model=TRAINED, **settings):
    usual = {"device": "cpu", "max_context": CONTEXT, "threads": 2, "spec_fixed": True}
    return Engine(model, Config(**usual | settings, prompt_cache_dir=folder))


def restarted(folder, request=SECOND, model=TRAINED, **settings):
    """The tokens that a new engine reuses for a request."""
    with opened(folder, model, **settings) as engine:
        (answer,) = assert_plain(engine, [request], model)
        audit(engine)
    return reused(answer)


def files(folder):
    """The pages in their order, and then the states."""
    found = sorted((folder / NAME).rglob("*.safetensors"), key=lambda path: -path.stat().st_mtime_ns)
    return sorted(found, key=lambda path: path.parent.name != NAME)


def size(folder):
    return sum(path.stat().st_size for path in files(folder))


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """Gives a copy of a folder to which an engine has written the first turn."""
    originals = {}

    def copy(model=TRAINED, **settings):
        if (key := (model, *settings.items())) not in originals:
            originals[key] = tmp_path_factory.mktemp("original")
            assert restarted(originals[key], FIRST, model, **settings) == 0
        return shutil.copytree(originals[key], tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)

    return copy


@pytest.mark.parametrize("model", [TRAINED, STATELESS], ids=["recurrent", "stateless"])
def test_a_conversation_outlasts_a_restart_and_adds_only_its_new_files(filled, model):
    folder = filled(model)
    before = {path: path.stat().st_ino for path in files(folder)}
    assert restarted(folder, SECOND, model) >= KEPT
    assert before.items() < {path: path.stat().st_ino for path in files(folder)}.items()
    assert restarted(folder, SECOND, model, parallel=1, prefill=16) == len(SECOND.prompt) - 1


def test_a_prompt_that_parts_midway_takes_whole_pages_if_there_is_no_state(filled):
    assert restarted(filled(STATELESS), ask([*FIRST.prompt[:135], 1], 2), STATELESS) == 128


@pytest.mark.parametrize(
    ("model", "writer", "reader"),
    [
        (TRAINED, {}, {"spec": 0}),
        (TRAINED, {}, {"spec": 8, "devices": "cpu,cpu", "device": "auto"}),
        (TRAINED, {"spec": 0}, {}),
        (WINDOWED, {}, {"spec": 0}),
        (WINDOWED, {}, {"spec": 8}),
    ],
)
def test_an_entry_serves_other_drafts_and_devices(cluster, filled, model, writer, reader):
    assert restarted(filled(model, **writer), SECOND, model, **reader) == KEPT


@pytest.mark.gpu
@pytest.mark.parametrize("model", [TRAINED, STATELESS, WINDOWED], ids=["recurrent", "stateless", "windowed"])
def test_a_gpu_and_numpy_resume_each_others_entries(filled, model):
    kept = restarted(filled(model), SECOND, model)
    assert kept == KEPT + (model == STATELESS)  # which needs no checkpoint, and so keeps the last token too
    assert restarted(filled(model, device="cuda"), SECOND, model, spec=0) == kept
    assert restarted(filled(model), SECOND, model, device="cuda", kv_resident=64) == kept


def test_the_kernels_store_gives_numpy_its_entries(gpu, filled):
    """The entries pass through a GPU's pool and slots on their way to another folder, without a step."""
    source, target = filled(), filled(spec=0)
    shutil.rmtree(target / NAME)
    with opened(source, device="cuda") as engine:
        engine.load()
        engine.submit(SECOND)
        assert engine._allocator.admit(*engine._allocator.waiting, CONTEXT)
        engine._allocator.disk._folder = Folder(target, 1 << 30)
    assert restarted(target) == KEPT


@pytest.mark.parametrize("spec", [0, 2, 8])
def test_a_state_that_lacks_accepted_drafts_serves_any_window(tmp_path, monkeypatch, spec):
    """The engine is closed after a round that accepted three drafts, which only a window as wide can replay."""
    request = ask(code(20), 26)
    answer = plain(request).token_ids
    with opened(tmp_path) as engine:
        script_drafts(engine, monkeypatch, lambda _: answer)
        engine.submit(request)
        while not (engine.running and (seq := next(iter(engine._allocator.running))).confirmed > 36):
            engine.step()
        length, replay = seq.confirmed, seq.replay
    assert replay == 3
    assert restarted(tmp_path, ask((request.prompt + answer)[: length + 2], 2), spec=spec) == length


def test_with_rejection_sampling_only_the_same_heads_entries_serve(filled):
    """Its tokens depend on the drafts, and so on the head's own KV cache."""
    request, folder = replace(SECOND, max_new=6), filled(spec=0)
    with opened(folder, spec_accept="reject") as engine:
        cold = engine.generate(request)
    with opened(folder, spec_accept="reject") as engine:
        warm = engine.generate(request)
    assert (reused(cold), reused(warm)) == (0, len(request.prompt) - 1)
    assert (said(warm), counts(warm)) == (said(cold), counts(cold))


def test_another_key_format_or_model_finds_nothing(filled, tmp_path):
    folder, data = filled(STATELESS), bytearray(STATELESS.read_bytes())
    assert restarted(folder, replace(SECOND, cache_salt="another key"), STATELESS) == 0
    assert restarted(folder, replace(SECOND, cache_prompt=False), STATELESS) == 0
    data[-100] ^= 1
    (tuned := tmp_path / "tuned.gguf").write_bytes(data)
    for model, settings in ((tuned, {}), (STATELESS, {"kv": "int16"}), (STATELESS, {"rope_scale": 2})):
        with opened(folder, model, **settings) as engine:
            assert reused(engine.generate(SECOND)) == 0
    assert restarted(folder, SECOND, shutil.copy(STATELESS, tmp_path / "renamed.gguf")) >= KEPT


def test_a_model_that_is_replaced_before_it_is_hashed_is_refused(tmp_path):
    engine = opened(tmp_path, shutil.copy(STATELESS, tmp_path / "model.gguf"))
    shutil.copy(WINDOWED, tmp_path / "new.gguf").replace(tmp_path / "model.gguf")
    with pytest.raises(ModelError, match="has been replaced since it was opened"):
        engine.load()


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


DAMAGE = {
    "empty": lambda data, other: b"",
    "cut": lambda data, other: data[:-1],
    "longer": lambda data, other: data + b"\0",
    "altered data": lambda data, other: flip(data, len(data) - 9),
    "altered header": lambda data, other: data.replace(b'"replay":"0"', b'"replay":"1"'),
    "huge header": lambda data, other: flip(data, 7),
    "later version": lambda data, other: data.replace(b'"version":"1"', b'"version":"2"'),
    "no object": lambda data, other: (2).to_bytes(8, "little") + b"[]",
    "another's": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_page_costs_only_those_from_it_on(filled, damage):
    first, second, *_ = files(folder := filled(STATELESS))
    second.write_bytes(DAMAGE[damage](second.read_bytes(), first.read_bytes()))
    assert restarted(folder, SECOND, STATELESS) == 64


@pytest.mark.parametrize("index", [1, -1], ids=["page", "state"])
def test_a_bad_entry_of_a_recurrent_model_is_computed_and_written_again(filled, index):
    path = files(folder := filled())[index]
    path.write_bytes(flip(path.read_bytes(), path.stat().st_size // 2))
    assert restarted(folder) == 0
    assert restarted(folder) == len(SECOND.prompt) - 1


def test_entries_that_lead_to_a_nan_are_removed(filled):
    """They are whole, as if a passing fault had come before they were written."""
    path = files(folder := filled())[-1]
    with path.open("rb") as file:
        entry = Entry.read(file, path.stem)
    entry.arrays()["0.matrices"].fill(np.nan)
    with path.open("wb") as file:
        entry.write(file, path.stem)
    with opened(folder) as engine, pytest.raises(NumericsError):
        engine.generate(SECOND)
    assert files(folder) == []


def test_the_files_are_private_safetensors_without_tokens_or_keys(tmp_path):
    (folder := tmp_path / "shared").mkdir(0o755)
    (folder / NAME).mkdir(0o777)
    restarted(folder, ask(code(20), 1, cache_salt="secret"))
    assert stat.S_IMODE(folder.stat().st_mode) == 0o755
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("*")} == {0o700, 0o600}
    page, state = files(folder)
    with safe_open(state, "np") as file:
        assert file.metadata().keys() == {"format", "version", "key", "replay", "checksum"}
        assert file.metadata()["version"] == "1" and file.get_tensor("0.matrices").any()
    assert b"secret" not in page.read_bytes() + state.read_bytes()


def test_a_folder_that_cannot_serve_is_refused_at_the_start(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=r"--prompt-cache-dir .*file cannot be written: Not a directory"):
        opened(tmp_path / "file").load()
    with pytest.raises(ConfigError, match="needs room in RAM for a checkpoint"):
        opened(tmp_path, prompt_cache="1KiB").load()
    with pytest.raises(ConfigError, match="--prompt-cache 0 turns off"):
        opened(tmp_path, prompt_cache=0).load()
    with pytest.raises(ConfigError, match="has no effect without --prompt-cache-dir"):
        Config(prompt_cache_disk="1GiB")
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(ConfigError, match="belongs to another user"):
        opened(tmp_path).load()


def test_a_full_disk_costs_only_time_and_leaves_no_piece(tmp_path, monkeypatch):
    def write(entry, file, key):
        file.write(b"the start")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with opened(tmp_path, STATELESS) as engine:
        with monkeypatch.context() as patch, pytest.warns(UserWarning, match="No space left") as warned:
            patch.setattr(Entry, "write", write)
            assert_plain(engine, [FIRST, ask(noise(70, 2), 2)], STATELESS)
        assert len(warned) == 1 and not [*(tmp_path / NAME).iterdir()]
        shutil.rmtree(tmp_path / NAME)
        assert_plain(engine, [SECOND], STATELESS)
    assert restarted(tmp_path, SECOND, STATELESS) == len(SECOND.prompt) - 1


def test_the_budget_evicts_the_end_of_the_least_recent_conversation(filled):
    whole = size(folder := filled(STATELESS))
    (notes := folder / NAME / "notes.txt").write_text("not an entry")
    budget = {"prompt_cache_disk": whole * 3 // 2}
    restarted(folder, other := ask(noise(140, 2), 1), STATELESS, **budget)
    assert size(folder) <= whole * 3 // 2 and notes.exists()
    with opened(folder, STATELESS, **budget) as engine:
        engine.load()
        lengths = [engine._allocator.disk.find("", request.prompt, 0).length for request in (FIRST, other)]
    assert lengths == [128, KEPT]


def test_what_cannot_fit_evicts_nothing(filled):
    before = files(folder := filled(STATELESS))
    with pytest.warns(UserWarning, match="a conversation of 299 tokens does not fit"):
        restarted(folder, ask(noise(300, 2), 1), STATELESS, prompt_cache_disk=size(folder))
    assert files(folder) == before


def test_some_of_the_disk_is_left_free(filled, monkeypatch):
    folder = filled(STATELESS)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1 << 40, free=1 << 30))
    used = size(folder)
    assert Folder(folder, 1 << 40).make_room(used // 2) and 0 < size(folder) <= used // 2


def test_a_conversations_earlier_turns_go_before_other_conversations(tmp_path):
    with opened(tmp_path, STATELESS) as engine:
        together(engine, [other := ask(noise(40, 2), 1)])
        for length in (20, 30, 40, 50, 60):
            together(engine, [ask(FIRST.prompt[:length], 1)])
    demoted = [path.name for path in tmp_path.glob("*/*/*") if path.stat().st_mtime_ns == 0]
    assert sorted(name[:3] for name in demoted) == ["29-", "39-"]
    assert restarted(tmp_path, other, STATELESS) == 39


def test_a_large_state_is_not_written_for_a_few_tokens(filled, monkeypatch):
    before = files(folder := filled())
    monkeypatch.setattr("strata.cache.disk._STATE_BYTES_PER_TOKEN", before[-1].stat().st_size // 30)
    assert restarted(folder) == KEPT and restarted(folder, ask(code(25), 1)) == 0
    assert files(folder) == before


def test_processes_share_the_folder_and_a_kill_loses_only_what_was_being_written(tmp_path, monkeypatch):
    own, lost = noise(70, 2), noise(140, 3)
    command = [sys.executable, "-m", "tests.spec.killed", STATELESS, tmp_path]
    work = [([FIRST.prompt, own], 0), ([FIRST.prompt], 0), ([lost], 2)]
    processes = [subprocess.Popen([*command, json.dumps(prompts), str(victim)]) for prompts, victim in work]
    assert [process.wait() for process in processes] == [-signal.SIGKILL] * 3
    assert len([*tmp_path.rglob("*.partial")]) == 1
    monkeypatch.setattr("strata.cache.folder._ABANDONED_NS", 0)
    with opened(tmp_path, STATELESS) as engine:
        answers = assert_plain(engine, [SECOND, ask(own, 1), ask(lost, 1)], STATELESS)
    assert [*map(reused, answers)] == [KEPT, 69, 64] and not [*tmp_path.rglob("*.partial")]
