"""Turn what `--model` takes into a file on this machine.

The command line imports this module even to print its help, so numpy and the Hub's client are imported late.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from strata.errors import ModelError
from strata.formats.hub.catalog import list_models
from strata.formats.progress import Progress, silent

if TYPE_CHECKING:
    from strata.formats.gguf import Check

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

_HUB_NAME = re.compile(r"(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(?::(?P<quant>.+))?", re.ASCII)


def accept(outline: object) -> None:
    """Refuse no model."""


def locate(model: str | Path, progress: Progress = silent, check: "Check" = accept) -> Path:
    """The GGUF file for a path, `owner/repo` or `owner/repo:QUANT`, downloaded and converted as needed.

    A string that names something on disk is a path, and so is every Path. No weight is downloaded unless the model's
    headers are sound, the disk has room, and `check` accepts the model's outline.
    """
    from strata.formats import cache

    with _examining(model):
        source = _parse(model)
        if isinstance(source, _Remote):
            if source.quant:
                return source.fetch_gguf(source.quant, progress, check)
            return cache.converted_repo(source.repo, partial(source.fetch_checkpoint, progress, check), progress)
        if folder := _checkpoint_folder(source):
            return cache.converted_folder(folder, progress)
        return _only_model(source) if source.is_dir() else source


def locate_checkpoint(model: str | Path, progress: Progress = silent, out: Path = Path("model.gguf")) -> Path:
    """A checkpoint's folder, for a path or `owner/repo`. It is downloaded if there is room to convert it to `out`."""
    with _examining(model):
        source = _parse(model)
        if isinstance(source, _Remote) and not source.quant:
            return source.fetch_checkpoint(progress, accept, out)
        if isinstance(source, Path) and (folder := _checkpoint_folder(source)):
            return folder
    raise ModelError(
        f"{model} is not a safetensors checkpoint. Give a folder with config.json and model.safetensors, or "
        "owner/repo. A GGUF model runs without conversion."
    )


@dataclass(frozen=True, slots=True)
class _Remote:
    repo: str
    quant: str | None

    def fetch_gguf(self, quant: str, progress: Progress, check: "Check") -> Path:
        from strata.formats.hub import fetch

        return fetch.fetch_gguf(self.repo, quant, progress, check)

    def fetch_checkpoint(self, progress: Progress, check: "Check", out: Path) -> Path:
        from strata.formats.hub import fetch

        return fetch.fetch_checkpoint(self.repo, progress, check, out)


def _parse(model: str | Path) -> Path | _Remote:
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if model and path.exists():
        return path
    if isinstance(model, str) and (name := _HUB_NAME.fullmatch(model)):
        looks_local = path.suffix.lower() in (".gguf", ".safetensors") or Path(name["owner"]).is_dir()
        if name["quant"] or not looks_local:
            return _Remote(name["repo"], name["quant"])
    raise ModelError(
        f"There is no file or folder {str(model)!r}. Check the path, or name a model on Hugging Face as "
        "owner/repo or owner/repo:QUANT."
    )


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


@contextmanager
def _examining(model: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(
            f"{error.filename or model} cannot be read: {error.strerror}. Check the path and its permissions."
        ) from error
