"""The memory plan: what goes where, settled in integers before anything is loaded."""

from dataclasses import dataclass, replace

from strata import numerics
from strata.cpu.weights import decoded_bytes
from strata.cpu.workers import available_cores
from strata.engine.config import DEFAULT_CONTEXT, Config
from strata.engine.scheduler import LOGIT_ROWS
from strata.engine.sizes import format_size
from strata.errors import ConfigError
from strata.formats.tiles import tiled_bytes
from strata.ops import FEW_ROWS, SCORED_ROWS, Capacity, Inventory, Network

_MIB = 1 << 20
_PROCESS_BYTES = 256 * _MIB  # the interpreter, its libraries and the tokenizer
_THREAD_BYTES = 32 * _MIB  # one task's temporaries
_DRIVER_BYTES = 384 * _MIB  # compiled kernels, graphs and the allocator's slack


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
    capacity: Capacity

    @property
    def expert_slots(self) -> int:
        return self.expert_count * self.capacity.expert_bytes // max(self.all_experts, 1)

    @property
    def pinned(self) -> int:
        """Host memory for experts, which a GPU needs unless it holds them all."""
        return self.all_experts if self.on_gpu and self.capacity.expert_bytes < self.all_experts else 0

    @property
    def total(self) -> int:
        return self.capacity.matrix_bytes + self.kv_cache + self.workspace + self.capacity.expert_bytes


def make_plan(network: Network, config: Config, free_ram: int, free_vram: int | None) -> Plan:
    """Plan for a GPU with `free_vram` bytes, or for numpy if that is None. Raises ConfigError if nothing fits."""
    inventory, on_gpu = network.inventory, free_vram is not None
    context = config.max_context or min(network.trained_context, DEFAULT_CONTEXT)
    if context > network.trained_context:
        raise ConfigError(
            f"--max-context is {context}, but the model was trained for {network.trained_context}. Choose that or less."
        )
    capacity = Capacity(
        kv_bytes=1 if config.kv == "int8" else 2,
        pages=-(-context // numerics.SEGMENT),
        sequences=config.parallel,
        step_rows=min(config.prefill or (2048 if on_gpu else 512), context),
        matrix_bytes=0,
        expert_bytes=0,
        pcie_frac=config.pcie_frac,
        threads=config.threads or available_cores(),
    )
    ram = config.ram_bytes()
    ram = free_ram * 9 // 10 if ram is None else ram
    size = tiled_bytes if on_gpu else decoded_bytes
    dense = {*inventory.matrices, *inventory.tables} if on_gpu else inventory.matrices
    plan = Plan(
        on_gpu=on_gpu,
        max_context=context,
        budget=ram if free_vram is None else free_vram,
        kv_cache=_state(inventory, capacity),
        workspace=_workspace(network, capacity, on_gpu),
        all_weights=sum(size(matrix.parts) for matrix in dense),
        all_experts=sum(layer.count * size(layer.gate_up.parts + layer.down.parts) for layer in inventory.experts),
        expert_count=sum(layer.count for layer in inventory.experts),
        capacity=capacity,
    )
    plan = _share_out(plan, config)
    if plan.pinned > ram:
        raise ConfigError(
            f"The experts need {format_size(plan.pinned)} of RAM, but the budget is {format_size(ram)}. "
            "Free some memory, raise --ram, or choose a smaller quantization."
        )
    return plan


def _share_out(plan: Plan, config: Config) -> Plan:
    """Dense weights first, then experts. numpy decodes what it cannot keep; a GPU must keep every dense weight."""
    memory, remedy = ("free VRAM", "pass --device cpu") if plan.on_gpu else ("RAM", "raise --ram")
    left = plan.budget - plan.kv_cache - plan.workspace
    weights = plan.all_weights if plan.on_gpu else min(plan.all_weights, max(left, 0))
    if weights > left:
        dense = f"{format_size(weights)} of weights, " if weights else ""
        raise ConfigError(
            f"{format_size(plan.budget)} of {memory} cannot hold {dense}"
            f"{format_size(plan.kv_cache)} of KV cache for {plan.max_context} tokens and "
            f"{format_size(plan.workspace)} of workspace. Lower --max-context or --prefill, or {remedy}."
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


def _workspace(network: Network, capacity: Capacity, on_gpu: bool) -> int:
    """A bound on one step's temporaries: a few copies of the widest activations, the logits and the sampler's lists."""
    inventory, vocabulary = network.inventory, network.head.outputs
    widest = max(
        [matrix.inputs + matrix.outputs for matrix in inventory.matrices if matrix is not network.head]
        + [
            layer.top_k * (layer.gate_up.outputs + layer.down.inputs + layer.down.outputs)
            for layer in inventory.experts
        ]
    )
    step = 4 * (
        3 * capacity.step_rows * widest + (min(LOGIT_ROWS, capacity.step_rows) + 16 * capacity.sequences) * vocabulary
    )
    if not on_gpu:
        return step + _PROCESS_BYTES + capacity.threads * _THREAD_BYTES
    context, attention = capacity.pages * numerics.SEGMENT, 0
    for layer in inventory.attention:
        spans = -(-layer.most_keys(context) // (numerics.SPAN * numerics.SEGMENT))
        scores = 8 * SCORED_ROWS * context // layer.indexer.ratio if layer.indexer else 0
        attention = max(attention, 4 * FEW_ROWS * spans * layer.heads * (layer.padded_width + 2) + scores)
    return step + 2 * attention + _DRIVER_BYTES  # graphs have a pool of their own


def _state(inventory: Inventory, capacity: Capacity) -> int:
    """The pages of the KV cache and the indexers, and each sequence's recurrent state."""
    indexers = [layer.indexer for layer in inventory.attention if layer.indexer]
    token = sum(2 * layer.kv_heads * (layer.padded_width * capacity.kv_bytes + 4) for layer in inventory.attention)
    page = numerics.SEGMENT * token + sum(numerics.SEGMENT // own.ratio * (2 * own.width + 4) for own in indexers)
    convolutions = inventory.convolutions + [own.pooling for own in indexers]
    sequence = sum(part.state_bytes for part in inventory.delta_nets) + sum(part.state_bytes for part in convolutions)
    return capacity.pages * page + capacity.sequences * sequence
