"""Pilots in an HTCondor schedd. Only a worker may import `schedd` and `listing`, which load the bindings."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    """The back end and its two tables load on first use, since a worker has no need of pydantic."""
    if not name.startswith("HTCondor"):
        raise AttributeError(name)
    return getattr(import_module("broker.backends.htcondor.backend"), name)
