"""A copy of this broker's pilots in a schedd's queue."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from broker.backends.htcondor import ads
from broker.backends.htcondor.ads import Ad
from broker.model.pilots import Place, Seen, State


def _awaits_site(pilot: Seen) -> bool:
    """Whether the site's next answer may change the job without a new status, and so without a time stamp."""
    if pilot.state is State.HELD:
        return pilot.at_site
    return pilot.state is State.IDLE and (not pilot.site_job_id or bool(pilot.reason))


class Mirror:
    """The pilots as last read. Their `job_id` is empty, so that equal pilots can share one object."""

    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._places: dict[Place, Place] = {}  # One copy of each.
        self._changed: dict[int, set[int]] = defaultdict(set)  # ProcIds by cluster, since `take_changes`.
        self._awaiting: Counter[int] = Counter()
        self._stopped: dict[tuple[int, int], float] = {}  # When a hold ended a pilot's run.
        self.stopped_and_gone: dict[str, float] = {}  # The same by job id, for pilots that have left.
        self.clusters: dict[int, dict[int, Seen]] = {}
        self.counts: Counter[str] = Counter()  # By the schedd's summary keys.
        self.rises: Counter[str] = Counter()  # How often each count has gone up.

    def put(self, ad: Ad, processes: Iterable[int]) -> None:
        cluster, place = ad["clusterid"], ads.place_of(ad, self._backend)
        pilot = ads.seen(ad, self._places.setdefault(place, place))
        pilots = self.clusters.setdefault(cluster, {})
        stopped = ad["jobstatus"] == ads.HELD and ad.get("jobcurrentstartdate") and not pilot.at_site
        if changed := [process for process in processes if pilots.get(process) != pilot]:
            for process in changed:
                if process in pilots:
                    self._count(cluster, pilots[process], -1)
                if stopped:
                    self._stopped[cluster, process] = ad["enteredcurrentstatus"]
                elif self._stopped and pilot.state is not State.LEAVING:
                    self._stopped.pop((cluster, process), None)
                pilots[process] = pilot
            self._count(cluster, pilot, len(changed))
            self._changed[cluster].update(changed)

    def replace(self, clusters: Iterable[int], found: Iterable[tuple[Ad, list[int]]]) -> None:
        """`found` has ads with their ProcIds: every pilot of these clusters, and perhaps more."""
        present: dict[int, set[int]] = defaultdict(set)
        for ad, processes in found:
            self.put(ad, processes)
            present[ad["clusterid"]].update(processes)
        for cluster in clusters:
            for process in self.clusters.get(cluster, {}).keys() - present[cluster]:
                self._drop(cluster, process)

    def depart(self, record: Ad) -> bool:
        """Drop the pilot of a history record, if it is here. A queue that was emptied reuses its ids."""
        cluster, process = record.get("clusterid", 0), record.get("procid", 0)
        pilot = self.clusters.get(cluster, {}).get(process)
        batch, submitted = ads.text(record, "glideinbatch"), record.get("qdate")
        if pilot and (pilot.batch, pilot.submitted) == (batch, submitted):
            self._drop(cluster, process)
            return True
        return False

    def _drop(self, cluster: int, process: int) -> None:
        self._count(cluster, self.clusters[cluster].pop(process), -1)
        self._changed[cluster].add(process)
        if stopped := self._stopped.pop((cluster, process), None):
            self.stopped_and_gone[f"{cluster}.{process}"] = stopped
        if not self.clusters[cluster]:
            del self.clusters[cluster], self._awaiting[cluster]

    def _count(self, cluster: int, pilot: Seen, number: int) -> None:
        key = "Running" if pilot.state is State.RUNNING else pilot.native_state
        self.counts[key] += number
        self.rises[key] += max(number, 0)
        if _awaits_site(pilot):
            self._awaiting[cluster] += number

    def awaiting_site(self) -> set[int]:
        return {cluster for cluster, number in self._awaiting.items() if number}

    def disagreeing(self, groups: Iterable[Ad]) -> set[int]:
        """The clusters whose counts by status are not the schedd's."""
        theirs: dict[int, Counter[str]] = defaultdict(Counter)
        for group in groups:
            theirs[group["clusterid"]][ads.status_of(group)[0]] += group["jobcount"]
        return {
            key
            for key in theirs.keys() | self.clusters.keys()
            if theirs[key] != Counter(pilot.native_state for pilot in self.clusters.get(key, {}).values())
        }

    def take_changes(self, everything: bool) -> Iterator[tuple[Seen | None, list[str]]]:
        """The pilots that changed since the last call, each with its job ids. None means gone."""
        changed, self._changed = self._changed, defaultdict(set)
        for cluster, processes in (self.clusters if everything else changed).items():
            pilots, job_ids = self.clusters.get(cluster, {}), defaultdict(list)
            for process in sorted(processes):
                job_ids[pilots.get(process)].append(f"{cluster}.{process}")
            yield from job_ids.items()
