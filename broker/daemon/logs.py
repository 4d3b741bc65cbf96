"""One line for each action, on standard error: JSON, unless that is a terminal."""

import logging
import sys
import time
from collections import Counter
from contextvars import ContextVar

import structlog
from structlog.typing import EventDict, Processor

MUTED = ContextVar("muted", default=False)
LINES_AN_HOUR = 1000
_CAUSED_BY_CALLERS = ("request expired", "request is held back", "a call to the API failed")


def _unless_muted(logger: object, level: str, event: EventDict) -> EventDict:
    if MUTED.get():
        raise structlog.DropEvent
    return event


class _RateLimit:
    """Bounds the lines that callers of the API can cause at will, for each kind of line and each client."""

    def __init__(self) -> None:
        self._hour = 0.0
        self._lines: Counter[tuple[str, str | None]] = Counter()

    def __call__(self, logger: object, level: str, event: EventDict) -> EventDict:
        if event["event"] not in _CAUSED_BY_CALLERS:
            return event
        if (hour := time.monotonic() // 3600) != self._hour:
            self._hour = hour
            self._lines.clear()
        key = event["event"], event.get("client")
        self._lines[key] += 1
        if self._lines[key] > LINES_AN_HOUR:
            raise structlog.DropEvent
        if self._lines[key] == LINES_AN_HOUR:
            event["note"] = "more such lines are left out for up to an hour"
        return event


def silence_logs() -> None:
    configure_logs(logging.CRITICAL)


def configure_logs(level: int = logging.INFO) -> None:
    terminal = sys.stderr.isatty()
    shared: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="%H:%M:%S" if terminal else "iso", utc=not terminal),
        # Plain tracebacks: the richer kinds print local variables, which may be secrets.
        structlog.processors.format_exc_info,
    ]
    # Quoted values keep a site's control characters off the terminal.
    console = structlog.dev.ConsoleRenderer(
        sort_keys=False,
        pad_event_to=22,
        repr_native_str=True,
        exception_formatter=structlog.dev.plain_traceback,
    )
    renderer: Processor = console if terminal else structlog.processors.JSONRenderer(default=str)
    structlog.configure(
        processors=[_unless_muted, _RateLimit(), *shared, renderer],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    libraries = logging.StreamHandler()
    libraries.setFormatter(structlog.stdlib.ProcessorFormatter(renderer, foreign_pre_chain=shared))
    logging.basicConfig(level=logging.WARNING, handlers=[libraries], force=True)
