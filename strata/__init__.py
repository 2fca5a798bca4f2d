"""Strata: an LLM engine whose logits depend on the weights, the KV format and the token ids alone."""

from importlib import import_module
from typing import TYPE_CHECKING

from strata.errors import (
    ConfigError,
    FatalError,
    ModelError,
    NumericsError,
    RequestError,
    StrataError,
    UnavailableError,
)

if TYPE_CHECKING:
    from strata.cluster.engine import Cluster
    from strata.config import Config
    from strata.engine.engine import Engine
    from strata.engine.requests import Completion, Constraint, Finish, PromptProgress, Request, Timings, Update
    from strata.engine.sampling import Sampling
    from strata.ops import Choice
    from strata.vision.image import Image

__all__ = [
    "Choice",
    "Cluster",
    "Completion",
    "Config",
    "ConfigError",
    "Constraint",
    "Engine",
    "FatalError",
    "Finish",
    "Image",
    "ModelError",
    "NumericsError",
    "PromptProgress",
    "Request",
    "RequestError",
    "Sampling",
    "StrataError",
    "Timings",
    "UnavailableError",
    "Update",
]


def __getattr__(name: str) -> object:
    """Import a name's module on first use, so that `strata --help` stays quick."""
    if name in __all__:
        for path in ("config", "engine.sampling", "engine.requests", "engine.engine", "cluster.engine"):
            if hasattr(module := import_module(f"strata.{path}"), name):
                return getattr(module, name)
    raise AttributeError(f"module 'strata' has no attribute {name!r}")
