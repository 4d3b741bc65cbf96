"""Waiting by polling, with limits that a loaded machine meets."""

import asyncio
import inspect
import time


def eventually(probe, timeout=90, pause=None):
    """The first result of `probe` that is true, or None from one that only asserts."""
    began = time.monotonic()
    while True:
        try:
            return _passed(probe(), probe)
        except (AssertionError, LookupError):  # An ad or a row may not have come yet.
            if time.monotonic() - began > timeout:
                raise
        time.sleep(pause or _pause_since(began))


async def eventually_async(probe, timeout=90, pause=None):
    """The same without blocking the event loop. `probe` may be a coroutine function.

    Such probes call the product's code, so a failed lookup is a fault here.
    """
    began = time.monotonic()
    while True:
        try:
            result = probe()
            return _passed(await result if inspect.isawaitable(result) else result, probe)
        except AssertionError:
            if time.monotonic() - began > timeout:
                raise
        await asyncio.sleep(pause or _pause_since(began))


def _pause_since(began):
    """It grows with the wait, since many probes start a command and would crowd out what they wait for."""
    return min(max((time.monotonic() - began) / 4, 0.2), 1)


def _passed(result, probe):
    # A lambda cannot assert, so its None is a value that has not come yet.
    only_asserts = result is None and getattr(probe, "__name__", "") != "<lambda>"
    assert result or only_asserts, f"still {result!r}"
    return result
