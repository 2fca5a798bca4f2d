"""Checkpoints in sentence-transformers' layout: a model without its output head, and modules that pool its rows."""

import json
import re
from typing import TypeVar

from gguf import PoolingType

from strata.errors import ModelError
from strata.formats.checkpoint import MODULES, Checkpoint, reading

T = TypeVar("T")

_KNOWN_MODULES = ("Transformer", "Pooling", "Normalize")
# Newer versions of the library give a mode as `pooling_mode`, and older ones as a switch `pooling_mode_NAME`.
_MODES = {
    "lasttoken": PoolingType.LAST,
    **dict.fromkeys(("mean", "mean_tokens"), PoolingType.MEAN),
    **dict.fromkeys(("cls", "cls_token"), PoolingType.CLS),
}


def pooling_keys(checkpoint: Checkpoint, architecture: str) -> dict[str, int]:
    """The GGUF key for a checkpoint's pooling, or no key if it has none."""
    if not (folder := _pooling_folder(checkpoint)):
        return {}
    settings = checkpoint.settings(f"{folder}/config.json", required=True)
    switches = [key for key in settings if key.startswith("pooling_mode_") and settings.flag(key)]
    modes = [key.removeprefix("pooling_mode_") for key in switches]
    if named := settings.get("pooling_mode"):
        modes = [named] if isinstance(named, str) else settings.strings("pooling_mode")
    if len(modes) != 1 or modes[0] not in _MODES:
        raise ModelError(
            f"{settings.source} pools by {modes}, and Strata pools by exactly one of mean, cls and lasttoken. "
            "Choose another model."
        )
    return {f"{architecture}.pooling_type": int(_MODES[modes[0]])}


def with_model_prefix(tensors: dict[str, T]) -> dict[str, T]:
    """The tensors as a language model names them. A model that was saved without its head leaves out "model."."""
    if "embed_tokens.weight" not in tensors:
        return tensors
    return {name if name.startswith("lm_head.") else f"model.{name}": tensor for name, tensor in tensors.items()}


def _pooling_folder(checkpoint: Checkpoint) -> str | None:
    """Any module that would change a vector in another way is refused."""
    path = checkpoint.folder / MODULES
    with reading(path):
        modules = json.loads(checkpoint.text(MODULES) or "[]")
        folders = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
        if "Pooling" not in folders:  # such as a reranker's, whose modules only read the logits
            return None
        if not re.fullmatch(r"[\w-]+", folders["Pooling"]):
            raise ValueError("the pooling module's path is not the name of a folder")
    if unknown := [kind for kind in folders if kind not in _KNOWN_MODULES]:
        raise ModelError(
            f"{path} has a module {unknown[0]!r}, and Strata converts only {', '.join(_KNOWN_MODULES)}. "
            "Choose a model without it."
        )
    return str(folders["Pooling"])
