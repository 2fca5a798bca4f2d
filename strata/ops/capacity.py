"""What the memory plan grants a back end."""

from dataclasses import dataclass

from strata.formats.rows import TableIo


@dataclass(frozen=True, slots=True, kw_only=True)
class Capacity:
    """What a back end may hold and use. Only `kv_bytes` reaches the logits."""

    kv_bytes: int  # of one cached value: 1 or 2
    pages: int
    sequences: int
    step_rows: int
    matrix_bytes: int  # for dense weights, in the back end's own form
    expert_bytes: int  # for the expert cache
    pcie_frac: float
    threads: int
    table_io: TableIo = "mmap"
    drafts: int = 0  # the most in one span
    draft_ranges: tuple[range, ...] = ()  # the ids that a draft head scores, in whole tiles; by default all
    scratch_bytes: int = 0  # for a long step's temporaries
    vram: int | None = None  # a cap on all that torch takes

    @property
    def graphs(self) -> int:
        """How many shapes of step a GPU keeps as graphs: those of answers with their drafts, and a few more."""
        return min(3 + sum(1 + count * self.drafts for count in range(1, self.sequences + 1)), 28)
