"""Wires the parts together: the running daemon, and the commands that work on its state without it."""

from broker.daemon.logs import configure_logs, silence_logs
from broker.store.database import StoreError

__all__ = ["StoreError", "configure_logs", "silence_logs"]
