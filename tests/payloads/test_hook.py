"""Each payload waits for the glidein's shell, which must neither hang nor be waited for long."""

import subprocess
from importlib import resources

from tests.waiting import eventually

PARTS = ("base", "htcondor", "daemons", "work", "payloads", "hook")


def shell(folder, *lines):
    script = resources.files("broker.payloads") / "script"
    parts = [(script / f"{part}.sh").read_text() for part in PARTS]
    pipes = "mkfifo wake timer cron_pipe; exec {glidein_cron_pipe}<>cron_pipe; start_timer"
    text = "\n".join([*parts, pipes, *lines])
    return subprocess.check_output(["timeout", "-sKILL", "60", "bash", "-c", text], cwd=folder, text=True)


def test_a_sleep_that_is_over_before_it_began_blocks_no_signals(tmp_path):
    blocked = 'while read -r name mask; do [[ $name != SigBlk: ]] || echo "$mask"; done </proc/$$/status'
    before, after = shell(
        tmp_path, blocked, "for _ in {1..50}; do sleep_or_wake 0.000001; done", blocked
    ).split()
    assert after == before


def test_a_zombie_is_dead_and_a_process_that_ignores_its_signal_is_killed(tmp_path):
    output = shell(
        tmp_path,
        "(trap '' TERM; sleep 0.2 & echo $! >child; exec sleep 60) & parent=$!",
        'until [[ -s child ]] && grep -q zombie "/proc/$(<child)/status"; do sleep 0.05; done',
        'is_alive "$(<child)" || echo dead',
        "is_alive $parent && echo alive",
        "end_process $parent TERM 1; wait $parent; echo $?",
    )
    assert output.split() == ["dead", "alive", "137"]


def test_a_startd_that_reads_nothing_does_not_block_the_shell(tmp_path):
    assert shell(tmp_path, "glidein_slot_cpus=1", "for _ in {1..2000}; do publish; done; echo ok") == "ok\n"


def test_a_folder_that_a_starter_left_behind_does_not_keep_it(tmp_path):
    output = shell(
        tmp_path,
        "mkdir -p \"execute/dir_$(sh -c 'echo $$')\"; has_starter || echo none",
        "mkdir execute/dir_$$; has_starter && echo one",
    )
    assert output.split() == ["none", "one"]


def test_the_hook_wakes_the_shell(tmp_path):
    output = shell(
        tmp_path,
        "kill -KILL $!; sleep_or_wake 0.01",  # Also with a timer that had to be replaced.
        "glidein_dir=$PWD; mkdir starting; install_hook OWN '' >/dev/null; ./hook.OWN </dev/null &",
        "sleep_or_wake 300 && echo yes >starting/$$.answer && wait $! && echo woken",
    )
    assert output == "woken\n"


def is_closed(user):
    """The slot has handed back one job that never started, and takes no other."""
    [slot] = (slot for slot in user.slots() if slot.get("PartitionableSlot"))
    jobs = user.queue("JobStatus", "NumJobStarts")
    return (
        slot["GLIDEIN_ToRetire"] <= slot["MyCurrentTime"]
        and jobs == [{"JobStatus": 1, "NumJobStarts": 0}] * 3
    )


def test_a_stuck_shell_closes_its_slot_until_it_runs_again(node, user):
    node.start()
    eventually(lambda: node.work())
    [hook] = node.scratch.glob("*/hook.*")
    hook.write_text(hook.read_text().replace('timeout="60"', 'timeout="2"'))
    node.signal("STOP")
    try:
        user.submit(3, script="echo ok")
        eventually(lambda: is_closed(user))
    finally:
        node.signal("CONT")
    eventually(lambda: user.outputs() == ["ok\n"] * 3)
    node.signal("TERM")
    assert node.ending()[0] == 0
    assert node.work().jobs == 3


def test_a_killed_shell_closes_its_slot_at_once(grid, node, user):
    node.start()
    eventually(lambda: node.work())
    [log] = node.scratch.glob("*/log/MasterLog")
    master = log.read_text().partition("** PID = ")[2].split()[0]
    node.signal("KILL")
    try:
        user.submit(3)
        eventually(lambda: is_closed(user), timeout=55)
    finally:
        grid.run("kill", "-QUIT", master)
    eventually(lambda: not user.slots())


def test_the_operators_hooks_still_run_by_default_and_by_a_jobs_keyword(node, user):
    (folder := node.folder / "hooks").mkdir(0o755)
    for name in ("usual", "chosen"):
        (folder / name).write_text(f"#!/bin/sh\ngrep -q ^ForBroker && echo 'Environment = \"HOOK={name}\"'\n")
        (folder / name).chmod(0o755)
    user.submit(script="echo $HOOK")
    user.submit(script="echo $HOOK", **{"MY.HookKeyword": '"CHOSEN"'})
    settings = {
        "STARTER_DEFAULT_JOB_HOOK_KEYWORD": "Usual",
        "USUAL_HOOK_PREPARE_JOB_BEFORE_TRANSFER": str(folder / "usual"),
        "Chosen_HOOK_PREPARE_JOB": str(folder / "chosen"),
    }
    node.start(settings=settings)
    eventually(lambda: sorted(user.outputs()) == ["chosen\n", "usual\n"])
    eventually(lambda: node.work().jobs == 2)
