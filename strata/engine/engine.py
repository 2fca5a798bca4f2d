"""The engine: submit, cancel and step, and the blocking calls built on them."""

import itertools
import operator
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from strata import numerics
from strata.config import Config
from strata.cpu.backend import CpuBackend
from strata.engine.pipeline import Pipeline
from strata.engine.preflight import preflight
from strata.engine.requests import Completion, Request, Update, refuse
from strata.engine.roster import Roster
from strata.engine.scheduler import Scheduler
from strata.engine.sequence import Job, Terms
from strata.errors import ConfigError, NumericsError, OutOfMemoryError, RequestError, StrataError
from strata.formats.gguf import ModelFile
from strata.formats.locate import DEFAULT_MODEL, locate
from strata.formats.progress import Progress, silent
from strata.memory.partition import Stage, describe
from strata.ops import Backend, Outcome, Proposal, Span, StageBackend
from strata.spec.speculator import Rules, Speculator
from strata.text.draft_vocabulary import draft_ranges


class Engine:
    """A loaded model that serves many requests at once. Call it from one thread at a time.

    Making one opens and checks the model and plans its memory. The weights are loaded by `load`, or by the first
    step, so a bad request is refused without that wait.
    """

    def __init__(
        self, model: str | Path = DEFAULT_MODEL, config: Config | None = None, *, progress: Progress = silent
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise ConfigError(f"The model is a {type(model).__name__}; give a path or a name on the Hub.")
        if not isinstance(config, Config | None):
            raise ConfigError(f"The config is a {type(config).__name__}; give a strata.Config.")
        self.config = config or Config()
        check = partial(preflight, config=self.config, progress=progress)
        self.file = ModelFile.open(locate(model, progress, check))
        self._network, self.tokenizer, self.template, self.sampling, self.plan, self.stages = check(self.file)
        self.vocabulary = self._network.head.outputs
        self.device = describe(self.stages)
        self._draft_ranges = draft_ranges(self.tokenizer, self.vocabulary) if self._network.drafter else ()
        self._progress = progress
        self._backend: Backend | None = None
        reject = self.config.spec_accept == "reject"
        self._speculator = Speculator(
            Rules(
                head=self._network.drafter is not None,
                gate=self.config.spec_min_p,
                least_match=self.config.suffix_draft,
                reject=reject,
                fixed=self.config.spec_fixed or reject,
            )
        )
        self._roster = Roster(self.plan, partial(Engine._loaded, weakref.proxy(self)))
        self._scheduler = Scheduler(
            self._roster, self.plan.capacity.step_rows, whole_windows=self._speculator.rules.fixed
        )
        self._jobs: dict[int, Job] = {}
        self._undelivered: list[Update] = []
        self._streamed: set[int] = set()
        self._ids = itertools.count()

    @property
    def fingerprint(self) -> str:
        """With the weights and the token ids, all that the logits depend on."""
        return f"strata-n{numerics.VERSION}-kv-{self.config.kv}"

    @property
    def busy(self) -> bool:
        """Whether `step` has more to return."""
        ids = itertools.chain(self._jobs, (update.request_id for update in self._undelivered))
        return any(request_id not in self._streamed for request_id in ids)

    @property
    def running(self) -> int:
        return len(self._roster.running)

    @property
    def waiting(self) -> int:
        return len(self._roster.waiting)

    @property
    def free_pages(self) -> int:
        """Pages of the KV cache that no request holds, though the prefix cache may be using them."""
        return self._roster.cache.pages.spare

    def expert_uses(self) -> tuple[int, int]:
        """Hits and misses of the expert cache so far. Both stay 0 on a GPU that holds every expert."""
        return self._backend.expert_uses() if self._backend else (0, 0)

    def expert_map(self) -> NDArray[np.bool_]:
        """[layers, experts]: which are in the cache now."""
        if self._backend:
            return self._backend.expert_map()
        return np.array([[False] * layer.count for layer in self._network.inventory.experts], bool, ndmin=2)

    def load(self) -> None:
        """Load the weights now, and on a GPU compile every kernel that a request can need."""
        self._loaded()

    def submit(self, request: Request) -> int:
        """Queue a request and return its id, or raise RequestError."""
        return self.submit_group([request])[0]

    def submit_group(self, requests: Iterable[Request]) -> list[int]:
        """Queue one client's requests, all or none. They take turns with other groups, so many do not crowd out few."""
        if isinstance(requests, str) or not isinstance(requests, Iterable):
            refuse("The group", requests, "a list of strata.Request")
        terms = Terms(
            tokenizer=self.tokenizer,
            sampling=self.sampling,
            vocabulary=self.vocabulary,
            context=self.plan.max_context,
            drafts=self.plan.capacity.drafts,
            reject=self._speculator.rules.reject,
        )
        jobs: list[Job] = []
        for request in requests:
            if not isinstance(request, Request):
                refuse("The request", request, "a strata.Request, such as Request(prompt=...)")
            jobs.append(Job(next(self._ids), request, terms, jobs[-1] if jobs else None))
        for job in jobs:
            self._jobs[job.id] = job
            self._roster.add(job)
        return [job.id for job in jobs]

    def cancel(self, request_id: int) -> None:
        """End a request now; the next step returns its last update. Does nothing if it has ended."""
        if not isinstance(request_id, int | np.integer):
            refuse("The request's id", request_id, "the number that `submit` returned")
        if job := self._jobs.get(request_id):
            self._post(job, job.end("cancelled"))

    def step(self) -> list[Update]:
        """Run one batch of prompt chunks and answer tokens, and return what is new."""
        self._advance()
        return self._take(lambda request_id: request_id not in self._streamed)

    def stream(self, request: Request) -> Iterator[Update]:
        """Yield one request's updates, and raise its error if it fails. Closing the iterator cancels it.

        Submitted requests advance too, and their updates wait for `step`.
        """
        request_id = self.submit(request)
        mine = partial(operator.eq, request_id)
        self._streamed.add(request_id)
        try:
            while (updates := self._take(mine)) or request_id in self._jobs:
                if not updates:
                    self._advance()
                for update in updates:
                    if update.finish and update.finish.error:
                        raise update.finish.error
                    yield update
        finally:
            self.cancel(request_id)
            self._take(mine)
            self._streamed.remove(request_id)

    def generate(self, request: Request) -> Completion:
        """One request's whole answer."""
        return Completion.gather(self.stream(request))

    def close(self) -> None:
        """Cancel every request and free the weights. A later step would load them again."""
        self._roster.reset()
        for request_id in list(self._jobs):
            self.cancel(request_id)
        if self._backend:
            self._backend.close()
            self._backend = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _loaded(self) -> Backend:
        if self._backend is None:
            loaders = [partial(self._load, stage) for stage in self.stages]
            self._backend = Pipeline(loaders) if len(loaders) > 1 else loaders[0]()
        return self._backend

    def _load(self, stage: Stage) -> StageBackend:
        capacity = replace(stage.plan.capacity, draft_ranges=self._draft_ranges)
        if not stage.site.gpu:
            return CpuBackend(stage.network, capacity, self._progress)
        from strata.gpu.backend import GpuBackend

        return GpuBackend(stage.network, capacity, stage.site.gpu, self._progress)

    def _advance(self) -> None:
        try:
            step = self._scheduler.next_step()
        except OutOfMemoryError:  # in resuming from the prefix cache. That is now empty, so the next step reads instead
            return
        except StrataError as error:  # the prefix cache could not be reached
            self._fail([*self._jobs.values()], error)
            return
        if not step:
            return
        try:
            backend = self._loaded()
            spans = self._spans(backend, step)
            outcomes = backend.run([*spans.values()]) if spans else []
            self._speculator.stepped([*spans.values()], alone=all(job.answering for job in spans))
        except StrataError as error:
            self._fail([job for job, _ in step], error)
            return
        except BaseException:  # Ctrl-C too. Recurrent state may be half advanced, so these jobs are read again
            for job, _ in reversed(step):
                if job in self._roster.running:
                    self._roster.evict(job, sound=False)
            raise
        try:
            for (job, span), outcome in zip(spans.items(), outcomes, strict=True):
                self._take_in(job, span, outcome)
        except StrataError as error:  # from the prefix cache
            self._fail([*spans], error)
        except BaseException:  # an outcome cannot be taken in twice
            for job in spans:
                if job.id in self._jobs:
                    self._post(job, job.end("cancelled"), sound=False)
            raise

    def _spans(self, backend: Backend, step: list[tuple[Job, int]]) -> dict[Job, Span]:
        answering = [job for job, _ in step if job.answering]
        drafts: dict[Job, list[Proposal]] = {}
        onward = self._roster.prepare_onward([job for job, _ in step])
        if answering and self.plan.capacity.drafts:
            if answering[0].begun:
                self._speculator.consider([(job, job.window) for job in answering])
            else:
                windows = [(job, rows - 1) for job, rows in step if job.answering]
                proposed = self._speculator.propose(backend, windows, alone=len(answering) == len(step))
                drafts.update(zip(answering, proposed, strict=True))
            onward = onward and self._speculator.resting
        spans = {}
        for job, rows in step:
            try:
                spans[job] = job.span(1 if job.answering else rows, drafts.get(job, ()), onward=onward)
            except RequestError as error:  # from its constraint
                self._fail([job], error)
        return spans

    def _take_in(self, job: Job, span: Span, outcome: Outcome) -> None:
        try:
            for update in job.advance(span, outcome):
                self._post(job, update)
        except RequestError as error:  # from its constraint
            self._fail([job], error)
        if job.id in self._jobs:
            self._roster.stepped(job)

    def _fail(self, jobs: list[Job], error: StrataError) -> None:
        for job in jobs:
            if job.id in self._jobs:
                self._post(job, job.end("error", error))

    def _post(self, job: Job, update: Update, *, sound: bool = True) -> None:
        self._undelivered.append(update)
        if update.finish:
            self._roster.remove(self._jobs.pop(job.id), sound=sound and not update.finish.error)
            if isinstance(update.finish.error, NumericsError):  # a NaN shows late, when checkpoints may hold it
                self._roster.cache.clear()

    def _take(self, wanted: Callable[[int], bool]) -> list[Update]:
        taken = [update for update in self._undelivered if wanted(update.request_id)]
        self._undelivered = [update for update in self._undelivered if not wanted(update.request_id)]
        return taken
