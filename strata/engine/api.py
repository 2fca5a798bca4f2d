"""The names that `strata` exports."""

from strata.engine.config import Config
from strata.engine.engine import Engine
from strata.engine.requests import Completion, Finish, Request, Timings, Update
from strata.engine.sampling import Sampling
from strata.ops import Choice

__all__ = ["Choice", "Completion", "Config", "Engine", "Finish", "Request", "Sampling", "Timings", "Update"]
