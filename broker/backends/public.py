"""The names that `broker.backends` exports to plug-ins."""

from broker.backends.cluster import templates
from broker.backends.cluster.backend import ClusterBackend, array_ids, match_pilots, walltime_finding
from broker.backends.cluster.login import Command, Login
from broker.backends.cluster.settings import ClusterSettings
from broker.backends.cluster.work_dir import chunks
from broker.backends.protocol import (
    BROKERS_ACCOUNT,
    CREDENTIAL_VARIABLES,
    NO_SHARED_ACCOUNT,
    OUTPUT_BYTES,
    Backend,
    BackendError,
    Batch,
    Finding,
    Logs,
    SiteLimit,
)
from broker.backends.renewal import Renewal
from broker.config.fields import ClientOptions, Items, Table
from broker.config.tables import BackendSettings
from broker.model.pilots import Ending, Outcome, PilotRef, Place, Seen, State
from broker.model.replies import Accepted, InDoubt, Listing, Refused

__all__ = [  # noqa: RUF022
    "Backend", "BackendSettings", "Table", "Items", "BackendError", "BROKERS_ACCOUNT",
    "Batch", "Place", "Accepted", "Refused", "InDoubt",
    "Listing", "Seen", "State", "PilotRef", "Ending", "Outcome", "Logs", "Finding", "SiteLimit",
    "ClusterBackend", "ClusterSettings", "Command", "templates", "array_ids", "match_pilots",
    "walltime_finding", "OUTPUT_BYTES", "Renewal", "NO_SHARED_ACCOUNT", "CREDENTIAL_VARIABLES",
    "ClientOptions", "Login", "chunks",
]  # fmt: skip
