"""Hugging Face's cache, written with its own layout and locks so that its tools and Strata share their files.

models--owner--repo/blobs/CHECKSUM            a file's bytes
models--owner--repo/snapshots/COMMIT/NAME     a link to them
.locks/models--owner--repo/CHECKSUM.lock      held by whoever writes the blob
"""

import errno
import glob
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from huggingface_hub import constants

from strata.errors import ModelError
from strata.formats.disk import DiskSpace, require_disk_space
from strata.formats.hub import partial
from strata.formats.hub.client import DownloadError, RemoteFile, Revision
from strata.formats.progress import Progress, tally

NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)  # exFAT, and some network shares


def snapshots(repo: str) -> list[Path]:
    """The cached commits of a repository, newest first. Each holds only the files that were fetched."""
    return sorted((folder_of(repo) / "snapshots").glob("*/"), key=lambda folder: folder.stat().st_mtime, reverse=True)


def snapshot_of(revision: Revision | RemoteFile) -> Path:
    return folder_of(revision.repo) / "snapshots" / revision.commit


def repo_of(path: Path) -> str | None:
    """The repository of a file in the cache, or of one that is not downloaded yet and is called owner/repo/NAME."""
    if not path.exists():
        return "/".join(path.parts[:2])
    folders = [folder for folder in path.absolute().parents if folder.parent == Path(constants.HF_HUB_CACHE).absolute()]
    return folders[0].name.removeprefix("models--").replace("--", "/") if folders else None


class CachedFile:
    """A repository's file in the cache, where it may be complete, partly downloaded or absent."""

    def __init__(self, remote: RemoteFile, progress: Progress) -> None:
        self.remote = remote
        self.path = snapshot_of(remote) / remote.name
        self._blob = folder_of(remote.repo) / "blobs" / remote.checksum
        self._progress = progress
        self._header_bytes = 0

    def missing_bytes(self) -> int:
        return 0 if self._complete_path() else max(self.remote.size - partial.stored_bytes(self._blob), 0)

    def header(self, count: int) -> bytes:
        """The first bytes. They become the start of the download, so they are fetched only once."""
        count = min(count, self.remote.size)
        self._header_bytes = max(self._header_bytes, count)
        with nullcontext() if self._complete_path() else self._locked():  # a full cache may be read-only
            if complete := self._complete_path():
                with complete.open("rb") as file:
                    return file.read(count)
            with self._partial() as part:
                part.fetch(count)
                return b"".join(part.read(range(count)))

    def discard_header(self) -> None:
        """Remove a download that has nothing but what `header` fetched."""
        with suppress(OSError, Timeout), lock_of(self.remote.repo, self.remote.checksum).acquire(blocking=False):
            if partial.stored_bytes(self._blob) <= self._header_bytes:
                partial.discard(self._blob)

    def download(self, advance: Callable[[int], None]) -> None:
        """Download what is missing, verify the checksum, and link the file at `path`."""
        if self.path.is_file():
            advance(self.remote.size)
            return
        with self._locked():
            if self._complete_path():
                advance(self.remote.size)
            else:
                self._fetch_blob(advance)
            if not self.path.is_file():
                self._link()

    def _complete_path(self) -> Path | None:
        return next(filter(Path.is_file, (self.path, self._blob)), None)

    @contextmanager
    def _partial(self, digest: "hashlib._Hash | None" = None) -> Iterator[partial.PartialFile]:
        with partial.PartialFile(self._blob, self.remote, range(self.remote.size), digest) as part:
            partial.note_name(self._blob, self.remote.name)
            yield part

    def _fetch_blob(self, advance: Callable[[int], None]) -> None:
        remote, digest = self.remote, self.remote.new_digest()
        with self._partial(digest) as part:
            part.fetch(remote.size, advance)
            if digest and digest.hexdigest() != remote.checksum:
                partial.discard(self._blob)  # nothing tells which of its bytes are wrong
                raise DownloadError(
                    f"{remote.path} arrived damaged and was removed: its {digest.name} hash is "
                    f"{digest.hexdigest()}, and should be {remote.checksum}. Try again; if this recurs, check any "
                    "proxy or mirror, and the disk."
                )
            part.keep_as(self._blob)

    def _link(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.unlink(missing_ok=True)  # a link whose blob was deleted
        try:
            self.path.symlink_to(os.path.relpath(self._blob, self.path.parent))
        except OSError as error:
            if error.errno not in NO_LINKS:
                raise
            self._blob.replace(self.path)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Take the blob's lock. Another process may finish the file while this one waits."""
        lock = lock_of(self.remote.repo, self.remote.checksum)
        try:
            try:
                held = lock.acquire(blocking=False)
            except Timeout:
                self._progress(label := f"Waiting for another download of {self.remote.path}", 0, 1)
                held = lock.acquire()
                self._progress(label, 1, 1)
            with held:
                # The Hub's client leaves these when it is killed, and never uses them again.
                for stranded in self._blob.parent.glob(f"{glob.escape(self._blob.name)}.{'[0-9a-f]' * 8}.incomplete"):
                    stranded.unlink()
                yield
        except OSError as error:
            raise ModelError(
                f"The download of {self.remote.name} from {self.remote.repo} failed ({error.strerror}). "
                f"Make room in {constants.HF_HUB_CACHE}, or set HF_HUB_CACHE to a folder that you can write."
            ) from error


def download(files: Sequence[CachedFile], label: str, progress: Progress) -> None:
    require_disk_space(space_needed(files))
    advance = tally(progress, label, sum(file.remote.size for file in files))
    for file in files:
        file.download(advance)


def remove_outdated(revision: Revision) -> None:
    """Remove unfinished downloads of files that the repository has replaced since, which nothing would continue."""
    current = {file.lfs.sha256 if file.lfs else file.blob_id for file in revision.listing.values()}
    if None in current:  # a mirror lists no checksums
        return
    for data in (folder_of(revision.repo) / "blobs").glob(f"*{partial.DATA_SUFFIX}"):
        if (checksum := data.name.removesuffix(partial.DATA_SUFFIX)) not in current:
            with suppress(OSError, Timeout), lock_of(revision.repo, checksum).acquire(blocking=False):
                partial.discard(data.with_name(checksum))


def space_needed(files: Sequence[CachedFile]) -> DiskSpace:
    size = sum(file.missing_bytes() for file in files)
    return DiskSpace("the download", size, Path(constants.HF_HUB_CACHE), "set HF_HUB_CACHE to a folder on another disk")


def folder_of(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")


def lock_of(repo: str, checksum: str) -> FileLock:
    return FileLock(Path(constants.HF_HUB_CACHE, ".locks", folder_of(repo).name, f"{checksum}.lock"), mode=0o664)
