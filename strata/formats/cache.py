"""Strata's cache folder, and the GGUF files that are made once and kept in it.

v1/NAME.SOURCE.STATE.gguf       a conversion, where SOURCE and STATE are digests
v1/NAME.SOURCE.STATE.download/  the tensors of a draft head, until it is converted
sources-v1/SOURCE               the text that SOURCE is the digest of, if it is known
checked/NAME.SOURCE.STATE       see convert/cache.py
"""

import glob
import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from strata.errors import ModelError
from strata.formats.atomic import exclusive, require_unlocked
from strata.formats.gguf import ModelFile

FORMAT_VERSION = 1
"""Raise this whenever the converter's tensors change, so that older conversions are not used."""

_FILE = re.compile(r"(?P<prefix>.+\.(?P<source>[0-9a-f]{10}))\.[0-9a-f]{10}\.(gguf|download)")
_SCRATCH_FILE = re.compile(rf"\.{_FILE.pattern}\.strata-partial")


@dataclass(frozen=True, slots=True)
class CachedConversion:
    """All that `kept` has made of one source: whole files, and what an interrupted conversion left."""

    prefix: str  # NAME.SOURCE
    source: str  # owner/repo or a path. If it is not known, the prefix
    part: str | None  # such as "mtp", if it is not the model itself
    paths: tuple[Path, ...]

    @property
    def size(self) -> int | None:
        """That of the newest whole file."""
        files = [path.stat() for path in self.paths if path.suffix == ".gguf" and is_sound(path)]
        return max(files, key=lambda status: status.st_mtime_ns).st_size if files else None

    def require_idle(self) -> None:
        """Raise filelock's Timeout if a process is making it."""
        for path in self.paths:
            stem = path.stem[1:].removesuffix(".gguf") if _SCRATCH_FILE.fullmatch(path.name) else path.stem
            require_unlocked(path.with_name(f"{stem}.lock"))

    def remove(self) -> None:
        for path in self.paths:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
                Path(f"{path}.lock").unlink(missing_ok=True)  # of a conversion that was killed
        for checked in cache_folder().with_name("checked").glob(f"{glob.escape(self.prefix)}.*"):
            checked.unlink()
        (_sources_folder() / self.prefix.rpartition(".")[2]).unlink(missing_ok=True)


def cache_folder() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("STRATA_CACHE") or shared / "strata").expanduser() / f"v{FORMAT_VERSION}"


def state_of(checkpoint: Path) -> str:
    """The sizes and modification times of a checkpoint's files, or of its one file."""
    files = checkpoint.iterdir() if checkpoint.is_dir() else [checkpoint]
    inputs = sorted(path for path in files if path.suffix in (".safetensors", ".json", ".jinja"))
    return repr([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in inputs if path.exists()])


def kept(name: str, source: str, state: str, write: Callable[[Path], None]) -> Path:
    """The cached file for a `source`, made by `write` if it is missing or the source's `state` has changed."""
    prefix = f"{name}.{digest(source)}."
    path = cache_folder() / f"{prefix}{digest(state)}.gguf"
    if is_sound(path):
        return path
    try:
        with exclusive(path.with_suffix(".lock")):
            if not is_sound(path):  # another process may have made it while this one waited
                write(path)
                _note_source(source)
            for outdated in path.parent.iterdir():
                if outdated.name.startswith(prefix) and outdated != path:
                    outdated.unlink(missing_ok=True)
    except OSError as error:
        raise ModelError(
            f"The cache {path.parent} cannot be written: {error.strerror}. Set STRATA_CACHE to another folder."
        ) from error
    return path


def conversions(likely: Iterable[str]) -> list[CachedConversion]:
    """What the cache holds. A source that was not noted is recognized if it is among the `likely` ones."""
    noted = [os.fsdecode(path.read_bytes()) for path in _sources_folder().glob("*")]
    sources = {digest(source): source for name in (*noted, *likely) for source in (name, f"mtp:{name}")}
    paths: dict[tuple[str, str], list[Path]] = {}
    for path in sorted(cache_folder().glob("*")):
        if found := _SCRATCH_FILE.fullmatch(path.name) or _FILE.fullmatch(path.name):
            paths.setdefault((found["prefix"], sources.get(found["source"], found["prefix"])), []).append(path)
    return [CachedConversion(prefix, *_name_and_part(source), tuple(own)) for (prefix, source), own in paths.items()]


def without_digests(path: str) -> str:
    """The path of a file that `kept` made, as a person would name it. Any other path is returned as it is."""
    return re.sub(r"(\.[0-9a-f]{10}){2}(?=\.gguf$)", "", path)


def is_sound(path: Path) -> bool:
    try:
        ModelFile.open(path)
    except ModelError:
        return False
    return True


def digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:10]


def _name_and_part(source: str) -> tuple[str, str | None]:
    found = re.match(r"([a-z]+):(?=.*/)", source)
    return (source[found.end() :], found[1]) if found else (source, None)


def _note_source(source: str) -> None:
    with suppress(OSError):  # the conversion is usable without it
        _sources_folder().mkdir(exist_ok=True)
        (_sources_folder() / digest(source)).write_bytes(os.fsencode(source))


def _sources_folder() -> Path:
    return cache_folder().with_name("sources-v1")
