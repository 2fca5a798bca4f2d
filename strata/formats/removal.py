"""Removing models from the caches. Nothing is removed while a process reads or writes any of them."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from filelock import Timeout

from strata.errors import ModelError
from strata.formats.hub.cache import lock_of
from strata.formats.hub.contents import remove_downloads
from strata.formats.stored import StoredModel, files_at


def remove(models: Sequence[StoredModel]) -> Iterator[tuple[StoredModel, int]]:
    """Remove each model, and yield it with the bytes that this freed. What is linked from elsewhere frees nothing."""
    for model in models:
        _require_unused(model)
    with _locked(models):
        for model in models:
            files = files_at(model.paths)
            with _removal_errors(model):
                for conversion in model.conversions:
                    conversion.remove()
                if model.downloads:
                    remove_downloads(model.downloads[0].repo, model.downloads)
            gone = [status for path, status in files.items() if status.st_nlink == 1 and not path.exists()]
            yield model, sum(status.st_blocks * 512 for status in gone)


def _require_unused(model: StoredModel) -> None:
    """A server would go on running, but the space would stay taken, and its next start would download the model."""
    if users := _processes_using(files_at(model.paths)):
        raise ModelError(f"{model.name} is in use by {' and '.join(users)}. Stop that first; nothing was removed.")


def _processes_using(files: Collection[Path]) -> list[str]:
    users = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):  # it has ended, or belongs to another user
            if process.pid != os.getpid() and any(Path(file.path) in files for file in process.open_files()):
                users.append(f"process {process.pid} ({process.name()})")
    return users


@contextmanager
def _locked(models: Sequence[StoredModel]) -> Iterator[None]:
    """Hold the locks that a download or a conversion of the models would take. These show other users' work too."""
    taken: set[tuple[str, str]] = set()
    with ExitStack() as locks:
        for model in models:
            blobs = {(download.repo, download.blob.name) for download in model.downloads if download.blob} - taken
            taken |= blobs
            with _removal_errors(model):
                for repo, checksum in blobs:
                    locks.enter_context(lock_of(repo, checksum).acquire(blocking=False))
                for conversion in model.conversions:
                    conversion.require_idle()
        yield


@contextmanager
def _removal_errors(model: StoredModel) -> Iterator[None]:
    try:
        yield
    except Timeout:
        raise ModelError(
            f"{model.name} is being downloaded or converted. Stop that first; nothing was removed."
        ) from None
    except OSError as error:
        raise ModelError(
            f"{model.name} cannot be removed: {error.filename}: {error.strerror}. Check the folder's permissions."
        ) from error
