"""The dashboard in real Chromium, on the real daemon."""

import re
import socket
from urllib.parse import urlsplit

import pytest
from playwright.async_api import async_playwright, expect

from tests.daemon import static
from tests.waiting import eventually
from tests.web.test_access import certify

MARKUP = "<img src=x onerror='document.title=1'><b id=bold>&amp;</b></pre>"  # condor_hold takes no `"`.
PATIENCE = 60_000
expect.set_options(timeout=PATIENCE)


def site(slots=0, **entries):
    """By default no pilot starts, so counts stand still."""
    defaults = {
        "backend": "here",
        "limits": {"max_idle": 4, "max_total": 8},
        "pilot": {"executable": "/bin/true"},
    }
    return {
        "backends": {"here": {"type": "local", "slots": slots}},
        "defaults": defaults,
        "entries": {"north": {"sub_entries": {"ce1": {}, "ce2": {}}}, **entries},
        "demand": [static("astro", "north", 6)],
    }


@pytest.fixture
async def page(program):
    """Fails the test on any error of a script, breach of the policy, or request to another host."""
    faults, hosts, chromium = [], set(), program("chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        page = await browser.new_page(ignore_https_errors=True)
        page.set_default_timeout(PATIENCE)
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
        page.on("request", lambda request: hosts.add(urlsplit(request.url).netloc))
        await page.clock.install()
        yield page
        await browser.close()
    assert (faults, len(hosts)) == ([], 1)


def card(page, name):
    return page.get_by_role("region", name=name)


async def press(page, name):
    await page.get_by_role("button", name=name).click()


async def refreshes(page, locator, text):
    """Waits for the page's own timer, but not in real time."""
    for _ in range(PATIENCE // 300):
        if text in " ".join(await locator.all_text_contents()):
            return
        await page.clock.fast_forward(5000)
        await page.wait_for_timeout(300)
    await expect(locator).to_contain_text(text, timeout=1)


async def shows_as_text(page, locator):
    await refreshes(page, locator, MARKUP)
    assert await page.locator("main img, #bold").count() == 0


async def test_the_first_screen_says_what_is_wrong_and_when_it_is_out_of_date(page, daemons):
    daemon = daemons(site()).start()
    reply = await page.goto(daemon.url)
    assert "default-src 'none'" in reply.headers["content-security-policy"]
    assert "unsafe" not in reply.headers["content-security-policy"]
    await expect(page.locator("h1")).to_have_text("Nothing is wrong")
    await expect(card(page, "Back ends and demand")).to_contain_text("ok1 source of demand")

    daemon.config["entries"]["west@x:1+"] = {"credentials": {"scitoken_file": "lost.token"}}
    daemon.reload()
    await refreshes(page, card(page, "Warnings"), "lost.token does not exist")
    await expect(page).to_have_title(re.compile("^1 error"))
    await expect(page.locator("tbody tr").first).to_contain_text("west@x:1+credential")
    await card(page, "Warnings").get_by_role("link").click()
    await expect(card(page, "Reasons")).to_contain_text("lost.token does not exist")

    daemon.stop()
    await refreshes(page, page.get_by_role("alert"), "The daemon does not answer. What follows is from")
    daemon.start()
    await expect(page.get_by_role("alert")).to_have_count(0)
    await page.goto(f"{daemon.url}/#/entries/nortt")
    await expect(page.get_by_role("alert")).to_have_text("There is no entry nortt; did you mean north?")


async def test_five_hundred_entries_are_searched_sorted_and_opened_by_keyboard(page, daemons):
    daemon = daemons(site(**{f"site{number}": {} for number in range(499)})).start()
    daemon.reaches("north", idle=4)
    await page.goto(daemon.url)
    names, keys = page.locator("tbody th"), page.keyboard
    await expect(names).to_have_count(500)
    await keys.press("/")
    await keys.press("Tab")
    await keys.press("Enter")
    await expect(names.nth(3)).to_have_text("site2")
    await keys.press("Enter")
    await expect(names.first).to_have_text("site498")

    # A row keeps the focus while it moves.
    await page.get_by_role("button", name="Idle").click()
    link = page.get_by_role("link", name="site7", exact=True)
    await link.focus()
    daemon.api("PUT", "/requests/bio/site7", {"idle": 2})
    await refreshes(page, names.nth(1), "site7")
    await expect(link).to_be_focused()

    await keys.type("/SITE49")
    await expect(names).to_have_count(10)
    await keys.type("/")
    await expect(card(page, "Entries")).to_contain_text("No entry matches.")
    await page.get_by_role("searchbox").fill("ce2")
    await keys.press("Enter")
    await expect(page.locator("h1")).to_have_text("north")
    await expect(page.locator("h1")).to_be_focused()

    chart = page.get_by_role("slider")
    await expect(chart).to_have_attribute(
        "aria-valuetext", re.compile("6 requested, 4 idle, 0 running, 0 held")
    )
    await press(page, "Week")
    await expect(chart).to_have_attribute("aria-valuemax", "168")
    await chart.press("Home")
    await expect(chart).to_have_attribute("aria-valuetext", re.compile("\N{EN DASH} idle"))
    eventually(lambda: daemon.rows("SELECT count(DISTINCT entry) AS n FROM samples") == [{"n": 500}])


async def test_the_form_sets_limits_and_pauses_and_survives_a_refresh(page, daemons):
    daemon = daemons(site()).start()
    daemon.reaches("north", idle=4)
    reader = daemon.api("POST", "/tokens", {"name": "looker", "role": "reader"})["secret"]
    await page.goto(f"{daemon.url}/#/entries/north")
    form, fill, outcome = card(page, "Change"), card(page, "Fill against limits"), page.locator("output")
    await expect(fill).to_contain_text("4 of 4from the file")
    await expect(fill).to_contain_text("2 of 2a derived limit")

    await form.get_by_label("max_idle").fill("6")
    await form.get_by_label("Reason").press_sequentially("more ro")
    daemon.api("PATCH", "/entries/north/limits", {"max_held": 77})
    await refreshes(page, fill, "0 of 77")
    await page.keyboard.type("om")
    for token, answer in (("wrong", "token is unknown"), (reader, "needs the role operator")):
        await form.get_by_label("Token").fill(token)
        await press(page, "Set limits")
        await expect(outcome).to_contain_text(answer)
    await form.get_by_label("Token").fill(daemon.token)
    await press(page, "Preview")
    await expect(outcome).to_contain_text("would submit 2 instead of 0 for astro at north")
    assert daemon.entry("north")["limits"]["max_idle"] == 4

    await form.get_by_label("For (").fill("12:00")
    await page.keyboard.press("Enter")
    await expect(outcome).to_contain_text("minutes to Slurm")
    await form.get_by_label("For (").fill("2h")
    await page.keyboard.press("Enter")
    await expect(fill).to_contain_text(re.compile(r"by admin until .*: more room \(the file has 4\)"))
    daemon.reaches("north", idle=6)
    await press(page, "Reset to the file")
    await expect(fill).to_contain_text("6 of 4from the file")

    await form.get_by_label("Scope").select_option("entries/north/sub_entries/ce2")
    await form.get_by_label("Reason").fill(MARKUP)
    await press(page, "Pause")
    await shows_as_text(page, card(page, "Set by operators"))
    assert [each["scope"] for each in daemon.status()["closures"]] == ["entries/north/sub_entries/ce2"]
    await form.get_by_label("Retire within").fill("2h")
    await press(page, "Retire")
    await expect(card(page, "Set by operators")).to_contain_text("glideins retire before")
    await press(page, "Resume")
    await expect(card(page, "Set by operators")).to_have_count(0)
    assert daemon.token not in await page.content()


async def test_markup_in_a_pilots_log_and_last_words_shows_as_text(page, daemons, scratch):
    script = scratch / "pilot.sh"
    script.write_text(f"#!/bin/sh\ntee /dev/stderr <<'END'\n{MARKUP}\nEND\nexit 3\n")
    script.chmod(0o755)
    config = site(slots=1)
    config["defaults"]["pilot"] = {"executable": str(script)}
    daemon = daemons(config).start()
    await page.goto(f"{daemon.url}/#/entries/north")
    await press(page, "Ended")
    await refreshes(page, card(page, "Latest pilots"), "shown only to a token")
    await page.get_by_role("button", name="Log of pilot").last.click()
    for token, text in (("wrong", "token is unknown"), (daemon.token, "Standard output")):
        await card(page, "Output of pilot").get_by_label("Token").fill(token)
        await page.keyboard.press("Enter")
        await expect(card(page, "Output of pilot")).to_contain_text(text)
    await expect(page.locator("pre")).to_have_text([MARKUP, MARKUP])
    await shows_as_text(page, card(page, "Output of pilot"))
    await shows_as_text(page, card(page, "Latest pilots"))
    await page.get_by_role("link", name="All entries").click()
    await shows_as_text(page, card(page, "Warnings"))


async def test_markup_in_a_hold_reason_shows_as_text(page, grid, daemons):
    config = site() | {"backends": {"here": {"type": "htcondor", "schedd": "factory@grid"}}}
    config["defaults"]["htcondor"] = {"submit": {"requirements": "false"}}
    daemon = daemons(config).start()
    job = eventually(lambda: grid.condor_q(daemon.name))[0]
    grid.run("condor_hold", "-reason", MARKUP, f"{job['ClusterId']}.{job['ProcId']}")
    await page.goto(daemon.url)
    await shows_as_text(page, card(page, "Warnings"))
    await card(page, "Entries").get_by_role("link").click()
    await shows_as_text(page, card(page, "Reasons"))
    await shows_as_text(page, card(page, "Latest pilots"))


async def test_where_reads_need_a_token_the_page_asks_for_one(page, daemons, scratch):
    certify(scratch)
    daemon = daemons(site())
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
    for token in ("wrong", daemon.token):
        await page.get_by_label("Token", exact=True).fill(token)
        await page.keyboard.press("Enter")
        await expect(page.locator("main")).to_contain_text(
            "token is unknown" if token == "wrong" else "Reasons"
        )
    await page.reload()
    await press(page, "Pause")
    await expect(page.locator("output")).to_contain_text("Paused entries/north")

    await press(page, "Forget admin's token")
    await expect(card(page, "A token is needed")).to_be_visible()
    assert await page.evaluate("fetch('metrics').then((reply) => reply.status)") == 401
    await page.clock.run_for(60_000)
    assert len(daemon.rows("SELECT 1 FROM audit WHERE NOT allowed")) == 3


async def test_it_fits_a_phone_in_light_and_dark(page, daemons):
    name = "a_very_long_name_" * 6
    budget = {"core_hours": 100, "period": "total"}
    config = site(**{name: {"budget": budget, "pilot": {"walltime": "10h"}}})
    config["demand"].append(static(name, name, 4))
    daemon = daemons(config).start()
    daemon.reaches(name, idle=4)
    daemon.api("POST", f"/pause?scope={name}", {"reason": "x" * 400})
    await page.set_viewport_size({"width": 320, "height": 640})
    backgrounds = set()
    for scheme, path in (("light", "#/"), ("dark", f"#/entries/{name}")):
        await page.emulate_media(color_scheme=scheme)
        await page.goto(f"{daemon.url}/{path}")
        await expect(card(page, "Entries" if path == "#/" else "Reasons")).to_be_visible()
        runs_out = daemon.status()["budgets"][0]["runs_out"][:4]
        await expect(card(page, "Budgets")).to_contain_text(f"40 of 100 core hoursRuns out on {runs_out}")
        too_wide = "(all) => all.filter((e) => e.scrollWidth > e.clientWidth).map((e) => e.textContent)"
        assert await page.locator("html, .card, .scroll").evaluate_all(too_wide) == []
        backgrounds.add(await page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


async def test_both_pages_and_the_commands_show_what_pilots_report(page, daemons):
    times = "busy=3 lost=1 startup=2 waiting=3 draining=1"
    line = f"pilot work: age=0.5 final=0 jobs=7 failed=2 {times} cpus=900 cpu_time=1 memory=64 node=wn7"
    pilot = {"executable": "/bin/sh", "arguments": ["-c", f"sleep 1; echo {line}"], "cpus": 900}
    daemon = daemons(site(1, south={"pilot": pilot}) | {"demand": []}).start()
    await page.goto(daemon.url)
    await expect(card(page, "Efficiency")).to_contain_text("No pilot has run.")
    daemon.api("POST", "/entries/south/probe", {"client": "astro"})
    eventually(lambda: daemon.rows("SELECT id FROM pilots WHERE ended"))

    await refreshes(page, card(page, "Efficiency"), "30%7 payloads, 2 failed")
    await expect(card(page, "Efficiency")).to_contain_text("Not measured")
    await expect(page.get_by_role("row", name="south")).to_contain_text("30%")
    await page.get_by_role("link", name="south").click()
    await press(page, "Ended")
    await expect(card(page, "Latest pilots")).to_contain_text("7, 2 failed · 30% busy")
    await expect(card(page, "Efficiency")).to_contain_text(re.compile(r"Failed payloads.*\d%"))

    assert re.search(r" 7 \(2 failed\) +30%", daemon.command("pilots", "--ended").stdout)
    in_full = daemon.command("pilots", "--ended", "--history").stdout
    assert re.search(r"node +wn7\n.*cpu_time +1s\n +slot +900 cpus, 64 MB of memory\n", in_full, re.DOTALL)
    assert daemon.command("report").stdout.splitlines()[-1].split()[:5] == ["total", "7", "2", "0", "30%"]
