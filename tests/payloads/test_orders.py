"""A glidein obeys the orders that it finds in its collector."""

import time

from tests.waiting import eventually


def held_up(node):
    """A job's script that runs until the test makes the file `done`."""
    return (
        f"touch {node.folder}/began.$(Process); until test -e {node.folder}/done; do sleep 0.1; done; echo ok"
    )


def begun(node):
    return len(list(node.folder.glob("began.*")))


def advertised(user, attribute):
    return {slot[attribute] for slot in user.slots()}


def test_told_to_retire_just_before_its_jobs_end_it_starts_none_on_their_claims(node, user):
    user.submit(6, script=held_up(node))
    node.start(shape={"cpus": 2}, interval=600)
    eventually(lambda: begun(node) == 2)
    node.order(RetireAt=int(time.time()))
    (node.folder / "done").touch()
    assert node.ending() == (0, "it retired at the broker's order")
    eventually(lambda: user.queue("JobStatus", "NumJobStarts") == [{"JobStatus": 1, "NumJobStarts": 0}] * 4)
    assert user.outputs() == ["ok\n"] * 2
    assert (begun(node), node.work().jobs, node.work().failed) == (2, 2, 0)
    eventually(lambda: not user.slots())


def test_orders_bind_only_while_they_stand_and_it_is_gone_by_a_deadline(node, user):
    user.submit(script=held_up(node))
    node.start(shape={"cpus": 2, "walltime": "1h"})
    eventually(lambda: begun(node))
    [retire], [die] = (advertised(user, name) for name in ("GLIDEIN_ToRetire", "GLIDEIN_ToDie"))

    node.order(RetireAt=1, EndBy=die + 9999, LeaveIfIdle=True)
    eventually(lambda: advertised(user, "GLIDEIN_ToRetire") == {1})
    assert advertised(user, "GLIDEIN_ToDie") == {die}
    node.withdraw_order()
    eventually(lambda: advertised(user, "GLIDEIN_ToRetire") == {retire})
    user.submit(script="echo again")
    assert eventually(user.outputs) == ["again\n"]

    node.order(EndBy=(deadline := int(time.time()) + 18))
    assert node.ending() == (0, "it reached the deadline that the broker set")
    assert (node.folder / "stdout").stat().st_mtime <= deadline
    assert (node.work().jobs, node.work().failed) == (2, 1)
    assert node.work().draining > 0


def test_told_to_leave_if_idle_it_leaves_only_after_its_payload(node, user):
    node.order(job_id="7_10", LeaveIfIdle=True)
    user.submit(script=held_up(node))
    node.start()
    eventually(lambda: begun(node))
    node.order(LeaveIfIdle=True, RetireAt=(sign := 2_000_000_000))
    eventually(lambda: advertised(user, "GLIDEIN_ToRetire") == {sign})
    (node.folder / "done").touch()
    assert node.ending() == (0, "it left at the broker's order, since it was idle")
    assert eventually(user.outputs) == ["ok\n"]


def test_it_offers_no_slot_if_it_was_told_to_retire_while_it_queued(node):
    node.order(RetireAt=1)
    assert node.start().ending() == (0, "it retired at the broker's order")
    assert "joined" not in node.stdout


def test_a_minimum_keeps_small_jobs_from_their_claims_until_it_is_withdrawn(node, user):
    user.submit(4, script=held_up(node))
    node.start(shape={"cpus": 2}, interval=5)
    eventually(lambda: begun(node) == 2)
    user.submit(script=f"ls {node.folder} | grep -c began", request_cpus=2, priority=-1)
    node.order(MinCpus=2, MinMemory=100)
    (node.folder / "done").touch()
    eventually(lambda: user.outputs() == ["ok\n", "ok\n", "2\n"])
    node.withdraw_order()
    eventually(lambda: begun(node) == 4)


def test_while_its_collector_does_not_answer_the_last_order_stands_and_jobs_run(node, user):
    node.order(MinMemory=200)
    node.start()
    eventually(lambda: node.work())
    [config] = node.scratch.glob("*/condor_config")
    config.write_text(
        config.read_text() + "TOOL.COLLECTOR_HOST = 127.0.0.1:1\n"
    )  # Its daemons still get through.
    node.withdraw_order()
    user.submit(script="echo small")
    user.submit(script="echo large", request_memory=200)
    assert eventually(user.outputs) == ["large\n"]
    eventually(lambda: user.statuses() == [1])
    assert advertised(user, "GLIDEIN_MinMemory") == {200}
