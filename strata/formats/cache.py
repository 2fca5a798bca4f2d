"""Strata's cache folder, and the GGUF files that are made once and kept in it."""

import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from strata.errors import ModelError
from strata.formats.atomic import exclusive
from strata.formats.gguf import ModelFile

FORMAT_VERSION = 1
"""Raise this whenever the converter's tensors change, so that older conversions are not used."""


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
            for outdated in path.parent.iterdir():
                if outdated.name.startswith(prefix) and outdated != path:
                    outdated.unlink(missing_ok=True)
    except OSError as error:
        raise ModelError(
            f"The cache {path.parent} cannot be written: {error.strerror}. Set STRATA_CACHE to another folder."
        ) from error
    return path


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
