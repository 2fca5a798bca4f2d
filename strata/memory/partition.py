"""The plan for several devices: which layers each one runs, and its share of what they have in common."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from strata.config import Config
from strata.cpu.workers import available_cores
from strata.errors import ConfigError
from strata.memory.machine import WSL_REMEDY, DeviceInfo, Machine, under_wsl, with_pin_reserve
from strata.memory.plan import (
    CPU_ROWS,
    GPU_PROCESS_BYTES,
    GPU_ROWS,
    LEAST_GPU_ROWS,
    PROMPT_CACHE_BYTES,
    Plan,
    asked_prompt_cache,
    check_host_kv,
    estimate,
    make_plan,
    pool_flag,
    ram_budget,
)
from strata.memory.workspace import helper_page_tables
from strata.ops import Capacity, Network
from strata.sizes import format_size


@dataclass(frozen=True, slots=True)
class Stage:
    """Consecutive layers on one device."""

    site: DeviceInfo
    network: Network
    plan: Plan

    @property
    def layers(self) -> str:
        first, last = self.network.layers[0], self.network.layers[-1]
        return f"layer {first}" if first == last else f"layers {first}-{last}"

    @property
    def place(self) -> str:
        return f"{self.layers} on {self.site.name}"


def describe(stages: Sequence[Stage]) -> str:
    """The GPU's name, or "cpu" if there is none. Of several devices, each with its layers."""
    if len(stages) == 1 or not any(stage.site.gpu or stage.site.machine for stage in stages):
        return stages[0].site.title
    return " + ".join(f"{stage.site.title} ({stage.layers})" for stage in stages)


def stream_groups(stages: Sequence[Stage]) -> int:
    """How many groups of decoding sequences the stages can work on at once.

    Every group pays for reading the weights. So a group is added only if the slowest stage has the time for it, which
    is judged by layers. Beside numpy, a GPU takes next to none.
    """
    slowest = [stage for stage in stages if not stage.site.gpu] or stages
    layers = [len(stage.network.layers) for stage in slowest]
    return round(sum(layers) / max(layers))


def plan_stages(
    network: Network, config: Config, devices: Sequence[DeviceInfo], free_ram: int
) -> tuple[Plan, list[Stage]]:
    """The plan of the whole, and a stage for each device. Raises ConfigError if nothing fits."""
    wsl_limits_ram = config.ram is None and under_wsl()
    try:
        plan, stages = _plan(network, config, devices, free_ram)
    except ConfigError as error:
        if wsl_limits_ram and re.search(r"\bRAM\b", str(error)):
            raise ConfigError(f"{error} {WSL_REMEDY}") from None
        raise
    if wsl_limits_ram and plan.on_file:
        warnings.warn(
            f"{format_size(plan.on_file)} of experts do not fit in RAM and stay in the file, which is much slower. "
            f"{WSL_REMEDY}",
            stacklevel=1,
        )
    return plan, stages


def _plan(network: Network, config: Config, devices: Sequence[DeviceInfo], free_ram: int) -> tuple[Plan, list[Stage]]:
    if len(devices) == 1 and not devices[0].machine:
        config = with_pin_reserve(config, devices, free_ram)
        config = replace(config, vram_reserve_mib=devices[0].reserve_mib(config))
        plan = make_plan(network, config, free_ram, devices[0].free_vram, devices[0].overhead)
        return plan, [Stage(devices[0], network, plan)]
    if len(devices) > len(network.layers):
        raise ConfigError(
            f"--devices names {len(devices)} devices, but the model has only {len(network.layers)} layers. Name fewer."
        )
    rows = config.prefill or (GPU_ROWS if all(device.gpu for device in devices) else CPU_ROWS)
    while True:
        shares = [_device_share(device, devices, replace(config, prefill=rows), free_ram) for device in devices]
        stages = _cut(network, shares, config.split_shares())
        if config.prefill or rows <= LEAST_GPU_ROWS or not any(stage.plan.crowds_out_experts for stage in stages):
            break
        rows //= 2

    caches = _expert_caches(config, [stage.plan for stage in stages])
    configs = [replace(share.config, expert_cache=cache) for share, cache in zip(shares, caches, strict=True)]
    configs, prompt_cache = _share_machines(network, config, [*zip(stages, configs, strict=True)], free_ram)
    stages = [_planned(*pair) for pair in zip(stages, configs, strict=True)]
    return _join([stage.plan for stage in stages], prompt_cache), stages


class _DeviceShare(NamedTuple):
    """What one stage has of a device, and its settings there."""

    device: DeviceInfo
    config: Config
    ram: int | None  # its part of its machine's, unless all stages share one machine

    def estimate(self, network: Network, layers: range) -> Stage:
        part, device = network.stage(layers), self.device
        return Stage(device, part, estimate(part, self.config, 0, device.free_vram, device.overhead))


def _device_share(device: DeviceInfo, devices: Sequence[DeviceInfo], config: Config, free_ram: int) -> _DeviceShare:
    """A GPU that is named n times gives each stage 1 / n of itself, from which the stage pays for its own context."""
    machine, ram = device.machine, None
    if (neighbours := sum(other.machine == machine for other in devices)) < len(devices):
        ram = ram_budget(config, machine.free_ram if machine else free_ram) // neighbours
    config = replace(config, threads=config.threads or _cores(device, devices))
    count, cap = sum(other.name == device.name for other in devices), config.vram_bytes()
    vram = "auto" if cap is None else _size(cap // count)
    config = replace(config, vram=vram, vram_reserve_mib=-(-device.reserve_mib(config) // count))
    config = replace(config, devices=None, split=None, expert_cache="auto", prompt_cache=0)
    free = None if device.free_vram is None else max((device.free_vram + device.overhead) // count - device.overhead, 0)
    return _DeviceShare(replace(device, free_vram=free), config, ram)


def _cores(device: DeviceInfo, devices: Sequence[DeviceInfo]) -> int:
    """The numpy stages of a machine work at once, so they divide its cores. A GPU's stage needs them only at times."""
    cores = device.machine.cores if device.machine else available_cores()
    if device.gpu:
        return cores
    return max(cores // sum(other.machine == device.machine and not other.gpu for other in devices), 1)


def _cut(network: Network, shares: Sequence[_DeviceShare], split: Sequence[float] | None) -> list[Stage]:
    """Each stage starts with one layer. One at a time, the others go to the stage that is then least loaded."""
    counts, depth = [1] * len(shares), len(network.layers)

    def load_with_one_more(index: int) -> tuple[int, float]:
        count = counts[index] + 1
        if split:
            return 0, (count - 0.5) / split[index]
        first = sum(counts[:index]) if index < len(shares) - 1 else depth - count
        return _load(shares[index].estimate(network, range(first, first + count)), shares[index])

    while sum(counts) < depth:
        counts[min(range(len(shares)), key=load_with_one_more)] += 1
    cuts = pairwise(accumulate(counts, initial=0))
    return [share.estimate(network, range(*cut)) for share, cut in zip(shares, cuts, strict=True)]


def _load(stage: Stage, share: _DeviceShare) -> tuple[int, float]:
    """Sorts a GPU that can hold its stage first, then numpy, and last a GPU without room for one layer's experts.

    GPUs fill alike until they are full, and then cache the same share of their experts. Of each kind, a stage
    whose machine lacks the RAM for it comes after those whose machines have it.
    """
    plan, left = stage.plan, stage.plan.left_for_experts
    ram_use = 0 if share.ram is None else sum(_wanted_ram(plan, share.config)) / max(share.ram, 1)
    if not plan.on_gpu:
        return (3, ram_use) if ram_use > 1 else (2, len(stage.network.layers))
    if (lack := plan.all_experts // max(len(stage.network.inventory.experts), 1) - left) >= 0:
        return 4, lack
    if ram_use > 1:
        return 1, ram_use
    fullness = min(1 - (left - plan.all_experts) / plan.budget, 1)
    return 0, max(plan.all_experts / left, fullness)


def _expert_caches(config: Config, plans: Sequence[Plan]) -> Sequence[str]:
    """One amount for each device, or one for all, which they share by their numbers of experts."""
    if len(given := config.expert_caches()) > 1:
        return given
    whole = max(sum(plan.expert_count for plan in plans), 1)
    asked = [(config.expert_cache_bytes(plan.all_experts, plan.expert_count), plan.expert_count) for plan in plans]
    return ["auto" if size is None else _size(-(-size * count // whole)) for size, count in asked]


def _share_machines(
    network: Network, config: Config, stages: Sequence[tuple[Stage, Config]], free_ram: int
) -> tuple[list[Config], int | None]:
    """`_share_ram` on each machine. The prefix cache is on this one, even if that has no stage."""
    capacity, machines = stages[0][0].plan.capacity, [stage.site.machine for stage, _ in stages]

    def stages_on(machine: Machine | None) -> list[tuple[Stage, Config]]:
        return [pair for pair, there in zip(stages, machines, strict=True) if there == machine]

    shared: dict[Machine | None, list[Config]] = {}
    shared[None], prompt_cache = _share_ram(network, config, capacity, stages_on(None), free_ram)
    for machine in filter(None, dict.fromkeys(machines)):
        try:
            uncached = replace(config, prompt_cache=0)
            shared[machine], _ = _share_ram(network, uncached, capacity, stages_on(machine), machine.free_ram)
        except ConfigError as error:
            raise ConfigError(f"For the machine {machine.address}: {error}") from None
    return [shared[machine].pop(0) for machine in machines], prompt_cache


def _share_ram(
    network: Network, config: Config, capacity: Capacity, stages: Sequence[tuple[Stage, Config]], free_ram: int
) -> tuple[list[Config], int | None]:
    """Each stage's settings with its `ram` and `pin`, and the prefix cache.

    After what the stages cannot do without come the experts behind the GPUs' caches, then the prefix cache, and then
    numpy's decoded weights. If those experts do not fit, the prefix cache goes before them.
    """
    plans, configs = [stage.plan for stage, _ in stages], [settings for _, settings in stages]
    config = with_pin_reserve(config, [stage.site for stage, _ in stages], free_ram)
    needs = [
        plan.tables + plan.encoder + (plan.host_kv if plan.on_gpu else plan.kv_cache + plan.workspace) for plan in plans
    ]
    ram = ram_budget(config, free_ram, sum(plan.inputs for plan in plans))
    if (spare := ram - sum(needs)) < 0:
        raise ConfigError(
            f"The stages need {format_size(sum(needs))} of RAM for KV cache, workspace and n-gram table, but the "
            f"budget is {format_size(ram)}. Raise --ram or --kv-resident, or lower {pool_flag(config)} or --prefill."
        )
    wanted = [*map(_wanted_ram, plans, configs)]
    experts, decoded = [size for size, _ in wanted], [size for _, size in wanted]
    if sum(experts) <= spare:
        free = spare - sum(experts)
    else:
        processes = GPU_PROCESS_BYTES * sum(plan.on_gpu for plan in plans)
        free = spare = max(spare - processes, 0) if config.ram is None else spare
    asked = asked_prompt_cache(config, network.inventory, capacity, free)
    usual = min(max(spare - sum(experts) - sum(decoded), free // 4), PROMPT_CACHE_BYTES)
    prompt_cache = usual if asked is None else asked
    for_experts = _portions(min(spare - prompt_cache, sum(experts)), experts)
    for_decoded = _portions(min(spare - prompt_cache - sum(for_experts), sum(decoded)), decoded)
    budgets = map(sum, zip(needs, for_experts, for_decoded, strict=True))
    pins = _share_pins(config, plans, for_experts)
    shared = [replace(stage, ram=_size(ram), pin=pin) for stage, ram, pin in zip(configs, budgets, pins, strict=True)]
    return shared, None if asked == 0 else prompt_cache


def _wanted_ram(plan: Plan, config: Config) -> tuple[int, int]:
    """What a stage could use for the experts behind a GPU's cache, and for numpy's decoded weights."""
    asked = config.expert_cache_bytes(plan.all_experts, plan.expert_count)
    cached = plan.all_experts if asked is None else min(asked, plan.all_experts)
    if not plan.on_gpu:
        return 0, plan.all_weights + cached + helper_page_tables(plan.capacity, plan.all_weights + plan.all_experts)
    return plan.all_experts if min(cached, plan.left_for_experts) < plan.all_experts else 0, 0


def _share_pins(config: Config, plans: Sequence[Plan], experts: Sequence[int]) -> Sequence[str | None]:
    """The KV pool's host pages come first. The rest is shared by the stages' experts in RAM, or else evenly by GPUs."""
    if (pin := config.pin_bytes()) is None:
        return [None] * len(plans)
    host_kv = sum(plan.host_kv for plan in plans)
    check_host_kv(config, host_kv, pin, "--pin")
    rests = _portions(pin - host_kv, experts if any(experts) else [int(plan.on_gpu) for plan in plans])
    return [_size(plan.host_kv + rest) for plan, rest in zip(plans, rests, strict=True)]


def _planned(stage: Stage, config: Config) -> Stage:
    """The stage with a whole plan in place of its estimate."""
    try:
        return replace(stage, plan=make_plan(stage.network, config, 0, stage.site.free_vram, stage.site.overhead))
    except ConfigError as error:
        raise ConfigError(f"For {stage.place}: {error}") from None


def _join(plans: Sequence[Plan], prompt_cache: int | None) -> Plan:
    """The sums of the stages' plans, with the prefix cache that they share."""
    sizes = [field.name for field in fields(Plan) if field.type is int and field.name != "max_context"]
    sums: dict[str, Any] = {name: sum(getattr(plan, name) for plan in plans) for name in sizes}
    whole = replace(plans[-1], on_gpu=any(plan.on_gpu for plan in plans), prompt_cache=prompt_cache, **sums)
    return whole.with_capacity(
        matrix_bytes=sum(plan.capacity.matrix_bytes for plan in plans),
        expert_bytes=sum(plan.capacity.expert_bytes for plan in plans),
        image_patches=plans[0].capacity.image_patches,
    )


def _portions(amount: int, weights: Sequence[int]) -> list[int]:
    return [amount * weight // max(sum(weights), 1) for weight in weights]


def _size(count: int) -> str:
    return f"{min(count, 10**14)}B"
