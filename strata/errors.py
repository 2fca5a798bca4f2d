"""The errors that users can cause. Each message is one line: what was found, what was needed and what to do."""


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
