"""gpt-oss: attention with sinks and, in every other layer, a sliding window; and clamped experts. All have biases."""

from strata.errors import ModelError
from strata.formats.checkpoint import Chunks, Conversion
from strata.formats.hf_config import HfConfig
from strata.layers.attention import SelfAttention
from strata.layers.moe import MoE
from strata.layers.reader import Reader
from strata.layers.rope import read_rope
from strata.models.base import Keys
from strata.models.llama import Llama
from strata.numerics import CLAMPED_LIMIT, CLAMPED_SLOPE, GROUP, MAX_CONTEXT
from strata.quant.blocks import mxfp4_rows

_PERIOD = 2  # every second layer has full attention
_GATE_UP, _DOWN = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
_EXPERTS = {"gate": _GATE_UP, "up": _GATE_UP, "down": _DOWN}


class GptOss(Llama):
    keys = Llama.keys + " attention.sliding_window"
    mlp_norm_name = "post_attention_norm"
    model_type = "gpt_oss"
    config_defaults = {"head_dim": 64, "sliding_window": 128, "rms_norm_eps": 1e-5, "rope_theta": 150000.0}
    config_settings = ("attention_bias", "quantization_config")
    layer_types = ("full_attention", "sliding_attention")
    attention_names = {
        **Llama.attention_names,
        **{f"attn_{role}.bias": f"self_attn.{role}_proj.bias" for role in "qkv"},
        "attn_output.bias": "self_attn.o_proj.bias",
        "attn_sinks.weight": "self_attn.sinks",
    }
    mlp_names = {
        "post_attention_norm.weight": "post_attention_layernorm.weight",
        "ffn_gate_inp.weight": "mlp.router.weight",
        "ffn_gate_inp.bias": "mlp.router.bias",
        **{f"ffn_{role}_exps.weight": f"{source}_blocks or {source}" for role, source in _EXPERTS.items()},
        **{f"ffn_{role}_exps.bias": f"{source}_bias" for role, source in _EXPERTS.items()},
    }

    @classmethod
    def read_attention(cls, reader: Reader) -> SelfAttention:
        window = reader.count("attention.sliding_window", most=MAX_CONTEXT) if reader.slides(_PERIOD) else None
        rope = read_rope(reader, truncate=False)
        return SelfAttention(reader, rope, qkv_bias=True, output_bias=True, window=window, sinks=True)

    @classmethod
    def read_mlp(cls, reader: Reader) -> MoE:
        return MoE(reader, activation="clamped", bias=True)

    @classmethod
    def convert_config(cls, config: HfConfig) -> Keys:
        if config.part("quantization_config").string("quant_method", "mxfp4") != "mxfp4":
            raise config.unsupported("quantization_config", "weights that are quantized other than to MXFP4")
        for key, assumed in (("swiglu_alpha", CLAMPED_SLOPE), ("swiglu_limit", CLAMPED_LIMIT)):
            if config.number(key, assumed) != assumed:
                raise config.unsupported(key, f"a value other than {assumed} there")
        if not (config.get("rope_scaling") or config.get("rope_parameters")):  # transformers would assume YaRN
            raise ModelError(f"{config.source} lacks the key rope_scaling. Add it, or download the file again.")
        keys: Keys = {
            **super().convert_config(config),
            **config.expert_keys("intermediate_size"),
            "attention.sliding_window": config.size("sliding_window"),
            "attention.sliding_window_pattern": [
                layer_type == "sliding_attention" for layer_type in config.layer_types("sliding_attention", _PERIOD)
            ],
        }
        if config.yarn_keys():  # without this key, GGUF's default for the family is the opposite of transformers'
            keys["rope.scaling.yarn_truncate"] = config.rope.flag("truncate", True)
        return keys

    @classmethod
    def convert_tensor(cls, tensor: Conversion, config: HfConfig) -> Chunks | None:
        """An expert's gate and up take turns along its outputs, and its unquantized matrices are transposed."""
        name, shape, source, take = tensor
        if "_exps." not in name:
            return None
        step = 2 if _GATE_UP in source else 1
        wanted = slice(1 if "ffn_up" in name else 0, None, step)
        experts, outputs = shape[0], shape[1] * step
        if source.endswith("_bias"):
            return (bias[wanted] for bias in take(source, (experts, outputs)).experts())
        if not source.endswith("_blocks"):
            return (matrix.T[wanted] for matrix in take(source, (experts, shape[2], outputs)).experts())
        groups, spare = divmod(shape[2], GROUP)
        if spare:
            raise config.unsupported("hidden_size" if step == 2 else "intermediate_size", "partial blocks of MXFP4")
        blocks = take(source, (experts, outputs, groups, GROUP // 2)).experts()
        scales = take(source.removesuffix("_blocks") + "_scales", (experts, outputs, groups)).experts()
        return (mxfp4_rows(codes[wanted], scale[wanted]) for codes, scale in zip(blocks, scales, strict=True))
