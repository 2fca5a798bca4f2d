"""Finding an MTP head's tensors in a file, and checking them against the model.

A *part* is a tensor's name in llama.cpp's terms, without "blk.N." and ".weight".
"""

import math
import re
from collections.abc import Collection, Mapping

from strata.errors import ModelError
from strata.formats.metadata import Metadata
from strata.layers.reader import Shape, ShapeRecorder
from strata.models import FAMILIES

FAMILIES_WITH_HEADS = {name: family for name, family in FAMILIES.items() if family.draft_head}
EH_HALVES = ("nextn.fc_embd", "nextn.fc_hidden")  # some files hold nextn.eh_proj as these
INDEXER_QK = "indexer.qk_proj"  # and indexer.q_proj and k_proj as this

# The main model's embedding and output serve in place of a head's own, and its first layer serves for every draft.
_CHECKPOINT_NAME = re.compile(r"(?:model\.)?mtp\.(?!embed_tokens\.|lm_head\.|layers\.[1-9])(.+?)(?:\.weight)?")
_VOCABULARY_PARTS = ("nextn.embed_tokens", "nextn.shared_head_head")
_TOKEN_NORM = re.compile(r"blk\.([0-9]{1,9})\.nextn\.enorm\.weight")  # which every head has


def in_head(name: str) -> bool:
    """Whether a tensor of a Hugging Face checkpoint belongs to its head."""
    return bool(_CHECKPOINT_NAME.fullmatch(name))


def checkpoint_parts(names: Collection[str], model: Metadata, source: str) -> dict[str, str]:
    """The head's tensors among a checkpoint's, by part. One that is no part, such as one expert, keeps its name."""
    found = {match[1]: match[0] for match in map(_CHECKPOINT_NAME.fullmatch, names) if match}
    # The tensors come with no architecture, so the head belongs to the family that knows most of their names.
    known = {name: len(found.keys() & family.draft_names.values()) for name, family in FAMILIES_WITH_HEADS.items()}
    likeliest, needed = max(known, key=known.__getitem__), model.string("general.architecture")
    if known[likeliest] > known[needed]:
        raise refusal(source, model, f"belongs to a {likeliest} model, and this one is {needed}")
    parts = {name: part for part, name in FAMILIES[needed].draft_names.items()}
    return {parts.get(short, f"mtp.{short}"): name for short, name in found.items()}


def gguf_parts(names: Collection[str], model: Metadata) -> dict[str, str]:
    """The tensors of the first head among those of a GGUF file, by part."""
    layers = [int(match[1]) for match in map(_TOKEN_NORM.fullmatch, names) if match]
    if not layers:
        return {}
    prefix = f"blk.{min(layers)}."
    parts = {name.removeprefix(prefix).removesuffix(".weight"): name for name in names if name.startswith(prefix)}
    holds_model = any(name.startswith("blk.0.") for name in names)
    for part, aliases in FAMILIES[model.string("general.architecture")].draft_aliases.items():
        found = [parts.pop(alias) for alias in (part, *aliases) if alias in parts]
        if not holds_model:  # or else a tensor outside the head's layer is the model's
            found += [f"{alias}.weight" for alias in aliases if f"{alias}.weight" in names]
        if found:
            parts[part] = found[0]
    return {part: name for part, name in parts.items() if part not in _VOCABULARY_PARTS}


def head_layer(model: Metadata) -> int:
    """How many layers come before the head, whether or not the model has one."""
    architecture = model.string("general.architecture")
    return model.integer(f"{architecture}.block_count") - model.integer(f"{architecture}.nextn_predict_layers", 0)


def with_head_keys(model: Metadata, *, indexed: bool) -> Metadata:
    """The model's keys, with one draft layer counted after the others."""
    prefix, layer = model.string("general.architecture"), head_layer(model)
    values = {**model, f"{prefix}.block_count": layer + 1, f"{prefix}.nextn_predict_layers": 1}
    if ratios := model.integers(key := f"{prefix}.attention.compress_ratios", [])[:layer]:
        values[key] = [*ratios, max(ratios) if indexed else 0]
    if isinstance(recurrent := model.get(key := f"{prefix}.attention.recurrent_layers"), list):
        values[key] = [*recurrent[:layer], False]
    return Metadata(values, model.source)


def head_shapes(model: Metadata, parts: Collection[str]) -> dict[str, Shape]:
    """All parts of the model's head with their shapes. Where a file has a choice of forms, `parts` shows the choice."""
    family, layer = FAMILIES[architecture := model.string("general.architecture")], head_layer(model)
    indexed = f"{architecture}.attention.indexer.key_length" in model and any("indexer." in part for part in parts)
    present = {*parts, "indexer.q_proj"} if indexed else {*parts} - {"indexer.q_proj"}
    prefix = f"blk.{layer}."
    recorder = ShapeRecorder(with_head_keys(model, indexed=indexed), {f"{prefix}{part}.weight" for part in present})
    family.draft_head(recorder.at(layer), family)
    shapes = {
        name.removeprefix(prefix).removesuffix(".weight"): shape
        for name, shape in recorder.shapes.items()
        if name.startswith(prefix)
    }
    if any(half in parts for half in EH_HALVES):
        del shapes["nextn.eh_proj"]
        shapes |= dict.fromkeys(EH_HALVES, (recorder.width, recorder.width))
    if indexed and INDEXER_QK in parts:
        shapes[INDEXER_QK] = (shapes.pop("indexer.q_proj")[0] + shapes.pop("indexer.k_proj")[0], recorder.width)
    return shapes


def fit(shapes: Mapping[str, Shape], model: Metadata, source: str) -> dict[str, Shape]:
    """Check that parts of these shapes make a whole head for a model, and give the shapes in which it reads them."""
    wanted = head_shapes(model, shapes)
    for part, shape in wanted.items():
        if part not in shapes:
            raise refusal(source, model, f"lacks the tensor {part}")
        # Writers differ on whether a single row, or a norm for each stream, has one axis or two.
        flat = math.prod(shape) == shape[-1]
        if shapes[part] != shape and not (flat and math.prod(shapes[part]) == shape[-1]):
            problem = f"has {part} in the shape {list(shapes[part])}, where the model calls for {list(shape)}"
            raise refusal(source, model, problem)
    if extra := shapes.keys() - wanted.keys():
        architecture = model.string("general.architecture")
        raise refusal(source, model, f"has the tensor {min(extra)!r}, which a {architecture} head has no place for")
    return wanted


def refusal(source: str, model: Metadata, problem: str) -> ModelError:
    return ModelError(f"The MTP head of {source} {problem}. Give a head that was made for {model.source}.")
