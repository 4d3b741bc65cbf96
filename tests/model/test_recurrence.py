import os
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from broker.model.recurrence import Recurrence


@pytest.mark.parametrize(
    ("usual", "others"),
    [
        ("Sat,Sun", ["sat, sun", "Sunday Saturday", "weekends", "Sat-Sun 00:00-24:00 utc", "SATURDAYS,SUN"]),
        ("Mon-Fri 18:00-08:00", ["weekdays 18:00 \u2013 8:00", " mon - wed, thurs,Fr  18:00-08:00 UTC"]),
        ("22:00-06:00 Europe/Oslo", ["daily 22:00-6:00 europe/oslo", "Mon-Sun 22:00-06:00 EUROPE/OSLO"]),
        ("Mon,Fri-Sun 20:00-24:00 America/Port-au-Prince", ["Fri-Mon 20:00-00:00 america/port-au-prince"]),
        ("Fri 18:00-Mon 08:00 Etc/GMT-1", ["friday 18:00 - monday 8:00 etc/gmt-1"]),
    ],
)
def test_windows_have_one_spelling(usual, others):
    assert {Recurrence.parse(each) for each in (usual, *others)} == {usual}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not a weekly window"),
        ("8-18", "not a weekly window"),
        ("Sat,Snu", "'snu' is no day"),
        ("22:00-25:00", "25:00 is no time of day"),
        ("22:00-06:00 Europe/Olso", "no time zone is called europe/olso"),
        ("22:00-06:00 CEST", "no time zone is called cest"),
        ("Sat,Sun CEST", "'cest' is no day or time zone"),
        ("Mon-Sun", "whole week"),
        ("08:00-08:00", "whole week"),
    ],
)
def test_a_mistake_is_named(text, cause):
    with pytest.raises(ValueError, match=cause):
        Recurrence.parse(text)


@pytest.mark.parametrize(
    ("text", "now", "start", "end"),
    [
        pytest.param("Mon-Fri 18:00-08:00", "01-10 07:59", "01-09 18:00", "01-10 08:00", id="Friday's night"),
        pytest.param("Mon-Fri 18:00-08:00", "01-10 08:00", "01-12 18:00", "01-13 08:00", id="at its end"),
        pytest.param("Fri-Mon", "01-12 12:00", "01-09 00:00", "01-13 00:00", id="days that touch"),
        pytest.param("Fri 18:00-Mon 08:00", "01-12 07:00", "01-09 18:00", "01-12 08:00", id="a weekend"),
        pytest.param(
            "Mon Pacific/Kiritimati", "01-11 11:00", "01-11 10:00", "01-12 10:00", id="ahead of UTC"
        ),
        pytest.param(
            "22:00-06:00 Europe/Oslo", "03-28 12:00", "03-28 21:00", "03-29 04:00", id="short night"
        ),
        pytest.param("22:00-06:00 Europe/Oslo", "10-24 12:00", "10-24 20:00", "10-25 05:00", id="long night"),
        pytest.param(
            "Sun 02:00-03:00 Europe/Oslo", "03-23 00:00", "04-05 00:00", "04-05 01:00", id="skipped"
        ),
        pytest.param(
            "Sun 02:00-03:00 Europe/Oslo", "10-25 01:30", "10-25 00:00", "10-25 02:00", id="doubled"
        ),
    ],
)
def test_the_window_is_the_present_or_the_next(text, now, start, end):
    now, *window = (datetime.fromisoformat(f"2026-{each}").replace(tzinfo=UTC) for each in (now, start, end))
    assert list(Recurrence.parse(text).window(now.timestamp())) == [each.timestamp() for each in window]


def test_zones_are_known_on_a_machine_that_has_none():
    code = "from broker.model.recurrence import Recurrence as R; print(*R.parse('Sat europe/oslo').window(0))"
    env = os.environ | {"PYTHONTZPATH": ""}
    said = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert [float(each) / 3600 for each in said.split()] == [47, 71]
