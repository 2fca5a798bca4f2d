"""The memory plan: what goes where, settled in integers before anything is loaded."""

from dataclasses import dataclass, replace
from typing import Any

from strata.config import Config
from strata.cpu.weights import decoded_bytes
from strata.cpu.workers import available_cores
from strata.errors import ConfigError
from strata.memory.workspace import (
    PAGE_TABLE_SHARE,
    beside_expert_cache,
    cpu_workspace,
    gpu_workspace,
    graph_bytes,
    helper_page_tables,
)
from strata.numerics import PAGE_TOKENS
from strata.ops import MIN_GRAPH_ROWS, Capacity, Inventory, Network
from strata.quant.tiles import tiled_bytes
from strata.sizes import format_size

GPU_ROWS, LEAST_GPU_ROWS, CPU_ROWS = 4096, 256, 512  # of a step, without --prefill
GPU_PROCESS_BYTES = 2 << 30  # the RAM that compiling and loading add to the process
PROMPT_CACHE_BYTES = 3 << 30  # the most, without --prompt-cache
_ENCODED_IMAGE_BYTES = 256 << 20  # the most: about thirty screenshots, for a model of width 2,560
_CHECKPOINT_TOKENS = 4096  # whose pages `--prompt-cache N` counts with each checkpoint
_KERNEL_BYTES = 224 << 20  # compiled kernels, and what the driver keeps for streams and launches
_BOUNCE_BYTES = 64 << 20
_GRAPH_ROWS = 2048, 1024, 512, 256, 128, 64  # graphs end at the first that fits. Beyond 2048, kernels outlast launches
_NO_LIMIT = 1 << 62


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """Sizes in bytes, in VRAM on a GPU and in RAM without one. The plan of several devices holds their sums."""

    on_gpu: bool
    max_context: int
    budget: int
    kv_cache: int  # the pool, and the state of all sequences
    workspace: int
    all_weights: int  # dense; `capacity.matrix_bytes` of them are kept
    all_experts: int  # `capacity.expert_bytes` of them are cached
    expert_count: int
    expert_slots: int = 0  # how many experts the cache holds while one request decodes
    pinned: int = 0  # RAM for the experts behind a GPU's cache. It is pinned as far as it can be
    on_file: int = 0  # experts that a GPU has to read from the model's file, for lack of RAM
    driver: int = 0  # VRAM that torch does not see
    reserve: int = 0  # free VRAM that is left to other programs. It is no part of `budget`
    inputs: int = 0  # of `workspace` on a GPU: a step's page tables and sampler inputs. RAM holds two more copies
    host_kv: int = 0  # pinned RAM for the pages that are not in `kv_cache`
    host_embedding: int = 0  # pinned RAM for the token embedding, which is then not in `all_weights`
    tables: int = 0  # RAM for n-gram tables
    encoder: int = 0  # RAM for the matrices of a GPU's vision encoder. It is pinned if the experts leave room
    state: int = 0  # of one sequence, beside its pages
    prompt_cache: int | None = None  # RAM for the prefix cache; None if it is off
    capacity: Capacity

    @property
    def total(self) -> int:
        return self.capacity.matrix_bytes + self.kv_cache + self.workspace + self.driver + self.capacity.expert_bytes

    @property
    def encoded_images(self) -> int:
        """The part of `prompt_cache` that keeps the encoder's rows of recent images."""
        if self.prompt_cache is None or not self.capacity.image_patches:
            return 0
        return min(max(self.prompt_cache - self.state, 0) // 8, _ENCODED_IMAGE_BYTES)

    @property
    def left_for_experts(self) -> int:
        """On a GPU, which must hold every dense weight."""
        return self.budget - self.driver - self.kv_cache - self.workspace - self.all_weights

    @property
    def crowds_out_experts(self) -> bool:
        """Whether a GPU's workspace takes more than it leaves to the experts, and keeps some of them out."""
        images = self.capacity.image_scratch_bytes  # the experts have that between images
        return self.on_gpu and self.left_for_experts + images < min(self.workspace - images, self.all_experts)

    def with_capacity(self, **changes: Any) -> "Plan":
        return replace(self, capacity=replace(self.capacity, **changes))


def make_plan(network: Network, config: Config, free_ram: int, free_vram: int | None, overhead: int = 0) -> Plan:
    """Plan for numpy, or for a GPU with `free_vram` bytes beside the `overhead` that the process already holds.

    Raises ConfigError if nothing fits.
    """
    plan = estimate(network, config, ram_budget(config, free_ram), free_vram, overhead)
    while not config.prefill and plan.capacity.step_rows > LEAST_GPU_ROWS and plan.crowds_out_experts:
        plan = _with_steps(plan, network, plan.capacity.step_rows // 2)
    if plan.encoder > (ram := ram_budget(config, free_ram, plan.inputs)):
        raise ConfigError(
            f"The vision encoder needs {format_size(plan.encoder)} of RAM, but the budget is {format_size(ram)}. "
            "Raise --ram, or run without images."
        )
    ram -= plan.encoder
    if plan.tables > ram:
        raise ConfigError(
            f"--ple-io ram needs {format_size(plan.tables)} of RAM for the n-gram table, but the budget is "
            f"{format_size(ram)}. Use --ple-io mmap, which leaves it on disk."
        )
    check_host_kv(config, plan.host_kv, ram - plan.tables, "--ram")
    check_host_kv(config, plan.host_kv, config.pin_bytes(), "--pin")
    plan = _with_weights(plan, config)
    if plan.on_gpu and plan.capacity.expert_bytes < plan.all_experts:
        plan = _with_host_experts(plan, network.inventory, config, ram - plan.tables - plan.host_kv)
        auto = config.expert_cache_bytes(0, 1) is None
        plan = replace(plan, capacity=beside_expert_cache(plan.capacity, lending=auto))
        if auto:
            plan = _with_host_embedding(plan, network.inventory, config, ram - plan.tables - plan.host_kv)
    elif plan.on_gpu:  # longer graphs take only what no expert needs
        candidates = (_with_steps(plan, network, plan.capacity.step_rows, rows) for rows in _GRAPH_ROWS)
        plan = next((longer for longer in candidates if longer.left_for_experts >= plan.all_experts), plan)
    if plan.on_gpu and (config.vram_bytes() is not None or plan.reserve):
        plan = plan.with_capacity(vram=plan.budget - plan.driver)
    plan = _with_prompt_cache(plan, network.inventory, config, ram)
    cached = min(plan.capacity.expert_bytes + plan.capacity.lent_bytes, plan.all_experts)
    return replace(plan, expert_slots=plan.expert_count * cached // max(plan.all_experts, 1))


def estimate(network: Network, config: Config, ram: int, free_vram: int | None, overhead: int) -> Plan:
    """The sizes of the parts, whether or not they fit. The weights get no memory yet."""
    inventory, on_gpu = network.inventory, free_vram is not None
    context = config.context(network.trained_context)
    capacity = _capacity(network, config, context, on_gpu=on_gpu)
    page, state = inventory.entry_bytes("page", capacity), inventory.entry_bytes("sequence", capacity)
    host_kv = capacity.host_pages * sum(layer.offloadable_bytes(capacity) for layer in inventory.attention)
    size = tiled_bytes if on_gpu else decoded_bytes
    dense = {*inventory.matrices, *inventory.tables} if on_gpu else inventory.matrices
    experts = sum(layer.count * size(layer.gate_up.parts + layer.down.parts) for layer in inventory.experts)
    tables = sum(ngrams.table.data.size for ngrams in inventory.ngrams if config.ple_io == "ram")
    plan = Plan(
        on_gpu=on_gpu,
        max_context=context,
        budget=ram - tables,
        kv_cache=capacity.pages * page - host_kv + capacity.sequences * state,
        host_kv=host_kv,
        state=state,
        workspace=0,
        all_weights=sum(size(matrix.parts) for matrix in dense),
        all_experts=experts,
        expert_count=sum(layer.count for layer in inventory.experts),
        tables=tables,
        capacity=capacity,
    )
    if free_vram is not None:
        reserve, cap = min((config.vram_reserve_mib or 0) << 20, free_vram), config.vram_bytes()
        budget = min(free_vram - reserve + overhead, _NO_LIMIT if cap is None else cap)
        matrices = network.encoder.inventory.matrices if network.encoder else []
        plan = replace(plan, encoder=sum(tiled_bytes(matrix.parts) for matrix in matrices))
        driver = overhead + _KERNEL_BYTES + (experts + host_kv + plan.encoder) // PAGE_TABLE_SHARE
        inputs = 4 * capacity.sequences * (capacity.span_words + capacity.sampler_words(network.head.outputs))
        plan = replace(plan, budget=budget, reserve=reserve, driver=driver, inputs=inputs)
    return _with_steps(plan, network, capacity.step_rows)


def ram_budget(config: Config, free_ram: int, inputs: int = 0) -> int:
    """`--ram`, or most of what is free once the host has its two copies of a GPU step's `inputs`."""
    ram = config.ram_bytes()
    return max(free_ram - 2 * inputs, 0) * 9 // 10 if ram is None else ram


def pool_flag(config: Config) -> str:
    """The flag that sets the size of the KV pool."""
    return "--kv-pool" if config.kv_pool else "--max-context"


def check_host_kv(config: Config, size: int, limit: int | None, flag: str) -> None:
    if limit is not None and size > limit:
        raise ConfigError(
            f"--kv-resident {config.kv_resident} puts {format_size(size)} of the KV cache in pinned RAM, but "
            f"{'the RAM budget' if flag == '--ram' else flag} leaves {format_size(limit)}. Raise --kv-resident or "
            f"{flag}, or lower {pool_flag(config)}."
        )


def asked_prompt_cache(config: Config, inventory: Inventory, capacity: Capacity, most: int = _NO_LIMIT) -> int | None:
    """The bytes that `--prompt-cache` asks for, or None for "auto". More than `most` is refused."""
    page, state = inventory.entry_bytes("page", capacity), inventory.entry_bytes("sequence", capacity)
    size = config.prompt_cache_bytes(state + page * _CHECKPOINT_TOKENS // PAGE_TOKENS)
    if size is not None and size > most:
        raise ConfigError(
            f"--prompt-cache {config.prompt_cache} needs {format_size(size)}, but only {format_size(most)} of RAM is "
            "left beside the model. Ask for less, or leave it out."
        )
    return size


def _capacity(network: Network, config: Config, context: int, *, on_gpu: bool) -> Capacity:
    """All that follows from the settings alone."""
    if context > network.trained_context:
        reach, remedy = "the model was trained for", "stretch the model's context with"
        if config.rope_scale:
            reach, remedy = f"--rope-scale {config.rope_scale:g} takes the model only to", "raise"
        raise ConfigError(
            f"--max-context is {context}, but {reach} {network.trained_context}. Choose that or less, or {remedy} "
            "--rope-scale."
        )
    if (pool := config.kv_pool or context) < context:
        raise ConfigError(
            f"--kv-pool is {pool} tokens, too few for one request with the whole context of {context}. Raise --kv-pool "
            "or lower --max-context."
        )
    resident = min(config.kv_resident, pool) if on_gpu and config.kv_resident else pool
    pages, resident_pages, context_pages = (-(-tokens // PAGE_TOKENS) for tokens in (pool, resident, context))
    rows = min(config.prefill or (GPU_ROWS if on_gpu else CPU_ROWS), pool)
    return Capacity(
        kv_bytes=1 if config.kv == "int8" else 2,
        pages=pages,
        context_pages=context_pages,
        host_pages=pages - resident_pages,
        pin_bytes=config.pin_bytes(),
        sequences=config.parallel,
        step_rows=rows,
        pcie_frac=config.pcie_frac,
        threads=config.threads or available_cores(),
        table_io=config.ple_io,
        image_patches=network.encoder.most_patches(config.image_max_tokens) if network.encoder else 0,
        drafts=max(min(config.spec, rows) - 1, 0) if network.drafter or config.suffix_draft else 0,
    )


def _with_steps(plan: Plan, network: Network, rows: int, graph_rows: int = MIN_GRAPH_ROWS) -> Plan:
    """The plan with a workspace for steps of so many rows."""
    capacity = replace(plan.capacity, step_rows=rows)
    if not plan.on_gpu:
        return replace(plan, capacity=capacity, workspace=cpu_workspace(network, capacity))
    capacity, workspace = gpu_workspace(network, replace(capacity, graph_rows=min(graph_rows, rows)), plan.max_context)
    driver = plan.driver - graph_bytes(network, plan.capacity) + graph_bytes(network, capacity)
    return replace(plan, capacity=capacity, driver=driver, workspace=workspace + plan.inputs)


def _with_weights(plan: Plan, config: Config) -> Plan:
    """Dense weights first, then experts. numpy decodes what it cannot keep; a GPU must keep every dense weight."""
    memory, remedy = ("free VRAM", "pass --device cpu") if plan.on_gpu else ("RAM", "raise --ram")
    if plan.on_gpu and plan.budget == config.vram_bytes():
        memory, remedy = "VRAM", "raise --vram"
    elif plan.reserve:
        remedy = f"lower --vram-reserve-mib, which keeps {format_size(plan.reserve)} more free for the desktop"
    if plan.capacity.image_patches:
        remedy = f"lower --image-max-tokens, or {remedy}"
    left = plan.budget - plan.driver - plan.kv_cache - plan.workspace
    if not plan.on_gpu and left > 0:  # the helpers get the experts only if all of them are kept
        everything = plan.all_weights + plan.all_experts
        mapping = helper_page_tables(plan.capacity, everything if everything <= left else min(plan.all_weights, left))
        plan, left = replace(plan, workspace=plan.workspace + mapping), left - mapping
    weights = plan.all_weights if plan.on_gpu else min(plan.all_weights, max(left, 0))
    if weights > left:
        dense = f"{format_size(weights)} of weights, {format_size(plan.driver)} for the driver, " if weights else ""
        raise ConfigError(
            f"{format_size(plan.budget)} of {memory} cannot hold {dense}"
            f"{format_size(plan.kv_cache)} of KV cache for {config.kv_pool or plan.max_context} tokens and "
            f"{format_size(plan.workspace)} of workspace. Lower {pool_flag(config)}, --prefill or --parallel, or "
            f"{remedy}."
        )
    left -= weights
    asked = config.expert_cache_bytes(plan.all_experts, plan.expert_count)
    experts = min(left if asked is None else asked, plan.all_experts)
    if experts > left:
        raise ConfigError(
            f"--expert-cache {config.expert_cache} needs {format_size(experts)}, but only {format_size(left)} of "
            f"{memory} is left beside the weights and the KV cache. Ask for less, or leave it out to use what is left."
        )
    return plan.with_capacity(matrix_bytes=weights, expert_bytes=experts)


def _with_host_experts(plan: Plan, inventory: Inventory, config: Config, ram: int) -> Plan:
    """Where the experts behind a GPU's cache lie. If `ram` cannot hold them, the prefix cache gets its share first."""
    sizes = {layer: tiled_bytes(layer.gate_up.parts + layer.down.parts) for layer in inventory.experts}
    pin = _NO_LIMIT if plan.capacity.pin_bytes is None else plan.capacity.pin_bytes - plan.host_kv
    bounce = min(_BOUNCE_BYTES, max(layer.count * size for layer, size in sizes.items()), pin // 4)
    plan = replace(plan.with_capacity(bounce_bytes=bounce), pinned=plan.all_experts)
    if plan.all_experts <= min(ram, pin):
        return plan

    shortage, remedy = f"--pin leaves them {format_size(pin)}", "--pin"
    if plan.all_experts > ram:
        shortage, remedy = f"the budget leaves them {format_size(ram)}", "--ram"
        if config.ram is None:
            ram = max(ram - GPU_PROCESS_BYTES, 0)
        asked = asked_prompt_cache(config, inventory, plan.capacity)
        ram -= min(ram // 4, PROMPT_CACHE_BYTES) if asked is None else min(asked, ram)
        repacking = 2 * max(bounce, *sizes.values())  # experts from the file are rewritten as tiles in VRAM
        plan = replace(plan, pinned=ram, on_file=plan.all_experts - ram, workspace=plan.workspace + repacking)
        plan = _with_weights(plan.with_capacity(ram_bytes=ram), config)
    needed = max(min(layer.count, plan.capacity.step_rows * layer.top_k) * size for layer, size in sizes.items())
    if plan.capacity.expert_bytes < needed:
        raise ConfigError(
            f"The experts need {format_size(plan.all_experts)} of RAM that can be pinned, but {shortage}. With less, "
            f"the expert cache must hold one layer's {format_size(needed)}, and it has "
            f"{format_size(plan.capacity.expert_bytes)}. Raise --expert-cache, --vram or {remedy}, or lower "
            f"{pool_flag(config)} or --prefill."
        )
    return plan


def _with_host_embedding(plan: Plan, inventory: Inventory, config: Config, ram: int) -> Plan:
    """A step reads one row of the embedding for each token, so experts make better use of its VRAM."""
    size, capacity = sum(tiled_bytes(table.parts) for table in inventory.lookup_tables), plan.capacity
    spare_ram = ram - plan.all_experts - (asked_prompt_cache(config, inventory, capacity) or 0)
    pin = _NO_LIMIT if capacity.pin_bytes is None else capacity.pin_bytes - plan.host_kv
    if size > min(spare_ram, pin // 2) or capacity.expert_bytes + size >= plan.all_experts:
        return plan
    weights, experts = plan.all_weights - size, capacity.expert_bytes + size
    plan = plan.with_capacity(host_embedding=True, matrix_bytes=weights, expert_bytes=experts)
    return replace(plan, all_weights=weights, host_embedding=size)


def _with_prompt_cache(plan: Plan, inventory: Inventory, config: Config, ram: int) -> Plan:
    """It gets the RAM that is left. numpy's expert cache, if "auto", shrinks to leave it a quarter or what is asked."""
    left = max(ram - plan.tables - (plan.pinned + plan.host_kv + plan.host_embedding if plan.on_gpu else plan.total), 0)
    most = left
    if not plan.on_gpu and config.expert_cache_bytes(0, 1) is None:
        most += plan.capacity.expert_bytes
    size = asked_prompt_cache(config, inventory, plan.capacity, most)
    if size == 0:
        return plan
    if size is None:
        size = min(max(left, most // 4), PROMPT_CACHE_BYTES)
    return replace(plan.with_capacity(expert_bytes=plan.capacity.expert_bytes - max(size - left, 0)), prompt_cache=size)
