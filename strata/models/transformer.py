"""The pre-norm transformer with one residual stream."""

from strata.models.blocks import Block, Common, Style, layer_prefixes, read_layer
from strata.models.mtp import HeadInput, head_prefix
from strata.models.reader import Reader
from strata.ops import Batch, Matrix, Operand, Ops, T, Vector


class Head:
    """One more layer. Its hidden rows, like those that it takes from the model, come after the last norm."""

    def __init__(self, common: Common, prefix: str, embedding: Matrix) -> None:
        self.epsilon, self.layer = common.epsilon, HeadInput(common, prefix, embedding, 1)
        names = ("attn_norm", common.style.second_norm, "nextn.shared_head_norm")
        self.norms = [common.reader.vector(prefix + name, common.width) for name in names]

    def follow(self, ops: Ops[T, Batch], batch: Batch, trunk: T) -> None:
        _, normed = ops.add_norm(None, self.layer.following(ops, batch, trunk), 1.0, self.norms[0], self.epsilon)
        self.layer.attention.remember(ops, normed, batch)

    def draft(self, ops: Ops[T, Batch], batch: Batch, hidden: T | None) -> tuple[Operand[T], T]:
        x, normed = ops.add_norm(None, self.layer.drafting(ops, batch, hidden), 1.0, self.norms[0], self.epsilon)
        for block, norm in zip((self.layer.attention, self.layer.feed), self.norms[1:], strict=True):
            x, normed = ops.add_norm(x, block(ops, normed, batch), 1.0, norm, self.epsilon)
        return normed, ops.stream_norm(x, self.norms[-1], self.epsilon, 1)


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
        drafts = head_prefix(reader, len(self.blocks) // 2)
        self.drafter = Head(common, drafts, self.embedding) if drafts else None

    def forward(self, ops: Ops[T, Batch], batch: Batch) -> Operand[T]:
        embedded = ops.embed(self.embedding, batch)
        x, normed = ops.add_norm(None, embedded, self.embedding_scale, self.norms[0], self.epsilon)
        for block, norm in zip(self.blocks, self.norms[1:], strict=True):
            x, normed = ops.add_norm(x, block(ops, normed, batch), self.residual_scale, norm, self.epsilon)
        if self.drafter:
            self.drafter.follow(ops, batch, ops.stream_norm(x, self.norms[-1], self.epsilon, 1))
        return normed
