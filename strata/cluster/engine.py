"""The cluster: an engine whose requests run on replicas.

It keeps a `Sequence` for each request, which checks it and follows its answer. When a replica is lost, the tokens so
far go to another as `Request.answered`. Logits and noise are the same everywhere, so the same tokens follow.
"""

import copy
import pickle
import queue
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata.cluster.connection import connect, require_ray
from strata.cluster.fleet import Fleet, Link
from strata.cluster.messages import Cancel, ReplicaSpec, ScoredUpdate, Sleep, Submit, Task
from strata.cluster.routing import Usage, block_hashes, choose
from strata.config import MAX_REPLICAS, Config
from strata.engine.engine import Engine
from strata.engine.requests import Constraint, Request, Update
from strata.engine.sequence import Sequence
from strata.errors import ConfigError, RequestError, StrataError, UnavailableError, one_line
from strata.formats.locate import DEFAULT_MODEL
from strata.formats.progress import Progress, silent
from strata.settings import checked
from strata.text.guide import Guide, GuideRecipe
from strata.version import installed_version

if TYPE_CHECKING:
    from strata.cluster.deployment import Deployment

OUTAGE_SECONDS = 60.0  # how long unfinished requests wait while there is no replica
MAX_LOSSES = 5  # replicas that a request may lose without getting any further, since it may be what kills them
_GROUP_DEPTH = 2  # a group has at most so many times --parallel on one replica. The rest go where room comes free
_STEP_SECONDS = 0.005  # the longest that `step` waits, since its caller may have more to submit
_CHECK_SECONDS = 0.25  # between two looks at the replicas while they load
_LEAST_REPORT_SECONDS = 0.05  # so that Ray seldom takes the GIL from a replica's engine
_REPORTS_PER_SECOND = 100  # from all replicas together. Each costs this process a millisecond or two


class ReplicaStatus(NamedTuple):
    ready: bool
    host: str | None = None
    pid: int | None = None
    device: str | None = None
    running: int = 0
    waiting: int = 0


@dataclass(eq=False, slots=True)
class _Job:
    """A request, where it runs, and how much of its output has been passed on."""

    seq: Sequence
    request: Request  # as it was submitted, since the caller may go on to change its lists
    constraint: GuideRecipe | bytes | None = None
    link: Link | None = None
    blocks: list[int] = field(default_factory=list)
    rows: int = 0  # of logits or scores
    repeated_rows: int = 0  # which its present replica has yet to send again
    processed: int = 0  # of the prompt, as last reported
    losses: int = 0  # since it last got further
    moved: bool = False


class Cluster(Engine):
    """`replicas` copies of a model behind the methods of one `Engine`, with the same results.

    `config` is each replica's, and its `ray_address` names the cluster. `log` gets a line when a replica comes, goes
    or warns. With `scores_prompts`, a request for logits gets `ScoredUpdate`s, which are all that a server needs.
    """

    def __init__(
        self,
        model: str | Path = DEFAULT_MODEL,
        config: Config | None = None,
        *,
        replicas: int,
        progress: Progress = silent,
        log: Callable[[str], None] = lambda line: None,
        scores_prompts: bool = False,
    ) -> None:
        self._count: int = checked("--replicas", replicas, int, (1, MAX_REPLICAS), ConfigError)
        require_ray("--replicas")
        if not isinstance(config := config or Config(), Config):
            raise ConfigError(f"The config is a {type(config).__name__}; give a strata.Config.")
        super().__init__(model, without_devices(config), progress=progress)
        self.config = config
        self.device = f"{self._count} replica{'s' if self._count > 1 else ''}"
        self.failovers = 0  # how often an unfinished request has lost its replica
        self._replica_pages = self.plan.capacity.pages
        self.plan = self.plan.with_capacity(
            pages=self._count * self._replica_pages, sequences=self._count * config.parallel
        )
        self._spec = ReplicaSpec(
            model=model,
            config=config,
            folder=Path.cwd(),
            version=installed_version(),
            identity=self.identity(),
            report_seconds=max(_LEAST_REPORT_SECONDS, self._count / _REPORTS_PER_SECOND),
            scores_prompts=scores_prompts,
        )
        self._log = log
        self._deployment: Deployment | None = None
        self._fleet: Fleet | None = None
        self._jobs: dict[int, _Job] = {}
        self._queued: dict[int, dict[_Job, None]] = {}  # those without a replica, by group
        self._usage: dict[Link, Usage] = {}
        self._outage_began = 0.0
        connect(config.ray_address)

    @property
    def replicas(self) -> list[ReplicaStatus]:
        """Any thread may read this."""
        return [self._status(link) for link in self._links()]

    @property
    def running(self) -> int:
        return sum(replica.running for replica in self.replicas)

    @property
    def waiting(self) -> int:
        return len(self._jobs) - self.running

    @property
    def free_pages(self) -> int:
        return sum(link.report.free_pages if link and link.report else self._replica_pages for link in self._links())

    def expert_uses(self) -> tuple[int, int]:
        uses = [*self._fleet.expert_uses.values()] if self._fleet else []
        return sum(hits for hits, _ in uses), sum(misses for _, misses in uses)

    def expert_map(self) -> NDArray[np.bool_]:
        """Of the first replica that is ready."""
        maps = [link.experts.cached for link in self._links() if link and link.experts]
        return maps[0] if maps else super().expert_map()

    def load(self) -> None:
        """Start the replicas, and wait until all have loaded the model."""
        self.asleep = False
        if self._fleet:
            return
        try:
            self._deployment = deployment = _deploy(self._spec, self._count)
            self._fleet = fleet = Fleet(deployment.endpoints, self._log, lambda: self.asleep)
            while (ready := sum(link is not None for link in fleet.links)) < self._count:
                self._progress("Waiting for the replicas", ready, self._count)
                for failure in [*fleet.failures.values()]:
                    raise failure
                deployment.check()
                time.sleep(_CHECK_SECONDS)
            self._progress("Waiting for the replicas", ready, self._count)
        except BaseException:
            self._stop_replicas()
            raise

    def sleep(self) -> None:
        """Each replica then sleeps until a request reaches it."""
        super().sleep()
        for link in filter(None, self._links()):
            link.send(pickle.dumps(Sleep()))

    def submit_group(self, requests: Iterable[Request], *, group: int | None = None) -> list[int]:
        if self._fleet and not any(self._fleet.links):
            raise UnavailableError("No replica is running. Try again when one has restarted.")
        return super().submit_group(requests, group=group)

    def close(self) -> None:
        """Cancel every request and stop the replicas. A later step would start them again."""
        for request_id in [*self._jobs]:
            self.cancel(request_id)
        self._stop_replicas()

    def _stop_replicas(self) -> None:
        fleet, deployment = self._fleet, self._deployment
        self._fleet = self._deployment = None
        self._usage = {}
        if fleet:
            fleet.close()
        if deployment:
            deployment.close()

    def _links(self) -> list[Link | None]:
        return [*fleet.links] if (fleet := self._fleet) else [None] * self._count

    def _status(self, link: Link | None) -> ReplicaStatus:
        if not link:
            return ReplicaStatus(ready=False)
        load = usage.load if (usage := self._usage.get(link)) else 0
        running = min(link.report.running, load) if link.report else 0
        return ReplicaStatus(True, link.hello.host, link.hello.pid, link.hello.device, running, load - running)

    def _submit(self, requests: list[Request], name: str | None = None, group: int | None = None) -> list[int]:
        """Constraints are packed before they take in the tokens of `answered`, which a replica tells them again."""
        constraints = [_packed(request.constraint) if isinstance(request, Request) else None for request in requests]
        ids = super()._submit(requests, name, group)
        for request_id, constraint in zip(ids, constraints, strict=True):
            self._jobs[request_id].constraint = constraint
        return ids

    def _enqueue(self, seqs: list[Sequence]) -> None:
        given = {id(each): each for seq in seqs for each in _lists(seq.request).values()}  # answers may share one
        copies = {
            key: copy.copy(each) if isinstance(each, str | np.ndarray) else (*each,) for key, each in given.items()
        }
        for seq in seqs:
            own: dict[str, Any] = {name: copies[id(each)] for name, each in _lists(seq.request).items()}
            self._sequences[seq.id] = seq
            self._jobs[seq.id] = job = _Job(seq, replace(seq.request, **own))
            self._queued.setdefault(seq.group, {})[job] = None

    def _advance(self) -> None:
        """Send out what can go, and take in what the replicas have reported."""
        if not self._jobs:
            return None
        try:
            self.load()
        except StrataError as error:
            return self._fail([*self._sequences.values()], error)
        try:
            self._receive(wait=0)
            self._dispatch()
            if not self._undelivered:
                self._receive(wait=_STEP_SECONDS)
        except BaseException:  # Ctrl-C too. A report may be lost, and no answer may go on with a gap
            self._start_afresh()
            raise
        if not self._usage and time.monotonic() - self._outage_began > OUTAGE_SECONDS:
            outage = UnavailableError(f"No replica has been running for {OUTAGE_SECONDS:g} seconds. Try again later.")
            self._fail([*self._sequences.values()], outage)
        return None

    def _start_afresh(self) -> None:
        self._usage = {link: Usage() for link in self._links() if link}
        for job in [*self._jobs.values()]:
            if link := job.link:
                link.send(pickle.dumps(Cancel(job.seq.id)))
            job.link = None
            self.cancel(job.seq.id)

    def _receive(self, wait: float) -> None:
        assert self._fleet
        try:
            events = [self._fleet.events.get(timeout=wait)]
        except queue.Empty:
            return
        events += [self._fleet.events.get() for _ in range(self._fleet.events.qsize())]
        for link, updates in events:
            if updates is None:
                self._lose(link)
            elif link not in self._usage:
                self._usage[link] = Usage()
            for update in updates or ():
                if (job := self._jobs.get(update.request_id)) and job.link is link:
                    self._pass_on(job, update)

    def _dispatch(self) -> None:
        depth = _GROUP_DEPTH * self.config.parallel
        for group, jobs in [*self._queued.items()]:
            tasks: dict[Link, list[Task]] = {}
            while jobs and (free := {link: use for link, use in self._usage.items() if use.groups[group] < depth}):
                del jobs[job := next(iter(jobs))]
                job.blocks = _blocks(job.seq)
                job.link = link = choose(free, job.blocks, self.config.parallel)
                free[link].start(group, job.blocks)
                tasks.setdefault(link, []).append(self._task(job))
            if not jobs:
                del self._queued[group]
            for link, listed in tasks.items():
                try:
                    link.send(_pickled(pickle.dumps, Submit(group, listed), "The request"))
                except RequestError as error:
                    self._fail([self._sequences[task.id] for task in listed], error)

    def _task(self, job: _Job) -> Task:
        """The request as it goes on from here. Its logits come again from the first row, unless only scores matter."""
        seq, request = job.seq, job.request
        seq.start_clock()
        sampling = request.sampling or self.sampling
        if sampling.seed is None:
            sampling = replace(sampling, seed=seq.seed)
        logits = request.logits and not (self._spec.scores_prompts and seq.answer)
        job.repeated_rows = job.rows
        resumed = replace(request, sampling=sampling, answered=seq.answer, logits=logits, constraint=None)
        return Task(seq.id, resumed, job.constraint)

    def _pass_on(self, job: _Job, update: Update) -> None:
        seq = job.seq
        if not (new := _without_repeats(job, update)):
            return None
        job.losses = 0
        try:
            if new.choice:
                seq.follow(new.choice.token)
        except RequestError as error:  # from its constraint
            return self._fail([seq], error)
        if finish := new.finish:
            self._release(job)
            timings = finish.timings
            if job.moved:  # the last replica knows only how long its own part took
                whole = seq.timings()
                timings = replace(timings, prompt_ms=whole.prompt_ms, predicted_ms=whole.predicted_ms)
            new = replace(new, finish=replace(finish, seed=seq.seed, timings=timings))
        return self._post(seq, new)

    def _lose(self, link: Link) -> None:
        self._usage.pop(link, None)
        self._outage_began = time.monotonic()
        for job in [job for job in self._jobs.values() if job.link is link]:
            job.link, job.moved = None, True
            job.losses += 1
            self.failovers += 1
            self._queued.setdefault(job.seq.group, {})[job] = None
            if job.losses == MAX_LOSSES:
                error = UnavailableError(f"{MAX_LOSSES} replicas in a row were lost while they had this request.")
                self._fail([job.seq], error)

    def _release(self, job: _Job) -> None:
        """Its replica is done with it, and now holds the answer as well as the prompt."""
        if job.link:
            usage, job.link = self._usage[job.link], None
            usage.end(job.seq.group, job.blocks)
            usage.remember(_blocks(job.seq))

    def _post(self, seq: Sequence, update: Update, *, keep_state: bool = True) -> None:
        self._undelivered.append(update)
        if update.finish:
            job = self._jobs.pop(self._sequences.pop(seq.id).id)
            self._queued.get(seq.group, {}).pop(job, None)
            if job.link:
                job.link.send(pickle.dumps(Cancel(seq.id)))
            self._release(job)


def without_devices(config: Config) -> Config:
    """Settings that open and check the model as `config` does, on a machine that is not going to run it."""
    if config.spans_machines:
        raise ConfigError("--replicas cannot be used with devices of other machines. Keep one of them.")
    return replace(config, device="cpu", devices=None, split=None, expert_cache="auto", ram=2**60)


def _deploy(spec: ReplicaSpec, count: int) -> "Deployment":
    from strata.cluster.deployment import Deployment

    return Deployment(spec, count)


def _lists(request: Request) -> dict[str, Iterable[object]]:
    return {name: getattr(request, name) for name in ("prompt", "images", "stop", "stop_ids", "allowed")}


def _blocks(seq: Sequence) -> list[int]:
    return block_hashes(seq.request.cache_salt, seq.cache_keys) if seq.request.cache_prompt else []


def _without_repeats(job: _Job, update: Update) -> Update | None:
    """Leave out the rows and the progress that a lost replica has already reported. None if nothing is left."""
    if update.progress and update.progress.processed <= job.processed:
        update = replace(update, progress=None)
    elif update.progress:
        job.processed = update.progress.processed
    rows = 0
    if isinstance(update, ScoredUpdate):
        rows, skipped = _count_rows(job, len(update.scores))
        update = replace(update, scores=update.scores[skipped:])
    elif update.logits is not None:
        rows, skipped = _count_rows(job, len(update.logits))
        update = replace(update, logits=update.logits[skipped:] if rows else None)
    return update if rows or update.choice or update.finish or update.progress else None


def _count_rows(job: _Job, count: int) -> tuple[int, int]:
    """How many of its next rows are new, and how many before those are repeats."""
    repeats = min(count, job.repeated_rows)
    job.repeated_rows -= repeats
    job.rows += count - repeats
    return count - repeats, repeats


def _packed(constraint: Constraint | None) -> GuideRecipe | bytes | None:
    if constraint is None:
        return None
    if isinstance(constraint, Guide):
        return constraint.recipe
    from ray import cloudpickle  # which also takes a class that a script defines

    return _pickled(cloudpickle.dumps, constraint, "The constraint")


def _pickled(dumps: Callable[[object], bytes], value: object, what: str) -> bytes:
    try:
        return dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise RequestError(f"{what} cannot be sent to a replica: {one_line(str(error))}. Make it picklable.") from None
