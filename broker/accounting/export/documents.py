"""One document for each pilot, and the template that gives its fields their types."""

import re
from datetime import UTC, datetime
from typing import Any

from broker.accounting.jobs import as_job, pricing_faults
from broker.model.records import Pilot
from broker.policy import prices

_TYPES = {
    "keyword": (
        *("broker", "backend", "entry", "sub_entry", "client", "batch", "job_id", "node", "outcome"),
        *("message", "account", "account_pricing", "cluster", "currency", "ingest_status"),
    ),
    "date": ("submitted", "started", "ended"),
    "long": ("exit_code", "cpus", "gpus", "memory_bytes", "payload_jobs", "payload_failed"),
    "double": (
        *("billing", "price", "wait_seconds", "elapsed_seconds", "time_limit_seconds"),
        *("efficiency", "payload_cpu_seconds"),
        *(f"{use}_core_hours" for use in ("busy", "startup", "waiting", "draining", "failed", "unmeasured")),
    ),
}
_LONGEST_KEYWORD = 1024  # A term over 32 kB would get its whole document refused.


def template(index: str) -> dict[str, Any]:
    """With guessed types, costs would keep only seven digits, and names could not be grouped."""
    properties = {
        name: {"type": kind, "ignore_above": _LONGEST_KEYWORD} if kind == "keyword" else {"type": kind}
        for kind, names in _TYPES.items()
        for name in names
    }
    costs = {"costs": {"match": "cost_*", "mapping": {"type": "double"}}}
    mappings = {"dynamic_templates": [costs], "properties": properties}
    return {"index_patterns": [index], "priority": 250, "template": {"mappings": mappings}}


def document_id(broker: str, pilot: Pilot) -> str:
    """Row ids start again when the database is lost; with the time of submission they stay unique."""
    return f"{broker}:{pilot.id}:{pilot.submitted * 1000:.0f}"


def document(broker: str, pilot: Pilot) -> dict[str, Any]:
    """The document of an ended pilot, without the fields that are not known."""
    assert pilot.ending and pilot.ending.ended is not None
    job, terms = as_job(pilot, pilot.ending.ended), pilot.terms
    fields = {
        "broker": broker,
        **{name: getattr(pilot.place, name) for name in ("backend", "entry", "sub_entry", "client")},
        **{name: getattr(job, name) for name in ("node", "outcome", "message", "account", "cluster")},
        **{name: getattr(job, name) for name in ("billing", "price", "currency")},
        "batch": pilot.batch,
        "job_id": pilot.job_id,
        "exit_code": pilot.ending.exit_code,
        "submitted": _time(pilot.submitted),
        "started": _time(pilot.started),
        "ended": _time(pilot.ending.ended),
        "wait_seconds": job.wait,
        "elapsed_seconds": job.elapsed,
        "time_limit_seconds": job.limit,
        "cpus": job.cpus,
        "gpus": terms.gpus,
        "memory_bytes": terms.memory,
        "account_pricing": terms.tier,
        "ingest_status": pricing_faults(
            job.billing is None, job.limit is None, job.elapsed is None, job.price is None
        ),
    }
    if job.usage and job.usage.reported:
        fields |= {name: value for name, value in job.usage.figures().items() if not name.endswith("_pilots")}
        fields["payload_cpu_seconds"] = job.total_cpu_seconds
    currency = re.sub(r"[\s.]", "_", job.currency.lower())
    for suffix, seconds in (("", job.limit), ("_used", job.elapsed)):
        if seconds is not None and job.billing is not None:
            fields[f"cost_m{suffix}"] = prices.hours(seconds, job.billing)
            if job.price is not None:
                fields[f"cost_{currency}{suffix}"] = prices.cost(seconds, job.billing, job.price)
    return {name: value for name, value in fields.items() if value not in (None, "", [])}


def _time(unix: float | None) -> str | None:
    return None if unix is None else datetime.fromtimestamp(unix, UTC).isoformat(timespec="milliseconds")
