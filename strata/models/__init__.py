"""A file for each family of models. docs/development.md shows how to add one."""

from strata.models.registry import FAMILIES, check_keys, read_network

__all__ = ["FAMILIES", "check_keys", "read_network"]
