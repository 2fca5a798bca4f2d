"""The tensors of an MTP head: what each kind of file calls them, and the shapes that a model calls for.

A *part* is a tensor's name in llama.cpp's terms, without "blk.N." and ".weight".
"""

import math
import re
from collections.abc import Collection, Iterator, Mapping

from strata.errors import ModelError
from strata.formats.metadata import Metadata

Shape = tuple[int, ...]
Form = dict[str, Shape]

ARCHITECTURES = ("qwen35", "qwen35moe", "qwen4exp")
EH_HALVES = ("nextn.fc_embd", "nextn.fc_hidden")
INDEXER_QK = "indexer.qk_proj"

_CONNECTION = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}
_LAYER = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    **{f"self_attn.{role}_proj": f"attn_{role}" for role in "qkv"},
    **{f"self_attn.{role}_norm": f"attn_{role}_norm" for role in "qk"},
    "self_attn.o_proj": "attn_output",
    "self_attn.indexer.index_qk_proj": INDEXER_QK,
    **{f"self_attn.indexer.{role}_layernorm": f"indexer.{role}_norm" for role in "qk"},
    **{f"mlp.{role}_proj": f"ffn_{role}" for role in ("gate", "up", "down")},
    **{f"mlp.shared_expert.{role}_proj": f"ffn_{role}_shexp" for role in ("gate", "up", "down")},
    **{f"mlp.experts.{role}_proj": f"ffn_{role}_exps" for role in ("gate_up", "down")},
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{
        f"{module}_hyper_connection.{weight}": f"hc_{block}_{role}"
        for module, block in (("attn", "attn"), ("mlp", "ffn"))
        for weight, role in (_CONNECTION | {"block_inject_weight": "inject"}).items()
    },
}
_CHECKPOINT_PARTS = {
    "pre_fc_norm_embedding": "nextn.enorm",
    "pre_fc_norm_hidden": "nextn.hnorm",
    "fc": "nextn.eh_proj",
    "fc_embedding": EH_HALVES[0],
    "fc_hidden": EH_HALVES[1],
    "norm": "nextn.shared_head_norm",
    **{f"hyper_connection_mixer.{weight}": f"nextn.hc_head_{role}" for weight, role in _CONNECTION.items()},
    **{f"layers.0.{module}": part for module, part in _LAYER.items()},
}
# The main model's embedding and output serve in place of a head's own, and its first layer serves for every draft.
_CHECKPOINT_NAME = re.compile(r"(?:model\.)?mtp\.(?!embed_tokens\.|lm_head\.|layers\.[1-9])(.+?)(?:\.weight)?")
_VOCABULARY_PARTS = ("nextn.embed_tokens", "nextn.shared_head_head")
_MARK = re.compile(r"blk\.([0-9]{1,9})\.nextn\.enorm\.weight")


def checkpoint_parts(names: Collection[str]) -> dict[str, str]:
    """The head's tensors among a checkpoint's, by part. One that is no part, such as one expert, keeps its name."""
    found = filter(None, map(_CHECKPOINT_NAME.fullmatch, names))
    return {_CHECKPOINT_PARTS.get(name[1], f"mtp.{name[1]}"): name[0] for name in found}


def gguf_parts(names: Collection[str]) -> dict[str, str]:
    """The tensors of the first head among those of a GGUF file, by part."""
    layers = [int(mark[1]) for mark in map(_MARK.fullmatch, names) if mark]
    if not layers:
        return {}
    prefix = f"blk.{min(layers)}."
    parts = {name.removeprefix(prefix).removesuffix(".weight"): name for name in names if name.startswith(prefix)}
    if "hc_attn_norm" in parts:
        holds_trunk = any(name.startswith("blk.0.") for name in names)
        for role in _CONNECTION.values():
            spellings = [f"nextn.hc_head_{role}", f"nextn.hc_{role}", f"nextn.shared_head_{role}"]
            found = [parts.pop(part) for part in spellings if part in parts]
            if not holds_trunk and (outer := f"output_hc_{role}.weight") in names:  # else it is the trunk's mixer
                found.append(outer)
            if found:
                parts[spellings[0]] = found[0]
    return {part: name for part, name in parts.items() if part not in _VOCABULARY_PARTS}


def architecture_of(parts: Collection[str]) -> str:
    """The architecture that a head's parts show, since a checkpoint's names come with no other word of it."""
    if any(part.startswith("hc_") for part in parts):
        return "qwen4exp"
    return "qwen35moe" if any(part.endswith(("_exps", "_shexp")) for part in parts) else "qwen35"


def trunk_layers(model: Metadata) -> int:
    """How many blocks come before the head, whether or not the model has one."""
    architecture = model.string("general.architecture")
    return model.integer(f"{architecture}.block_count") - model.integer(f"{architecture}.nextn_predict_layers", 0)


def head_forms(model: Metadata) -> Iterator[tuple[Form, ...]]:
    """Each piece of the head of a model, as the forms in which a file may hold it. Strata converts to the first."""
    architecture = model.string("general.architecture")

    def size(key: str) -> int:
        return model.integer(f"{architecture}.{key}")

    width, head = size("embedding_length"), size("attention.key_length")
    queries, keys = size("attention.head_count") * head, size("attention.head_count_kv") * head
    yield {"nextn.eh_proj": (width, 2 * width)}, dict.fromkeys(EH_HALVES, (width, width))
    yield _mergeable("attn_qkv", width, attn_q=2 * queries, attn_k=keys, attn_v=keys)
    yield ({"nextn.enorm": (width,), "attn_output": (width, queries), "attn_q_norm": (head,), "attn_k_norm": (head,)},)

    if architecture == "qwen35":
        yield (_feed_forward("", width, size("feed_forward_length")),)
    else:
        experts, inner = size("expert_count"), size("expert_feed_forward_length")
        yield _mergeable("ffn_gate_up_exps", width, experts, ffn_gate_exps=inner, ffn_up_exps=inner)[::-1]
        yield ({"ffn_down_exps": (experts, width, inner), "ffn_gate_inp": (experts, width)},)
        yield (_feed_forward("_shexp", width, size("expert_shared_feed_forward_length")),)
        yield ({"ffn_gate_inp_shexp": (1, width)},)

    if architecture != "qwen4exp":
        yield (dict.fromkeys(("nextn.hnorm", "attn_norm", "post_attention_norm", "nextn.shared_head_norm"), (width,)),)
        return
    streams, rank = size("hyper_connection.count"), size("hyper_connection.low_rank")
    wide = streams * width
    yield ({"nextn.hnorm": (wide,), "nextn.hc_head_down": (rank, wide)},)
    for connection in ("hc_attn", "hc_ffn", "nextn.hc_head"):
        yield ({f"{connection}_norm": (wide,), f"{connection}_up": (wide, rank)},)
    for connection in ("hc_attn", "hc_ffn"):
        outputs = {f"{connection}_down": rank, f"{connection}_inject": streams}
        yield _mergeable(f"{connection}_down_inject", wide, **outputs)
    if f"{architecture}.attention.indexer.key_length" in model:
        key = size("attention.indexer.key_length")
        query = size("attention.indexer.head_count") * key
        norms: Form = dict.fromkeys(("indexer.q_norm", "indexer.k_norm"), (key,))
        apart, merged = _mergeable(INDEXER_QK, width, **{"indexer.q_proj": query, "indexer.k_proj": key})
        yield apart | norms, merged | norms, {}  # without an indexer, a head attends to every position


def fit(shapes: Mapping[str, Shape], model: Metadata, source: str) -> Form:
    """Check that parts of these shapes make a whole head for a model, and give the shapes in which it reads them."""

    def refusal(problem: str) -> ModelError:
        return ModelError(f"The MTP head of {source} {problem}. Give a head that was made for {model.source}.")

    if (found := architecture_of(shapes)) != (needed := model.string("general.architecture")):
        raise refusal(f"belongs to a {found} model, and this one is {needed}")
    wanted: Form = {}
    for forms in head_forms(model):
        wanted |= max(forms, key=lambda form: (len(form.keys() & shapes.keys()), not form))
    for part, shape in wanted.items():
        if part not in shapes:
            raise refusal(f"lacks the tensor {part}")
        # Writers differ on whether a single row, or a norm for each stream, has one axis or two.
        flat = math.prod(shape) == shape[-1]
        if shapes[part] != shape and not (flat and math.prod(shapes[part]) == shape[-1]):
            raise refusal(f"has {part} in the shape {list(shapes[part])}, where the model calls for {list(shape)}")
    if unknown := shapes.keys() - wanted.keys():
        raise refusal(f"has the tensor {min(unknown)!r}, which a {needed} head has no place for")
    return wanted


def _mergeable(merged: str, inputs: int, /, *outer: int, **outputs: int) -> tuple[Form, Form]:
    apart: Form = {part: (*outer, rows, inputs) for part, rows in outputs.items()}
    return apart, {merged: (*outer, sum(outputs.values()), inputs)}


def _feed_forward(suffix: str, width: int, inner: int) -> Form:
    return {f"ffn_gate{suffix}": (inner, width), f"ffn_up{suffix}": (inner, width), f"ffn_down{suffix}": (width, inner)}
