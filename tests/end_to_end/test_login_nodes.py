"""The daemon on the real Slurm over a real sshd, while something between them fails."""

import pytest

from tests.backends.commands import wrap
from tests.daemon import static
from tests.end_to_end.sites import Slurm
from tests.waiting import eventually

LIMIT = 4


@pytest.fixture
def site(grid, sshd, scratch, broker_name):
    return Slurm(grid, scratch, broker_name, {"type": "slurm", "ssh": sshd.ssh, "timeout": "6s"})


@pytest.fixture
def daemon(site, daemons):
    """It wants more than its limit, in one batch, so any pilot that it lost would be sent again."""
    config = site.config({"max_idle": LIMIT, "max_total": LIMIT}, static("astro", "north", 10))
    config["entries"]["north"]["sub_entries"] = {"gate1": {}}
    return daemons(config)


def error_of(daemon):
    return eventually(lambda: daemon.status()["backends"]["site"]["error"])


def recovers(daemon, site, submissions, **counts):
    daemon.reaches("north", total=LIMIT, **counts)
    daemon.cycles(3)
    assert (len(site.jobs()), len(submissions())) == (LIMIT, 1)
    assert daemon.rows("SELECT outcome FROM pilots") == [{"outcome": None}] * LIMIT


def test_when_ssh_drops_running_pilots_still_count_and_nothing_is_submitted(site, daemon, sshd):
    submissions = wrap(sshd.bin, "sbatch", 'real "$@"')
    daemon.start().reaches("north", idle=LIMIT)
    site.start(eventually(site.jobs))
    daemon.reaches("north", running=LIMIT)
    sshd.stop()
    assert "255" in error_of(daemon)
    daemon.reaches("north", running=LIMIT, total=LIMIT)
    sshd.start()
    recovers(daemon, site, submissions, running=LIMIT)


def test_a_connection_that_drops_after_the_job_was_accepted_loses_no_pilot(site, daemon, sshd):
    submissions = wrap(sshd.bin, "sbatch", 'real "$@" >/dev/null; sleep 600')
    daemon.start()
    eventually(site.jobs)
    sshd.stop()
    error_of(daemon)
    assert daemon.entry("north")["total"] == LIMIT  # In doubt, unless a listing came before the stop.
    sshd.start()
    recovers(daemon, site, submissions, idle=LIMIT)


def test_a_batch_sent_to_a_stopped_controller_counts_until_it_arrives(site, daemon, sshd, grid):
    submissions = wrap(sshd.bin, "sbatch", f'until [ -e {sshd.bin}/go ]; do sleep 0.1; done; real "$@"')
    daemon.start(wait=False)
    eventually(submissions, pause=0.05)
    with grid.frozen("slurmctld"):
        (sshd.bin / "go").touch()
        assert "no answer within 6s" in error_of(daemon)
        daemon.reaches("north", in_doubt=LIMIT, total=LIMIT)
    recovers(daemon, site, submissions, idle=LIMIT)


def test_an_sbatch_that_times_out_after_the_job_was_accepted_is_not_repeated(site, daemon, sshd):
    submissions = wrap(sshd.bin, "sbatch", 'real "$@" >/dev/null; sleep 600')
    daemon.start()
    eventually(lambda: "batch is in doubt" in daemon.log)
    recovers(daemon, site, submissions, idle=LIMIT)


def test_a_listing_that_is_cut_off_is_not_a_shorter_queue(site, daemon, sshd):
    submissions = wrap(sshd.bin, "sbatch", 'echo "Last login: 2026"; real "$@"')
    daemon.start()
    recovers(daemon, site, submissions, idle=LIMIT)
    wrap(sshd.bin, "squeue", f'real "$@" | sed "/{site.name}/,\\$d"')
    assert "cut off" in error_of(daemon)
    daemon.reaches("north", idle=LIMIT)
    wrap(sshd.bin, "squeue", 'real "$@"')
    recovers(daemon, site, submissions, idle=LIMIT)


def test_a_job_that_is_not_listed_yet_counts(site, daemon, sshd):
    submissions = wrap(sshd.bin, "sbatch", 'real "$@"')
    wrap(sshd.bin, "squeue", '[ -e stale ] || real "$@" >stale; cat stale')
    daemon.start()
    recovers(daemon, site, submissions, idle=LIMIT)
    assert daemon.rows("SELECT id FROM pilots WHERE native_state = 'PENDING'") == []
    wrap(sshd.bin, "squeue", 'real "$@"')
    eventually(lambda: len(daemon.rows("SELECT id FROM pilots WHERE native_state = 'PENDING'")) == LIMIT)
    recovers(daemon, site, submissions, idle=LIMIT)


def test_the_sites_throttle_is_a_refusal_in_its_words_and_then_a_wait(daemon, sshd):
    words = ["Reached jobs per hour limit", "Batch job submission failed: Job violates accounting/QOS policy"]
    submissions = wrap(
        sshd.bin, "sbatch", "".join(f"echo 'sbatch: error: {w}' >&2; " for w in words) + "exit 1"
    )
    daemon.config["entries"]["north"]["backoff"] = {"first": "10m"}
    daemon.start()
    eventually(lambda: words[0] in daemon.entry("north")["decisions"][0]["reason"]["text"])
    daemon.cycles(5)
    assert (len(submissions()), daemon.entry("north")["total"]) == (3, 0)  # Batches of 4, 2 and 1.
    eventually(lambda: not any((sshd.home / ".pilot-broker").iterdir()))
