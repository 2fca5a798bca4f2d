"""Scattered rows of a table too large to load, such as the 28.8 GB of n-gram embeddings."""

import mmap
import os
import resource
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from strata.errors import ConfigError
from strata.formats.progress import Progress, silent, tally
from strata.mapping import MappedFile, advise, origin, read_into
from strata.quant.types import StoredTensor

TableIo = Literal["mmap", "direct", "ram"]
Rows = NDArray[np.int64]
Bytes = NDArray[np.uint8]

_THREADS = 32  # they mostly wait for the disk, so this is an I/O queue depth, not a number of cores
_BLOCK_BYTES = 4096  # O_DIRECT's alignment on common disks
_LOAD_BYTES = 32 << 20
_AHEAD_ROWS = 1 << 18  # four prefill chunks: 24 MB of the flagship's rows
_AHEAD_CALLS = 16
_PIECE_ROWS = 64  # that are read between two counts of the page faults
_FAULT_BYTES = 65536  # Linux maps all the cached pages in so many bytes at one page fault
_WARY_READS = 1024  # after a wait for the disk, so many reads expect one too
_OWN_USAGE = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


class RowReader:
    """Reads rows by number, for one thread at a time. The mode changes speed and memory, never a byte.

    mmap    through the page cache, which keeps the pages that are used and no others
    direct  from the disk each time, leaving the page cache alone
    ram     from a copy of the whole table, made here

    A table that is already in memory is read from there, whatever the mode.
    """

    def __init__(self, table: StoredTensor, mode: TableIo, progress: Progress = silent) -> None:
        self._count, self._row_bytes = table.data.shape
        # Two pools, so that the rows that a step needs now never queue behind those read ahead.
        self._now = ThreadPoolExecutor(_THREADS, "strata-rows")
        self._later = ThreadPoolExecutor(_THREADS, "strata-rows-ahead")
        self._ahead: deque[_ReadAhead] = deque()
        self._source: _Memory | _Mapped | _Direct
        if not (table.data.flags.c_contiguous and (place := origin(table.data))):
            self._source = _Memory(np.ascontiguousarray(table.data))
        elif mode == "ram":
            self._source = _Memory(_load(table.data, progress))
        elif mode == "direct":
            self._source = _Direct(*place)
        else:
            self._source = _Mapped(table.data, *place)

    def read(self, rows: Rows, out: Bytes) -> None:
        """Fill `out`, uint8 [len(rows), row bytes]."""
        assert out.shape == (len(rows), self._row_bytes) and self._in_range(rows)
        if not (self._ahead and isinstance(self._source, _Direct)):  # with mmap, read-ahead only warms the pages
            self._fetch(rows, out)
            return
        missing = np.arange(len(rows))
        for ahead in self._ahead:
            missing = ahead.copy_out(rows, missing, out)
        self._ahead = deque(ahead for ahead in self._ahead if ahead.unread.any())
        rest = np.empty((len(missing), self._row_bytes), np.uint8)
        self._fetch(rows[missing], rest)
        out[missing] = rest

    def read_ahead(self, rows: Rows) -> None:
        """Start on rows that will be read soon, in any order and grouping. The newest calls displace the oldest."""
        assert self._in_range(rows)
        if isinstance(self._source, _Memory) or not len(rows):
            return
        rows = np.sort(rows[:_AHEAD_ROWS])
        rows = rows[np.diff(rows, prepend=-1) > 0]
        while len(self._ahead) >= _AHEAD_CALLS or sum(len(old.rows) for old in self._ahead) + len(rows) > _AHEAD_ROWS:
            for task in self._ahead.popleft().tasks:
                task.cancel()
        data, parts = np.empty((len(rows), self._row_bytes), np.uint8), _parts(len(rows))
        ahead = _ReadAhead(rows, data, parts[0].stop, [], np.ones(len(rows), bool))
        # A cancelled task stays in the pool's queue until a thread is free, so it must not keep the rows alive.
        ahead.tasks.extend(self._later.submit(self._gather_ahead, weakref.ref(ahead), part) for part in parts)
        self._ahead.append(ahead)

    def map_cached(self) -> None:
        """If the table is in the page cache, take its page faults now. They cost several times a read of a row."""
        if isinstance(self._source, _Mapped):
            rows = np.arange(0, self._count, max(_FAULT_BYTES // self._row_bytes, 1))
            _finish([self._now.submit(self._source.touch_while_cached, rows[part]) for part in _parts(len(rows))])

    def close(self) -> None:
        for pool in (self._now, self._later):
            pool.shutdown(cancel_futures=True)
        self._ahead.clear()
        if isinstance(self._source, _Direct):
            self._source.close()
        self._source = _Memory(np.empty((0, self._row_bytes), np.uint8))

    def _in_range(self, rows: Rows) -> bool:
        return not len(rows) or bool(rows.min() >= 0 and rows.max() < self._count)

    def _fetch(self, rows: Rows, out: Bytes) -> None:
        if isinstance(self._source, _Mapped):
            if (done := self._source.gather_while_cached(rows, out)) == len(rows):
                return
            rows, out = rows[done:], out[done:]
        if len(rows) > self._source.inline_rows:
            _finish([self._now.submit(self._source.gather, rows[part], out[part]) for part in _parts(len(rows))])
            return
        if isinstance(self._source, _Mapped):
            self._source.prefetch(rows)
        self._source.gather(rows, out)

    def _gather_ahead(self, wanted: "weakref.ref[_ReadAhead]", part: slice) -> None:
        if ahead := wanted():
            self._source.gather(ahead.rows[part], ahead.data[part])


@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False)
class _ReadAhead:
    """Sorted, distinct rows that are being read into `data`. Each of `tasks` reads `size` of them."""

    rows: Rows
    data: Bytes
    size: int
    tasks: list[Future[None]]
    unread: NDArray[np.bool_]

    def copy_out(self, rows: Rows, missing: Rows, out: Bytes) -> Rows:
        """Fill the rows of `out[missing]` that were read here, and return the rest, with any whose task failed."""
        places = np.searchsorted(self.rows[:-1], wanted := rows[missing])
        held = self.rows[places] == wanted
        self.unread[places[held]] = False
        for task in np.flatnonzero(np.bincount(places[held] // self.size)):
            if self.tasks[task].exception():
                held &= places // self.size != task
        out[missing[held]] = self.data[places[held]]
        return np.asarray(missing[~held])


class _Memory:
    inline_rows = 1 << 16  # up to this many are read on the caller's thread, without the pool

    def __init__(self, data: Bytes) -> None:
        self._data = data

    def gather(self, rows: Rows, out: Bytes) -> None:
        self._data.take(rows, 0, out, "clip")  # "raise" would copy twice


class _Mapped:
    """numpy copies without the GIL, so the threads' page faults overlap."""

    inline_rows = 2048  # up to here, a system call for each row costs less than the 3 ms of waking threads
    cached_rows = 16384  # and up to here, so does copying rows that take no page fault

    def __init__(self, data: Bytes, file: MappedFile, start: int) -> None:
        self._data, self._file, self._start = data, file, start
        self._wary_reads = 0
        advise(data, "MADV_RANDOM")

    def gather_while_cached(self, rows: Rows, out: Bytes) -> int:
        """Read the first rows with neither advice nor threads, which a GPU would wait for. Returns how many.

        It stops after a piece that waited for the disk, or that had to map pages which threads would map sooner.
        """
        if self._wary_reads or len(rows) > self.cached_rows:
            self._wary_reads = max(self._wary_reads - 1, 0)
            return 0
        done, before = 0, resource.getrusage(_OWN_USAGE)
        if not before.ru_minflt:  # some sandboxes count no faults
            return 0
        with self._file.reading():
            self._file.require_unchanged()
            while done < len(rows):
                piece = slice(done, done := min(done + _PIECE_ROWS, len(rows)))
                self._data.take(rows[piece], 0, out[piece], "clip")
                usage = resource.getrusage(_OWN_USAGE)
                if usage.ru_majflt > before.ru_majflt:
                    self._wary_reads = _WARY_READS
                    break
                if len(rows) - done > self.inline_rows and usage.ru_minflt - before.ru_minflt > done // 4:
                    break
        return done

    def touch_while_cached(self, rows: Rows) -> None:
        """Stops after a piece that waited for the disk. The first is one row, so a cold table costs next to nothing."""
        done, before = 0, resource.getrusage(_OWN_USAGE)
        while done < len(rows):
            piece = rows[done : (done := done + min(done + 1, _PIECE_ROWS))]
            self.gather(piece, np.empty((len(piece), self._data.shape[1]), np.uint8))
            usage = resource.getrusage(_OWN_USAGE)
            if usage.ru_majflt > before.ru_majflt or not usage.ru_minflt:  # some sandboxes count no faults
                return

    def prefetch(self, rows: Rows) -> None:
        """Ask the kernel to read the pages of all the rows, without waiting for any."""
        madvise, row_bytes, page = self._file.madvise, self._data.shape[1], mmap.PAGESIZE
        with suppress(OSError):
            for row in rows.tolist():
                offset = self._start + row * row_bytes
                madvise(mmap.MADV_WILLNEED, offset & -page, offset % page + row_bytes)

    def gather(self, rows: Rows, out: Bytes) -> None:
        with self._file.reading():
            self._file.require_unchanged()  # a page past the end would raise SIGBUS
            self._data.take(rows, 0, out, "clip")


class _Direct:
    inline_rows = 1

    def __init__(self, file: MappedFile, start: int) -> None:
        self._file, self._start = file, start
        try:
            self._descriptor = _open_direct(file)
        except OSError as error:
            warnings.warn(
                f"{file.path} cannot be read directly ({error.strerror}), so its rows go through the page cache.",
                stacklevel=3,
            )
            self._descriptor = os.dup(file.descriptor)
        self.close: Callable[[], object] = weakref.finalize(self, os.close, self._descriptor)

    def gather(self, rows: Rows, out: Bytes) -> None:
        row_bytes = out.shape[1]
        blocks = _aligned(row_bytes + 2 * _BLOCK_BYTES)
        with self._file.reading():
            for index, offset in enumerate((self._start + rows * row_bytes).tolist()):
                skip = offset % _BLOCK_BYTES
                end = skip + row_bytes
                if os.preadv(self._descriptor, [blocks.data[: end + -end % _BLOCK_BYTES]], offset - skip) < end:
                    raise EOFError
                out[index] = blocks[skip:end]


def _open_direct(file: MappedFile) -> int:
    """Some file systems refuse the flag, and others only the first read."""
    if not hasattr(os, "O_DIRECT"):
        raise OSError(0, "this system has no O_DIRECT")
    descriptor = os.open(file.path, os.O_RDONLY | os.O_DIRECT)
    try:
        if not os.path.sameopenfile(descriptor, file.descriptor):
            raise OSError(0, "another file has taken its name")
        os.preadv(descriptor, [_aligned(_BLOCK_BYTES).data], 0)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _aligned(size: int) -> Bytes:
    buffer = np.empty(size + _BLOCK_BYTES, np.uint8)
    return buffer[-buffer.ctypes.data % _BLOCK_BYTES :][:size]


def _load(data: Bytes, progress: Progress) -> Bytes:
    try:
        flat, copy = data.reshape(-1), np.empty(data.size, np.uint8)
    except MemoryError:
        raise ConfigError(
            f"--ple-io ram needs {data.size / 2**30:.1f} GiB for the n-gram table, and the system refused it. "
            "Pass --ple-io mmap to leave the table on the disk."
        ) from None
    advance = tally(progress, "Loading the n-gram table", data.size)

    def load(part: slice) -> None:
        read_into(flat[part], copy[part])
        advance(copy[part].size)

    with ThreadPoolExecutor(4, "strata-rows") as pool:
        _finish([pool.submit(load, slice(first, first + _LOAD_BYTES)) for first in range(0, data.size, _LOAD_BYTES)])
    return copy.reshape(data.shape)


def _parts(count: int) -> list[slice]:
    """An equal share of the rows for each thread."""
    size = -(-count // _THREADS)
    return [slice(first, first + size) for first in range(0, count, size)]


def _finish(tasks: list[Future[None]]) -> None:
    """Wait for the tasks. After an error or an interrupt, cancel the rest and wait until none is writing."""
    try:
        for task in tasks:
            task.result()
    except BaseException:
        wait([task for task in tasks if not task.cancel()])
        raise
