"""A real Kubernetes control plane on loopback, with one node, whose kubelet is tests/kubelet.py.

Its programs have a process namespace of their own, which ends with the process that owns the control plane.
"""

import base64
import fcntl
import http.client
import json
import os
import secrets
import select
import ssl
import subprocess
import sys
import threading
import traceback
from contextlib import contextmanager
from pathlib import Path

import yaml

from tests.daemon import free_port
from tests.grid import ROOT
from tests.node.container import pidfd_open
from tests.waiting import eventually

PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler")
INSTALLED = "/var/tmp/pilot-kubernetes/bin"  # By `make test`.
SEARCHED = os.pathsep.join([os.environ["PATH"], INSTALLED])
START_SECONDS = 400
# Fewer collections save CPU time, which a test run has less of than memory.
ENVIRONMENT = {"PATH": SEARCHED, "GOGC": "400"}


class Refused(Exception):
    def __init__(self, code, message):
        super().__init__(f"{code}: {message}")
        self.code = code


class Server:
    """Blocking calls to an API server or the kubelet."""

    def __init__(self, port, token, authority):
        self.port, self.token, self.authority = port, token, authority
        self._tls = ssl.create_default_context(cadata=authority)

    def call(self, method, path, body=None):
        """The reply, parsed if it is JSON. A PATCH is a JSON merge patch."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": kind}
        connection = http.client.HTTPSConnection("127.0.0.1", self.port, context=self._tls, timeout=120)
        try:
            connection.request(method, path, None if body is None else json.dumps(body), headers)
            reply = connection.getresponse()
            text = reply.read().decode(errors="replace")
        finally:
            connection.close()
        if reply.status >= 400:
            raise Refused(reply.status, text)
        return json.loads(text) if "json" in reply.getheader("Content-Type", "") else text

    def allows(self, *call):
        try:
            self.call(*call)
        except (Refused, ConnectionError):
            return False
        return True

    def kubeconfig(self):
        authority = base64.b64encode(self.authority.encode()).decode()
        cluster = {"server": f"https://127.0.0.1:{self.port}", "certificate-authority-data": authority}
        return yaml.safe_dump(
            {
                "apiVersion": "v1",
                "kind": "Config",
                "clusters": [{"name": "test", "cluster": cluster}],
                "users": [{"name": "test", "user": {"token": self.token}}],
                "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
                "current-context": "test",
            }
        )


class ControlPlane:
    """The first caller with this `run` starts it, and it ends with the process `owner`. It needs root."""

    def __init__(self, run, owner):
        self.folder = Path(f"/tmp/pilot-broker-test-kubernetes-{run}")
        self.folder.mkdir(mode=0o700, exist_ok=True)
        with (self.folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (self.folder / "ports").exists():
                self._start(owner)
        self.ports = json.loads((self.folder / "ports").read_text())
        self.admin = administrator(self.folder, self.ports["api"])
        self.kubelet = administrator(self.folder, self.ports["kubelet"])
        eventually(self._ready, START_SECONDS)

    def _start(self, owner):
        subprocess.run(
            [
                *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
                *("-nodes", "-keyout", "key", "-out", "certificate", "-subj", "/CN=test"),
                *("-addext", "subjectAltName=IP:127.0.0.1"),
                *("-addext", "keyUsage=digitalSignature,keyCertSign"),
            ],
            cwd=self.folder,
            check=True,
            capture_output=True,
        )
        (self.folder / "tokens").write_text(f"{secrets.token_hex()},admin,1,system:masters\n")
        ports = {name: free_port() for name in ("etcd", "peers", "api", "kubelet")}
        (self.folder / "ports").write_text(json.dumps(ports))
        owner_ended = pidfd_open(owner)
        script = (
            'unshare --pid --fork --kill-child --mount-proc "$0" -m tests.kubernetes "$1" "$2"; rm -r "$1"'
        )
        with (self.folder / "log").open("a") as log:
            subprocess.run(
                ["setsid", "--fork", "sh", "-c", script, sys.executable, self.folder, str(owner_ended)],
                cwd=ROOT,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[owner_ended],
                check=True,
            )
        os.close(owner_ended)

    def _ready(self):
        if (self.folder / "failed").exists():
            raise RuntimeError(f"the control plane failed:\n{(self.folder / 'log').read_text()[-6000:]}")
        return (self.folder / "ready").exists()

    @contextmanager
    def another_server(self):
        """One more API server on the same etcd: its process, and the administrator's calls to it."""
        server = administrator(self.folder, free_port())
        process = start(self.folder, *api_server(self.ports["etcd"], server.port))
        try:
            await_ready(server, process)
            yield process, server
        finally:
            process.kill()
            process.wait()


def administrator(folder, port):
    token = (folder / "tokens").read_text().partition(",")[0]
    return Server(port, token, (folder / "certificate").read_text())


def start(folder, *command):
    with (folder / "log").open("a") as log:
        return subprocess.Popen(
            ["setpriv", "--pdeathsig=KILL", *command],
            cwd=folder,
            env=ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )


def await_ready(server, *processes):
    def ready():
        if ended := [process.args[2] for process in processes if process.poll() is not None]:
            raise RuntimeError(f"{ended[0]} has ended")
        return server.allows("GET", "/readyz")

    eventually(ready, START_SECONDS)


def api_server(etcd_port, port):
    return f"""
        kube-apiserver --etcd-servers=http://127.0.0.1:{etcd_port} --etcd-count-metric-poll-period=0
        --etcd-healthcheck-timeout=60s --etcd-readycheck-timeout=60s
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port}
        --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24
        --tls-cert-file=certificate --tls-private-key-file=key --token-auth-file=tokens
        --client-ca-file=certificate
        --authorization-mode=RBAC --service-account-issuer=https://127.0.0.1
        --service-account-key-file=certificate --service-account-signing-key-file=key
        --kubelet-certificate-authority=certificate --kubelet-preferred-address-types=InternalIP
        --disable-admission-plugins=TaintNodesByCondition
    """.split()


def serve(folder):
    ports = json.loads((folder / "ports").read_text())
    admin = administrator(folder, ports["api"])
    (folder / "kubeconfig").write_text(admin.kubeconfig())
    clients, peers = (f"http://127.0.0.1:{ports[name]}" for name in ("etcd", "peers"))
    etcd = f"""
        etcd --data-dir=etcd --unsafe-no-fsync
        --listen-client-urls={clients} --advertise-client-urls={clients}
        --listen-peer-urls={peers} --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}
    """.split()
    await_ready(admin, start(folder, *etcd), start(folder, *api_server(ports["etcd"], ports["api"])))

    common = ("--kubeconfig=kubeconfig", "--secure-port=0", "--leader-elect=false", "--kube-api-qps=1000")
    controllers = "resourcequota,serviceaccount,namespace,garbagecollector,root-ca-cert-publisher"
    own = (f"--controllers={controllers}", "--flex-volume-plugin-dir=flex")
    # A recount in the middle of a batch would miss the pods on their way, so tests ask for each one.
    start(folder, "kube-controller-manager", *common, *own, "--resource-quota-sync-period=24h")
    start(folder, "kube-scheduler", *common)
    # In a namespace that has no quota yet, admission would bypass the cache that `set_quota` waits for.
    lasting = ("POST", "/api/v1/namespaces/default/resourcequotas", {"metadata": {"name": "empty"}})
    eventually(lambda: admin.allows(*lasting))
    kubelet = [sys.executable, "-m", "tests.kubelet", folder, str(admin.port), str(ports["kubelet"])]
    subprocess.run(kubelet, check=True)


def main(folder, owner_ended):
    """The namespace's first process: when it exits, the kernel ends all the others."""

    def end_with_owner():
        select.select([owner_ended], [], [])
        os._exit(0)

    threading.Thread(target=end_with_owner).start()
    try:
        serve(folder)
    finally:  # The thread keeps the log until the owner has read it.
        traceback.print_exc()
        (folder / "failed").touch()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
