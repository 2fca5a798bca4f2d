"""How each family's checkpoint maps to llama.cpp's keys and tensors, and what has no such mapping."""

import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Context, Decimal, localcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.errors import ModelError
from strata.formats.checkpoint import Checkpoint, SourceTensor, section
from strata.formats.metadata import REQUIRED, Metadata, Required


@dataclass(frozen=True, slots=True, kw_only=True)
class Family:
    architecture: str
    adjacent_rope: bool = False  # llama.cpp rotates the pairs (2i, 2i + 1), and transformers (i, i + head_dim / 2)
    qk_norm: bool = False
    moe_module: str | None = None


_FAMILIES = {
    "granitemoe": Family(architecture="granitemoe", adjacent_rope=True, moe_module="block_sparse_moe"),
    "llama": Family(architecture="llama", adjacent_rope=True),
    "qwen3": Family(architecture="qwen3", qk_norm=True),
    "qwen3_moe": Family(architecture="qwen3moe", qk_norm=True, moe_module="mlp"),
}

# Settings that the GGUF families have no key for: the one value that they assume, and what any other would mean.
_FIXED_SETTINGS: dict[str, tuple[Any, str]] = {
    "quantization_config": ({}, "weights that are already quantized"),
    "hidden_act": ("silu", "an activation other than SiLU"),
    "hidden_activation": ("silu", "an activation other than SiLU"),
    "is_causal": (True, "attention that is not causal"),
    "use_bidirectional_attention": (False, "attention that is not causal"),
    "attention_chunk_size": (0, "chunked attention"),
    "full_attention": ({}, "RoPE settings for each kind of layer"),
    "rope_interleaved": (False, "interleaved RoPE"),
    "no_rope_layers": ([], "layers without RoPE"),
    "clip_qkv": (0, "clamped activations"),
    "attn_logit_softcapping": (0, "soft caps on logits"),
    "final_logit_softcapping": (0, "soft caps on logits"),
    "scoring_func": ("softmax", "routing other than by softmax"),
    "routed_scaling_factor": (1, "scaled expert weights"),
    "n_group": (1, "routing by groups of experts"),
    "attention_bias": (False, "biases"),
    "mlp_bias": (False, "biases"),
    "use_sliding_window": (False, "sliding-window attention"),
    "partial_rotary_factor": (1, "partial RoPE"),
    "decoder_sparse_step": (1, "dense layers among the expert layers"),
    "mlp_only_layers": ([], "dense layers among the expert layers"),
}
_GRANITE_SCALES = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_TWO_PI = Decimal("6.283185307179586476925286766559005768394")


@dataclass(frozen=True, slots=True)
class Target:
    """A tensor of the GGUF file. `chunks` reads its rows in order, once, and not before it is iterated."""

    name: str
    shape: tuple[int, ...]
    chunks: Iterator[NDArray[np.float32]]


@dataclass(frozen=True, slots=True)
class Plan:
    """A checked checkpoint in llama.cpp's terms. `keys` belong under the architecture's name."""

    architecture: str
    vocab_size: int
    keys: dict[str, int | float]
    targets: list[Target]


def family_of(config: Metadata) -> Family:
    """The family of a config.json, provided that its GGUF form computes what the checkpoint does."""
    model_type = config.string("model_type")
    if model_type not in _FAMILIES:
        raise ModelError(
            f"{config.source} describes a {model_type!r} model, and Strata converts only {', '.join(_FAMILIES)}. "
            "Choose a model of one of those types."
        )
    rope = _rope_settings(config)
    for settings in (config, rope):
        for key, (assumed, meaning) in _FIXED_SETTINGS.items():
            if settings.get(key, assumed) != assumed:
                raise _unsupported(config, key, settings[key], meaning)
    if model_type != "granitemoe":
        for key in ("embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale", "scale_emb"):
            if config.get(key, 1) != 1:
                raise _unsupported(config, key, config[key], f"such a scale, if its type is {model_type}")
    # Qwen's window is off unless use_sliding_window is set. Other families have no such switch.
    windowed = config.flag("use_sliding_window", not model_type.startswith("qwen"))
    if windowed and 0 < config.integer("sliding_window", 0) < config.integer("max_position_embeddings"):
        raise _unsupported(config, "sliding_window", config["sliding_window"], "sliding-window attention")
    if config.get("rope_scaling") and config.get("rope_parameters", config["rope_scaling"]) != config["rope_scaling"]:
        raise _unsupported(config, "rope_scaling", config["rope_scaling"], "different rope_parameters beside it")
    for layer_type in config.strings("layer_types", []):
        if layer_type != "full_attention":
            raise _unsupported(config, "layer_types", layer_type, "layers without full attention")
    if (rope_type := rope.string("rope_type")) != "default" and (model_type, rope_type) != ("llama", "llama3"):
        raise _unsupported(config, "rope_type", rope_type, "this RoPE scaling")
    if _FAMILIES[model_type].moe_module and not config.flag("norm_topk_prob", model_type != "qwen3_moe"):
        raise _unsupported(config, "norm_topk_prob", False, "expert weights that do not sum to 1")
    return _FAMILIES[model_type]


def plan_conversion(checkpoint: Checkpoint) -> Plan:
    """Check the settings and every tensor's name and shape, without reading any weight."""
    config = checkpoint.settings("config.json", required=True)
    family = family_of(config)
    if (checkpoint.folder / "adapter_config.json").exists():
        raise ModelError(
            f"{checkpoint.folder} has an adapter_config.json, and Strata does not apply adapters. "
            "Merge the adapter into the weights, or remove that file if it is merged already."
        )
    return _Planner(family, config, checkpoint).plan()


class _Planner:
    def __init__(self, family: Family, config: Metadata, checkpoint: Checkpoint) -> None:
        self.family = family
        self.config = config
        self.folder = checkpoint.folder
        self.unclaimed = checkpoint.tensors()
        self.rope = _rope_settings(config)
        self.vocab_size = _size(config, "vocab_size")
        self.layers = _size(config, "num_hidden_layers")
        self.width = _size(config, "hidden_size")
        self.heads = _size(config, "num_attention_heads")
        self.kv_heads = _size(config, "num_key_value_heads", self.heads)
        self.head_dim = _size(config, "head_dim", self.width // self.heads)
        self.inner = _size(config, "moe_intermediate_size" if family.moe_module == "mlp" else "intermediate_size")
        experts_key = "num_experts" if "num_experts" in config else "num_local_experts"
        self.experts = _size(config, experts_key) if family.moe_module else 0
        if self.head_dim % 2:
            raise _unsupported(config, "head_dim", self.head_dim, "heads of odd size")

    def plan(self) -> Plan:
        plan = Plan(self.family.architecture, self.vocab_size, self.keys(), list(self.targets()))
        # Old checkpoints saved RoPE's frequencies, which follow from the settings.
        if unknown := sorted(name for name in self.unclaimed if not name.endswith("rotary_emb.inv_freq")):
            raise ModelError(
                f"{self.folder} has tensors that a {plan.architecture} model has no place for ({len(unknown)} in all, "
                f"such as {unknown[0]}). Choose a checkpoint of the plain architecture."
            )
        return plan

    def keys(self) -> dict[str, int | float]:
        config = self.config
        keys: dict[str, int | float] = {
            "vocab_size": self.vocab_size,
            "block_count": self.layers,
            "context_length": _size(config, "max_position_embeddings"),
            "embedding_length": self.width,
            "feed_forward_length": _size(config, "intermediate_size", self.inner),
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_rms_epsilon": _scale(config, "rms_norm_eps", 1e-6),
            "rope.dimension_count": self.head_dim,
            "rope.freq_base": _scale(self.rope, "rope_theta"),
        }
        if self.experts:
            keys["expert_count"] = self.experts
            keys["expert_used_count"] = _size(config, "num_experts_per_tok")
            keys["expert_feed_forward_length"] = self.inner
        if self.family.architecture == "granitemoe":
            keys |= {key: _scale(config, setting, 1.0) for key, setting in _GRANITE_SCALES.items()}
        return keys

    def targets(self) -> Iterator[Target]:
        yield self.copy("token_embd", "model.embed_tokens", self.vocab_size, self.width)
        for layer in range(self.layers):
            block, module = f"blk.{layer}", f"model.layers.{layer}"
            yield self.copy(f"{block}.attn_norm", f"{module}.input_layernorm", self.width)
            yield from self.attention(block, f"{module}.self_attn")
            yield self.copy(f"{block}.ffn_norm", f"{module}.post_attention_layernorm", self.width)
            if self.family.moe_module:
                yield from self.mixture(block, f"{module}.{self.family.moe_module}")
            else:
                yield from self.dense(block, f"{module}.mlp")
        yield self.copy("output_norm", "model.norm", self.width)
        if "lm_head.weight" in self.unclaimed or not self.config.flag("tie_word_embeddings", False):
            yield self.copy("output", "lm_head", self.vocab_size, self.width)
        if self.rope["rope_type"] == "llama3":
            factors = _llama3_factors(self.rope, self.head_dim)
            yield Target("rope_freqs.weight", factors.shape, iter([factors]))

    def attention(self, block: str, module: str) -> Iterator[Target]:
        for role, heads in (("q", self.heads), ("k", self.kv_heads)):
            source = self.claim((heads * self.head_dim, self.width), f"{module}.{role}_proj.weight")
            chunks = map(_pair_halves, source.chunks(self.head_dim)) if self.family.adjacent_rope else source.chunks()
            yield Target(f"{block}.attn_{role}.weight", source.shape, chunks)
            if self.family.qk_norm:
                yield self.copy(f"{block}.attn_{role}_norm", f"{module}.{role}_norm", self.head_dim)
        yield self.copy(f"{block}.attn_v", f"{module}.v_proj", self.kv_heads * self.head_dim, self.width)
        yield self.copy(f"{block}.attn_output", f"{module}.o_proj", self.width, self.heads * self.head_dim)

    def dense(self, block: str, module: str) -> Iterator[Target]:
        for role, shape in self.projections().items():
            yield self.copy(f"{block}.ffn_{role}", f"{module}.{role}_proj", *shape)

    def mixture(self, block: str, module: str) -> Iterator[Target]:
        names = (f"{module}.{name}.weight" for name in ("gate", "router", "router.layer"))
        router = self.claim((self.experts, self.width), *names)
        yield Target(f"{block}.ffn_gate_inp.weight", router.shape, router.chunks())
        for role, matrices in self.expert_matrices(module).items():
            chunks = (chunk for matrix in matrices for chunk in matrix.chunks())
            yield Target(f"{block}.ffn_{role}_exps.weight", (self.experts, *matrices[0].shape), chunks)

    def expert_matrices(self, module: str) -> dict[str, list[SourceTensor]]:
        """Each expert's gate, up and down, from a tensor apiece or from two tensors that hold all experts."""
        experts, inner, width = self.experts, self.inner, self.width
        if any(name.startswith(f"{module}.experts.0.") for name in self.unclaimed):
            return {
                role: [self.claim(shape, f"{module}.experts.{index}.{role}_proj.weight") for index in range(experts)]
                for role, shape in self.projections().items()
            }
        fused = self.claim(
            (experts, 2 * inner, width), f"{module}.experts.gate_up_proj", f"{module}.input_linear.weight"
        )
        down = self.claim((experts, width, inner), f"{module}.experts.down_proj", f"{module}.output_linear.weight")
        halves = fused.split(inner)
        return {"gate": halves[0::2], "up": halves[1::2], "down": down.split(width)}

    def projections(self) -> dict[str, tuple[int, int]]:
        return {"gate": (self.inner, self.width), "up": (self.inner, self.width), "down": (self.width, self.inner)}

    def copy(self, name: str, module: str, *shape: int) -> Target:
        return Target(f"{name}.weight", shape, self.claim(shape, f"{module}.weight").chunks())

    def claim(self, shape: tuple[int, ...], *spellings: str) -> SourceTensor:
        name = next((name for name in spellings if name in self.unclaimed), None)
        if name is None:
            raise ModelError(f"{self.folder} lacks the tensor {' or '.join(spellings)}. Download it again.")
        tensor = self.unclaimed.pop(name)
        if tensor.shape != shape:
            raise ModelError(
                f"{tensor.path} has {name} in the shape {list(tensor.shape)}, but config.json calls for "
                f"{list(shape)}. Use the config.json that was saved with these weights."
            )
        return tensor


def _pair_halves(head: NDArray[np.float32]) -> NDArray[np.float32]:
    """Reorder one head's rows from [first half, second half] to alternate between the halves."""
    return head.reshape(2, -1, head.shape[-1]).swapaxes(0, 1).reshape(head.shape)


def _llama3_factors(rope: Metadata, head_dim: int) -> NDArray[np.float32]:
    """What divides each pair's frequency: 1 if it turns often in the original context, `factor` if it seldom does.

    Decimal arithmetic gives the same bits everywhere, which a platform's pow does not promise.
    """
    theta, factor, low, high = (
        Decimal(_scale(rope, key)) for key in ("rope_theta", "factor", "low_freq_factor", "high_freq_factor")
    )
    context = _size(rope, "original_max_position_embeddings")
    factors = []
    with localcontext(Context(prec=40)):
        for pair in range(head_dim // 2):
            turns = context / (_TWO_PI * theta ** (Decimal(2 * pair) / head_dim))
            kept = 1 if turns >= high else 0 if turns <= low else (turns - low) / (high - low)
            factors.append(float(1 / ((1 - kept) / factor + kept)))
    return np.array(factors, np.float32)


def _rope_settings(config: Metadata) -> Metadata:
    """RoPE's settings as transformers 5 spells them, whichever version wrote the config."""
    given = section(config.get("rope_scaling") or config.get("rope_parameters", {}), config.source)
    defaults = {"rope_theta": config.get("rope_theta", 10000.0), "rope_type": given.get("type", "default")}
    return Metadata({**defaults, **given}, config.source)


def _size(settings: Metadata, key: str, default: int | Required = REQUIRED) -> int:
    size: int = settings.integer(key, default)
    if not 0 < size < 1 << 32:
        raise _out_of_range(settings, key, size)
    return size


def _scale(settings: Metadata, key: str, default: float | Required = REQUIRED) -> float:
    scale: float = settings.number(key, default)
    if not 1e-30 < scale < 1e30:
        raise _out_of_range(settings, key, scale)
    return scale


def _out_of_range(settings: Metadata, key: str, value: float) -> ModelError:
    return ModelError(f"{settings.source} gives {key} the impossible value {value}. Correct it, or download it again.")


def _unsupported(config: Metadata, key: str, value: Any, meaning: str) -> ModelError:
    return ModelError(
        f"{config.source} has {key} = {reprlib.repr(value)}, and Strata cannot convert a model with {meaning}. "
        "Choose a checkpoint without that."
    )
