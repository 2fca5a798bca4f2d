"""Converted checkpoints, kept so that each is converted once."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from strata.errors import ModelError
from strata.formats.cache import digest, is_sound, kept, state_of
from strata.formats.checkpoint import POOLING_FOLDERS, Checkpoint
from strata.formats.gguf import ModelFile
from strata.formats.progress import Progress

KEYS_VERSION = 3
"""Raise this whenever the converter writes other keys for some checkpoint. Only their conversions are made again."""


def converted_folder(folder: Path, progress: Progress) -> Path:
    """The conversion of a local checkpoint. It is redone when a file's size or modification time changes."""
    folder = folder.resolve()
    path = _converted(folder.name, str(folder), state_of(folder), lambda out: folder, progress)
    subfolders = [folder / "additional_chat_templates", *sorted(folder.glob(POOLING_FOLDERS))]
    return _with_current_keys(path, "".join(map(state_of, subfolders)), lambda: folder, progress)


def converted_repo(repo: str, fetch: Callable[[Path], Path], progress: Progress) -> Path:
    """The conversion of a Hugging Face checkpoint. Once made it stands for the id, and `fetch` is not called.

    `fetch` is told where the conversion will go, and returns the checkpoint's folder.
    """

    def downloaded() -> Path | None:
        from strata.formats.hub.fetch import cached_checkpoint

        return cached_checkpoint(repo)

    path = _converted(repo.partition("/")[2], repo, "", fetch, progress)
    return _with_current_keys(path, "", downloaded, progress)


def _converted(name: str, source: str, state: str, fetch: Callable[[Path], Path], progress: Progress) -> Path:
    def write(path: Path) -> None:
        from strata.convert.checkpoint import convert  # its imports take longer than finding a cached model

        convert(fetch(path), path, progress)

    return kept(f"{name}-Q8_0", source, state, write)


def _with_current_keys(path: Path, state: str, on_disk: Callable[[], Path | None], progress: Progress) -> Path:
    """`path`, or a new conversion beside it if this version writes other keys. Receipts may still need the old one.

    state    of the checkpoint's files that affect only keys
    on_disk  gives the checkpoint's folder, if that needs no download
    """
    prefix = path.stem.rpartition(".")[0]
    renewed = path.with_name(f"{prefix}.{digest(repr((path.stem, KEYS_VERSION, state)))}.gguf")
    checked = path.parent.with_name("checked") / renewed.stem  # an empty file, which says that `path` has the keys
    if is_sound(renewed):
        return renewed
    if checked.exists():
        return path
    from strata.convert.checkpoint import convert, preview

    try:
        if (folder := on_disk()) and preview(Checkpoint(folder), path).metadata != ModelFile.open(path).metadata:
            convert(folder, renewed, progress)
            return renewed
    except ModelError as error:
        warnings.warn(f"An earlier conversion is used, which may lack a setting. {error}", stacklevel=1)
        return path
    with suppress(OSError):  # a cache that cannot be written is checked at each start
        checked.parent.mkdir(exist_ok=True)
        checked.touch()
    return path
