"""Records refused attempts and clients' changes, at a pace that cannot fill the disk."""

import asyncio
from collections import Counter

from broker.model.records import AuditRecord
from broker.state.ledger import Ledger
from broker.web.access import without_secrets

# For each token, and apart for its refusals and its changes. All callers without a token count as one.
RECORDS_AN_HOUR = 200
_SUM_UP_AFTER = 300
_LONGEST_TEXT = 300


def _short(text: str) -> str:
    return without_secrets(text)[:_LONGEST_TEXT].encode(errors="replace").decode()


class LimitedAudit:
    """Past its allowance, a caller's records are only counted, and the count is recorded."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._hour = 0.0
        self._recorded: Counter[tuple[str, bool]] = Counter()
        self._counted: Counter[tuple[str, bool]] = Counter()

    def refusal(self, who: str, action: str, target: str, error: str, peer: str | None) -> None:
        detail: dict[str, object] = {"error": _short(error), "from": peer}
        self.add(
            AuditRecord(self._ledger.clock.time(), who, _short(action), _short(target), detail, allowed=False)
        )

    def add(self, record: AuditRecord) -> None:
        if (hour := self._ledger.clock.monotonic() // 3600) != self._hour:
            self._hour = hour
            self._recorded.clear()
        key = record.who, record.allowed
        if self._recorded[key] < RECORDS_AN_HOUR:
            self._recorded[key] += 1
            self._ledger.journal.changes.audit.append(record)
            return
        if not self._counted:
            asyncio.get_running_loop().call_later(_SUM_UP_AFTER, self.sum_up)
        self._counted[key] += 1

    def sum_up(self) -> None:
        for (who, allowed), count in self._counted.items():
            detail: dict[str, object] = {"changes" if allowed else "refused": count}
            record = AuditRecord(self._ledger.clock.time(), who, "flood", "", detail, allowed)
            self._ledger.journal.changes.audit.append(record)
        self._counted.clear()
