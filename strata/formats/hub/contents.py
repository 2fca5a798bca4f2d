"""What Hugging Face's cache holds of a repository, and how to take some files out and leave the rest sound.

The Hub's client removes whole commits, and skips a repository that has a broken link or only unfinished files.
"""

import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants

from strata.formats.hub import partial
from strata.formats.hub.cache import NO_LINKS, folder_of, snapshots

_BOOKKEEPING = ("refs", "trees", ".no_exist")  # what the Hub's client notes about a repository's commits


@dataclass(frozen=True, slots=True)
class Download:
    """One commit's copy of a file. If it is unfinished, it has no `snapshot`, and `name` may be unknown and empty."""

    repo: str
    name: str
    snapshot: Path | None
    blob: Path | None  # None where the file is not a link to one of the repository's blobs

    @property
    def paths(self) -> list[Path]:
        if self.snapshot:
            return [self.snapshot / self.name, *([self.blob] if self.blob else [])]
        return [Path(f"{self.blob}{suffix}") for suffix in partial.SUFFIXES]


def cached_repos() -> list[str]:
    folders = Path(constants.HF_HUB_CACHE).glob("models--*--*")
    return sorted(folder.name.removeprefix("models--").replace("--", "/", 1) for folder in folders)


def downloads_of(repo: str) -> list[Download]:
    """The newest commit's come first. A file that someone saved in a snapshot's folder is not a download."""
    found = []
    for snapshot in snapshots(repo):
        for path in sorted(snapshot.rglob("*")):
            blob = _blob_of(path, repo)
            if blob or (path.is_file() and not path.is_symlink() and not _has_links(folder_of(repo))):
                found.append(Download(repo, path.relative_to(snapshot).as_posix(), snapshot, blob))
    for data in sorted((folder_of(repo) / "blobs").glob(f"*{partial.DATA_SUFFIX}")):
        blob = data.with_name(data.name.removesuffix(partial.DATA_SUFFIX))
        found.append(Download(repo, partial.name_of(blob), None, blob))
    return found


def remove_downloads(repo: str, downloads: Collection[Download]) -> None:
    """Remove the files, but not a blob that another file of any commit links to. The caller holds the blobs' locks."""
    for snapshot in {download.snapshot for download in downloads if download.snapshot}:
        _remove_from(snapshot, [download.name for download in downloads if download.snapshot == snapshot])
    for download in downloads:
        if download.blob and not download.snapshot:
            partial.discard(download.blob)
    linked = {_blob_of(path, repo) for snapshot in snapshots(repo) for path in snapshot.rglob("*")}
    _remove_blobs({each.blob for each in downloads if each.blob and each.snapshot and each.blob not in linked})
    if not any(other_files(repo)):
        for name in _BOOKKEEPING:
            shutil.rmtree(folder_of(repo) / name, ignore_errors=True)
        for folder, _, _ in os.walk(folder_of(repo), topdown=False):
            with suppress(OSError):  # a download has just begun in it
                Path(folder).rmdir()


def other_files(repo: str) -> Iterator[Path]:
    """The files and links in a repository's folder, without the client's bookkeeping."""
    folder = folder_of(repo)
    for path in folder.rglob("*"):
        if path.relative_to(folder).parts[0] not in _BOOKKEEPING and (path.is_symlink() or not path.is_dir()):
            yield path


def _remove_from(snapshot: Path, names: Collection[str]) -> None:
    status = snapshot.stat()
    for name in names:
        (snapshot / name).unlink(missing_ok=True)
        for folder in Path(name).parents:
            with suppress(OSError):  # it is not empty
                (snapshot / folder).rmdir()
    if snapshot.exists():
        with suppress(PermissionError):  # another user's folder
            os.utime(snapshot, ns=(status.st_atime_ns, status.st_mtime_ns))  # or it would pass for the newest commit
        return
    for ref in (snapshot.parents[1] / "refs").rglob("*"):  # the Hub's client calls a ref without a snapshot corrupt
        if ref.is_file() and ref.read_bytes().strip() == os.fsencode(snapshot.name):
            ref.unlink()


def _remove_blobs(blobs: Collection[Path]) -> None:
    """Newer clients link a blob to a store that repositories share. Only they know when its bytes may go."""
    if links := frozenset(filter(Path.is_symlink, blobs)):
        nothing = huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).delete_revisions()
        replace(nothing, blobs=links).execute()
    for blob in blobs:
        blob.unlink(missing_ok=True)


def _blob_of(path: Path, repo: str) -> Path | None:
    if not path.is_symlink():
        return None
    target, blobs = path.parent / path.readlink(), folder_of(repo) / "blobs"
    return blobs / target.name if target.parent.resolve() == blobs.resolve() else None


def _has_links(folder: Path) -> bool:
    """Whether the file system has symbolic links. If not, downloads lie in the snapshots themselves."""
    try:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            Path(scratch, "link").symlink_to("target")
    except OSError as error:
        return error.errno not in NO_LINKS
    return True
