"""Strata: an LLM engine whose logits depend on the weights, the KV format and the token ids alone."""

from importlib import import_module
from typing import TYPE_CHECKING

from strata.errors import ConfigError, FatalError, ModelError, NumericsError, RequestError, StrataError

if TYPE_CHECKING:
    from strata.engine.api import (
        Choice,
        Completion,
        Config,
        Constraint,
        Engine,
        Finish,
        Request,
        Sampling,
        Timings,
        Update,
    )

__all__ = [
    "Choice",
    "Completion",
    "Config",
    "ConfigError",
    "Constraint",
    "Engine",
    "FatalError",
    "Finish",
    "ModelError",
    "NumericsError",
    "Request",
    "RequestError",
    "Sampling",
    "StrataError",
    "Timings",
    "Update",
]


def __getattr__(name: str) -> object:
    """Import the engine on first use, so that `strata --help` stays quick."""
    if name in __all__:
        return getattr(import_module("strata.engine.api"), name)
    raise AttributeError(f"module 'strata' has no attribute {name!r}")
