"""A glidein tells a node on which every job fails from jobs that fail by themselves."""

import pytest

from tests.waiting import eventually

# Needs what a job has, and refuses what one job asks for.
HONEST = """
cd "$_CONDOR_SCRATCH_DIR" && grep -q ^Cpus "$_CONDOR_MACHINE_AD" && grep -q ^Owner "$_CONDOR_JOB_AD" || exit 9
grep -q ^BadImage "$_CONDOR_JOB_AD" && exit 8
exec "$@"
"""


def with_wrapper(node, text):
    (path := node.folder / "wrapper").write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return {"USER_JOB_WRAPPER": str(path)}


@pytest.mark.parametrize(
    ("wrapper", "cause"),
    [
        ("/bin/false", "jobs fail at once, and so does a test job, with status 1"),
        ("/nowhere", "the wrapper /nowhere cannot be run"),
    ],
    ids=["failing", "missing"],
)
def test_a_wrapper_that_never_works_costs_no_job(node, user, wrapper, cause):
    user.submit(6, script="echo ok")
    node.start(shape={"cpus": 4}, settings={"USER_JOB_WRAPPER": wrapper})
    assert node.ending() == (18, f"the node grid is a black hole: {cause}")
    assert node.work().jobs == node.work().failed > 0
    eventually(lambda: user.statuses() == [1] * 6)
    eventually(lambda: not user.slots())
    node.start(shape={"cpus": 4})
    eventually(lambda: user.outputs() == ["ok\n"] * 6)


def test_a_job_under_a_wrapper_in_doubt_keeps_its_input_environment_signals_and_status(node, user):
    (job := node.folder / "job").write_text(
        f"#!/bin/bash\ntrap 'cat; echo $PATH $job; exit 7' INT\n: >{node.folder}/ready\n"
        "while :; do sleep 0.1; done\n"
    )
    job.chmod(0o755)
    (node.folder / "in").write_text("input\n")
    environment = '"PATH=/mine:/usr/bin job=mine"'
    user.submit(executable=job, input="in", environment=environment)
    wrapper = f'test "$1" = {job} || exit 1\necho $PPID >{node.folder}/parent\nexec "$@"'
    node.start(settings=with_wrapper(node, wrapper))
    eventually((node.folder / "ready").exists)
    # The starter signals only the process that it started.
    node.grid.run("kill", "-INT", (node.folder / "parent").read_text().strip())
    eventually(lambda: user.history("ExitCode") == [{"ExitCode": 7}])
    assert user.outputs() == ["input\n/mine:/usr/bin mine\n"]


def test_a_job_under_a_wrapper_in_doubt_leaves_no_process_behind(node):
    node.start(settings=with_wrapper(node, 'exec "$@"'))
    eventually(lambda: "joined the pool" in (node.folder / "stdout").read_text())
    [wrapper] = node.scratch.glob("*/job_wrapper")
    node.grid.run("mkdir", sandbox := node.folder / "sandbox", user="pilot")
    node.grid.run("sh", "-c", 'echo doubt >"$0"', wrapper.with_name("wrapper_in_doubt"), user="pilot")
    # Without a starter, which would end most of what is left. The job lasts until the wrapper's timer runs.
    job = "until pgrep -P $(pgrep -d, -P $PPID) -x sleep; do :; done"
    node.grid.run("env", "-C", sandbox, wrapper, "sh", "-c", job, user="pilot")
    eventually(lambda: not node.working_in(sandbox), timeout=10)  # The timer would last 20 seconds.


@pytest.mark.parametrize(
    "wrapper",
    [
        'exec "$_CONDOR_SCRATCH_DIR/${1##*/}" >log',  # As one that maps the sandbox into a container.
        'grep -q input in || exit 1\nexec "$@" >log',
    ],
    ids=["finds the program by name", "needs an input"],
)
def test_testing_a_wrapper_neither_runs_a_failed_job_again_nor_changes_its_files(node, user, wrapper):
    (job := node.folder / "job").write_text(f"#!/bin/sh\necho ran | tee -a {node.folder}/runs\nexit 1\n")
    job.chmod(0o755)
    (node.folder / "in").write_text("input\n")
    user.submit(executable=job, transfer_executable="true", transfer_input_files="in")
    node.start(settings=with_wrapper(node, wrapper))
    eventually(lambda: user.history("ExitCode") or node.process.poll() is not None)
    assert [(node.folder / name).read_text() for name in ("runs", "log")] == ["ran\n"] * 2
    assert user.history("ExitCode") == [{"ExitCode": 1}]


def test_a_node_that_breaks_later_lets_its_running_payload_finish(node, user):
    broken, done = node.folder / "broken", node.folder / "done"
    user.submit(script=f"touch {broken}; until test -e {done}; do sleep 0.1; done; echo ok")
    wrapper = f'test -e {broken} && echo "no /cvmfs" && exit 3\nexec "$@"'
    node.start(shape={"cpus": 2}, settings=with_wrapper(node, wrapper))
    eventually(broken.exists)
    user.submit(10, output="/dev/null")
    eventually(lambda: "black hole" in (node.folder / "stdout").read_text())
    done.touch()
    status, words = node.ending()
    assert status == 18
    assert words.endswith("with status 3: no /cvmfs")
    assert eventually(user.outputs) == ["ok\n"]
    assert (node.work().jobs, node.work().failed) == (4, 3)


def test_one_users_failing_jobs_and_short_jobs_are_no_black_hole(node, user):
    user.submit(4, **{"MY.BadImage": "true"})
    user.submit(4, script="exit 1")
    user.submit(3, executable="/nowhere/program")
    user.submit(4, script="echo ok")
    node.start(shape={"cpus": 2}, settings=with_wrapper(node, HONEST))
    eventually(lambda: user.outputs().count("ok\n") == 4)
    node.signal("TERM")
    assert node.ending()[0] == 0
    assert node.work().jobs == 15


def test_a_wrapper_that_refuses_only_the_test_job_is_no_black_hole(node, user):
    user.submit(script="echo ok")
    user.submit(4, script="echo ok; exit 1")
    node.start(settings=with_wrapper(node, 'case $* in *ok*) exec "$@";; esac; exit 1'))
    eventually(lambda: len(user.history("ProcId")) == 5)
    node.signal("TERM")
    assert node.ending()[0] == 0


def end_at_first_try(node, user, count):
    try:
        eventually(lambda: len(user.history("ProcId")) == count or node.process.poll() is not None)
    finally:
        print("Still queued:", user.queue("ProcId", "JobStatus", "NumShadowStarts", "HoldReason"))
    assert user.history("NumShadowStarts") == [{"NumShadowStarts": 1}] * count


@pytest.mark.parametrize(
    "needs",
    ['test "$WORDS" = "it\'s a \\"b\\"" || exit 1', "case $* in *ran*) ;; *) exit 1;; esac"],
    ids=["environment", "arguments"],
)
def test_failing_jobs_under_a_wrapper_that_needs_a_real_job_are_no_black_hole(node, user, needs):
    user.submit(8, script="echo ran; exit 1", environment='"A=1 WORDS=\'it\'\'s a ""b""\'"')
    node.start(shape={"cpus": 4}, settings=with_wrapper(node, f'{needs}\nexec "$@"'))
    end_at_first_try(node, user, 8)
    assert user.outputs() == ["ran\n"] * 8
    node.signal("TERM")
    assert node.ending()[0] == 0


def test_a_job_whose_record_is_missing_is_still_tested_with_its_environment(node, user):
    user.submit(4, script="exit 1", environment="PROJECT=astro")
    elsewhere = {"STARTD.STARTD_PER_JOB_HISTORY_DIR": "$(SPOOL)"}
    node.start(settings=with_wrapper(node, 'test "$PROJECT" && exec "$@"') | elsewhere)
    end_at_first_try(node, user, 4)
    node.signal("TERM")
    assert node.ending()[0] == 0


def test_a_wrapper_that_refuses_some_jobs_but_still_takes_others_is_no_black_hole(node, user):
    user.submit(script="echo ok", environment="PROJECT=astro")
    user.submit(4)
    user.submit(script="echo ok", environment="PROJECT=astro")
    node.start(settings=with_wrapper(node, 'test "$PROJECT" && exec "$@"'))
    eventually(lambda: user.outputs() == ["ok\n"] * 2)
    node.signal("TERM")
    assert node.ending()[0] == 0


def test_quick_failures_of_several_users_are_evidence_enough(node, user):
    # The testbed has one account, so the startd names the users.
    users = {
        "JOB_EXECUTION_TRANSFORM_NAMES": "USERS",
        "JOB_EXECUTION_TRANSFORM_USERS": 'EVALSET User strcat("user", ProcId % 3)',
    }
    user.submit(12, script="exit 1")
    status, words = node.start(settings=users).ending()
    assert status == 18
    assert words == "the node grid is a black hole: 6 jobs of 3 users failed at once, and none succeeded"
