"""The daemon on a real API server, as an operator runs it."""

import signal

import pytest

from tests.backends.kubernetes.sites import IMAGE, NOWHERE, RESTRICTED
from tests.daemon import static
from tests.kubernetes import Refused
from tests.waiting import eventually


@pytest.fixture
def config(cluster, scratch):
    (scratch / "pilot.sh").write_text("#!/bin/sh\nexec sleep 600\n")
    (scratch / "pilot.sh").chmod(0o755)
    backend = {"type": "kubernetes", "kubeconfig": str(cluster.kubeconfig), "namespace": cluster.namespace}
    entry = {
        "backend": "k",
        "limits": {"max_idle": 20, "max_total": 20},
        "kubernetes": {"image": IMAGE, "node_selector": NOWHERE},
        "pilot": {"executable": "pilot.sh", "cpus": 1, "memory": "1GB", "walltime": "1h"},
    }
    return {"backends": {"k": backend}, "entries": {"pods": entry}, "demand": [static("astro", "pods", 20)]}


def uids(cluster):
    return {pod["metadata"]["uid"] for pod in cluster.pods()}


def why(daemon):
    return "\n".join(each["text"] for each in daemon.api("GET", "/entries/pods/why")["findings"])


def recount(cluster, daemon, **hard):
    """A listing can show room that admission does not know of yet, and these tests have no retry by time."""
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        cluster.set_quota(**hard)
    finally:
        daemon.process.send_signal(signal.SIGCONT)


def test_a_quota_is_filled_across_a_kill_and_a_lost_database_and_a_foreign_pod_is_left(
    cluster, config, daemons
):
    config["backends"]["k"]["settle"] = "3s"
    config["entries"]["pods"]["backoff"] = {"first": "1h", "ceiling": "1h"}  # No retry by time.
    cluster.set_quota(pods=12)
    daemon = daemons(config).start(wait=False)
    eventually(cluster.pods, pause=0.002)
    daemon.kill()
    first = uids(cluster)
    daemon.start()
    eventually(lambda: "exceeded quota" in why(daemon))
    recount(cluster, daemon, pods=12)  # The quota is still charged with the creations that the kill cut off.
    daemon.reaches("pods", idle=12, total=12)
    eventually(lambda: "exceeded quota" in why(daemon) and "12 idle" in why(daemon))
    eventually(lambda: "Unschedulable" in why(daemon))
    filled = uids(cluster)
    assert (len(filled), first <= filled) == (12, True)
    daemon.kill()
    daemon.start().cycles()
    assert uids(cluster) == filled

    recount(cluster, daemon, pods=30)
    daemon.reaches("pods", idle=20, total=20)
    foreign = cluster.pods()[0]
    foreign["metadata"] = {key: foreign["metadata"][key] for key in ("labels", "annotations")} | {
        "name": "copy"
    }
    foreign = cluster.api("POST", "pods", foreign)["metadata"]["uid"]
    raised = uids(cluster)
    daemon.kill()
    daemon.delete_database()
    daemon.start().cycles()
    daemon.reaches("pods", idle=20, total=20)
    assert (len(raised), uids(cluster)) == (21, raised)

    assert daemon.command("drain", "pods").returncode == 0
    daemon.reaches("pods", total=0)
    assert uids(cluster) == {foreign}
    eventually(lambda: cluster.api("GET", "secrets")["items"] == [])


def test_room_that_failed_creations_took_is_filled_once_the_quota_is_recounted(cluster, config, daemons):
    config["entries"]["pods"]["backoff"] = {"first": "1h", "ceiling": "1h"}
    cluster.set_quota(pods=12)
    spec = {"containers": [{"name": "c", "image": IMAGE, "securityContext": RESTRICTED}]}
    for _ in range(5):  # The server charges the quota, and only then fails to store the pod.
        with pytest.raises(Refused, match="resourceVersion should not be set"):
            cluster.api("POST", "pods", {"metadata": {"name": "p", "resourceVersion": "1"}, "spec": spec})
    daemon = daemons(config).start()
    eventually(lambda: "used: pods=12" in why(daemon))
    assert len(cluster.pods()) == 7
    recount(cluster, daemon, pods=12)
    daemon.reaches("pods", idle=12, total=12)


def test_a_frozen_server_costs_only_itself_and_its_pods_still_count(freezable, config, daemons):
    config["backends"]["here"] = {"type": "local", "slots": 2}
    quick = {
        "backend": "here",
        "limits": {"max_idle": 2, "max_total": 4},
        "pilot": {"executable": "/bin/true"},
    }
    config["entries"]["quick"] = quick
    config["demand"] = [static("astro", "pods", 5)]
    daemon = daemons(config).start()
    daemon.reaches("pods", idle=5)
    before = uids(freezable)
    daemon.cycles()
    daemon.kill()
    daemon.config["backends"]["k"]["timeout"] = "8s"  # Only now, since a new server is slow at first.
    daemon.start()
    eventually(lambda: daemon.status()["backends"]["k"]["ok"])
    with freezable.frozen():
        daemon.config["demand"].append(static("astro", "quick", 2))
        daemon.reload()
        eventually(lambda: "did not answer within 8s" in why(daemon))
        cycles = daemon.status()["backends"]["here"]["cycles"]
        eventually(lambda: len(daemon.rows("select id from pilots where outcome = 'completed'")) >= 6)
        daemon.cycles()
        assert daemon.status()["backends"]["here"]["cycles"] > cycles
        daemon.reaches("pods", idle=5, total=5)
    eventually(lambda: daemon.status()["backends"]["k"]["ok"])
    daemon.cycles()
    assert uids(freezable) == before
    assert daemon.rows("select id from pilots where entry = 'pods' and outcome is not null") == []


def test_finished_pods_are_recorded_and_deleted_so_that_a_quota_of_objects_keeps_turning_over(
    cluster, config, daemons, scratch
):
    (scratch / "pilot.sh").write_text('#!/bin/sh\necho "hello from $PILOT_JOB_ID"\n')
    config["entries"]["pods"]["kubernetes"] = {"image": IMAGE}
    config["entries"]["pods"]["limits"]["max_per_hour"] = 7
    cluster.set_quota(**{"count/pods": 3})
    daemon = daemons(config).start()
    done = "select id, job_id from pilots where outcome = 'completed'"
    eventually(lambda: len(daemon.rows(done)) == 7)
    eventually(lambda: cluster.pods() == cluster.api("GET", "secrets")["items"] == [])
    pilot = daemon.rows(done)[0]
    assert f"hello from {pilot['job_id']}" in daemon.command("logs", str(pilot["id"])).stdout
    assert len(daemon.rows("select id from pilots")) == 7
