"""Reading scattered rows of a table that stays in its file."""

import errno
import os
import threading
import tracemalloc
from contextlib import closing
from copy import copy
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

from strata.formats import rows as module
from strata.formats.rows import RowReader, TableIo
from strata.mapping import MappedFile
from strata.quant.types import StoredTensor, WeightType
from tests.formats.samples import refused
from tests.synthetic import random_tensor

ROWS, START = 601, 192  # rows straddle blocks, and the file's last block is partial
PLAIN = random_tensor(WeightType.IQ4_NL, (ROWS, 160), 0)

every_mode = pytest.mark.parametrize("mode", get_args(TableIo))
pytestmark = pytest.mark.filterwarnings("ignore:.*cannot be read directly")


def write(tensor, folder):
    (folder / "table").write_bytes(bytes(START) + tensor.data.tobytes())
    return folder / "table"


def mapped(path, tensor):
    data = np.frombuffer(MappedFile.open(path), np.uint8)[START:].reshape(ROWS, -1)
    return StoredTensor("table", tensor.type, tensor.shape, data)


@pytest.fixture
def path(tmp_path):
    return write(PLAIN, tmp_path)


@pytest.fixture
def table(path):
    return mapped(path, PLAIN)


class Disk:
    """Stands between a reader and `preadv`, to count its reads, hold those made ahead, or fail them."""

    def __init__(self, monkeypatch):
        self.reads, self.error, self.flowing, self._preadv = [], None, threading.Event(), os.preadv
        self.flowing.set()
        monkeypatch.setattr(os, "preadv", self.preadv)

    def preadv(self, *arguments):
        self.reads.append(ahead := "ahead" in threading.current_thread().name)
        assert not ahead or self.flowing.wait(60)
        if self.error:
            raise OSError(self.error, os.strerror(self.error))
        return self._preadv(*arguments)


def check(reader, rows):
    rows = np.array(rows, np.int64)
    out = np.full((len(rows), 90), 0xAA, np.uint8)
    reader.read(rows, out)
    assert np.array_equal(out, PLAIN.data[rows])


def drawn(count, seed=0):
    return np.random.default_rng(seed).integers(ROWS, size=count)


@every_mode
def test_any_rows_in_any_order(table, mode):
    with closing(RowReader(table, mode)) as reader:
        for rows in ([], [0], [ROWS - 1] * 2, drawn(16), drawn(257), range(ROWS)):
            check(reader, rows)


def test_many_rows_from_ram(table):
    with closing(RowReader(table, "ram")) as reader:
        check(reader, drawn(70_000))


@every_mode
def test_a_table_in_memory_or_with_gaps(table, mode):
    with closing(RowReader(PLAIN, mode)) as reader:
        reader.read_ahead(drawn(16))
        check(reader, drawn(16))
    with closing(RowReader(table.rows(slice(None, None, 2)), mode)) as reader:
        reader.read(np.array([3]), out := np.empty((1, 90), np.uint8))
    assert np.array_equal(out[0], PLAIN.data[6])


@every_mode
def test_reading_ahead_changes_no_byte(table, mode):
    with closing(RowReader(table, mode)) as reader:
        for seed in range(20):
            reader.read_ahead(rows := drawn(seed * 5, seed))
            expected = rows[::3].copy()
            rows[:] = 0  # the caller may reuse its array
            check(reader, [*expected, *drawn(5, seed + 1)])


def test_rows_read_ahead_are_not_read_again_however_they_are_grouped(table, monkeypatch):
    with closing(RowReader(table, "direct")) as reader:
        disk = Disk(monkeypatch)
        reader.read_ahead(np.arange(100).repeat(2))
        reader.read_ahead(np.arange(100, 200))
        check(reader, range(149, -1, -1))
        check(reader, range(150, 203))
    assert (disk.reads.count(True), disk.reads.count(False)) == (200, 3)


def test_a_read_does_not_wait_for_other_rows_read_ahead(table, monkeypatch):
    with closing(RowReader(table, "direct")) as reader:
        disk = Disk(monkeypatch)
        disk.flowing.clear()
        reader.read_ahead(np.arange(500))
        check(reader, range(500, 516))
        disk.flowing.set()
        check(reader, range(500))
    assert disk.reads.count(False) == 16


@pytest.mark.parametrize("mode", ["mmap", "direct"])
def test_what_is_never_read_is_dropped_even_while_the_disk_stalls(tmp_path, mode, monkeypatch):
    """Of 40 calls, the newest two may keep their rows, and so may one for each of the two stalled threads."""
    wide = random_tensor(PLAIN.type, (ROWS, 2560), 0)
    flowing, reading = threading.Event(), MappedFile.reading

    def stalled(file):
        assert flowing.wait(60)
        return reading(file)

    monkeypatch.setattr(module, "_AHEAD_ROWS", 2 * ROWS)
    monkeypatch.setattr(module, "_THREADS", 2)
    with closing(RowReader(mapped(write(wide, tmp_path), wide), mode)) as reader:
        monkeypatch.setattr(MappedFile, "reading", stalled)
        tracemalloc.start()
        for _ in range(40):
            reader.read_ahead(np.arange(ROWS))
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        flowing.set()
        reader.read(np.arange(ROWS), out := np.empty_like(wide.data))
    assert held < 5 * wide.data.size and np.array_equal(out, wide.data)


@every_mode
def test_closing_leaves_no_thread_or_descriptor(table, mode):
    threads, descriptors = set(threading.enumerate()), len(list(Path("/dev/fd").iterdir()))
    reader = RowReader(table, mode)
    check(reader, drawn(300))
    reader.read_ahead(drawn(ROWS))
    reader.close()
    reader.close()
    assert set(threading.enumerate()) <= threads and len(list(Path("/dev/fd").iterdir())) <= descriptors


def test_ram_reads_everything_first_with_progress(table, path, monkeypatch):
    monkeypatch.setattr(module, "_LOAD_BYTES", 20_000)
    reports = []
    with closing(RowReader(table, "ram", lambda label, done, total: reports.append((done, total)))) as reader:
        os.truncate(path, 0)
        check(reader, range(ROWS))
    assert len(reports) == 3 and reports == sorted(reports) and reports[-1] == (ROWS * 90, ROWS * 90)


@every_mode
def test_a_file_replaced_since_it_was_opened_is_still_the_one_read(table, path, mode):
    path.unlink()
    path.write_bytes(bytes(START + PLAIN.data.size))
    with closing(RowReader(table, mode)) as reader:
        check(reader, drawn(16))


def test_a_file_system_without_direct_reads(table, monkeypatch):
    disk = Disk(monkeypatch)
    disk.error = errno.EINVAL
    with pytest.warns(UserWarning, match="through the page cache"), closing(RowReader(table, "direct")) as reader:
        disk.error = None
        check(reader, [0, 45, ROWS - 1])


@every_mode
@pytest.mark.parametrize("count", [1, 300])
def test_a_file_cut_short(table, path, mode, count):
    os.truncate(path, path.stat().st_size - 1)
    with refused(path, "cut short"), closing(RowReader(table, mode)) as reader:
        reader.read_ahead(np.array([ROWS - 1]))
        check(reader, range(ROWS - count, ROWS))


def test_a_failing_disk_fails_only_the_reads_that_meet_it(table, path, monkeypatch):
    with closing(RowReader(table, "direct")) as reader:
        disk = Disk(monkeypatch)
        disk.error = errno.EIO
        reader.read_ahead(np.arange(64))
        with refused(path, os.strerror(errno.EIO)):
            check(reader, range(32))
        disk.error = None
        check(reader, range(64))


class Faults:
    """Stands in for the system's count of page faults, and notes the rows that the reader asks the kernel for."""

    def __init__(self, monkeypatch):
        self.ru_majflt, self.ru_minflt, self.major_each, self.minor_each = 0, 1, 0, 0
        self.advised = []
        monkeypatch.setattr(module, "resource", self)
        monkeypatch.setattr(module._Mapped, "prefetch", lambda _, rows: self.advised.append(len(rows)))

    def getrusage(self, who):
        self.ru_majflt += self.major_each
        self.ru_minflt += self.minor_each
        return copy(self)


def read_some(reader, count):
    rows, out = np.arange(count) * 7 % ROWS, np.zeros((count, PLAIN.data.shape[1]), np.uint8)
    reader.read(rows, out)
    assert np.array_equal(out, PLAIN.data[rows])


def test_pages_are_asked_for_only_for_a_while_after_a_wait_for_the_disk(table, monkeypatch):
    faults = Faults(monkeypatch)
    monkeypatch.setattr(module, "_WARY_READS", 2)
    with closing(RowReader(table, "mmap")) as reader:
        for count, faults.major_each in ((200, 0), (200, 1), (16, 0), (17, 0), (18, 0)):
            read_some(reader, count)
    assert faults.advised == [200 - 64, 16, 17]


def test_pages_are_always_asked_for_where_no_faults_are_counted(table, monkeypatch):
    (faults := Faults(monkeypatch)).ru_minflt = 0
    with closing(RowReader(table, "mmap")) as reader:
        read_some(reader, 200)
    assert faults.advised == [200]


@pytest.mark.parametrize(("major_each", "minor", "touched"), [(0, 1, ROWS), (1, 1, 1), (0, 0, 1)])
def test_a_table_is_mapped_only_as_far_as_it_is_known_to_be_cached(table, monkeypatch, major_each, minor, touched):
    faults, seen = Faults(monkeypatch), []
    faults.major_each, faults.ru_minflt = major_each, minor
    monkeypatch.setattr(module, "_THREADS", 1)
    monkeypatch.setattr(module, "_FAULT_BYTES", 1)
    monkeypatch.setattr(module._Mapped, "gather", lambda _, rows, out: seen.extend(rows))
    with closing(RowReader(table, "mmap")) as reader:
        reader.map_cached()
    assert seen == [*range(touched)]


@pytest.mark.parametrize(("minor_each", "on_threads"), [(0, False), (64, True)])
def test_threads_take_over_a_long_read_of_pages_that_are_not_mapped(table, monkeypatch, minor_each, on_threads):
    Faults(monkeypatch).minor_each = minor_each
    with closing(RowReader(table, "mmap")) as reader:
        read_some(reader, 5000)
        assert bool(reader._now._threads) == on_threads
