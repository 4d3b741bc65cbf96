"""A real glidein outlives its pool tokens, in Slurm's queue and on its node."""

import time

from broker.state.credentials import expiry
from tests.daemon import static
from tests.payloads.glideins import ON_LOOPBACK, write_token
from tests.waiting import eventually

LIFETIME = 40


def test_a_glidein_joins_after_its_first_token_has_expired_and_rejoins_after_the_next_has(
    grid, daemons, user, scratch
):
    token = write_token(grid, scratch, LIFETIME)

    def renewing_until(condition):
        def probe():
            if expiry(token, "scitoken") < time.time() + LIFETIME - 3:
                write_token(grid, scratch, LIFETIME)
            return condition()

        return eventually(probe, timeout=240, pause=1)

    def outlive_the_token():
        end = expiry(token, "scitoken")
        renewing_until(lambda: time.time() > end + 1)

    settings = ON_LOOPBACK | {"CCB_RECONNECT_TIME": 2}  # By default it waits a minute.
    glidein = {"collector": grid.collector, "token_file": str(token), "settings": settings}
    entry = {
        "backend": "site",
        "limits": {"max_idle": 1, "max_total": 1},
        "pilot": {"memory": "800MB", "walltime": "1h", "glidein": glidein},
        "slurm": {"arguments": ["--begin=now+1day"]},
    }
    config = {
        "broker": {"interval": "1s"},
        "backends": {"site": {"type": "slurm"}},
        "entries": {"north": entry},
        "demand": [static("astro", "north", 1)],
    }
    daemon = daemons(config).start()
    [job] = renewing_until(lambda: grid.squeue(daemon.name))
    outlive_the_token()
    user.submit(script="echo ok")
    grid.run("scontrol", "update", f"JobId={job['id']}", "StartTime=now")
    renewing_until(lambda: user.outputs() or daemon.rows("SELECT id FROM pilots WHERE outcome IS NOT NULL"))
    assert user.outputs() == ["ok\n"], daemon.command("pilots", "--ended").stdout

    outlive_the_token()
    stopped = collector_pid(grid)
    grid.run("condor_restart", "-daemon", "collector")
    renewing_until(lambda: collector_pid(grid) not in ("", stopped))
    renewing_until(lambda: "factory@grid" in grid.run("condor_status", "-schedd", check=False))
    user.submit(script="echo ok")
    renewing_until(lambda: user.outputs() == ["ok\n"] * 2)

    daemon.command("drain", "north", "--retire")
    [pilot] = renewing_until(lambda: daemon.rows("SELECT id FROM pilots WHERE outcome IS NOT NULL"))
    assert "it retired at the broker's order" in daemon.command("logs", str(pilot["id"])).stdout


def collector_pid(grid):
    return grid.run("condor_config_val", "-collector", "PID", check=False)
