"""Virtual time: an event loop that jumps to its next timer instead of waiting for it."""

import asyncio
import selectors
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from broker.state.clock import Clock

T = TypeVar("T")

MONDAY = 1_767_571_200  # Virtual time begins on 5 January 2026, so that runs repeat exactly.


class _Jumper(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:
            raise RuntimeError("every task waits, and no timer is set")
        # A real clock never stands still, and the engine tells events apart by it.
        self.now += max(timeout, 1e-6)
        return []


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._jumper = _Jumper()
        super().__init__(self._jumper)

    def time(self) -> float:
        return self._jumper.now

    def run_in_executor(self, executor: Any, func: Callable[..., T], *args: Any) -> asyncio.Future[T]:  # type: ignore[override]
        """At once, since virtual time would not wait for a thread."""

        async def call() -> T:
            return func(*args)

        return self.create_task(call())


class VirtualClock(Clock):
    def __init__(self) -> None:
        self.offset: float = MONDAY

    def time(self) -> float:
        return self.offset + self.monotonic()


def run_virtually(main: Coroutine[Any, Any, T]) -> T:
    with asyncio.Runner(loop_factory=_VirtualLoop) as runner:
        return runner.run(main)
