"""What the dashboard shows, in real Chromium, on the real daemon."""

import base64
import json
import re
import socket
import time

from playwright.async_api import expect

from tests.daemon import static
from tests.dashboard.console import MARKUP, shell, site
from tests.waiting import eventually
from tests.web.test_access import certify


def factory():
    """777 entries, of which 461 are enabled, with five problems."""
    entries = {f"site{n}": {"enabled": n < 457, "attributes": {"VOs": "ATLAS"}} for n in range(773)}
    for n in range(100, 200):
        entries[f"site{n}"] = {
            "credentials": {"scitoken_file": "lost.token"},
            "attributes": {"VOs": "LHCb,CMS"},
        }
    gateways = {"ce1": {}, "ce2": {"pilot": shell("echo no cvmfs >&2; exit 3")}, "ce3": {}}
    entries["gated"] = {"backend": "running", "pilot": shell("sleep 600"), "sub_entries": gateways}
    entries["gated"]["limits"] = {"max_idle": 12, "max_total": 12}
    entries["spent"] = {"budget": {"core_hours": 10, "period": "total"}, "pilot": {"walltime": "10h"}}
    config = site(**entries, **{"west@x:1+": {}})
    config["backends"]["running"] = {"type": "local", "slots": 12}
    config["demand"] += [static("bio", "gated", 12), static("bio", "spent", 3), static("geo", "west@x:1+", 1)]
    config["demand"] += [static("geo", f"site{n}", 1) for n in range(100, 200)]
    return config


async def test_five_problems_are_on_the_first_screen_and_every_view_of_them_is_a_link(console, daemons):
    daemon, page = daemons(factory()), console.page
    daemon.config["broker"]["interval"] = "2s"
    daemon.start().api("POST", "/downtime?scope=west@x:1%2B", {"reason": "new cooling"})
    daemon.api("PUT", "/requests/geo/west@x:1+", {"idle": 2})
    eventually(lambda: daemon.status()["entries"]["gated"]["failing"])
    await console.open(daemon)
    problems = console.card("Problems").get_by_role("listitem")
    for text in (
        "lost.token does not exist",
        "gated / ce2",
        "budget",
        "max_idle of entries/north",
        "new cooling",
    ):
        await expect(problems.filter(has_text=text)).to_be_in_viewport(ratio=1)
    await expect(console.card("Problems")).to_contain_text("777 entries, 461 enabled")
    await expect(page).to_have_title(re.compile(r"^3 errors, \d unmet"))
    await expect(console.rows("Entries").filter(has_text="gated")).to_contain_text("1 of 3 failing: ce2")

    await console.follow("100 entries")
    await expect(console.card("Entries")).to_contain_text("100 of 777 entries")
    await console.follow("Entries")
    await console.press("Show all 777")
    await expect(console.rows("Entries")).to_have_count(777)
    await page.get_by_role("searchbox").fill("disabled")
    await expect(console.card("Entries")).to_contain_text("The 316 found")
    await page.get_by_role("searchbox").fill("")
    await console.follow("Why?")
    await expect(page.locator("main section")).to_have_count(20)
    await expect(console.card("gated")).to_contain_text("ce2")
    await page.go_back()
    await expect(console.rows("Entries")).to_have_count(777)
    await console.filter("Attributes", "VOs=cms")
    await expect(console.rows("Entries")).to_have_count(100)
    await console.press("Entry")
    await console.press("Entry")
    await page.get_by_role("searchbox").fill("SITE15")
    await page.get_by_label("Tick site157").check()
    await page.reload()
    await expect(console.rows("Entries").get_by_role("link")).to_have_text(
        [f"site15{n}" for n in range(9, -1, -1)]
    )
    await expect(page.get_by_label("Tick site157")).to_be_checked()
    await expect(page.get_by_role("searchbox")).to_have_value("SITE15")

    # A selection goes along to other views, and a bad one can be put right.
    await console.follow("Limits")
    await expect(console.card("Limits in force").locator("header")).to_contain_text("200")
    await console.filter("Scopes", "nothing*")
    await expect(console.alert).to_have_text("No scope matches entries/nothing*.")
    await page.go_back()
    await expect(page.get_by_label("Scopes")).to_have_value("")
    await expect(page.get_by_label("Attributes")).to_have_value("VOs=cms")
    await page.go_back()
    await console.follow("Why?")
    await expect(console.card("site157")).to_contain_text("lost.token does not exist")
    await page.go_back()
    await expect(page.get_by_label("Tick site157")).to_be_checked()
    await page.go_forward()
    await expect(console.title).to_have_text("Reasons")

    await console.follow("Overview")
    await console.card("Clients").get_by_role("link", name="geo").click()
    await expect(page.locator(".tiles .requested")).to_have_text("Requested103")
    await expect(console.card("Problems")).not_to_contain_text("ce2")
    await console.follow("100 entries")  # What is changed from here is still that client's alone.
    await expect(console.rows("Entries")).to_have_count(100)
    await console.follow("Why?")
    assert "scope=entries/site100/clients/geo&" in console.address
    await console.open(daemon, "entries?scope=entries/gated/sub_entries/ce2")
    await page.get_by_label("Tick gated").check()
    await expect(console.card("Entries")).to_contain_text("1 ticked, with all their sub-entries")
    await console.open(daemon, "entries/west%40x%3a1%2B")
    await expect(console.title).to_have_text("west@x:1+")
    await console.open(daemon, "clients/geo")
    await page.get_by_role("searchbox").fill("downtime")
    await console.rows("Entries").get_by_role("link", name="west@x:1+").click()
    await expect(console.card("Closures")).to_contain_text("new cooling")
    await console.press("Week")
    await page.reload()
    await expect(page.get_by_role("slider")).to_have_attribute("aria-valuemax", "168")

    daemon.stop()
    await console.refreshes(console.alert, "The daemon does not answer. What follows is from")
    daemon.start("--shadow")
    await console.refreshes(page.locator(".banner"), "This daemon is a shadow")
    await expect(console.alert).to_have_count(0)
    await expect(console.button("Pause")).to_be_disabled()
    await console.open(daemon, "entries/nortt")
    await expect(console.alert).to_have_text("There is no entry nortt; did you mean north?")
    await console.open(daemon, "entries/../tokens")
    await expect(console.title).to_have_text("No such page")


async def test_many_problems_of_one_kind_neither_hide_another_nor_widen_the_page(console, daemons, scratch):
    files = {letter: f"{letter * 150}.token" for letter in "abcdefghijkl"}
    entries = {f"site_{each}": {"credentials": {"scitoken_file": file}} for each, file in files.items()}
    claims = json.dumps({"iat": int(time.time()) - 86400, "exp": int(time.time()) + 3600})
    (scratch / "old.token").write_text(f"e30.{base64.urlsafe_b64encode(claims.encode()).decode()}.c2ln")
    entries["old"] = {"credentials": {"scitoken_file": "old.token"}}
    config = site(**entries)
    config["demand"] += [static("bio", name, 1) for name in entries]
    daemon = daemons(config).start()
    daemon.reaches("north", idle=4)
    await console.open(daemon)
    await console.refreshes(console.title, "12 errors, 1 unmet")
    problems = console.card("Problems").get_by_role("listitem")
    await expect(problems).to_have_count(10)
    await expect(problems.nth(-2)).to_contain_text("max_idle of entries/north")
    await console.tab_to(problems.first.locator(".clamped"))
    await console.follow("Daemon")
    await console.press("Show all 13")
    await expect(console.rows("Credentials").last).to_contain_text("old.tokenoverdue")
    scroller = console.card("Credentials").locator(".scroll")
    assert await scroller.evaluate("(each) => each.scrollWidth <= each.clientWidth")


async def test_a_probe_gives_verdicts_and_a_pilots_words_stay_text(console, daemons):
    times = "busy=3 lost=1 startup=2 waiting=3 draining=1"
    line = f"pilot work: age=0.5 final=0 jobs=7 failed=2 {times} cpus=900 cpu_time=1 memory=64 node=wn7"
    gateways = {
        "good": {"pilot": shell(f"sleep 1; echo {line}", cpus=900)},
        "bad": {"pilot": shell(f'echo "{MARKUP}" | tee /dev/stderr; exit 3')},
        "full": {"limits": {"max_total": 0}},
    }
    daemon, page = daemons(site(2, south={"sub_entries": gateways}) | {"demand": []}).start(), console.page
    reply = await page.goto(daemon.url)
    assert "default-src 'none'" in reply.headers["content-security-policy"]
    assert "unsafe" not in reply.headers["content-security-policy"]
    await expect(console.title).to_have_text("Nothing is wrong")
    await expect(console.card("Efficiency")).to_contain_text("No pilot has run.")

    await console.follow("south")
    await console.press("Probe")
    await console.fill(client="astro", credentials_from="north", token=daemon.token)
    await console.choose("Send")
    await expect(console.alert).to_contain_text("south runs another pilot")
    await console.fill(credentials_from="")
    await console.confirm("Send", "full: not sent")
    await page.reload()
    await console.refreshes(console.rows("Verdicts").filter(has_text="good"), "passed")
    await console.refreshes(console.rows("Verdicts").filter(has_text="bad"), "failed exit 3")
    await console.shows_as_text(console.card("Verdicts"))
    await console.rows("Verdicts").filter(has_text="bad").get_by_role("link", name="Output").click()
    await expect(page.locator("pre")).to_have_text([MARKUP, MARKUP])
    await console.shows_as_text(console.card("History"))
    await console.press("Sign out")
    await expect(console.card("Facts")).to_contain_text("shown only to a token")
    await expect(page.locator("pre")).to_have_count(0)

    await console.open(daemon, "pilots?show=ended&limit=1")
    await console.press("Older")
    await expect(console.button("Older")).to_be_disabled()
    await expect(console.rows("Newest first")).to_have_count(1)
    await page.get_by_label("Outcome").select_option("completed")
    await expect(console.rows("Newest first")).to_contain_text("7, 2 failed · 30% busy")
    await expect(console.button("Remove")).to_be_disabled()
    await console.follow("Overview")
    await console.refreshes(console.card("Efficiency"), "30%7 payloads, 2 failed")
    await expect(console.rows("Entries").filter(has_text="south")).to_contain_text("30%")

    # The commands show the same.
    assert re.search(r" 7 \(2 failed\) +30%", daemon.command("pilots", "--ended").stdout)
    in_full = daemon.command("pilots", "--outcome", "completed", "--history").stdout
    assert re.search(r"node +wn7\n.*cpu_time +1s\n +slot +900 cpus, 64 MB of memory\n", in_full, re.DOTALL)


async def test_where_reads_need_a_token_the_page_asks_for_one(console, daemons, scratch):
    certify(scratch)
    daemon, page = daemons(site()), console.page
    # The daemon takes this spelling for a public address, and yet it listens only on this machine.
    daemon.config["api"] = {
        "listen": f"127.1:{daemon.port}",
        "tls_cert_file": "cert.pem",
        "tls_key_file": "key.pem",
    }
    daemon.start(wait=False)

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", daemon.port)) == 0

    eventually(listens)
    await page.goto(f"https://127.0.0.1:{daemon.port}/#/entries/north")
    await console.press("Give a token")
    await console.fill(token="wrong")
    await console.choose("Sign in")
    await expect(console.alert).to_contain_text("token is unknown")
    await console.fill(token=daemon.token)
    await console.choose("Sign in")
    await expect(console.card("Reasons")).to_be_visible()
    await page.reload()
    await console.press("Pause")
    await console.confirm("Pause", "Changed 1 scope")
    assert daemon.token not in await page.content()

    await console.press("Sign out")
    await expect(console.card("A token is needed")).to_be_visible()
    refusals = "SELECT 1 FROM audit WHERE NOT allowed"
    before = daemon.rows(refusals)
    await page.clock.run_for(60_000)
    assert await page.evaluate("fetch('metrics').then((reply) => reply.status)") == 401
    assert len(daemon.rows(refusals)) == len(before) + 1


async def test_every_view_fits_a_phone_in_light_and_dark(console, daemons):
    name, page = "a_very_long_name_" * 6, console.page
    config = site(**{name: {"budget": {"core_hours": 100, "period": "total"}, "pilot": {"walltime": "10h"}}})
    config["demand"].append(static(name, name, 4))
    daemon = daemons(config).start()
    daemon.reaches(name, idle=4)
    daemon.api("POST", f"/pause?scope={name}", {"reason": "x" * 400})
    await page.set_viewport_size({"width": 320, "height": 640})
    await console.open(daemon, token=daemon.token)
    await expect(console.card("Budgets")).to_contain_text("40 of 100 core hoursRuns out on")
    views = [await each.get_attribute("href") for each in await page.locator("nav a").all()]
    views += [f"#/entries/{name}", f"#/clients/{name}", "#/pilots/1", "#/why?scope=*"]
    too_wide = "(all) => all.filter((e) => e.scrollWidth > e.clientWidth).map((e) => e.textContent)"
    backgrounds = set()
    for index, view in enumerate(views):
        await page.emulate_media(color_scheme="dark" if index % 2 else "light")
        await console.open(daemon, view.removeprefix("#/"))
        await expect(page.locator("main section").first).to_be_visible()
        await expect(console.alert).to_have_count(0)
        assert await page.locator("html, .card").evaluate_all(too_wide) == []
        backgrounds.add(await page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
