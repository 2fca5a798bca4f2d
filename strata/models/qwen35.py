"""Qwen3.5 and its successors: gated DeltaNet in most layers, gated attention in the others, and an MTP head."""

from typing import ClassVar

from strata.layers.attention import SelfAttention
from strata.layers.deltanet import GatedDeltaNet
from strata.layers.linear import MLP
from strata.layers.moe import MoE
from strata.layers.mtp import MtpHead
from strata.layers.norms import Residual, RMSNorm
from strata.layers.reader import Reader
from strata.layers.rope import read_mrope
from strata.models.llama import Llama
from strata.ops import Batch, Ops, Quantized, T

DELTANET_KEYS = " ssm.conv_kernel ssm.group_count ssm.state_size ssm.time_step_rank"
DRAFT_ATTENTION_NAMES = {
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.eh_proj": "fc",
    "nextn.fc_embd": "fc_embedding",
    "nextn.fc_hidden": "fc_hidden",
    **{f"attn_{role}": f"layers.0.self_attn.{role}_proj" for role in "qkv"},
    **{f"attn_{role}_norm": f"layers.0.self_attn.{role}_norm" for role in "qk"},
    "attn_output": "layers.0.self_attn.o_proj",
}
DRAFT_NORM_NAMES = {
    "attn_norm": "layers.0.input_layernorm",
    "post_attention_norm": "layers.0.post_attention_layernorm",
    "nextn.shared_head_norm": "norm",
}


class DraftHead(MtpHead):
    """Its hidden rows, like those that it takes from the model, come after the final norm."""

    def __init__(self, reader: Reader, family: type[Llama]) -> None:
        super().__init__(reader, family.read_block)
        self.norm = RMSNorm(reader, "nextn.shared_head_norm")

    def store_kv(self, ops: Ops[T, Batch], batch: Batch, hidden: T) -> None:
        """Fill the head's KV cache for the tokens of a step of the model."""
        normed = self.block.attention_norm.read(ops, Residual(self.model_input(ops, batch, hidden)))
        self.block.attention.store_kv(ops, normed, batch)

    def draft(self, ops: Ops[T, Batch], batch: Batch, hidden: T | None) -> tuple[Quantized[T], T]:
        x = Residual(self.draft_input(ops, batch, hidden))
        self.block(ops, x, batch)
        normed = self.norm.read(ops, x)
        return normed, self.norm(ops, x.rows)


class Qwen35(Llama):
    keys = Llama.keys + DELTANET_KEYS
    unsupported = {"value heads in the order of a Hugging Face checkpoint": {"ssm.v_head_reordered": (True,)}}
    model_type: ClassVar[str | None] = None
    mlp_norm_name = "post_attention_norm"
    draft_head = DraftHead
    draft_names = {
        **DRAFT_ATTENTION_NAMES,
        **DRAFT_NORM_NAMES,
        **{f"ffn_{role}": f"layers.0.mlp.{role}_proj" for role in ("gate", "up", "down")},
    }

    def __init__(self, reader: Reader, *, drafting: bool = False) -> None:
        super().__init__(reader, drafting=drafting)
        reader.skip("v.", "mtp.")  # Ollama's files also hold the vision encoder, and a draft head in a form of its own

    @classmethod
    def read_attention(cls, reader: Reader) -> SelfAttention | GatedDeltaNet:
        if reader.has("ssm_conv1d"):
            return GatedDeltaNet(reader)
        return SelfAttention(reader, read_mrope(reader), qk_norm=True, gated=True)

    @classmethod
    def read_mlp(cls, reader: Reader) -> MLP | MoE:
        return MLP(reader)
