"""What is particular to pods, on a real API server. The node is a stand-in."""

import asyncio
import shutil
import subprocess
import time
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest

from broker.backends import BackendError, InDoubt, Outcome, PilotRef, Refused, Renewal, SiteLimit, State
from broker.backends.kubernetes import api, logs, manifests
from broker.backends.kubernetes.tags import Tags
from broker.config.tables import Credentials
from tests.backends.contract import PLACE, Driver
from tests.backends.kubernetes.sites import NOWHERE, options, site_of
from tests.backends.tokens import replace_file, token
from tests.grid import ROOT
from tests.kubernetes import SEARCHED
from tests.waiting import eventually, eventually_async

LEAVES_AT_ONCE = "trap 'exit 0' TERM; echo begun; sleep 600 & wait"


@pytest.fixture
async def drive(cluster, scratch, broker_name):
    made = []

    def make(**settings):
        made.append(Driver(site_of(cluster, **settings), broker_name, scratch / "state"))
        return made[-1]

    (scratch / "state").mkdir()
    yield make
    for driver in made:
        await driver.backend.close()


@pytest.fixture
def driver(drive):
    return drive()


def shaped(batch, **shape):
    return replace(batch, pilot=batch.pilot.model_copy(update=shape))


def names(cluster, kind="pods"):
    return sorted(each["metadata"]["name"] for each in cluster.api("GET", kind)["items"])


def after_each_call(monkeypatch, react):
    """`react(method, path, body)` runs once the server has answered a call."""
    call = api.Api.call

    async def followed(self, method, path, body=None, **query):
        answer = await call(self, method, path, body, **query)
        react(method, path, body)
        return answer

    monkeypatch.setattr(api.Api, "call", followed)


async def running(driver, batch):
    pilots = await driver.submit(batch)
    await driver.reach(pilots, State.RUNNING)

    async def begun():
        assert all(["begun" in (await driver.backend.logs(pilot)).stdout for pilot in pilots])

    await eventually_async(begun)
    return pilots


async def test_a_pod_has_the_shape_and_the_template_and_no_privileges(driver, cluster):
    mount = {"name": "software", "mountPath": "/software"}
    own = {"name": "pilot", "volumeMounts": [mount], "env": [{"name": "TMPDIR", "value": "/software"}]}
    template = {
        "metadata": {"labels": {"team": "astro"}},
        "spec": {"volumes": [{"name": "software", "emptyDir": {}}], "containers": [own]},
    }
    toleration = {"key": "gpu", "operator": "Exists", "effect": "NoSchedule"}
    priority = {"metadata": {"name": cluster.namespace}, "value": -5}
    cluster.api("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", priority)
    chosen = options(
        node_selector=NOWHERE, tolerations=[toleration], priority_class=cluster.namespace, template=template
    )
    shape = {"cpus": 4, "gpus": 2, "memory": 3 * 2**30, "disk": 2**30, "walltime": 3600.0}
    await eventually_async(lambda: driver.submit(shaped(driver.batch(options=chosen), **shape)))
    [pod] = cluster.pods()
    spec, [container] = pod["spec"], pod["spec"]["containers"]
    amounts = {"cpu": "4", "memory": "3Gi", "ephemeral-storage": "1Gi", "nvidia.com/gpu": "2"}
    assert container["resources"] == {"requests": amounts, "limits": amounts}
    assert (spec["activeDeadlineSeconds"], spec["priority"], spec["nodeSelector"]) == (3600, -5, NOWHERE)
    assert toleration in spec["tolerations"]
    assert mount in container["volumeMounts"]
    assert [each["value"] for each in container["env"] if each["name"] == "TMPDIR"] == ["/software"]
    assert {"team": "astro", "pilot-broker/entry": "north"}.items() <= pod["metadata"]["labels"].items()
    # The namespace admits only pods of the level "restricted". A token would be a projected volume.
    assert [volume for volume in spec["volumes"] if "projected" in volume] == []


async def test_a_misspelt_key_in_a_template_is_refused_and_leaves_nothing(driver, cluster):
    answer = await driver.backend.submit(driver.batch(options=options(template={"spec": {"volums": []}})))
    assert (answer.taken, answer.full, 'unknown field "spec.volums"' in answer.reason) == ([], False, True)
    assert names(cluster) == names(cluster, "secrets") == []


async def test_a_quota_is_filled_and_named_and_the_next_listing_tells_when_it_is_raised(driver, cluster):
    cluster.set_quota(pods=12)
    await driver.list()
    answer = await driver.backend.submit(driver.unstarted(20))
    assert (isinstance(answer, Refused), answer.full) == (True, True)
    assert answer.reason.startswith("exceeded quota: quota, requested: pods=1")
    assert (len(answer.taken), sorted(answer.taken)) == (12, names(cluster))
    assert not (await driver.backend.list(everything=False)).more_room
    cluster.set_quota(pods=13)
    assert (await driver.backend.list(everything=False)).more_room
    assert not (await driver.backend.list(everything=False)).more_room


async def test_room_that_was_filled_and_freed_between_two_listings_is_more_room(driver, cluster):
    cluster.set_quota(pods=2)
    await driver.list()
    answer = await driver.backend.submit(driver.unstarted(3))
    cluster.api("DELETE", f"pods/{answer.taken[0]}")
    eventually(lambda: cluster.api("GET", "resourcequotas/quota")["status"]["used"] == {"pods": "1"})
    assert (await driver.backend.list(everything=False)).more_room


async def test_a_pod_that_loses_the_race_to_update_a_quota_is_sent_again(driver, monkeypatch):
    call, conflicts = api.Api.call, [api.ApiError(409, "the object has been modified")] * 2

    async def raced(self, method, path, body=None, **query):
        if (method, path) == ("POST", "pods") and conflicts:
            raise conflicts.pop()
        return await call(self, method, path, body, **query)

    monkeypatch.setattr(api.Api, "call", raced)
    assert len(await driver.submit(driver.unstarted(3))) == len(await driver.list()) == 3


async def test_a_403_for_a_pod_that_exists_is_no_refusal(driver, cluster, broker_name):
    """As when a proxy sends the request twice, and the first fills the quota."""
    batch = driver.unstarted(1)
    cluster.api("POST", "pods", manifests.pod(batch, Tags(broker_name, PLACE.backend)))
    cluster.set_quota(pods=1)
    assert [pilot.job_id for pilot in await driver.submit(batch)] == names(cluster)


@pytest.mark.parametrize(("lost", "pods"), [("secrets", 0), ("pods", 1)])
async def test_a_lost_answer_leaves_the_batch_in_doubt(driver, cluster, monkeypatch, lost, pods):
    def lose(method, path, _):
        if (method, path) == ("POST", lost):
            raise ConnectionResetError("reset")

    after_each_call(monkeypatch, lose)
    assert isinstance(await driver.backend.submit(driver.unstarted(3)), InDoubt)
    assert (len(await driver.list()), len(names(cluster, "secrets"))) == (pods, 1)


async def test_a_pod_that_the_cluster_strips_of_its_tags_is_taken_back(driver, cluster, monkeypatch):
    monkeypatch.setattr(Tags, "metadata", lambda self, name, batch: {"name": name})
    answer = await driver.backend.submit(driver.unstarted(2))
    assert (answer.taken, "strips" in answer.reason, names(cluster)) == ([], True, [])


async def test_files_beyond_what_a_secret_holds_are_refused_by_name(driver, cluster, scratch):
    (scratch / "large").write_bytes(bytes(2**20))
    answer = await driver.backend.submit(driver.batch(files=(scratch / "large",)))
    assert (f"with {scratch}/large" in answer.reason, names(cluster, "secrets")) == (True, [])


async def test_a_listing_is_one_snapshot_across_its_pages(driver, cluster, monkeypatch):
    pilots = await driver.submit(driver.unstarted(5))
    doomed = [pilots[-1].job_id]

    def delete_the_last(method, path, _):
        while doomed:
            cluster.api("DELETE", f"pods/{doomed.pop()}")

    monkeypatch.setattr(api, "_PAGE", 2)
    after_each_call(monkeypatch, delete_the_last)
    assert [len(await driver.list()) for _ in range(2)] == [5, 4]


async def test_a_misspelt_namespace_is_an_error_even_for_an_administrator(drive, control_plane, scratch):
    (scratch / "admin").write_text(control_plane.admin.kubeconfig())
    with pytest.raises(BackendError, match='namespaces "pilost" not found'):
        await drive(namespace="pilost", kubeconfig=scratch / "admin").list()
    with pytest.raises(BackendError, match='in the namespace "pilost"'):
        await drive(namespace="pilost").list()


async def test_a_pod_that_is_bound_just_before_its_deletion_is_left(driver, cluster, monkeypatch):
    [pilot] = await driver.submit(driver.batch(options=options(template={"spec": {"schedulerName": "own"}})))
    await driver.reach([pilot], State.IDLE)
    bindings = [{"metadata": {"name": pilot.job_id}, "target": {"kind": "Node", "name": "slow-to-report"}}]

    def bind(method, path, _):
        while bindings:
            cluster.api("POST", f"{path}/binding", bindings.pop())

    after_each_call(monkeypatch, bind)
    await driver.backend.remove([pilot], spare_started=True)
    seen = (await driver.list())[pilot.job_id]
    assert (seen.state, seen.at_site, seen.node) == (State.IDLE, True, "slow-to-report")
    # With remove_at_site, the broker asks again for the pod as it is now listed.
    await driver.backend.remove([replace(pilot, at_site=True)], spare_started=True)
    await driver.reach([pilot], State.LEAVING)
    await driver.backend.remove([pilot], spare_started=False, force=True)
    assert names(cluster) == []


async def test_pods_that_cannot_start_say_why_and_can_be_removed(driver):
    [unplaced] = await driver.submit(driver.unstarted(1))
    [unpulled] = await driver.submit(driver.batch(options=options(image="registry.example/missing:1")))

    async def explained():
        view = await driver.list()
        assert view[unplaced.job_id].reason.startswith("Unschedulable: 0/")
        assert "registry.example/missing:1" in view[unpulled.job_id].reason
        assert [view[each.job_id].state for each in (unplaced, unpulled)] == [State.IDLE, State.HELD]

    await eventually_async(explained)
    await driver.backend.remove([unplaced, unpulled], spare_started=True)
    endings = [*await driver.endings([unplaced]), *await driver.endings([unpulled])]  # Each as it goes.
    assert {(each.outcome, each.started, each.exit_code) for each in endings} == {
        (Outcome.REMOVED, None, None)
    }


async def test_evictions_memory_kills_and_deletions_get_their_true_outcomes(driver, cluster):
    pilots = await running(driver, driver.batch(LEAVES_AT_ONCE, count=4))
    pressed, drained, greedy, deleted = (pilot.job_id for pilot in pilots)
    cluster.evict(pressed)
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": drained}}
    cluster.api("POST", f"pods/{drained}/eviction", eviction)
    cluster.kill_for_memory(greedy)
    cluster.api("DELETE", f"pods/{deleted}")
    eventually(lambda: names(cluster) == [pressed, greedy])  # No listing sees how the other two end.
    endings = await driver.endings(pilots)
    outcomes = [Outcome.PREEMPTED, Outcome.PREEMPTED, Outcome.OUT_OF_MEMORY, Outcome.REMOVED]
    assert [ending.outcome for ending in endings] == outcomes
    assert "The node was low on resource: memory" in endings[0].message
    assert endings[1].message.startswith("EvictionByEvictionAPI")
    assert all(ending.started <= ending.ended and ending.node for ending in endings)
    assert (await driver.backend.logs(pilots[0])).stdout == ""  # Its node answers with an excuse.


async def test_a_deletion_that_the_server_has_forgotten_does_not_hide_a_later_one(
    driver, cluster, monkeypatch
):
    old, new = await driver.submit(driver.unstarted(2))
    await driver.list()
    for pilot in (old, new):
        cluster.api("DELETE", f"pods/{pilot.job_id}")
        await driver.list()
    opened, asked = api.Api.open, []

    async def expired():
        yield b'{"type": "ERROR", "object": {"kind": "Status", "reason": "Expired", "code": 410}}'

    def forgetful(self, *args, **query):
        asked.append(query["resourceVersion"])
        if asked[-1] == asked[0]:
            return nullcontext(SimpleNamespace(content=expired()))
        return opened(self, *args, **query)

    monkeypatch.setattr(api.Api, "open", forgetful)
    assert list(await driver.backend.outcomes([old, new])) == [new]


async def test_a_silent_node_is_waited_for_once_and_keeps_its_pods_for_a_while(driver, cluster, monkeypatch):
    pilots = await driver.submit(driver.batch("echo done", count=2))
    await driver.endings(pilots)
    opened, asked = api.Api.open, []

    @asynccontextmanager
    async def silent(self, method, path, *args, **query):
        if path.endswith("/log"):
            asked.append(path)
            await asyncio.Event().wait()
        async with opened(self, method, path, *args, **query) as response:
            yield response

    monkeypatch.setattr(api.Api, "open", silent)
    monkeypatch.setattr(logs, "_NODE_TIMEOUT", 0.01)
    monkeypatch.setattr(logs, "_NODE_PAUSE", 3600)
    assert await driver.backend.outputs(pilots[:1]) == {}
    await driver.backend.delete_finished(())
    assert (len(asked), len(names(cluster))) == (1, 2)
    monkeypatch.setattr("broker.backends.kubernetes.backend._LOG_WAIT", 0)
    await driver.backend.delete_finished(())
    eventually(lambda: names(cluster) == [])
    assert "does not answer" in (await driver.backend.logs(pilots[1])).stdout


async def test_a_pod_that_finished_before_another_deleted_it_has_completed(driver, cluster):
    [pilot] = await driver.submit(driver.batch("true"))
    eventually(lambda: cluster.pods()[0]["status"]["phase"] == "Succeeded")
    cluster.api("DELETE", f"pods/{pilot.job_id}")
    assert [ending.outcome for ending in await driver.endings([pilot])] == [Outcome.COMPLETED]


async def test_the_wall_time_ends_a_pod_and_is_a_failure_if_it_never_started(driver, cluster):
    [pilot] = await running(driver, shaped(driver.batch(LEAVES_AT_ONCE), walltime=600.0))
    cluster.api("PATCH", f"pods/{pilot.job_id}", {"spec": {"activeDeadlineSeconds": 1}})
    late = shaped(driver.batch(options=options(image="registry.example/missing:1")), walltime=1.0)
    ran, never = await driver.endings([pilot, *await driver.submit(late)])
    assert (ran.outcome, never.outcome, never.started) == (Outcome.TIMED_OUT, Outcome.FAILED, None)


async def test_a_pilot_learns_its_deadline_and_has_its_credentials_renewed(driver, scratch):
    path, proxy = (
        replace_file(scratch / "token", token("astro", exp=1)),
        replace_file(scratch / "proxy", b"x"),
    )
    script = """
        echo begun; id -u; cat "$JOBFEATURES/wall_limit_secs" "$JOBFEATURES/jobstart_secs"
        stat -c '%a %u' "$X509_USER_PROXY"
        first=$(cat "$BEARER_TOKEN_FILE")
        while [ "$(cat "$BEARER_TOKEN_FILE")" = "$first" ]; do echo waits; sleep 0.2; done
        cat "$BEARER_TOKEN_FILE"
    """
    before = int(time.time()) - 1
    batch = driver.batch(script, credentials=Credentials(scitoken_file=path, proxy_file=proxy))
    [pilot] = await running(driver, shaped(batch, walltime=600.0))

    async def waits():
        return "waits" in (await driver.backend.logs(pilot)).stdout

    await eventually_async(waits)
    fresh = token("astro", exp=2000)
    await driver.backend.renew({batch.id: Renewal([fresh]), "0" * 16: Renewal([fresh])})
    [ending] = await driver.endings([pilot])
    _, user, limit, began, owner, *_, last = (await driver.backend.logs(pilot)).stdout.splitlines()
    assert (user, limit, owner, last) == ("65534", "600", "600 65534", fresh.decode().strip())
    assert before <= int(began) <= ending.started


async def test_a_finished_pod_is_deleted_with_its_output_kept_while_its_sibling_runs(driver, cluster, drive):
    script = 'case $PILOT_JOB_ID in *-0) echo "no space left" >&2; exit 3;; esac; ' + LEAVES_AT_ONCE
    failed, sibling = await driver.submit(driver.batch(script, count=2))
    [ending] = await driver.endings([failed])
    assert ending.message == "no space left"
    assert [seen.job_id for seen in (await driver.backend.list(everything=True)).finished] == [failed.job_id]
    await driver.backend.delete_finished({failed.job_id})
    assert len(names(cluster)) == 2
    await driver.backend.delete_finished(())
    eventually(lambda: names(cluster) == [sibling.job_id])
    assert (await drive().backend.logs(failed)).stdout == "no space left\n"
    assert len(names(cluster, "secrets")) == 1


async def test_a_secret_goes_with_its_last_pod_without_the_broker(driver, cluster):
    await driver.submit(driver.unstarted(2))
    assert len(names(cluster, "secrets")) == 1
    cluster.clear()
    eventually(lambda: names(cluster, "secrets") == [])


async def test_a_copy_of_a_pilots_pod_is_not_the_brokers(driver, cluster, broker_name):
    batch = driver.unstarted(1)
    for name, change in {
        "debug": {},
        f"pilot-{batch.id}-0": {"pilot-broker/broker": f"{broker_name}+"},
    }.items():
        copy = manifests.pod(batch, Tags(broker_name, PLACE.backend))
        copy["metadata"]["name"] = name
        copy["metadata"]["annotations"] |= change
        cluster.api("POST", "pods", copy)
    assert await driver.list() == {}
    both = [PilotRef(name, batch.id, 0) for name in names(cluster)]
    await driver.backend.remove(both, spare_started=False, force=True)
    assert len(names(cluster)) == 2


async def diagnosis(driver, *batches):
    await driver.list()
    return await driver.backend.diagnose(batches)


async def test_the_role_is_enough_and_each_right_that_is_missing_is_named(driver, cluster):
    assert [each.problem for each in await diagnosis(driver, driver.batch())] == [None] * 3
    path = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{cluster.namespace}/roles/broker"
    rules = cluster.api("GET", path)["rules"]
    granted = {f"{verb} {name}" for rule in rules for name in rule["resources"] for verb in rule["verbs"]}
    cluster.api("PATCH", path, {"rules": []})

    async def all_are_missing():
        [rights] = [each for each in await driver.backend.diagnose([]) if each.subject == "rights"]
        assert set((rights.problem or "").removeprefix("it may not ").split(", ")) == granted

    await eventually_async(all_are_missing)
    assert names(cluster) == names(cluster, "secrets") == []


async def test_a_check_names_the_room_in_each_quota_and_a_pod_that_would_be_refused(driver, cluster):
    cluster.set_quota(**{"pods": 12, "limits.cpu": "9500m", "requests.memory": "6Gi", "services": 1})
    root = options(template={"spec": {"securityContext": {"runAsNonRoot": False}}})
    shape = {"cpus": 2, "memory": 2**31}
    refused = driver.batch(options=root, place=PLACE._replace(entry="root"))
    huge = shaped(driver.batch(place=PLACE._replace(entry="huge")), cpus=16, memory=2**31)
    found = await diagnosis(driver, shaped(driver.batch(), **shape), shaped(refused, **shape), huge)
    limits = {each.subject.split()[-3]: each.max_pilots for each in found if isinstance(each, SiteLimit)}
    assert limits == {"pods": 12, "limits.cpu": 4, "requests.memory": 3}
    first, second = [each.problem for each in found if each.problem and not isinstance(each, SiteLimit)]
    assert first.startswith('violates PodSecurity "restricted')
    assert second == "one pod of huge/ce1 needs more"
    assert names(cluster) == []


async def test_the_manuals_commands_make_a_login_that_works(drive, cluster, control_plane, scratch, program):
    namespace, folder = f"{cluster.namespace}-manual", scratch / "manual"
    folder.mkdir()
    shutil.copy(ROOT / "deploy" / "kubernetes.yaml", folder)
    (folder / "admin").write_text(control_plane.admin.kubeconfig())
    commands = (ROOT / "docs" / "kubernetes.md").read_text().split("```sh\n")[1].partition("```")[0]
    # This control plane has no controller that fills in the token.
    fill = """kubectl patch --namespace pilots secret/pilot-broker --patch \
        "stringData: {token: $(kubectl create token --namespace pilots pilot-broker)}"\n"""
    script = commands.replace("kubectl wait", f"{fill}kubectl wait").replace(" pilots", f" {namespace}")
    program("kubectl", SEARCHED)
    environment = {"PATH": SEARCHED, "HOME": folder, "KUBECONFIG": folder / "admin"}
    subprocess.run(["sh", "-ec", script], cwd=folder, env=environment, check=True)
    driver = drive(namespace=namespace, kubeconfig=folder / "kubeconfig")

    async def has_all_rights():
        assert [each.problem for each in await driver.backend.diagnose([])] == [None] * 2

    await eventually_async(has_all_rights)
