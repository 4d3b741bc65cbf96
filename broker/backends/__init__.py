"""Back ends. A plug-in imports all that it needs from here; `public.py` lists the names.

The names load on first use, so that an HTCondor worker can import this package without pydantic.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from broker.backends.public import *  # noqa: F403
else:

    def __getattr__(name):
        return getattr(import_module("broker.backends.public"), name)
