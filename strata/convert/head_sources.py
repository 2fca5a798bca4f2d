"""Turn what `--mtp` takes into a GGUF file on this machine. The Hub's client and the converter are imported late."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from strata.errors import ModelError, read_errors
from strata.formats import cache
from strata.formats.gguf import Check
from strata.formats.hub.catalog import on_offer, quant_of
from strata.formats.locate import HubName, parse_source
from strata.formats.metadata import Metadata
from strata.formats.progress import Progress
from strata.formats.shards import shard_names

_HEAD_FILE = re.compile(r"(?!.*(MMPROJ|IMATRIX)).*(?<![A-Z0-9])MTP(?![A-Z0-9]).*\.GGUF")


def locate_head(source: str | Path, model: Metadata, progress: Progress, check: Check) -> Path:
    """The head's file. Only a head that fits `model` is converted, and only one that passes `check` is downloaded."""
    with read_errors(source):
        parsed = parse_source(source, companion="head")
        if isinstance(parsed, HubName):
            return _remote(parsed.repo, parsed.choice, model, progress, check)
        return _local(parsed, model, progress)


def _local(path: Path, model: Metadata, progress: Progress) -> Path:
    def convert(out: Path) -> None:
        from strata.convert import head

        head.convert_local(path, model, out, progress)

    if path.suffix == ".safetensors" or any(path.glob("*.safetensors")):
        return cache.kept(f"mtp-{path.resolve().name}", f"mtp:{path.resolve()}", cache.state_of(path), convert)
    if not path.is_dir():
        return path
    heads = _list_heads(file.name for file in path.iterdir())
    if not heads:
        raise ModelError(f"{path} holds no safetensors and no GGUF file named as an MTP head. Give the head's file.")
    if len(heads) > 1:
        raise ModelError(f"{path} holds several MTP heads. Give the path of one of {', '.join(heads)}.")
    return path / heads[0]


def _remote(repo: str, choice: str | None, model: Metadata, progress: Progress, check: Check) -> Path:
    def convert(out: Path) -> None:
        from strata.convert import head
        from strata.formats.hub import client

        revision = client.Revision.latest(repo)
        heads = _list_heads(revision.listing)
        if heads and not any(file.endswith(".safetensors") for file in revision.listing):
            raise ModelError(f"{repo} holds GGUF heads. Give {repo}:QUANT, where QUANT is one of {on_offer(heads)}.")
        head.convert_remote(revision, model, out, progress, check)

    if choice is None:
        return cache.kept(f"mtp-{repo.partition('/')[2]}", f"mtp:{repo}", "", convert)
    from strata.formats.hub import fetch

    return fetch.fetch_gguf(repo, choice, progress, check, _choose_head)


def _list_heads(files: Iterable[str]) -> list[str]:
    return sorted({shard_names(file)[0] for file in files if _HEAD_FILE.fullmatch(file.upper())})


def _choose_head(files: Iterable[str], choice: str, repo: str) -> list[str]:
    """All shards of the head that `choice` means: a quantization, or any GGUF file's path or name."""
    files = sorted(files)
    heads = _list_heads(files)
    if choice.lower().endswith(".gguf"):
        matches = [choice] if choice in files else [file for file in files if PurePosixPath(file).name == choice]
    else:
        matches = [head for head in heads if quant_of(head).upper() == choice.upper()]
        # A "shared" file is the same head without a copy of the embedding and the output, which would be dropped.
        matches = [head for head in matches if "-SHARED-" in head.upper()] or matches
    if len(matches) == 1:
        return shard_names(matches[0])
    if matches:
        raise ModelError(f"{repo} has several {choice} heads. After the colon, put one of {', '.join(matches)}.")
    if heads:
        raise ModelError(f"{repo} has no MTP head {choice}. After the colon, put one of {on_offer(heads)}.")
    raise ModelError(f"{repo} has no MTP head {choice}, nor any other in GGUF. Give the id of the model's checkpoint.")
