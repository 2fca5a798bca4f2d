"""List a repository on the Hugging Face Hub, and read byte ranges of its files over a link that may fail.

The Hub's client supplies the URLs, the token and the session, which drops the token at a redirect to another host. Its
downloader is not used: it starts again from nothing after an interruption, and checks no hash.
"""

import hashlib
import queue
import re
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub import constants, errors, get_session, hf_raise_for_status
from huggingface_hub.hf_api import RepoSibling
from huggingface_hub.utils import build_hf_headers, parse_ratelimit_headers  # type: ignore[attr-defined]

from strata.errors import ModelError, one_line

_CONNECTIONS = 8
_LISTING_TIMEOUT_SECONDS = 30
_PATIENCE_SECONDS = 30  # without a byte on any connection, before a download gives up
_MIN_ATTEMPTS = 3
_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.5, 8
_MAX_THROTTLE_SECONDS = 600  # the Hub's rate limits last five minutes
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_RESUME = "Check the connection and try again: what has arrived is kept"

T = TypeVar("T")


class DownloadError(ModelError):
    """A download failed. The model itself may be fine."""


class NoRangesError(DownloadError):
    """The server sends files only from their start, as some mirrors do."""


@dataclass(frozen=True, slots=True)
class RemoteFile:
    """`checksum` is the SHA-256 of a large file and Git's SHA-1 of a small one. A mirror may give any other name."""

    repo: str
    commit: str
    name: str
    size: int
    checksum: str

    @property
    def path(self) -> Path:
        """For messages."""
        return Path(self.repo, self.name)

    def new_digest(self) -> "hashlib._Hash | None":
        """A hash that gives `checksum` once it is fed the file."""
        if re.fullmatch("[0-9a-f]{64}", self.checksum):
            return hashlib.sha256()
        if re.fullmatch("[0-9a-f]{40}", self.checksum):
            return hashlib.sha1(b"blob %d\0" % self.size, usedforsecurity=False)
        return None

    def first_bytes(self, count: int) -> bytes:
        return b"".join(piece for _, piece in self.read([range(min(count, self.size))]))

    def read(self, spans: Sequence[range]) -> Generator[tuple[int, bytes], None, None]:
        """Pieces of the spans, with their offsets. Spans are fetched in parallel, and each arrives in order."""
        retries, waiting = _Retries(), queue.SimpleQueue[range]()
        arrived = queue.Queue[tuple[int, bytes] | Exception | None](8 * _CONNECTIONS)
        for span in spans:
            waiting.put(span)

        def work() -> None:
            try:
                while not retries.cancelled.is_set():
                    for piece in self._stream(waiting.get_nowait(), retries):
                        arrived.put(piece)
            except queue.Empty:
                arrived.put(None)
            except Exception as error:
                arrived.put(error)

        # Nobody joins these threads, so Ctrl-C does not wait for a socket that has gone silent.
        working = min(len(spans), _CONNECTIONS)
        for _ in range(working):
            threading.Thread(target=work, daemon=True).start()
        try:
            with _as_download_error(self.repo, f"The download of {self.name} from {self.repo} failed", _RESUME):
                while working:
                    if isinstance(item := arrived.get(), Exception):
                        raise item
                    if item is None:
                        working -= 1
                    else:
                        yield item
        finally:
            retries.cancelled.set()
            with suppress(queue.Empty):
                while True:  # a thread may be waiting for room in the queue
                    arrived.get_nowait()

    def _stream(self, span: range, retries: "_Retries") -> Iterator[tuple[int, bytes]]:
        """One span. A connection that breaks is opened again where it left off."""
        offset, failures = span.start, 0
        while offset < span.stop and not retries.cancelled.is_set():
            start = offset
            try:
                for piece in self._request(range(start, span.stop)):
                    if retries.cancelled.is_set():
                        return
                    yield offset, piece
                    offset, failures, retries.last_success = offset + len(piece), 0, time.monotonic()
            except Exception as error:  # the HTTP client differs between versions of huggingface_hub
                if offset == start:
                    failures += 1
                    retries.pause_or_raise(error, failures)

    def _request(self, span: range) -> Iterator[bytes]:
        url = huggingface_hub.hf_hub_url(self.repo, self.name, revision=self.commit)
        wanted = f"{span.start}-{span.stop - 1}"
        headers = build_hf_headers() | {"Range": f"bytes={wanted}", "Accept-Encoding": "identity"}
        with get_session().stream("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as response:
            hf_raise_for_status(response)
            self._check_range(response.headers, span.start)
            left = len(span)
            for piece in filter(None, response.iter_bytes()):
                if len(piece) > left:  # a server that ignores ranges goes on to the end of the file
                    yield piece[:left]
                    return
                left -= len(piece)
                yield piece
        if left:
            raise EOFError(f"the server did not send bytes {wanted}")

    def _check_range(self, headers: Mapping[str, str], start: int) -> None:
        if sent := re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", headers.get("Content-Range", "")):
            first, size = int(sent[1]), sent[2]
        else:
            first, size = 0, "*" if "Content-Encoding" in headers else headers.get("Content-Length", "*")
        if size not in ("*", str(self.size)):
            raise DownloadError(
                f"{self.path} is listed with {self.size} bytes, but the server sends a file of {size[:20]}. "
                "Check HF_ENDPOINT and any proxy, and try again."
            )
        if first != start:
            raise NoRangesError(
                f"The server of {self.repo} does not send parts of {self.name}. Try again without HF_ENDPOINT or a "
                "proxy, or download the model by other means and give its path."
            )


@dataclass(frozen=True, slots=True)
class Revision:
    """One commit of a repository, so that all files match even if it changes during a download."""

    repo: str
    commit: str
    listing: Mapping[str, RepoSibling]

    @classmethod
    def latest(cls, repo: str) -> "Revision":
        failure = f"{repo} is not a local path or a cached model, and Hugging Face did not provide it"
        with _as_download_error(repo, failure, "Check the name and the connection, and try again"):
            info = _retrying(
                lambda: huggingface_hub.model_info(repo, files_metadata=True, timeout=_LISTING_TIMEOUT_SECONDS)
            )
        listing = {file.rfilename: file for file in info.siblings or ()}
        return cls(repo, _plain_name(info.sha, f"the commit of {repo}"), listing)

    def file(self, name: str) -> RemoteFile:
        if not (listed := self.listing.get(name)):
            raise ModelError(f"{self.repo} lacks {one_line(name)}, so its model is incomplete. Choose another one.")
        for step in name.split("/"):
            _plain_name(step, f"a name in {self.repo}")
        size, checksum = listed.size, listed.lfs.sha256 if listed.lfs else listed.blob_id
        if size is None or checksum is None:  # mirrors list only names
            url = huggingface_hub.hf_hub_url(self.repo, name, revision=self.commit)
            with _as_download_error(self.repo, f"The download of {name} from {self.repo} failed", _RESUME):
                found = _retrying(lambda: huggingface_hub.get_hf_file_metadata(url))
                if found.size is None:
                    raise ValueError("the server does not tell its size")
            size, checksum = found.size, found.etag
        return RemoteFile(self.repo, self.commit, name, size, _plain_name(checksum, f"the checksum of {name}"))


class _Retries:
    """When the connections of one download try again, and when they give up."""

    def __init__(self) -> None:
        self.cancelled = threading.Event()
        self.last_success = time.monotonic()
        self._announced_until = 0.0  # all connections are throttled at once, and one warning is enough

    def pause_or_raise(self, error: Exception, failures: int) -> None:
        """Wait before the next attempt, or give up. `failures` counts those in a row on one connection."""
        response = getattr(error, "response", None)
        permanent = response is not None and response.status_code not in _TRANSIENT_STATUSES
        if permanent or isinstance(error, ModelError | errors.OfflineModeIsEnabled):
            raise error
        if failures >= _MIN_ATTEMPTS and time.monotonic() - self.last_success > _PATIENCE_SECONDS:
            raise error
        pause = min(_FIRST_PAUSE_SECONDS * 2 ** min(failures - 1, 16), _MAX_PAUSE_SECONDS)
        if response is not None and (asked := _retry_after(response)) is not None:
            if asked > _MAX_THROTTLE_SECONDS:
                raise error
            pause = max(asked, _FIRST_PAUSE_SECONDS)
            if pause > _MAX_PAUSE_SECONDS and (now := time.monotonic()) > self._announced_until:
                self._announced_until = now + pause
                warnings.warn(f"Hugging Face asks for a pause, so the download waits {pause} seconds.", stacklevel=1)
        self.cancelled.wait(pause)


def _retry_after(response: Any) -> int | None:
    """The seconds that a server wants between this request and the next."""
    if (limit := parse_ratelimit_headers(response.headers)) and limit.remaining == 0:
        return limit.reset_in_seconds
    seconds = response.headers.get("Retry-After", "")
    return int(seconds) if re.fullmatch("[0-9]{1,9}", seconds) else None


def _retrying(request: Callable[[], T]) -> T:
    """Retry while the Hub is busy. Without a connection this fails at once, so that a cached model can be used."""
    retries, failures = _Retries(), 0
    while True:
        try:
            return request()
        except errors.HfHubHTTPError as error:
            failures += 1
            retries.pause_or_raise(error, failures)


def _plain_name(name: str | None, what: str) -> str:
    """A name from the server that becomes the name of a file, and so must not lead to another folder."""
    if not name or name in (".", "..") or "/" in name or not name.isprintable():
        raise DownloadError(f"The server gives {one_line(repr(name))} as {what}. Check HF_ENDPOINT.")
    return name


@contextmanager
def _as_download_error(repo: str, failure: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except errors.GatedRepoError as error:
        raise DownloadError(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then run `hf auth login`."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise DownloadError(
            f"{repo} is neither a local path nor a Hugging Face repository that you can read. "
            "Check the spelling; for a private repository, run `hf auth login`."
        ) from error
    except errors.OfflineModeIsEnabled as error:
        raise DownloadError(f"{failure}, because HF_HUB_OFFLINE is set. Unset it to download the model.") from error
    except Exception as error:
        if (response := getattr(error, "response", None)) is None:
            cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        else:  # the error's text has a signed URL, which is as secret as a token
            cause = f"{response.status_code} {response.reason_phrase}"
            if response.status_code == 429:
                remedy = "Try again later, or run `hf auth login` for a higher rate limit. What has arrived is kept"
        raise DownloadError(f"{failure} ({one_line(cause)}). {remedy}.") from error
