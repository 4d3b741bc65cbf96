import os
import stat
import time
from dataclasses import replace
from itertools import count

import pytest
from structlog.testing import capture_logs

from broker.accounting.export import exporter, outgoing
from broker.accounting.export.destination import ExportError
from broker.accounting.export.exporter import Exporter
from broker.config.exports import ApelSettings
from broker.model.pilots import Outcome
from broker.model.work import Work
from broker.store import history
from tests.accounting.receiving import ssmsend
from tests.accounting.reporting import MARCH, accounted, pilot, record, report_json


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setattr(exporter, "BULK", 3)
    (tmp_path / "outgoing").mkdir()
    return tmp_path / "outgoing"


async def catch_up(store, directory):
    """By a new exporter each time, as after a restart."""
    return await Exporter(store, ApelSettings(directory=directory), "site-a").catch_up()


async def rewind(store):
    await store.write(lambda connection: history.write_cursor(connection, "apel", history.Cursor()))


def ids(records):
    return sorted(each["LocalJobId"] for each in records)


def ids_of(numbers):
    return sorted(f"b{number}-{number}_0" for number in numbers)


async def test_a_record_has_the_run_its_cpu_time_and_the_score(store, directory):
    await record(store, [accounted(1)])
    await catch_up(store, directory)
    assert ssmsend(directory) == [
        {
            "Site": "EXAMPLE",
            "SubmitHost": "site-a",
            "MachineName": "slurm",
            "Queue": "north",
            "LocalJobId": "b1-1_0",
            "LocalUserId": "astro",
            "VO": "astro.org",
            "WallDuration": "1800",
            "CpuDuration": "7000",
            "Processors": "4",
            "NodeCount": "1",
            "StartTime": "1772323260",
            "EndTime": "1772325060",
            "InfrastructureDescription": "pilot-broker",
            "InfrastructureType": "grid",
            "ServiceLevelType": "HEPscore23",
            "ServiceLevel": "12.500",
        }
    ]


async def test_the_records_have_the_core_hours_of_the_report(store, directory, prices):
    def reporting(made, cpus):
        made.work = Work(900, False, 0, 0, 0, 0, 0, 0, 0, cpus)
        return made

    whole_node = accounted(0).terms._replace(whole_node=True)
    sent = [
        accounted(1, Outcome.FAILED),
        accounted(2, Outcome.REMOVED, ran=77, cpu_time=None),
        reporting(accounted(3, terms=whole_node), cpus=64),
        reporting(accounted(4, Outcome.UNKNOWN), cpus=4),
        reporting(accounted(5, ran=None), cpus=4),  # Too short for its queue to show a start.
        accounted(6, ran=-5),  # The site's clock was set.
    ]
    without_hours = [
        accounted(7, Outcome.REMOVED, ran=None),
        accounted(8, Outcome.UNKNOWN),
        accounted(9, ran=None),
    ]
    await record(store, sent + without_hours)
    await catch_up(store, directory)
    records = sorted(ssmsend(directory), key=lambda each: each["LocalJobId"])
    assert ids(records) == ids_of(range(1, 7))
    walls = [int(each["WallDuration"]) for each in records]
    assert walls == [1800, 77, 1800, 900, 60, 0]
    assert walls == [int(each["EndTime"]) - int(each["StartTime"]) for each in records]
    core_seconds = sum(int(each["WallDuration"]) * int(each["Processors"]) for each in records)
    assert core_seconds == report_json("--config", prices)["cpu_seconds"]
    assert records[1]["CpuDuration"] == "0"


async def test_only_pilots_with_a_site_and_a_final_ending_are_sent(store, directory):
    left_out = pilot(2, terms=accounted(0).terms._replace(site=""))
    await record(
        store, [pilot(1), left_out, accounted(3, None), accounted(4, cpu_time=None, provisional=True)]
    )
    await catch_up(store, directory)
    assert list(directory.iterdir()) == []
    await record(store, [accounted(4)])
    await catch_up(store, directory)
    assert [(each["LocalJobId"], each["CpuDuration"]) for each in ssmsend(directory)] == [("b4-4_0", "7000")]


async def test_a_name_from_a_queue_stays_within_its_field(store, directory):
    await record(store, [accounted(1, client="zoë\n%%\nSite: OTHER" + "x" * 300)])
    await catch_up(store, directory)
    (sent,) = ssmsend(directory)
    assert (sent["Site"], sent["LocalUserId"]) == ("EXAMPLE", ("zo_____Site: OTHER" + "x" * 300)[:255])


async def test_an_end_in_the_future_is_kept_back_and_spoils_no_message(store, directory):
    early = accounted(2, day=(time.time() - MARCH) // 86400 + 3)
    await record(store, [accounted(1), early])
    assert await catch_up(store, directory) == 1
    assert ids(ssmsend(directory)) == ids_of([1])


class Killed(BaseException):
    pass


@pytest.mark.parametrize("taken", [True, False], ids=["ssmsend ran meanwhile", "it did not"])
async def test_a_kill_at_any_step_loses_and_repeats_nothing(store, tmp_path, monkeypatch, taken):
    monkeypatch.setattr(exporter, "BULK", 2)
    await record(store, [accounted(number) for number in range(1, 5)])
    steps = [(os, "fsync"), (os, "rename"), (os, "mkdir"), (os, "chmod"), (history, "write_cursor")]
    for fatal in count():
        (directory := tmp_path / str(fatal)).mkdir()
        await rewind(store)
        calls = count()

        def dying(real, calls=calls, fatal=fatal):
            def call(*arguments, **keys):
                if next(calls) == fatal:
                    raise Killed
                return real(*arguments, **keys)

            return call

        try:
            with monkeypatch.context() as patch:
                for module, name in steps:
                    patch.setattr(module, name, dying(getattr(module, name)))
                await catch_up(store, directory)
            break
        except Killed:
            before = ssmsend(directory) if taken else []
        await catch_up(store, directory)
        assert ids(before + ssmsend(directory)) == ids_of(range(1, 5)), fatal
    assert fatal > 20


async def test_a_restored_database_repeats_nothing_that_has_a_receipt(store, directory, monkeypatch):
    monkeypatch.setattr(outgoing, "RECEIPTS_KEPT", 2)
    await record(store, [accounted(number) for number in range(1, 10)])
    await catch_up(store, directory)
    assert ids(ssmsend(directory)) == ids_of(range(1, 10))
    assert len(list(directory.glob(".*/*.receipt"))) == 2
    # After a restore, a pilot that was sent can end again under another number, beside a new one.
    await record(store, [replace(accounted(5), id=20), accounted(21)])
    await catch_up(store, directory)
    assert ids(ssmsend(directory)) == ids_of([21])


@pytest.mark.parametrize(("mode", "expected"), [(0o2770, [0o770, 0o660]), (0o755, [0o755, 0o644])])
async def test_a_message_has_the_mode_of_the_directory_whatever_the_umask(store, directory, mode, expected):
    directory.chmod(mode)
    await record(store, [accounted(1)])
    before = os.umask(0o077)
    try:
        await catch_up(store, directory)
    finally:
        os.umask(before)
    (message,) = directory.glob("[0-9a-f]*/*")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (message.parent, message)] == expected


async def test_a_missing_directory_is_a_fault_and_a_new_one_gets_only_what_is_left(store, directory):
    await record(store, [accounted(1)])
    await catch_up(store, directory)
    await record(store, [accounted(2)])
    with pytest.raises(ExportError, match="No such file or directory"):
        await catch_up(store, other := directory.with_name("other"))
    other.mkdir()
    await catch_up(store, other)
    assert ids(ssmsend(other)) == ids_of([2])


async def test_the_payloads_cpu_time_stands_in_and_the_log_has_what_is_left_out(store, directory):
    pilots = [accounted(1), *(accounted(number, cpu_time=None) for number in (2, 3, 4))]
    for made, claimed in zip(pilots, (5000, 5000, 10**9), strict=False):
        made.work = Work(1800, True, 1, 0, 7200, 0, 0, 0, 0, 4)._replace(cpu_time=claimed)
    await record(store, [*pilots, *map(pilot, range(5, 10)), pilot(10, Outcome.REMOVED, ran=None)])
    with capture_logs() as logged:
        await catch_up(store, directory)
    sent = {each["LocalJobId"][:2]: each["CpuDuration"] for each in ssmsend(directory)}
    assert sent == {"b1": "7000", "b2": "5000", "b3": "7200", "b4": "0"}
    assert [(each["count"], each.get("core_hours")) for each in logged] == [(5, 10), (1, None)]
