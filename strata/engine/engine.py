"""The engine: submit, cancel and step, and the blocking calls built on them."""

import itertools
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from strata import numerics
from strata.cache.disk import DiskCache, Identity
from strata.cache.folder import Folder
from strata.cache.identity import dense_hash, opened_hash
from strata.cache.images import EncodedImages, Parts
from strata.config import Config
from strata.cpu.backend import CpuBackend
from strata.engine.allocator import Allocator
from strata.engine.pipeline import Pipeline
from strata.engine.pipeline_runner import PipelineRunner
from strata.engine.preflight import preflight
from strata.engine.prompt import Prompt, require_processor
from strata.engine.requests import Completion, Request, Update, refuse
from strata.engine.runner import Runner
from strata.engine.scheduler import Scheduler
from strata.engine.sequence import Sequence, SequenceConfig
from strata.engine.stage import StageFiles, StageSpec, load_backend
from strata.errors import (
    ConfigError,
    FatalError,
    NumericsError,
    OutOfMemoryError,
    RequestError,
    StrataError,
)
from strata.formats.gguf import ModelFile
from strata.formats.locate import DEFAULT_MODEL, locate
from strata.formats.progress import Progress, silent
from strata.memory.partition import describe, stream_groups
from strata.ops import Backend, Outcome, Span
from strata.settings import checked
from strata.sizes import format_size
from strata.spec.costs import CostTable, time_costs
from strata.spec.policy import Policy
from strata.spec.speculator import Rules, Speculator
from strata.text.draft_vocabulary import draft_ranges
from strata.vision.decode import Pixels, read_image_file
from strata.vision.image import Image

T = TypeVar("T")

_POOLED_AT_ONCE = 1024  # inputs of one call that are queued together. Each takes memory while it waits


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
        parts = check(self.file)
        self._network, self.tokenizer, self.template = parts.network, parts.tokenizer, parts.template
        self.sampling, self.retrieval = parts.sampling, parts.retrieval
        self.plan, self.stages = parts.plan, parts.stages
        self.image_processor, self.encoder_file = parts.image_processor, parts.encoder_file
        self._stage_files = StageFiles.of(self.file, self.encoder_file, self.config)
        self.vocabulary = self._network.head.outputs
        self.device = describe(self.stages)
        self._draft_ranges = draft_ranges(self.tokenizer, self.vocabulary) if self._network.drafter else ()
        self._progress = progress
        self._backend: Backend | None = None
        self.asleep = False
        self._earlier_uses = 0, 0  # of the experts, before the last sleep
        rules = Rules(
            enabled=self.plan.capacity.drafts > 0,
            head=self._network.drafter is not None,
            min_confidence=self.config.spec_min_p,
            min_match=self.config.suffix_draft,
            fixed=self.config.spec_fixed or self.config.spec_accept == "reject",
        )
        backend = partial(Engine._loaded, weakref.proxy(self))
        self._allocator = Allocator(self.plan, backend)
        self._encoded_images = EncodedImages(lambda tiles: _encode(backend(), tiles), self.plan.encoded_images)
        self._scheduler = Scheduler(
            self._allocator,
            self.plan.capacity.step_rows,
            whole_windows=rules.fixed,
            stages=len(self.stages),
            groups=stream_groups(self.stages),
        )
        costs = CostTable.guess(self.plan.capacity.graph_rows or self.plan.capacity.step_rows)
        self._runner = (PipelineRunner if self.config.pipelined else Runner)(self._allocator, Speculator(rules, costs))
        self._sequences: dict[int, Sequence] = {}
        self._undelivered: list[Update] = []  # until `_take` sorts them into inboxes
        self._step_inbox: list[Update] = []
        self._streamed: dict[int, list[Update]] = {}  # the inbox of each request that a blocking call follows
        self._ids = itertools.count()

    @property
    def fingerprint(self) -> str:
        """With the weights and the token ids, all that the logits depend on."""
        return f"strata-n{numerics.VERSION}-kv-{self.config.kv}{self._network.yarn_suffix}"

    @property
    def busy(self) -> bool:
        """Whether `step` has more to return, or has checkpoints to write to `prompt_cache_dir`."""
        updates = itertools.chain(self._step_inbox, self._undelivered)
        ids = itertools.chain(self._sequences, (update.request_id for update in updates))
        return any(request_id not in self._streamed for request_id in ids) or self._allocator.writing

    @property
    def running(self) -> int:
        return len(self._allocator.running)

    @property
    def waiting(self) -> int:
        return len(self._allocator.waiting)

    @property
    def free_pages(self) -> int:
        """Pages of the KV pool that no request holds, though the prefix cache may be using them."""
        return self._allocator.cache.pages.spare

    def expert_uses(self) -> tuple[int, int]:
        """Hits and misses of the expert cache so far. Both stay 0 on a GPU that holds every expert."""
        hits, misses = self._backend.expert_uses() if self._backend and not self.asleep else (0, 0)
        return self._earlier_uses[0] + hits, self._earlier_uses[1] + misses

    def expert_map(self) -> NDArray[np.bool_]:
        """[layers, experts]: which are in the cache now."""
        if self._backend and not self.asleep:
            return self._backend.expert_map()
        return np.array([[False] * layer.count for layer in self._network.inventory.experts], bool, ndmin=2)

    def load(self) -> None:
        """Load the weights now, and on a GPU compile every kernel that a request can need and time a few steps."""
        self._loaded()

    def sleep(self) -> None:
        """Give the VRAM back until the next step or `load`, or without a GPU the RAM of the decoded weights.

        The experts stay pinned, the kernels stay compiled, and the prefix cache moves to RAM, so waking is quick.
        """
        if self._sequences:
            raise RequestError("The engine cannot sleep while it has requests. Let them end, or cancel them.")
        if self._backend and not self.asleep:
            self._runner.forget()
            self._allocator.vacate()
            self._earlier_uses, self.asleep = self.expert_uses(), True
            self._backend.sleep()
        self.asleep = True

    def read_image(self, source: str | os.PathLike[str] | bytes | Pixels) -> Image:
        """An image for `Request.images`, from a file's path or bytes, or from uint8 RGB pixels [height, width, 3]."""
        processor = require_processor(self.image_processor)
        if isinstance(source, str | os.PathLike):
            source = read_image_file(source)
        if isinstance(source, bytes):
            return processor.read([source], self.plan.max_context)[0]
        return processor.from_pixels(source)

    def expand(self, request: Request) -> list[int]:
        """The prompt's ids as the model reads them, with each image's tokens. Any thread may call this."""
        return Prompt.read(request, self.tokenizer, self.vocabulary, self.image_processor).tokens

    def submit(self, request: Request) -> int:
        """Queue a request and return its id, or raise RequestError."""
        return self.submit_group([request])[0]

    def submit_group(self, requests: Iterable[Request], *, group: int | None = None) -> list[int]:
        """Queue one client's requests, all or none. They take turns with other groups, so many do not crowd out few.

        A group has the number of its first request. Give that as `group` to add to it.
        """
        checked("group", group, int | None, None, RequestError)
        return self._submit(_listed("The group", requests, "a list of strata.Request"), group=group)

    def cancel(self, request_id: int) -> None:
        """End a request now; the next step returns its last update. Does nothing if it has ended."""
        if not isinstance(request_id, int | np.integer):
            refuse("The request's id", request_id, "the number that `submit` returned")
        if seq := self._sequences.get(request_id):
            self._post(seq, seq.end("cancelled"))

    def step(self) -> list[Update]:
        """Run one batch of prefill chunks and decoding tokens, and return what is new."""
        self._advance()
        return self._take(self._step_inbox)

    def stream(self, request: Request) -> Iterator[Update]:
        """Yield one request's updates, and raise its error if it fails. Closing the iterator cancels it.

        Submitted requests advance too, and their updates wait for `step`.
        """
        yield from self._follow({self.submit(request)})

    def generate(self, request: Request) -> Completion:
        """One request's whole answer."""
        return Completion.gather(self.stream(request))

    def generate_many(self, requests: Iterable[Request], *, progress: Progress = silent) -> list[Completion]:
        """The requests' answers, in their order, and each the same as from `generate`. They run as one group.

        All are checked before any starts. One that fails later has its error in `finish`, and the others go on.
        `progress` is called with the number that have ended.
        """
        ids = self._submit(_listed("requests", requests, "a list of strata.Request"), name="requests")
        updates: dict[int, list[Update]] = {request_id: [] for request_id in ids}
        completions: dict[int, Completion] = {}
        with self._following(set(ids)) as followed:
            if ids:
                self.load()  # a model that cannot load is an error of the call, and not of each request in turn
            progress("Generating", 0, len(ids))
            for update in followed:
                updates[update.request_id].append(update)
                if update.finish:
                    if isinstance(update.finish.error, FatalError):
                        raise update.finish.error
                    completions[update.request_id] = Completion.gather(updates.pop(update.request_id))
                    progress("Generating", len(completions), len(ids))
        return [completions[request_id] for request_id in ids]

    def embed(self, inputs: Iterable[str | list[int]], *, dimensions: int | None = None) -> NDArray[np.float32]:
        """[inputs, dimensions]: a vector of length 1 for each text or list of token ids."""
        embedder = self.retrieval.embedder()
        size = embedder.dimensions(dimensions)
        inputs = _listed("inputs", inputs, "a list of texts, or of lists of token ids")
        for index, given in enumerate(inputs):
            if isinstance(given, bytes | Mapping) or not isinstance(given, Iterable):
                refuse(f"inputs[{index}]", given, "text or a list of token ids")
        requests = [*map(embedder.request, inputs)]
        vectors = np.empty((len(requests), size), np.float32)
        for index, row in self._pooled("inputs", requests):
            vectors[index] = embedder.vector(row, size)
        return vectors

    def rerank(self, query: str, documents: Iterable[str], *, instruction: str | None = None) -> list[float]:
        """Each document's relevance to the query, from 0 to 1, in the documents' order."""
        reranker, documents = self.retrieval.reranker(), _listed("documents", documents, "a list of texts")
        texts = {"query": query} | {f"documents[{index}]": text for index, text in enumerate(documents)}
        for name, text in texts.items():
            if not (isinstance(text, str) and text):
                refuse(name, text, "text that is not empty")
        checked("instruction", instruction, str | None, None, RequestError)
        requests = [reranker.request(query, document, instruction) for document in documents]
        scores = {index: reranker.score(row) for index, row in self._pooled("documents", requests)}
        return [scores[index] for index in range(len(requests))]

    def close(self) -> None:
        """Cancel every request, write what the disk lacks, and free the weights. A later step would load them again."""
        try:
            with suppress(StrataError):  # the back end may have failed
                self._allocator.shut_down()
        finally:
            self._allocator.reset()
            self._runner.forget()
            for request_id in list(self._sequences):
                self.cancel(request_id)
            if self._backend:
                self._backend.close()
                self._backend, self._earlier_uses = None, (0, 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _pooled(self, name: str, requests: list[Request]) -> Iterator[tuple[int, NDArray[np.float32]]]:
        """Each request's index and pooled row, as they finish. `name` is what the caller calls its list."""
        context = self.plan.max_context
        for index, request in enumerate(requests):
            if len(request.prompt) == 0:
                raise RequestError(f"{name}[{index}] is empty. Give at least one token.")
            if len(request.prompt) > context:
                raise RequestError(
                    f"{name}[{index}] makes a prompt of {len(request.prompt)} tokens, which exceeds the context window "
                    f"of {context}. Split it, or raise --max-context as far as the model allows."
                )
        for start in range(0, len(requests), _POOLED_AT_ONCE):
            ids = self.submit_group(requests[start : start + _POOLED_AT_ONCE])
            indices = {request_id: index for index, request_id in enumerate(ids, start)}
            for update in self._follow(set(ids)):
                assert update.pooled is not None
                yield indices[update.request_id], update.pooled

    def _submit(self, requests: list[Request], name: str | None = None, group: int | None = None) -> list[int]:
        """Queue a group. With a `name` for the list, an error says which of its requests is at fault."""
        config = SequenceConfig(
            tokenizer=self.tokenizer,
            image_processor=self.image_processor,
            encoded_images=self._encoded_images,
            sampling=self.sampling,
            vocabulary=self.vocabulary,
            context=self.plan.max_context,
            drafts=self.plan.capacity.drafts,
            reject=self.config.spec_accept == "reject",
        )
        seqs: list[Sequence] = []
        try:
            for request in requests:
                if not isinstance(request, Request):
                    refuse("The request", request, "a strata.Request, such as Request(prompt=...)")
                seqs.append(Sequence(next(self._ids), request, config, seqs[-1] if seqs else None))
        except RequestError as error:
            if name:
                raise RequestError(f"{name}[{len(seqs)}]: {error}") from None
            raise
        if group is not None:
            for seq in seqs:
                seq.group = group
        self._enqueue(seqs)
        return [seq.id for seq in seqs]

    def _enqueue(self, seqs: list[Sequence]) -> None:
        for seq in seqs:
            self._sequences[seq.id] = seq
            self._allocator.add(seq)

    def _follow(self, ids: set[int]) -> Iterator[Update]:
        """Step until these requests end, and yield their updates. An error, or closing, cancels the rest of them."""
        with self._following(ids) as updates:
            for update in updates:
                if update.finish and update.finish.error:
                    raise update.finish.error
                yield update

    @contextmanager
    def _following(self, ids: set[int]) -> Iterator[Iterator[Update]]:
        """These requests' updates, which `step` then leaves out. Those that outlast the block are cancelled."""
        inbox: list[Update] = []

        def updates() -> Iterator[Update]:
            while (taken := self._take(inbox)) or not ids.isdisjoint(self._sequences):
                if not taken:
                    self._advance()
                yield from taken
            if not self._sequences:  # there may be no later step to do it in
                self._allocator.flush()

        self._streamed |= dict.fromkeys(ids, inbox)
        try:
            yield updates()
        finally:
            for request_id in ids:
                self.cancel(request_id)
            self._take(inbox)
            for request_id in ids:
                del self._streamed[request_id]

    def _loaded(self) -> Backend:
        if self._backend is None:
            self._allocator.disk = self._allocator.disk or self._open_disk_cache()
            self._backend = self._load()
            if all(stage.site.gpu and stage.site.gpu.is_cuda for stage in self.stages):  # numpy's steps take too long
                self._time_costs(self._backend)
        elif self.asleep:
            self._backend.wake()
        self.asleep = False
        return self._backend

    def _open_disk_cache(self) -> DiskCache | None:
        if not self.config.prompt_cache_dir:
            return None
        if self.plan.prompt_cache is None:
            raise ConfigError("--prompt-cache-dir needs the prefix cache, which --prompt-cache 0 turns off. Keep one.")
        if self.plan.prompt_cache < self.plan.state:
            raise ConfigError(
                f"--prompt-cache-dir needs room in RAM for a checkpoint of {format_size(self.plan.state)}, and the "
                f"prefix cache has {format_size(self.plan.prompt_cache)}. Raise --prompt-cache or --ram."
            )
        folder = Folder(Path(self.config.prompt_cache_dir).expanduser(), self.config.disk_bytes())
        return DiskCache(folder, self.identity(), self._network, self.plan.capacity)

    def identity(self) -> Identity:
        """What another engine must have in common with this one to go on from its states. It hashes the weights."""
        model = f"{opened_hash(self.file, self._progress)} {self.fingerprint}"
        if self.config.spec_accept == "reject" and self._network.drafter:  # the head's KV cache then decides tokens
            model += f" {dense_hash(self._network.draft_inventory)}"
        encoder = opened_hash(self.encoder_file, self._progress) if self.encoder_file else ""
        return Identity(model, encoder)

    def _time_costs(self, backend: Backend) -> None:
        speculator = self._runner.speculator
        if speculator.rules.enabled and not speculator.rules.fixed:
            capacity = min((stage.plan.capacity for stage in self.stages), key=lambda granted: granted.graph_rows)
            table = time_costs(backend, capacity, self.vocabulary, speculator.clock, head=speculator.rules.head)
            speculator.policy = Policy(table)

    def _load(self) -> Backend:
        capacities = [replace(stage.plan.capacity, draft_ranges=self._draft_ranges) for stage in self.stages]
        if not self.config.pipelined:
            return load_backend(self.stages[0].network, capacities[0], self.stages[0].site, self._progress)
        specs = [
            StageSpec.of(self._stage_files, self.file, self.config, stage, capacity)
            for stage, capacity in zip(self.stages, capacities, strict=True)
        ]
        return Pipeline(self.stages, specs, self._progress)

    def _advance(self) -> None:
        """Schedule a step, run it, and confirm its outcomes."""
        try:
            if self._sequences:
                self._loaded()
            if self._allocator.writing:
                self._allocator.write_some()
        except StrataError as error:
            self._fail([*self._sequences.values()], error)
            return
        try:
            step = self._scheduler.next_step()
        except OutOfMemoryError:  # while resuming from the prefix cache, which is now empty: the next step recomputes
            return
        except StrataError as error:  # the prefix cache could not be reached
            self._fail([*self._sequences.values()], error)
            return
        try:
            has_work = step or any(seq.in_flight for seq in self._allocator.running)
            results = self._runner.run(self._loaded(), step, self._fail) if has_work else []
        except StrataError as error:
            self._fail([*step], error)
            return
        except BaseException:  # Ctrl-C too. Recurrent state may be half advanced, so these sequences are recomputed
            self._runner.forget()
            for seq in reversed(step):
                if seq in self._allocator.running:
                    self._allocator.preempt(seq, keep_state=False)
            raise
        try:
            for seq, span, outcome in results:
                self._confirm(seq, span, outcome)
        except StrataError as error:  # from the prefix cache
            self._fail([seq for seq, *_ in results], error)
        except BaseException:  # an outcome cannot be confirmed twice
            for seq, *_ in results:
                if seq.id in self._sequences:
                    self._post(seq, seq.end("cancelled"), keep_state=False)
            raise

    def _confirm(self, seq: Sequence, span: Span, outcome: Outcome) -> None:
        try:
            for update in seq.confirm(span, outcome):
                self._post(seq, update)
        except RequestError as error:  # from its constraint
            self._fail([seq], error)
        if seq.id in self._sequences:
            self._allocator.stepped(seq, outcome.state)

    def _fail(self, seqs: list[Sequence], error: StrataError) -> None:
        for seq in seqs:
            if seq.id in self._sequences:
                self._post(seq, seq.end("error", error))

    def _post(self, seq: Sequence, update: Update, *, keep_state: bool = True) -> None:
        self._undelivered.append(update)
        if update.finish:
            self._allocator.remove(self._sequences.pop(seq.id), keep_state=keep_state and not update.finish.error)
            if isinstance(update.finish.error, NumericsError):  # a NaN shows late, when checkpoints may hold it
                self._allocator.discard_cached(seq)
                self._encoded_images.clear()

    def _take(self, inbox: list[Update]) -> list[Update]:
        """Empty an inbox. Each update is sorted once, so those that wait in other inboxes cost a step nothing."""
        posted, self._undelivered = self._undelivered, []
        for update in posted:
            self._streamed.get(update.request_id, self._step_inbox).append(update)
        taken, inbox[:] = inbox[:], []
        return taken


def _encode(backend: Backend, tiles: Pixels) -> Parts:
    """numpy needs minutes for a large image, so other sequences take steps between its parts. A GPU is soon done."""
    if isinstance(backend, CpuBackend):
        return (yield from backend.encode_in_parts(tiles))
    return backend.encode(tiles)


def _listed(name: str, given: Iterable[T], expected: str) -> list[T]:
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        refuse(name, given, expected)
    return list(given)
