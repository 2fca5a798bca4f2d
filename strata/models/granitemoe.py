"""Granite MoE: Llama with experts, and with scales on the embedding, the residuals, attention and the logits."""

from strata.formats.hf_config import HfConfig
from strata.models.base import Keys
from strata.models.llama import Llama

_SCALES = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_GATE_UP = "block_sparse_moe.input_linear.weight or block_sparse_moe.experts.gate_up_proj"


class GraniteMoe(Llama):
    # llama.cpp's converter uses this flag to say whether there is any RoPE.
    unsupported = {"attention without RoPE": {"rope.scaling.finetuned": (True,)}}
    model_type = "granitemoe"
    config_settings = tuple(_SCALES.values())
    mlp_names = {
        "ffn_norm.weight": "post_attention_layernorm.weight",
        "ffn_gate_inp.weight": "block_sparse_moe.router.layer.weight or block_sparse_moe.router.weight",
        "ffn_gate_exps.weight": _GATE_UP,
        "ffn_up_exps.weight": _GATE_UP,
        "ffn_down_exps.weight": "block_sparse_moe.output_linear.weight or block_sparse_moe.experts.down_proj",
    }

    @classmethod
    def convert_config(cls, config: HfConfig) -> Keys:
        scales: Keys = {key: config.scale(setting, 1.0) for key, setting in _SCALES.items()}
        return super().convert_config(config) | config.expert_keys("intermediate_size") | scales
