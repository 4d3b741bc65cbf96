"""The broker's glidein in a pod, with the grid's pool."""

import sysconfig
from datetime import datetime

import pytest

from tests.backends.kubernetes.sites import IMAGE
from tests.payloads.glideins import ON_LOOPBACK, write_token
from tests.waiting import eventually


@pytest.fixture
def htcondor(grid, scratch):
    """A pod sees this machine's files, so the grid's HTCondor runs there with the grid's libraries."""
    usr = grid.folder / "root" / "usr"
    libraries = usr / "lib" / sysconfig.get_config_var("MULTIARCH")
    loader = f"{next(libraries.glob('ld-linux*'))} --library-path {libraries}:{usr}/lib:{usr}/lib/condor"
    for folder in ("bin", "sbin", "libexec/condor"):
        (scratch / "condor" / folder).mkdir(parents=True)
        for program in (usr / folder).glob("condor_*"):
            (wrapper := scratch / "condor" / folder / program.name).touch(0o755)
            wrapper.write_text(f'#!/bin/sh\nexec {loader} {program} "$@"\n')
    return scratch / "condor"


def test_a_job_gets_a_glidein_in_a_pod_which_knows_its_deadline_and_reports_its_work(
    grid, cluster, daemons, user, htcondor, scratch
):
    glidein = {
        "collector": grid.collector,
        "token_file": str(write_token(grid, scratch)),
        "setup": [f"PATH={htcondor}/sbin:$PATH"],
        "settings": ON_LOOPBACK,
    }
    backend = {"type": "kubernetes", "kubeconfig": str(cluster.kubeconfig), "namespace": cluster.namespace}
    entry = {
        "backend": "k",
        "limits": {"max_idle": 1, "max_total": 1},
        "kubernetes": {"image": IMAGE},
        "pilot": {"glidein": glidein, "cpus": 2, "memory": "1GB", "walltime": "1h"},
    }
    demand = {"type": "pool", "client": "astro", "collector": grid.collector, "constraint": user.constraint}
    daemon = daemons({"backends": {"k": backend}, "entries": {"pods": entry}, "demand": [demand]}).start()
    user.submit(script=f"until test -e {scratch}/go; do sleep 1; done; id -u")
    [slot, *_] = eventually(user.slots_with_policy, timeout=240, pause=1)
    [pod] = cluster.pods()
    deadline = datetime.fromisoformat(pod["status"]["startTime"]).timestamp() + 3600
    assert (slot["GLIDEIN_Job_Id"], slot["TotalSlotCpus"]) == (pod["metadata"]["name"], 2)
    assert slot["GLIDEIN_ToDie"] == pytest.approx(deadline - 300, abs=30)
    (scratch / "go").touch()
    ended = "SELECT id, outcome FROM pilots WHERE outcome IS NOT NULL"
    [pilot] = eventually(lambda: daemon.rows(ended), timeout=240)
    assert (pilot["outcome"], user.outputs()) == ("completed", ["65534\n"])
    eventually(lambda: cluster.pods() == [])
    assert "final=1 jobs=1 failed=0" in daemon.command("logs", str(pilot["id"])).stdout
