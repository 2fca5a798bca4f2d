"""The pre-norm transformer of granitemoe, llama, qwen3 and qwen3moe, dense or with experts."""

from strata.models.blocks import FeedForward, Mixture, SelfAttention, head_width
from strata.models.reader import Reader
from strata.models.rotary import read_rates
from strata.ops import Batch, Operand, Ops, T, Vector


class Transformer:
    """interleaved: RoPE pairs neighbours, as llama.cpp's converter arranges for llama and granite.
    head_norms: queries and keys have an RMS norm for each head.
    """

    def __init__(self, reader: Reader, *, interleaved: bool, head_norms: bool) -> None:
        self.inventory = reader.inventory
        self.trained_context = reader.count("context_length", most=2**31 - 1)
        self.epsilon = reader.positive("attention.layer_norm_rms_epsilon")
        self.embedding_scale = reader.positive("embedding_scale", 1.0)
        self.residual_scale = reader.positive("residual_scale", 1.0)

        width = reader.count("embedding_length")
        rates = read_rates(reader, head_width(reader, width))
        self.embedding = reader.table("token_embd", width)
        self.blocks: list[SelfAttention | FeedForward | Mixture] = []
        self.norms: list[Vector] = []  # one before each block, and one before the head
        for layer in range(reader.count("block_count")):
            prefix = f"blk.{layer}."
            feed = Mixture if reader.has(f"{prefix}ffn_gate_inp") else FeedForward
            self.norms += [reader.vector(f"{prefix}attn_norm", width), reader.vector(f"{prefix}ffn_norm", width)]
            self.blocks += [
                SelfAttention(
                    reader,
                    prefix,
                    width,
                    rates=rates,
                    epsilon=self.epsilon,
                    interleaved=interleaved,
                    head_norms=head_norms,
                ),
                feed(reader, prefix, width),
            ]
        self.norms.append(reader.vector("output_norm", width, divisor=reader.positive("logit_scale", 1.0)))
        if reader.has("output"):
            self.head = reader.matrix(width, {"output": self.embedding.outputs})
        else:
            self.head = self.embedding
            self.inventory.matrices.append(self.head)

    def forward(self, ops: Ops[T, Batch], batch: Batch) -> Operand[T]:
        embedded = ops.embed(self.embedding, batch)
        x, normed = ops.add_norm(None, embedded, self.embedding_scale, self.norms[0], self.epsilon)
        for block, norm in zip(self.blocks, self.norms[1:], strict=True):
            x, normed = ops.add_norm(x, block(ops, normed, batch), self.residual_scale, norm, self.epsilon)
        return normed
