"""Renews the tokens of one OAuth client, so that its issuer's faults hold up no other."""

import asyncio
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from math import inf
from pathlib import Path

from broker.state.clock import Clock, SteadyClock, wait_for
from broker.tokens import files
from broker.tokens.issuer import ASSUMED_LIFETIME, AT_ONCE, AudienceError, Issuer, TokenError
from broker.tokens.needs import Record

_RENEW_AT = 0.5, 0.6  # Parts of a lifetime. The spread lets hundreds of gateways drift apart.
_SHORTEST_PAUSE = 1.0
_LONGEST_PAUSE = 60.0


@dataclass(slots=True, eq=False)
class TokenFile:
    """Its times are monotonic."""

    path: Path
    record: Record
    wanted: bool = False
    written: float | None = None  # The file's own time, by which a change from outside shows.
    lifetime: float = ASSUMED_LIFETIME
    expires: float = -inf
    due: float = -inf
    failures: int = 0  # In a row.
    failure: str | None = None
    clock_ahead: float = 0
    took: float = 0  # Seconds, for the last request that gave a token.
    due_by_wall: float = inf  # The monotonic clock stands still while a machine is suspended.
    # Until its round ends. Gateways open together, or the first with a token would get all the pilots.
    withheld: bool = False

    def take(self, stored: files.Stored | None, clock: Clock) -> None:
        """Go by a file that this daemon did not write."""
        now, wall = clock.monotonic(), clock.time()
        if stored is None:
            if self.written is not None:
                self.written, self.expires, self.due = None, -inf, -inf
            return
        self.written = stored.written
        end = stored.expires or stored.written + ASSUMED_LIFETIME
        self.lifetime = max(end - (stored.issued or stored.written), _SHORTEST_PAUSE)
        # The file's age holds under a clock that is wrong, and `exp` for a file that was copied.
        self.expires = now + min(end, min(stored.written, wall) + self.lifetime) - wall
        is_certain = stored.expires and stored.written <= wall + 1
        self.due = self.expires - self.lifetime * (1 - random.uniform(*_RENEW_AT)) if is_certain else -inf


Listener = Callable[[list[TokenFile]], None]


class Renewer:
    def __init__(self, issuer: Issuer, clock: SteadyClock, publish: Listener, round_ended: Listener) -> None:
        self.tokens: list[TokenFile] = []
        self.failure: str | None = None  # One that would meet every token.
        self.wake = asyncio.Event()
        self._issuer = issuer
        self._clock = clock
        self._publish = publish
        self._round_ended = round_ended
        self._thread = files.FileThread()
        self._failures = 0
        self._paused_until = -inf

    def retry_now(self) -> None:
        """An operator may have mended the cause."""
        self._paused_until = -inf
        for token in self.tokens:
            if token.failure:
                token.due = -inf

    def failure_of(self, token: TokenFile) -> str | None:
        """A token that is overdue has the failure that keeps it from being asked for."""
        return (self.failure if token.due <= self._clock.monotonic() else None) or token.failure

    async def run(self) -> None:
        while True:
            now, wanted = self._clock.monotonic(), [each for each in self.tokens if each.wanted]
            wall = self._clock.latest()
            for token in (each for each in wanted if each.due_by_wall < wall):
                token.due, token.due_by_wall = min(token.due, now), inf
            start = max(self._paused_until, min((each.due for each in wanted), default=inf))
            if start > now:
                # Each round looks at every token, so thousands are renewed in fewer, larger rounds.
                await wait_for(self.wake, min(max(start - now, len(wanted) / 1000), _LONGEST_PAUSE))
            else:
                await self._round([each for each in wanted if each.due <= now])

    async def _round(self, due: list[TokenFile]) -> None:
        failed = [each for each in self.tokens if each.wanted and each.failure]
        try:
            await self._renew_all(due)
            # What has been mended for one gateway has probably been mended for the others.
            if not all(each.failure for each in failed) and (others := set(failed).difference(due)):
                await self._renew_all(others)
        finally:
            for token in (*due, *failed):
                token.withheld = False
        self._failures = self._failures + 1 if self.failure else 0
        if self.failure:
            lifetime = min(each.lifetime for each in (*due, *self.tokens))
            self._paused_until = self._clock.monotonic() + _pause(self._failures, lifetime)
        self._round_ended([*due, *failed])

    async def _renew_all(self, tokens: Iterable[TokenFile]) -> None:
        """One request goes first, so that an issuer that is down or refuses the client gets no more."""
        waiting = iter(sorted(tokens, key=lambda each: (each.failures, each.expires)))
        await self._renew(next(waiting))
        async with asyncio.TaskGroup() as workers:
            for _ in range(AT_ONCE):
                workers.create_task(self._work(waiting))

    async def _work(self, waiting: Iterator[TokenFile]) -> None:
        while not self.failure and (token := next(waiting, None)):
            await self._renew(token)

    async def _renew(self, token: TokenFile) -> None:
        asked, token.due_by_wall = self._clock.monotonic(), inf
        try:
            new = await self._issuer.token(token.record.grant.audience, self._clock.time())
            token.written = await self._write(token.path, new.text)
        except TokenError as error:
            token.failure, token.failures = str(error), token.failures + 1
            self.failure = None if isinstance(error, AudienceError) else token.failure
            pause = _pause(token.failures, token.lifetime)
            if not self.failure:  # However many audiences it refuses, it gets about one request a second.
                pause = max(pause, sum(each.failures > 0 for each in self.tokens))
            token.due = self._clock.monotonic() + pause
            return
        token.withheld, token.took = token.expires <= asked, self._clock.monotonic() - asked
        token.lifetime, token.expires, token.clock_ahead = new.lifetime, asked + new.lifetime, new.clock_ahead
        due = asked + new.lifetime * random.uniform(*_RENEW_AT)
        token.due = max(due, self._clock.monotonic() + _SHORTEST_PAUSE)
        token.failures, token.failure, self.failure = 0, None, None
        token.due_by_wall = self._clock.latest() + token.due - self._clock.monotonic()
        self._publish([token])

    async def _write(self, path: Path, token: str) -> float:
        try:
            return await self._thread.run(files.write, path, token, self._clock.time())
        except OSError as error:
            raise TokenError(f"its tokens cannot be written to {path.parent}: {error.strerror}") from None


def _pause(failures: int, lifetime: float) -> float:
    return max(min(1 << min(failures - 1, 16), lifetime / 4, _LONGEST_PAUSE), _SHORTEST_PAUSE)
