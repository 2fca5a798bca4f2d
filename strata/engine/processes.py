"""The processes of a model's stages: starting and loading them, finding those that are lost, and ending them."""

import warnings
from collections.abc import Callable, Sequence

from strata.engine.hosts import Host, blaming, start_host
from strata.engine.stage import StageServer, StageSpec
from strata.errors import StageLostError
from strata.formats.progress import Progress
from strata.memory.partition import Stage

_CLOSING_SECONDS = 5  # for a GPU to end its steps and save its record of the experts' usage


class StageProcesses:
    """A stage that is not running is started when it is next needed. The others keep their weights meanwhile."""

    def __init__(self, stages: Sequence[Stage], specs: Sequence[StageSpec], progress: Progress) -> None:
        self._stages, self._specs, self._progress = stages, specs, progress
        self._running: dict[int, Host] = {}  # by stage

    @property
    def all_running(self) -> bool:
        return len(self._running) == len(self._stages)

    def hosts(self) -> list[Host]:
        """One for each stage. Those that are not running are started, and load side by side."""
        if missing := [index for index in range(len(self._stages)) if index not in self._running]:
            try:
                for index in missing:
                    self._start(index)
                self._await_loads(missing)
            except BaseException:
                self._stop(missing)
                raise
        return [self._running[index] for index in range(len(self._stages))]

    def call_each(self, method: Callable[[StageServer], object]) -> list[StageLostError]:
        """Call the running stages in turn. Those that turn out to be lost are dropped, and each gets an error."""
        lost = []
        for index, host in sorted(self._running.items()):
            try:
                host.submit(method).result()
            except StageLostError as error:
                self._stop([index])
                lost.append(StageLostError(f"The stage for {self._stages[index].place} was lost. {error}"))
        return lost

    def close(self) -> None:
        """The GPUs close one after another, since they write to the same record of the experts' usage."""
        try:
            for index, host in self._running.items():
                if self._stages[index].site.gpu:
                    host.submit(StageServer.close).wait(_CLOSING_SECONDS)
        finally:
            self._stop(sorted(self._running))

    def _start(self, index: int) -> None:
        stage, spec = self._stages[index], self._specs[index]
        with blaming(stage.place):
            self._running[index] = start_host(spec.config, stage.site.machine.address if stage.site.machine else None)
        self._running[index].submit(StageServer.start_loading, spec)

    def _await_loads(self, indices: Sequence[int]) -> None:
        """Raises any stage's error at once, and shows the progress of the first that is still loading."""
        loading, shown = [*indices], set()
        while loading:
            replies = {index: self._running[index].submit(StageServer.loading) for index in loading}
            for index, reply in replies.items():
                with blaming(self._stages[index].place):
                    report = reply.result()
                if index != loading[0]:
                    continue
                for label, (done, total) in report.jobs.items():
                    if (index, label, done, total) not in shown:
                        shown.add((index, label, done, total))
                        self._progress(label, done, total)
                if report.finished:
                    loading.remove(index)
                    for message in report.warnings:
                        warnings.warn(message, stacklevel=1)

    def _stop(self, indices: Sequence[int]) -> None:
        for index in indices:
            if host := self._running.pop(index, None):
                host.close()
