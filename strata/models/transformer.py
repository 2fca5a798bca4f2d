"""The pre-norm transformer with one residual stream."""

from strata.models.blocks import Block, Common, Style, layer_prefixes, read_layer
from strata.models.mtp import HeadInput, head_prefix
from strata.models.reader import Reader
from strata.models.stack import Stack
from strata.ops import Batch, Matrix, Ops, Quantized, T, Vector


class Head:
    """One more layer. Its hidden rows, like those that it takes from the model, come after the last norm."""

    def __init__(self, common: Common, prefix: str, embedding: Matrix) -> None:
        self.epsilon, self.layer = common.epsilon, HeadInput(common, prefix, embedding, 1)
        names = ("attn_norm", common.style.second_norm, "nextn.shared_head_norm")
        self.norms = [common.reader.vector(prefix + name, common.width) for name in names]

    def follow(self, ops: Ops[T, Batch], batch: Batch, trunk: T) -> None:
        _, normed = ops.add_norm(None, self.layer.following(ops, batch, trunk), 1.0, self.norms[0], self.epsilon)
        self.layer.attention.store_kv(ops, normed, batch)

    def draft(self, ops: Ops[T, Batch], batch: Batch, hidden: T | None) -> tuple[Quantized[T], T]:
        x, normed = ops.add_norm(None, self.layer.drafting(ops, batch, hidden), 1.0, self.norms[0], self.epsilon)
        for block, norm in zip((self.layer.attention, self.layer.feed), self.norms[1:], strict=True):
            x, normed = ops.add_norm(x, block(ops, normed, batch), 1.0, norm, self.epsilon)
        return normed, ops.rms_norm(x, self.norms[-1], self.epsilon)


class Transformer(Stack):
    drafter: Head | None

    def __init__(self, reader: Reader, style: Style) -> None:
        common = Common.read(reader, style)
        super().__init__(reader, common.width)
        self.epsilon = common.epsilon
        self.embedding_scale = reader.positive("embedding_scale", 1.0)
        self.residual_scale = reader.positive("residual_scale", 1.0)

        self.blocks: list[Block] = []
        self.norms: list[Vector] = []  # one before each block, and one before the head
        for prefix in layer_prefixes(reader):
            self._mark()
            self.norms += [reader.vector(prefix + name, common.width) for name in ("attn_norm", style.second_norm)]
            self.blocks += read_layer(common, prefix)
        self._mark()
        self.norms.append(reader.vector("output_norm", common.width, divisor=reader.positive("logit_scale", 1.0)))
        drafts = head_prefix(reader, len(self.layers))
        self.drafter = Head(common, drafts, self.embedding) if drafts else None

    def forward(self, ops: Ops[T, Batch], batch: Batch, residual: T | None = None) -> Quantized[T]:
        x, normed = self._through(ops, batch, residual)
        if self.drafter:
            self.drafter.follow(ops, batch, ops.rms_norm(x, self.norms[-1], self.epsilon))
        return normed

    def hidden_rows(self, ops: Ops[T, Batch], batch: Batch, residual: T | None = None) -> T:
        hidden = ops.rms_norm(self._through(ops, batch, residual)[0], self.norms[-1], self.epsilon)
        if self.drafter:
            self.drafter.follow(ops, batch, hidden)
        return hidden

    def carry(self, ops: Ops[T, Batch], batch: Batch, residual: T | None) -> T:
        return self._through(ops, batch, residual)[0]

    def _through(self, ops: Ops[T, Batch], batch: Batch, residual: T | None) -> tuple[T, Quantized[T]]:
        first, stop = 2 * self.layers.start, 2 * self.layers.stop
        rows, scale = (ops.embed(self.embedding, batch), self.embedding_scale) if residual is None else (residual, 1.0)
        x, normed = ops.add_norm(None, rows, scale, self.norms[first], self.epsilon)
        for block, norm in zip(self.blocks[first:stop], self.norms[first + 1 : stop + 1], strict=True):
            x, normed = ops.add_norm(x, block(ops, normed, batch), self.residual_scale, norm, self.epsilon)
        return x, normed
