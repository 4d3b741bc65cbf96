"""From a Frontend's request, through a CE, to a user's job."""

import shutil
from pathlib import Path

from tests.glideinwms.factory import imported, reconfig, web_server
from tests.glideinwms.frontend import Collector, Cycle
from tests.payloads.glideins import write_token
from tests.waiting import eventually

ENTRY = """
[entries.loop]
backend = "factory"
limits = {{ max_idle = 1, max_total = 1 }}
htcondor.grid_resource = "{ce}"
attributes = {{ GLIDEIN_Site = "Two words" }}
pilot.glideinwms = {{ auth_method = "scitoken", flags = {{ GLIDEIN_Site = ["slot", "job"] }} }}
"""


def test_a_frontends_request_ends_in_a_users_job_once_the_stage_folder_is_there(grid, daemons, user, scratch):
    stage = scratch / "stage"
    with web_server(stage) as web:
        imported(scratch, reconfig(scratch, url=web.url), "--schedd", "factory@grid")
        (scratch / "loop.toml").write_text(ENTRY.format(ce=grid.ce))
        script = Path(__file__).with_name("startup_standin.py")
        shutil.copyfile(script, scratch / "work" / "glidein_startup.sh")
        stage.rename(scratch / "elsewhere")
        daemon = daemons((scratch / "broker.toml").read_text())
        # The imported entries name foreign hosts.
        daemon.config["broker"] |= {"interval": "1s", "include": [str(scratch / "loop.toml")]}
        daemon.config.pop("groups", None)
        daemon.config["glideinwms"]["frontends"]["astro"]["identity"] = Collector.IDENTITY
        daemon.config["demand"] = [{"type": "frontend"}]
        daemon.start()

        collector = Collector(grid, daemon.name)
        [factory] = eventually(lambda: collector.ads("glidefactoryglobal")).values()
        idtoken, pool = write_token(grid, scratch).read_text(), grid.ce.split()[-1]
        cycle = Cycle(factory, Collector.IDENTITY)
        collector.send(cycle.request("loop", 1, idtoken=idtoken, GlideinParamGLIDEIN_Collector=pool))
        eventually(lambda: "staging fails" in daemon.log)
        why = " ".join(daemon.command("why", "loop").stdout.split())
        assert why.count(f"a local fault holds back pilots: {stage} cannot be read: No such file") == 1

        (scratch / "elsewhere").rename(stage)
        user.submit(script="echo $GLIDEIN_Site")
        assert eventually(user.outputs, timeout=300, pause=1) == ["Two words\n"]
        assert daemon.log.count("staging fails") == 1 and "backing off" not in daemon.log
