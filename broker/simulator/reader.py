"""Stands in for the pool source's worker: it reads a modelled pool, and matches by the real rules."""

import time
from collections.abc import Collection, Sequence
from typing import Any

from broker.backends.htcondor.worker import Worker
from broker.demand.pool.messages import (
    FreeSlot,
    JobGroup,
    JoinedPilot,
    Offer,
    Outlook,
    PoolDemand,
    PoolState,
)
from broker.demand.pool.packing import PilotId
from broker.model.slots import SeenSlot
from broker.simulator.glidein import Glidein
from broker.simulator.jobs import Kind
from broker.simulator.pool import Pool

_RESOURCES = ("Cpus", "Memory", "Disk", "GPUs")
_REQUIREMENTS = " && ".join(f"TARGET.{name} >= Request{name}" for name in _RESOURCES)


class ModelReader(Worker):
    """It starts no process, and knows no address."""

    def __init__(self, pool: Pool, schedds: Sequence[str], *, has_jobs: bool) -> None:
        self._pool = pool
        self._schedds = schedds  # The jobs are at the first.
        self._has_jobs = has_jobs

    async def call(self, method: str, *arguments: object, timeout: float) -> Any:
        return getattr(self, method)(*arguments)

    async def close(self) -> None:
        return

    def constraint_problem(self) -> None:
        return

    def state(
        self, broker_name: str, client: str, offers: Sequence[Offer], unseen: Collection[PilotId]
    ) -> PoolState:
        now = self._pool.world.clock.time()
        joined = {key: glidein for key, glidein in self._pool.glideins.items() if glidein.joined}
        return PoolState(
            schedds=dict.fromkeys(self._schedds, ""),
            free=[
                FreeSlot(_slot_ad(g, now), g.free, key) for key, g in joined.items() if min(g.free[:2]) > 0
            ],
            joined={
                key: JoinedPilot(
                    g.shape,
                    [each.kind.need for each in g.running],
                    g.retires,
                    g.report(),
                    g.order.min_cpus > 0,
                )
                for key, g in joined.items()
            },
            new_slots={
                key: SeenSlot("[]", joined[key].shape, "node", repr(joined[key].shape))
                for key in unseen
                if key in joined
            },
            job_attributes=frozenset(),
        )

    def idle_jobs(self, name: str, location: str, attributes: object, min_age: float) -> list[JobGroup]:
        if not self._has_jobs or name != self._schedds[0]:
            return []
        latest, groups = self._pool.world.clock.time() - min_age, []
        for kind, jobs in self._pool.queue.waiting.items():
            if number := sum(job.idle_since <= latest for job in jobs) if min_age else len(jobs):
                key = repr((kind.need, kind.never_starts))
                groups.append(JobGroup(_job_ad(kind), number, f"{jobs[0].number}.0 at {name}", key))
        return sorted(groups)

    def wanted(
        self, groups: Sequence[JobGroup], free: Sequence[FreeSlot], outlooks: Sequence[Outlook]
    ) -> PoolDemand:
        from broker.demand.pool import matching  # Only a scenario with jobs needs HTCondor's bindings.

        # A ClassAd's time() is the real one. The extra second is for the match itself.
        shift = int(time.time()) + 1 - int(self._pool.world.clock.time())
        return matching.wanted(groups, free, [o._replace(offer=_modelled(o.offer, shift)) for o in outlooks])


def _modelled(offer: Offer, shift: int) -> Offer:
    """Modelled jobs have none of the attributes that an operator's START may ask for."""
    times = {name: int(offer.attributes[name]) + shift for name in ("GLIDEIN_ToRetire", "GLIDEIN_ToDie")}
    return offer._replace(attributes={**offer.attributes, **times}, starts=())


def _job_ad(kind: Kind) -> str:
    requests = "".join(f"Request{name} = {n}; " for name, n in zip(_RESOURCES, kind.need, strict=True))
    return f"[{requests}MaxRuntime = {kind.stated_runtime}; Requirements = {_REQUIREMENTS}]"


def _slot_ad(glidein: Glidein, now: float) -> str:
    """`Glidein.admits`, as a ClassAd."""
    if now >= glidein.retires:
        return "[Start = false]"
    order = glidein.order
    return (
        f"[Start = TARGET.MaxRuntime <= {glidein.dies - now:f} && TARGET.RequestCpus >= {order.min_cpus}"
        f" && TARGET.RequestMemory >= {order.min_memory} && TARGET.RequestGPUs >= {order.min_gpus}]"
    )
