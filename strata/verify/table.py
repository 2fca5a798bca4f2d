"""The table of spreads: a model's answers under each disturbance, against those that it gives undisturbed."""

import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from strata import Completion, Config, ConfigError, Engine
from strata.formats.progress import Progress, tally
from strata.verify.probes import Probe, Spread, compare, make_probes
from strata.verify.trials import Trial, after_prefixes, alone, in_a_crowd

# Past a page of keys, and on a GPU past a span of them and an indexer's budget.
CPU_LENGTHS, GPU_LENGTHS = (2, 9, 67), (3, 17, 300, 2500)
CPU_ANSWER, GPU_ANSWER = 8, 24

_PARALLEL = 4
_MIXES = (13, 8, 2), (37, 3, 8)  # for one load each: rows in a step, the window, and what the expert cache is cut by
_BRIEF_PROMPT, _BRIEF_ANSWER = 32, 3  # where numpy stands in for a GPU, which can take seconds a token
_BRIEF_BYTES = 512 << 30  # a small model affords a longer prompt: its tokens times the weights' size

Way = Callable[[Trial, Sequence[Probe]], None]
Witness = Callable[[Trial], tuple[bool, str]]
"""Whether a disturbance happened in a trial, and the evidence."""


@dataclass(frozen=True, slots=True)
class Row:
    """A disturbance that cannot apply, or that did not come about, has not `run`. `note` is the evidence or reason."""

    name: str
    run: bool
    note: str
    logits: Spread = field(default_factory=Spread)
    logprobs: Spread = field(default_factory=Spread)

    @property
    def differing(self) -> int:
        return self.logits.differing + self.logprobs.differing


@dataclass(frozen=True, slots=True)
class _Setting:
    """A disturbance that needs an engine of its own."""

    name: str
    changes: dict[str, Any]
    witness: Witness
    obstacle: str | None = None


class Table:
    """Making one checks the model and the settings. `loading` counts bytes, and `progress` answers."""

    def __init__(
        self,
        model: str | Path,
        config: Config,
        *,
        lengths: Sequence[int] = (),
        max_new: int | None = None,
        loading: Progress,
        progress: Progress,
    ) -> None:
        config = replace(config, parallel=_PARALLEL, spec=0, spec_accept="match")
        self._first = engine = Engine(model, config, progress=loading)
        self.device, self.fingerprint = engine.device, engine.fingerprint
        self._on_gpu = engine.device != "cpu"
        quick = self._on_gpu and "cpu" not in config.device_names()
        self._config = config if config.devices else replace(config, device="cuda" if self._on_gpu else "cpu")
        self._loading, self._progress = loading, progress

        self.max_new = max_new or (GPU_ANSWER if quick else CPU_ANSWER)
        room = engine.plan.max_context - self.max_new
        usual = (max(min(length, room), 1) for length in (GPU_LENGTHS if quick else CPU_LENGTHS))
        self.lengths = sorted({*(lengths or usual)})
        if self.lengths[-1] > room:
            raise ConfigError(
                f"A prompt of {self.lengths[-1]} tokens and an answer of {self.max_new} exceed the context of "
                f"{engine.plan.max_context}. Lower --length or --max-new, or raise --max-context."
            )
        self._probes = make_probes(self.lengths, self.max_new, engine.vocabulary)
        self._expected: dict[int, Completion] = {}
        self._prompt_steps = 0

    def rows(self) -> Iterator[Row]:
        """Each as soon as it is known."""
        yield from self._on_first_engine()
        for rows, window, cut in _MIXES:
            yield from self._with([self._chunks(rows), _window(window), self._smaller_cache(cut)], self._probes)
        yield from self._with([self._cpu_share()], self._brief_probes())
        yield from self._with([self._numpy()], _firsts(self._brief_probes()))

    def _brief_probes(self) -> list[Probe]:
        plan = self._first.plan
        longest = max(self.lengths[0], _BRIEF_PROMPT, _BRIEF_BYTES // (plan.all_weights + plan.all_experts))
        return [
            Probe(own.prompt, replace(own.request, max_new=min(self.max_new, _BRIEF_ANSWER)))
            for own in self._probes
            if len(own.request.prompt) <= longest
        ]

    def _on_first_engine(self) -> Iterator[Row]:
        with self._first as engine:
            engine.load()
            for probe, answer in self._try(engine, "Undisturbed", alone, _firsts(self._probes)).answers:
                self._expected[probe.prompt] = answer
            trial = self._try(engine, "Repeats", alone, self._probes)
            self._prompt_steps = trial.prompt_steps
            yield self._row("Repeats", trial, _repeated)
            del trial  # its logits are large
            yield self._row("Other traffic", self._try(engine, "Other traffic", in_a_crowd, self._probes), _crowded)
            plain = [own for own in self._probes if not own.request.logits]  # whole logits must read every token
            yield self._row("Prefix reuse", self._try(engine, "Prefix reuse", after_prefixes, plain * 2), _reused)

    def _with(self, settings: Sequence[_Setting], probes: Sequence[Probe]) -> Iterator[Row]:
        """Loads are slow, so settings share one. Only if that fails is each tried alone, to see which is at fault."""
        possible = [own for own in settings if not own.obstacle]
        rows = self._on_new_engine(possible, probes) if possible else []
        if len(rows) > 1 and (rows[0].differing or not any(row.run for row in rows)):
            together = replace(rows[0], name=f"Those {len(rows)} at once", note="")
            for own in possible:
                yield from self._on_new_engine([own], probes)
            rows = [together] if together.differing else []
        yield from rows
        yield from (Row(own.name, False, own.obstacle) for own in settings if own.obstacle)

    def _on_new_engine(self, settings: Sequence[_Setting], probes: Sequence[Probe]) -> list[Row]:
        gc.collect()  # the plan counts free memory, so the last engine's must be back
        changes = {key: value for own in settings for key, value in own.changes.items()}
        try:
            engine = Engine(self._first.file.paths[0], replace(self._config, **changes), progress=self._loading)
        except ConfigError as error:  # it does not fit this machine
            return [Row(own.name, False, str(error)) for own in settings]
        with engine:
            engine.load()
            trial = self._try(engine, ", ".join(own.name for own in settings), alone, probes)
            return [self._row(own.name, trial, own.witness) for own in settings]

    def _try(self, engine: Engine, label: str, way: Way, probes: Sequence[Probe]) -> Trial:
        trial = Trial(engine, tally(self._progress, label, len(probes)))
        trial.advance(0)
        way(trial, probes)
        assert len(trial.answers) == len(probes)
        return trial

    def _row(self, name: str, trial: Trial, witness: Witness) -> Row:
        spreads = [compare(probe.request, answer, self._expected[probe.prompt]) for probe, answer in trial.answers]
        logits, logprobs = (sum(column, Spread()) for column in zip(*spreads, strict=True))
        happened, note = witness(trial)
        return Row(name, happened or bool(logits.differing or logprobs.differing), note, logits, logprobs)

    def _chunks(self, rows: int) -> _Setting:
        def witness(trial: Trial) -> tuple[bool, str]:
            if trial.prompt_steps == self._prompt_steps:
                return False, "the prompts took as many steps as before"
            return True, f"prompts read in {trial.prompt_steps} steps, not {self._prompt_steps}"

        return _Setting(f"Chunks of {rows}", {"prefill": rows}, witness)

    def _smaller_cache(self, cut: int) -> _Setting:
        plan = self._first.plan

        def witness(trial: Trial) -> tuple[bool, str]:
            misses, slots = trial.engine.expert_uses()[1], trial.engine.plan.expert_slots
            return misses > 0, f"{misses:,} misses with room for {slots:,} experts, not {plan.expert_slots:,}"

        obstacle = self._without_experts() or (None if plan.expert_slots else "the cache is empty already")
        return _Setting(f"Expert cache at 1/{cut}", {"expert_cache": plan.expert_slots // cut}, witness, obstacle)

    def _cpu_share(self) -> _Setting:
        share = 0.5 if self._config.pcie_frac != 0.5 else 0.25

        def witness(trial: Trial) -> tuple[bool, str]:
            misses = trial.engine.expert_uses()[1]
            return misses > 0, f"{misses:,} misses at --pcie-frac {share}"

        changes = {"pcie_frac": share, "expert_cache": self._first.plan.expert_slots // 8}
        return _Setting("CPU share", changes, witness, self._without_gpu() or self._without_experts())

    def _numpy(self) -> _Setting:
        """With no expert cache, since filling it would take longer than the few tokens."""

        def witness(trial: Trial) -> tuple[bool, str]:
            tokens = sum(len(probe.request.prompt) + len(answer.choices) for probe, answer in trial.answers)
            return trial.engine.device == "cpu", f"{tokens} tokens on {trial.engine.device}"

        changes = {"device": "cpu", "expert_cache": 0, "prompt_cache": 0, "prefill": None, "parallel": 1}
        return _Setting("CPU against GPU", changes | {"devices": None, "split": None}, witness, self._without_gpu())

    def _without_gpu(self) -> str | None:
        return None if self._on_gpu else "no GPU is in use"

    def _without_experts(self) -> str | None:
        return None if self._first.plan.expert_count else "the model has no experts"


def _window(size: int) -> _Setting:
    changes = {"spec": size, "spec_fixed": True, "spec_min_p": 0.0, "suffix_draft": 1}
    return _Setting(f"Draft window of {size}", changes, _drafted)


def _firsts(probes: Sequence[Probe]) -> list[Probe]:
    """For each prompt, the probe that reports the most."""
    return [own for index, own in enumerate(probes) if not index or own.prompt != probes[index - 1].prompt]


def _repeated(trial: Trial) -> tuple[bool, str]:
    return True, f"{len(trial.answers)} requests"


def _crowded(trial: Trial) -> tuple[bool, str]:
    return trial.shared_steps > 0, f"{trial.shared_steps} steps served several requests"


def _reused(trial: Trial) -> tuple[bool, str]:
    reused = sum(answer.finish.timings.cache_n for _, answer in trial.answers)
    return reused > 0, f"{reused:,} tokens reused"


def _drafted(trial: Trial) -> tuple[bool, str]:
    timings = [answer.finish.timings for _, answer in trial.answers]
    judged, kept = sum(own.draft_n for own in timings), sum(own.draft_n_accepted for own in timings)
    return judged > 0, f"{judged} drafts judged, {kept} kept"
