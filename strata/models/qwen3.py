"""Qwen3: Llama with an RMSNorm on each head's query and key."""

from strata.formats.hf_config import HfConfig
from strata.layers.attention import SelfAttention
from strata.layers.reader import Reader
from strata.layers.rope import read_rope
from strata.models.llama import Llama


class Qwen3(Llama):
    model_type = "qwen3"
    attention_names = {
        "attn_norm.weight": "input_layernorm.weight",
        "attn_q.weight": "self_attn.q_proj.weight",
        "attn_q_norm.weight": "self_attn.q_norm.weight",
        "attn_k.weight": "self_attn.k_proj.weight",
        "attn_k_norm.weight": "self_attn.k_norm.weight",
        "attn_v.weight": "self_attn.v_proj.weight",
        "attn_output.weight": "self_attn.o_proj.weight",
    }

    @classmethod
    def read_attention(cls, reader: Reader) -> SelfAttention:
        return SelfAttention(reader, read_rope(reader), qk_norm=True)

    @classmethod
    def has_sliding_window(cls, config: HfConfig) -> bool:
        return config.flag("use_sliding_window", False)
