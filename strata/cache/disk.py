"""The prefix cache's tier on disk, which outlasts the process and serves others.

A page's key is a hash of the key before it and of its tokens. The first stands for all else that its bytes depend on:
the model, the fingerprint and the cache salt. So conversations share the files of their common prefix, a turn adds only
its own, and no file holds a token or a salt.

    KEY.safetensors               a page. A checkpoint's last one may have fewer tokens than it has room for
    BEFORE/COUNT-KEY.safetensors  the state after that page, which has COUNT tokens and follows the page BEFORE

A model without recurrent state can also resume after any whole page. Its states are empty, and only list last pages.

A thread does the writing. The engine's own thread only copies pages out of the pool for it, a few at a time.
"""

import hashlib
import json
import os
import time
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from strata.cache.entries import VERSION, DamagedEntryError, Entry, Layout
from strata.cache.folder import SUFFIX, Folder
from strata.cache.images import FIRST_IMAGE_KEY
from strata.cache.prefix import Bytes, Match, PrefixCache
from strata.errors import OutOfMemoryError, ram_errors
from strata.numerics import PAGE_TOKENS
from strata.ops import Backend, Capacity, Network

_MOST_JOBS = 256  # that wait. Beyond, the oldest is dropped
_BATCH_FILES = 16  # that the engine's thread copies at a time
_REST = 32  # while requests run, the engine's thread then rests for so many times as long as that took
_IDLE_WAIT_SECONDS = 0.01  # for the writer, in a step that has nothing else to do
_READERS, _READ_AHEAD = 8, 32  # threads, and files
_LEAST_TOKENS = 16  # a shorter prefix is computed faster than it is read
_STATE_BYTES_PER_TOKEN = 512 << 10  # a state is written only if it saves a token for so many bytes, to spare the disk
_SPACING = 4096  # tokens between the earlier states of a conversation that keep their claim to the budget
_HEADER_BYTES, _TENSOR_BYTES = 256, 128  # bounds on a file's header, and on what each tensor adds to it


class Identity(NamedTuple):
    """All that a page's bytes depend on beside the tokens, and what they also depend on after an image."""

    model: str
    encoder: str = ""


class _File(NamedTuple):
    """An entry, which serves the first `position` tokens of a prefix."""

    path: Path
    key: str
    position: int
    is_state: bool = False


@dataclass(frozen=True, slots=True)
class Stored:
    """The first `length` tokens can be resumed from disk. `files` are the pages that RAM lacks, and then the state."""

    length: int = 0
    files: Sequence[_File] = ()


class Restored(NamedTuple):
    """A sequence holds its first `length` tokens. `state` is a copy of its slot, if that was read too."""

    length: int
    replay: int = 0
    state: Bytes | None = None


@dataclass(slots=True)
class _Job:
    """A checkpoint on its way to disk. Each of the writer's tasks returns the files that are still to be written."""

    salt: str
    keys: list[int]
    wanted_ns: int = field(default_factory=time.time_ns)
    task: Future[list[_File]] | None = None

    def stamp(self, file: _File) -> int:
        """A conversation leaves the disk from its end, so that what stays is of use."""
        return self.wanted_ns - 1000 * (file.position + file.is_state)


class DiskCache:
    """The disk fails no request. What cannot be written is dropped, and what cannot be read is computed."""

    def __init__(self, folder: Folder, identity: Identity, network: Network, capacity: Capacity) -> None:
        self._folder = folder
        self._identity = identity
        self._pages, self._states = Layout(network, "page", capacity), Layout(network, "sequence", capacity)
        self._readers = min(capacity.threads, _READERS)
        self._writer = ThreadPoolExecutor(1, "strata-disk")
        self._jobs: deque[_Job] = deque(maxlen=_MOST_JOBS)
        self._rest_until = 0.0
        self._warned = False

    @property
    def busy(self) -> bool:
        """Whether checkpoints wait to be written."""
        return bool(self._jobs)

    def find(self, salt: str, keys: Sequence[int], beyond: int) -> Stored:
        """The longest prefix of `keys` that can be resumed, if it is worth reading after the first `beyond` tokens."""
        if len(keys) < beyond + _LEAST_TOKENS:
            return Stored()
        chain, first = self._chain(salt, keys), beyond // PAGE_TOKENS
        pages = [*takewhile(_exists, islice(self._whole_pages(chain), first, None))]
        best = Stored() if self._states.size or not pages else Stored(pages[-1].position, pages)
        for page, state in self._checkpoints(chain, keys[: (first + len(pages) + 1) * PAGE_TOKENS]):
            if state.position <= max(beyond, best.length):
                break
            if _exists(page) and len(earlier := pages[: _index(page) - first]) == _index(page) - first:
                return Stored(state.position, [*earlier, page, state])
        return best

    def load(self, stored: Stored, backend: Backend, pages: Sequence[int], slot: int) -> Restored | None:
        """Fill a sequence's pages and slot, up to any file that cannot be read.

        None if that leaves nothing to resume. They then still hold the prefix that they came with.
        """
        done, restored = 0, None
        try:
            with ram_errors():
                for file, entry in self._read_all(stored.files):
                    if file.is_state:
                        backend.states.load(slot, entry.data)
                        restored = Restored(file.position, entry.replay, entry.data)
                    else:
                        backend.pages.load(pages[_index(file)], entry.data)
                        restored = None if self._states.size else Restored(file.position)
                    done += 1
        except (DamagedEntryError, OSError, OutOfMemoryError) as error:
            for file in stored.files[done:]:  # so that the request does not try them again. It will write them anew
                self._folder.remove(file.path)
            if isinstance(error, OutOfMemoryError):  # a copy may be half done
                raise
        return restored

    def add(self, salt: str, keys: list[int]) -> None:
        """Queue a checkpoint that the prefix cache has just taken."""
        if not self._states.size:  # a prompt that is sent again must compute its last token
            keys = keys[:-1]
        if len(keys) >= _LEAST_TOKENS:
            self._jobs.append(_Job(salt, keys))

    def advance(self, cache: PrefixCache, *, idle: bool) -> None:
        """Between two steps: give the writer its next task. That takes a small share of the time, unless `idle`."""
        job, started = self._jobs[0], time.perf_counter()
        if not idle and started < self._rest_until:
            return
        if job.task and not (wait([job.task], _IDLE_WAIT_SECONDS).done if idle else job.task.done()):
            return
        started, finished, job.task = time.perf_counter(), job.task, None
        try:
            with ram_errors():
                job.task = self._next_task(job, cache, finished.result() if finished else None)
        except (OutOfMemoryError, FileNotFoundError):  # the latter if another process has just made room
            pass
        except OSError as error:
            self._warn(error)
        finally:
            if not job.task:
                self._jobs.popleft()
        self._rest_until = (now := time.perf_counter()) + _REST * (now - started)

    def drop_pending(self) -> None:
        """Forget the checkpoints that wait, and let the writer end its task."""
        self._jobs.clear()
        self._writer.submit(lambda: None).result()

    def remove(self, salt: str, keys: Sequence[int]) -> None:
        """Remove every entry for a prefix of `keys`, and those that wait to be written."""
        self.drop_pending()
        chain = self._chain(salt, keys)
        for file in [*self._whole_pages(chain), *(file for pair in self._checkpoints(chain, keys) for file in pair)]:
            self._folder.remove(file.path)

    def _next_task(self, job: _Job, cache: PrefixCache, missing: list[_File] | None) -> Future[list[_File]] | None:
        """None if the job is done, or if the prefix cache has evicted its checkpoint meanwhile."""
        if missing == [] or (match := cache.find(job.salt, job.keys)).length < len(job.keys):
            return None
        if missing is None:
            return self._writer.submit(self._prepare, job)
        entries = {file: self._entry(file, cache, match) for file in missing[:_BATCH_FILES]}
        return self._writer.submit(self._write, job, entries, missing[_BATCH_FILES:])

    def _entry(self, file: _File, cache: PrefixCache, match: Match) -> Entry:
        if not file.is_state:
            return Entry(self._pages.tensors, cache.page_bytes(match, _index(file)))
        if match.checkpoint:
            return Entry(self._states.tensors, match.checkpoint.state, match.checkpoint.replay)
        return Entry({}, np.empty(0, np.uint8))

    def _prepare(self, job: _Job) -> list[_File]:
        """The files that a checkpoint lacks, with room made for them. Those that it has are marked as wanted."""
        keys, chain = job.keys, self._chain(job.salt, job.keys)
        earlier = [*self._checkpoints(chain, keys)][::-1]
        page, state = self._checkpoint(chain, keys, len(keys))
        gain = len(keys) - (earlier[-1][1].position if earlier else 0)
        if too_close := gain * _STATE_BYTES_PER_TOKEN < self._states.size or not gain:
            if not earlier:
                return []
            page, state = earlier.pop()
        self._demote(earlier, job)
        files = [*islice(self._whole_pages(chain), _index(page)), page, state]
        missing = [file for file in files if not self._folder.touch(file.path, job.stamp(file))]
        if too_close and state in missing:  # it has just been removed, and this job has the bytes of another
            return []
        size = sum(map(self._size, missing))
        if size and not self._folder.make_room(size, kept=sum(map(self._size, files)) - size):
            raise OSError(0, f"a conversation of {len(keys):,} tokens does not fit")
        return missing

    def _demote(self, earlier: Sequence[tuple[_File, _File]], job: _Job) -> None:
        """Let most of a conversation's earlier checkpoints go first, so that it does not crowd out all others.

        The last stays, since a client may send the answer back changed. So do the first, which is often that of a
        system prompt, and one for every so many tokens.
        """
        kept = -_SPACING
        for index, (page, state) in enumerate(earlier):
            if stays := index == len(earlier) - 1 or state.position >= kept + _SPACING:
                kept = state.position
            for file in (page, state) if page.position % PAGE_TOKENS else (state,):
                self._folder.touch(file.path, job.stamp(file) if stays else 0)

    def _write(self, job: _Job, entries: dict[_File, Entry], rest: list[_File]) -> list[_File]:
        for file, entry in entries.items():
            with self._folder.writing(file.path, job.stamp(file)) as opened:
                entry.write(opened, file.key)
        return rest

    def _read_all(self, files: Sequence[_File]) -> Iterator[tuple[_File, Entry]]:
        """In order. The last is read from the start, since a state is as large as a hundred pages."""
        pool = ThreadPoolExecutor(self._readers, "strata-disk")
        try:
            reads = {files[-1]: pool.submit(self._read, files[-1])}
            for index, file in enumerate(files):
                for ahead in files[index : index + _READ_AHEAD]:
                    if ahead not in reads:
                        reads[ahead] = pool.submit(self._read, ahead)
                yield file, reads.pop(file).result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _read(self, file: _File) -> Entry:
        with file.path.open("rb") as opened:
            entry = Entry.read(opened, file.key)
        return self._layout(file).adapt(entry, file.position)

    def _chain(self, salt: str, keys: Sequence[int]) -> list[str]:
        """The key that comes before the first page, and then that of each whole page."""
        chain = [_hash(VERSION, self._identity.model, salt)]
        for stop in range(PAGE_TOKENS, len(keys) + 1, PAGE_TOKENS):
            chain.append(self._page_key(chain[-1], keys[stop - PAGE_TOKENS : stop]))
        return chain

    def _page_key(self, before: str, keys: Sequence[int]) -> str:
        return _hash(before, keys, self._identity.encoder if max(keys) >= FIRST_IMAGE_KEY else "")

    def _whole_pages(self, chain: Sequence[str]) -> Iterator[_File]:
        for count, key in enumerate(chain[1:], 1):
            yield _File(self._folder.path / f"{key}{SUFFIX}", key, count * PAGE_TOKENS)

    def _checkpoint(self, chain: Sequence[str], keys: Sequence[int], position: int) -> tuple[_File, _File]:
        """The last page of a checkpoint after so many tokens, and its state."""
        index = (position - 1) // PAGE_TOKENS
        own = keys[index * PAGE_TOKENS : position]
        key = self._page_key(chain[index], own)
        name = f"{len(own)}-{key}"
        page = _File(self._folder.path / f"{key}{SUFFIX}", key, position)
        return page, _File(self._folder.path / chain[index] / f"{name}{SUFFIX}", name, position, is_state=True)

    def _checkpoints(self, chain: Sequence[str], keys: Sequence[int]) -> Iterator[tuple[_File, _File]]:
        """Those whose states are on disk for a prefix of `keys`, the longest first."""
        for start in reversed(range(0, len(keys), PAGE_TOKENS)):
            names: set[str] = set()
            with suppress(OSError):
                names.update(os.listdir(self._folder.path / chain[start // PAGE_TOKENS]))  # noqa: PTH208
            counts = {name.partition("-")[0] for name in names}
            for position in range(min(start + PAGE_TOKENS, len(keys)), start, -1) if names else ():
                if str(position - start) in counts:
                    page, state = self._checkpoint(chain, keys, position)
                    if state.path.name in names:
                        yield page, state

    def _layout(self, file: _File) -> Layout:
        return self._states if file.is_state else self._pages

    def _size(self, file: _File) -> int:
        layout = self._layout(file)
        return _HEADER_BYTES + _TENSOR_BYTES * len(layout.tensors) + layout.size

    def _warn(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"The prefix cache cannot be written to {self._folder.path}: {error.strerror}. The answers are the "
                "same, but such prompts are read again after a restart. Check the disk and --prompt-cache-disk.",
                stacklevel=1,
            )


def _hash(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _index(file: _File) -> int:
    """Of the page in which its last token lies."""
    return (file.position - 1) // PAGE_TOKENS


def _exists(file: _File) -> bool:
    return os.path.isfile(file.path)  # noqa: PTH113  (Path.is_file raises some errors of the disk)
