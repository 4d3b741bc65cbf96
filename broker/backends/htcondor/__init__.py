"""Pilots in an HTCondor schedd: grid universe and vanilla.

`schedd` and `listing` import HTCondor's bindings, so only a worker process may import them. A worker needs
no pydantic, so the names below load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["HTCondorBackend", "HTCondorOptions", "HTCondorSettings"]

if TYPE_CHECKING:
    from broker.backends.htcondor.backend import HTCondorBackend
    from broker.backends.htcondor.settings import HTCondorOptions, HTCondorSettings
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(name)
        return getattr(import_module("broker.backends.htcondor.backend"), name)
