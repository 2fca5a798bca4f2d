"""Qwen2 and Qwen2.5, with its Coder and DeepSeek-R1 distills: Llama with biases on the queries, keys and values."""

from strata.formats.hf_config import HfConfig
from strata.layers.attention import SelfAttention
from strata.layers.reader import Reader
from strata.layers.rope import read_rope
from strata.models.base import Keys
from strata.models.llama import Llama


class Qwen2(Llama):
    model_type = "qwen2"
    config_settings = ("attention_bias",)  # transformers gives Qwen2 its biases whatever this says
    attention_names = {
        **Llama.attention_names,
        **{f"attn_{role}.bias": f"self_attn.{role}_proj.bias" for role in "qkv"},
    }

    @classmethod
    def read_attention(cls, reader: Reader) -> SelfAttention:
        return SelfAttention(reader, read_rope(reader), qkv_bias=True)

    @classmethod
    def convert_config(cls, config: HfConfig) -> Keys:
        if config.flag("use_mrope", False):
            raise config.unsupported("use_mrope", "multimodal RoPE")
        return super().convert_config(config)

    @classmethod
    def has_sliding_window(cls, config: HfConfig) -> bool:
        """The window needs its switch, and applies from layer `max_window_layers` on. Defaults are transformers'."""
        return (
            config.flag("use_sliding_window", False)
            and config.integer("max_window_layers", 28) < config.size("num_hidden_layers")
            and config.integer("sliding_window", 4096) < config.size("max_position_embeddings")
        )
