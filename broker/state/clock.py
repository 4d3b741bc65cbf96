"""Time, handed to the engine so that a simulation can supply its own."""

import asyncio
import time
from contextlib import suppress

FOLLOW_AFTER = 600  # Seconds for which a jump of the wall clock must last.
_DRIFT = 2  # A smaller difference is no jump.


class Clock:
    def time(self) -> float:
        """Seconds since the epoch: for records, and for times that operators set."""
        return time.time()

    def monotonic(self) -> float:
        """For waits that a promise rests on, which a jump of the clock must not shorten."""
        return asyncio.get_running_loop().time()


class SteadyClock(Clock):
    """A wall clock that ignores brief jumps: it goes on at its own pace until a jump has lasted."""

    def __init__(self, wall: Clock, proven: float | None) -> None:
        self._wall = wall
        self._started = wall.monotonic()
        self._offset = wall.time() - self._started
        self._proven_at_start = wall.time() if proven is None else proven
        self._jumped: float | None = None  # Monotonic.

    def monotonic(self) -> float:
        return self._wall.monotonic()

    def time(self) -> float:
        wall, steady = self._wall.time(), self.monotonic() + self._offset
        return wall if abs(wall - steady) < _DRIFT else steady

    def latest(self) -> float:
        """The time to store for a rate: the next daemon knows only the wall clock, which may be ahead."""
        return max(self.time(), self._wall.time())

    def proven(self) -> float:
        """A time that has certainly passed, so that it is safe to delete by.

        A daemon may start under a wrong clock. So this goes on from where the last daemon left it, and
        catches up with the clock at twice the normal pace.
        """
        return min(self.time(), self._proven_at_start + 2 * (self.monotonic() - self._started))

    def proven_for_successor(self) -> float:
        """Where the next daemon's `proven` starts. A clock that is behind does not take it back."""
        return max(self.proven(), self._proven_at_start)

    def follow(self) -> float:
        """Accept a jump that has lasted, and return its seconds; else 0."""
        now = self.monotonic()
        jump = self._wall.time() - now - self._offset
        if abs(jump) >= _DRIFT:
            self._jumped = now if self._jumped is None else self._jumped
            if now - self._jumped < FOLLOW_AFTER:
                return 0
        self._offset, self._jumped = self._offset + jump, None
        return jump if abs(jump) >= _DRIFT else 0


async def wait_for(event: asyncio.Event, seconds: float) -> None:
    """Sleep, unless the event cuts it short; then clear it."""
    with suppress(TimeoutError):
        async with asyncio.timeout(max(seconds, 0)):
            await event.wait()
    event.clear()
