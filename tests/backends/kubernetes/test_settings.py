"""What `check` says of a Kubernetes back end, and what needs no server."""

import json
import re
import subprocess
import sys

import pytest

from broker import parts
from broker.backends import Outcome, State
from broker.backends.kubernetes.pods import read_pod
from broker.backends.kubernetes.tags import Tags
from broker.config.errors import ConfigError
from broker.model.pilots import Place
from tests.daemon import COMMAND
from tests.grid import ROOT

SITE, TEMPLATE = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.DOTALL)
SITE = '[broker]\nname = "b"\nstate_dir = "state"\n' + SITE.replace(
    'kubernetes = { image = "registry.example/pilot:1" }', 'kubernetes.image = "i"'
)
PLACE = Place("k", "pods", "default", "astro")


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "broker.toml").write_text(text)
        return parts.load_config(tmp_path / "broker.toml")

    return load


def pod_of(config, place=PLACE):
    return parts.make_backend(config, "k").render(parts.make_batch(config, place, 1, "a" * 16))["submit"]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('kubeconfig = "kubeconfig"', "", "give either kubeconfig or"),
        ("namespace", "service_account = true\nnamespace", "give either kubeconfig or"),
        ('"pilots"', '"Pilots/../x"', "is no namespace"),
        ('kubernetes.image = "i"', "", "a pod needs kubernetes.image"),
        ("cpus = 1", "whole_node = true", "cannot ask for a whole node"),
        ('"i"', '"i"\nkubernetes.nodeSelector = {}', 'did you mean "node_selector"'),
        ('"i"', '"i"\nkubernetes.tolerations = [{ efect = "NoSchedule" }]', "efect"),
        ('"i"', '"i"\nkubernetes.template.metadata.name = "mine"', "unknown key"),
        ('"i"', '"i"\nkubernetes.template.metadata.labels."pilot-broker/batch" = "x"', "the broker's tags"),
        ('"i"', '"i"\nkubernetes.template.spec.restartPolicy = "Always"', "runs once"),
        ('"i"', '"i"\nkubernetes.template.spec.containers = [{ name = "proxy" }]', "initContainers"),
        (
            '"i"',
            '"i"\nkubernetes.template.spec.containers = [{ name = "pilot", args = [] }]',
            "pilot.executable",
        ),
    ],
)
def test_check_names_what_cannot_work(load, old, new, said):
    with pytest.raises(ConfigError, match=re.escape(said)):
        load(SITE.replace(old, new, 1))


def test_a_sub_entry_adds_to_the_manuals_template_and_render_prints_json(load, tmp_path):
    gpu = """
        [entries.pods.sub_entries.gpu.kubernetes]
        node_selector = { kind = "gpu" }
        template.spec.securityContext.runAsNonRoot = true
    """
    load(SITE + TEMPLATE + gpu)
    printed = subprocess.check_output(
        [COMMAND, "render", "pods", "--config", tmp_path / "broker.toml"], text=True
    )
    spec = json.loads(printed.partition("\n")[2])["spec"]
    assert (spec["nodeSelector"], spec["imagePullSecrets"]) == ({"kind": "gpu"}, [{"name": "registry"}])
    assert [each["mountPath"] for each in spec["containers"][0]["volumeMounts"]][-2:] == [
        "/pilot-broker/work",
        "/cvmfs",
    ]
    assert spec["securityContext"] == {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}


def test_clients_with_their_own_tokens_may_share_a_namespace_and_the_kubeconfig_is_private(load, tmp_path):
    tokens = "".join(f'[clients.{name}.credentials]\nscitoken_file = "{name}"\n' for name in ("astro", "bio"))
    config = load(SITE + tokens)
    assert tmp_path / "kubeconfig" in parts.make_batch(config, PLACE, 1, "a" * 16).private_paths


def test_without_the_extra_the_type_says_how_to_install_it(tmp_path):
    code = "import sys; sys.modules['kubernetes_asyncio'] = None; from broker.cli import main; main()"
    words = [sys.executable, "-c", code, "init", "kubernetes", "--config", tmp_path / "broker.toml"]
    result = subprocess.run(words, capture_output=True, text=True)
    assert (result.returncode, "pilot-broker[kubernetes]" in result.stderr) == (2, True)


def container(name="pilot", **state):
    return {"name": name, "state": state}


BEGAN = {"startedAt": "2026-01-01T00:00:00Z"}
ENDED = container(terminated={"exitCode": 0, **BEGAN})
NO_SHELL = {"exitCode": 128, "startedAt": "1970-01-01T00:00:00Z", "message": "no /bin/sh"}


# The stand-in node writes none of these.
@pytest.mark.parametrize(
    ("status", "state", "ending"),
    [
        ({"phase": "Unknown"}, State.UNKNOWN, None),
        ({"phase": "Pending", "containerStatuses": [ENDED]}, State.LEAVING, None),
        (
            {"phase": "Running", "containerStatuses": [ENDED, container("sidecar", running=BEGAN)]},
            State.LEAVING,
            (Outcome.COMPLETED, True, ""),
        ),
        (
            {
                "phase": "Pending",
                "initContainerStatuses": [container("i", waiting={"reason": "ErrImagePull"})],
            },
            State.HELD,
            None,
        ),
        (
            {"phase": "Failed", "initContainerStatuses": [container("i", terminated={"exitCode": 2})]},
            State.LEAVING,
            (Outcome.FAILED, False, "the init container i failed with status 2"),
        ),
        (
            {"phase": "Failed", "reason": "OutOfcpu", "message": "Pod was rejected"},
            State.LEAVING,
            (Outcome.FAILED, False, "OutOfcpu: Pod was rejected"),
        ),
        (
            {
                "phase": "Failed",
                "reason": "Evicted",
                "message": "too much disk",
                "containerStatuses": [ENDED],
            },
            State.LEAVING,
            (Outcome.FAILED, True, "Evicted: too much disk"),
        ),
        (
            {"phase": "Failed", "containerStatuses": [container(terminated=NO_SHELL)]},
            State.LEAVING,
            (Outcome.FAILED, False, "no /bin/sh"),
        ),
    ],
)
def test_rarer_statuses_are_read_for_what_they_are(load, status, state, ending):
    pod = pod_of(load(SITE)) | {"status": status}
    pod["metadata"] |= {"uid": "u", "resourceVersion": "1"}
    read = read_pod(pod, Tags("b", "k"))
    assert read.seen.state is state
    assert (read.ending and (read.ending.outcome, bool(read.ending.started), read.ending.message)) == ending
