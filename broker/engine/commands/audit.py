"""Writes audit records. Refused attempts and clients' changes are limited, so they cannot fill the disk."""

import asyncio
from collections import Counter

from broker.model.records import AuditRecord
from broker.state.ledger import Ledger

# For each token, counting its refusals and its changes apart. All callers without a token count as one.
RECORDS_AN_HOUR = 200
_SUM_UP_AFTER = 300


class Audit:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._hour = 0.0
        self._recorded: Counter[tuple[str, bool]] = Counter()
        self._omitted: Counter[tuple[str, bool]] = Counter()

    def add(self, record: AuditRecord, *, limited: bool) -> None:
        if (hour := self._ledger.clock.monotonic() // 3600) != self._hour:
            self._hour = hour
            self._recorded.clear()
        key = record.who, record.allowed
        self._recorded[key] += limited
        if not limited or self._recorded[key] <= RECORDS_AN_HOUR:
            self._ledger.journal.changes.audit.append(record)
            return
        if not self._omitted:
            asyncio.get_running_loop().call_later(_SUM_UP_AFTER, self.sum_up)
        self._omitted[key] += 1

    def sum_up(self) -> None:
        """Record how many records of each caller were omitted."""
        for (who, allowed), count in self._omitted.items():
            detail: dict[str, object] = {"changes" if allowed else "refused": count}
            self.add(AuditRecord(self._ledger.clock.time(), who, "flood", "", detail, allowed), limited=False)
        self._omitted.clear()
