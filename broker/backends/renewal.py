"""Decides which of a batch's copies of tokens and proxies a fresh one may replace."""

from collections.abc import Hashable, Iterable

from broker.state.credentials import claims_of

LARGEST_COPY = 64 * 1024  # A larger file is neither a token nor a proxy.
_PROXY_CERT_INFO = "1.3.6.1.5.5.7.1.14"


class Renewal:
    """The tokens and proxies that a batch's client has now.

    The configuration may have changed since the batch was sent, and its files may have other names or
    owners. So a copy is replaced only by a credential that its own issuer gave to its own subject.
    """

    def __init__(self, contents: Iterable[bytes]) -> None:
        self._by_holder = {holder: content for content in contents if (holder := _holder(content))}
        self.unmatched = False  # It was shown a credential for which it has no successor.

    def replacement(self, copy: bytes) -> bytes | None:
        """What to put in place of one of the batch's files. None: leave the file as it is."""
        if (holder := _holder(copy)) is None:
            return None
        fresh = self._by_holder.get(holder)
        self.unmatched |= fresh is None
        return None if fresh == copy else fresh


def _holder(content: bytes) -> Hashable:
    """Whose credential this is. None for any other file."""
    return _of_proxy(content) if b"-----BEGIN CERTIFICATE-----" in content else _of_tokens(content)


def tokens_in(content: bytes) -> list[str]:
    lines = map(str.strip, content.decode("utf-8-sig", "replace").splitlines())
    return [line for line in lines if line and not line.startswith("#")]


def _of_tokens(content: bytes) -> Hashable:
    try:
        return (
            frozenset((each["iss"], each.get("sub")) for each in map(claims_of, tokens_in(content))) or None
        )
    except (KeyError, TypeError):  # No issuer, or one that is no text.
        return None


def _of_proxy(content: bytes) -> Hashable:
    """Each proxy has a subject of its own, so the certificate that it was made from counts."""
    from cryptography import x509  # Few sites still use proxies; the others need not load it.

    try:
        for certificate in x509.load_pem_x509_certificates(content):
            if all(each.oid.dotted_string != _PROXY_CERT_INFO for each in certificate.extensions):
                return certificate.issuer, certificate.subject
    except Exception:  # The library's errors have no common base.
        return None
    return None
