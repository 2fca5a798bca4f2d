"""What the multi-token prediction heads of all families share: their input, and the layer that follows it."""

from strata.models.blocks import Common, SelfAttention, read_layer
from strata.models.reader import Reader
from strata.ops import Batch, Delay, Matrix, Ops, T


def head_prefix(reader: Reader, layers: int) -> str | None:
    """Where the head's tensors are, if there are any and they are wanted."""
    return f"blk.{layers}." if reader.drafting and reader.has(f"blk.{layers}.nextn.enorm") else None


class HeadInput:
    """Joins each token's embedding with the hidden row of the position before it.

    So the head's cache at position p depends on the tokens up to p and on no other, and its pages can be shared.
    """

    def __init__(self, common: Common, prefix: str, embedding: Matrix, streams: int) -> None:
        reader, width = common.reader, common.width
        self.embedding, self.epsilon = embedding, common.epsilon
        self.token_norm = reader.vector(f"{prefix}nextn.enorm", width)
        self.hidden_norm = reader.vector(f"{prefix}nextn.hnorm", streams * width)
        self.projection = reader.matrix(2 * width, {f"{prefix}nextn.eh_proj": width})
        reader.inventory.stateful.append(delay := Delay(streams * width))
        self.delay = delay
        attention, self.feed = read_layer(common, prefix)
        if not isinstance(attention, SelfAttention):
            reader.refuse("has a draft head whose layer does not attend")
        self.attention = attention

    def following(self, ops: Ops[T, Batch], batch: Batch, trunk: T) -> T:
        """For a step of the model, whose hidden rows are `trunk`."""
        return self._join(ops, batch, self._norm(ops, ops.previous(trunk, self.delay, batch)))

    def drafting(self, ops: Ops[T, Batch], batch: Batch, hidden: T | None) -> T:
        return self._join(
            ops, batch, self._norm(ops, ops.previous(None, self.delay, batch) if hidden is None else hidden)
        )

    def _norm(self, ops: Ops[T, Batch], hidden: T) -> T:
        """One mean square over all streams, as vLLM and SGLang take it. llama.cpp takes one for each."""
        return ops.rms_norm(hidden, self.hidden_norm, self.epsilon)

    def _join(self, ops: Ops[T, Batch], batch: Batch, normed: T) -> T:
        tokens = ops.rms_norm(ops.embed(self.embedding, batch), self.token_norm, self.epsilon)
        return ops.multiply_pairs(tokens, normed, self.projection)
