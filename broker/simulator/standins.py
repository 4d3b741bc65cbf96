"""What the engine is handed in a simulation. Nothing here touches a file or a network."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from broker.backends.protocol import Backend, BackendError, Batch, Logs
from broker.config.effective import Config
from broker.model.pilots import Ending, Outcome, PilotRef, Place
from broker.model.replies import Accepted, InDoubt, Listing, Refused
from broker.model.requests import CredentialKind, Request
from broker.model.work import OUTPUT_PREFIX
from broker.simulator.world import Job, World
from broker.state.credentials import Credential
from broker.store.changes import Changes
from broker.store.store import Store


class ModelBackend(Backend[Any, Any]):
    def __init__(self, config: Config, name: str, world: World) -> None:
        super().__init__(name, config.backends[name], config.broker.name, config.broker.state_dir)
        self.world = world
        self._queue = world.queues[name]

    def render(self, batch: Batch[Any]) -> Mapping[str, object]:
        return {"command": [str(batch.executable)]}

    def local_files(self, batch: Batch[Any]) -> Mapping[Path, int]:
        return {}

    async def list(self, *, everything: bool) -> Listing:
        if self._queue.down:
            raise BackendError("the queue cannot be reached")
        live, changed, self._queue.changed = self._queue.live, self._queue.changed, {}
        if everything:
            return Listing([job.seen for job in live.values()])
        return Listing(
            [live[key].seen for key in changed if key in live], [k for k in changed if k not in live]
        )

    async def submit(self, batch: Batch[Any]) -> Accepted | Refused | InDoubt:
        if self._queue.down:
            return InDoubt("the queue cannot be reached")
        if self.world.site(batch.place.entry, batch.place.sub_entry).down:
            return Refused("the site is down")
        jobs = [self.world.arrive(batch.place, batch.id, batch.pilot.walltime) for _ in range(batch.count)]
        return Accepted([job.seen.job_id for job in jobs])

    async def remove(self, pilots: Sequence[PilotRef], *, spare_started: bool, force: bool = False) -> None:
        for job in self._live(pilots):
            if job.seen.started is None or not spare_started:
                self.world.end(job, Outcome.REMOVED)

    async def release(self, pilots: Sequence[PilotRef]) -> None:
        for job in self._live(pilots):
            self.world.wait(job)

    async def outcomes(self, pilots: Sequence[PilotRef]) -> Mapping[PilotRef, Ending]:
        jobs = {pilot: self._queue.history.get(pilot.job_id) for pilot in pilots}
        return {pilot: job.ending for pilot, job in jobs.items() if job and job.ending}

    async def logs(self, pilot: PilotRef) -> Logs:
        job = self._queue.history.get(pilot.job_id)
        if not job or not job.work:
            return Logs()
        numbers = (f"{key}={n:f}" for key, n in job.work._asdict().items() if isinstance(n, int | float))
        return Logs(f"{OUTPUT_PREFIX}{' '.join(numbers)}\n")

    def _live(self, pilots: Sequence[PilotRef]) -> Sequence[Job]:
        return [self._queue.live[pilot.job_id] for pilot in pilots if pilot.job_id in self._queue.live]


def model_batch(config: Config, place: Place, count: int, batch_id: str, _: Request | None) -> Batch[Any]:
    sub_entry = config.entries[place.entry].sub_entries[place.sub_entry]
    launch = sub_entry.launch(place.client)
    assert launch, "the planner places no pilot for a client that has none"
    return Batch(batch_id, place, count, Path("pilot"), launch.pilot, sub_entry.options)


def stage_nothing(backend: Backend[Any, Any], batch: Batch[Any]) -> None:
    return


class NoStore(Store):
    """A simulation never restarts, so it needs no database."""

    def __init__(self) -> None:
        pass

    async def commit(self, changes: Changes) -> None:
        return


def trust_credential(path: Path, kind: CredentialKind, known: Credential) -> Credential:
    """The operator's credentials need not be on the machine that simulates."""
    return known
