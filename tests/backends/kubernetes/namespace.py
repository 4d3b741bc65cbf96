"""One test's share of the control plane."""

import os
import secrets
import signal
from contextlib import contextmanager

import yaml

from tests.grid import ROOT
from tests.kubernetes import Server
from tests.waiting import eventually

ROLE = ROOT / "deploy" / "kubernetes.yaml"


class Cluster:
    """A namespace of its own, and in `kubeconfig` an account with the Role that operators are given."""

    def __init__(self, plane, namespace, kubeconfig):
        self.namespace, self.kubeconfig = namespace, kubeconfig
        self._plane, self._server, self._process = plane, plane.admin, None
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.api("POST", "/api/v1/namespaces", {"metadata": {"name": namespace, "labels": labels}})
        rights, named = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}", {"name": "broker"}
        self.api("POST", "serviceaccounts", {"metadata": named})
        (role,) = (each for each in yaml.safe_load_all(ROLE.read_text()) if each["kind"] == "Role")
        self.api("POST", f"{rights}/roles", {"metadata": named, "rules": role["rules"]})
        binding = {"roleRef": {"kind": "Role", **named}, "subjects": [{"kind": "ServiceAccount", **named}]}
        self.api("POST", f"{rights}/rolebindings", {"metadata": named, **binding})
        request = {"spec": {"expirationSeconds": 86400}}
        self.token = self.api("POST", "serviceaccounts/broker/token", request)["status"]["token"]
        eventually(lambda: plane.admin.allows("GET", self._path("serviceaccounts/default")), pause=0.02)
        self._point_at(plane.admin)

    def _path(self, path):
        return path if path.startswith("/") else f"/api/v1/namespaces/{self.namespace}/{path}"

    def _point_at(self, server):
        account = Server(server.port, self.token, server.authority)
        eventually(lambda: account.allows("GET", self._path("pods")), pause=0.02)
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(account.kubeconfig())
        self._server = server

    def api(self, method, path, body=None):
        """As the administrator, also while frozen. A path without a leading slash is in the namespace."""
        return self._plane.admin.call(method, self._path(path), body)

    def pods(self):
        return self.api("GET", "pods")["items"]

    def set_quota(self, **hard):
        """Replaces the limits of the ResourceQuota `quota`, and returns once they are in force.

        Its use is counted anew, as a cluster does every five minutes. No pod may come or go meanwhile.
        """
        if not self._plane.admin.allows("GET", self._path("resourcequotas/quota")):
            self.api("POST", "resourcequotas", {"metadata": {"name": "quota"}})

        def counted():  # The controller counts at each change of the limits, in a cache that may lag.
            self._change_quota(hard | {"services.nodeports": 0})
            used = self._change_quota(hard)
            return "pods" not in hard or used["pods"] == str(len(self.pods()))

        eventually(counted, pause=0.02)
        self._await_admission()

    def _change_quota(self, hard):
        before = self.api("GET", "resourcequotas/quota")["spec"].get("hard", {})
        change = dict.fromkeys(before) | {name: str(amount) for name, amount in hard.items()}
        wanted = self.api("PATCH", "resourcequotas/quota", {"spec": {"hard": change}})["spec"]["hard"]

        def used():
            status = self.api("GET", "resourcequotas/quota")["status"]
            return status["hard"] == wanted and status["used"].keys() == wanted.keys() and status["used"]

        return eventually(used, pause=0.02)

    def _await_admission(self):
        """Admission learns of all quotas in order, so it knows ours once it enforces a later one."""
        name, elsewhere = f"q{secrets.token_hex(5)}", "/api/v1/namespaces/default"
        quota = {"metadata": {"name": name}, "spec": {"hard": {f"requests.example.org/{name}": "0"}}}
        container = {"name": "c", "image": "i", "resources": {"limits": {f"example.org/{name}": "1"}}}
        pod = {"metadata": {"name": name}, "spec": {"containers": [container]}}
        attempt = ("POST", f"{elsewhere}/pods?dryRun=All", pod)
        eventually(lambda: self._server.allows(*attempt), pause=0.02)
        self.api("POST", f"{elsewhere}/resourcequotas", quota)
        eventually(lambda: not self._server.allows(*attempt), pause=0.02)
        self.api("DELETE", f"{elsewhere}/resourcequotas/{name}")

    def evict(self, pod):
        """The kubelet evicts the pod of this name, as when its node is short of memory."""
        self._plane.kubelet.call("POST", f"/evict/{self.namespace}/{pod}")

    def kill_for_memory(self, pod):
        """The running pod of this name ends as if it had passed its memory limit."""
        self._plane.kubelet.call("POST", f"/oom/{self.namespace}/{pod}")

    @contextmanager
    def own_server(self):
        """Points `kubeconfig` at an API server that no other test uses. Starting one takes seconds."""
        with self._plane.another_server() as (self._process, server):
            self._point_at(server)
            yield

    @contextmanager
    def frozen(self):
        assert self._process, "only a test with the fixture `freezable` may freeze its API server"
        self._process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self._process.pid, os.WSTOPPED)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def clear(self):
        """Ends every pod. The namespace stays, since deleting one costs more than most tests do."""
        self.api("DELETE", "pods", {"gracePeriodSeconds": 0})
