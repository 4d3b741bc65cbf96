"""Who may do what, and what is refused before it is read."""

import datetime
import http.client
import json
import re
import socket
import ssl
from contextlib import closing

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from broker.engine.commands.audit import RECORDS_AN_HOUR
from broker.web.connections import LARGEST_BODY
from broker.web.routes import ROUTES
from tests.waiting import eventually
from tests.web.operating import attempt, bearer, data, run, small

NAMES = {
    "entry": "north",
    "sub_entry": "a",
    "client": "astro",
    "group": "shared",
    "backend": "here",
    "pilot": 1,
}


def path_of(route):
    return re.sub(r"\{(\w+)\}", lambda match: str(NAMES.get(match[1], "other")), route.path)


def may_write(path):
    """Said here afresh, so that a slip in the table of routes shows."""
    if path.startswith("/api/v1/tokens"):
        return {"admin"}
    return {"operator", "admin"} | ({"client"} if path.startswith("/api/v1/requests") else set())


def exchange(daemon, raw):
    with socket.create_connection(("127.0.0.1", daemon.port), timeout=60) as connection:
        connection.sendall(raw)
        return connection.recv(4096).decode()


def test_no_route_writes_without_the_right_role_and_each_refusal_is_in_the_audit(daemons):
    daemon = daemons(small()).start()
    callers = {role: bearer(daemon, role, role) for role in ("reader", "operator")}
    callers |= {
        "client": bearer(daemon, "client", "client", "astro"),
        "admin": bearer(daemon, "boss", "admin"),
    }
    callers |= {"nobody": {}, "forger": {"Authorization": "Bearer pb_guess"}}
    writes, refused = [route for route in ROUTES if route.method != "GET"], 0
    assert len(writes) > 20
    for route in writes:
        for role, headers in callers.items():
            # A body that no route takes, so that those who are let in change nothing either.
            status, _ = daemon.request(route.method, path_of(route), {"nonsense": 1}, headers)
            if role in may_write(route.path):
                assert status in (200, 400, 404), (route, role)
            else:
                assert status == (401 if role in ("nobody", "forger") else 403), (route, role)
            refused += status != 200
    records = data(daemon, "audit --limit 2000")["records"]
    assert sum(not each["allowed"] for each in records) == refused
    assert {each["action"] for each in records if each["allowed"]} == {"create token"}
    assert daemon.request("GET", "/api/v1/tokens", None, {})[0] == 401


def test_what_a_pilot_wrote_or_was_given_reaches_neither_another_client_nor_a_caller_without_a_token(daemons):
    config = small(slots=1, script="echo $0 >&2; exit 3", broker={"interval": "300ms"})
    daemon = daemons(config).start()
    daemon.config["defaults"]["pilot"]["arguments"].append("s3cret")
    daemon.write()
    assert "s3cret" in run(daemon, "reload") and "s3cret" in run(daemon, "audit --json")
    run(daemon, "request set astro north --idle 1")
    eventually(lambda: "s3cret" in str(data(daemon, "status")["backed_off"]))
    assert "s3cret" in run(daemon, "logs 1") and "s3cret" in run(daemon, "pilots --ended")

    private = ["/api/v1/pilots/1/logs", "/api/v1/audit", "/api/v1/tokens"]
    private.append("/api/v1/pilots?show=all&matching=s3")
    reads = {path_of(route) for route in ROUTES if route.method == "GET"} - {"/static/other"}
    for headers, refusal in (({}, 401), (bearer(daemon, "bio", "client", "bio"), 403)):
        for path in (*reads, *private, "/api/v1/pilots?show=all"):
            status, answer = daemon.request("GET", path, None, headers)
            assert (status, "s3cret" in str(answer)) == (refusal if path in private else 200, False), path
    assert "needs a token; give one with --token-file" in attempt(None, "logs 1 --url", daemon.url).err


def test_a_client_token_cannot_touch_another_client(daemons):
    daemon = daemons(small()).start()
    astro = bearer(daemon, "astro-pool", "client", "astro")
    daemon.api("PUT", "/requests/bio/north", {"idle": 1})
    mixed = [{"client": client, "entry": "north2", "idle": 3} for client in ("astro", "bio")]
    for method, path, body in (
        ("PUT", "/requests/bio/north", {"idle": 4}),
        ("PUT", "/requests", {"requests": mixed}),
        ("DELETE", "/requests/bio/north", None),
        ("GET", "/requests?client=bio", None),
        ("PATCH", "/clients/astro/limits", {"max_idle": 99}),
    ):
        assert daemon.request(method, f"/api/v1{path}", body, astro)[0] == 403
    assert daemon.request("PUT", "/api/v1/requests/astro/north", {"idle": 2}, astro)[0] == 200

    def seen(headers):
        requests = daemon.request("GET", "/api/v1/requests", None, headers)[1]["requests"]
        return sorted((each["client"], each["entry"], each["idle"]) for each in requests)

    assert seen(astro) == [("astro", "north", 2)]
    assert seen({}) == [("astro", "north", 2), ("bio", "north", 1)]
    assert len(data(daemon, "audit --refused --who astro-pool")["records"]) == 5


def test_foreign_pages_and_oversized_or_broken_calls_are_refused(daemons):
    daemon = daemons(small()).start()
    admin = {"Authorization": f"Bearer {daemon.token}"}
    for header in (
        {"Host": "evil.example"},
        {"Host": "127.0.0.1.evil.example"},
        {"Origin": "http://evil.example"},
    ):
        for route in ROUTES[:4]:
            assert daemon.request("GET", path_of(route), None, admin | header)[0] == 403
        assert daemon.request("POST", "/api/v1/pause?scope=north", {}, admin | header)[0] == 403
    assert daemon.request("GET", "/api/v1/status", None, {"Origin": daemon.url})[0] == 200

    head = f"PUT /api/v1/requests HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {daemon.token}"
    # The answer comes although the body never does.
    assert " 413 " in exchange(daemon, f"{head}\r\nContent-Length: {10**10}\r\n\r\n".encode())
    chunk = f"{head}\r\nTransfer-Encoding: chunked\r\n\r\n{10**9:x}\r\n".encode()
    assert " 413 " in exchange(daemon, chunk + b" " * (LARGEST_BODY + 2**17))
    assert " 400 " in exchange(daemon, f"{head}\r\nContent-Length: 100000\r\n\r\n{'[' * 100000}".encode())
    assert " 400 " in exchange(daemon, f"{head}\0\r\n\r\n".encode())
    for count in (3000, 100_000):
        assert daemon.request("GET", "/api/v1/pilots?" + "id=1&" * count)[0] == 414
    status, problem = daemon.request("PUT", "/api/v1/requests/astro/north", {"idle": 1, "ttl": "1" * 10**6})
    assert (status, problem["detail"]) == (400, "ttl: it is too long to be a duration")
    assert daemon.request("PUT", "/api/v1/requests/astro/north", {"idle": 1, "executable": "/x"})[0] == 400

    assert not daemon.status()["closures"] and not daemon.api("GET", "/requests")["requests"]
    assert daemon.token not in daemon.log and "Traceback" not in daemon.log


def test_a_flood_of_refusals_is_counted_and_does_not_fill_the_audit(daemons):
    daemon = daemons(small()).start()
    for _ in range(RECORDS_AN_HOUR * 2 + 7):
        daemon.request("POST", "/api/v1/reload", {}, {})
    daemon.stop()
    *single, flood = daemon.rows("SELECT * FROM audit ORDER BY id")
    assert len(single) + json.loads(flood["detail"])["refused"] == RECORDS_AN_HOUR * 2 + 7


def test_tokens_are_stored_hashed_survive_a_kill_and_end_when_revoked_or_expired(daemons, scratch):
    daemon, file = daemons(small()).start(), scratch / "night.token"
    secret = run(daemon, "token create night --role operator").strip()
    assert "already" in attempt(daemon, "token create night --role admin").err
    assert attempt(daemon, "token create pool --role client").code == 2
    assert "there is no token (a token)" in attempt(daemon, "token revoke", secret).err
    daemon.kill()
    daemon.start()
    file.write_text(f"{secret}\r\n", encoding="utf-8-sig")
    remotely = "--url", daemon.url, "--token-file", file
    assert data(None, "pause north", *remotely)["set"][0]["who"] == "night"
    assert "needs the role admin" in attempt(None, "token list", *remotely).err
    assert [each["name"] for each in data(daemon, "token list")["tokens"]] == ["admin", "night"]
    stored = b"".join(path.read_bytes() for path in daemon.state_dir.glob("broker.db*")) + daemon.log.encode()
    assert secret.encode() not in stored and daemon.token.encode() not in stored

    run(daemon, "token revoke night")
    assert "revoked" in attempt(None, "resume north", *remotely).err
    file.write_text(run(daemon, "token create brief --role operator --for 1ms"))
    eventually(lambda: "expired" in attempt(None, "pause south", *remotely).err)
    file.write_text(daemon.token)
    run(daemon, "token revoke admin")
    assert attempt(None, "resume north", *remotely).code == 1
    assert "Resumed" in run(daemon, "resume north")
    assert (daemon.state_dir / "admin.token").stat().st_mode & 0o777 == 0o600


def test_a_shadow_refuses_every_write(daemons):
    daemon = daemons(small()).start()
    daemon.stop()
    daemon.start("--shadow")
    assert {daemon.request(r.method, path_of(r), {})[0] for r in ROUTES if r.method != "GET"} == {409}
    assert "a shadow" in run(daemon, "status")


def certify(folder):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=localhost"), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), now - day, now + day
    )
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    (folder / "key.pem").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain))
    (folder / "cert.pem").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))


def test_beyond_loopback_reads_need_tls_and_a_token_and_a_renewed_certificate_is_served(daemons, scratch):
    certify(scratch)
    daemon = daemons(small())
    daemon.config["api"] = {
        "listen": f"0.0.0.0:{daemon.port}",
        "tls_cert_file": "cert.pem",
        "tls_key_file": "key.pem",
    }
    daemon.start(wait=False)
    eventually(lambda: attempt(daemon, "status").code == 0)

    def get(path, secret=""):
        trust = ssl.create_default_context(cafile=scratch / "cert.pem")
        with closing(http.client.HTTPSConnection("localhost", daemon.port, context=trust)) as connection:
            connection.request("GET", path, headers={"Authorization": f"Bearer {secret}"})
            return connection.getresponse().status

    client = run(daemon, "token create pool --role client --client astro").strip()
    reads = [path_of(route) for route in ROUTES if route.method == "GET"]
    for path in (path for path in reads if re.match("/metrics|/api/v1/(?!whoami)", path)):
        assert (get(path), get(path, client)) == (401, 200 if path == "/api/v1/requests" else 403), path
    assert (get("/healthz"), get("/api/v1/openapi.json", client)) == (200, 200)

    (scratch / "reader").write_text(run(daemon, "token create screen --role reader"))
    remotely = "--url", f"https://localhost:{daemon.port}", "--token-file", scratch / "reader"
    assert "is not trusted" in attempt(None, "status", *remotely).err
    certify(scratch)
    assert "north" in run(None, "status", *remotely, "--ca-file", scratch / "cert.pem")
    (scratch / "key.pem").write_text("half written")
    assert "north" in run(None, "status", *remotely, "--ca-file", scratch / "cert.pem")
    daemon.stop()
    assert "not a PEM certificate and its key" in daemon.command("run").stderr
