"""What runs in a stage's own process, on this machine or on another: it loads its layers and serves the pipeline."""

import hashlib
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from strata import numerics
from strata.config import Config
from strata.cpu.backend import CpuBackend
from strata.cpu.workers import available_cores
from strata.errors import ModelError
from strata.formats.gguf import ModelFile
from strata.formats.heads import canonical, with_head
from strata.formats.progress import Progress
from strata.mapping import in_memory
from strata.memory.machine import DeviceInfo, find_devices, free_ram
from strata.memory.partition import Stage
from strata.models import read_network
from strata.models.yarn import with_rope_scale
from strata.ops import Capacity, Inventory, Network, Outcome, Proposal, Residual, Span, StageBackend, Store
from strata.ops.state import Scope

T = TypeVar("T")

_POLL_SECONDS = 0.1  # between two reports of a stage that is loading


def load_backend(network: Network, capacity: Capacity, site: DeviceInfo, progress: Progress) -> StageBackend:
    if not site.gpu:
        return CpuBackend(network, capacity, progress)
    from strata.gpu.backend import GpuBackend

    return GpuBackend(network, capacity, site.gpu, progress)


class StageFiles(NamedTuple):
    """Absolute paths, since a program may change its folder between opening a model and loading it."""

    model: Path
    encoder: Path | None
    head: Path | None  # if --mtp is a local path

    @classmethod
    def of(cls, file: ModelFile, encoder: ModelFile | None, config: Config) -> Self:
        head = None
        if config.mtp and os.path.exists(local := os.path.expanduser(config.mtp)):  # noqa: PTH110, PTH111
            head = Path(local).absolute()
        return cls(file.paths[0].absolute(), encoder.paths[0].absolute() if encoder else None, head)


@dataclass(frozen=True, slots=True, kw_only=True)
class StageSpec:
    """All that a process needs to load a stage. The paths are those of the engine's machine, whose home is `home`."""

    model: Path
    encoder: Path | None  # of a first stage that takes images
    home: Path
    config: Config
    device: str
    layers: range
    capacity: Capacity
    digest: str

    @classmethod
    def of(cls, files: StageFiles, file: ModelFile, config: Config, stage: Stage, capacity: Capacity) -> Self:
        return cls(
            model=files.model,
            encoder=files.encoder if stage.network.opens else None,
            home=Path.home(),
            config=replace(config, mtp=files.head) if files.head else config,
            device=stage.site.name.partition("@")[0],
            layers=stage.network.layers,
            capacity=capacity,
            digest=_digest(file, stage.network),
        )

    def open(self) -> Network:
        """The stage, from this machine's copy of the model. A copy that differs would silently give other logits."""
        file = headed = ModelFile.open(self._here(self.model))
        if self.config.uses_head:
            head = self._here(self.config.mtp) if isinstance(self.config.mtp, Path) else self.config.mtp
            headed = with_head(file, head) if head else canonical(file)
        encoder = ModelFile.open(self._here(self.encoder)) if self.encoder else None
        headed = with_rope_scale(headed, self.config)
        network = read_network(headed, drafting=self.config.uses_head, encoder_file=encoder)
        if self.layers.stop > len(network.layers) or _digest(file, network.stage(self.layers)) != self.digest:
            raise ModelError(
                f"{file.paths[0]} is not the model that the engine opened, or has another draft head or encoder. "
                "Give every machine the same files and the same version of Strata."
            )
        return network.stage(self.layers)

    def _here(self, path: Path) -> Path:
        """The same path, or else the same place in this machine's home folder."""
        if os.path.exists(path) or not path.is_relative_to(self.home):  # noqa: PTH110 (Path.exists may raise)
            return path
        return Path.home() / path.relative_to(self.home)


class Survey(NamedTuple):
    devices: list[DeviceInfo]
    free_ram: int
    cores: int


class Loading(NamedTuple):
    """How far each job of a load has come, as (done, total) by its label."""

    jobs: dict[str, tuple[int, int]]
    finished: bool
    warnings: list[str]


class ExpertStats(NamedTuple):
    hits: int
    misses: int
    held: NDArray[np.bool_]


class StageServer:
    """Its methods are called one at a time, in the order in which the pipeline submitted them.

    The back end has a thread of its own, since CUDA binds a context to a thread, and `loading` must answer meanwhile.
    """

    _backend: StageBackend
    _load: Future[None]

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "strata-stage")
        self._jobs: dict[str, tuple[int, int]] = {}
        self._warnings: list[str] = []
        self._uncounted = ExitStack()

    def survey(self, devices: Sequence[str]) -> Survey:
        """What this machine has to offer."""
        return Survey(find_devices(Config(devices=",".join(devices))), free_ram(), available_cores())

    def start_loading(self, spec: StageSpec) -> None:
        def report(label: str, done: int, total: int) -> None:
            self._jobs[label] = done, total

        def load() -> None:
            with warnings.catch_warnings(action="ignore"):  # the engine has warned of all that is in the files
                network = spec.open()
            with warnings.catch_warnings(record=True) as caught:
                (site,) = find_devices(Config(devices=spec.device))
                self._backend = load_backend(network, spec.capacity, site, report)
            self._warnings = [str(warning.message) for warning in caught if warning.category is UserWarning]

        self._load = self._thread.submit(load)

    def loading(self) -> Loading:
        """Waits a moment for the load, and raises its error."""
        if finished := bool(wait([self._load], _POLL_SECONDS).done):
            self._load.result()
        return Loading(dict(self._jobs), finished, self._warnings)

    def ping(self) -> None:
        """Only shows that the process still answers."""

    def carry(self, spans: Sequence[Span], residual: Residual | None) -> Residual:
        return self._run(lambda: self._backend.carry(spans, _writable(residual)))

    def finish(self, spans: Sequence[Span], residual: Residual | None) -> list[Outcome]:
        """In place of `carry`, on the last stage."""

        def step() -> list[Outcome]:
            forward = self._backend.launch(spans, residual=_writable(residual))
            return self._backend.sample(forward, spans).result()

        return self._run(step)

    def draft(self, spans: Sequence[Span], length: int) -> list[list[Proposal]]:
        return self._run(lambda: self._backend.draft(spans, length).result())

    def encode(self, tiles: NDArray[np.uint8]) -> NDArray[np.float32]:
        return self._run(lambda: self._backend.encode(tiles))

    def save(self, scope: Scope, index: int) -> NDArray[np.uint8]:
        return self._run(lambda: self._store(scope).save(index))

    def load(self, scope: Scope, index: int, data: NDArray[np.uint8]) -> None:
        self._run(lambda: self._store(scope).load(index, np.require(data, requirements="W")))

    def expert_stats(self) -> ExpertStats:
        return self._run(lambda: ExpertStats(*self._backend.expert_uses(), self._backend.expert_map()))

    def stop_counting(self) -> None:
        self._run(lambda: self._uncounted.enter_context(self._backend.uncounted()))

    def resume_counting(self) -> None:
        self._run(self._uncounted.close)

    def sleep(self) -> None:
        self._run(self._backend.sleep)

    def wake(self) -> None:
        self._run(self._backend.wake)

    def close(self) -> None:
        self._run(self._backend.close)

    def _store(self, scope: Scope) -> Store:
        return self._backend.pages if scope == "page" else self._backend.states

    def _run(self, work: Callable[[], T]) -> T:
        return self._thread.submit(work).result()


def _writable(residual: Residual | None) -> Residual | None:
    """Ray hands over arrays in its shared memory, which is read-only."""
    return None if residual is None else np.require(residual, requirements="W")


def _digest(file: ModelFile, network: Network) -> str:
    """Of the model's settings and of a sample of the stage's weights. It tells models apart, but finds no damage."""
    settings = [(key, value) for key, value in file.metadata.items() if not key.startswith("tokenizer.")]
    digest = hashlib.sha256(repr((numerics.VERSION, settings)).encode())
    for sample in _samples(network.inventory):
        digest.update(sample)
    for sample in _samples(network.encoder.inventory) if network.encoder else ():
        digest.update(sample)
    return digest.hexdigest()


def _samples(inventory: Inventory) -> Iterator[bytes]:
    """Every small weight, and the middle row of every large one."""
    yield from (vector.values.tobytes() for vector in inventory.vectors)
    experts = [matrix for layer in inventory.experts for matrix in (layer.gate_up, layer.down)]
    for matrix in (*inventory.tables, *inventory.matrices, *experts):
        for tensor in matrix.parts:
            middle = tuple(size // 2 for size in tensor.data.shape[:-1])
            yield tensor.type.name.encode() + in_memory(tensor.data[middle]).tobytes()
