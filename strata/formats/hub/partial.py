"""A download on disk, which any later process can continue at the byte where it stopped.

The bytes are cut into parts of 64 MiB, which are fetched side by side. A journal holds two little-endian uint32 for
each part: how many of its bytes have arrived, and their CRC-32. Nothing is synced until the end, so after a power cut
the journal may list more than the disk kept. The CRC finds those parts, and only they are fetched again.
"""

import hashlib
import os
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Self

from strata.formats.hub.client import NoRangesError, RemoteFile

_PART_BYTES = 64 << 20
_READ_BYTES = 1 << 20
_RECORD = struct.Struct("<II")
DATA_SUFFIX, JOURNAL_SUFFIX = ".strata-data.incomplete", ".strata-journal-v1.incomplete"
_NAME_SUFFIX = ".strata-name-v1.incomplete"
SUFFIXES = (_NAME_SUFFIX, JOURNAL_SUFFIX, DATA_SUFFIX)


def stored_bytes(stem: Path) -> int:
    """How much of a download has arrived, by its journal."""
    return sum(count for count, _ in _records(stem))


def discard(stem: Path) -> None:
    for suffix in SUFFIXES:
        Path(f"{stem}{suffix}").unlink(missing_ok=True)


def note_name(stem: Path, name: str) -> None:
    """Record which of the repository's files this is. Its stem is only a checksum, which `strata list` cannot show."""
    with ExitStack() as files:
        os.write(_open(files, f"{stem}{_NAME_SUFFIX}"), f"{name}\n".encode())


def name_of(stem: Path) -> str:
    try:
        return Path(f"{stem}{_NAME_SUFFIX}").read_text("utf-8", "replace").partition("\n")[0]
    except FileNotFoundError:
        return ""


class PartialFile:
    """The bytes `span` of a remote file, in two files whose names start with `stem`. The caller holds a lock on them.

    `digest` is fed the bytes in order while they arrive, so that checking them adds no wait at the end.
    """

    def __init__(self, stem: Path, source: RemoteFile, span: range, digest: "hashlib._Hash | None" = None) -> None:
        self._stem, self._source, self._span, self._digest = stem, source, span, digest
        self._parts = [range(first, min(first + _PART_BYTES, len(span))) for first in range(0, len(span), _PART_BYTES)]
        if not Path(f"{stem}{DATA_SUFFIX}").exists():  # someone deleted it to make room, and left the journal
            discard(stem)
        self._records = (_records(stem) + [(0, 0)] * len(self._parts))[: len(self._parts)]
        self._hashed = 0
        stem.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as files:
            self._data, self._journal = (_open(files, f"{stem}{suffix}") for suffix in (DATA_SUFFIX, JOURNAL_SUFFIX))
            self._files = files.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._files.close()

    def fetch(self, stop: int, advance: Callable[[int], None] = lambda size: None) -> None:
        """Download what is missing of the first `stop` bytes. `advance` counts them all, found on disk or new."""
        gaps = []
        for index, part in enumerate(self._parts[: -(-stop // _PART_BYTES)]):
            end = self._verify(index)
            self._hash(min(end, stop))
            advance(end - part.start)
            gaps.append(range(end, min(part.stop, stop)))
        try:
            self._receive([gap for gap in gaps if gap], advance)
        except NoRangesError:
            if self._span.start:
                raise
            self._receive([range(stop)], advance)
        self._hash(stop)

    def read(self, span: range, piece_bytes: int = _READ_BYTES) -> Iterator[bytes]:
        """Bytes that have been fetched, in pieces of which only the last may be shorter."""
        for first in span[::piece_bytes]:
            yield os.pread(self._data, min(piece_bytes, span.stop - first), first)

    def keep_as(self, path: Path) -> None:
        """Give the whole download its final name."""
        os.ftruncate(self._data, len(self._span))
        os.fsync(self._data)
        Path(f"{self._stem}{DATA_SUFFIX}").replace(path)
        discard(self._stem)

    def _verify(self, index: int) -> int:
        """Empty a part if its CRC is wrong, and return the offset where its good bytes end."""
        part, (count, expected), crc = self._parts[index], self._records[index], 0
        for piece in self.read(part[:count]):
            crc = zlib.crc32(piece, crc)
        if crc != expected or count > len(part):
            self._record(index, 0, 0)
        return self._end(index)

    def _receive(self, gaps: list[range], advance: Callable[[int], None]) -> None:
        shift = self._span.start
        with closing(self._source.read([range(gap.start + shift, gap.stop + shift) for gap in gaps])) as pieces:
            for offset, piece in pieces:
                advance(self._write(offset - shift, piece))
                self._hash(self._hashed + 2 * len(piece))  # enough to catch up, without stalling the connections

    def _write(self, offset: int, piece: bytes) -> int:
        """Write the bytes that are not yet on disk, and return their number."""
        stop, written = offset + len(piece), 0
        for index in range(offset // _PART_BYTES, -(-stop // _PART_BYTES)):
            while (first := self._end(index)) < (last := min(stop, self._parts[index].stop)):
                new, (count, crc) = piece[first - offset : last - offset], self._records[index]
                size = os.pwrite(self._data, new, first)
                self._record(index, count + size, zlib.crc32(new[:size], crc))
                written += size
        return written

    def _hash(self, stop: int) -> None:
        """Feed the digest up to `stop`, or up to the first byte that is missing."""
        while self._digest and self._hashed < min(stop, len(self._span)):
            if (end := min(self._end(self._hashed // _PART_BYTES), stop)) == self._hashed:
                return
            for piece in self.read(range(self._hashed, end)):
                self._digest.update(piece)
            self._hashed = end

    def _end(self, index: int) -> int:
        return self._parts[index].start + self._records[index][0]

    def _record(self, index: int, count: int, crc: int) -> None:
        self._records[index] = count, crc
        os.pwrite(self._journal, _RECORD.pack(count, crc), index * _RECORD.size)


def _open(files: ExitStack, path: str) -> int:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    files.callback(os.close, descriptor)
    return descriptor


def _records(stem: Path) -> list[tuple[int, int]]:
    try:
        journal = Path(f"{stem}{JOURNAL_SUFFIX}").read_bytes()
    except FileNotFoundError:
        return []
    return [*_RECORD.iter_unpack(journal[: len(journal) - len(journal) % _RECORD.size])]
