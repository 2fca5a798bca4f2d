"""Converted checkpoints, kept so that each is converted once."""

import hashlib
import os
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from strata.errors import ModelError
from strata.formats.atomic import exclusive
from strata.formats.gguf import ModelFile
from strata.formats.progress import Progress

FORMAT_VERSION = 1
"""Raise this whenever the converter's tensors change, so that older conversions are not used."""

KEYS_VERSION = 2
"""Raise this whenever the converter writes other keys for some checkpoint. Only their conversions are made again."""


def cache_folder() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("STRATA_CACHE") or shared / "strata").expanduser() / f"v{FORMAT_VERSION}"


def converted_folder(folder: Path, progress: Progress) -> Path:
    """The conversion of a local checkpoint. It is redone when a file's size or modification time changes."""
    folder = folder.resolve()
    path = _converted(folder.name, str(folder), state_of(folder), lambda out: folder, progress)
    return _with_current_keys(path, state_of(folder / "additional_chat_templates"), lambda: folder, progress)


def converted_repo(repo: str, fetch: Callable[[Path], Path], progress: Progress) -> Path:
    """The conversion of a Hugging Face checkpoint. Once made it stands for the id, and `fetch` is not called.

    `fetch` is told where the conversion will go, and returns the checkpoint's folder.
    """

    def downloaded() -> Path | None:
        from strata.formats.hub.fetch import cached_checkpoint

        return cached_checkpoint(repo)

    path = _converted(repo.partition("/")[2], repo, "", fetch, progress)
    return _with_current_keys(path, "", downloaded, progress)


def state_of(checkpoint: Path) -> str:
    """The sizes and modification times of a checkpoint's files, or of its one file."""
    files = checkpoint.iterdir() if checkpoint.is_dir() else [checkpoint]
    inputs = sorted(path for path in files if path.suffix in (".safetensors", ".json", ".jinja"))
    return repr([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in inputs if path.exists()])


def kept(name: str, source: str, state: str, write: Callable[[Path], None]) -> Path:
    """The file for a source in a state, made by `write` unless it is there. It replaces those of other states."""
    prefix = f"{name}.{_digest(source)}."
    path = cache_folder() / f"{prefix}{_digest(state)}.gguf"
    if _is_sound(path):
        return path
    try:
        with exclusive(path.with_suffix(".lock")):
            if not _is_sound(path):  # another process may have made it while this one waited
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


def _converted(name: str, source: str, state: str, fetch: Callable[[Path], Path], progress: Progress) -> Path:
    def write(path: Path) -> None:
        from strata.formats.convert import convert  # its imports take longer than finding a cached model

        convert(fetch(path), path, progress)

    return kept(f"{name}-Q8_0", source, state, write)


def _with_current_keys(path: Path, state: str, on_disk: Callable[[], Path | None], progress: Progress) -> Path:
    """A conversion, or a second one beside it if its checkpoint now gives other keys. Receipts name the first by hash.

    state    of the checkpoint's files that give only keys
    on_disk  gives the checkpoint's folder, if that needs no download
    """
    prefix = path.stem.rpartition(".")[0]
    renewed = path.with_name(f"{prefix}.{_digest(repr((path.stem, KEYS_VERSION, state)))}.gguf")
    checked = path.parent.with_name("checked") / renewed.stem  # an empty file, which says that `path` has the keys
    if _is_sound(renewed):
        return renewed
    if checked.exists():
        return path
    from strata.formats.convert import convert, has_keys_of

    try:
        if (checkpoint := on_disk()) and not has_keys_of(checkpoint, path):
            convert(checkpoint, renewed, progress)
            return renewed
    except ModelError as error:
        warnings.warn(f"An earlier conversion is used, which may lack a setting. {error}", stacklevel=1)
        return path
    with suppress(OSError):  # a cache that cannot be written is checked at each start
        checked.parent.mkdir(exist_ok=True)
        checked.touch()
    return path


def _is_sound(path: Path) -> bool:
    try:
        ModelFile.open(path)
    except ModelError:
        return False
    return True


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:10]
