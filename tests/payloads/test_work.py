"""What a glidein reports of its payloads."""

import pytest

from broker.model.work import parse_work
from tests.waiting import eventually


def advertised(user):
    [slot] = (slot for slot in user.slots() if slot.get("PartitionableSlot"))
    return parse_work(slot["GLIDEIN_Work"])


def test_its_report_agrees_with_the_pools_history(node, user):
    user.submit(3, script="sleep 0.2", request_cpus=2)  # One after the other, on one claim.
    user.submit(script="timeout 3 sha256sum /dev/zero; exit 7", **{"MY.JobSuccessExitCode": 7})
    user.submit(script="sleep 4; exit 1")
    node.start(shape={"cpus": 3})
    eventually(lambda: len(user.history("ProcId")) == 5)
    eventually(lambda: (advertised(user).jobs, advertised(user).failed) == (5, 1))
    eventually(lambda: (node.work().jobs, node.work().failed, node.work().final) == (5, 1, False))
    node.signal("TERM")
    node.ending()

    work, jobs = node.work(), user.history("ExitCode", "RequestCpus", "RemoteWallClockTime")
    # No job had more cores than it asked for, and none was turned away for that.
    assert {
        (job["CpusProvisioned"] - job["RequestCpus"], job["NumShadowStarts"])
        for job in user.history("CpusProvisioned", "RequestCpus", "NumShadowStarts")
    } == {(0, 1)}
    for reported, least, codes in ((work.busy, 3 * 2 * 0.2 + 3, (0, 7)), (work.lost, 4, (1,))):
        # The pool counts whole seconds, from a moment earlier.
        most = sum(
            job["RequestCpus"] * (job["RemoteWallClockTime"] + 1.5)
            for job in jobs
            if job["ExitCode"] in codes
        )
        assert least < reported < most
    assert 0 < work.idle < work.age - work.startup / 3 - 4
    assert work.cpu_time == pytest.approx(
        sum(sum(job.values()) for job in user.history("RemoteUserCpu", "RemoteSysCpu")), abs=1
    )


def test_a_running_payload_counts_as_busy_and_an_evicted_one_as_lost_though_it_exits_with_0(grid, node, user):
    user.submit(script=f'trap ""exit 0"" TERM; touch {node.folder}/began; sleep 600 & wait', request_cpus=2)
    node.start(shape={"cpus": 2})
    eventually((node.folder / "began").exists)
    eventually(lambda: node.work() and node.work().busy > 2)
    assert (node.work().jobs, node.work().failed, node.work().idle) == (1, 0, 0)
    grid.run("condor_hold", "-constraint", user.constraint)
    eventually(lambda: node.work().failed == 1)
    assert node.work().busy == 0
    assert node.work().lost > 2
