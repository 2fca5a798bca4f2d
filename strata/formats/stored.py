"""The models in the two caches, by the names that `--model` takes. Nothing here uses the network."""

import difflib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from strata.errors import ModelError
from strata.formats import cache
from strata.formats.cache import CachedConversion
from strata.formats.hub import contents
from strata.formats.hub.catalog import choose_model, list_models, quant_of
from strata.formats.hub.contents import Download
from strata.formats.hub.fetch import cached_checkpoint, is_lone_head, is_settings_file, is_weights_file
from strata.formats.shards import shard_names

Convertible = Callable[[Path], bool]
"""Whether Strata converts the checkpoint in a folder. Other programs keep their models in the same cache."""


@dataclass(frozen=True, slots=True)
class StoredModel:
    """`size` is that of the files that are loaded, or None if they are not there yet."""

    name: str
    state: str
    size: int | None
    downloads: Sequence[Download] = ()
    conversions: Sequence[CachedConversion] = ()

    @property
    def paths(self) -> list[Path]:
        parts: list[Download | CachedConversion] = [*self.downloads, *self.conversions]
        return [path for part in parts for path in part.paths]


def stored_models(convertible: Convertible, names: Sequence[str] = ()) -> list[StoredModel]:
    """An older conversion's file has only a hash of its source, so it is known by name only if that is in `names`."""
    repos = contents.cached_repos()
    conversions = cache.conversions([*repos, *names, *map(_as_folder, names)])
    models: list[StoredModel] = []
    for repo in repos:
        downloads = contents.downloads_of(repo)
        ggufs = [each for each in downloads if each.name.lower().endswith(".gguf")]
        models += _gguf_models(repo, ggufs)
        models += _checkpoint(repo, [each for each in downloads if each not in ggufs], conversions, convertible)
    for source in {conversion.source for conversion in conversions} - set(repos):
        models.append(_converted(source, [each for each in conversions if each.source == source], []))
    return sorted(models, key=lambda model: model.name.lower())


def find(name: str, models: Sequence[StoredModel]) -> StoredModel:
    """The one model that `name` means. As for `--model`, what exists on disk is a path."""
    is_path = os.path.lexists(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    matches = [model for model in models if name and model.name == _as_folder(name)]
    if not (matches or is_path):
        matches = [model for model in models if model.name == name] or [*_by_file_or_quant(name, models)]
    if len(matches) == 1:
        return matches[0]
    if is_path:
        raise ModelError(
            f"{name} is a path, and Strata has made no conversion of it. Give a name that `strata list` shows: "
            "your own files are never removed."
        )
    names = [model.name for model in matches or models]
    same_repo = [other for other in names if other.partition(":")[0].lower() == name.partition(":")[0].lower()]
    close = same_repo or difflib.get_close_matches(name, names)
    advice = f"They have {' and '.join(close)}." if close else "Give a name that `strata list` shows."
    raise ModelError(f"The caches hold {'several models' if matches else 'no model'} called {name!r}. {advice}")


def disk_bytes(paths: Iterable[Path]) -> int:
    """What the files take on disk, as `du` counts it. One that several paths lead to counts once."""
    return sum(status.st_blocks * 512 for status in files_at(paths).values())


def files_at(paths: Iterable[Path]) -> dict[Path, os.stat_result]:
    """The files that the paths lead to, by their real paths. A folder stands for the files in it."""
    found = {}
    for path in paths:
        for file in path.iterdir() if path.is_dir() and not path.is_symlink() else [path]:
            with suppress(OSError):  # a broken link, or a download that has just finished
                found[Path(os.path.realpath(file))] = file.stat()
    return found


def _gguf_models(repo: str, downloads: Sequence[Download]) -> Iterator[StoredModel]:
    """Draft heads and vision encoders are models of their own here, since several quantizations may use one."""
    files = {download.name for download in downloads}
    for first in {shard_names(file)[0] for file in files}:
        shards = shard_names(first)
        own = [download for download in downloads if download.name in shards]
        copies = ([each.snapshot / shard for shard in shards] for each in own if each.snapshot)
        whole = next((copy for copy in copies if all(map(Path.is_file, copy))), None)
        is_model = first in list_models(files) and not (whole and is_lone_head(whole[0]))
        state = "unfinished" if not whole else "ready" if is_model else "head or encoder"
        size = sum(path.stat().st_size for path in whole) if whole else None
        yield StoredModel(f"{repo}:{_short_name(first, files) if is_model else first}", state, size, own)


def _short_name(first: str, files: Iterable[str]) -> str:
    """A model's quantization, if that selects it, and otherwise its file."""
    with suppress(ModelError):
        if choose_model(files, quant_of(first), "")[0] == first:
            return quant_of(first)
    return first


def _checkpoint(
    repo: str, downloads: Sequence[Download], conversions: Sequence[CachedConversion], convertible: Convertible
) -> Iterator[StoredModel]:
    weights = [each for each in downloads if is_weights_file(each.name) or not each.snapshot]
    settings = [each for each in downloads if each.snapshot and is_settings_file(each.name)]
    # If another program has downloaded more of the repository, such as ONNX weights, it still needs the settings.
    own = weights + settings if len(weights + settings) == len(downloads) else weights
    if made := [conversion for conversion in conversions if conversion.source == repo]:
        yield _converted(repo, made, own)
    elif folder := cached_checkpoint(repo):
        if weights and convertible(folder):
            yield StoredModel(repo, "not converted", None, own)
    elif any(not each.snapshot or convertible(each.snapshot) for each in weights):
        yield StoredModel(repo, "unfinished", None, own)


def _converted(source: str, conversions: Sequence[CachedConversion], downloads: Sequence[Download]) -> StoredModel:
    sizes = [conversion.size for conversion in conversions]
    if None in sizes:
        return StoredModel(source, "unfinished", None, downloads, conversions)
    state = "head or encoder" if all(conversion.part for conversion in conversions) else "ready"
    return StoredModel(source, state, sum(filter(None, sizes)), downloads, conversions)


def _by_file_or_quant(name: str, models: Sequence[StoredModel]) -> Iterator[StoredModel]:
    """The other spellings that `--model` and `--mtp` take: any case after the colon, and the name of any shard."""
    repo, _, choice = name.partition(":")
    if not choice and name.count("/") > 1:
        owner, rest, choice = name.split("/", 2)
        repo = f"{owner}/{rest}"
    for model in models:
        if model.name.startswith(f"{repo}:"):
            shards = shard_names(model.downloads[0].name)
            spellings = [model.name.partition(":")[2], *shards, *(PurePosixPath(shard).name for shard in shards)]
            if choice.upper() in map(str.upper, spellings):
                yield model


def _as_folder(name: str) -> str:
    return os.path.realpath(os.path.expanduser(name))  # noqa: PTH111 (as above)
