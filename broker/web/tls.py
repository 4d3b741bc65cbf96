"""The server's certificate. A renewed certificate is served from the next connection on."""

import ssl
from pathlib import Path

import structlog

from broker.web.problems import ServerError

log = structlog.get_logger()


class Certificate:
    """Raises ServerError at first; later, a bad renewal leaves the old certificate in use."""

    def __init__(self, cert_file: Path, key_file: Path) -> None:
        self._files = cert_file, key_file
        self._version = self._on_disk()
        self.context = self._latest = self._load()
        self.context.sni_callback = self._choose

    def _choose(self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        if (version := self._on_disk()) != self._version:
            self._version = version
            try:
                self._latest = self._load()
                log.info("serving a new certificate", file=str(self._files[0]))
            except ServerError as error:
                log.warning("the old certificate stays", error=str(error))
        connection.context = self._latest

    def _on_disk(self) -> list[tuple[int, int]]:
        try:
            return [(found.st_ino, found.st_ctime_ns) for found in map(Path.stat, self._files)]
        except OSError:
            return []

    def _load(self) -> ssl.SSLContext:
        cert_file, key_file = self._files
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            # With no password given, OpenSSL would wait for one on the terminal.
            context.load_cert_chain(cert_file, key_file, password="")
        except OSError as error:
            unfit = "they are not a PEM certificate and its key, without a password"
            why = unfit if isinstance(error, ssl.SSLError) else error.strerror
            raise ServerError(f"{cert_file} and {key_file} cannot be used: {why}") from None
        return context
