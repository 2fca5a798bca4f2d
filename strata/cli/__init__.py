"""The `strata` command. Its modules import numpy and the engine late, so that help and usage errors are quick."""

from strata.cli.app import main

__all__ = ["main"]
