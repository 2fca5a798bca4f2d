"""The plan for several devices: which layers each one runs, and its share of what they have in common."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from strata.config import Config
from strata.errors import ConfigError
from strata.memory.machine import WSL_REMEDY, DeviceInfo, under_wsl, with_pin_reserve
from strata.memory.plan import (
    CPU_ROWS,
    GPU_PROCESS_BYTES,
    GPU_ROWS,
    LEAST_GPU_ROWS,
    PROMPT_CACHE_BYTES,
    Plan,
    asked_prompt_cache,
    make_plan,
    ram_budget,
    sketch_plan,
)
from strata.ops import Network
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


def describe(stages: Sequence[Stage]) -> str:
    """The card's name, or "cpu" if there is none. Of several devices, each with its layers."""
    if len(stages) == 1 or not any(stage.site.gpu for stage in stages):
        return stages[0].site.title
    return " + ".join(f"{stage.site.title} ({stage.layers})" for stage in stages)


@dataclass(frozen=True, slots=True, kw_only=True)
class JointPlan(Plan):
    """The sums of several plans, and the prefix cache that they share. It is `on_gpu` if any of them is."""

    parts: tuple[Plan, ...]

    @property
    def expert_slots(self) -> int:
        return sum(part.expert_slots for part in self.parts)

    @property
    def pinned(self) -> int:
        return sum(part.pinned for part in self.parts)

    @property
    def on_file(self) -> int:
        return sum(part.on_file for part in self.parts)


def plan_stages(
    network: Network, config: Config, sites: Sequence[DeviceInfo], free_ram: int
) -> tuple[Plan, list[Stage]]:
    """The plan of the whole, and a stage for each site. Raises ConfigError if nothing fits."""
    wsl_limits_ram = config.ram is None and under_wsl()
    try:
        plan, stages = _plan(network, with_pin_reserve(config, sites, free_ram), sites, free_ram)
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


def _plan(network: Network, config: Config, sites: Sequence[DeviceInfo], free_ram: int) -> tuple[Plan, list[Stage]]:
    if len(sites) == 1:
        own = replace(config, vram_reserve_mib=sites[0].reserve_mib(config))
        plan = make_plan(network, own, free_ram, sites[0].free_vram, sites[0].overhead)
        return plan, [Stage(sites[0], network, plan)]
    if len(sites) > len(network.layers):
        raise ConfigError(
            f"--devices names {len(sites)} devices, but the model has only {len(network.layers)} layers. Name fewer."
        )
    rows = config.prefill or (GPU_ROWS if all(site.gpu for site in sites) else CPU_ROWS)
    while True:
        seats = [_Seat.among(sites, site, config, rows) for site in sites]
        sketches = _cut(network, seats, config.split_shares())
        cramped = any(own.plan.on_gpu and own.plan.cramped for own in sketches)
        if config.prefill or rows <= LEAST_GPU_ROWS or not cramped:
            break
        rows //= 2

    caches = _expert_caches(config, [own.plan for own in sketches])
    configs = [replace(seat.config, expert_cache=cache) for seat, cache in zip(seats, caches, strict=True)]
    configs, prompt_cache = _share_ram(network, config, configs, [own.plan for own in sketches], free_ram)
    stages = _with_caps([_settle(*pair) for pair in zip(sketches, configs, strict=True)])
    return _join([own.plan for own in stages], prompt_cache), stages


@dataclass(frozen=True, slots=True)
class _Seat:
    """A site, and the settings of a stage there. A card that is named n times gives each stage 1 / n of itself."""

    site: DeviceInfo
    config: Config

    @classmethod
    def among(cls, sites: Sequence[DeviceInfo], site: DeviceInfo, config: Config, rows: int) -> "_Seat":
        count, cap = sum(other.name == site.name for other in sites), config.vram_bytes()
        vram = "auto" if cap is None else _size(cap // count)
        own = replace(config, devices=None, split=None, expert_cache="auto", prompt_cache=0, prefill=rows, vram=vram)
        own = replace(own, vram_reserve_mib=-(-site.reserve_mib(config) // count))
        free = site.free_vram and site.free_vram // count
        return cls(replace(site, free_vram=free, overhead=site.overhead // count), own)

    def sketch(self, network: Network, layers: range) -> Stage:
        stage = network.stage(layers)
        return Stage(self.site, stage, sketch_plan(stage, self.config, 0, self.site.free_vram, self.site.overhead))


def _cut(network: Network, seats: Sequence[_Seat], shares: Sequence[float] | None) -> list[Stage]:
    """Each seat starts with one layer. One at a time, the others go where they weigh least."""
    counts, depth = [1] * len(seats), len(network.layers)

    def weight(index: int) -> tuple[int, float]:
        count = counts[index] + 1
        if shares:
            return 0, (count - 0.5) / shares[index]
        first = sum(counts[:index]) if index < len(seats) - 1 else depth - count
        return _strain(seats[index].sketch(network, range(first, first + count)))

    while sum(counts) < depth:
        counts[min(range(len(seats)), key=weight)] += 1
    cuts = pairwise(accumulate(counts, initial=0))
    return [seat.sketch(network, range(*cut)) for seat, cut in zip(seats, cuts, strict=True)]


def _strain(stage: Stage) -> tuple[int, float]:
    """Cards fill alike, and then cache the same share of their experts. numpy gets only what no card can hold."""
    plan = stage.plan
    if not plan.on_gpu:
        return 1, len(stage.network.layers)
    if (lack := plan.all_experts // max(len(stage.network.inventory.experts), 1) - plan.room) >= 0:
        return 2, lack
    return 0, max(plan.all_experts / plan.room, min(1 - (plan.room - plan.all_experts) / plan.budget, 1))


def _expert_caches(config: Config, plans: Sequence[Plan]) -> Sequence[str]:
    """One amount for each device, or one for all, which they share by their numbers of experts."""
    if len(given := config.expert_caches()) > 1:
        return given
    whole = max(sum(plan.expert_count for plan in plans), 1)
    asked = [(config.expert_cache_bytes(plan.all_experts, plan.expert_count), plan.expert_count) for plan in plans]
    return ["auto" if size is None else _size(-(-size * count // whole)) for size, count in asked]


def _share_ram(
    network: Network, config: Config, configs: Sequence[Config], plans: Sequence[Plan], free_ram: int
) -> tuple[list[Config], int | None]:
    """Each stage's settings with its `ram` and `pin`, and the prefix cache.

    After what the stages cannot do without come the experts behind the cards' caches, then the prefix cache, and then
    numpy's decoded weights. If those experts do not fit, the prefix cache goes before them.
    """
    needs = [plan.tables + (plan.host_kv if plan.on_gpu else plan.kv_cache + plan.workspace) for plan in plans]
    ram = ram_budget(config, free_ram, sum(plan.inputs for plan in plans))
    if (spare := ram - sum(needs)) < 0:
        raise ConfigError(
            f"The stages need {format_size(sum(needs))} of RAM for KV cache, workspace and n-gram table, but the "
            f"budget is {format_size(ram)}. Raise --ram or --kv-resident, or lower --max-context or --prefill."
        )
    behind, decoded = zip(*map(_wants, plans, configs), strict=True)
    if sum(behind) > spare:
        free = spare = max(spare - GPU_PROCESS_BYTES * (config.ram is None), 0)
    else:
        free = spare - sum(behind)
    asked = asked_prompt_cache(config, network.inventory, plans[0].capacity)
    usual = min(max(spare - sum(behind) - sum(decoded), free // 4), PROMPT_CACHE_BYTES)
    if (prefixes := usual if asked is None else asked) > free:
        raise ConfigError(
            f"--prompt-cache {config.prompt_cache} needs {format_size(prefixes)}, but only {format_size(free)} of RAM "
            "is left beside the model. Ask for less, or leave it out."
        )
    homes = _portions(min(spare - prefixes, sum(behind)), behind)
    kept = _portions(min(spare - prefixes - sum(homes), sum(decoded)), decoded)
    budgets, pins = map(sum, zip(needs, homes, kept, strict=True)), _share_pins(config, plans, homes)
    shared = [replace(own, ram=_size(ram), pin=pin) for own, ram, pin in zip(configs, budgets, pins, strict=True)]
    return shared, None if asked == 0 else prefixes


def _wants(plan: Plan, config: Config) -> tuple[int, int]:
    """The RAM that a stage could use: for the experts behind a card's cache, and for numpy's decoded weights."""
    asked = config.expert_cache_bytes(plan.all_experts, plan.expert_count)
    cached = plan.all_experts if asked is None else min(asked, plan.all_experts)
    if plan.on_gpu:
        return plan.all_experts * (min(cached, plan.room) < plan.all_experts), 0
    return 0, plan.all_weights + cached


def _share_pins(config: Config, plans: Sequence[Plan], homes: Sequence[int]) -> Sequence[str | None]:
    if (pin := config.pin_bytes()) is None:
        return [None] * len(plans)
    if (pages := sum(plan.host_kv for plan in plans)) > pin:
        raise ConfigError(
            f"--kv-resident {config.kv_resident} puts {format_size(pages)} of the KV cache in pinned RAM, but --pin "
            f"leaves {format_size(pin)}. Raise --kv-resident or --pin, or lower --max-context."
        )
    rests = _portions(pin - pages, homes if any(homes) else [plan.on_gpu for plan in plans])
    return [_size(plan.host_kv + rest) for plan, rest in zip(plans, rests, strict=True)]


def _settle(sketch: Stage, config: Config) -> Stage:
    try:
        plan = make_plan(sketch.network, config, 0, sketch.site.free_vram, sketch.site.overhead)
    except ConfigError as error:
        raise ConfigError(f"For {sketch.layers} on {sketch.site.name}: {error}") from None
    return replace(sketch, plan=plan)


def _with_caps(stages: Sequence[Stage]) -> list[Stage]:
    """torch has one cap for each card. The first stage there sets it for all."""
    capped = []
    for stage in stages:
        mates, capacity = [own for own in stages if own.site.name == stage.site.name], stage.plan.capacity
        caps = [own.plan.capacity.vram for own in mates if own.plan.capacity.vram is not None]
        vram = sum(caps) if caps and stage is mates[0] else None
        capped.append(replace(stage, plan=replace(stage.plan, capacity=replace(capacity, vram=vram))))
    return capped


def _join(plans: Sequence[Plan], prompt_cache: int | None) -> JointPlan:
    capacity = replace(
        plans[-1].capacity,
        matrix_bytes=sum(plan.capacity.matrix_bytes for plan in plans),
        expert_bytes=sum(plan.capacity.expert_bytes for plan in plans),
    )
    sizes = "budget kv_cache workspace all_weights all_experts expert_count driver reserve inputs host_kv tables state"
    return JointPlan(
        **{name: sum(getattr(plan, name) for plan in plans) for name in sizes.split()},
        on_gpu=any(plan.on_gpu for plan in plans),
        max_context=plans[0].max_context,
        prompt_cache=prompt_cache,
        capacity=capacity,
        parts=tuple(plans),
    )


def _portions(amount: int, weights: Sequence[int]) -> list[int]:
    return [amount * weight // max(sum(weights), 1) for weight in weights]


def _size(count: int) -> str:
    return f"{min(count, 10**14)}B"
