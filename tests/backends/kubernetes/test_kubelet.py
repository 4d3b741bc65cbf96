"""The stand-in for the kubelet. What is expected here is what kubelet 1.34 does, OOMKilled apart."""

import pytest

from tests.backends.kubernetes.sites import RESTRICTED
from tests.kubernetes import Refused
from tests.waiting import eventually

POLITE = "trap 'exit 0' TERM; echo up; sleep 600 & wait"
DEAF = "echo up; exec sleep 600"


def create(cluster, name, script=POLITE, container=(), **spec):
    own = {"name": "c", "image": "image:1", "command": ["sh", "-c", script], "securityContext": RESTRICTED}
    spec |= {"restartPolicy": "Never", "containers": [own | dict(container)]}
    cluster.api("POST", "pods", {"metadata": {"name": name}, "spec": spec})


def state(cluster, name, kind):
    def probe():
        return cluster.api("GET", f"pods/{name}")["status"]["containerStatuses"][0]["state"][kind]

    return eventually(probe)


def end(cluster, name):
    eventually(lambda: cluster.api("GET", f"pods/{name}")["status"]["phase"] in ("Succeeded", "Failed"))
    ended, status = state(cluster, name, "terminated"), cluster.api("GET", f"pods/{name}")["status"]
    return status["phase"], status.get("reason"), ended["reason"], ended["exitCode"]


def test_a_pod_waits_for_its_secret_and_sees_it_change(cluster):
    script = """
        id -u; pwd; echo "$B" '$(A) $$(A) $(NONE)' >&2; touch here /in/x 2>/dev/null; ls; ls /in
        until grep -q new /in/deep/token; do sleep 0.1; done; stat -Lc %a:%g /in/deep/token; exit 3
    """
    items = [{"key": "t", "path": "deep/token", "mode": 0o400}]
    volumes = [{"name": "s", "secret": {"secretName": "s", "items": items}}, {"name": "w", "emptyDir": {}}]
    container = {
        "workingDir": "/scratch",
        "volumeMounts": [{"name": "s", "mountPath": "/in"}, {"name": "w", "mountPath": "/scratch"}],
        "env": [
            {"name": "A", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
            {"name": "B", "value": "$(A)!"},
        ],
    }
    create(cluster, "p", script, container, volumes=volumes, securityContext={"fsGroup": 77})
    assert state(cluster, "p", "waiting") == {"reason": "ContainerCreating"}
    with pytest.raises(Refused, match="waiting to start: ContainerCreating"):
        cluster.api("GET", "pods/p/log")
    cluster.api("POST", "secrets", {"metadata": {"name": "s"}, "stringData": {"t": "old"}})
    state(cluster, "p", "running")
    cluster.api("PATCH", "secrets/s", {"stringData": {"t": "new"}})
    assert state(cluster, "p", "terminated")["exitCode"] == 3
    assert cluster.api("GET", "pods/p/log") == "1234\n/scratch\np! p $(A) $(NONE)\nhere\ndeep\n440:77\n"
    assert cluster.api("GET", "pods/p/log?tailLines=2&limitBytes=7") == "deep\n44"


def test_each_end_of_a_pod_has_its_own_status(cluster):
    create(cluster, "done", "true")
    create(cluster, "unpulled", container={"image": "missing:1"}, activeDeadlineSeconds=1)
    create(cluster, "absent", container={"command": ["/absent"]}, shareProcessNamespace=True)
    create(cluster, "deleted", DEAF, terminationGracePeriodSeconds=1)
    cluster.api("PATCH", "pods/deleted", {"metadata": {"finalizers": ["example.org/keep"]}})
    create(cluster, "evicted", DEAF)
    create(cluster, "polite")
    create(cluster, "greedy")
    create(cluster, "late", DEAF, shareProcessNamespace=True)
    for name in ("deleted", "evicted", "polite", "greedy", "late"):
        state(cluster, name, "running")
        eventually(lambda name=name: cluster.api("GET", f"pods/{name}/log"))
    cluster.api("DELETE", "pods/deleted")
    cluster.api("PATCH", "pods/late", {"spec": {"activeDeadlineSeconds": 1}})
    cluster.evict("evicted")
    cluster.evict("polite")
    cluster.kill_for_memory("greedy")

    assert end(cluster, "done") == ("Succeeded", None, "Completed", 0)
    assert end(cluster, "unpulled") == ("Failed", "DeadlineExceeded", "ContainerStatusUnknown", 137)
    assert end(cluster, "absent") == ("Failed", None, "StartError", 128)
    assert end(cluster, "deleted") == ("Failed", None, "Error", 137)
    assert end(cluster, "evicted") == ("Failed", "Evicted", "Error", 137)
    assert end(cluster, "polite") == ("Succeeded", None, "Completed", 0)
    conditions = cluster.api("GET", "pods/polite")["status"]["conditions"]
    assert ("DisruptionTarget", "True") in [(each["type"], each["status"]) for each in conditions]
    assert cluster.api("GET", "pods/polite/log").startswith("unable to retrieve container logs")
    assert end(cluster, "late") == ("Failed", "DeadlineExceeded", "Error", 143)
    assert end(cluster, "greedy") == ("Failed", None, "OOMKilled", 137)


def test_a_quota_is_in_force_as_soon_as_it_is_set(cluster):
    for limit in range(3):
        cluster.set_quota(pods=limit)
        if limit:
            create(cluster, f"p{limit}", nodeSelector={"no": "node"})
        with pytest.raises(Refused, match="exceeded quota"):
            create(cluster, "more")
