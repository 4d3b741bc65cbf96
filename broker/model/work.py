"""What a pilot has achieved, as it reports it: on its standard output, and in its slot's ad."""

import re
from typing import NamedTuple

OUTPUT_PREFIX = "pilot work: "  # Begins each report on standard output. The last one counts.
NO_PAYLOAD = "it ran no payload"  # The message of a pilot that makes no report, but whose output says so.

_NUMBER = re.compile(r"\d{1,12}(\.\d{1,9})?", re.ASCII)
_WORD = re.compile(r"[\w.:+-]{0,255}", re.ASCII)
_LONGEST_REPORT = 2000


class Work(NamedTuple):
    """Totals since the pilot began. The five core times are in seconds, and add up to `cpus * age`."""

    age: float  # The seconds that the report covers.
    final: bool  # The pilot wrote it as it ended. Otherwise nothing is known of the time after `age`.
    jobs: int  # Payloads that started, with those that failed or still run.
    failed: int  # Payloads that exited with an error, died by a signal, or were evicted.
    busy: float  # Running payloads that did not fail.
    lost: float  # Running payloads that failed.
    startup: float  # Before it could take a payload.
    waiting: float  # Free for a payload.
    draining: float  # Free, but closed to payloads.
    cpus: int  # The slot that it really offered.
    cpu_time: float | None = None  # Seconds of CPU that ended payloads used.
    memory: int | None = None  # MB
    disk: int | None = None  # KB
    gpus: int | None = None
    system: str = ""  # HTCondor's OpSysAndVer.
    node: str = ""
    idle: float | None = None  # Seconds since it last had a payload, or since it could take one.


_COUNTS = ("jobs", "failed", "cpus", "memory", "disk", "gpus")
_TEXTS = ("system", "node")


def parse_work(report: str) -> Work | None:
    """From `age=61.5 final=1 jobs=4 ...`. None unless it is whole and sound, as payloads can forge it."""
    if len(report) > _LONGEST_REPORT:
        return None
    pairs = (word.partition("=") for word in report.split())
    texts = {key: text for key, _, text in pairs if key in Work._fields and text}
    if not all((_WORD if key in _TEXTS else _NUMBER).fullmatch(text) for key, text in texts.items()):
        return None
    if not texts.keys() >= set(Work._fields) - Work._field_defaults.keys():
        return None
    work = Work(**{key: _value(key, text) for key, text in texts.items()})  # type: ignore[arg-type]
    return work if work.cpus and work.failed <= work.jobs else None


def last_work(stdout: str) -> Work | None:
    """The last report in a pilot's output. A line that a kill has cut short does not count."""
    reports = re.findall(rf"^{OUTPUT_PREFIX}(.*)\n", stdout, re.MULTILINE)
    return next(filter(None, map(parse_work, reversed(reports))), None)


def _value(key: str, text: str) -> str | float:
    if key in _TEXTS:
        return text
    return bool(float(text)) if key == "final" else int(float(text)) if key in _COUNTS else float(text)
