"""The table of `strata verify`: a model's answers under each disturbance, against those that it gives undisturbed."""

import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from strata import Completion, Config, ConfigError, Engine
from strata.formats.progress import Progress, tally
from strata.verify.probes import Diff, Probe, compare, image_probes, make_probes
from strata.verify.scenarios import ProbeRun, after_prefixes, alone, with_other_traffic

# The longest exceeds a KV page, and on a GPU also a chunk of attention's keys and a sparse indexer's budget.
CPU_LENGTHS, GPU_LENGTHS = (2, 9, 67), (3, 17, 300, 2500)
CPU_ANSWER, GPU_ANSWER = 8, 24

_PARALLEL = 4
_COMBINATIONS = (13, 8, 2), (37, 3, 8)  # one load each: --prefill, --spec, and the expert cache's divisor
_BRIEF_PROMPT, _BRIEF_ANSWER = 32, 3  # for the rows that run on numpy, which can take seconds a token
_BRIEF_BYTES = 512 << 30  # a cap on prompt tokens times model bytes, so a small model gets a longer prompt

Scenario = Callable[[ProbeRun, Sequence[Probe]], None]
Evidence = Callable[[ProbeRun], tuple[bool, str]]
"""Whether a disturbance really happened in a run, and a note that shows it."""


@dataclass(frozen=True, slots=True)
class Row:
    """`run` is false if the disturbance cannot apply or did not happen. `note` is the evidence, or the reason."""

    name: str
    run: bool
    note: str
    logits: Diff = field(default_factory=Diff)
    logprobs: Diff = field(default_factory=Diff)

    @property
    def differing(self) -> int:
        return self.logits.differing + self.logprobs.differing


@dataclass(frozen=True, slots=True)
class _Variant:
    """A disturbance that needs an engine of its own."""

    name: str
    changes: dict[str, Any]
    evidence: Evidence
    skip_reason: str | None = None


class Table:
    """Making one checks the model and the settings. `loading` is told of bytes, and `progress` of answers."""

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
        config = replace(config, prompt_cache_dir=None, prompt_cache_disk=None)  # no place for random prompts
        self._first = engine = Engine(model, config, progress=loading)
        self.device, self.fingerprint = engine.device, engine.fingerprint
        on_gpu = engine.device != "cpu"
        self._no_gpu = None if on_gpu else "no GPU is in use"  # reasons to skip a row
        self._no_experts = None if engine.plan.expert_count else "the model has no experts"
        all_gpu = on_gpu and "cpu" not in config.device_names()
        self._config = config if config.devices else replace(config, device="cuda" if on_gpu else "cpu")
        self._loading, self._progress = loading, progress

        self.max_new = max_new or (GPU_ANSWER if all_gpu else CPU_ANSWER)
        room = engine.plan.max_context - self.max_new
        usual = (max(min(length, room), 1) for length in (GPU_LENGTHS if all_gpu else CPU_LENGTHS))
        self.lengths = sorted({*(lengths or usual)})
        if self.lengths[-1] > room:
            raise ConfigError(
                f"A prompt of {self.lengths[-1]} tokens and an answer of {self.max_new} exceed the context of "
                f"{engine.plan.max_context}. Lower --length or --max-new, or raise --max-context."
            )
        self._probes = make_probes(self.lengths, self.max_new, engine.vocabulary)
        self.image_length = 0  # of the prompt with an image, if there is one
        if engine.image_processor and (config.vision or config.mmproj):  # only if asked, since an encoder is slow
            self._probes += image_probes(len(self.lengths), self.max_new, engine)
            self.image_length = self._probes[-1].length
        self._expected: dict[int, Completion] = {}
        self._prompt_steps = 0

    def rows(self) -> Iterator[Row]:
        """Yield each row as soon as it is known."""
        yield from self._on_first_engine()
        for rows, window, cut in _COMBINATIONS:
            yield from self._variant_rows([self._chunks(rows), _window(window), self._smaller_cache(cut)], self._probes)
        yield from self._variant_rows([self._cpu_share()], self._brief_probes())
        yield from self._variant_rows([self._numpy()], _one_per_prompt(self._brief_probes()))

    def _brief_probes(self) -> list[Probe]:
        plan = self._first.plan
        longest = max(self.lengths[0], _BRIEF_PROMPT, _BRIEF_BYTES // (plan.all_weights + plan.all_experts))
        return [
            Probe(probe.prompt, replace(probe.request, max_new=min(self.max_new, _BRIEF_ANSWER)))
            for probe in self._probes
            if probe.length <= longest
        ]

    def _on_first_engine(self) -> Iterator[Row]:
        with self._first as engine:
            engine.load()
            for probe, answer in self._run(engine, "Undisturbed", alone, _one_per_prompt(self._probes)).answers:
                self._expected[probe.prompt] = answer
            run = self._run(engine, "Repeats", alone, self._probes)
            self._prompt_steps = run.prompt_steps
            yield self._row("Repeats", run, _repeated)
            del run  # its logits are large
            label = "Other traffic"
            yield self._row(label, self._run(engine, label, with_other_traffic, self._probes), _batched)
            plain = [probe for probe in self._probes if not probe.request.logits]  # the others never reuse a prefix
            yield self._row("Prefix reuse", self._run(engine, "Prefix reuse", after_prefixes, plain * 2), _reused)

    def _variant_rows(self, variants: Sequence[_Variant], probes: Sequence[Probe]) -> Iterator[Row]:
        """Loads are slow, so variants share one. Only if that fails is each tried alone, to find the cause."""
        possible = [variant for variant in variants if not variant.skip_reason]
        rows = self._on_new_engine(possible, probes) if possible else []
        if len(rows) > 1 and (rows[0].differing or not any(row.run for row in rows)):
            together = replace(rows[0], name=f"Those {len(rows)} at once", note="")
            for variant in possible:
                yield from self._on_new_engine([variant], probes)
            rows = [together] if together.differing else []
        yield from rows
        yield from (Row(variant.name, False, variant.skip_reason) for variant in variants if variant.skip_reason)

    def _on_new_engine(self, variants: Sequence[_Variant], probes: Sequence[Probe]) -> list[Row]:
        gc.collect()  # the plan counts free memory, so the last engine's must be back
        changes = {key: value for variant in variants for key, value in variant.changes.items()}
        try:
            engine = Engine(self._first.file.paths[0], replace(self._config, **changes), progress=self._loading)
        except ConfigError as error:  # it does not fit this machine
            return [Row(variant.name, False, str(error)) for variant in variants]
        with engine:
            engine.load()
            run = self._run(engine, ", ".join(variant.name for variant in variants), alone, probes)
            return [self._row(variant.name, run, variant.evidence) for variant in variants]

    def _run(self, engine: Engine, label: str, scenario: Scenario, probes: Sequence[Probe]) -> ProbeRun:
        run = ProbeRun(engine, tally(self._progress, label, len(probes)))
        run.advance(0)
        scenario(run, probes)
        assert len(run.answers) == len(probes)
        return run

    def _row(self, name: str, run: ProbeRun, evidence: Evidence) -> Row:
        diffs = [compare(probe, answer, self._expected[probe.prompt]) for probe, answer in run.answers]
        logits, logprobs = (sum(column, Diff()) for column in zip(*diffs, strict=True))
        happened, note = evidence(run)
        return Row(name, happened or bool(logits.differing or logprobs.differing), note, logits, logprobs)

    def _chunks(self, rows: int) -> _Variant:
        def evidence(run: ProbeRun) -> tuple[bool, str]:
            if run.prompt_steps == self._prompt_steps:
                return False, "the prompts took as many steps as before"
            return True, f"prompts read in {run.prompt_steps} steps, not {self._prompt_steps}"

        return _Variant(f"Chunks of {rows}", {"prefill": rows}, evidence)

    def _smaller_cache(self, cut: int) -> _Variant:
        plan = self._first.plan

        def evidence(run: ProbeRun) -> tuple[bool, str]:
            misses, slots = run.engine.expert_uses()[1], run.engine.plan.expert_slots
            return misses > 0, f"{misses:,} misses with room for {slots:,} experts, not {plan.expert_slots:,}"

        skip_reason = self._no_experts or (None if plan.expert_slots else "the cache is empty already")
        return _Variant(f"Expert cache at 1/{cut}", {"expert_cache": self._slots() // cut}, evidence, skip_reason)

    def _slots(self) -> int:
        """The most experts that `--expert-cache` can ask for, since a given size borrows no other memory."""
        plan = self._first.plan
        return plan.expert_count * max(plan.capacity.expert_bytes - plan.host_embedding, 0) // max(plan.all_experts, 1)

    def _cpu_share(self) -> _Variant:
        share = 0.5 if self._config.pcie_frac != 0.5 else 0.25

        def evidence(run: ProbeRun) -> tuple[bool, str]:
            misses = run.engine.expert_uses()[1]
            return misses > 0, f"{misses:,} misses at --pcie-frac {share}"

        changes = {"pcie_frac": share, "expert_cache": self._slots() // 8}
        return _Variant("CPU share", changes, evidence, self._no_gpu or self._no_experts)

    def _numpy(self) -> _Variant:
        """Its few tokens need no larger KV pool, and filling an expert cache would take longer than they do."""

        def evidence(run: ProbeRun) -> tuple[bool, str]:
            tokens = sum(probe.length + len(answer.choices) for probe, answer in run.answers)
            return run.engine.device == "cpu", f"{tokens} tokens on {run.engine.device}"

        changes = {"device": "cpu", "expert_cache": 0, "prompt_cache": 0, "parallel": 1}
        unset = dict.fromkeys(("devices", "split", "prefill", "kv_pool"))
        return _Variant("CPU against GPU", changes | unset, evidence, self._no_gpu)


def _window(size: int) -> _Variant:
    changes = {"spec": size, "spec_fixed": True, "spec_min_p": 0.0, "suffix_draft": 1}
    return _Variant(f"Draft window of {size}", changes, _drafted)


def _one_per_prompt(probes: Sequence[Probe]) -> list[Probe]:
    """For each prompt, the probe that reports the most."""
    return [probe for index, probe in enumerate(probes) if not index or probe.prompt != probes[index - 1].prompt]


def _repeated(run: ProbeRun) -> tuple[bool, str]:
    return True, f"{len(run.answers)} requests"


def _batched(run: ProbeRun) -> tuple[bool, str]:
    return run.shared_steps > 0, f"{run.shared_steps} steps served several requests"


def _reused(run: ProbeRun) -> tuple[bool, str]:
    reused = sum(answer.finish.timings.cache_n for _, answer in run.answers)
    return reused > 0, f"{reused:,} tokens reused"


def _drafted(run: ProbeRun) -> tuple[bool, str]:
    timings = [answer.finish.timings for _, answer in run.answers]
    verified, accepted = sum(each.draft_n for each in timings), sum(each.draft_n_accepted for each in timings)
    return verified > 0, f"{verified} drafts verified, {accepted} accepted"
