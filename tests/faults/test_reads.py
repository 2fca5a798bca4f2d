"""A disk that fails and a model file that changes under the engine give a clear error, or the right bytes."""

import errno
import os
import shutil

import pytest

from strata import Config, Engine, ModelError
from strata.errors import ModelChangedError
from strata.formats.gguf import ModelFile
from tests.faults.support import TABLE, begin, every_device, fail, failure, old_copy, overwrite
from tests.spec.support import CONTEXT, SEEDED, STATELESS, TRAINED, ask, assert_plain, chat, noise, together

every_mode = pytest.mark.parametrize("mode", ["mmap", "direct", "ram"])
CHANGES = {
    "cut short": lambda engine: os.truncate(engine.file.paths[0], 0),
    "modified": lambda engine: overwrite(engine.file.tensor("token_embd.weight").data, bytes(64)),
}
every_change = pytest.mark.parametrize("change", CHANGES)
BAD_DISK = OSError(errno.EIO, os.strerror(errno.EIO))


def opened(path, device, **settings):
    return Engine(path, Config(device=device, max_context=CONTEXT, threads=1, spec_fixed=True, **settings))


def table_of(engine):
    backend = engine._backend
    readers = (
        [table.reader for table in backend._state.ngrams.values()]
        if engine.plan.on_gpu
        else backend._ops.ngrams.values()
    )
    return next(iter(readers))._table


def request():
    return ask(chat(), 8, SEEDED)


@every_device
@pytest.mark.parametrize(("mode", "call"), [("mmap", "fstat"), ("direct", "preadv")])
def test_a_read_of_the_n_gram_table_fails(monkeypatch, device, mode, call):
    """In the middle of an answer. A map makes no read that could fail, but it does ask whether the file is there."""
    with opened(TRAINED, device, ple_io=mode) as engine:
        begin(engine, request())
        table = table_of(engine)

        def read(rows, out):
            with monkeypatch.context() as patch:
                fail(patch, os, call, BAD_DISK)
                type(table).read(table, rows, out)

        with monkeypatch.context() as patch:
            patch.setattr(table, "read", read)
            assert failure(engine.step()[-1], ModelError, TRAINED, BAD_DISK.strerror)
        assert_plain(engine, [request()])


@every_device
def test_loading_the_n_gram_table_into_ram_fails(monkeypatch, device):
    def progress(label, done, total):
        if "n-gram" in label and not failed:
            failed.append(fail(monkeypatch, os, "preadv", BAD_DISK, [0]))

    failed = []
    monkeypatch.setattr("strata.formats.rows._LOAD_BYTES", 256)
    with Engine(
        TRAINED, Config(device=device, max_context=CONTEXT, threads=1, ple_io="ram"), progress=progress
    ) as engine:
        assert failure(*together(engine, [request()]), ModelError, TRAINED, BAD_DISK.strerror)
        assert_plain(engine, [request()])


@every_device
def test_a_read_of_the_weights_fails(monkeypatch, device):
    asked = request()  # making the first one reads the model too
    with opened(TRAINED, device) as engine:
        fail(monkeypatch, os, "preadv", BAD_DISK, [5])
        assert failure(*together(engine, [asked]), ModelError, TRAINED, BAD_DISK.strerror)
        assert_plain(engine, [asked])


def test_a_read_of_an_expert_that_numpy_does_not_keep_fails(monkeypatch):
    asked = ask(noise(9, 1), 4)
    with opened(STATELESS, "cpu", expert_cache=0) as engine:
        engine.load()
        fail(monkeypatch, os, "preadv", BAD_DISK, [len(asked.prompt) + 2])
        assert failure(*together(engine, [asked]), ModelError, STATELESS, BAD_DISK.strerror)
        assert_plain(engine, [asked], STATELESS)


@every_device
@every_change
def test_the_file_changes_before_the_load(tmp_path, device, change):
    with opened(path := old_copy(TRAINED, tmp_path), device) as engine:
        CHANGES[change](engine)
        assert failure(*together(engine, [request()]), ModelChangedError, path, change)


@every_change
@pytest.mark.parametrize("settings", [{}, {"expert_cache": 0}], ids=["kept", "read again"])
def test_the_file_changes_under_numpy(tmp_path, change, settings):
    with opened(path := old_copy(STATELESS, tmp_path), "cpu", **settings) as engine:
        begin(engine, ask(noise(9, 1), 4, ignore_eos=True))
        CHANGES[change](engine)
        assert failure(engine.step()[-1], ModelChangedError, path, change)


@every_device
@every_mode
@every_change
def test_the_n_gram_table_changes_in_its_own_file(tmp_path, device, mode, change):
    """As in the flagship, whose table has a shard to itself. Nothing else that the engine reads is touched."""
    with opened(TRAINED, device, ple_io=mode) as engine:
        (ngrams,), path = engine._network.inventory.ngrams, old_copy(TRAINED, tmp_path)
        object.__setattr__(ngrams, "table", table := ModelFile.open(path).tensor(TABLE))
        engine.load()
        if change == "modified":
            overwrite(table.data, bytes(table.data.size))
        else:
            os.truncate(path, 0)
        if mode == "ram":
            assert_plain(engine, [request()])
        else:
            assert failure(*together(engine, [request()]), ModelChangedError, path, change)


@every_device
@every_mode
@pytest.mark.filterwarnings("ignore:.*cannot be read directly")
def test_a_file_whose_name_goes_to_another_is_still_the_one_read(tmp_path, device, mode):
    with opened(path := old_copy(TRAINED, tmp_path), device, ple_io=mode) as engine:
        shutil.copyfile(STATELESS, tmp_path / "new").replace(path)
        assert_plain(engine, [request()])
