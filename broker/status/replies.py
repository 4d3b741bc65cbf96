"""The shapes of the replies of `status`, `why` and `warnings`."""

from typing import Literal

from broker.engine import Reply
from broker.engine.commands.models import Closure, Limit, Number, Override, Request, Time
from broker.model.decisions import Reason
from broker.model.requests import CredentialKind, Notice

# An error stops pilots from being sent, and a forecast will. An unmet request is no fault.
FaultLevel = Literal["error", "warning", "forecast"]
ProblemLevel = Literal["error", "warning", "unmet", "forecast"]
# Faults of one level are shown in this order.
FaultCode = Literal[
    "database",
    "backend",
    "budget",
    "source",
    "notice",
    "staging",
    "issuer",
    "credential",
    "renewal",
    "orders",
    "backoff",
    "held",
    "stall",
    "feed",
    "export",
    "overlay",
]


class PartStatus(Reply):
    ok: bool
    error: str | None


class BackendStatus(PartStatus):
    cycles: int = 0
    cycle_seconds: float | None = None
    listed_at: Time | None = None


class SourceStatus(PartStatus):
    notices: list[Notice]


class Credential(Reply):
    file: str
    kind: CredentialKind
    expires: Time | None
    expires_soon: bool
    problem: str | None
    entries: list[str]


class Backoff(Reply):
    """Closed until `until`, and afterwards open to one probe pilot at a time."""

    entry: str
    sub_entry: str
    client: str
    until: Time
    reason: str


class Budget(Limit):
    """`used` includes what live pilots have reserved. `runs_out` assumes the pace so far."""

    unit: str
    period: str
    runs_out: Time | None
    renews: Time | None


class Counts(Reply):
    """`idle` includes `in_doubt`; `total` includes every state."""

    idle: int
    running: int
    held: int
    in_doubt: int
    total: int


class Decision(Reply):
    """`wanted` is the shortfall; `reason` says why `submit` is no more; `blocked` is by sub-entry."""

    client: str
    wanted: int
    submit: int
    reason: Reason
    blocked: dict[str, Reason]


class Requested(Counts):
    """`requested` is the idle pilots that are asked for."""

    requested: int


class Served(Requested):
    """`held_back` is why some pilots are not sent."""

    held_back: Reason | None


class EntryStatus(Served):
    """`closed` is a pause or downtime of all its sub-entries. `failing` ones are backed off or stalled."""

    sub_entries: dict[str, Counts]
    clients: dict[str, Served]
    enabled: bool
    in_file: bool
    closed: Reason | None
    failing: list[str]


class EntryDetail(EntryStatus):
    """`limits` has the entry's own limits; `all_limits` has those of every scope that its pilots count in."""

    name: str
    limits: dict[str, Number | None]
    decisions: list[Decision]
    all_limits: list[Limit]
    derived_limits: list[Limit]
    budgets: list[Budget]
    closures: list[Closure]
    requests: list[Request]
    credentials: list[Credential]


class Finding(Reply):
    """`code` is a decision's, or one of:

    no_request, not_served, source, refused, waiting, stalled, held, at_site, leaving, ended, learnt,
    retiring, orders, staging, issuer, renewal.
    """

    code: str
    scope: str
    client: str | None
    text: str
    problem: bool


class ExplainedEntry(EntryDetail):
    entry: str
    findings: list[Finding]


class Summary(Reply):
    """`with_requests` counts the entries at which idle pilots are requested; `requested`, those pilots."""

    entries: int
    enabled: int
    with_requests: int
    requested: int
    idle: int
    running: int
    held: int
    total: int


class Problem(Reply):
    """One cause, however many entries it hits. `code` is a warning's, a decision's, or `failed`.

    `where` is a scope, a source, a file, a host, or a count such as "100 entries".
    """

    level: ProblemLevel
    code: str
    text: str
    where: str
    scopes: list[str]
    entries: list[str]
    clients: list[str]
    hosts: list[str]


class Status(Reply):
    """If only clients' scopes are selected, `only_clients` names them, and all counts are theirs alone."""

    name: str
    shadow: bool
    standby: bool
    leader: str | None
    ready: bool
    only_clients: list[str]
    summary: Summary
    problems: list[Problem]
    clients: dict[str, Requested]
    database: PartStatus
    backends: dict[str, BackendStatus]
    sources: dict[str, SourceStatus]
    entries: dict[str, EntryStatus]
    overrides: list[Override]
    closures: list[Closure]
    backed_off: list[Backoff]
    credentials: list[Credential]
    budgets: list[Budget]
    findings: dict[str, list[Finding]] | None
    why: dict[str, ExplainedEntry] | None


class Fault(Reply):
    """An `error` stops pilots from being sent. `where` is a scope, a source, a file or `database`."""

    level: FaultLevel
    code: FaultCode
    where: str
    text: str
    entries: list[str]


class Warnings(Reply):
    """Errors come first, and forecasts last."""

    warnings: list[Fault]


class Why(Reply):
    entry: str
    findings: list[Finding]
