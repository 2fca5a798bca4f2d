"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5 MoE's forerunner, whose DeltaNet has its heads in another order."""

from decimal import Context, Decimal

import numpy as np
from numpy.typing import NDArray

from strata.formats.checkpoint import Chunks, Conversion
from strata.formats.hf_config import HfConfig
from strata.layers.attention import SelfAttention
from strata.layers.deltanet import GatedDeltaNet, rows_by_role
from strata.layers.reader import Reader
from strata.models.base import Keys, Names
from strata.models.qwen3moe import Qwen3Moe
from strata.models.qwen35moe import Qwen35Moe

_DELTANET_NAMES = {
    "attn_norm.weight": "input_layernorm.weight",
    "attn_qkv.weight": "linear_attn.in_proj_qkvz.weight",
    "attn_gate.weight": "linear_attn.in_proj_qkvz.weight",
    "ssm_ba.weight": "linear_attn.in_proj_ba.weight",
    "ssm_conv1d.weight": "linear_attn.conv1d.weight",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm.weight": "linear_attn.norm.weight",
    "ssm_out.weight": "linear_attn.out_proj.weight",
}
_MAX_LOG_RATE = 80  # its exponential is still finite in f32


class Qwen3Next(Qwen35Moe):
    unsupported = {}
    model_type = "qwen3_next"
    config_defaults = {"partial_rotary_factor": 0.25, "head_dim": 256}
    config_settings = ("partial_rotary_factor",)
    skipped_tensors = ("mtp.",)  # the draft head, which `--mtp` converts by itself
    layer_types = ("full_attention", "linear_attention")
    attention_names = Qwen3Moe.attention_names
    mlp_names = {
        "post_attention_norm.weight": "post_attention_layernorm.weight",
        **{name: source for name, source in Qwen3Moe.mlp_names.items() if name != "ffn_norm.weight"},
        "ffn_gate_inp_shexp.weight": "mlp.shared_expert_gate.weight",
        **{f"ffn_{role}_shexp.weight": f"mlp.shared_expert.{role}_proj.weight" for role in ("gate", "up", "down")},
    }

    @classmethod
    def read_attention(cls, reader: Reader) -> SelfAttention | GatedDeltaNet:
        return GatedDeltaNet(reader, grouped=True) if reader.has("ssm_conv1d") else super().read_attention(reader)

    @classmethod
    def convert_config(cls, config: HfConfig) -> Keys:
        width, heads = config.size("linear_key_head_dim"), config.size("linear_num_value_heads")
        if config.size("linear_value_head_dim") != width:
            raise config.unsupported("linear_value_head_dim", "DeltaNet keys and values of different widths")
        rotated = config.rope.scale("partial_rotary_factor", config.scale("partial_rotary_factor"))
        return {
            **super().convert_config(config),
            **config.expert_keys("moe_intermediate_size"),
            "expert_shared_feed_forward_length": config.size("shared_expert_intermediate_size"),
            "rope.dimension_count": int(config.head_dim * rotated),
            "ssm.conv_kernel": config.size("linear_conv_kernel_dim"),
            "ssm.state_size": width,
            "ssm.group_count": config.size("linear_num_key_heads"),
            "ssm.time_step_rank": heads,
            "ssm.inner_size": heads * width,
            "attention.recurrent_layers": _recurrent_layers(config),
            "full_attention_interval": config.size("full_attention_interval", 4),
        }

    @classmethod
    def layer_names(cls, config: HfConfig, layer: int) -> Names:
        return {**(_DELTANET_NAMES if _recurrent_layers(config)[layer] else cls.attention_names), **cls.mlp_names}

    @classmethod
    def convert_tensor(cls, tensor: Conversion, config: HfConfig) -> Chunks | None:
        name, shape, source, take = tensor
        if source.endswith("in_proj_qkvz.weight"):
            key_heads, width = config.size("linear_num_key_heads"), config.size("linear_key_head_dim")
            values = config.size("linear_num_value_heads") // key_heads * width
            pieces = rows_by_role(key_heads, [width, width, values, values])
            qkvz = take(source, (pieces[-1].stop, shape[1]))
            wanted = pieces[-key_heads:] if "attn_gate" in name else pieces[:-key_heads]
            return (chunk for rows in wanted for chunk in qkvz.rows(rows).chunks())
        if source.endswith("conv1d.weight"):
            return take(source, (shape[0], 1, shape[1])).whole()
        if source.endswith("A_log"):
            return map(_decay_rates, take(source, shape).chunks())
        if name.endswith("norm.weight") and "ssm_norm" not in name:  # these multiply by 1 + weight
            return (chunk + np.float32(1) for chunk in take(source, shape).chunks())
        return None


def _recurrent_layers(config: HfConfig) -> list[bool]:
    layer_types = config.layer_types("linear_attention", config.size("full_attention_interval", 4))
    return [layer_type == "linear_attention" for layer_type in layer_types]


def _decay_rates(logs: NDArray[np.float32]) -> NDArray[np.float32]:
    """-exp(logs), in decimal arithmetic, which gives the same bits on every platform."""
    rates = [Decimal(min(value, _MAX_LOG_RATE)).exp(Context(prec=40)) for value in logs.tolist()]
    return -np.array([float(rate) for rate in rates], np.float32)
