"""Gemma 4's text models: sliding windows in most layers, a norm before and after each block, and capped logits.

In the MoE, a dense MLP runs beside the experts. E2B and E4B, with their per-layer embeddings, are refused.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from strata.formats.hf_config import HfConfig
from strata.layers.attention import SelfAttention
from strata.layers.linear import MLP
from strata.layers.moe import MoE
from strata.layers.norms import Residual, RMSNorm, read_sandwich
from strata.layers.reader import Reader
from strata.layers.rope import read_rope, read_window_rope
from strata.models.base import Keys, Model, Names
from strata.models.llama import Llama
from strata.models.qwen3 import Qwen3
from strata.numerics import MAX_CONTEXT
from strata.ops import Batch, Ops, Sandwich, T

_PERIOD = 6  # every sixth layer has full attention
_PER_LAYER_EMBEDDINGS = "per-layer embeddings, as in Gemma 4 E2B and E4B"
_SHARED_KV = "layers that share their KV cache, as in Gemma 4 E2B and E4B"
_UNTURNED = 1e30  # the divisor of a pair that RoPE leaves alone
_EXPERT_NAMES = {
    "ffn_gate_inp.weight": "router.proj.weight",
    "ffn_gate_inp.scale": "router.scale",
    "pre_ffw_norm_2.weight": "pre_feedforward_layernorm_2.weight",
    "ffn_gate_up_exps.weight": "experts.gate_up_proj",
    "ffn_down_exps.weight": "experts.down_proj",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "post_ffw_norm_1.weight": "post_feedforward_layernorm_1.weight",
    "post_ffw_norm_2.weight": "post_feedforward_layernorm_2.weight",
}


class DenseBlock:
    """Each output is left to the next norm, whose kernel also norms it, adds it and applies the layer's scalar."""

    def __init__(self, reader: Reader, attention: SelfAttention) -> None:
        self.attention_norm = RMSNorm(reader, "attn_norm")
        self.attention = attention
        self.post_attention_norm = RMSNorm(reader, "post_attention_norm")
        self.mlp_norm = RMSNorm(reader, "ffn_norm")
        self.mlp = MLP(reader, activation="gelu")
        self.post_mlp_norm = RMSNorm(reader, "post_ffw_norm")
        self.scale = float(reader.floats("layer_output_scale", 1)[0]) if reader.has("layer_output_scale") else 1.0

    def __call__(self, ops: Ops[T, Batch], x: Residual[T], batch: Batch, _residual_scale: float) -> None:
        x.add(self.attend(ops, x, batch))
        x.add(self.feed_forward(ops, x, batch))

    def attend(self, ops: Ops[T, Batch], x: Residual[T], batch: Batch) -> Sandwich[T]:
        output = self.attention(ops, self.attention_norm.read(ops, x), batch)
        return Sandwich((output,), self.post_attention_norm.weight)

    def feed_forward(self, ops: Ops[T, Batch], x: Residual[T], batch: Batch) -> Sandwich[T]:
        output = self.mlp(ops, self.mlp_norm.read(ops, x), batch)
        return Sandwich((output,), self.post_mlp_norm.weight, self.scale)


class MoeBlock(DenseBlock):
    """The MLP, the experts and the router each read the residual through a norm of their own."""

    def __init__(self, reader: Reader, attention: SelfAttention) -> None:
        super().__init__(reader, attention)
        self.experts = MoE(reader, activation="gelu", scaled=True).experts
        self.experts_norm = RMSNorm(reader, "pre_ffw_norm_2")
        self.router_norm = RMSNorm(reader, "ffn_gate_inp", suffix=".scale", divisor=math.sqrt(reader.width))
        self.branch_weights = RMSNorm(reader, "post_ffw_norm_1").weight, RMSNorm(reader, "post_ffw_norm_2").weight

    def feed_forward(self, ops: Ops[T, Batch], x: Residual[T], batch: Batch) -> Sandwich[T]:
        for_mlp, for_experts, for_router = read_sandwich(ops, x, [self.mlp_norm, self.experts_norm, self.router_norm])
        outputs = ops.moe_beside(for_experts, for_router, self.experts, partial(self.mlp, ops, for_mlp, batch), batch)
        return Sandwich(outputs, self.post_mlp_norm.weight, self.scale, self.branch_weights)


class Gemma4(Llama):
    keys = Model.keys + " attention.sliding_window final_logit_softcapping"
    unsupported = {
        _PER_LAYER_EMBEDDINGS: {"embedding_length_per_layer_input": (0,)},
        "an activation other than SiLU": {},  # in place of the rule for all families
        "an activation other than GELU": {"hidden_activation": ("gelu_pytorch_tanh",), "activation.*": (0,)},
    }
    model_type = "gemma4_text"
    other_model_types = ("gemma4", "gemma4_unified", "gemma4_unified_text")
    config_defaults = {"head_dim": 256, "tie_word_embeddings": True, "hidden_activation": "gelu_pytorch_tanh"}
    config_settings = ("hidden_activation", "final_logit_softcapping", "full_attention", "use_bidirectional_attention")
    skipped_tensors = tuple(f"model.{part}" for part in ("vision_", "audio_", "embed_vision.", "embed_audio."))
    layer_types = ("full_attention", "sliding_attention")
    attention_names = {**Qwen3.attention_names, "post_attention_norm.weight": "post_attention_layernorm.weight"}
    mlp_names = {
        **Llama.mlp_names,
        "ffn_norm.weight": "pre_feedforward_layernorm.weight",
        "post_ffw_norm.weight": "post_feedforward_layernorm.weight",
        "layer_output_scale.weight": "layer_scalar",
    }

    def __init__(self, reader: Reader, *, drafting: bool = False) -> None:
        super().__init__(reader, drafting=drafting)
        self.embedding_scale = float(np.float32(math.sqrt(reader.width)))
        if reader.is_set("final_logit_softcapping"):
            capped = replace(self.head, soft_cap=reader.positive("final_logit_softcapping"))
            if self.embedding is self.head:  # they must stay one object, or a GPU would hold the weights twice
                self.embedding = capped
            self.head = capped

    @classmethod
    def read_block(cls, reader: Reader) -> DenseBlock:
        return (MoeBlock if reader.has("ffn_gate_inp") else DenseBlock)(reader, cls.read_attention(reader))

    @classmethod
    def read_attention(cls, reader: Reader) -> SelfAttention:
        window = reader.count("attention.sliding_window", most=MAX_CONTEXT) if reader.slides(_PERIOD) else None
        return SelfAttention(
            reader,
            read_window_rope(reader) if window else read_rope(reader),
            qk_norm=True,
            value_norm=True,
            keys_as_values=not (reader.has("attn_v") or reader.has("attn_qkv")),
            window=window,
            scale=1.0,
        )

    @classmethod
    def convert_config(cls, config: HfConfig) -> Keys:
        _refuse_other_variants(config)
        slides, (window_rope, full_rope) = _sliding_layers(config), _ropes(config)
        full_width, full_kv_heads = _full_attention_sizes(config)
        kv_heads = config.size("num_key_value_heads")
        keys: Keys = {
            **super().convert_config(config),
            "attention.sliding_window": config.size("sliding_window"),
            "attention.sliding_window_pattern": slides,
            "attention.shared_kv_layers": 0,
            "embedding_length_per_layer_input": 0,
            "rope.freq_base": full_rope.scale("rope_theta"),
            "rope.freq_base_swa": window_rope.scale("rope_theta"),
        }
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            keys |= {key: full_width, f"{key}_swa": config.head_dim}
        if full_kv_heads != kv_heads:
            keys["attention.head_count_kv"] = [kv_heads if sliding else full_kv_heads for sliding in slides]
        if config.number("final_logit_softcapping", 0):
            keys["final_logit_softcapping"] = config.scale("final_logit_softcapping")
        if config.flag("enable_moe_block", False):
            keys |= config.expert_keys("moe_intermediate_size", "top_k_experts")
        return keys

    @classmethod
    def layer_names(cls, config: HfConfig, layer: int) -> Names:
        names = {**cls.attention_names, **cls.mlp_names}
        if config.flag("attention_k_eq_v", False) and not _sliding_layers(config)[layer]:
            del names["attn_v.weight"]
        return names | _EXPERT_NAMES if config.flag("enable_moe_block", False) else names

    @classmethod
    def computed_tensors(cls, config: HfConfig) -> dict[str, NDArray[np.float32]]:
        """Layers with full attention turn only the first of their pairs."""
        width, share = _full_attention_sizes(config)[0], _ropes(config)[1].scale("partial_rotary_factor", 1.0)
        turned = np.arange(width // 2) < int(share * width // 2)
        return {"rope_freqs.weight": np.where(turned, 1, _UNTURNED).astype(np.float32)}


def _refuse_other_variants(config: HfConfig) -> None:
    for key, supported, feature in (
        ("hidden_size_per_layer_input", 0, _PER_LAYER_EMBEDDINGS),
        ("num_kv_shared_layers", 0, _SHARED_KV),
        ("hidden_activation", "gelu_pytorch_tanh", "an activation other than GELU"),
        ("use_bidirectional_attention", "vision", "attention that is not causal"),  # "vision" leaves text causal
    ):
        if (config.get(key) or supported) != supported:
            raise config.unsupported(key, feature)


def _sliding_layers(config: HfConfig) -> list[bool]:
    """transformers gives the last layer full attention, whatever the list says."""
    layer_types = config.layer_types("sliding_attention", _PERIOD)
    return [layer_type == "sliding_attention" for layer_type in layer_types[:-1]] + [False]


def _ropes(config: HfConfig) -> tuple[HfConfig, HfConfig]:
    """RoPE's settings in the layers with a window, and in those without."""
    window, full = (config.part("rope_parameters").part(key) for key in ("sliding_attention", "full_attention"))
    for rope, rope_type in ((window, "default"), (full, "proportional")):
        if rope.string("rope_type") != rope_type:
            raise rope.unsupported("rope_type", "this RoPE scaling")
    if window.number("partial_rotary_factor", 1) != 1:
        raise window.unsupported("partial_rotary_factor", "partial RoPE in a sliding window")
    if full.number("factor", 1) != 1:
        raise full.unsupported("factor", "this RoPE scaling")
    return window, full


def _full_attention_sizes(config: HfConfig) -> tuple[int, int]:
    """The head width and KV heads of layers with full attention, as published or as transformers now saves them."""
    kv_heads = config.size("num_key_value_heads")
    if "per_layer_config" not in config:
        if config.flag("attention_k_eq_v", False):
            kv_heads = config.size("num_global_key_value_heads", kv_heads)
        return config.size("global_head_dim", 512), kv_heads
    layers = config.part("per_layer_config")
    first = layers.part(next(iter(layers), ""))
    if first.keys() - {"head_dim", "num_key_value_heads"} or any(layers.part(layer) != first for layer in layers):
        raise config.unsupported("per_layer_config", "layers that differ in this way")
    return first.size("head_dim", config.head_dim), first.size("num_key_value_heads", kv_heads)
