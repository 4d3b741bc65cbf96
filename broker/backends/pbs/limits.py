"""Compares batches with the limits of a server and its queues."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from broker.backends import Batch, Finding, Place, SiteLimit
from broker.backends.pbs import qsub
from broker.backends.pbs.qstat import Record, amount
from broker.backends.pbs.qsub import PbsOptions

_DEFAULT_PROJECT = "_pbs_project_default"
_LIMIT = re.compile(r"\[([ugpo]): *\"?([^=\]\"]+?)\"? *= *([^\]]+)\]")  # Such as [u:PBS_GENERIC=20].


class Server(NamedTuple):
    settings: Record
    queues: Mapping[str, Record]

    def queue_of(self, options: PbsOptions) -> str:
        return options.queue or self.settings.get("default_queue", "")

    def destinations(self, queue: str) -> list[str]:
        """The queues in which a job may run. Those of other servers have an `@`."""
        visited = [queue]
        for name in visited:
            onward = re.findall(r"[^,\s]+", self.queues.get(name, {}).get("route_destinations", ""))
            visited += [each for each in dict.fromkeys(onward) if each not in visited]
        return [name for name in visited if "route_destinations" not in self.queues.get(name, {})]

    def routes_away(self, options: PbsOptions) -> list[str]:
        return [name for name in self.destinations(self.queue_of(options)) if "@" in name]

    def loses_track(self, options: PbsOptions, has_history: bool) -> str | None:
        """Without history, a server does not list the jobs that it has passed on."""
        queue, away = self.queue_of(options), self.routes_away(options)
        if away and not has_history:
            return f"queue {queue} routes to {away[0]}, and without job_history_enable PBS hides such jobs"
        return None

    def findings(
        self, batches: Sequence[Batch[PbsOptions]], user: str, has_history: bool
    ) -> Iterator[Finding]:
        sharing: dict[tuple[str, str, int], list[Place]] = defaultdict(list)
        for batch in batches:
            queue = self.queue_of(batch.options)
            subject = f"queue {queue or '(default)'} for {batch.place.entry}/{batch.place.sub_entry}"
            problem = self.loses_track(batch.options, has_history) or self._refusal(queue, batch)
            fix = "compare the entry's queue and pilot with what qstat -Q -f shows"
            yield Finding(subject, problem, fix if problem else None)
            for where, record in (("the server", self.settings), (f"queue {queue}", self.queues.get(queue))):
                for key, limit, most in _counts(record or {}, batch, user):
                    sharing[f"{key} of {where}", limit, most].append(batch.place)
        for (name, limit, most), places in sharing.items():
            subject = f"{name}, {limit}"
            if name.startswith("queued_jobs_threshold"):
                yield Finding(subject, fix=f"PBS refuses more than {most} idle pilots, whatever max_idle is")
            else:
                problem, fix = f"PBS takes only {most}", "lower max_total, or accept the refusals"
                yield SiteLimit(subject, problem, fix, max_pilots=most, places=tuple(places))

    def _refusal(self, queue: str, batch: Batch[PbsOptions]) -> str | None:
        if queue not in self.queues:
            return "there is no such queue" if queue else "the server has no default queue"
        if self.queues[queue].get("from_route_only") == "True":
            return "it takes jobs only from a routing queue"
        if problem := self._misfit(queue, batch):
            return problem
        # A routing queue accepts a job that fits nowhere, and then aborts it.
        onward = {name: self._misfit(name, batch) for name in self.destinations(queue)}
        if all(onward.values()):
            return "no destination takes it" + "".join(f"; {name}: {why}" for name, why in onward.items())
        return None

    def _misfit(self, queue: str, batch: Batch[PbsOptions]) -> str | None:
        record = self.queues.get(queue, {})
        for key in ("enabled", "started"):
            if record.get(key) == "False":
                return f"it is not {key}"
        chunk, job = qsub.requested(batch)
        for key, text in (chunk | job).items():
            # Both lengths of a job that shrinks to fit must be within the limits of `walltime`.
            resource = re.sub("^m(in|ax)_(?=walltime)", "", key)
            most = record.get(name := f"resources_max.{resource}") or self.settings.get(name)
            if _is_less(most, text):
                return f"{key}={text} is more than {name}, {most}"
            least = record.get(name := f"resources_min.{resource}")
            if _is_less(text, least):
                return f"{key}={text} is less than {name}, {least}"
        return None


def _is_less(one: str | None, other: str | None) -> bool:
    first, second = amount(one), amount(other)
    return first is not None and second is not None and first < second


def _counts(record: Record, batch: Batch[PbsOptions], user: str) -> Iterator[tuple[str, str, int]]:
    """Each limit on submissions that applies: its key, its text, and the pilots that it has room for."""
    chunk, job = qsub.requested(batch)
    own = {"o": "PBS_ALL", "u": user, "p": batch.options.project or _DEFAULT_PROJECT}
    for key, text in record.items():
        if key == "max_queuable" and text.isdecimal():
            yield key, text, int(text)
        elif match := re.fullmatch(r"(?:max_queued|queued_jobs_threshold)(?:_res\.(.+))?", key):
            each = amount((chunk | job).get(match[1])) if match[1] else 1
            limits = {(kind, name): value for kind, name, value in _LIMIT.findall(text)}
            for kind, name in own.items():
                value = limits.get((kind, name)) or limits.get((kind, "PBS_GENERIC"))
                if each and (total := amount(value)) is not None:
                    yield key, f"[{kind}:{name}={value}]", int(total // each)
