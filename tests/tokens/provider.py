"""npm's oidc-provider, a real issuer."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from broker.model.text import digest
from tests.daemon import free_port
from tests.waiting import eventually

HERE = Path(__file__).parent
SECRET = "k9+Zq/7:x%41 &w=Vb3T"  # With each sign that a header or a form must encode.


def installed(npm):
    """The folder that has the package. It lies outside the checkout, and is filled once."""
    version = digest([(HERE / "package-lock.json").read_text()])
    folder = Path(tempfile.gettempdir()) / f"pilot-broker-issuer-{os.getuid()}-{version}"
    folder.mkdir(mode=0o700, exist_ok=True)
    assert folder.stat().st_uid == os.getuid()
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            for name in ("package.json", "package-lock.json"):
                shutil.copy(HERE / name, folder)
            command = [npm, "ci", "--ignore-scripts", "--no-audit", "--no-fund"]
            subprocess.run(command, cwd=folder, check=True, timeout=400)
            (folder / "complete").touch()
    return folder


class Provider:
    def __init__(self, node, packages, folder, lifetime):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.secret_file = folder / "client.secret"
        self.secret_file.write_text(f"{SECRET}\n")
        self._command = [node, "--input-type=module", "-", str(port), str(lifetime), SECRET]
        self._packages = packages
        self._log = folder / "issuer.log"
        self._process = None

    def start(self):
        with self._log.open("w") as log, (HERE / "provider.js").open() as script:
            self._process = subprocess.Popen(
                self._command, cwd=self._packages, stdin=script, stdout=log, stderr=log
            )
        eventually(lambda: "listening" in self._log.read_text() or self._process.poll() is not None)
        assert self._process.poll() is None, self._log.read_text()

    def stop(self):
        self._process.kill()
        self._process.wait()

    def granted(self):
        """Tokens since the start, by audience."""
        lines = self._log.read_text().splitlines()
        return Counter(line.split()[1] for line in lines if line.startswith("granted "))

    def oauth(self, client_id="broker"):
        return {"issuer": self.url, "client_id": client_id, "client_secret_file": str(self.secret_file)}
