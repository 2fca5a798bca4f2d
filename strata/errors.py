"""The errors that users can cause. Each message is one line: what was found, what was needed and what to do."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS)  # errors that another folder would avoid


class StrataError(Exception):
    """Base of every error whose message is meant for the user."""


class ModelError(StrataError):
    """A model cannot be found, fetched, converted or read, or is of a kind that Strata does not run."""


class ConfigError(StrataError):
    """A setting is out of range, or the settings together do not fit the machine."""


class RequestError(StrataError):
    """A prompt, a conversation or a request's options cannot be served."""


class NumericsError(StrataError):
    """The arithmetic met a non-finite value, or the process cannot do IEEE arithmetic."""


class OutOfMemoryError(ConfigError):
    """Memory that the plan counted on was refused. The same work may succeed later."""


class StageLostError(StrataError):
    """The process or the machine of one of a model's stages is gone. The same work may succeed once it is back."""


class UnavailableError(StrataError):
    """No replica can take a request at present. The same request may succeed later."""


class FatalError(StrataError):
    """No later request can be served either, as after a CUDA error. The program should end."""


class ModelChangedError(ModelError, FatalError):
    """A model's file was written to while it was in use."""


def one_line(text: str) -> str:
    """Text from outside Strata, made short and safe to print on a terminal."""
    return "".join(char if char.isprintable() else " " for char in text[:300])


@contextmanager
def ram_errors() -> Iterator[None]:
    """Explain a refusal of host memory, in any of the forms that Python gives it."""
    try:
        yield
    except (MemoryError, OSError, RuntimeError) as error:
        refused = getattr(error, "errno", None) == errno.ENOMEM or str(error) == "can't start new thread"
        if not (refused or isinstance(error, MemoryError)):
            raise
        raise out_of_ram() from error


@contextmanager
def read_errors(path: object, kind: type[StrataError] = ModelError) -> Iterator[None]:
    """Explain a failure to read a file that the user named, or one in a folder that they named."""
    try:
        yield
    except OSError as error:
        advice = "Check the path and its permissions."
        raise kind(f"{error.filename or path} cannot be read: {error.strerror or error}. {advice}") from error


@contextmanager
def write_errors(path: object, kind: type[StrataError] = ConfigError) -> Iterator[None]:
    """Explain a failure to write a file that the user named."""
    try:
        yield
    except OSError as error:
        advice = "Check the folder's permissions and free space."
        raise kind(f"{path} cannot be written: {error.strerror}. {advice}") from error


def out_of_ram() -> OutOfMemoryError:
    return OutOfMemoryError("The system ran out of memory. Close other programs, or lower --ram or --prefill.")
