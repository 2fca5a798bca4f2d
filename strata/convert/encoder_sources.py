"""Find the file of a model's vision encoder, and download it if need be."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from strata.errors import ModelError, read_errors
from strata.formats.gguf import Check, ModelFile
from strata.formats.hub.catalog import quant_of
from strata.formats.locate import HubName, parse_source
from strata.formats.progress import Progress
from strata.formats.shards import model_stem
from strata.vision.families import require_seeing

_PRECISIONS = ("BF16", "F16", "F32", "Q8_0")  # the best first. Checkpoints are in BF16, so F32 is only larger


def locate_encoder(source: str | Path, progress: Progress, check: Check) -> Path:
    """The file that `--mmproj` names: a path, `owner/repo`, `owner/repo:QUANT` or `owner/repo/file.gguf`."""
    with read_errors(source):
        parsed = parse_source(source, companion="vision encoder")
        if isinstance(parsed, HubName):
            return _fetch(parsed.repo, parsed.choice or "", "", progress, check)
        return parsed / _choose(_names(parsed), "", str(parsed)) if parsed.is_dir() else parsed


def find_encoder(file: ModelFile, progress: Progress, check: Check) -> Path:
    """For `--vision`: the encoder in the repository that a model's file came from, or else beside that file."""
    from strata.formats.hub.cache import repo_of

    require_seeing(file.metadata)
    model = file.paths[0]
    with read_errors(model):
        if repo := repo_of(model):
            return _fetch(repo, "", model.name, progress, check)
        folder = model.absolute().parent
        # A repository keeps a large model in a folder named for its quantization, and the encoder above that.
        if not _list_encoders(_names(folder)) and folder.name.upper() == quant_of(model.name):
            folder = folder.parent
        return folder / _choose(_names(folder), "", str(folder), model.name)


def _fetch(repo: str, choice: str, model: str, progress: Progress, check: Check) -> Path:
    from strata.formats.hub.fetch import fetch_gguf

    def choose(files: Iterable[str], label: str, repo: str) -> list[str]:
        return [_choose(files, choice, repo, model)]

    return fetch_gguf(repo, choice or "mmproj", progress, check, choose)


def _choose(files: Iterable[str], choice: str, place: str, model: str = "") -> str:
    """The one encoder that a quantization or a file's name means. With no `choice`, the `model`'s most precise."""
    files = sorted(files)
    encoders = _list_encoders(files)
    if choice.lower().endswith(".gguf"):
        matches = [file for file in files if choice in (file, PurePosixPath(file).name)]
    else:
        matches = [file for file in encoders if not choice or quant_of(file) == choice.upper()]
    if not matches:
        others = f"Choose one of {', '.join(encoders)}" if encoders else "Give the file of one with --mmproj"
        raise ModelError(f"{place} has no vision encoder {choice or '(mmproj*.gguf)'}. {others}.")
    if len({*map(_subject, matches)}) > 1:
        if not (named := [file for file in matches if _subject(file) == _subject(model)]):
            raise ModelError(f"{place} has several vision encoders. Give --mmproj one of {', '.join(matches)}.")
        matches = named
    return min(matches, key=lambda file: (*_PRECISIONS, quant_of(file)).index(quant_of(file)))


def _list_encoders(files: Iterable[str]) -> list[str]:
    return [file for file in files if re.fullmatch(r".*mmproj[^/]*\.gguf", file.lower())]


def _subject(file: str) -> str:
    """The model that a file is named for: its name without a quantization, "mmproj" and punctuation."""
    name = model_stem(PurePosixPath(file).name).upper().replace(quant_of(file), "")
    return re.sub("MMPROJ|[^A-Z0-9]", "", name)


def _names(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir()]
