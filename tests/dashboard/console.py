"""Drives the dashboard as an operator would."""

from playwright.async_api import expect

from tests.daemon import static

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


def shell(script, **more):
    return {"executable": "/bin/sh", "arguments": ["-c", script], **more}


class Console:
    """One tab. `page` is Playwright's."""

    def __init__(self, page):
        self.page = page
        self.dialog = page.get_by_role("dialog")
        self.alert = page.get_by_role("alert")
        self.title = page.locator("h1")

    async def open(self, daemon, address="", token=None):
        await self.page.goto(f"{daemon.url}/#/{address}")
        if token:
            await self.sign_in(token)
        await self.page.locator("main[aria-busy=false]").wait_for()

    async def sign_in(self, token):
        await self.press("Sign in")
        await self.fill(token=token)
        await self.page.keyboard.press("Enter")
        await expect(self.dialog).to_be_hidden()

    @property
    def address(self):
        return self.page.url.partition("#/")[2]

    def card(self, name):
        return self.page.get_by_role("region", name=name, exact=True)

    def rows(self, card):
        return self.card(card).locator("tbody tr")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    async def press(self, name):
        await self.button(name).click()

    async def follow(self, name):
        await self.page.get_by_role("link", name=name, exact=True).first.click()

    async def filter(self, label, text):
        field = self.page.get_by_role("search").get_by_label(label)
        await field.fill(text)
        await field.press("Enter")

    async def fill(self, **values):
        """The dialog's fields, by name."""
        await self.dialog.locator("form[aria-busy=false]").wait_for()
        for name, value in values.items():
            field = self.dialog.locator(f"[name={name}]")
            if value is True:
                await field.check()
            elif await field.evaluate("(field) => field.matches('select')"):
                await field.select_option(value)
            else:
                await field.fill(value)

    async def choose(self, name):
        """One of the dialog's buttons."""
        await (
            self.dialog.locator("form[aria-busy=false]").get_by_role("button", name=name, exact=True).click()
        )

    async def preview(self, text, **values):
        await self.fill(**values)
        await self.choose("Preview")
        await expect(self.card("Preview")).to_contain_text(text)

    async def confirm(self, verb, text="Done"):
        await self.choose(verb)
        await expect(self.card("Result")).to_contain_text(text)
        await self.choose("Close")

    async def tab_to(self, locator):
        for _ in range(80):
            if await locator.evaluate("(element) => element === document.activeElement"):
                return
            await self.page.keyboard.press("Tab")
        raise AssertionError(f"Tab does not reach {locator}")

    async def refreshes(self, locator, text):
        """Waits for the page's own timer, but not in real time."""
        for _ in range(PATIENCE // 300):
            if text in " ".join(await locator.all_text_contents()):
                return
            await self.page.clock.fast_forward(5000)
            await self.page.wait_for_timeout(300)
        await expect(locator).to_contain_text(text, timeout=1)

    async def calls_within_an_hour(self):
        """The last part of each path that the page calls while it is left alone."""
        urls = []
        self.page.on("request", lambda request: urls.append(request.url))
        for _ in range(6):
            await self.page.clock.fast_forward("10:00")
            await self.page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
            await self.page.wait_for_timeout(300)
        return [url.partition("?")[0].rpartition("/")[2] for url in urls]

    async def shows_as_text(self, locator):
        await self.refreshes(locator, MARKUP)
        assert await self.page.locator("main img, dialog img, #bold").count() == 0
