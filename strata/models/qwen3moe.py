"""Qwen3 with experts in place of each MLP."""

from strata.formats.hf_config import HfConfig
from strata.models.base import Keys
from strata.models.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    model_type = "qwen3_moe"
    mlp_names = {
        "ffn_norm.weight": "post_attention_layernorm.weight",
        "ffn_gate_inp.weight": "mlp.gate.weight",
        "ffn_gate_exps.weight": "mlp.experts.{expert}.gate_proj.weight or mlp.experts.gate_up_proj",
        "ffn_up_exps.weight": "mlp.experts.{expert}.up_proj.weight or mlp.experts.gate_up_proj",
        "ffn_down_exps.weight": "mlp.experts.{expert}.down_proj.weight or mlp.experts.down_proj",
    }

    @classmethod
    def convert_config(cls, config: HfConfig) -> Keys:
        defaults = {"norm_topk_prob": False, "intermediate_size": config.size("moe_intermediate_size")}
        config = HfConfig({**defaults, **config}, config.source)
        return super().convert_config(config) | config.expert_keys("moe_intermediate_size")
