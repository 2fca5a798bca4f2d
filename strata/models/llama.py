"""Llama, SmolLM2 and Mixtral: the pre-norm transformer, on which most other families build."""

from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Context, Decimal, localcontext
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from strata.formats.hf_config import HfConfig
from strata.layers.attention import SelfAttention
from strata.layers.deltanet import GatedDeltaNet
from strata.layers.linear import MLP
from strata.layers.moe import MoE
from strata.layers.norms import Residual, RMSNorm
from strata.layers.reader import Reader
from strata.layers.rope import TWO_PI, read_rope
from strata.models.base import Keys, Model, Names
from strata.ops import Batch, Ops, Quantized, T


@dataclass(frozen=True, slots=True)
class Block:
    attention_norm: RMSNorm
    attention: SelfAttention | GatedDeltaNet
    mlp_norm: RMSNorm
    mlp: MLP | MoE

    def __call__(self, ops: Ops[T, Batch], x: Residual[T], batch: Batch, scale: float = 1.0) -> None:
        x.add(self.attention(ops, self.attention_norm.read(ops, x), batch), scale)
        x.add(self.mlp(ops, self.mlp_norm.read(ops, x), batch), scale)


class Llama(Model):
    keys = Model.keys + " embedding_scale residual_scale logit_scale"  # Granite's, which some llama files have too
    model_type: ClassVar[str | None] = "llama"
    attention_names: ClassVar[Names] = {
        "attn_norm.weight": "input_layernorm.weight",
        **{f"attn_{role}.weight": f"self_attn.{role}_proj.weight" for role in "qkv"},
        "attn_output.weight": "self_attn.o_proj.weight",
    }
    mlp_names: ClassVar[Names] = {
        "ffn_norm.weight": "post_attention_layernorm.weight",
        **{f"ffn_{role}.weight": f"mlp.{role}_proj.weight" for role in ("gate", "up", "down")},
    }
    mlp_norm_name: ClassVar[str] = "ffn_norm"
    layer_types: ClassVar[tuple[str, ...]] = ("full_attention",)  # that config.json may list

    def __init__(self, reader: Reader, *, drafting: bool = False) -> None:
        super().__init__(reader, drafting=drafting)
        self.embedding_scale = reader.positive("embedding_scale", 1.0)
        self.residual_scale = reader.positive("residual_scale", 1.0)
        self.norm = RMSNorm(reader, "output_norm", divisor=reader.positive("logit_scale", 1.0))

    @classmethod
    def read_block(cls, reader: Reader) -> Any:
        attention_norm, mlp_norm = RMSNorm(reader, "attn_norm"), RMSNorm(reader, cls.mlp_norm_name)
        return Block(attention_norm, cls.read_attention(reader), mlp_norm, cls.read_mlp(reader))

    @classmethod
    def read_attention(cls, reader: Reader) -> SelfAttention | GatedDeltaNet:
        return SelfAttention(reader, read_rope(reader, interleaved=True))

    @classmethod
    def read_mlp(cls, reader: Reader) -> MLP | MoE:
        return MoE(reader) if reader.has("ffn_gate_inp") else MLP(reader)

    def forward(self, ops: Ops[T, Batch], batch: Batch, residual: T | None = None) -> Quantized[T]:
        x, normed = self._run(ops, batch, residual)
        if self.drafter:
            self.drafter.store_kv(ops, batch, self.norm(ops, x))
        return normed

    def hidden_rows(self, ops: Ops[T, Batch], batch: Batch, residual: T | None = None) -> T:
        hidden = self.norm(ops, self.carry(ops, batch, residual))
        if self.drafter:
            self.drafter.store_kv(ops, batch, hidden)
        return hidden

    def carry(self, ops: Ops[T, Batch], batch: Batch, residual: T | None) -> T:
        return self._run(ops, batch, residual)[0]

    def _run(self, ops: Ops[T, Batch], batch: Batch, residual: T | None) -> tuple[T, Quantized[T]]:
        """The residual rows after this stage's layers, and their final norm, which one kernel gives together."""
        x = Residual(ops.embed(self.embedding, batch), self.embedding_scale) if residual is None else Residual(residual)
        for layer in self.layers:
            self.blocks[layer](ops, x, batch, self.residual_scale)
        normed = self.norm.read(ops, x)
        return x.rows, normed

    @classmethod
    def convert_config(cls, config: HfConfig) -> Keys:
        rope_type = config.rope.string("rope_type")
        if rope_type not in ("default", "yarn") and (cls.model_type, rope_type) != ("llama", "llama3"):
            raise config.rope.unsupported("rope_type", "this RoPE scaling")
        if "sliding_attention" not in cls.layer_types and cls.has_sliding_window(config):
            key = "sliding_window" if "sliding_window" in config else "use_sliding_window"
            raise config.unsupported(key, "sliding-window attention")
        if set(config.strings("layer_types", [])) - set(cls.layer_types):
            raise config.unsupported("layer_types", "sliding windows or other layers without full attention")
        heads = config.size("num_attention_heads")
        return {
            "vocab_size": config.size("vocab_size"),
            "block_count": config.size("num_hidden_layers"),
            "context_length": config.size("max_position_embeddings"),
            "embedding_length": config.size("hidden_size"),
            "feed_forward_length": config.size("intermediate_size"),
            "attention.head_count": heads,
            "attention.head_count_kv": config.size("num_key_value_heads", heads),
            "attention.key_length": config.head_dim,
            "attention.value_length": config.head_dim,
            "attention.layer_norm_rms_epsilon": config.scale("rms_norm_eps", 1e-6),
            "rope.dimension_count": config.head_dim,
            "rope.freq_base": config.rope.scale("rope_theta"),
        }

    @classmethod
    def has_sliding_window(cls, config: HfConfig) -> bool:
        is_short = 0 < config.integer("sliding_window", 0) < config.size("max_position_embeddings")
        return is_short and config.flag("use_sliding_window", True)

    @classmethod
    def checkpoint_names(cls, config: HfConfig) -> Iterator[tuple[str, str]]:
        yield "token_embd.weight", "model.embed_tokens.weight"
        for layer in range(config.size("num_hidden_layers")):
            for name, sources in cls.layer_names(config, layer).items():
                prefix = f"model.layers.{layer}."
                yield f"blk.{layer}.{name}", prefix + sources.replace(" or ", f" or {prefix}")
        yield "output_norm.weight", "model.norm.weight"
        yield "output.weight", "lm_head.weight"

    @classmethod
    def layer_names(cls, config: HfConfig, layer: int) -> Names:
        return {**cls.attention_names, **cls.mlp_names}

    @classmethod
    def computed_tensors(cls, config: HfConfig) -> dict[str, NDArray[np.float32]]:
        """Llama 3 divides a pair's frequency by 1 if it turns often in the original context, by `factor` if seldom."""
        rope = config.rope
        if rope["rope_type"] != "llama3":
            return {}
        theta, factor, low, high = (
            Decimal(rope.scale(key)) for key in ("rope_theta", "factor", "low_freq_factor", "high_freq_factor")
        )
        context, divisors = rope.size("original_max_position_embeddings"), []
        with localcontext(Context(prec=40)):
            for pair in range(config.head_dim // 2):
                turns = context / (TWO_PI * theta ** (Decimal(2 * pair) / config.head_dim))
                kept = 1 if turns >= high else 0 if turns <= low else (turns - low) / (high - low)
                divisors.append(float(1 / ((1 - kept) / factor + kept)))
        return {"rope_freqs.weight": np.array(divisors, np.float32)}
