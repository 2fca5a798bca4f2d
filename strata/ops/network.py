"""A model as a back end sees it."""

from typing import Protocol

from strata.ops.fused import Ops
from strata.ops.parts import Inventory, Matrix
from strata.ops.primitives import Batch, Quantized, T
from strata.ops.vision import Encoder


class DraftHead(Protocol):
    """A multi-token prediction head. Its row at position p takes the token at p, and a hidden row from p - 1."""

    def draft(self, ops: Ops[T, Batch], batch: Batch, hidden: T | None) -> tuple[Quantized[T], T]:
        """The rows that the model's `head` turns into logits, and the hidden rows for the next position.

        Without `hidden`, it takes those that the model's last step left.
        """


class Network(Protocol):
    """A model, or a stage of one, as a back end drives it.

    Every stage but the first starts from `residual`, the result of the stage before it. Only the last stage holds the
    weights of `head`, which turns rows into logits, and of `drafter`.
    """

    head: Matrix
    classifier: Matrix | None  # a reranker's. The host applies it, so it is in no inventory
    trained_context: int  # as stretched by YaRN
    yarn_suffix: str  # what YaRN adds to the fingerprint, if it is on
    layers: range
    residual_width: int
    draft_inventory: Inventory  # the draft head's own parts, which come last in `inventory`

    @property
    def inventory(self) -> Inventory: ...

    @property
    def drafter(self) -> DraftHead | None: ...

    @property
    def encoder(self) -> Encoder | None:
        """Of a model that takes images. Only its first stage has it."""

    @property
    def opens(self) -> bool:
        """Whether this is the first stage."""

    @property
    def closes(self) -> bool:
        """Whether this is the last stage."""

    def stage(self, layers: range) -> "Network":
        """Some consecutive layers of the model, with an inventory of their own."""

    def forward(self, ops: Ops[T, Batch], batch: Batch, residual: T | None = None) -> Quantized[T]:
        """For each token of the batch, the row that `head` turns into logits. It also fills the drafter's KV cache."""

    def hidden_rows(self, ops: Ops[T, Batch], batch: Batch, residual: T | None = None) -> T:
        """In place of `forward`: the same rows, after the final norm, before they are quantized."""

    def carry(self, ops: Ops[T, Batch], batch: Batch, residual: T | None) -> T:
        """In place of `forward`, for every stage but the last: the residual rows after its layers."""
