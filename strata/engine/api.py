"""The names that `strata` exports."""

from strata.config import Config
from strata.engine.engine import Engine
from strata.engine.requests import Completion, Constraint, Finish, Request, Timings, Update
from strata.engine.sampling import Sampling
from strata.ops import Choice

__all__ = [
    "Choice",
    "Completion",
    "Config",
    "Constraint",
    "Engine",
    "Finish",
    "Request",
    "Sampling",
    "Timings",
    "Update",
]
