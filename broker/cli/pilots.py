"""`pilots`, `logs`, `remove`, `release` and `probe`."""

import time
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import Annotated

import typer

from broker.cli import remote
from broker.cli.common import FAILED, argument, fail, option, safe, say, seconds_of
from broker.cli.remote import Api, ChangeOptions, EntryArgument, Json, Where, command, named
from broker.cli.tables import named_items, table, when
from broker.model.pilots import Outcome, State
from broker.model.units import format_duration

app = typer.Typer()

_POLL = 1.0
ShownState = StrEnum("ShownState", {name: name for name in map(str, (*State, "ended"))})  # type: ignore[misc]


@dataclass
class Filter:
    id: Annotated[list[int] | None, option("--id ID", "The broker's id of a pilot.")] = None
    job: Annotated[str | None, option("--job JOB", "A job id, in the queue or at the site.")] = None
    batch: Annotated[str | None, option("--batch BATCH", "A batch's id.")] = None
    client: remote.ClientOption = None
    state: Annotated[
        list[ShownState] | None, option("--state", "Only pilots in this state.", case_sensitive=False)
    ] = None
    matching: Annotated[str | None, option("--matching TEXT", "Part of a pilot's reason or message.")] = None
    older_than: Annotated[
        str | None, option("--older-than DURATION", "Only pilots that have been in their state this long.")
    ] = None


@command(app)
def pilots(
    api: Api,
    where: Where,
    which: Filter,
    ended: Annotated[bool, option("--ended", "List ended pilots instead of live ones.")] = False,
    everything: Annotated[bool, option("--all", "List both live and ended pilots.")] = False,
    outcome: Annotated[
        list[Outcome] | None, option("--outcome", "Only pilots with this outcome.", case_sensitive=False)
    ] = None,
    history: Annotated[bool, option("--history", "Show each pilot in full, with its history.")] = False,
    limit: remote.LimitOption = 100,
    before: remote.BeforeOption = None,
) -> None:
    """List pilots, the newest first."""
    show = "all" if everything else "ended" if ended else None
    query = where.query | vars(which) | {"outcome": outcome, "show": show}
    reply = api.pages("/pilots", "pilots", query, limit, before)
    if history:
        reply["pilots"] = [api.get(f"/pilots/{pilot['id']}") for pilot in reply["pilots"]]
    api.show(reply, _pilots)


def _pilots(reply: Json) -> None:
    if not reply["pilots"]:
        say("No pilot matches.")
    elif "history" in reply["pilots"][0]:
        for index, pilot in enumerate(reply["pilots"]):
            _in_full(pilot, first=not index)
    else:
        work = "payloads efficiency" if any(pilot.get("work") for pilot in reply["pilots"]) else ""
        node = "node" if any(pilot["node"] for pilot in reply["pilots"]) else ""
        table(
            reply["pilots"],
            f"pilot entry sub_entry client job state since {node} {work} reason",
            gap=False,
            pilot="id",
            job=lambda pilot: pilot["job_id"] or None,
            state=_state,
            node=lambda pilot: pilot["node"] or None,
            since=lambda pilot: when(pilot["since"]),
            payloads=lambda pilot: pilot["work"] and _payloads(pilot["work"]),
            efficiency=lambda pilot: pilot["work"] and _efficiency(pilot["work"]),
            reason=_reason,
        )


def _state(pilot: Json) -> str:
    exited = f" (exit status {pilot['exit_code']})" if pilot["exit_code"] else ""
    return f"{pilot['outcome'] or pilot['state']}{exited}"


def _reason(pilot: Json) -> str:
    return str(pilot["message"] if pilot["ended"] else pilot["reason"] or pilot["removal"])


def _payloads(work: Json) -> str:
    return f"{work['payload_jobs']}" + (
        f" ({work['payload_failed']} failed)" if work["payload_failed"] else ""
    )


def _efficiency(work: Json) -> str | None:
    return None if work["efficiency"] is None else f"{work['efficiency']:.0%}"


def _work_in_words(work: Json) -> Json:
    units = {"cpus": "cpus", "memory": "MB of memory", "disk": "KB of disk", "gpus": "GPUs"}
    slot = [f"{work['slot'][key]} {unit}" for key, unit in units.items() if work["slot"][key]]
    return {
        "payloads": _payloads(work) + ("" if work["final"] else ", when it last reported"),
        "efficiency": _efficiency(work),
        "cpu_time": None if work["cpu_seconds"] is None else format_duration(work["cpu_seconds"]),
        "slot": ", ".join(filter(None, [*slot, work["slot"]["system"]])),
    }


def _in_full(pilot: Json, first: bool) -> None:
    say("\n" * (not first) + f"Pilot {pilot['id']}: {_state(pilot)}")
    keys = "entry sub_entry client backend batch job_id site_job_id node native_state reason removal message"
    facts = {key: pilot[key] for key in keys.split()}
    if work := pilot.get("work"):
        facts |= _work_in_words(work)
    elif pilot["started"]:
        facts["payloads"] = "unknown"
    for key, text in facts.items():
        if text:
            say(f"  {key:<13} {safe(text)}")
    table(pilot["history"], "time what detail", time="at")


@command(app)
def logs(api: Api, pilot: Annotated[str, argument("PILOT", "The pilot's id, or its job id.")]) -> None:
    """Print a pilot's output, as far as it has come back."""
    numbered = pilot.isascii() and pilot.isdigit() and len(pilot) < 19
    found = [api.get(f"/pilots/{pilot}")] if numbered else api.get("/pilots", {"job": pilot})["pilots"]
    if len(found) != 1:
        choices = ", ".join(f"{each['id']} (at {each['entry']})" for each in found)
        fail(f"Several pilots had that job id: give {choices}." if found else "No pilot has that job id.")
    api.show(api.get(f"/pilots/{found[0]['id']}/logs"), lambda reply: _logs(found[0], reply))


def _logs(pilot: Json, reply: Json) -> None:
    # A job id can be a plain number too, so say whose output this is.
    whose = safe(f"pilot {pilot['id']} (job {pilot['job_id']} at {pilot['entry']})")
    for key, title in (("stdout", "standard output"), ("stderr", "standard error")):
        if reply[key]:
            say(f"==> {title} of {whose} <==\n" + reply[key].replace("\r\n", "\n").removesuffix("\n"))
    if not any(reply.values()):
        say("There is no output. It may come back only when the pilot ends.", err=True)


@command(app)
def remove(
    api: Api,
    where: Where,
    which: Filter,
    how: ChangeOptions,
    running: Annotated[bool, option("--running", "Also pilots that may have started.")] = False,
    force: Annotated[
        bool, option("--force", "Drop pilots from the queue without waiting for the site.")
    ] = False,
) -> None:
    """Remove pilots. While a request stands they are replaced, unless their scope is paused."""
    reply = api.change("POST", "/remove", how, where.query | vars(which), running=running, force=force)
    started = "" if running else "have started or have reached their site (see --running), or "
    _acted(api, reply, "remove", f"{started}are not in a queue yet")


@command(app)
def release(api: Api, where: Where, which: Filter, how: ChangeOptions) -> None:
    """Release held pilots, as far as pauses and limits allow."""
    reply = api.change("POST", "/release", how, where.query | vars(which))
    _acted(api, reply, "release", "are not held, or stay held" if reply["withheld"] else "are not held")
    if withheld := reply["withheld"]:
        fail("\n".join(f"{count} stay held: {safe(reason)}" for reason, count in withheld.items()))


def _acted(api: Api, reply: Json, verb: str, spared: str) -> None:
    def in_words(reply: Json) -> None:
        chosen, matched = sum(each["count"] for each in reply["chosen"]), reply["matched"]
        did = "Dry run; this would" if reply["dry_run"] else "Tried to" if reply["errors"] else "Asked to"
        others = f" The others {spared}." if chosen < matched else ""
        say(
            f"{did} {verb} {chosen} of {matched} matching pilots.{others}" if matched else "No pilot matches."
        )
        table(reply["chosen"], "entry state pilots", pilots="count")

    api.show(reply, in_words)
    if errors := reply["errors"]:
        fail("\n".join(f"The back end {name} failed: {safe(error)}" for name, error in errors.items()))


@command(app)
def probe(
    api: Api,
    entry: EntryArgument,
    client: Annotated[str, option("--client CLIENT", "Whose pilot to send.")],
    credentials_from: Annotated[
        str | None,
        option(
            "--credentials-from ENTRY", "Send the tokens that the Frontend has made for this other entry."
        ),
    ] = None,
    timeout: Annotated[
        str, option("--timeout DURATION", "Stop following the pilots after this long.")
    ] = "1h",
) -> None:
    """Send one test pilot to each sub-entry, within the limits, and follow each to its end."""
    seconds = seconds_of("--timeout", timeout)
    entry = named("an entry", entry.removeprefix("entries/"))
    body = {"client": client}
    if credentials_from is not None:
        body["credentials_from"] = named("an entry", credentials_from.removeprefix("entries/"))
    sent = api.call("POST", f"/entries/{entry}/probe", body=body)
    verdicts: Json = {}
    for sub, text in sent["not_sent"].items():
        verdicts[sub] = {"verdict": "not sent", "text": text, "pilot": None}
        say(f"{sub}: not sent: {safe(text)}", err=True)
    for pilot in _follow(api, list(sent["pilots"].values()), seconds):
        verdict = (
            "passed" if pilot["outcome"] == "completed" else "failed" if pilot["ended"] else "unfinished"
        )
        verdicts[pilot["sub_entry"]] = {"verdict": verdict, "text": _progress(pilot), "pilot": pilot}
    reply = {"entry": entry, "client": client, "sub_entries": dict(sorted(verdicts.items()))}
    api.show(reply, partial(_verdicts, api))
    if any(each["verdict"] != "passed" for each in verdicts.values()):
        raise typer.Exit(FAILED)


def _follow(api: Api, ids: list[int], seconds: float) -> list[Json]:
    """Prints each change until all pilots have ended, the time is up, or Ctrl-C is pressed."""
    began, told = time.monotonic(), dict[int, str]()
    found: list[Json] = []
    try:
        while ids:
            found = api.get("/pilots", {"id": ids, "limit": len(ids)})["pilots"][::-1]
            elapsed = time.monotonic() - began
            for pilot in found:
                if told.get(pilot["id"]) != (text := _progress(pilot)):
                    told[pilot["id"]] = text
                    about = f"{pilot['sub_entry']}: pilot {pilot['id']}"
                    say(f"{format_duration(int(elapsed)):>6}  {about} {safe(text)}", err=True)
            if all(pilot["ended"] for pilot in found) or elapsed >= seconds:
                break
            time.sleep(_POLL)
    except KeyboardInterrupt:
        if not found:
            raise
    return found


def _progress(pilot: Json) -> str:
    node = f" on {pilot['node']}" if pilot["node"] else ""
    return _state(pilot) + node + (f": {words}" if (words := _reason(pilot)) else "")


def _verdicts(api: Api, reply: Json) -> None:
    verdicts = reply["sub_entries"]
    rows = [each | {"pilot": each["pilot"] and each["pilot"]["id"]} for each in named_items(verdicts)]
    table(rows, "sub_entry verdict pilot detail", sub_entry="name", detail="text")
    if any(each["pilot"] for each in verdicts.values()):
        say(f"\n`pilot-broker logs PILOT{api.address_options}` prints a pilot's output.")
    if left := [f"--id {e['pilot']['id']}" for e in verdicts.values() if e["verdict"] == "unfinished"]:
        removal = f"pilot-broker remove --running {' '.join(left)}{api.address_options}"
        say(f"Unfinished pilots stay in their queue: `{removal}`.")
