"""Fetch a model from the Hugging Face Hub: its headers first, and its weights only if those pass every check."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from strata.errors import ModelError, StrataError
from strata.formats.checkpoint import INDEX, MODULES, POOLING_FOLDERS, TOOL_TEMPLATE, Checkpoint, SourceTensor, gather
from strata.formats.disk import DiskSpace, require_disk_space
from strata.formats.gguf import Check, ModelFile
from strata.formats.header import read_header
from strata.formats.hub import cache as hub_cache
from strata.formats.hub.cache import CachedFile
from strata.formats.hub.catalog import choose_model, list_models, on_offer
from strata.formats.hub.client import DownloadError, Revision
from strata.formats.hub.tensors import list_remote_tensors
from strata.formats.progress import Progress

_SETTINGS_FILES = (  # as shell patterns
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    TOOL_TEMPLATE,
    INDEX,
    MODULES,
    f"{POOLING_FOLDERS}/config.json",
)

ShardChooser = Callable[[Iterable[str], str, str], list[str]]
"""Picks the shards that a quantization means among the files of a repository, as `choose_model` does."""


def fetch_gguf(repo: str, quant: str, progress: Progress, check: Check, choose: ShardChooser = choose_model) -> Path:
    """The first shard of one quantization. If all its shards were fetched before, the network is not used."""
    for snapshot in hub_cache.snapshots(repo):
        with suppress(ModelError):
            shards = choose((path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")), quant, repo)
            is_whole = all((snapshot / shard).is_file() for shard in shards)
            if is_whole and not (choose is choose_model and is_lone_head(snapshot / shards[0])):
                return snapshot / shards[0]
    revision = Revision.latest(repo)
    hub_cache.remove_outdated(revision)
    files = _files(revision, choose(revision.listing, quant, repo), progress)
    with _discarding_if_refused(files):
        headers = {
            file.remote.path: read_header(file.header, file.remote.size, str(file.remote.path))
            for file in _with_progress(repo, files, progress)
        }
        header_only = ModelFile.from_headers(headers)
        require_disk_space(hub_cache.space_needed(files))
        check(header_only)
    hub_cache.download(files, f"Downloading {repo}:{quant}", progress)
    return files[0].path


def fetch_checkpoint(
    repo: str,
    progress: Progress,
    check: Check,
    out: Path,
    check_config: Callable[[Checkpoint], object],
    preview: Callable[[Checkpoint, Path], ModelFile],
) -> Path:
    """The folder of a checkpoint that is to be converted to `out`: the latest, or a cached one if the Hub is down.

    The converter supplies `check_config`, and `preview`, which gives the header-only model that it would write.
    """
    try:
        revision = Revision.latest(repo)
    except ModelError:
        if complete := cached_checkpoint(repo):
            return complete
        raise

    listing, folder = revision.listing, hub_cache.snapshot_of(revision)
    if "config.json" not in listing or not any(map(is_weights_file, listing)):
        if models := list_models(listing):
            raise ModelError(f"{repo} holds GGUF models. Give {repo}:QUANT, where QUANT is one of {on_offer(models)}.")
        raise ModelError(f"{repo} holds neither a safetensors checkpoint nor a GGUF model. Choose another repository.")
    hub_cache.remove_outdated(revision)
    settings = [*filter(is_settings_file, listing)]
    hub_cache.download(_files(revision, settings, progress), f"Downloading the settings of {repo}", progress)
    check_config(Checkpoint(folder))

    names = ["model.safetensors"]
    if names[0] not in listing:
        names = [str(path).removeprefix(f"{folder}/") for path in Checkpoint(folder).weight_files()]
    files = _files(revision, names, progress)
    with _discarding_if_refused(files):
        tensors = gather(
            SourceTensor(tensor.name, file.path, tensor.shape)
            for file in _with_progress(repo, files, progress)
            for tensor in list_remote_tensors(file.remote, file.header)
        )
        header_only = preview(_ListedCheckpoint(folder, tensors), Path(repo))
        remedy = "convert to another disk (STRATA_CACHE)"
        conversion = DiskSpace("its conversion", header_only.weight_bytes, out.parent, remedy)
        require_disk_space(hub_cache.space_needed(files), conversion)
        check(header_only)
    hub_cache.download(files, f"Downloading {repo}", progress)
    return folder


def is_lone_head(path: Path) -> bool:
    """Whether a file that mentions MTP lacks a model's first layer. Models that hold their head have such names too."""
    with suppress(ModelError):
        return "MTP" in path.name.upper() and not any(
            name.startswith("blk.0.") for name in ModelFile.open(path).tensors
        )
    return False


def is_weights_file(name: str) -> bool:
    return fnmatchcase(name, "model*.safetensors")


def is_settings_file(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _SETTINGS_FILES)


def cached_checkpoint(repo: str) -> Path | None:
    """The folder of the newest checkpoint that was downloaded whole."""
    return next(filter(_holds_checkpoint, hub_cache.snapshots(repo)), None)


@dataclass(frozen=True, slots=True)
class _ListedCheckpoint(Checkpoint):
    """A checkpoint whose settings are on disk, and whose tensors are known from their files' headers alone."""

    listed: Mapping[str, SourceTensor]

    def tensors(self) -> dict[str, SourceTensor]:
        return dict(self.listed)


def _files(revision: Revision, names: Iterable[str], progress: Progress) -> list[CachedFile]:
    return [CachedFile(revision.file(name), progress) for name in names]


def _with_progress(repo: str, files: Sequence[CachedFile], progress: Progress) -> Iterator[CachedFile]:
    """Yield the files and report each one, since reading the headers of a hundred shards takes a while."""
    label = f"Checking the files of {repo}"
    for done, file in enumerate(files):
        progress(label, done, len(files))
        yield file
    progress(label, len(files), len(files))


@contextmanager
def _discarding_if_refused(files: Sequence[CachedFile]) -> Iterator[None]:
    """Remove a refused model's cached headers. If one arrived damaged, it would fail every later attempt too."""
    try:
        yield
    except DownloadError:
        raise
    except StrataError:
        for file in files:
            file.discard_header()
        raise


def _holds_checkpoint(folder: Path) -> bool:
    with suppress(ModelError):
        files = [folder / "config.json", folder / "tokenizer.json", *Checkpoint(folder).weight_files()]
        return all(file.is_file() for file in files)
    return False
