"""Real glideins outlive their pool tokens, queued and running, by a file and through the collector.

The CE is left out: after the collector's restart, the gridmanager would take it for down for five minutes.
"""

import time

from broker.state.credentials import claims_of, expiry
from tests.daemon import static
from tests.payloads.glideins import ON_LOOPBACK, write_token
from tests.waiting import eventually

LIFETIME = 10
ENTRIES = ("cluster", "vanilla")


def test_a_glidein_joins_after_its_first_token_has_expired_and_on_any_route_rejoins_with_a_later_one(
    grid, daemons, user, scratch
):
    token = write_token(grid, scratch, LIFETIME)

    def both_queued():
        if expiry(token, "scitoken") < time.time() + LIFETIME - 2:
            write_token(grid, scratch, LIFETIME)
        return grid.condor_q(daemon.name) and grid.squeue(daemon.name)

    def run_jobs(script):
        before = set(scratch.glob("out.*"))
        for entry in ENTRIES:
            user.submit(script=script, requirements=f'GLIDEIN_Entry_Name == "{entry}"')

        def outputs():
            assert not daemon.rows("SELECT * FROM pilots WHERE outcome IS NOT NULL")
            return [path.read_text() for path in set(scratch.glob("out.*")) - before] == ["ok\n"] * 2

        eventually(outputs, timeout=300, pause=1)

    settings = ON_LOOPBACK | {"CCB_RECONNECT_TIME": 2}  # By default it waits a minute.
    glidein = {"collector": grid.collector, "token_file": str(token), "settings": settings}
    entry = {
        "limits": {"max_idle": 1, "max_total": 1},
        "pilot": {"memory": "800MB", "walltime": "1h", "glidein": glidein},
    }
    config = {
        "broker": {"interval": "1s"},
        "backends": {"slurm": {"type": "slurm"}, "factory": {"type": "htcondor", "schedd": "factory@grid"}},
        "entries": {
            "cluster": entry | {"backend": "slurm", "slurm": {"arguments": ["--begin=now+1day"]}},
            "vanilla": entry | {"backend": "factory", "htcondor": {"submit": {"requirements": "false"}}},
        },
        "demand": [static("astro", name, 1) for name in ENTRIES],
    }
    daemon = daemons(config).start()
    [job] = eventually(both_queued, timeout=240, pause=1)
    end = expiry(token, "scitoken")
    second = claims_of(write_token(grid, scratch, 3600).read_text())["jti"]
    eventually(lambda: time.time() > end + 1)
    daemon.cycles(2)
    ours = f'GlideinFactory == "{daemon.name}"'
    grid.run("condor_qedit", "-name", "factory@grid", "-constraint", ours, "Requirements", "true")
    grid.run("condor_reschedule", "-name", "factory@grid")
    grid.run("scontrol", "update", f"JobId={job['id']}", "StartTime=now")
    eventually(lambda: len(user.slots()) == 2, timeout=300, pause=1)

    # Revoked, a token is as useless as an expired one, and no step has to beat the clock.
    write_token(grid, scratch, 3600)
    run_jobs(f"until cmp -s {token} $_CONDOR_SCRATCH_DIR/../../tokens/pool; do sleep 1; done; echo ok")
    grid.condor_rule(f'SEC_TOKEN_REVOCATION_EXPR = jti == "{second}"')
    stopped = collector_pid(grid)
    grid.run("condor_restart", "-daemon", "collector")
    eventually(lambda: collector_pid(grid) not in ("", stopped), pause=1)
    eventually(lambda: "factory@grid" in grid.run("condor_status", "-schedd", check=False), pause=1)
    run_jobs("echo ok")


def collector_pid(grid):
    return grid.run("condor_config_val", "-collector", "PID", check=False)
