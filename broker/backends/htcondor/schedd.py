"""Queries and actions on one schedd, through HTCondor's bindings."""

import ctypes
import json
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import htcondor2

from broker.backends.htcondor import ads, sites
from broker.backends.htcondor.ads import Ad
from broker.backends.htcondor.classads import among, quote
from broker.model.pilots import PilotRef

T = TypeVar("T")

_NO_HISTORY = "HISTORY undefined"
_UNSET = "Not defined"
_UNREACHED = "Failed to connect to schedd"
# The bindings' messages for failures before the commit, and for a commit that the schedd turned down.
_REFUSALS = (
    _UNREACHED,
    "Failed to create",
    "Failed to send",
    "Failed to set",
    "expected next ProcId",
    "Unable to commit transaction, SCHEDD:",
)
# Where a job would pass a limit, the schedd answers with a code in place of its ProcId.
_NO_PROC_ID = re.compile(r"expected next ProcId to be (\d+), but Schedd says (-\d+)")
_LIMITS = {"-2": "MAX_JOBS_SUBMITTED", "-3": "MAX_JOBS_PER_OWNER", "-4": "MAX_JOBS_PER_SUBMISSION"}
_LONGEST_TEXT = 1000
_LONG_TEXTS_AT_ONCE = 100
_SHORT_REASON = f'size(HoldReason ?: "") <= {_LONGEST_TEXT}'
SUMMARY_KEYS = ("Idle", "Running", "Removed", "Completed", "Held", "Suspended")


class ScheddError(Exception):
    pass


class Schedd:
    """Every action and every query of the queue is confined to our pilots."""

    def __init__(self, name: str | None, collector: str | None, broker_name: str) -> None:
        self._name, self._collector, self._broker_name = name, collector, broker_name
        self._client: Any = None
        self._location: Any = None
        self._ours = "false"
        self._has_history = True
        self.address = ""
        self.has_long_reasons = False  # Whether a query has ever met a hold reason over _LONGEST_TEXT.

    def _locate(self) -> None:
        try:
            location = htcondor2.Collector(self._collector).locate(htcondor2.DaemonType.Schedd, self._name)
        except htcondor2.HTCondorException as error:
            raise ScheddError(f"cannot find the schedd: {_message(error)}") from None
        if location is None:
            raise ScheddError("cannot find the schedd: the collector knows none of that name")
        try:
            identity = htcondor2.ping(location, "WRITE")["MyRemoteUserName"]
        except htcondor2.HTCondorException as error:
            raise ScheddError(f"the schedd is down or does not let us write: {_message(error)}") from None
        account, _, domain = identity.partition("@")
        if domain in ("unmapped", "unmappeduser"):
            raise ScheddError(f"the schedd knows us only as {identity}, which owns no jobs")
        self._ours = (
            f"GlideinFactory =?= {quote(self._broker_name)} && Owner =?= {quote(account)}"
            " && SubmitterGlobalJobId is undefined"
        )
        self._client = htcondor2.Schedd(location)
        self._location, self.address = location, location["MyAddress"]

    def retrying(self, call: Callable[[], T]) -> T:
        """Make a call that is safe to repeat. On failure, locate the schedd anew: it may have restarted."""
        if self._client is not None:
            try:
                return call()
            except htcondor2.HTCondorException:
                self._client = None
        self._locate()
        try:
            return call()
        except htcondor2.HTCondorException as error:
            raise ScheddError(_message(error)) from None

    def _query(self, constraint: str, attributes: Sequence[str]) -> Any:
        # Without `is true`, the schedd would go on to evaluate the rest wherever the first part is undefined.
        return self._client.query(f"({constraint}) is true && {self._ours}", list(attributes))

    def pilots(self, constraint: str) -> Iterator[tuple[Ad, list[int]]]:
        """Each distinct ad with its ProcIds. Most ads of a cluster are equal, and are parsed only once."""
        found = list(self._distinct(constraint, ads.LISTED))
        held = sum(len(processes) for ad, processes in found if ad["jobstatus"] == ads.HELD)
        reasons = self._hold_reasons(constraint, held) if held else {}
        for ad, processes in found:
            if ad["jobstatus"] != ads.HELD:
                yield ad, processes
                continue
            by_reason = defaultdict(list)
            for process in processes:
                by_reason[reasons.get((ad["clusterid"], process))].append(process)
            yield from (({**ad, "holdreason": reason}, numbers) for reason, numbers in by_reason.items())

    def pilots_with_short_reasons(self, constraint: str) -> Iterator[tuple[Ad, list[int]]]:
        """Like `pilots`, in one scan of the queue, but without pilots first held for a long reason.

        A second hold may change no count, and so would go unnoticed if it were left out too.
        """
        return self._distinct(
            f"({constraint}) && ({_SHORT_REASON} || NumHolds > 1)", (*ads.LISTED, "HoldReason")
        )

    def _hold_reasons(self, constraint: str, expected: int) -> dict[tuple[int, int], str | None]:
        """The bindings keep a whole answer in memory, so long reasons are read a few at a time."""
        reasons = {}

        def read(which: str) -> None:
            for ad, processes in self._distinct(which, ("ClusterId", "ProcId", "HoldReason")):
                reasons.update({(ad["clusterid"], process): ad.get("holdreason") for process in processes})

        held = f"JobStatus == {ads.HELD} && ({constraint})"
        read(f"{held} && {_SHORT_REASON}")
        if len(reasons) != expected:
            found = self._query(f"{held} && !({_SHORT_REASON})", ("ClusterId", "ProcId", "GlideinBatch"))
            long = [PilotRef(ads.job_id(ad), ads.text(ad, "glideinbatch"), 0) for ad in _plain(found)]
            self.has_long_reasons |= bool(long)
            for first in range(0, len(long), _LONG_TEXTS_AT_ONCE):
                read(among(long[first : first + _LONG_TEXTS_AT_ONCE]))
        return reasons

    def _distinct(self, constraint: str, attributes: Sequence[str]) -> Iterator[tuple[Ad, list[int]]]:
        found, processes = self._query(constraint, attributes), defaultdict(list)
        while found:
            ad = found.pop()
            process = ad["ProcId"]
            del ad["ProcId"]
            processes[_as_json(ad)].append(process)
        return ((_parsed(text), numbers) for text, numbers in processes.items())

    def summary(self) -> tuple[Counter[str], int]:
        """The schedd's own counts by SUMMARY_KEYS, and its time."""
        [totals] = self._client.query(self._ours, opts=htcondor2.QueryOpt.SummaryOnly)
        counts = {key: totals[key] + totals.get(f"Scheduler{key}", 0) for key in SUMMARY_KEYS}
        return Counter(counts), totals["ServerTime"]

    def size(self) -> tuple[int, int]:
        """The number of all users' jobs, and the schedd's time. This needs no scan of the queue."""
        [totals] = self._client.query("true", limit=1, opts=htcondor2.QueryOpt.SummaryOnly)
        return totals["AllusersJobs"], totals["ServerTime"]

    def groups(self) -> Iterator[Ad]:
        """A `jobcount` for each cluster and status."""
        # The schedd returns nothing unless the constraint's attributes are among those grouped by.
        keys = ["ClusterId", "JobStatus", "GlideinFactory", "Owner", "SubmitterGlobalJobId"]
        return _plain(self._client.query(self._ours, keys, opts=htcondor2.QueryOpt.GroupBy))

    def history(self, pilots: Sequence[PilotRef], attributes: Sequence[str] = ads.RECORDED) -> list[Ad]:
        """Records of pilots that have left, newest first."""
        return self._history(f"{among(pilots)} && {self._ours}", len(pilots), None, attributes)

    def departures(self, after: str | None) -> list[Ad]:
        """All users' records since that of a GlobalJobId, so that the next call can start from the newest."""
        return self._history("true", -1, f"GlobalJobId =?= {quote(after)}" if after else None)

    def newest_record(self) -> str | None:
        """The GlobalJobId of the job that left last, whoever owned it."""
        return next((ad.get("globaljobid") for ad in self._history("true", 1, None)), None)

    def _history(
        self, constraint: str, most: int, since: str | None, attributes: Sequence[str] = ads.RECORDED
    ) -> list[Ad]:
        try:
            return list(_plain(self._client.history(constraint, list(attributes), most, since)))
        except htcondor2.HTCondorException as error:
            if _NO_HISTORY not in str(error):
                raise
            self._has_history = False
            return []

    def submit(self, description: Mapping[str, str], count: int) -> int | str:
        """The new cluster's id, or the text of a refusal. An exception leaves the batch in doubt."""

        def attempt() -> int | str | Exception:
            try:
                return int(self._client.submit(htcondor2.Submit(dict(description)), count=count).cluster())
            except htcondor2.HTCondorException as error:
                if str(error).startswith(_UNREACHED):
                    raise
                # Not raised, or `retrying` would send again a batch that may have arrived.
                return _refusal(error) if str(error).startswith(_REFUSALS) else error
            finally:
                if sys.version_info < (3, 12):
                    # The bindings drop a reference to None in each call, and Python aborts at zero.
                    ctypes.pythonapi.Py_IncRef(ctypes.py_object(None))

        try:
            answer = self.retrying(attempt)
        except ScheddError as error:
            return str(error)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def remove(self, pilots: Sequence[PilotRef], spare_started: bool, force: bool) -> None:
        chosen = among(pilots)
        if spare_started:
            sent, unsent = (among(pilot for pilot in pilots if pilot.at_site is was) for was in (True, False))
            chosen = f"({sent} || {unsent} && !{ads.AT_SITE}) && ({ads.NOT_STARTED})"
        self._act("Remove", chosen)
        if force:
            self._act("RemoveX", f"{among(pilots)} && JobStatus == {ads.REMOVED}")

    def release(self, pilots: Sequence[PilotRef]) -> None:
        self._act("Release", f"{among(pilots)} && JobStatus == {ads.HELD} && !{sites.HAS_ENDED}")

    def _act(self, action: str, constraint: str) -> None:
        reason = (f"by pilot-broker {self._broker_name}", None)
        result = self.retrying(
            lambda: self._client.act(htcondor2.JobAction[action], f"{constraint} && {self._ours}", reason)
        )
        if failed := result["TotalError"] + result["TotalPermissionDenied"]:
            raise ScheddError(f"the schedd would not {action.lower()} {failed} pilots")

    def output_files(self, pilots: Sequence[PilotRef]) -> dict[PilotRef, tuple[Path, Path]]:
        """Where standard output and error go, for those of the pilots that the schedd knows."""
        by_id = {pilot.job_id: pilot for pilot in pilots}

        def find() -> list[Ad]:
            wanted = ("ClusterId", "ProcId", "Iwd", "Out", "Err")
            queued = list(_plain(self._query(among(pilots), wanted)))
            return queued if len(queued) == len(pilots) else queued + self.history(pilots, wanted)

        return {
            by_id[f"{ad['clusterid']}.{ad['procid']}"]: (
                Path(ad["iwd"], ad["out"]),
                Path(ad["iwd"], ad["err"]),
            )
            for ad in self.retrying(find)
        }

    def unparsable(self, description: Mapping[str, str]) -> list[str]:
        """The keys of a description's custom attributes whose values are not ClassAd expressions."""
        submit, wrong = htcondor2.Submit(dict(description)), []
        for key in submit:
            if key.lower().startswith("my.") and (value := submit.expand(key)):
                try:  # In a submit description, a backslash escapes nothing but a quote.
                    htcondor2.classad.ExprTree(value.replace("\\", "\\\\").replace('\\\\"', '\\"'))
                except htcondor2.classad.ClassAdException:
                    wrong.append(key)
        return wrong

    def settings(self, part: str) -> dict[str, str]:
        """What the schedd's configuration sets, of the names that contain `part`. Names are in upper case."""

        def ask() -> dict[str, str]:
            config = htcondor2.RemoteParam(self._location)
            return {key.upper(): config[key] for key in config if part in key.upper()}

        return {key: value for key, value in self.retrying(ask).items() if value != _UNSET}

    def keeps_history(self) -> bool:
        self._has_history = True
        self.retrying(self.newest_record)
        return self._has_history


def _message(error: Exception) -> str:
    return " ".join(str(error).replace("errmsg=", "").replace("Submit:-1:", "").split())


def _refusal(error: Exception) -> str:
    if (found := _NO_PROC_ID.match(str(error))) and (limit := _LIMITS.get(found[2])):
        return f"its {limit} leaves room for {found[1]} jobs"
    return _message(error)[:_LONGEST_TEXT]


_lower = cache(str.lower)


def _as_json(ad: Any) -> str:
    """Going through JSON is quicker than asking for each attribute."""
    try:
        return str(ad.printJson())
    except UnicodeDecodeError as error:  # Sites send any bytes, and the bindings take only UTF-8.
        return error.object.decode(errors="replace")


def _parsed(text: str) -> Ad:
    return {
        _lower(key): value[:_LONGEST_TEXT] if isinstance(value, str) else value
        for key, value in json.loads(text).items()
    }


def _plain(found: Iterable[Any]) -> Iterator[Ad]:
    return (_parsed(_as_json(ad)) for ad in found)
