"""Keeps the mirror of a schedd's queue up to date by reading only what changed."""

import ctypes
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

from broker.backends.htcondor import ads
from broker.backends.htcondor.classads import in_clusters
from broker.backends.htcondor.mirror import Mirror
from broker.backends.htcondor.schedd import SUMMARY_KEYS, Schedd
from broker.model.pilots import Ending, PilotRef

# The gridmanager stamps a change up to 5 s, by default, before it tells the schedd. So queries overlap.
_OVERLAP_SECONDS = 7
# An edit by hand leaves no time stamp, and may change no count. Only reading everything again finds it.
_REREAD_SECONDS = 600
_ADS_AT_ONCE = 60_000  # The bindings hold a whole answer in memory, at 1.5 to 3 kB for an ad.
_PART = 200  # Items that the daemon unpickles in one go.


class Lister:
    """Reads everything once. From then on it asks what changed and what left, and checks the counts."""

    def __init__(self, backend: str, name: str | None, collector: str | None, broker_name: str) -> None:
        self._schedd = Schedd(name, collector, broker_name)
        self._mirror = Mirror(backend)
        self._records: dict[tuple[str, str], ads.Ad] = {}  # Read by the last listing; by job id and batch.
        self._address = ""  # The schedd's, at the last listing. Empty if that listing failed.
        self._reread_at = 0.0
        self._since = 0  # By the schedd's clock.
        self._newest_record: str | None = None

    def list(self, everything: bool, submitted: Sequence[int]) -> Iterator[Sequence[object]]:
        """Yields whether all pilots follow or only the differences, and then `Mirror.take_changes`.

        `submitted` has the clusters that were accepted since the last listing began.
        """
        trusted_address = "" if everything else self._address
        self._address, self._records = "", {}
        self._schedd.retrying(lambda: self._update(trusted_address, submitted))
        self._address = self._schedd.address
        yield [not trusted_address]
        changes = self._mirror.take_changes(everything=not trusted_address)
        while part := [*islice(changes, _PART)]:
            yield part

    def outcomes(self, pilots: Sequence[PilotRef]) -> dict[PilotRef, Ending]:
        if missing := [pilot for pilot in pilots if (pilot.job_id, pilot.batch) not in self._records]:
            self._keep(self._schedd.retrying(lambda: self._schedd.history(missing)))
        records = {pilot: self._records.get((pilot.job_id, pilot.batch)) for pilot in pilots}
        stopped = self._mirror.stopped_and_gone
        return {pilot: ads.ending(ad, stopped.get(pilot.job_id)) for pilot, ad in records.items() if ad}

    def _keep(self, records: Sequence[ads.Ad]) -> None:
        self._records |= {(ads.job_id(ad), ads.text(ad, "glideinbatch")): ad for ad in reversed(records)}

    def _update(self, trusted_address: str, submitted: Sequence[int]) -> None:
        began = time.monotonic()
        if trusted_address != self._schedd.address or began >= self._reread_at:
            self._read_everything()
            return
        self._catch_up(submitted, quick=not self._schedd.has_long_reasons)
        counts, now = self._schedd.summary()
        if now < self._since:  # Time stamps say nothing once the clock has gone back.
            self._read_everything()
            return
        next_since = now - round(time.monotonic() - began) - _OVERLAP_SECONDS
        if not self._agrees(counts, submitted):
            self._repair()
        self._since = next_since

    def _read_everything(self) -> None:
        self._reread_at = 0  # Should this fail, the next try starts here again.
        self._mirror.stopped_and_gone.clear()
        self._newest_record = self._schedd.newest_record()
        size, now = self._schedd.size()
        self._since, slices = now - _OVERLAP_SECONDS, max(-(-size // _ADS_AT_ONCE), 1)
        for number in range(slices):
            known = [cluster for cluster in self._mirror.clusters if cluster % slices == number]
            self._mirror.replace(known, self._schedd.pilots(f"ClusterId % {slices} == {number}"))
        self._reread_at = time.monotonic() + _REREAD_SECONDS
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)  # Hands the answers' memory back to the system.

    def _catch_up(self, submitted: Sequence[int], *, quick: bool) -> None:
        """Read the pilots that changed or left.

        `quick` saves a scan of the queue, but skips pilots with a long hold reason. The counts then differ.
        """
        mirror, schedd = self._mirror, self._schedd
        # A batch is stamped when its call begins, however late it commits, so new clusters are read by id.
        first_new = min([max(mirror.clusters, default=0) + 1, *submitted])
        # LastRemoteStatusUpdate stays when a job loses its GridJobId.
        sent = "GridJobId ?: LastRemoteStatusUpdate"
        blocked = "GridResourceUnavailableTime ?: LastRejMatchTime"
        changed = (
            f"EnteredCurrentStatus >= {self._since} || ClusterId >= {first_new}"
            # The schedd evaluates this for every job, so one test first rules out both cases below.
            f" || ({sent} ?: {blocked}) isnt undefined"
            f" && (JobStatus == {ads.IDLE} && ({blocked}) >= {self._since}"
            f" || ({sent}) isnt undefined && JobStatus != {ads.RUNNING}"
            f" && {in_clusters(mirror.awaiting_site(), mirror.clusters)})"
        )
        for ad, processes in schedd.pilots_with_short_reasons(changed) if quick else schedd.pilots(changed):
            mirror.put(ad, processes)
        records = schedd.departures(self._newest_record)
        # A record with a batch tag may be that of a pilot that came and went between two listings.
        self._keep([record for record in records if mirror.depart(record) or record.get("glideinbatch")])
        if records:
            self._newest_record = records[0].get("globaljobid")

    def _agrees(self, counts: Counter[str], submitted: Sequence[int]) -> bool:
        """Whether the schedd's counts are the mirror's, apart from changes made during this listing."""
        mirror = self._mirror
        before = mirror.counts.copy()
        if all(before[key] == counts[key] for key in SUMMARY_KEYS):
            return True
        mirror.rises.clear()
        self._catch_up(submitted, quick=False)
        after, rises = mirror.counts, mirror.rises
        return all(after[key] - rises[key] <= counts[key] <= before[key] + rises[key] for key in SUMMARY_KEYS)

    def _repair(self) -> None:
        mirror = self._mirror
        wrong = mirror.disagreeing(self._schedd.groups())
        if sum(len(mirror.clusters.get(cluster, ())) for cluster in wrong) > _ADS_AT_ONCE:
            self._read_everything()
        elif wrong:
            mirror.replace(wrong, self._schedd.pilots(in_clusters(wrong, mirror.clusters)))
