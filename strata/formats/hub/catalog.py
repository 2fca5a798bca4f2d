"""Find the models in a listing of GGUF files, and pick one by its quantization."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from strata.errors import ModelError
from strata.formats.shards import model_stem, shard_names

_QUANT = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q[0-9]|BF16|FP?16|FP?32|MXFP4|NVFP4)(?:_[A-Z0-9]{1,3})*(?![A-Z0-9])")
_DRAFT_MODEL = "DFLASH|DSPARK|EAGLE-?3"
_DRAFTER = f"(MTP|{_DRAFT_MODEL})"
# Vision projectors, drafters and importance matrices are GGUF files too. A drafter's kind starts or ends its name, or
# names its folder.
_COMPANION = re.compile(rf"MMPROJ|(^|/){_DRAFTER}(\b|_)|[-._]{_DRAFTER}$|(^|/)IMATRIX\b|(^|[-._/])IMATRIX(_[A-Z]+)?$")


def list_models(files: Iterable[str]) -> list[str]:
    """The first shard of each model that `files` has a part of. Folders in a name are separated by slashes."""
    ggufs = {shard_names(file)[0] for file in files if file.lower().endswith(".gguf")}
    models = sorted(file for file in ggufs if not _COMPANION.search(model_stem(file).upper()))
    # DFLASH and the like mark a drafter in the middle of a name too, unless every model's name has them.
    return [model for model in models if not re.search(_DRAFT_MODEL, _name(model))] or models


def quant_of(model: str) -> str:
    """The last quantization that a path mentions, such as Q4_K_M or UD-IQ3_S. Failing that, the path itself."""
    return str((_QUANT.findall(model_stem(model).upper()) or [model])[-1])


def choose_model(files: Iterable[str], quant: str, repo: str) -> list[str]:
    """All shards of the one model that `quant` means. It may also be a file's name or path."""
    models = list_models(files)
    if not models:
        raise ModelError(f"{repo} has no GGUF model. Leave out :{quant} to convert its checkpoint.")
    wanted = shard_names(quant)[0].upper()
    matches = [model for model in models if wanted in (quant_of(model).upper(), model.upper(), _name(model))]
    # Beside a plain model of the same quantization, a file that mentions MTP or drafts is its drafter.
    matches = [model for model in matches if not re.search("MTP|DRAFT", _name(model))] or matches
    if not matches:
        raise ModelError(f"{repo} has no quantization {quant}. After the colon, put one of {on_offer(models)}.")
    if len(matches) > 1:
        raise ModelError(f"{repo} has several {quant} models. After the colon, put one of {', '.join(matches)}.")
    return shard_names(matches[0])


def on_offer(models: Iterable[str]) -> str:
    return ", ".join(sorted(set(map(quant_of, models))))


def _name(model: str) -> str:
    return PurePosixPath(model).name.upper()
