"""Ways to put probes to a loaded engine: one by one, in a crowd, or after their own prefixes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from strata import Completion, Engine, Request, Update
from strata.verify.probes import Probe

_STRANGER_TOKENS = 11


@dataclass(slots=True)
class Trial:
    """The probes' answers, and what was seen of the way there. `advance` is told of each answer."""

    engine: Engine
    advance: Callable[[int], None]
    answers: list[tuple[Probe, Completion]] = field(default_factory=list)
    prompt_steps: int = 0  # from a probe's start to its first token
    shared_steps: int = 0  # with news for several requests
    _probes: dict[int, Probe] = field(default_factory=dict)
    _updates: defaultdict[int, list[Update]] = field(default_factory=lambda: defaultdict(list))

    def submit(self, probe: Probe) -> None:
        self._probes[self.engine.submit(probe.request)] = probe

    def step(self) -> None:
        self.prompt_steps += sum(not any(own.choice for own in self._updates[key]) for key in self._probes)
        updates = self.engine.step()
        self.shared_steps += len({update.request_id for update in updates if update.choice}) > 1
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


def alone(trial: Trial, probes: Sequence[Probe]) -> None:
    for probe in probes:
        trial.submit(probe)
        trial.finish()


def in_a_crowd(trial: Trial, probes: Sequence[Probe]) -> None:
    """They come a step apart, beside a stranger that is cancelled midway and one that joins later."""
    strangers = [
        Request(prompt=[token] * length, max_new=2 * len(probes), ignore_eos=True, cache_prompt=False)
        for token, length in enumerate((1, min(_STRANGER_TOKENS, max(len(own.request.prompt) for own in probes))))
    ]
    first = trial.engine.submit(strangers[0])
    for index, probe in enumerate(reversed(probes)):
        trial.submit(probe)
        trial.step()
        if index == len(probes) // 2:
            trial.engine.cancel(first)
            trial.engine.submit(strangers[1])
    trial.finish()


def after_prefixes(trial: Trial, probes: Sequence[Probe]) -> None:
    """Each follows a request that read its first half, or else follows itself."""
    for probe in probes:
        request = replace(probe.request, cache_prompt=True)
        if not any(probe.prompt == done.prompt for done, _ in trial.answers):
            trial.engine.generate(replace(request, prompt=request.prompt[: len(request.prompt) // 2 + 1], max_new=0))
        alone(trial, [Probe(probe.prompt, request)])
