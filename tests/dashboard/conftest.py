from urllib.parse import urlsplit

import pytest
from playwright.async_api import async_playwright

from tests.dashboard.console import PATIENCE, Console
from tests.engine.rig import Rig


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


@pytest.fixture
async def consoles(program):
    """Opens tabs that share nothing.

    Fails the test on any error of a script, breach of the policy, request to another host, or token in a URL.
    """
    faults, urls, chromium = [], set(), program("chromium")

    async def make():
        page = await browser.new_page(ignore_https_errors=True, viewport={"width": 1280, "height": 720})
        page.set_default_timeout(PATIENCE)
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
        page.on("request", lambda request: urls.add(request.url))
        page.on("framenavigated", lambda frame: urls.add(frame.url))
        await page.clock.install()
        return Console(page)

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        yield make
        await browser.close()
    assert (faults, len({urlsplit(url).netloc for url in urls})) == ([], 1)
    assert not [url for url in urls if "pb_" in url]


@pytest.fixture
async def console(consoles):
    return await consoles()
