"""`strata pull`, `strata list` and `strata rm`: the models on this machine."""

import json
from contextlib import suppress
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from strata.cli import terminal
from strata.cli.flags import ModelFlag, flag_group, refuse_together
from strata.cli.progress import showing_progress
from strata.cli.tables import print_table
from strata.config import Config
from strata.errors import ModelError
from strata.formats.locate import DEFAULT_MODEL, HubName, locate, parse_source
from strata.sizes import format_size

if TYPE_CHECKING:
    from strata.formats.stored import StoredModel


class Part(StrEnum):
    DOWNLOAD = "download"
    CONVERSION = "conversion"


def pull(
    named: Annotated[str | None, typer.Argument(metavar="MODEL", help="Short for --model.")] = None,
    *,
    model: ModelFlag = DEFAULT_MODEL,
    config: Annotated[Config, flag_group(Config, "Engine", only=["mtp", "vision", "mmproj"])],
) -> None:
    """Download and convert a model without running it, and print its path."""
    refuse_together({"MODEL": named, "--model": model != DEFAULT_MODEL})

    from strata.convert.encoder_sources import find_encoder, locate_encoder
    from strata.formats.gguf import ModelFile
    from strata.formats.heads import with_head
    from strata.models import read_network
    from strata.text.tokenizer import Tokenizer
    from strata.vision.families import holds_encoder

    model = model if named is None else named
    is_fetched = False

    def check(file: ModelFile) -> None:
        """Memory is not checked, since a server may be using it now, or the model may be for another machine."""
        read_network(file)
        Tokenizer(file.metadata)
        if config.mtp:
            with_head(file, config.mtp, progress)

    def check_encoder(encoder: ModelFile) -> None:
        read_network(file, encoder_file=encoder)

    def check_download(header_only: ModelFile) -> None:
        nonlocal is_fetched
        is_fetched = True
        check(header_only)

    with showing_progress() as progress:
        path = locate(model, progress, check_download)
        check(file := ModelFile.open(path))
        if config.mmproj:
            check_encoder(ModelFile.open(locate_encoder(config.mmproj, progress, check_encoder)))
        elif config.vision and not holds_encoder(file):
            check_encoder(ModelFile.open(find_encoder(file, progress, check_encoder)))
    if not is_fetched and isinstance(parse_source(model), HubName):
        terminal.note(f"{model} was already here, and is not updated. For its newest version, `strata rm` it first.")
    terminal.write(f"{path}\n")


def list_models(as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list, in bytes.")] = False) -> None:
    """List the models that were downloaded or converted, and what they take on disk."""
    from strata.formats.stored import disk_bytes, stored_models

    models = stored_models(_convertible)
    if as_json:
        terminal.write(json.dumps([*map(_record, models)]) + "\n")
    elif not models:
        terminal.note("No model has been downloaded or converted. `strata pull` fetches one.")
    else:
        total = format_size(disk_bytes(path for model in models for path in model.paths))
        rows = [*map(_row, models), ("all", "", "", "", "", total)]
        headings = ("Model", "State", "Size", "Download", "Conversion", "On disk")
        print_table(headings, rows, text_columns=2, folds=False)


def rm(
    names: Annotated[list[str], typer.Argument(metavar="MODEL", help="Names that `strata list` shows.")],
    keep: Annotated[
        Part | None, typer.Option(metavar="PART", help="download or conversion: keep that part of a checkpoint.")
    ] = None,
) -> None:
    """Remove downloaded or converted models, and say what that freed. Your own files are never removed."""
    from strata.formats.removal import remove
    from strata.formats.stored import find, stored_models

    stored = stored_models(_convertible, names)
    named = {model.name: _without(model, keep) for model in (find(name, stored) for name in names)}
    for model, freed in remove([*named.values()]):
        parts = [part for part in Part if (model.downloads if part is Part.DOWNLOAD else model.conversions)]
        name = terminal.one_line(model.name)
        terminal.write(f"Removed the {' and the '.join(parts)} of {name}, which freed {format_size(freed)}.\n")
    for repo in sorted({download.repo for model in named.values() for download in model.downloads}):
        _note_remains(repo)


def _without(model: "StoredModel", kept: Part | None) -> "StoredModel":
    if kept and not (model.downloads and model.conversions):
        lacking = Part.CONVERSION if model.downloads else Part.DOWNLOAD
        raise ModelError(f"{model.name} has no {lacking}. Leave out --keep to remove it.")
    if kept is Part.CONVERSION and model.state == "unfinished":
        raise ModelError(f"The conversion of {model.name} is unfinished. Pull it again first, or leave out --keep.")
    if kept is Part.DOWNLOAD:
        return replace(model, downloads=())
    return replace(model, conversions=()) if kept else model


def _note_remains(repo: str) -> None:
    from strata.formats.hub.cache import folder_of
    from strata.formats.hub.contents import other_files
    from strata.formats.stored import disk_bytes

    if size := disk_bytes(other_files(repo)):
        terminal.note(f"Other files of {repo} stay in {folder_of(repo)}, and take {format_size(size)}.")


def _record(model: "StoredModel") -> dict[str, object]:
    return {"name": model.name, "state": model.state, "size": model.size, **_disk_use(model)}


def _row(model: "StoredModel") -> list[str]:
    sizes = [model.size, *_disk_use(model).values()]
    return [model.name, model.state, *(format_size(size) if size else "-" for size in sizes)]


def _disk_use(model: "StoredModel") -> dict[str, int]:
    from strata.formats.stored import disk_bytes

    download = disk_bytes(path for each in model.downloads for path in each.paths)
    conversion = disk_bytes(path for each in model.conversions for path in each.paths)
    return {"download": download, "conversion": conversion, "on_disk": download + conversion}


def _convertible(folder: Path) -> bool:
    from strata.convert.checkpoint import read_config
    from strata.formats.checkpoint import Checkpoint

    with suppress(ModelError):
        return bool(read_config(Checkpoint(folder)))
    return False
