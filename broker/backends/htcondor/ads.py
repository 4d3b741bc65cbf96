"""What a job's attributes say about its pilot."""

import re
from functools import lru_cache

from broker.backends.htcondor import sites
from broker.backends.htcondor.sites import Ad as Ad
from broker.model.pilots import Ending, Outcome, Place, Seen, State

IDLE, RUNNING, REMOVED, COMPLETED, HELD, TRANSFERRING, SUSPENDED = range(1, 8)
_STATUSES = {
    IDLE: ("Idle", State.IDLE),
    RUNNING: ("Running", State.RUNNING),
    REMOVED: ("Removed", State.LEAVING),
    COMPLETED: ("Completed", State.LEAVING),
    HELD: ("Held", State.HELD),
    TRANSFERRING: ("TransferringOutput", State.RUNNING),
    SUSPENDED: ("Suspended", State.HELD),
}
# A grid job that its site has suspended can be Idle here.
NOT_STARTED = f'JobStatus == {HELD} || JobStatus == {IDLE} && GridJobStatus =!= "SUSPENDED"'
AT_SITE = f"(JobStatus == {HELD} ? {sites.MAY_RUN} : GridJobId isnt undefined)"

# Values of HoldReasonCode.
_BY_HAND = 1
_OUT_OF_RESOURCES = 34
OUT_OF_TIME = (46, 47)
# The gridmanager (0, 2), a credential (4), starting the job (6), and opening or moving files (7 to 14).
_TRANSIENT = {0, 2, 4, 6, *range(7, 15)}

TAGS = ("GlideinEntryName", "GlideinSubEntry", "GlideinClient", "GlideinBatch", "GlideinRequest")
_OF_SITE = ("JobUniverse", "GridJobId", "GridJobStatus", "LastRemoteStatusUpdate")
_CPU_TIMES = ("RemoteUserCpu", "RemoteSysCpu")
LISTED = (
    *(*TAGS, "GlideinEntrySubmitFile", "GlideinFrontendName", "GlideinCredentialIdentifier", "QDate"),
    *("ClusterId", "ProcId", "JobStatus", "JobCurrentStartDate", "EnteredCurrentStatus", "RemoteHost"),
    *("HoldReasonCode", "LastRejMatchReason", "GridResourceUnavailableTime", *_OF_SITE),
)
RECORDED = (
    *("ClusterId", "ProcId", "GlobalJobId", "GlideinBatch", "QDate", "JobStatus", "EnteredCurrentStatus"),
    *("JobCurrentStartDate", "CompletionDate", "LastRemoteHost", "ExitCode", "ExitBySignal", "ExitSignal"),
    *("RemoveReason", "LastJobStatus", "HoldReason", "HoldReasonCode", "LastHoldReason"),
    *("LastHoldReasonCode", "BatchRuntime", "maxWallTime", "ArcResources", "Owner", *_OF_SITE),
    *_CPU_TIMES,
)
_SUBMIT_FILE = re.compile(r".*/job\.(.+)\.condor")
_REMOVER = re.compile(r"\(by user ([^@)]*)[^)]*\)$")  # The schedd appends this to RemoveReason.
# Pilots share one copy of equal strings. On Python 3.12, sys.intern would never free them.
_shared = lru_cache(4096)(str)


def job_id(ad: Ad) -> str:
    return f"{ad['clusterid']}.{ad['procid']}"


def text(ad: Ad, name: str) -> str:
    return _shared(ad.get(name) or "")


def place_of(ad: Ad, backend: str) -> Place:
    """A GlideinWMS Factory's pilots have other tags, which are mapped too.

    Submit file gives the sub-entry, Frontend and class the client, and group and credential the request.
    """
    request = text(ad, "glideinrequest")
    if not ad.get("glideinbatch") and (credential := ad.get("glideincredentialidentifier")):
        request = _shared(f"{text(ad, 'glideinclient')}/{credential}")
    sub_entry = text(ad, "glideinsubentry")
    if not sub_entry:
        named = _SUBMIT_FILE.fullmatch(text(ad, "glideinentrysubmitfile"))
        sub_entry = named[1] if named else "default"
    return Place(
        backend,
        text(ad, "glideinentryname"),
        sub_entry,
        text(ad, "glideinfrontendname") or text(ad, "glideinclient"),
        request,
    )


def status_of(ad: Ad) -> tuple[str, State]:
    return _STATUSES.get(ad["jobstatus"]) or (f"JobStatus {ad['jobstatus']}", State.UNKNOWN)


def seen(ad: Ad, place: Place) -> Seen:
    """The pilot, with an empty job id: one ad may stand for many jobs."""
    status = ad["jobstatus"]
    native_state, state = status_of(ad)
    on_node = status in (RUNNING, TRANSFERRING, SUSPENDED)
    if status == IDLE and ad.get("gridjobstatus") == "SUSPENDED":
        state, on_node = State.HELD, True
    code = ad.get("holdreasoncode")  # A hold by a job transform may have none.
    ended = status == HELD and sites.has_ended(ad, code)
    return Seen(
        "",
        place,
        text(ad, "glideinbatch"),
        state,
        native_state,
        submitted=ad.get("qdate"),
        started=(ad.get("jobcurrentstartdate") or ad["enteredcurrentstatus"]) if on_node else None,
        reason=_reason(ad, state),
        passing=status == HELD and code in _TRANSIENT and not ended,
        at_site=sites.may_run(ad) if status == HELD else bool(ad.get("gridjobid")),
        site_job_id=sites.job_id(ad),
        node=_node(ad, "remotehost") if on_node else "",
        ended=ended,
    )


def _reason(ad: Ad, state: State) -> str:
    if state is State.HELD:
        return text(ad, "holdreason") if ad["jobstatus"] == HELD else "suspended"
    if state is not State.IDLE:
        return ""
    if ad.get("gridresourceunavailabletime"):
        return "HTCondor cannot reach the site"
    if sites.is_grid(ad) and not sites.job_id(ad):
        return "not sent to the site"
    return text(ad, "lastrejmatchreason").strip()


def _node(ad: Ad, name: str) -> str:
    return _shared(text(ad, name).rpartition("@")[2])


def ending(ad: Ad, stopped: float | None = None) -> Ending:
    """`stopped` is when a hold ended the pilot's run. The history has only the time of the removal."""
    started = ad.get("jobcurrentstartdate") or None
    ended = ad.get("completiondate") or stopped or ad["enteredcurrentstatus"]
    exit_code = None
    if ad["jobstatus"] != REMOVED:
        outcome, exit_code, message = _exit(ad)
    elif ad.get("lastjobstatus") != HELD:
        outcome, message = Outcome.REMOVED, text(ad, "removereason")
    else:
        outcome, exit_code, message = _hold(ad)
    # A site does not say why it ended a job, so the run time decides.
    limit = sites.time_limit(ad)
    if outcome in (Outcome.FAILED, Outcome.PREEMPTED) and started and limit and ended - started >= limit:
        outcome = Outcome.TIMED_OUT
    node, by_operator = _node(ad, "lastremotehost"), _by_operator(ad, message)
    return Ending(
        outcome, started, ended, exit_code, message, node, by_operator=by_operator, cpu_time=_cpu_time(ad)
    )


def _cpu_time(ad: Ad) -> float | None:
    """Both attributes are 0 from submission on, and stay so where a site reports nothing."""
    parts = (ad.get(name.lower()) for name in _CPU_TIMES)
    return sum(part for part in parts if isinstance(part, int | float) and part > 0) or None


def _by_operator(ad: Ad, message: str) -> bool:
    """A site removes only its own copy of a grid job, never the job in our schedd."""
    remover = _REMOVER.search(message) if message == ad.get("removereason") else None
    return remover is not None and (sites.is_grid(ad) or remover[1] == ad.get("owner"))


def _exit(ad: Ad) -> tuple[Outcome, int | None, str]:
    if ad.get("exitbysignal"):
        return Outcome.FAILED, None, f"killed by signal {ad.get('exitsignal')}"
    if (exit_code := ad.get("exitcode")) is None:
        return Outcome.UNKNOWN, None, ""
    return Outcome.FAILED if exit_code else Outcome.COMPLETED, exit_code, ""


def _hold(ad: Ad) -> tuple[Outcome, int | None, str]:
    """HTCondor holds a job that passes its time or memory or that its site drops. The hold says which."""
    which = "" if text(ad, "holdreason") else "last"
    code, reason = ad.get(f"{which}holdreasoncode"), text(ad, f"{which}holdreason")
    if code in OUT_OF_TIME:
        return Outcome.TIMED_OUT, None, reason
    if code == _OUT_OF_RESOURCES and "memory" in reason.lower():
        return Outcome.OUT_OF_MEMORY, None, reason
    if code == _BY_HAND or not sites.has_ended(ad, code):
        return Outcome.REMOVED, None, f"{text(ad, 'removereason')}; held: {reason}"
    if ad.get("gridjobstatus") in sites.FINISHED and ad.get("exitcode") is not None:
        return *_exit(ad)[:2], reason  # Only its output did not come back.
    taken_away = code == 0 and not sites.job_id(ad) and ad.get("gridjobstatus") != "FAILED"
    return Outcome.PREEMPTED if taken_away and ad.get("jobcurrentstartdate") else Outcome.FAILED, None, reason
