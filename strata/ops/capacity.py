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
    idle_scratch: tuple[int, ...] = ()  # the bytes of it that a step of up to 1, 2, 4, ... rows leaves alone
    vram: int | None = None  # a cap on all that torch takes
    ram_bytes: int | None = None  # for the experts behind a GPU's cache, if not for all. The rest stay in the file
    pin_bytes: int | None = None  # a cap on pinned memory
    relay_bytes: int = 0  # of each of the two buffers for experts that are not pinned; they hold one at least
    host_pages: int = 0  # how many of the KV cache's pages, the last, a GPU keeps in pinned memory

    @property
    def graphs(self) -> int:
        """How many shapes of step a GPU keeps as graphs: those of answers with their drafts, and a few more."""
        return min(3 + sum(1 + count * self.drafts for count in range(1, self.sequences + 1)), 28)
