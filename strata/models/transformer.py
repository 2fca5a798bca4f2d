"""The pre-norm transformer with one residual stream."""

from strata.models.blocks import Block, Common, Style, layer_prefixes, read_layer
from strata.models.reader import Reader
from strata.ops import Batch, Operand, Ops, T, Vector


class Transformer:
    def __init__(self, reader: Reader, style: Style) -> None:
        common = Common.read(reader, style)
        self.inventory = reader.inventory
        self.trained_context = reader.count("context_length", most=2**31 - 1)
        self.epsilon = common.epsilon
        self.embedding_scale = reader.positive("embedding_scale", 1.0)
        self.residual_scale = reader.positive("residual_scale", 1.0)
        self.embedding, self.head = reader.vocabulary(common.width)

        self.blocks: list[Block] = []
        self.norms: list[Vector] = []  # one before each block, and one before the head
        for prefix in layer_prefixes(reader):
            self.norms += [reader.vector(prefix + name, common.width) for name in ("attn_norm", style.second_norm)]
            self.blocks += read_layer(common, prefix)
        self.norms.append(reader.vector("output_norm", common.width, divisor=reader.positive("logit_scale", 1.0)))

    def forward(self, ops: Ops[T, Batch], batch: Batch) -> Operand[T]:
        embedded = ops.embed(self.embedding, batch)
        x, normed = ops.add_norm(None, embedded, self.embedding_scale, self.norms[0], self.epsilon)
        for block, norm in zip(self.blocks, self.norms[1:], strict=True):
            x, normed = ops.add_norm(x, block(ops, normed, batch), self.residual_scale, norm, self.epsilon)
        return normed
