"""Windows that come back every week, such as "Mon-Fri 18:00-08:00 Europe/Oslo"."""

import re
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cache, lru_cache
from itertools import groupby
from typing import Any, NamedTuple, Self
from zoneinfo import ZoneInfo, available_timezones

from pydantic_core import CoreSchema, core_schema

_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_SETS_OF_DAYS = {"daily": "mon-sun", "day": "mon-sun", "weekday": "mon-fri", "weekend": "sat-sun"}
_DAY, _WEEK = 24 * 60, 7 * 24 * 60  # Minutes.
_TIME = r"\d\d?:\d\d"
_SPAN = re.compile(rf"([a-z]+) ({_TIME})-([a-z]+) ({_TIME})")
_DAYS_AND_HOURS = re.compile(rf"([a-z, -]*?)(?:({_TIME})-({_TIME}))?")
_EXAMPLES = '"Mon-Fri 18:00-08:00", "Sat,Sun", "Fri 18:00-Mon 08:00" or "22:00-06:00 Europe/Oslo"'


class Window(NamedTuple):
    start: float
    end: float


class Recurrence(str):
    """As text it has one spelling, however it was typed."""

    __slots__ = ("spans", "zone")
    spans: tuple[tuple[int, int], ...]  # Start and length, in minutes on the local clock from Monday 00:00.
    zone: tzinfo

    @classmethod
    @lru_cache(maxsize=1024)
    def parse(cls, text: str) -> Self:
        words = re.sub(r"\s*[-\u2013\u2014]\s*", "-", text.lower()).split()
        zone = _zone(words[-1]) if len(words) > 1 else None
        try:
            spelling, spans = _spans(" ".join(words[:-1] if zone else words))
        except ValueError as error:
            raise ValueError(f"{text!r} is not a weekly window{error}: write {_EXAMPLES}") from None
        if sum(length for _, length in spans) >= _WEEK:
            raise ValueError(f"{text!r} covers the whole week, so nothing recurs")
        parsed = cls(spelling if zone in (None, "UTC") else f"{spelling} {zone}")
        parsed.spans, parsed.zone = spans, UTC if zone in (None, "UTC") else ZoneInfo(str(zone))
        return parsed

    def window(self, time: float) -> Window:
        """The one that holds the time, or else the next. Windows that touch are one."""
        return next(each for each in _windows_around(self, int(time // 86400)) if each.end > time)

    def covers(self, time: float) -> bool:
        return self.window(time).start <= time

    def next_edge(self, time: float) -> float:
        start, end = self.window(time)
        return start if start > time else end

    @property
    def longest_gap(self) -> int:
        """Seconds between two windows."""
        following = [start for start, _ in self.spans[1:]] + [self.spans[0][0] + _WEEK]
        return 60 * max(then - sum(span) for span, then in zip(self.spans, following, strict=True))

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> CoreSchema:
        return core_schema.no_info_after_validator_function(cls.parse, core_schema.str_schema(max_length=200))


@lru_cache(maxsize=4096)
def _windows_around(recurrence: Recurrence, day: int) -> list[Window]:
    """From last week's to those in two weeks, since summer time can swallow a short window."""
    midnight = datetime.fromtimestamp(day * 86400, UTC).replace(tzinfo=recurrence.zone)
    monday = midnight - timedelta(days=midnight.weekday())
    windows: list[Window] = []
    for week in range(-2, 4):
        for first, length in recurrence.spans:
            # A sum with an aware time goes by the local clock, so it follows summer time.
            begins = monday + timedelta(weeks=week, minutes=first)
            start, end = begins.timestamp(), (begins + timedelta(minutes=length)).timestamp()
            if windows and start <= windows[-1].end:
                start = windows.pop().start
            if start < end:
                windows.append(Window(start, end))
    return windows


def _spans(text: str) -> tuple[str, tuple[tuple[int, int], ...]]:
    """The usual spelling, and the spans."""
    if match := _SPAN.fullmatch(text):
        first, start, last, end = _day(match[1]), _minute(match[2]), _day(match[3]), _minute(match[4])
        length = ((last - first) * _DAY + end - start) % _WEEK or _WEEK
        spelling = f"{_DAYS[first][:3]} {_clock(start)}-{_DAYS[last][:3]} {_clock(end)}"
        return spelling, ((first * _DAY + start, length),)
    if not (text and (match := _DAYS_AND_HOURS.fullmatch(text))):
        last_word = text.rpartition(" ")[2]
        is_zone = " " in text and re.fullmatch(r"[a-z]{3,}(/.*)?", last_word)
        raise ValueError(f", as no time zone is called {last_word}" if is_zone else "")
    days = _days(match[1])
    start, end = (_minute(match[2]), _minute(match[3])) if match[2] else (0, _DAY)
    length = (end - start) % _DAY or _DAY
    hours = "" if (start, length) == (0, _DAY) else f"{_clock(start)}-{_clock(end % _DAY or _DAY)}"
    return f"{_spelt(days)} {hours}".strip(), tuple((day * _DAY + start, length) for day in days)


def _days(text: str) -> list[int]:
    days: set[int] = set()
    for word in text.replace(",", " ").split() or ["daily"]:
        first, dash, last = _SETS_OF_DAYS.get(word.removesuffix("s"), word).partition("-")
        start, end = _day(first), _day(last if dash else first)
        days.update((start + step) % 7 for step in range((end - start) % 7 + 1))
    return sorted(days)


def _day(word: str) -> int:
    for number, name in enumerate(_DAYS):
        if len(word) >= 2 and f"{name.lower()}s".startswith(word):
            return number
    raise ValueError(f", as {word!r} is no day or time zone")


def _minute(text: str) -> int:
    hour, minute = map(int, text.split(":"))
    if minute > 59 or hour * 60 + minute > _DAY:
        raise ValueError(f", as {text} is no time of day")
    return hour * 60 + minute


def _clock(minute: int) -> str:
    return f"{minute // 60:02}:{minute % 60:02}"


def _spelt(days: list[int]) -> str:
    runs = ([_DAYS[day][:3] for day in run] for _, run in groupby(days, lambda day: day - days.index(day)))
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(run) for run in runs)
    return "" if len(days) == 7 else text


def _zone(word: str) -> str | None:
    return "UTC" if word == "utc" else None if ":" in word else _zones().get(word)


@cache
def _zones() -> dict[str, str]:
    """By their names in lower case. Not `localtime`, which a standby may read otherwise."""
    return {name.lower(): name for name in available_timezones() - {"localtime"}}
