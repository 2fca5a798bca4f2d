"""What the multi-token prediction (MTP) heads of all families share."""

from collections.abc import Callable
from typing import Any

from strata.layers.attention import SelfAttention
from strata.layers.norms import RMSNorm
from strata.layers.reader import Reader
from strata.ops import Batch, Delay, Ops, T


class MtpHead:
    """One more block, whose input is each token's embedding joined with the hidden row of the position before it.

    So the head's KV cache at position p depends only on the tokens up to p, and the prefix cache can share its pages.
    """

    def __init__(self, reader: Reader, read_block: Callable[[Reader], Any], streams: int = 1) -> None:
        self.embedding = reader.root.embedding
        self.token_norm = RMSNorm(reader, "nextn.enorm")
        # One mean square over all streams, as vLLM and SGLang take it. llama.cpp takes one for each.
        self.hidden_norm = RMSNorm(reader, "nextn.hnorm", streams * reader.width)
        self.projection = reader.matrix(2 * reader.width, {"nextn.eh_proj": reader.width})
        self.delay = Delay(streams * reader.width)
        reader.inventory.stateful.append(self.delay)
        self.block = read_block(reader)
        if not isinstance(self.block.attention, SelfAttention):  # a recurrent state could not forget rejected drafts
            reader.refuse("has a draft head whose layer does not attend")

    def model_input(self, ops: Ops[T, Batch], batch: Batch, hidden: T) -> T:
        """For a step of the model, given its hidden rows."""
        return self._project(ops, batch, self.hidden_norm(ops, ops.previous(hidden, self.delay, batch)))

    def draft_input(self, ops: Ops[T, Batch], batch: Batch, hidden: T | None) -> T:
        """For a draft, given the hidden rows of the draft before it. The first takes those that the model left."""
        normed = self.hidden_norm(ops, ops.previous(None, self.delay, batch) if hidden is None else hidden)
        return self._project(ops, batch, normed)

    def _project(self, ops: Ops[T, Batch], batch: Batch, normed: T) -> T:
        return ops.multiply_pairs(self.token_norm(ops, ops.embed(self.embedding, batch)), normed, self.projection)
