"""What the memory plan grants a back end."""

from dataclasses import dataclass

from strata.formats.rows import TableIo
from strata.numerics import MAX_DRAFT_TOP_K
from strata.ops.steps import CHAIN_ROWS, DRAFTED_EDITS, ROPE_REACH

_ROW_WORDS = 32  # a bound on a sampled row's number and record of parameters


@dataclass(frozen=True, slots=True, kw_only=True)
class Capacity:
    """What a back end may hold and use. Only `kv_bytes` reaches the logits."""

    kv_bytes: int  # of one cached value: 1 or 2
    pages: int  # of the KV pool, which all sequences share
    context_pages: int  # the most that one sequence holds
    sequences: int
    step_rows: int
    pcie_frac: float
    threads: int
    matrix_bytes: int = 0  # for dense weights, in the back end's own form
    expert_bytes: int = 0  # for the expert cache
    table_io: TableIo = "mmap"
    drafts: int = 0  # the most in one span
    draft_ranges: tuple[range, ...] = ()  # the ids that a draft head scores, in whole tiles; by default all
    scratch_bytes: int = 0  # for a long step's temporaries
    idle_scratch: tuple[int, ...] = ()  # the bytes of it that a step of up to 1, 2, 4, ... rows leaves alone
    lent_bytes: int = 0  # the most of that which the expert cache adds to `expert_bytes`, until a step needs it
    vram: int | None = None  # a cap on all that torch takes
    ram_bytes: int | None = None  # for the experts behind a GPU's cache, if not for all. The rest stay in the file
    pin_bytes: int | None = None  # a cap on pinned memory
    bounce_bytes: int = 0  # of each of the two buffers for experts that are not pinned; they hold one at least
    host_pages: int = 0  # how many of the pool's pages, the last, a GPU keeps in pinned memory
    host_embedding: bool = False  # whether kernels read the `lookup_tables` from pinned RAM
    decoded_bytes: int = 0  # for the dense weights that a long product decodes first; with 0, none does
    image_patches: int = 0  # the most that a vision encoder gets at once
    image_scratch_bytes: int = 0  # of `scratch_bytes`: what only its largest images need
    graph_rows: int = 0  # up to here a GPU pads a step to one of its `buckets`, and replays a CUDA graph

    @property
    def buckets(self) -> list[int]:
        """The rows that steps are padded to, rising: 1, 2, 4, 8, 12, 16, 24, 32, 48, ..., `graph_rows`."""
        powers = [1 << power for power in range(self.graph_rows.bit_length() + 1)]
        ladder = powers + [power * 3 // 2 for power in powers if power >= 8]
        ladder += [power * 5 // 4 for power in powers if power >= 64]  # padding by half would cost a quarter more time
        return sorted({min(rows, self.graph_rows) for rows in ladder} - {0})

    @property
    def chain_buckets(self) -> list[int]:
        """The same for a draft head's chains, which have one row for each sequence."""
        return sorted({min(rows, self.sequences, CHAIN_ROWS) for rows in self.buckets})

    def rows_with_scratch(self, size: int) -> int:
        """The rows of the shortest step that is granted `size` bytes of the scratch memory."""
        powers = [power for power, idle in enumerate(self.idle_scratch) if self.scratch_bytes - idle >= size]
        return 1 << powers[0] if powers else self.step_rows

    @property
    def span_words(self) -> int:
        """The int32 words that a GPU sets aside for one sequence's page table, and its earlier tokens' RoPE deltas."""
        return self.context_pages + 3 * ROPE_REACH

    def sampler_words(self, vocabulary: int) -> int:
        """The int32 words that a GPU sets aside for one sequence's inputs to the sampler.

        They are a token mask, and up to one edit (id, bias and count) for each token of the vocabulary. A sequence with
        drafts has fewer edits, but has them, a mask and a draft distribution for each of its rows.
        """
        rows, mask = 1 + self.drafts, -(-vocabulary // 32)
        drafted = rows * (3 * min(DRAFTED_EDITS + rows, vocabulary) + 2 * MAX_DRAFT_TOP_K + mask)
        return rows * _ROW_WORDS + max(drafted, 3 * vocabulary + mask)
