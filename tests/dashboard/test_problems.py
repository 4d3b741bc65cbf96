"""Which conditions become one problem, and whose view shows them."""

import base64
import json
from dataclasses import replace
from decimal import Decimal

import pytest

from broker.glideinwms.output import explain
from broker.model.controls import Closure, ClosureKind, Override
from broker.model.messages import without_messages
from broker.model.pilots import Outcome, State
from broker.model.recurrence import Recurrence
from broker.model.requests import Notice, Reading
from broker.model.scopes import Scope
from broker.state.credentials import Credential, read_credential
from broker.status import views
from broker.status.causes import gist
from tests.dashboard.trouble import broker_of, make_trouble, scrape, values
from tests.engine.rig import POOL, SECOND_BACKEND, simulated
from tests.glideinwms.factory import startup_result

HOUR = 3600


async def status(rig, *scopes):
    return await views.status(broker_of(rig), views.StatusQuery(scope=list(scopes)))


async def findings(rig, entry):
    return (await views.why(broker_of(rig), entry)).findings


def close(rig, scope, kind=ClosureKind.PAUSE, ahead=0, **more):
    return rig.control(Closure(Scope.parse(scope), kind, "ops", rig.clock.time() + ahead, **more))


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("No answer from ce1.example.org:9619", "No answer from gate.hep.example.ac.uk:443", True),
        (
            "Error from slot1_2@alpha: job 12.0 used 5 GB",
            "Error from slot1_14@beta: job 7.31 used 2.5 GB",
            True,
        ),
        ("down since Fri Jan  9 23:10:00 2026", "down since Mon Feb 16 01:00:59 2026", True),
        ("waited 45s", "waited 1h2m", True),
        ("lost https://a.invalid/5f3a9c21d0", "lost https://arc.invalid/09be77aa41", True),
        ("no such file /cvmfs/cms.cern.ch", "no such file /cvmfs/oasis.opensciencegrid.org", False),
        ("validation failed in setup.sh", "validation failed in check.sh", False),
        ("pilots fail (exit status 1)", "pilots fail (exit status 127)", False),
        ("ce1.example.org: quota exceeded", "ce1.example.org: permission denied", False),
    ],
)
def test_texts_have_one_cause_if_only_particulars_differ(one, other, same):
    assert (gist(one) == gist(other)) == same


@simulated
async def test_unmet_requests_follow_the_faults_unless_a_fault_explains_them(rig):
    await make_trouble(rig)
    await rig.ask(9, "cut-off")
    await rig.ask(9, "refusing")
    reply = await status(rig)
    assert [(each.level, each.code, each.entries) for each in reply.problems] == [
        ("error", "backend", ["cut-off"]),
        ("error", "budget", ["spent"]),
        ("error", "source", []),
        ("error", "credential", ["expired"]),
        ("error", "backoff", ["refusing"]),
        ("warning", "notice", []),
        ("warning", "held", ["held"]),
        ("warning", "stall", ["stalled"]),
        ("unmet", "max_total", ["well"]),
        ("unmet", "paused", ["paused"]),
        ("forecast", "budget", ["spending"]),
        ("forecast", "credential", ["expiring"]),
    ]
    assert [name for name, each in reply.entries.items() if each.failing] == ["stalled", "refusing"]
    assert [each.code for each in (await status(rig, "held")).problems] == ["source", "notice", "held"]


@simulated
async def test_one_cause_is_one_problem_and_a_client_sees_only_its_own(rig):
    await rig.start("".join(f"[entries.site{name}]\n" for name in "ABCD") + "[entries.off]\nenabled = false")
    for name in "ABCD":
        await rig.ask(4, f"site{name}", "astro")
        await rig.ask(1, f"site{name}", "bio")
    await rig.ask(2, "off", "bio")
    for name in "ABC":
        await rig.control(Override(Scope.parse(f"entries/site{name}"), "max_total", Decimal(5), "ops", 0))
        rig.hold(rig.jobs(entry=f"site{name}", client="astro"), f"site{name} is over its quota")
    rig.hold(rig.jobs(entry="siteA", client="bio"), "no proxy")
    await rig.ask(3, "siteB", "bio")
    await rig.wait(11)

    whole = await status(rig)
    assert [(each.where, each.clients, each.text) for each in whole.problems] == [
        ("3 entries", ["astro"], "3 sub-entries backed off, 12 held: e.g. siteA is over its quota"),
        ("entries/siteA", ["bio"], "1 held: no proxy"),
        (
            "3 entries",
            ["astro", "bio"],
            "15 more wanted, but e.g. max_total of entries/siteA is 5, with 5 used (override by ops)",
        ),
        ("entries/off", ["bio"], "2 more wanted, but off is disabled in the file"),
    ]
    for scope in ("clients/bio", "entries/*/clients/bio"):
        own = await status(rig, scope)
        assert "astro" not in own.model_dump_json()
        assert (own.summary.requested, own.summary.idle, own.summary.held) == (8, 3, 1)
        assert own.clients == {"bio": whole.clients["bio"]}
        assert (own.entries["siteA"].sub_entries["default"].total, own.entries["siteB"].failing) == (1, [])
        assert [each.code for each in own.problems] == ["held", "max_total", "disabled"]


@simulated
async def test_an_entry_is_closed_when_all_its_ways_are_and_that_is_no_alarm(rig):
    await rig.start("[entries]\ne.sub_entries = { a = {}, b = {} }\nlater = {}")
    await close(rig, "entries/later", ClosureKind.DOWNTIME, ahead=HOUR)
    await close(rig, "entries/e/sub_entries/a", ClosureKind.DOWNTIME)
    assert [each.closed for each in (await status(rig)).entries.values()] == [None, None]
    await close(rig, "entries/e/sub_entries/b", ClosureKind.DOWNTIME)
    reply = await status(rig)
    assert (reply.entries["e"].closed.code, reply.problems) == ("downtime", [])
    assert not any(each.problem for each in await findings(rig, "later"))


@simulated
async def test_a_recurring_downtime_closes_an_entry_only_in_its_windows(rig):
    await rig.start("[entries.e]")  # On a Monday, at midnight.
    await close(rig, "entries/e", ClosureKind.DOWNTIME, every=Recurrence.parse("01:00-02:00"))
    for closed in (False, True, False):
        [finding] = [each for each in await findings(rig, "e") if each.code == "downtime"]
        assert (bool((await status(rig)).entries["e"].closed), finding.problem) == (closed, closed)
        assert bool(values(await scrape(rig), "closed")) == closed
        await rig.wait(HOUR)


@simulated
async def test_stalls_are_one_problem_for_each_queue_and_none_while_it_cannot_be_listed(rig):
    await rig.start(SECOND_BACKEND + '[entries]\na = {}\nb = {}\nc = { backend = "two" }')
    for entry in "abc":
        await rig.ask(1, entry)
    await rig.wait(2 * HOUR)
    assert [(each.code, each.entries) for each in (await status(rig)).problems] == [
        ("stall", ["a", "b"]),
        ("stall", ["c"]),
    ]
    rig.world.queues["one"].down = 1
    await rig.wait(11)
    assert [each.code for each in (await status(rig)).problems] == ["backend", "stall"]


@simulated
async def test_why_gives_only_the_notices_that_bear_on_its_entry(rig):
    rig.use_pool()
    await rig.start(POOL + 'entries = ["e"]\n[entries]\ne = {}\nother = {}')
    await rig.stop()
    ads = [Notice(f"the ad {ad!r} is rejected: it is stale", None, entry, ad) for ad, entry in
           [("1", "e"), ("2", "e"), ("3", "other"), ("4", "gone"), ("global", None)]]  # fmt: skip
    general = [Notice(f"no entry fits a job: it needs {count} GPUs", "c") for count in range(9)]
    rig.ledger.demand.read("pool-1", Reading((), [*general, *ads]), "no collector")

    async def said(entry):
        return [each.text for each in await findings(rig, entry) if each.code != "no_request"]

    assert await said("other") == ["the ad '3' is rejected: it is stale"]
    assert await said("e") == [
        "pool-1 cannot be read: no collector",
        "the ad '1' is rejected: it is stale (and 1 more like it)",
        *(each.text for each in general[:5]),
        "4 more reasons for demand that is not served: see `status --problems`",
    ]


@simulated
async def test_why_leaves_out_the_jobs_of_a_client_that_the_entry_does_not_allow(rig):
    static = '[[demand]]\ntype = "static"\nclient = "a"\nentry = "open"\nidle = 0\n'
    await rig.start(static + '[entries]\nopen = {}\nclosed.allowed_clients = ["a"]')
    [source] = rig.ledger.demand.sources
    rig.ledger.demand.read(source, Reading((), [Notice("7 jobs fit no entry", "b")]), None)
    for entry, shown in (("open", True), ("closed", False)):
        assert any(each.client == "b" for each in await findings(rig, entry)) == shown


@simulated
async def test_pilots_that_are_held_without_a_reason_are_one_problem(rig):
    await rig.start("[entries]\na = {}\nb = {}")
    for entry in "ab":
        await rig.ask(1, entry)
    rig.hold(rig.jobs(), "")
    await rig.wait(11)
    assert [each.text for each in (await status(rig)).problems] == ["2 held: no reason is given"]


@simulated
async def test_a_validation_failure_has_its_test_detail_and_node_until_pilots_do_well(rig):
    def fail(jobs, node):
        for job in jobs:
            rig.world.end(job, Outcome.FAILED)
            job.ending = explain(replace(job.ending, exit_code=1), startup_result("No space", node=node))

    await rig.start("[entries.e]")
    rig.site(slots=20)
    await rig.ask(20, total=20)
    await rig.wait(11)
    fail(rig.jobs(State.RUNNING)[:1], "wn7")
    await rig.wait(11)
    [problem] = (await status(rig)).problems
    [ended] = [each for each in await findings(rig, "e") if each.code == "ended"]
    for text in (problem.text, ended.text):
        assert "on wn7" in text and text.endswith("validation failed in main/check.sh: No space")

    fail(rig.jobs(State.RUNNING)[:2], "wn8")
    await rig.wait(11)
    reply = await status(rig)
    [problem] = reply.problems
    assert problem.text.startswith("backed off, 3 failed on wn8, wn7: ") and "No space" in problem.text
    assert "No space" not in without_messages(reply.model_dump_json())

    rig.world.end(rig.jobs(State.RUNNING)[0], Outcome.COMPLETED)
    await rig.wait(HOUR)
    assert (await status(rig)).problems == []


def token(**claims):
    return f"e30.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode()}.c2ln"


@pytest.mark.parametrize(("lifetime", "ahead"), [(HOUR, 360), (24 * HOUR, 6 * HOUR), (999 * HOUR, 12 * HOUR)])
@pytest.mark.parametrize("claim", ["iat", "nbf", "neither"])
def test_a_credential_expires_soon_by_its_own_lifetime(tmp_path, lifetime, ahead, claim):
    file = tmp_path / "token"
    file.touch()
    start = file.stat().st_mtime - 99 * HOUR * (claim != "neither")
    end = start + lifetime
    file.write_text(token(exp=end, **{claim: start}))
    credential = read_credential(file, "scitoken", Credential())
    soon = [credential.expires_soon(end - left) for left in (ahead + 1, ahead - 1, 0)]
    assert soon == [False, True, False]


@simulated
async def test_a_one_hour_token_is_a_problem_only_once_its_renewal_is_overdue(rig):
    now = rig.clock.time()
    (rig.path.parent / "t").write_text(token(iat=now, exp=now + HOUR))
    await rig.start('[entries.e]\ncredentials.scitoken_file = "t"')
    for wait, codes in ((50 * 60, []), (5 * 60, ["credential"])):
        await rig.wait(wait)
        assert [each.code for each in (await status(rig)).problems] == codes
        assert values(await scrape(rig), "credential_expires_soon") == {("e", "scitoken"): len(codes)}
