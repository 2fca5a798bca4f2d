"""The folder of the prefix cache on disk: private to its owner, within a budget, and shared among processes.

There is no index and no lock, so a killed process leaves nothing to repair. A file appears whole, by a rename, and any
process may remove any file at any time. A file's modification time says when it was last wanted.
"""

import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from strata.errors import ConfigError, write_errors

NAME = "strata-prefixes"  # within the user's folder, which may hold other things
SUFFIX = ".safetensors"

_SCRATCH_SUFFIX = ".partial"
_OURS = re.compile(rf"([0-9]+-)?[0-9a-f]{{64}}(\{SUFFIX}|\.\w+\{_SCRATCH_SUFFIX})?")
_ABANDONED_NS = 600 * 10**9  # a scratch file that has not been written to for so long is a killed process's
_RECOUNT_SHARE = 16  # a process counts the folder again once it has added this fraction of the budget
_LEFT_FREE = 1 << 30  # of the disk, or a twentieth of a small one


class _File(NamedTuple):
    wanted_ns: int
    path: str
    size: int


class Folder:
    def __init__(self, parent: Path, budget: int) -> None:
        """Raises ConfigError unless it can be written, and kept from other users."""
        self.path = parent.absolute() / NAME
        self._budget = budget
        self._allowance = 0  # the bytes that may be added before it is counted again
        with write_errors(f"--prompt-cache-dir {parent}"):
            self._make()
            self.path.chmod(0o700)
            tempfile.TemporaryFile(dir=self.path).close()
        if not self._is_private():
            raise ConfigError(
                f"{self.path} would hold conversations, but belongs to another user, or lies on a file system that "
                "cannot keep others out. Choose another --prompt-cache-dir."
            )

    def make_room(self, size: int, kept: int = 0) -> bool:
        """For `size` more bytes, by removing the files that were wanted longest ago.

        False if they do not fit beside the `kept` bytes that they need, which are the files that were wanted last.
        """
        if size > self._allowance:
            self._make()  # the user may have removed it
            files = sorted(self._files())
            used, disk = sum(file.size for file in files), shutil.disk_usage(self.path)
            limit = min(self._budget, used + disk.free - min(_LEFT_FREE, disk.total // 20))
            if size + kept > limit:
                return False
            slack = min(limit // _RECOUNT_SHARE, limit - size - kept)
            for file in files:
                if used + size + slack <= limit:
                    break
                self.remove(Path(file.path))
                used -= file.size
            self._allowance = size + slack
        self._allowance -= size
        return True

    @contextmanager
    def writing(self, path: Path, wanted_ns: int) -> Iterator[BinaryIO]:
        """A file that becomes `path` if the block succeeds. It is not synced: a reader checks what it gets."""
        self._make()
        path.parent.mkdir(0o700, exist_ok=True)
        descriptor, scratch = tempfile.mkstemp(_SCRATCH_SUFFIX, f"{path.stem}.", path.parent)
        try:
            with os.fdopen(descriptor, "wb") as file:
                yield file
            self.touch(Path(scratch), wanted_ns)
            Path(scratch).replace(path)
        except BaseException:
            self.remove(Path(scratch))
            raise

    def touch(self, path: Path, wanted_ns: int) -> bool:
        """Whether the file is there."""
        try:
            os.utime(path, ns=(wanted_ns, wanted_ns))
        except FileNotFoundError:
            return False
        return True

    def remove(self, path: Path) -> None:
        """A file, and its subfolder if that is then empty."""
        with suppress(OSError):
            path.unlink(missing_ok=True)
            if path.parent != self.path:
                path.parent.rmdir()

    def _make(self) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)

    def _is_private(self) -> bool:
        status = self.path.stat()
        return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)

    def _files(self) -> Iterator[_File]:
        """All that are ours. Abandoned scratch files are removed on the way."""
        folders, abandoned_ns = [str(self.path)], time.time_ns() - _ABANDONED_NS
        for folder in folders:
            with suppress(FileNotFoundError), os.scandir(folder) as entries:
                for entry in filter(lambda entry: _OURS.fullmatch(entry.name), entries):
                    with suppress(FileNotFoundError):
                        if stat.S_ISDIR((status := entry.stat(follow_symlinks=False)).st_mode):
                            folders.append(entry.path)
                        elif entry.name.endswith(_SCRATCH_SUFFIX) and status.st_ctime_ns < abandoned_ns:
                            self.remove(Path(entry.path))
                        else:
                            yield _File(status.st_mtime_ns, entry.path, status.st_size)
