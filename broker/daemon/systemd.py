"""The notification protocol of `Type=notify` units."""

import asyncio
import os
import socket
from contextlib import suppress


class Systemd:
    """Does nothing outside systemd. Unsets the variables, so that no child process can notify."""

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._watchdog_seconds = int(os.environ.pop("WATCHDOG_USEC", "0")) / 1e6

    def tell(self, *lines: str) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.setblocking(False)
                channel.sendto("\n".join(line.replace("\n", " ") for line in lines).encode(), self._address)

    async def feed_watchdog(self) -> None:
        """Proves that the event loop runs. A failing back end is no reason for a restart."""
        while True:
            self.tell("WATCHDOG=1")
            await asyncio.sleep(self._watchdog_seconds / 4 or 3600)
