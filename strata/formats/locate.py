"""Turn what `--model` takes into a file on this machine.

The command line imports this module even to print its help, so numpy and the Hub's client are imported late.
"""

import os
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from strata.errors import ModelError, read_errors
from strata.formats.hub.catalog import list_models
from strata.formats.progress import Progress, silent

if TYPE_CHECKING:
    from strata.formats.gguf import Check

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

_HUB_NAME = re.compile(
    r"(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(?::(?P<quant>.+)|/(?P<file>.+\.gguf))?", re.ASCII | re.IGNORECASE
)


class HubName(NamedTuple):
    repo: str
    choice: str | None  # a quantization, or a GGUF file's name


def accept(model: object) -> None:
    """Refuse no model."""


def locate(model: str | Path, progress: Progress = silent, check: "Check" = accept) -> Path:
    """The GGUF file for a path, `owner/repo` or `owner/repo:QUANT`, downloaded and converted as needed.

    A string that names something on disk is a path, and so is every Path. No weight is downloaded unless the model's
    headers are sound, the disk has room, and `check` accepts the header-only model.
    """
    from strata.convert import cache

    with read_errors(model):
        source = parse_source(model)
        if isinstance(source, HubName):
            if not source.choice:
                return cache.converted_repo(source.repo, partial(_download, source.repo, progress, check), progress)
            from strata.formats.hub.fetch import fetch_gguf

            return fetch_gguf(source.repo, source.choice, progress, check)
        if folder := _checkpoint_folder(source):
            return cache.converted_folder(folder, progress)
        return _only_model(source) if source.is_dir() else source


def locate_checkpoint(model: str | Path, progress: Progress = silent, out: Path = Path("model.gguf")) -> Path:
    """A checkpoint's folder, for a path or `owner/repo`. It is downloaded if there is room to convert it to `out`."""
    with read_errors(model):
        source = parse_source(model)
        if isinstance(source, HubName) and not source.choice:
            return _download(source.repo, progress, accept, out)
        if isinstance(source, Path) and (folder := _checkpoint_folder(source)):
            return folder
    raise ModelError(
        f"{model} is not a safetensors checkpoint. Give a folder with config.json and model.safetensors, or "
        "owner/repo. A GGUF model runs without conversion."
    )


def parse_source(source: str | Path, *, companion: str | None = None) -> Path | HubName:
    """What exists on disk is a path. Only a `companion` of a model, such as "head", may be owner/repo/file.gguf."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if source and path.exists():
        return path
    if isinstance(source, str) and (name := _HUB_NAME.fullmatch(source)) and (companion or not name["file"]):
        looks_local = name["repo"].lower().endswith((".gguf", ".safetensors")) or Path(name["owner"]).is_dir()
        if name["quant"] or not looks_local:
            return HubName(name["repo"], name["quant"] or name["file"])
    forms = "owner/repo, owner/repo:QUANT or owner/repo/file.gguf" if companion else "owner/repo or owner/repo:QUANT"
    raise ModelError(
        f"There is no file or folder {str(source)!r}. Check the path, or name a {companion or 'model'} on "
        f"Hugging Face as {forms}."
    )


def _download(repo: str, progress: Progress, check: "Check", out: Path) -> Path:
    from strata.convert.checkpoint import preview, read_config
    from strata.formats.hub.fetch import fetch_checkpoint

    return fetch_checkpoint(repo, progress, check, out, read_config, preview)


def _checkpoint_folder(path: Path) -> Path | None:
    if path.is_dir():
        return path if any(path.glob("model*.safetensors*")) else None
    return path.parent if path.suffix == ".safetensors" else None


def _only_model(folder: Path) -> Path:
    models = list_models(path.name for path in folder.iterdir())
    if not models:
        raise ModelError(f"{folder} holds no GGUF model and no model.safetensors. Give a model's own folder or file.")
    if len(models) > 1:
        raise ModelError(f"{folder} holds several models. Give the path of one of {', '.join(models)}.")
    return folder / models[0]
