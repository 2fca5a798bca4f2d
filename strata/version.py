"""Strata's version."""


def installed_version() -> str | None:
    """None when it runs from a source tree that is not installed."""
    from importlib import metadata  # slow to import

    return next((found.version for found in metadata.distributions(name="strata")), None)
