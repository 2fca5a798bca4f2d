"""Ways to send probes to a loaded engine: one by one, among other requests, or after their own prefixes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from strata import Completion, Engine, Request, Update
from strata.verify.probes import Probe

_OTHER_PROMPT_TOKENS = 11


@dataclass(slots=True)
class ProbeRun:
    """Sends probes to an engine, and keeps their answers and counts of steps. `advance` is called for each answer."""

    engine: Engine
    advance: Callable[[int], None]
    answers: list[tuple[Probe, Completion]] = field(default_factory=list)
    prompt_steps: int = 0  # from a probe's start to its first token
    shared_steps: int = 0  # that gave tokens to several requests
    _probes: dict[int, Probe] = field(default_factory=dict)
    _updates: defaultdict[int, list[Update]] = field(default_factory=lambda: defaultdict(list))

    def submit(self, probe: Probe) -> None:
        self._probes[self.engine.submit(probe.request)] = probe

    def step(self) -> None:
        self.prompt_steps += sum(not any(update.choice for update in self._updates[key]) for key in self._probes)
        updates = self.engine.step()
        if len({update.request_id for update in updates if update.choice}) > 1:
            self.shared_steps += 1
        for update in updates:
            if update.finish and update.finish.error:
                raise update.finish.error
            if (key := update.request_id) in self._probes:
                self._updates[key].append(update)
                if update.finish:
                    self.answers.append((self._probes.pop(key), Completion.gather(self._updates.pop(key))))
                    self.advance(1)

    def finish(self) -> None:
        while self.engine.busy:
            self.step()


def alone(run: ProbeRun, probes: Sequence[Probe]) -> None:
    for probe in probes:
        run.submit(probe)
        run.finish()


def with_other_traffic(run: ProbeRun, probes: Sequence[Probe]) -> None:
    """The probes arrive a step apart, beside one request that is cancelled midway and one that joins later."""
    longer = min(_OTHER_PROMPT_TOKENS, max(len(probe.request.prompt) for probe in probes))
    others = [
        Request(prompt=[token] * length, max_new=2 * len(probes), ignore_eos=True, cache_prompt=False)
        for token, length in enumerate((1, longer))
    ]
    first = run.engine.submit(others[0])
    for index, probe in enumerate(reversed(probes)):
        run.submit(probe)
        run.step()
        if index == len(probes) // 2:
            run.engine.cancel(first)
            run.engine.submit(others[1])
    run.finish()


def after_prefixes(run: ProbeRun, probes: Sequence[Probe]) -> None:
    """A prompt's first probe follows a request for its first half. Its later ones find all of it cached."""
    for probe in probes:
        request = replace(probe.request, cache_prompt=True)
        if not any(probe.prompt == done.prompt for done, _ in run.answers):
            run.engine.generate(replace(request, prompt=request.prompt[: len(request.prompt) // 2 + 1], max_new=0))
        alone(run, [Probe(probe.prompt, request)])
