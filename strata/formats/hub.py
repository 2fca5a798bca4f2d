"""Fetch models from the Hugging Face Hub into its usual cache."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
)
from huggingface_hub.utils.tqdm import tqdm

from strata.errors import NO_ROOM, ModelError
from strata.formats.atomic import unwinding_on_signals
from strata.formats.catalog import choose_model, list_models, on_offer
from strata.formats.checkpoint import INDEX, Checkpoint
from strata.formats.families import family_of
from strata.formats.progress import Progress

_LISTING_TIMEOUT_SECONDS = 30
_SETTINGS_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    INDEX,
)

Chooser = Callable[[Iterable[str], str, str], list[str]]
"""Picks the shards that a quantization means among the files of a repository, as `choose_model` does."""


def fetch_gguf(repo: str, quant: str, progress: Progress, choose: Chooser = choose_model) -> Path:
    """The first shard of one quantization. If all its shards were fetched before, the network is not used."""
    for snapshot in _snapshots(repo):
        with suppress(ModelError):
            shards = choose((path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")), quant, repo)
            if all((snapshot / shard).is_file() for shard in shards):
                return snapshot / shards[0]
    revision = Revision.latest(repo)
    return revision.download(choose(revision.sizes, quant, repo), f"Downloading {repo}:{quant}", progress)[0]


def fetch_checkpoint(repo: str, progress: Progress) -> Path:
    """The folder of a checkpoint: the latest, or one fetched before if the Hub does not answer."""
    try:
        revision = Revision.latest(repo)
    except ModelError:
        if complete := next(filter(_holds_checkpoint, _snapshots(repo)), None):
            return complete
        raise

    if "config.json" not in revision.sizes or not any(
        fnmatchcase(file, "model*.safetensors") for file in revision.sizes
    ):
        if models := list_models(revision.sizes):
            raise ModelError(f"{repo} holds GGUF models. Give {repo}:QUANT, where QUANT is one of {on_offer(models)}.")
        raise ModelError(f"{repo} holds neither a safetensors checkpoint nor a GGUF model. Choose another repository.")

    # The small files come first, so that a model that cannot be converted is refused before its weights are fetched.
    settings = [file for file in _SETTINGS_FILES if file in revision.sizes]
    checkpoint = Checkpoint(revision.download(settings, f"Downloading the settings of {repo}", progress)[0].parent)
    family_of(checkpoint.settings("config.json"))
    checkpoint.require("tokenizer.json")
    weights = ["model.safetensors"]
    if weights[0] not in revision.sizes:
        weights = [path.name for path in checkpoint.weight_files()]
    revision.download(weights, f"Downloading {repo}", progress)
    return checkpoint.folder


@dataclass(frozen=True, slots=True)
class Revision:
    """One commit of a repository, so that all files match even if it changes during a download."""

    repo: str
    commit: str | None
    sizes: dict[str, int]

    @classmethod
    def latest(cls, repo: str) -> "Revision":
        with _explaining(repo, f"{repo} is not a local path or a cached model, and Hugging Face did not provide it"):
            info = huggingface_hub.model_info(repo, files_metadata=True, timeout=_LISTING_TIMEOUT_SECONDS)
        return cls(repo, info.sha, {file.rfilename: file.size or 0 for file in info.siblings or ()})

    def download(self, files: Sequence[str], label: str, progress: Progress) -> list[Path]:
        self._require(files)
        meter = _Meter(progress, label, {file: self.sizes[file] for file in files})
        paths = []
        for file in files:
            with unwinding_on_signals(), _explaining(self.repo, f"The download of {file} from {self.repo} failed"):
                path = huggingface_hub.hf_hub_download(
                    self.repo, file, revision=self.commit, tqdm_class=meter.bar(file)
                )
            paths.append(Path(path))
            _remove_leftovers(paths[-1])
            size = paths[-1].stat().st_size
            meter.record(file, size, size)
        return paths

    def read(self, file: str, span: range, chunk_bytes: int) -> Iterator[bytes]:
        """Stream some bytes of a file past the cache, in pieces of which only the last may be shorter.

        A connection that breaks is opened again where it left off, provided that it brought at least one piece.
        """
        self._require([file])
        done = span.start
        with _explaining(self.repo, f"The download of {file} from {self.repo} failed"):
            while (start := done) < span.stop:
                try:
                    for piece in self._request(file, range(start, span.stop), chunk_bytes):
                        if len(piece) != min(chunk_bytes, span.stop - done):
                            break
                        done += len(piece)
                        yield piece
                except Exception:  # the HTTP client differs between versions of huggingface_hub
                    if done == start:
                        raise
                if done == start:
                    raise EOFError(f"the server did not send bytes {start} to {span.stop - 1}")

    def _request(self, file: str, span: range, chunk_bytes: int) -> Iterator[bytes]:
        url = huggingface_hub.hf_hub_url(self.repo, file, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes={span.start}-{span.stop - 1}", "Accept-Encoding": "identity"}
        with http_stream_backoff("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as response:
            hf_raise_for_status(response)
            if not response.headers.get("Content-Range", "").startswith(f"bytes {span.start}-"):
                raise ModelError(
                    f"The server of {self.repo} does not send parts of {file}. "
                    "Download the checkpoint and give its folder, or use a GGUF file."
                )
            yield from response.iter_bytes(chunk_bytes)

    def _require(self, files: Iterable[str]) -> None:
        if missing := [file for file in files if file not in self.sizes]:
            raise ModelError(f"{self.repo} lacks {missing[0]}, so its model is incomplete. Choose another one.")


class _Meter:
    """Joins the Hub client's progress bars, one or two to a file, into one job's reports."""

    def __init__(self, progress: Progress, label: str, sizes: dict[str, int]) -> None:
        self.progress = progress
        self.label = label
        self.sizes = sizes
        self.received = dict.fromkeys(sizes, 0)

    def record(self, file: str, received: int, size: int) -> None:
        self.sizes[file] = self.sizes[file] or size  # mirrors may leave sizes out of a listing
        self.received[file] = min(max(self.received[file], received), self.sizes[file])
        self.progress(self.label, sum(self.received.values()), sum(self.sizes.values()))

    def bar(self, file: str) -> type[tqdm]:
        meter = self

        class Bar(tqdm):
            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]

            def update(self, n: float | None = 1) -> None:
                self.n += int(n or 0)
                meter.record(file, self.n, self.total or 0)

        return Bar


def _remove_leftovers(path: Path) -> None:
    """Killed downloads of a file that is now whole. The Hub's client neither resumes nor removes them."""
    with suppress(OSError):
        blob = path.parent / path.readlink()
        for leftover in blob.parent.glob(f"{blob.name}*.incomplete"):
            leftover.unlink()


def _snapshots(repo: str) -> list[Path]:
    """The cached commits of a repository, newest first. Each holds only the files that were fetched."""
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots")
    return sorted(snapshots.glob("*/"), key=lambda folder: folder.stat().st_mtime, reverse=True)


def _holds_checkpoint(folder: Path) -> bool:
    with suppress(ModelError):
        files = [folder / "config.json", folder / "tokenizer.json", *Checkpoint(folder).weight_files()]
        return all(file.is_file() for file in files)
    return False


@contextmanager
def _explaining(repo: str, failure: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except errors.GatedRepoError as error:
        raise ModelError(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then run `hf auth login`."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelError(
            f"{repo} is neither a local path nor a Hugging Face repository that you can read. "
            "Check the spelling; for a private repository, run `hf auth login`."
        ) from error
    except errors.OfflineModeIsEnabled as error:
        raise ModelError(f"{failure}, because HF_HUB_OFFLINE is set. Unset it to download the model.") from error
    except Exception as error:  # the HTTP and Xet clients have no base class in common
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            remedy = f"Make room in {constants.HF_HUB_CACHE}, or set HF_HUB_CACHE to a folder that you can write"
        else:
            remedy = "Check the name and the connection, and try again"
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise ModelError(f"{failure} ({cause}). {remedy}.") from error
