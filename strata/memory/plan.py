"""The memory plan: what goes where, settled in integers before anything is loaded."""

from dataclasses import dataclass, replace

from strata import numerics
from strata.config import Config
from strata.cpu.weights import decoded_bytes
from strata.cpu.workers import available_cores
from strata.errors import ConfigError
from strata.ops import (
    DRAFTED_EDITS,
    LOGIT_ROWS,
    MIN_GRAPH_ROWS,
    PACKED_ROWS,
    PAIRED_ROWS,
    SCORED_ROWS,
    SPLIT_ROWS,
    Capacity,
    Inventory,
    Matrix,
    Network,
)
from strata.quant.tiles import tiled_bytes
from strata.sizes import format_size

_MIB = 1 << 20
_PROCESS_BYTES = 256 * _MIB  # the interpreter, its libraries and the tokenizer
_THREAD_BYTES = 32 * _MIB  # one task's temporaries
_KERNEL_BYTES = 224 * _MIB  # compiled kernels, and what the driver keeps for streams and launches
_GRAPH_BYTES = 24 << 10  # in one graph, for each matrix and the small kernels around it
_MAPPING_SHARE = 512  # pinned memory takes this fraction of its size in the GPU's page tables
_SLACK_BYTES = 112 * _MIB  # the allocator's rounding, small weights and a step's tokens
GPU_PROCESS_BYTES = 2048 * _MIB  # the RAM that compiling and loading add to the process
_BOUNCE_BYTES = 64 * _MIB
_DECODED_BYTES = 64 * _MIB  # a larger matrix is decoded in pieces
_RECORD_WORDS = 32  # at least what the GPU's sampler takes for one row's settings
PROMPT_CACHE_BYTES, _CHECKPOINT_TOKENS = 3 << 30, 4096
GPU_ROWS, LEAST_GPU_ROWS, CPU_ROWS = 4096, 256, 512
# The most rows of a graph are the first of these that fit. Beyond, launches are quicker than the kernels.
_GRAPH_ROWS = 1024, 512, 256, 128, 64
_HEAD_MATRICES = 16  # at least what one draft of a head multiplies by


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """Sizes in bytes, in VRAM on a GPU and in RAM without one."""

    on_gpu: bool
    max_context: int
    budget: int
    kv_cache: int  # with the recurrent state
    workspace: int
    all_weights: int  # dense; `capacity.matrix_bytes` of them are kept
    all_experts: int  # `capacity.expert_bytes` of them are cached
    expert_count: int
    driver: int = 0  # VRAM that torch does not see
    reserve: int = 0  # free VRAM that is left to other programs. It is no part of `budget`
    inputs: int = 0  # of `workspace` on a GPU: a step's page tables and sampler inputs. RAM holds two more copies
    host_kv: int = 0  # pinned RAM for the pages that are not in `kv_cache`
    tables: int = 0  # RAM for n-gram tables
    state: int = 0  # of one sequence, beside its pages
    prompt_cache: int | None = None  # RAM for the prefix cache; None if it is off
    capacity: Capacity

    @property
    def expert_slots(self) -> int:
        return self.expert_count * self.capacity.expert_bytes // max(self.all_experts, 1)

    @property
    def pinned(self) -> int:
        """Host memory for experts, which a GPU needs unless it holds them all. It is pinned as far as it can be."""
        cached = self.on_gpu and self.capacity.expert_bytes < self.all_experts
        return self.all_experts - self.on_file if cached else 0

    @property
    def on_file(self) -> int:
        """Experts that a GPU has to read from the model's file, for lack of RAM."""
        return 0 if self.capacity.ram_bytes is None else self.all_experts - self.capacity.ram_bytes

    @property
    def total(self) -> int:
        return self.capacity.matrix_bytes + self.kv_cache + self.workspace + self.driver + self.capacity.expert_bytes

    @property
    def room(self) -> int:
        """What a GPU has left for experts."""
        return self.budget - self.driver - self.kv_cache - self.workspace - self.all_weights

    @property
    def cramped(self) -> bool:
        """Whether the workspace would take more than it leaves to the experts, and keep some of them out."""
        return self.room < min(self.workspace, self.all_experts)


def make_plan(network: Network, config: Config, free_ram: int, free_vram: int | None, overhead: int = 0) -> Plan:
    """Plan for numpy, or for a GPU with `free_vram` bytes beside the `overhead` that the process already holds.

    Raises ConfigError if nothing fits.
    """
    inventory, cap = network.inventory, config.vram_bytes()
    plan = sketch_plan(network, config, ram_budget(config, free_ram), free_vram, overhead)
    tables, host_kv = plan.tables, plan.host_kv
    ram = ram_budget(config, free_ram, plan.inputs)
    while plan.on_gpu and not config.prefill and plan.capacity.step_rows > LEAST_GPU_ROWS and plan.cramped:
        plan = _with_steps(plan, network, plan.capacity.step_rows // 2)
    if tables > ram:
        raise ConfigError(
            f"--ple-io ram needs {format_size(tables)} of RAM for the n-gram table, but the budget is "
            f"{format_size(ram)}. Use --ple-io mmap, which leaves it on disk."
        )
    for limit, name, flag in ((ram - tables, "the RAM budget", "--ram"), (config.pin_bytes(), "--pin", "--pin")):
        if limit is not None and host_kv > limit:
            raise ConfigError(
                f"--kv-resident {config.kv_resident} puts {format_size(host_kv)} of the KV cache in pinned RAM, but "
                f"{name} leaves {format_size(limit)}. Raise --kv-resident or {flag}, or lower --max-context."
            )
    capped = plan.on_gpu and plan.budget == cap
    plan = _share_out(plan, config, capped=capped)
    if plan.on_gpu and plan.capacity.expert_bytes == plan.all_experts:  # long graphs only take what no expert needs
        longer = (_with_steps(plan, network, plan.capacity.step_rows, rows) for rows in _GRAPH_ROWS)
        plan = next((own for own in longer if own.room >= plan.all_experts), plan)
    if plan.pinned:
        plan = _with_homes(plan, inventory, config, ram - tables - host_kv, capped=capped)
    if plan.on_gpu and (cap is not None or plan.reserve):
        plan = replace(plan, capacity=replace(plan.capacity, vram=plan.budget - plan.driver))
    return _with_prompt_cache(plan, inventory, config, ram)


def ram_budget(config: Config, free_ram: int, inputs: int = 0) -> int:
    """`--ram`, or most of what is free once the host has its two copies of a GPU step's `inputs`."""
    ram = config.ram_bytes()
    return max(free_ram - 2 * inputs, 0) * 9 // 10 if ram is None else ram


def sketch_plan(network: Network, config: Config, ram: int, free_vram: int | None, overhead: int) -> Plan:
    """The sizes of the parts, whether or not they fit. Nothing is granted to the weights yet."""
    inventory, on_gpu = network.inventory, free_vram is not None
    context = config.context(network.trained_context)
    if context > network.trained_context:
        raise ConfigError(
            f"--max-context is {context}, but the model was trained for {network.trained_context}. Choose that or less."
        )
    rows = min(config.prefill or (GPU_ROWS if on_gpu else CPU_ROWS), context)
    pages = -(-context // numerics.SEGMENT)
    resident = min(-(-config.kv_resident // numerics.SEGMENT), pages) if on_gpu and config.kv_resident else pages
    capacity = Capacity(
        kv_bytes=1 if config.kv == "int8" else 2,
        pages=pages,
        context_pages=pages,
        host_pages=pages - resident,
        pin_bytes=config.pin_bytes(),
        sequences=config.parallel,
        step_rows=rows,
        matrix_bytes=0,
        expert_bytes=0,
        pcie_frac=config.pcie_frac,
        threads=config.threads or available_cores(),
        table_io=config.ple_io,
        drafts=max(min(config.spec, rows) - 1, 0) if network.drafter or config.suffix_draft else 0,
    )
    page, state = inventory.entry_bytes("page", capacity), inventory.entry_bytes("sequence", capacity)
    host_kv = capacity.host_pages * sum(layer.offloadable_bytes(capacity) for layer in inventory.attention)
    cap, size = config.vram_bytes(), tiled_bytes if on_gpu else decoded_bytes
    dense = {*inventory.matrices, *inventory.tables} if on_gpu else inventory.matrices
    experts = sum(layer.count * size(layer.gate_up.parts + layer.down.parts) for layer in inventory.experts)
    tables = sum(own.table.data.size for own in inventory.ngrams if config.ple_io == "ram")
    budget, reserve = ram - tables, 0
    if free_vram is not None:
        reserve = min((config.vram_reserve_mib or 0) * _MIB, free_vram)
        budget = min(free_vram - reserve + overhead, 1 << 62 if cap is None else cap)
    plan = Plan(
        on_gpu=on_gpu,
        max_context=context,
        budget=budget,
        reserve=reserve,
        inputs=input_bytes(capacity, network.head.outputs) if on_gpu else 0,
        kv_cache=capacity.pages * page - host_kv + capacity.sequences * state,
        host_kv=host_kv,
        state=state,
        workspace=0,
        all_weights=sum(size(matrix.parts) for matrix in dense),
        all_experts=experts,
        expert_count=sum(layer.count for layer in inventory.experts),
        driver=overhead + _KERNEL_BYTES + (experts + host_kv) // _MAPPING_SHARE if on_gpu else 0,
        tables=tables,
        capacity=capacity,
    )
    return _with_steps(plan, network, capacity.step_rows)


def input_bytes(capacity: Capacity, vocabulary: int) -> int:
    """A bound on a GPU's buffers for each sequence's page table and sampler inputs (see gpu/batch.py).

    A sequence has a token mask and up to one edit (id, bias and count) for every token of the vocabulary. With drafts
    it has fewer edits, but a list of them, a mask and the draft's distribution for each row of its window.
    """
    window, mask = 1 + capacity.drafts, -(-vocabulary // 32)
    drafted = window * (3 * min(DRAFTED_EDITS + window, vocabulary) + 2 * numerics.MAX_DRAFT_TOP_K + mask)
    words = capacity.pages + window * _RECORD_WORDS + max(drafted, 3 * vocabulary + mask)
    return 4 * capacity.sequences * words


def _share_out(plan: Plan, config: Config, *, capped: bool) -> Plan:
    """Dense weights first, then experts. numpy decodes what it cannot keep; a GPU must keep every dense weight."""
    memory, remedy = ("free VRAM", "pass --device cpu") if plan.on_gpu else ("RAM", "raise --ram")
    if capped:
        memory, remedy = "VRAM", "raise --vram"
    elif plan.reserve:
        remedy = f"lower --vram-reserve-mib, which keeps {format_size(plan.reserve)} more free for the desktop"
    left = plan.budget - plan.driver - plan.kv_cache - plan.workspace
    weights = plan.all_weights if plan.on_gpu else min(plan.all_weights, max(left, 0))
    if weights > left:
        dense = f"{format_size(weights)} of weights, {format_size(plan.driver)} for the driver, " if weights else ""
        raise ConfigError(
            f"{format_size(plan.budget)} of {memory} cannot hold {dense}"
            f"{format_size(plan.kv_cache)} of KV cache for {plan.max_context} tokens and "
            f"{format_size(plan.workspace)} of workspace. Lower --max-context, --prefill or --parallel, or {remedy}."
        )
    left -= weights
    asked = config.expert_cache_bytes(plan.all_experts, plan.expert_count)
    experts = min(left if asked is None else asked, plan.all_experts)
    if experts > left:
        raise ConfigError(
            f"--expert-cache {config.expert_cache} needs {format_size(experts)}, but only {format_size(left)} of "
            f"{memory} is left beside the weights and the KV cache. Ask for less, or leave it out to use what is left."
        )
    return replace(plan, capacity=replace(plan.capacity, matrix_bytes=weights, expert_bytes=experts))


def _with_homes(plan: Plan, inventory: Inventory, config: Config, ram: int, *, capped: bool) -> Plan:
    """Where the experts behind a GPU's cache lie. If `ram` cannot hold them, the prefix cache gets its share first."""
    sizes = [(layer, tiled_bytes(layer.gate_up.parts + layer.down.parts)) for layer in inventory.experts]
    pin = 1 << 62 if plan.capacity.pin_bytes is None else plan.capacity.pin_bytes - plan.host_kv
    bounce = min(_BOUNCE_BYTES, max(layer.count * size for layer, size in sizes), pin // 4)
    plan = replace(plan, capacity=replace(plan.capacity, bounce_bytes=bounce))
    if plan.all_experts <= min(ram, pin):
        return plan

    shortage, remedy = f"--pin leaves them {format_size(pin)}", "--pin"
    if plan.all_experts > ram:
        shortage, remedy = f"the budget leaves them {format_size(ram)}", "--ram"
        ram = max(ram - GPU_PROCESS_BYTES * (config.ram is None), 0)
        prefixes = asked_prompt_cache(config, inventory, plan.capacity)
        ram -= min(ram // 4, PROMPT_CACHE_BYTES) if prefixes is None else min(prefixes, ram)
        repacking = 2 * max(bounce, *(size for _, size in sizes))
        plan = replace(plan, capacity=replace(plan.capacity, ram_bytes=ram), workspace=plan.workspace + repacking)
        plan = _share_out(plan, config, capped=capped)
    needed = max(min(layer.count, plan.capacity.step_rows * layer.top_k) * size for layer, size in sizes)
    if plan.capacity.expert_bytes < needed:
        raise ConfigError(
            f"The experts need {format_size(plan.all_experts)} of RAM that can be pinned, but {shortage}. With less, "
            f"the expert cache must hold one layer's {format_size(needed)}, and it has "
            f"{format_size(plan.capacity.expert_bytes)}. Raise --expert-cache, --vram or {remedy}, or lower "
            "--max-context or --prefill."
        )
    return plan


def _with_steps(plan: Plan, network: Network, rows: int, graph_rows: int = MIN_GRAPH_ROWS) -> Plan:
    """Bound the temporaries of a step of so many rows: the widest block's activations, logits and sampling."""
    inventory, capacity = network.inventory, replace(plan.capacity, step_rows=rows)
    vocabulary = network.head.outputs if network.closes else 0
    received = 0 if network.opens else 4 * rows * network.residual_width
    dense = [matrix for matrix in inventory.matrices if matrix is not network.head]
    widest = max(
        [2 * (matrix.inputs + matrix.outputs) for matrix in dense]
        + [own.top_k * (own.gate_up.outputs + own.down.inputs + own.down.outputs) for own in inventory.experts]
    )
    row = 4 * widest + 10 * max(matrix.inputs for matrix in dense)  # the residual streams, and gaps between blocks
    draws = min(capacity.sequences * (1 + capacity.drafts), rows)
    sampler = 32 * draws * vocabulary

    def logits(count: int) -> int:
        return 4 * min(LOGIT_ROWS, count) * vocabulary

    if not plan.on_gpu:
        fixed = _PROCESS_BYTES + capacity.threads * _THREAD_BYTES
        return replace(plan, capacity=capacity, workspace=2 * (rows * row + sampler) + logits(rows) + received + fixed)

    scores = partials = host_kv = 0
    for layer in inventory.attention:
        spans = layer.partitions(plan.max_context)
        partials = max(partials, 4 * spans * layer.heads * (layer.padded_width + 2))
        host_kv = max(host_kv, capacity.host_pages * layer.offloadable_bytes(capacity))
        scores = max(scores, 8 * plan.max_context // layer.indexer.ratio if layer.indexer else 0)
    decoded = max(_decoded_bytes(matrix, rows) for matrix in [*dense, network.head]) if rows > PACKED_ROWS else 0
    capacity = replace(capacity, graph_rows=min(graph_rows, rows), decoded_bytes=decoded)
    driver = plan.driver - _graph_bytes(network, plan.capacity) + _graph_bytes(network, capacity)

    def layers(count: int) -> int:
        """The most that a step of up to so many rows holds while its layers run."""
        short = min(count, SPLIT_ROWS) * (row + partials + scores)
        # torch cuts temporaries from one block, in which a sixteenth more keeps a hole for the largest of them.
        long = count * row * 17 // 16 + SCORED_ROWS * scores + host_kv
        return short if count <= SPLIT_ROWS else max(short, long)

    def scratch(count: int) -> int:
        drawing = logits(count) + sampler + count * row // 8
        return max(layers(count), drawing, plan.state)

    # Graphs have a pool of their own, in which each also keeps its result.
    chained = capacity.chain_buckets[-1] if network.drafter else 0
    pool = layers(capacity.graph_rows) + 32 * chained * vocabulary + 4 * sum(capacity.buckets) * network.residual_width
    long = scratch(rows)
    idle = tuple(long - scratch(1 << power) for power in range(rows.bit_length()))
    capacity = replace(capacity, scratch_bytes=long, idle_scratch=idle)
    workspace = long + pool + decoded + received + plan.inputs + _SLACK_BYTES
    return replace(plan, capacity=capacity, driver=driver, workspace=workspace)


def _decoded_bytes(matrix: Matrix, rows: int) -> int:
    """A long product's buffer: up to 80 bytes for a group of weights, in blocks of 128 rows, and 8 for one of inputs.

    A draft head multiplies a row for each of a token's streams, of which there are at most 16.
    """
    groups = numerics.whole_groups(matrix.inputs)
    inputs = 8 * groups * max(rows, 16 * min(rows, PAIRED_ROWS)) + 256
    whole, least = (inputs + 80 * groups * outputs for outputs in (matrix.outputs + 128, 128))
    return max(min(whole, _DECODED_BYTES), least)


def _graph_bytes(network: Network, capacity: Capacity) -> int:
    """What the driver holds for a graph of each bucket of steps, and one of each bucket and length of chains."""
    drafts = capacity.drafts * (capacity.drafts + 1) // 2 if network.drafter else 0
    matrices = len(capacity.buckets) * len(network.inventory.matrices)
    return (matrices + len(capacity.chain_buckets) * drafts * _HEAD_MATRICES) * _GRAPH_BYTES


def asked_prompt_cache(config: Config, inventory: Inventory, capacity: Capacity) -> int | None:
    """A number of checkpoints means as many states, each with the pages of _CHECKPOINT_TOKENS."""
    page, state = inventory.entry_bytes("page", capacity), inventory.entry_bytes("sequence", capacity)
    return config.prompt_cache_bytes(state + page * _CHECKPOINT_TOKENS // numerics.SEGMENT)


def _with_prompt_cache(plan: Plan, inventory: Inventory, config: Config, ram: int) -> Plan:
    """It gets the RAM that is left. Where numpy's expert cache would take it all, that gives a quarter, or as asked."""
    left = max(ram - plan.tables - (plan.pinned + plan.host_kv if plan.on_gpu else plan.total), 0)
    yielding = 0 if plan.on_gpu or config.expert_cache_bytes(0, 1) is not None else plan.capacity.expert_bytes
    size = asked_prompt_cache(config, inventory, plan.capacity)
    if size == 0:
        return plan
    if size is None:
        size = min(max(left, (left + yielding) // 4), PROMPT_CACHE_BYTES)
    if size > left + yielding:
        raise ConfigError(
            f"--prompt-cache {config.prompt_cache} needs {format_size(size)}, but only "
            f"{format_size(left + yielding)} of RAM is left beside the model. Ask for less, or leave it out."
        )
    capacity = replace(plan.capacity, expert_bytes=plan.capacity.expert_bytes - max(size - left, 0))
    return replace(plan, prompt_cache=size, capacity=capacity)
