"""What operators change in the dashboard, in real Chromium, on the real daemon."""

import re
import signal
from datetime import UTC, datetime, timedelta

from playwright.async_api import expect

from tests.daemon import static
from tests.dashboard.console import MARKUP, shell, site
from tests.waiting import eventually


def limits(daemon, key="max_idle"):
    return {
        each["scope"]: each["limit"] for each in daemon.api("GET", "/limits")["limits"] if each["key"] == key
    }


def token(daemon, name, role="operator"):
    return daemon.api("POST", "/tokens", {"name": name, "role": role})["secret"]


async def test_two_operators_do_not_overwrite_each_other_unawares(consoles, daemons):
    daemon = daemons(site(south={"limits": {"max_idle": 50}})).start()
    ann, bob = await consoles(), await consoles()
    daemon.reaches("north", idle=4)
    await ann.open(daemon, "entries/north", token(daemon, "ann"))
    await bob.open(daemon, "entries/north", token(daemon, "looker", "reader"))
    await ann.press("Edit max_idle of entries/north")
    await ann.preview("northastro02", max_idle="6", reason="more ro")

    await bob.press("Set limits")
    await expect(bob.dialog).to_contain_text("The token looker has the role reader")
    await bob.preview("max_idle43", max_idle="-1", ttl="2h", reason=MARKUP, token=token(daemon, "bob"))
    await bob.confirm("Set limits")

    # Ann's page learns of it, but her form keeps what she saw, and what she typed.
    await ann.shows_as_text(ann.page.locator("main"))
    await ann.dialog.get_by_label("Reason").press("End")
    await ann.page.keyboard.type("om")
    await ann.choose("Set limits")
    await expect(ann.alert).to_contain_text("max_idle of entries/north is 3 (override by bob")
    await ann.shows_as_text(ann.alert)
    await expect(ann.dialog).to_contain_text("now 3, by bob")
    await expect(ann.dialog.get_by_label("max_idle")).to_have_value("6")
    assert limits(daemon)["entries/north"] == 3
    await ann.preview("max_idle36")
    await ann.confirm("Set limits")
    await expect(ann.card("Limits")).to_contain_text("by ann: more room (the file has 4)")

    # The same for a selection, and for a reset.
    await ann.follow("Limits")
    await ann.press("Set limits")
    await ann.preview("Limits raised: 1, lowered: 1, left: 0.", max_idle="20")
    await ann.preview("Limits raised: 2, lowered: 0", max_idle="5,000")
    await ann.preview("1 of 2 scopes", max_idle="20", bound="at_least")
    daemon.api("PATCH", "/entries/south/limits", {"max_idle": 10})
    await ann.choose("Set limits")
    await expect(ann.alert).to_contain_text("max_idle of entries/south is 10 (override by admin")
    await ann.preview("change 2 scopes", max_idle="+50%")
    await ann.confirm("Set limits")
    assert limits(daemon) == {"entries/north": 9, "entries/south": 15}
    await ann.press("Reset max_idle of entries/south")
    await expect(ann.card("Preview")).to_contain_text("max_idle1550")
    daemon.api("PATCH", "/entries/south/limits", {"max_idle": 11})
    await ann.choose("Reset")
    await expect(ann.card("Preview")).to_contain_text(re.compile("changed since your preview.*max_idle1150"))
    await ann.confirm("Reset")
    await ann.press("Export")
    await expect(ann.dialog.locator("pre")).to_contain_text("[entries.north.limits]\nmax_idle = 9")

    # Nor is a limit for other hours replaced unseen, though the one in force has not moved.
    await ann.choose("Close")
    await ann.press("Edit max_total of entries/north")
    night = f"{datetime.now(UTC) + timedelta(days=3):%a} 01:00-02:00"
    await ann.preview("max_total830", max_total="30", every=night)
    daemon.api("PATCH", "/entries/north/limits", {"max_total": 2, "every": night, "reason": "backup"})
    await ann.choose("Set limits")
    await expect(ann.card("Preview")).to_contain_text(re.compile("changed since your preview.*backup"))

    await bob.follow("Audit")
    await bob.filter("Who", "bob")
    await expect(bob.rows("Newest first")).to_have_count(1)
    await bob.shows_as_text(bob.rows("Newest first"))
    await bob.follow("Tokens")
    await expect(bob.card("A token is needed")).to_contain_text("needs the role admin")


async def test_an_operator_works_by_keyboard_alone(console, daemons):
    daemon = daemons(site(**{f"site{number}": {} for number in range(499)})).start()
    page, keys = console.page, console.page.keyboard

    async def use(locator, key="Enter"):
        await console.tab_to(locator)
        await keys.press(key)

    await console.open(daemon)
    await use(page.get_by_role("link", name="Entries", exact=True))
    await expect(console.title).to_be_focused()
    await keys.type("/site49")
    await expect(console.rows("Entries")).to_have_count(10)
    await use(page.get_by_label("Tick site49", exact=True), "Space")
    for key in ("ArrowDown", "ArrowDown", "Space"):
        await keys.press(key)

    # A row keeps the focus while it moves.
    daemon.api("PUT", "/requests/bio/site491", {"idle": 2})
    await console.refreshes(console.rows("Entries").first, "site491")
    await expect(page.get_by_label("Tick site491")).to_be_focused()

    await keys.press("/")
    await use(console.button("Pause"))
    await expect(console.dialog.get_by_label("Lasts")).to_be_focused()
    for label, text in {"Lasts": "12:00", "Reason": "work", "Token": f"{daemon.token}\n"}.items():
        await console.tab_to(console.dialog.get_by_label(label))
        await keys.type(text)
    await expect(console.alert).to_contain_text("minutes to Slurm")
    await console.tab_to(console.dialog.get_by_label("Lasts"))
    await keys.type("2h\n")
    await expect(console.card("Preview")).to_be_focused()
    await keys.press("Enter")  # One too many confirms nothing.
    assert daemon.status()["closures"] == []
    await use(console.dialog.get_by_role("button", name="Pause"))
    await expect(console.card("Result")).to_be_focused()
    await keys.press("Escape")
    await expect(console.button("Pause")).to_be_focused()
    paused = {(each["scope"], each["reason"]) for each in daemon.status()["closures"]}
    assert paused == {("entries/site49", "work"), ("entries/site491", "work")}

    await keys.type("/ce2\n")
    await expect(console.title).to_have_text("north")
    await expect(console.title).to_be_focused()
    chart = page.get_by_role("slider")
    await console.refreshes(page.locator(".legend"), "Requested 6Idle 4")
    await use(chart, "Home")
    await expect(chart).to_have_attribute("aria-valuetext", re.compile("\N{EN DASH} idle"))
    eventually(lambda: daemon.rows("SELECT count(DISTINCT entry) AS n FROM samples") == [{"n": 500}])


async def test_closures_requests_tokens_and_a_reload(console, daemons):
    daemon = daemons(
        site(south={"budget": {"core_hours": 9, "period": "month"}, "pilot": {"walltime": "1h"}})
    )
    await console.open(daemon.start(), "entries/north", daemon.token)
    daemon.reaches("north", idle=4)
    await console.page.get_by_role("combobox").select_option("entries/north/sub_entries/ce2")
    await console.press("Drain")
    await console.preview("Pilots to be removed: 2", started="retire", deadline="2h")
    await console.confirm("Drain")
    await expect(console.card("Closures")).to_contain_text("north / ce2closeddrain, glideins retire before")
    await console.press("Resume")
    await console.confirm("Resume", "Lifted (1)")

    # An Enter that comes before the unasked preview has its answer is not lost.
    daemon.process.send_signal(signal.SIGSTOP)
    await console.press("Pause")
    await console.dialog.get_by_label("Lasts").press_sequentially("2h\n")
    daemon.process.send_signal(signal.SIGCONT)
    await expect(console.card("Preview")).to_contain_text("by admin until")
    await console.choose("Cancel")

    await console.open(daemon, "closures?scope=north")
    await console.press("Downtime")
    await console.preview("This would change 1 scope", start="Now")
    await console.fill(start="tomorrow")
    await console.choose("Preview")
    await expect(console.alert).to_contain_text("Tomorrow is not a time")
    await console.preview(
        "from 2131-03-01 08:00 UTC", start="2131-03-01 9:00+01:00", ttl="10h", drain_ahead=True
    )
    await console.confirm("Schedule")
    await console.press("Downtime")
    await console.preview("every Sat,Sun", start="+1d 12h", every="sat, sun")
    await console.confirm("Schedule")
    await console.rows("Pauses, drains and downtimes").filter(has_text="every").get_by_role("button").click()
    await console.confirm("Lift it")
    [left] = daemon.status()["closures"]
    assert (left["until"], left["drain_ahead"]) == ("2131-03-01T18:00:00.000Z", True)
    await console.press("Cancel downtimes")
    await console.confirm("Lift them", "Lifted (1)")

    await console.open(daemon, "limits?scope=south")
    await console.press("Edit the budget of entries/south")
    await console.preview("budget912.5", budget="12.5")
    await console.confirm("Set limits")
    await expect(console.card("Budgets")).to_contain_text("0 of 12.5 core hours")
    await console.press("Set limits")
    await console.preview("max_total8none", max_total="None", every="Mon-Fri 18:00-08:00")
    await console.confirm("Set limits")
    await expect(console.card("Limits in force")).to_contain_text("none by admin, every Mon-Fri 18:00-08:00")

    await console.follow("Requests")
    await console.press("Set a request")
    await console.fill(client="bio", entry="south", idle="2", total="3")
    await console.confirm("Set the request", "bio asks for 2 idle at south")
    daemon.reaches("south", idle=2)
    await console.press("Withdraw the request of bio at south")
    # The answer is shown even if the form is closed before it comes.
    daemon.process.send_signal(signal.SIGSTOP)
    await console.choose("Withdraw")
    await console.page.keyboard.press("Escape")
    await expect(console.page.locator("dialog")).to_be_empty()
    daemon.process.send_signal(signal.SIGCONT)
    await expect(console.card("Result")).to_contain_text("Withdrawn.")
    await console.choose("Close")
    await expect(console.rows("Requests")).to_have_count(1)

    # A file that is edited after the preview is not loaded unseen.
    await console.follow("Daemon")
    daemon.config["entries"]["south"]["budget"]["core_hours"] = 20
    daemon.write()
    await console.press("Reload the configuration")
    await expect(console.card("Preview")).to_contain_text("budget of entries/south stays 12.5")
    daemon.config["entries"]["east"] = {}
    daemon.write()
    await console.choose("Reload")
    await expect(console.card("Preview")).to_contain_text("changed since your preview")
    assert "east" not in daemon.status()["entries"]
    await console.confirm("Reload", "entries/east")

    daemon.stop()
    await console.refreshes(console.alert, "The daemon does not answer")
    daemon.start()  # The tab's token outlasts that.
    await console.follow("Tokens")
    await console.press("Create a token")
    await console.fill(name="feeder", role="client", client="bio", ttl="90d")
    await console.choose("Create")
    secret = await console.dialog.locator("pre").text_content()
    await console.choose("Close")
    whose = daemon.request("GET", "/api/v1/whoami", headers={"Authorization": f"Bearer {secret}"})
    assert whose == (200, {"name": "feeder", "role": "client", "client": "bio"})
    await expect(console.page.locator("body")).not_to_contain_text(secret)
    await console.press("Revoke admin")
    await console.confirm("Revoke", "Revoked admin.")
    await expect(console.card("A token is needed")).to_be_visible()


async def test_advice_shows_its_evidence_and_is_applied_after_a_preview(console, daemons, scratch):
    def reporting(busy):
        times = f"busy={busy} lost=0 startup=0 waiting={2 - busy} draining=0"
        return f"sleep 2; echo pilot work: age=2 final=1 jobs={busy} failed=0 {times} cpus=1"

    ten = {"max_idle": 10, "max_total": 10}
    entries = {
        name: {"limits": ten, "pilot": shell(reporting(busy))} for name, busy in (("busy", 2), ("idle", 0))
    }
    daemon = daemons(
        site(20, **entries) | {"demand": [static("astro", name, 10) for name in entries]}
    ).start()
    eventually(lambda: len(daemon.api("GET", "/advice")["advice"]) == 2)
    await console.open(daemon, token=daemon.token)
    await expect(console.card("Advice")).to_contain_text("busy: raise max_total from 10 to 15")
    assert set(await console.calls_within_an_hour()) <= {"whoami", "status", "usage"}
    await console.follow("Evidence")
    advice = console.card("Best first")
    for text in (
        "Too little history to judge north",
        "EvidenceIt stood at its limit",
        "pilot-broker pause entries/idle",
    ):
        await expect(advice).to_contain_text(text)
    assert "advice" not in await console.calls_within_an_hour()
    async with console.page.expect_request("**/advice?*"):
        await console.press("Read again")
    await console.press("Export")
    await expect(console.dialog).to_contain_text("entries.busy.limits.max_total = 15")
    await console.choose("Close")
    await console.press("Preview and apply at entries/busy")
    await expect(console.card("Preview")).to_contain_text("max_total1015")
    daemon.api("PATCH", "/entries/busy/limits", {"max_total": 12})
    await console.choose("Set limits")
    await expect(console.alert).to_contain_text("max_total of entries/busy is 12 (override by admin")
    daemon.api("DELETE", "/entries/busy/limits")
    await console.preview("max_total1015")
    await console.confirm("Set limits")
    await console.press("Preview and apply at entries/idle")
    await console.confirm("Pause")
    await expect(advice).not_to_contain_text("entries/idle")
    assert limits(daemon, "max_total")["entries/busy"] == 15
    assert [each["scope"] for each in daemon.status()["closures"]] == ["entries/idle"]


async def test_on_the_grid_held_pilots_are_released_and_only_those_previewed_are_removed(
    console, grid, daemons
):
    config = site() | {"backends": {"here": {"type": "htcondor", "schedd": "factory@grid"}}}
    config["defaults"]["htcondor"] = {"submit": {"requirements": "false"}}
    daemon = daemons(config | {"demand": [static("astro", "north", 4, total=4)]}).start()
    daemon.reaches("north", idle=4)

    def jobs():
        return {f"{job['ClusterId']}.{job['ProcId']}": job["JobStatus"] for job in grid.condor_q(daemon.name)}

    first, second, *_ = jobs()
    grid.run("condor_hold", "-reason", MARKUP, first)
    await console.open(daemon, token=daemon.token)
    await console.shows_as_text(console.card("Problems"))
    await console.card("Entries").get_by_role("link").click()
    await console.shows_as_text(console.card("Reasons"))
    await console.follow("Find, release or remove")
    await console.filter("Reason contains", "<img")
    await expect(console.rows("Newest first")).to_have_count(1)
    await console.shows_as_text(console.rows("Newest first"))
    await console.press("Release")
    await console.confirm("Release", "Asked to release 1 of 1")
    assert jobs()[first] == 1
    daemon.reaches("north", held=0)

    grid.run("condor_hold", "-reason", MARKUP, first)
    daemon.reaches("north", held=1)
    await console.press("Remove")
    await console.preview("This would remove 1 of 1", running=True, force=True)
    grid.run("condor_hold", "-reason", MARKUP, second)
    daemon.reaches("north", held=2)
    await console.confirm("Remove", "Asked to remove 1 of 1")
    eventually(lambda: first not in jobs())
    assert jobs()[second] == 5
