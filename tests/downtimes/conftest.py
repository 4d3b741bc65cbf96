import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from broker.process import http
from tests.downtimes.feed import HANGS, Server, topology
from tests.downtimes.rig import FeedRig, down


@pytest.fixture
def server():
    with closing(Server()) as server:
        yield server


@pytest.fixture
def rig(tmp_path, server, monkeypatch):
    real, rig = http.call, FeedRig(tmp_path, server)

    async def call(*arguments, **keys):
        """Virtual time stands still while the real call is made."""
        if server.answer is HANGS:
            await asyncio.Event().wait()
        await asyncio.sleep(rig.delay)
        with ThreadPoolExecutor() as thread:
            return thread.submit(asyncio.run, real(*arguments, **keys)).result()

    monkeypatch.setattr(http, "call", call)
    server.answer = topology(down())
    return rig
