"""Qwen3.5 with routed experts and a shared expert in place of each MLP."""

from strata.layers.moe import MoE
from strata.layers.reader import Reader
from strata.models.qwen35 import DRAFT_ATTENTION_NAMES, DRAFT_NORM_NAMES, Qwen35

DRAFT_EXPERT_NAMES = {
    "ffn_gate_inp": "layers.0.mlp.gate",
    "ffn_gate_inp_shexp": "layers.0.mlp.shared_expert_gate",
    **{f"ffn_{role}_exps": f"layers.0.mlp.experts.{role}_proj" for role in ("gate_up", "down")},
    **{f"ffn_{role}_shexp": f"layers.0.mlp.shared_expert.{role}_proj" for role in ("gate", "up", "down")},
}


class Qwen35Moe(Qwen35):
    draft_names = DRAFT_ATTENTION_NAMES | DRAFT_NORM_NAMES | DRAFT_EXPERT_NAMES

    @classmethod
    def read_mlp(cls, reader: Reader) -> MoE:
        return MoE(reader, shared=True)
