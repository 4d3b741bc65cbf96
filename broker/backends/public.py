"""The names that `broker.backends` exports to plug-ins."""

from broker.backends.protocol import BROKERS_ACCOUNT, Backend, BackendError, Batch, Finding, Logs, SiteLimit
from broker.config.fields import Table
from broker.config.tables import BackendSettings
from broker.model.pilots import Ending, Outcome, PilotRef, Place, Seen, State
from broker.model.replies import Accepted, InDoubt, Listing, Refused

__all__ = [
    "BROKERS_ACCOUNT",
    "Accepted",
    "Backend",
    "BackendError",
    "BackendSettings",
    "Batch",
    "Ending",
    "Finding",
    "InDoubt",
    "Listing",
    "Logs",
    "Outcome",
    "PilotRef",
    "Place",
    "Refused",
    "Seen",
    "SiteLimit",
    "State",
    "Table",
]
