"""Where the credentials come from, on a real API server, and what a bad kubeconfig says."""

import asyncio
import json
import ssl
import subprocess
import tempfile
from base64 import b64encode
from pathlib import Path

import pytest
import yaml
from aiohttp import web
from aiohttp.test_utils import TestServer
from kubernetes_asyncio.config import incluster_config

from broker.backends import BackendError
from broker.backends.kubernetes import KubernetesBackend, KubernetesSettings, api
from tests.waiting import eventually_async


@pytest.fixture
async def backend_with(scratch):
    made = []

    def make(namespace="pilots", **keys):
        settings = KubernetesSettings(type="kubernetes", namespace=namespace, **keys)
        made.append(KubernetesBackend("k", settings, "test", scratch))
        return made[-1]

    yield make
    for backend in made:
        await backend.close()


def rewrite(cluster, user):
    document = yaml.safe_load(cluster.kubeconfig.read_text())
    document["users"][0]["user"] = user
    cluster.kubeconfig.write_text(yaml.safe_dump(document))


async def test_a_token_file_beside_the_kubeconfig_is_read_again_once_it_is_refused(
    cluster, backend_with, scratch
):
    rewrite(cluster, {"tokenFile": "token"})
    (scratch / "token").write_text("stale\n")
    backend = backend_with(cluster.namespace, kubeconfig=cluster.kubeconfig)
    with pytest.raises(BackendError, match="does not accept the broker's credentials"):
        await backend.list(everything=True)
    (scratch / "token").write_text(f"{cluster.token}\r\n")
    assert (await backend.list(everything=True)).pilots == []


@pytest.mark.parametrize("from_plugin", [False, True])
async def test_a_client_certificate_logs_in_and_its_key_is_left_nowhere(
    cluster, control_plane, backend_with, scratch, tmp_path, monkeypatch, from_plugin
):
    request = f"""
        openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout Key -out Certificate
        -subj /CN=system:serviceaccount:{cluster.namespace}:broker -addext extendedKeyUsage=clientAuth
        -CA {control_plane.folder}/certificate -CAkey {control_plane.folder}/key
    """
    subprocess.run(request.split(), cwd=scratch, check=True, capture_output=True)
    parts = {name: (scratch / name).read_text() for name in ("Certificate", "Key")}
    if from_plugin:
        answer = {"status": {f"client{name}Data": text for name, text in parts.items()}}
        (scratch / "answer").write_text(json.dumps(answer))
        script = f'test -z "$PGPASSWORD" && cat {scratch}/answer'
        rewrite(cluster, {"exec": {"apiVersion": "v1", "command": "sh", "args": ["-c", script]}})
    else:
        rewrite(
            cluster, {f"client-{n.lower()}-data": b64encode(t.encode()).decode() for n, t in parts.items()}
        )
    monkeypatch.setenv("PGPASSWORD", "hunter2")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    backend = backend_with(cluster.namespace, kubeconfig=cluster.kubeconfig)
    assert (await backend.list(everything=True)).pilots == []
    assert list(tmp_path.iterdir()) == []


async def test_a_plug_in_is_asked_once_and_again_when_its_token_has_expired(cluster, backend_with, scratch):
    version = "client.authentication.k8s.io/v1"
    answer = {"apiVersion": version, "kind": "ExecCredential", "status": {"token": cluster.token}}
    (scratch / "login").write_text(f"#!/bin/sh\necho \"$1\" >>{scratch}/calls\necho '{json.dumps(answer)}'\n")
    (scratch / "login").chmod(0o755)
    rewrite(cluster, {"exec": {"apiVersion": version, "command": "./login", "args": ["called"]}})
    backend = backend_with(cluster.namespace, kubeconfig=cluster.kubeconfig)
    for _ in range(2):
        await backend.list(everything=True)
    assert (scratch / "calls").read_text() == "called\n"
    backend._api._client.configuration.api_key["BearerToken"] = "Bearer expired"
    await backend.list(everything=True)
    assert (scratch / "calls").read_text() == "called\n" * 2


async def test_a_pods_service_account_is_used_only_where_it_is_asked_for(
    cluster, control_plane, backend_with, scratch, monkeypatch
):
    (scratch / "token").write_text(cluster.token)
    (scratch / "ca.crt").write_text(control_plane.admin.authority)
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(scratch / "token"))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(scratch / "ca.crt"))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(control_plane.admin.port))
    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig))
    assert (await backend_with(cluster.namespace, service_account=True).list(everything=True)).pilots == []
    with pytest.raises(BackendError, match="absent: No such file or directory"):
        await backend_with(cluster.namespace, kubeconfig=scratch / "absent").list(everything=True)
    rewrite(cluster, {})
    (scratch / "netrc").write_text(f"default login broker password {cluster.token}\n")
    monkeypatch.setenv("NETRC", str(scratch / "netrc"))
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:9")
    with pytest.raises(BackendError, match="system:anonymous"):
        await backend_with(cluster.namespace, kubeconfig=cluster.kubeconfig).list(everything=True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_kubeconfig_that_was_saved_on_windows_works(cluster, backend_with, encoding):
    rewrite(cluster, {"token": cluster.token})
    cluster.kubeconfig.write_text(cluster.kubeconfig.read_text(), encoding, newline="\r\n")
    backend = backend_with(cluster.namespace, kubeconfig=cluster.kubeconfig)
    assert (await backend.list(everything=True)).pilots == []


KUBECONFIG = """
current-context: c
contexts: [{name: c, context: {cluster: k, user: u}}]
clusters: [{name: k, cluster: {server: "https://127.0.0.1:9"}}]
users: [{name: u, user: {token: s3cret}}]
"""
KEY = b64encode(b"s3cret").decode()


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("", "", "https://127.0.0.1:9: Cannot connect to 127.0.0.1:9: Connection refused"),
        ("s3cret}", "s3cret: [}", "it is not valid YAML at line 5"),
        (KUBECONFIG, "", "Expected key current-context"),
        (KUBECONFIG, "s3cret", "Expected key current-context"),
        ("current-context: c", "current-context: d", "Expected object with name d"),
        ('server: "https://127.0.0.1:9"', "proxy-url: x", "its cluster names no server"),
        ("{token: s3cret}", "s3cret", "it is not a valid kubeconfig"),
        ("{token: s3cret}", "{auth-provider: {name: oidc}}", "auth-provider is not supported"),
        ("{token: s3cret}", "{token: s3cret, as: other}", "as is not supported"),
        ("{token: s3cret}", "{tokenFile: absent}", "absent: No such file"),
        ("{token: s3cret}", "{exec: {apiVersion: v1, command: absent}}", "absent"),
        ("{token: s3cret}", "{exec: {apiVersion: v1, command: echo, args: [s3cret]}}", "no ExecCredential"),
        (
            "{token: s3cret}",
            f"{{client-certificate-data: {KEY}, client-key-data: {KEY}}}",
            "certificate or key",
        ),
    ],
)
async def test_a_bad_kubeconfig_names_the_cause_and_leaks_no_secret(
    backend_with, scratch, tmp_path, monkeypatch, caplog, old, new, said
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (scratch / "kubeconfig").write_text(KUBECONFIG.replace(old, new))
    with pytest.raises(BackendError, match=said) as raised:
        await backend_with(kubeconfig=scratch / "kubeconfig").list(everything=True)
    assert "s3cret" not in f"{raised.value}{caplog.text}"
    assert list(tmp_path.iterdir()) == []


def with_plugin(scratch, script):
    plugin = {"apiVersion": "v1", "command": "sh", "args": ["-c", script]}
    (scratch / "kubeconfig").write_text(KUBECONFIG.replace("{token: s3cret}", json.dumps({"exec": plugin})))
    return scratch / "kubeconfig"


async def test_a_plug_in_ends_with_the_call_that_waits_for_it(backend_with, scratch):
    backend = backend_with(kubeconfig=with_plugin(scratch, f"echo $$ >{scratch}/pid; exec sleep 600"))
    listing = asyncio.create_task(backend.list(everything=True))

    async def started():
        return (scratch / "pid").exists() and (scratch / "pid").read_text().strip()

    pid = await eventually_async(started)
    listing.cancel()
    await asyncio.wait([listing])
    assert not Path("/proc", pid).exists()


async def test_a_plug_in_may_give_a_certificate_and_the_authority_needs_no_key_identifier(
    backend_with, scratch, control_plane, monkeypatch
):
    loaded = []

    class AsInNewerPythons(ssl.SSLContext):
        def load_cert_chain(self, certfile, keyfile):
            super().load_cert_chain(certfile, keyfile)
            self.verify_flags |= ssl.VERIFY_X509_STRICT
            loaded.append(self)

    monkeypatch.setattr(
        ssl, "create_default_context", lambda cafile: AsInNewerPythons(ssl.PROTOCOL_TLS_CLIENT)
    )
    key = (control_plane.folder / "key").read_text()
    status = {"clientCertificateData": control_plane.admin.authority, "clientKeyData": key}
    (scratch / "answer").write_text(json.dumps({"status": status}))
    with pytest.raises(BackendError, match="Connection refused"):
        await backend_with(kubeconfig=with_plugin(scratch, f"cat {scratch}/answer")).list(everything=True)
    [context] = loaded
    assert (context.verify_flags & ssl.VERIFY_X509_STRICT, context.verify_mode) == (0, ssl.CERT_REQUIRED)


async def test_a_server_that_stays_too_busy_is_asked_a_few_times_and_quoted(
    backend_with, scratch, monkeypatch
):
    asked = []

    async def busy(request):
        asked.append(request.path)
        return web.json_response({"message": "Too many requests"}, status=429)

    monkeypatch.setattr(api, "_BUSY_PAUSE", 0)
    app = web.Application()
    app.router.add_get("/{path:.*}", busy)
    async with TestServer(app, host="127.0.0.1") as server:
        (scratch / "kubeconfig").write_text(
            KUBECONFIG.replace("https://127.0.0.1:9", str(server.make_url("")))
        )
        with pytest.raises(BackendError, match="Too many requests"):
            await backend_with(kubeconfig=scratch / "kubeconfig").list(everything=True)
    assert len(asked) == 8
