"""A mixture of experts."""

from functools import partial

from strata.layers.linear import MLP
from strata.layers.reader import Reader
from strata.ops import Activation, Batch, Experts, Ops, Quantized, T

_MAX_EXPERTS = 1024
_MAX_TOP_K = 32


class MoE:
    """Experts routed by softmax.

    shared  every token also uses one more, which has a sigmoid gate
    bias    the router and the experts' projections have biases
    scaled  each expert has a learned scale on its output
    """

    def __init__(
        self,
        reader: Reader,
        *,
        shared: bool = False,
        activation: Activation = "silu",
        bias: bool = False,
        scaled: bool = False,
    ) -> None:
        count = reader.count("expert_count", most=_MAX_EXPERTS)
        top_k = reader.count("expert_used_count", most=min(count, _MAX_TOP_K))
        hidden = reader.count("expert_feed_forward_length", 0, least=0) or reader.count("feed_forward_length")
        self.shared = MLP(reader, "expert_shared_feed_forward_length", "_shexp") if shared else None
        scores = {"ffn_gate_inp": count} | ({"ffn_gate_inp_shexp": 1} if shared else {})
        router = reader.matrix(reader.width, scores, bias=bias)
        gate_up = reader.merged("ffn_gate_up_exps", {"ffn_gate_exps": hidden, "ffn_up_exps": hidden})
        self.experts = Experts(
            gate_up=reader.unlisted_matrix(reader.width, gate_up, count, bias=bias),
            down=reader.unlisted_matrix(hidden, {"ffn_down_exps": reader.width}, count, bias=bias),
            top_k=top_k,
            router=router,
            activation=activation,
            scales=reader.vector(reader.floats("ffn_down_exps", count, suffix=".scale")) if scaled else None,
            drafting=reader.has("nextn.enorm"),
            final=reader.final,
            earlier=tuple(reader.expert_layers),
        )
        reader.inventory.experts.append(self.experts)
        reader.expert_layers.append(self.experts)

    def __call__(self, ops: Ops[T, Batch], x: Quantized[T], batch: Batch) -> T:
        shared = partial(self.shared, ops, x, batch) if self.shared else None
        return ops.moe(x, self.experts, shared, batch)
