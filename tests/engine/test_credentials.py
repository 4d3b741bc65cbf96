"""Reading the expiry of tokens and proxies, as they are really saved."""

import ssl
from datetime import UTC, datetime

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from broker.state.credentials import Credential, CredentialError, Credentials, expiry, read_credential
from broker.state.marks import Marks
from tests.engine.test_upkeep import token

NOW = 2_000_000_000


def proxy(*expiries):
    """A certificate, its key, and the rest of the chain."""
    key, name = Ed25519PrivateKey.generate(), x509.Name.from_rfc4514_string("CN=pilot")
    first, *chain = (
        x509.CertificateBuilder(
            name, name, key.public_key(), 1, datetime.fromtimestamp(0, UTC), datetime.fromtimestamp(at, UTC)
        )
        .sign(key, None)
        .public_bytes(serialization.Encoding.PEM)
        for at in expiries
    )
    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return b"".join([first, private, *chain]).decode()


@pytest.mark.parametrize(
    ("kind", "text", "expires"),
    [
        ("scitoken", token(NOW), NOW),
        ("scitoken", f"\ufeff# for astro.example.org\r\n\r\n  {token(NOW)} \r\n", NOW),
        ("scitoken", f"  # for astro.example.org\n{token(NOW)}\n", NOW),
        ("scitoken", "opaque", None),
        ("scitoken", token(1e300), None),
        ("proxy", proxy(NOW, NOW + 999), NOW),
        ("proxy", proxy(NOW + 999, NOW).replace("\n", "\r\n"), NOW),
    ],
    ids=["clean", "from Windows", "indented", "opaque", "absurd", "proxy", "its issuer ends first"],
)
def test_the_expiry_is_read(tmp_path, kind, text, expires):
    (tmp_path / "file").write_bytes(text.encode())
    assert expiry(tmp_path / "file", kind) == expires


@pytest.mark.parametrize(
    ("text", "problem"),
    [(None, "does not exist"), (" \n", "is empty"), ("x" * 2**21, "too large"), (token(NOW), "no X.509")],
    ids=["missing", "empty", "huge", "a token"],
)
def test_an_unusable_proxy_is_named_but_not_quoted(tmp_path, text, problem):
    if text:
        (tmp_path / "file").write_text(text)
    with pytest.raises(CredentialError, match=problem) as caught:
        expiry(tmp_path / "file", "proxy")
    assert "e30." not in str(caught.value)


def test_an_expired_proxy_is_good_again_once_its_file_is_replaced(tmp_path):
    path, credentials = tmp_path / "proxy", Credentials(Marks())
    file = path, "proxy"

    def problem(now):
        credentials.record(file, read_credential(*file, credentials[file]), ["e"], now)
        return credentials.problems.get(file)

    path.write_text(proxy(NOW + 10))
    assert problem(NOW) is None
    assert "expired at" in problem(NOW + 11)
    (tmp_path / "new").write_text(proxy(NOW + 99))
    (tmp_path / "new").replace(path)
    assert problem(NOW + 12) is None


def test_a_certificate_of_an_unknown_version_is_unusable(tmp_path):
    certificate = x509.load_pem_x509_certificate(proxy(NOW).encode()).public_bytes(serialization.Encoding.DER)
    version_6 = certificate.replace(b"\xa0\x03\x02\x01\x02", b"\xa0\x03\x02\x01\x05", 1)
    (tmp_path / "proxy").write_text(ssl.DER_cert_to_PEM_cert(version_6))
    assert "no X.509" in read_credential(tmp_path / "proxy", "proxy", Credential()).error
